"""Retired functions and classes, with their released signatures, on top of today's code."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from chargpt.compat.aliases import PREFIX
from chargpt.compat.moved import MODULES, NAMES
from chargpt.corpus.copying import CopyFinder, copied_positions, copy_span
from chargpt.corpus.dataset import Dataset
from chargpt.corpus.items import boundary_of
from chargpt.corpus.readers import read_as
from chargpt.corpus.readers.prose import PlainText
from chargpt.corpus.readers.source import Pair
from chargpt.corpus.reading import Reading
from chargpt.corpus.textfile import TextFile
from chargpt.corpus.tokenizers import Tokenizer
from chargpt.corpus.vocabularies import TOKENIZERS
from chargpt.inference.filters import COLDEST, HOTTEST, Sampling
from chargpt.inference.sanity_checks import UNFUSED, fuse_only_if_equal
from chargpt.loaded import LanguageModel, ListModel
from chargpt.model import (
    GPT,
    LONGEST_PLAIN_ATTENTION,
    Context,
    GPTConfig,
    attention_mask,
    attention_weights,
)
from chargpt.monitor.progress import Display
from chargpt.ownership import all_kept
from chargpt.page.document import WEB
from chargpt.page.probes import copies_in_sample
from chargpt.run.auto.pacing import Pacer
from chargpt.run.conclusion import settle_best
from chargpt.run.continuation import restore_optimizer
from chargpt.run.recorder import Recorder
from chargpt.run.state import RunState
from chargpt.run.timing import StepTimer
from chargpt.run.training import Training
from chargpt.run.validation import Validator
from chargpt.settings import Settings
from chargpt.storage.checkpoint import Checkpoint
from chargpt.storage.code import remove_empty_folders
from chargpt.storage.folders import files_of_run
from chargpt.tasks.base import Task
from chargpt.tasks.pairs import without_stress
from chargpt.training.trainer import Trainer

PAGE = WEB
MIN_EVIDENCE_BYTES, RIVAL_SHARE, UTF8_PASSAGE_LINES = 12, 0.99, 5  # nothing uses them now
TRIAL_LENGTH, NOTICEABLE = 24, 0.01  # nor these
NGRAM_WEIGHT_DECAY = Settings.ngram_weight_decay

ADAPTERS = __name__
LEGACY_FILES, LEGACY_PAIRS = "chargpt.compat.format1_files", "chargpt.compat.format1_pairs"
MOVED = {PREFIX + old: PREFIX + new for old, new in MODULES.items()} | {
    f"{PREFIX}{module}:{word.partition('=')[0]}": PREFIX + home
    for module, home, words in NAMES
    for word in words.split()
}


def find_files(sources: Sequence[str], encoding: str = "auto") -> list[TextFile]:
    """The plain text files among these paths."""
    dataset = Dataset(sources, Reading(encoding, raw=True))
    dataset.announce()
    return [source.file for source in dataset.sources if isinstance(source, PlainText)]


def read_pairs(files: Sequence[TextFile], settings: Settings) -> list[Pair]:
    sources = (read_as(file, replace(settings.reading, pairs=True)) for file in files)
    pairs = [pair for source in sources for pair in source.pairs()]
    return without_stress(pairs) if settings.strip_stress else pairs


class Loop(Training):
    """A run whose steps are taken by the recorder's Trainer."""

    trainer: Trainer

    def __init__(
        self, recorder: Recorder, state: RunState, display: Display, started: float
    ) -> None:
        super().__init__(recorder.task, recorder.trainer, state, recorder, display, started)

    def train(self) -> None:
        with self:
            for _ in self.steps():
                self.step()
                self._after_step()
                if self.evaluation_due():
                    self.evaluate(self.training_record())

    def step(self) -> None:
        self.meter.begin_step()
        self.trainer.step(self.lr_factor(self.state.step))
        self.meter.end_step()
        self.state.step += 1


def conclude(recorder: Recorder, state: RunState, display: Display) -> None:
    settle_best(recorder, Validator(recorder.task, recorder.trainer), state, display)


def restore_trainer(trainer: Trainer, saved: Checkpoint) -> None:
    restore_optimizer(trainer, saved)
    trainer.steps_taken = saved.state["step"]


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor | None:
    """The CPU kernel that model.py's own attention replaced. None for a call that it can't take."""
    if query.dtype != torch.bfloat16 or key.size(-2) > LONGEST_PLAIN_ATTENTION:
        return None
    if options or dropout_p or (attn_mask is not None and attn_mask.dtype != torch.bool):
        return None
    context = Context(is_causal, None if attn_mask is None else ~attn_mask)
    return attention_weights(query, key, attention_mask(query, key, context)) @ value


def attention_flaw(device: torch.device, block_size: int) -> str | None:
    """A warning, if a run would have to do without the fused kernel."""
    if device.type == "cpu" and block_size <= LONGEST_PLAIN_ATTENTION:
        return None
    with torch.random.fork_rng(devices=[]):
        model = GPT(GPTConfig(vocab_size=8, n_layer=1, n_embd=16, block_size=block_size))
    return None if fuse_only_if_equal(model, to_train=True) else UNFUSED


def probabilities(logits: Tensor, sampling: Sampling) -> Tensor:
    temperature = min(max(sampling.temperature, COLDEST), HOTTEST)
    return sampling.adjust(logits / temperature, torch.empty(0)).softmax(-1)


def draw(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> Tensor:
    return torch.multinomial(probabilities(logits.cpu().float(), sampling), 1, generator=generator)


def layer_weights(settings: Settings) -> tuple[int, int]:
    """The size of the matrices of one attention, and of one feed-forward."""
    width, matrices = settings.n_embd, 3 if settings.gated else 2
    return 4 * width * width, matrices * width * settings.hidden_dim


def table_weights(settings: Settings, vocab_size: int) -> int:
    """The size of an embedding with its head."""
    tokens = vocab_size if settings.tie_head else 2 * vocab_size
    positions = settings.block_size if settings.position == "learned" else 0
    return (tokens + positions) * settings.n_embd


def copied_share(samples: list[list[int]], train: np.ndarray) -> float:
    """How much of these samples lies in long stretches that the training ids have too."""
    shares = np.bincount(train) / len(train)
    span = copy_span(-(shares * np.log(shares.clip(1e-12))).sum())
    apart = np.array([i for ids in samples for i in (*ids, len(shares))])  # no id of the text
    return copied_positions(apart, train, span).sum() / max(1, len(apart) - len(samples))


def copying(lm: LanguageModel, train: np.ndarray, unigram_loss: float) -> dict[str, Any]:
    corpus = lm.tokenizer.decode(train.tolist())
    items = corpus.split(boundary_of(lm.tokenizer)) if isinstance(lm, ListModel) else []
    return copies_in_sample(lm, CopyFinder(corpus, items))


def tokenizer_class(kind: str) -> type[Tokenizer]:
    return TOKENIZERS[kind]


def clear_run(folder: Path, corpus: Sequence[str]) -> None:
    kept = all_kept(folder)
    for path in files_of_run(folder, corpus):
        path.unlink()
    remove_empty_folders(kept)


# Methods


def adopt(self: Task, settings: Settings) -> None:
    vars(self).update(vars(self.with_settings(settings)))


def replan(self: Pacer, settings: Settings, elapsed: float) -> Settings:
    """Its callers feed no timer, so the steps are timed by the run's state."""
    step, seconds = vars(self).get("timed_from", (0, 0.0))
    now = vars(self)["timed_from"] = self.state.step, self.state.train_seconds
    self.timer = StepTimer()
    self.timer.add((now[1] - seconds) / max(1, now[0] - step))
    pace = self.next_pace(settings, elapsed)
    return replace(settings, pace=pace, max_iters=pace[-1])


materials: Any = classmethod(lambda kind, settings: kind.datasets(settings))
documents: Any = classmethod(lambda kind, material: kind.read_out(material))


def item_start(model: Any, prompt: str) -> str:
    return prompt.lstrip("\n") if model.multiline else prompt.strip("\n")
