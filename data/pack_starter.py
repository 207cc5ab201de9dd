"""Make a run of configs/starter.toml into the file that ships: half the size, with no paths.

python -m data.pack_starter CHECKPOINT TRAINING_TEXT data/starter.safetensors
"""

import argparse
from dataclasses import replace
from pathlib import Path

import torch

from chargpt.corpus.stream import CodedText
from chargpt.options import config_settings
from chargpt.restoring import reference_logits, restore_model
from chargpt.storage.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from chargpt.storage.folders import find_checkpoint
from chargpt.tasks.copies import stored_hashes


def packed(trained: Checkpoint, text: str) -> Checkpoint:
    """With its first training's settings, and hashes by which a run can tell one of its works."""
    settings = replace(config_settings("starter", data="none"), data=(), raw=False)
    halved = {name: weight.half() for name, weight in trained.model.items()}
    state = {"step": settings.max_iters + trained.state["step"]}
    data = {"passage_hashes": torch.from_numpy(stored_hashes(CodedText.of(text)))}
    checkpoint = Checkpoint(settings, trained.vocabulary, halved, data=data, state=state)
    return replace(checkpoint, reference=reference_logits(restore_model(checkpoint)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("text", type=Path)
    parser.add_argument("out", type=Path)
    given = parser.parse_args()
    trained = load_checkpoint(find_checkpoint(given.checkpoint))
    save_checkpoint(packed(trained, given.text.read_text("utf-8")), given.out)
    print(f"{given.out}: {given.out.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
