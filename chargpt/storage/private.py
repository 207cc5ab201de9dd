"""corpus.json: what a run knows of the user's files, and a checkpoint must not carry away.

That is their places and names, and the hashes that would confirm an item or a passage.
A checkpoint that is opened beside its run's corpus.json gets them back.
"""

import base64
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from chargpt.corpus.locations import BUILTIN, SHAKESPEARE, paths_of
from chargpt.files import is_in_the_bundle
from chargpt.options import preset_names
from chargpt.ownership import CORPUS
from chargpt.settings import Settings

WITHHELD = "(private)"  # in a checkpoint, where a path was
SETTINGS = ("data", "val_data", "init_from", "name")
HASHES = ("item_hashes", "held_out_hashes", "text_hashes", "text_hashes_one_in")


def is_bundled(settings: Settings) -> bool:
    """Whether all that a run learns from comes with chargpt, and so is nobody's secret."""
    sources = filter(None, (*settings.data, *settings.val_data, settings.init_from))
    paths = (s for s in sources if s == SHAKESPEARE or not s.startswith(BUILTIN))
    return all(map(is_in_the_bundle, paths_of(paths)))


def withheld(settings: dict[str, Any]) -> dict[str, Any]:
    def public(source: str) -> str:
        return source if not source or source.startswith(BUILTIN) else WITHHELD

    named_by_us = settings["name"] in (*preset_names(), "imported")
    return settings | {
        "data": list(map(public, settings["data"])),
        "val_data": list(map(public, settings["val_data"])),
        "init_from": public(settings["init_from"]),
        "name": settings["name"] if named_by_us else Settings.name,
        "out_dir": "",
    }


def to_json(fingerprint: str, settings: Settings, data: Mapping[str, Tensor]) -> str:
    hashes = {name: data[name].numpy().astype("<i8").tobytes() for name in HASHES if name in data}
    document = {
        "chargpt_corpus": fingerprint,
        "settings": {name: getattr(settings, name) for name in SETTINGS},
        "hashes": {name: base64.b64encode(each).decode() for name, each in hashes.items()},
    }
    return json.dumps(document, indent=2) + "\n"


def settings_in(corpus: dict[str, Any]) -> dict[str, Any]:
    kept = corpus.get("settings", {})
    return {name: kept[name] for name in SETTINGS if name in kept}


def hashes_in(corpus: dict[str, Any]) -> dict[str, Tensor]:
    kept = corpus.get("hashes", {})
    arrays = {name: np.frombuffer(base64.b64decode(text), "<i8") for name, text in kept.items()}
    return {name: torch.from_numpy(array.astype(np.int64)) for name, array in arrays.items()}


def corpus_beside(checkpoint: Path, state: Mapping[str, Any]) -> dict[str, Any]:
    """Nothing if it is gone, damaged, or of another corpus."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        document = json.loads(checkpoint.resolve().with_name(CORPUS).read_bytes())
        if document["chargpt_corpus"] == state["fingerprint"]:
            return document
    return {}
