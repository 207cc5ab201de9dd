"""The old import paths of everything that has moved or been retired."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

ADAPTERS = "chargpt.released.adapters"
LEGACY_FILES, LEGACY_PAIRS = "chargpt.corpus.legacy.files", "chargpt.corpus.legacy.pairs"

# An old module, "module:name" or "module:*", and the module where it is now, with ":name" if that
# has changed. A module that has lost a name says `__getattr__ = retired_names(...)`.
MOVED = {
    "chargpt.experiments.evaluate": "chargpt.evaluate",
    "chargpt.experiments.probes": "chargpt.page.probes",
    "chargpt.experiments.report": "chargpt.page.report",
    "chargpt.monitor.meter": "chargpt.run.meter",
    "chargpt.storage.conclusion": ADAPTERS,
    "chargpt.storage.continuation": "chargpt.run.continuation",
    "chargpt.storage.formats.exporting": "chargpt.export",
    "chargpt.storage.messages": "chargpt.run.messages",
    "chargpt.storage.recorder": "chargpt.run.recorder",
    "chargpt.tasks.validation": "chargpt.run.validation",
    "chargpt.training.interrupts": "chargpt.run.interrupts",
    "chargpt.training.memory": "chargpt.run.memory",
    "chargpt.training.state": "chargpt.run.state",
    "chargpt.corpus.encodings:BYTE_ORDER_MARKS": LEGACY_FILES,
    "chargpt.corpus.encodings:LEGACY_ENCODINGS": LEGACY_FILES,
    "chargpt.corpus.encodings:MIN_CONFIDENCE": LEGACY_FILES,
    "chargpt.corpus.encodings:RELATIVES": LEGACY_FILES,
    "chargpt.corpus.pairs:DELIMITERS": LEGACY_PAIRS,
    "chargpt.corpus.pairs:LANGUAGE_NAMES": LEGACY_PAIRS,
    "chargpt.corpus.pairs:Rows": LEGACY_PAIRS,
    "chargpt.corpus.pairs:SOURCE_NAMES": LEGACY_PAIRS,
    "chargpt.corpus.pairs:TARGET_NAMES": LEGACY_PAIRS,
    "chargpt.corpus.pairs:parse_pairs": LEGACY_PAIRS,
    "chargpt.corpus.encodings:MIN_EVIDENCE_BYTES": ADAPTERS,
    "chargpt.corpus.encodings:RIVAL_SHARE": ADAPTERS,
    "chargpt.corpus.encodings:UTF8_PASSAGE_LINES": ADAPTERS,
    "chargpt.corpus.sources:OUTPUT_MARKS": LEGACY_FILES,
    "chargpt.corpus.sources:find_files": ADAPTERS,
    "chargpt.page.probes:COPY_NATS": "chargpt.corpus.copying",
    "chargpt.page.probes:ngram_losses": "chargpt.corpus.baselines",
    "chargpt.page.report:MOST_CORPUS_TOKENS": "chargpt.corpus.copying",
    "chargpt.page.report:MOST_POINTS": "chargpt.page.runs",
    "chargpt.page.report:PAGE": ADAPTERS,
    "chargpt.storage.runs:CONFIG": "chargpt.ownership",
    "chargpt.storage.runs:METRICS": "chargpt.ownership",
    "chargpt.storage.runs:PLOT": "chargpt.ownership",
    "chargpt.storage.runs:SAMPLES": "chargpt.ownership",
    "chargpt.tasks.pairs:read_pairs": ADAPTERS,
    "chargpt.run.continuation:restore_trainer": ADAPTERS,
    "chargpt.train:Loop": ADAPTERS,
    "chargpt.training.cpu_kernels:attention": ADAPTERS,
    "chargpt.training.cpu_kernels:LONGEST_PLAIN_ATTENTION": "chargpt.model",
    "chargpt.architectures.pointwise:defect": "chargpt.parity",
    "chargpt.experiments.check:Module": "chargpt.parity",
    "chargpt.inference.soundness:changed_from": "chargpt.parity",
    "chargpt.inference.soundness:through_cache": "chargpt.parity",
    "chargpt.inference.soundness:NOTICEABLE": ADAPTERS,
    "chargpt.inference.soundness:TRIAL_LENGTH": ADAPTERS,
    "chargpt.inference.soundness:attention_flaw": ADAPTERS,
    "chargpt.inference.filters:draw": ADAPTERS,
    "chargpt.inference.filters:probabilities": ADAPTERS,
    "chargpt.tasks.base:layer_weights": ADAPTERS,
    "chargpt.tasks.base:table_weights": ADAPTERS,
    "chargpt.storage.witness:TOLERANCE": "chargpt.parity:ROUNDING",
    "chargpt.training.devices:TOLERANCE": "chargpt.parity:COARSE_ROUNDING",
    "chargpt.sample:*": "chargpt.commands.sample",
}


def retired_names(module: str) -> Callable[[str], Any]:
    def look_up(name: str) -> Any:
        anything = None if name.startswith("_") else MOVED.get(f"{module}:*")
        if home := MOVED.get(f"{module}:{name}", anything):
            home, _, new_name = home.partition(":")
            return getattr(import_module(home), new_name or name)
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return look_up


class MovedModules:
    """An import hook: importing an old path gives the very module that took its place."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        sys.modules[placeholder.__name__] = import_module(MOVED[placeholder.__name__])
