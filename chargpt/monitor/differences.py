"""What tells runs apart: their validation text, their settings and their code.

`runs`, a run's closing lines, an overlay and the lab all name runs by this.
"""

import json
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from chargpt.errors import UserError
from chargpt.files import RUNS
from chargpt.monitor.verdict import verdict_on
from chargpt.options import PATHS, preset_names, read_config
from chargpt.ownership import CONFIG, CORPUS, METRICS, THREE_FILES, digest, read_starts
from chargpt.settings import FIELDS
from chargpt.storage.code import RUNNING, digests, edited_files, kept_code
from chargpt.storage.metrics import Record, held_out_of, read_records

NO_DIFFERENCE = ("name", "out_dir", "pace", "choose", "tuned_size")  # to the model that comes out
MOST_NAMED = 3  # settings in one label
RANKED = ("learnt", "still improving", "overfitted", "recovered", "learnt nothing", "no gain")


class Traits(NamedTuple):
    """How a run was made."""

    settings: Record
    version: str  # of chargpt, if the run noted it
    edits: dict[str, str]  # the digest of each file that was not as released, or was added
    fingerprint: str = ""  # of its corpus


def traits_of(folder: Path) -> Traits:
    settings: Record = {}
    with suppress(UserError):
        settings = read_config(folder.resolve() / CONFIG)
    records = read_records(folder / METRICS)
    files = kept.digests if (kept := kept_code(folder)) else {}
    versions = [start.get("versions", {}).get("chargpt", "") for start in read_starts(folder)]
    version = versions[-1] if versions else ""
    if files and not held_out_of(records):  # before format 4, a log did not note edits
        version += f" ({digest(json.dumps(files, sort_keys=True).encode())[:4]})"
    edited = [name for record in records for name in record.get("edited", ())]
    fingerprint = ""
    with suppress(OSError, ValueError, LookupError, TypeError):
        fingerprint = json.loads((folder / CORPUS).read_bytes())["chargpt_corpus"]
    return Traits(settings, version, _edits(files, edited), fingerprint)


def _edits(files: dict[str, str], edited: Sequence[str]) -> dict[str, str]:
    """Those that training can reach."""
    names = {*edited, *(files.keys() - THREE_FILES)} - {"sample.py"}
    return {name: files.get(name, "") for name in sorted(names)}


def has_todays_code(run: Path) -> bool:
    """Whether it has the edits that a new run would have. If that is unknown, it has not."""
    if not held_out_of(read_records(run / METRICS)):
        return False
    return traits_of(run).edits == _edits(digests(RUNNING), edited_files())


def with_texts_alike(runs: Sequence[Traits]) -> list[Traits]:
    """A copy of a text, under another path, is no difference."""
    paths = {
        run.fingerprint: {name: _value(run.settings, name) for name in ("data", "val_data")}
        for run in reversed(runs)
        if run.fingerprint
    }
    return [run._replace(settings=run.settings | paths.get(run.fingerprint, {})) for run in runs]


def differing_settings(configs: Sequence[Record]) -> list[str]:
    names = dict.fromkeys(name for config in configs for name in config)
    return [
        name
        for name in names
        if name not in NO_DIFFERENCE and len({_spelled(config, name) for config in configs}) > 1
    ]


def labels(runs: Sequence[Traits]) -> list[str]:
    """Each run by what sets it apart, as in "n_layer 6". One with nothing is called by its preset.

    Give the oldest first, so that a new edit does not change the numbers of the others.
    """
    runs = with_texts_alike(runs)
    presets = [str(run.settings.get("name", "run")) for run in runs]
    differing, usual = {}, {}
    for preset in set(presets):
        alike = [run.settings for run, own in zip(runs, presets, strict=True) if own == preset]
        differing[preset] = differing_settings(alike)
        usual[preset] = read_config(preset) if preset in preset_names() else {}

    found = []
    for run, preset in zip(runs, presets, strict=True):
        changed = [
            name
            for name in differing[preset]
            if _spelled(run.settings, name) != _spelled(usual[preset], name)
        ]
        parts = [*_code_in_words(run, runs), *_settings_in_words(run.settings, changed)]
        found.append(", ".join([preset, *parts] if len(usual) > 1 or not parts else parts))
    return found


def unique_labels(runs: Sequence[Traits], names: Sequence[str]) -> list[str]:
    """For a legend. Where two runs would share a label, their names are added."""
    counts = Counter(plain := labels(runs))
    return [
        label if counts[label] == 1 else name if name.startswith(label) else f"{label} ({name})"
        for label, name in zip(plain, names, strict=True)
    ]


def _code_in_words(run: Traits, runs: Sequence[Traits]) -> list[str]:
    words = []
    for name, own in run.edits.items():
        versions = list(dict.fromkeys(other.edits.get(name) for other in runs))
        edits = [each for each in versions if each is not None]
        if len(versions) > 1:
            words.append(f"{name} edit {edits.index(own) + 1}" if edits[1:] else f"{name} edit")
    if run.version != runs[-1].version:
        words.append(f"version {run.version}" if run.version else "an early version")
    return words


def _settings_in_words(settings: Record, names: Sequence[str]) -> list[str]:
    words = [f"{name} {_shown(settings, name)}" for name in names]
    if len(words) > MOST_NAMED + 1:
        return [*words[:MOST_NAMED], f"{len(words) - MOST_NAMED} more"]
    return words


def _value(settings: Record, name: str) -> Any:
    """A config that is silent on a setting has its default."""
    return settings.get(name, FIELDS[name].default if name in FIELDS else None)


def _spelled(settings: Record, name: str) -> str:
    value = _value(settings, name)
    return json.dumps(int(value) if type(value) is float and value % 1 == 0 else value, default=str)


def _shown(settings: Record, name: str) -> str:
    value = _value(settings, name)
    values = value if isinstance(value, list | tuple) else [value]
    if name in PATHS:
        return " ".join(Path(str(path)).name for path in values) or "none"
    plain = isinstance(value, str) and value.isprintable() and value.strip()
    return plain or _spelled(settings, name)


# Which runs can be set against each other ---------------------------------------------------------


def logged_corpus(folder: Path, settings: Record) -> Hashable:
    """The validation text and how it is cut into tokens; None if the log does not say."""
    if not (digest := held_out_of(read_records(folder / METRICS)).get("digest")):
        return None
    names = ["task", "tokenizer", "target_tokenizer"]
    if "bpe" in map(settings.get, names):  # subwords are learnt, or inherited
        names += ["vocab_size", "data", "init_from"]
    return digest, *(str(settings.get(name)) for name in names)


def previous_run(folder: Path) -> Path | None:
    """The newest other run in checkpoints/ that finished, and was scored on the same text."""

    def corpus(run: Path) -> Hashable:
        return logged_corpus(run, read_config(run.resolve() / CONFIG))

    with suppress(UserError, OSError):
        if verdict_on(folder, ended=True).kind not in RANKED or not (own := corpus(folder)):
            return None
        logs = sorted(RUNS.glob(f"*/{METRICS}"), key=lambda log: -log.stat().st_mtime_ns)
        for run in (log.parent for log in logs if not log.parent.samefile(folder)):
            with suppress(UserError):
                if corpus(run) == own and _has_a_result(run):
                    return run
    return None


def _has_a_result(run: Path) -> bool:
    return "best_val_loss" in read_records(run / METRICS)[-1] and verdict_on(run).kind in RANKED


def changes(old: Traits, new: Traits) -> str:
    """What a run did otherwise than an earlier one."""
    old, new = with_texts_alike([old, new])
    words = [f"other {name}" for name in sorted(old.edits | new.edits) if _other(old, new, name)]
    if old.version != new.version:
        words.append("another version of chargpt")
    if (preset := new.settings.get("name")) != old.settings.get("name"):
        return ", ".join([f"the config {preset}", *words])
    names = differing_settings([old.settings, new.settings])
    return ", ".join([*words, *_settings_in_words(new.settings, names)])


def _other(old: Traits, new: Traits, name: str) -> bool:
    return old.edits.get(name) != new.edits.get(name)
