"""One text, learnt from nothing, from the starter and from two pretrained models.

Each run has its preset's own budget, and all are scored on the same validation text.
"""

import argparse
import tempfile
from pathlib import Path

import chargpt
from benchmarks import subsets
from benchmarks.timing import run_python
from chargpt.loaded import LanguageModel
from chargpt.storage.folders import STARTER

STARTS = {
    "nothing": ("auto", "none"),
    "starter": ("auto", STARTER),
    "distilgpt2": ("finetune", "hf:distilbert/distilgpt2"),
    "SmolLM2": ("finetune", "hf:HuggingFaceTB/SmolLM2-135M"),
}
SAMPLE_CHARACTERS = 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    subsets.add_flags(parser)
    parser.add_argument("--starts", nargs="+", choices=STARTS, default=STARTS)
    parser.add_argument("--minutes", type=float, help="One budget for all of them.")
    arguments = parser.parse_args()
    for name in arguments.starts:
        with tempfile.TemporaryDirectory() as folder:
            (corpus, validation), out = subsets.cut(arguments, Path(folder)), Path(folder, "run")
            preset, parent = STARTS[name]
            flags = [f"--config={preset}", f"--init-from={parent}", f"--out-dir={out}", "--seed=1"]
            flags += [f"--data={corpus}", f"--val-data={validation}", "--device=cpu"]
            flags += [f"--max-minutes={arguments.minutes}"] if arguments.minutes else []
            done = run_python("train.py", *flags)
            lm, bits = chargpt.load(out), chargpt.Run(out).metrics[-1]["best_bits_per_char"]
            assert isinstance(lm, LanguageModel)
            tokens = SAMPLE_CHARACTERS // (3 if preset == "finetune" else 1)
            print(
                f"{name}: {bits:.3f} bits per character, {done.seconds / 60:.1f} minutes, "
                f"{done.peak_megabytes / 1000:.1f} GB\n"
                f"  {lm.generate(max_new_tokens=tokens, seed=1)[:SAMPLE_CHARACTERS]!r}",
                flush=True,
            )


if __name__ == "__main__":
    main()
