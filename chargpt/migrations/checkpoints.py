"""What the checkpoints and settings of earlier formats need, to mean today what they meant."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from chargpt.corpus.textfile import inner_suffix
from chargpt.settings import Settings

READING = ("legacy_reading", "legacy_folders")
RENAMED_IN_FORMAT_5 = (  # in this order
    (r"^witness/", "reference/"),
    (r"(attention|feed_forward)\.norm\.", r"\1_norm."),
    (r"(attention|feed_forward)\.shift(?=/|$)", r"\1.shift.weight"),
    (r"(attention|feed_forward)\.layer\.", r"\1."),
)
# What the releases that wrote format 2 misread, by the suffixes of the files.
CORRECTED = {
    (
        ".json",
        ".jsonl",
        ".ndjson",
        ".js",
    ): "JSON's records and pieces of text are found at any depth",
    (".csv", ".tsv", ".tab"): "more kinds of header are no longer learnt as text",
    (".html", ".htm", ".xhtml"): "a web page gives its text, and its markup only with --raw",
    (".epub",): "a book's page numbers and note marks are left out",
    (".pdf",): "a PDF's ligatures, broken words and page numbers are mended",
    (".docx",): "a Word file's tracked changes and inner tables are read",
}
WITH_HIDDEN_PARTS = (".xlsx", ".xlsm", ".xls", ".ods", ".docx", ".epub", ".html", ".htm", ".xhtml")
CORRECTED_IN_FORMAT_3 = {
    WITH_HIDDEN_PARTS: "hidden text is left out",
    (".json", ".jsonl", ".ndjson", ".js", ".parquet"): "text that looks garbled is left as it is",
}
CORRECTED_IN_FORMAT_7 = {
    (".ipynb", ".eml", ".mbox", ".srt", ".vtt", ".ass", ".ssa"): "only their words are read",
    (".csv", ".tsv", ".tab", ".xlsx", ".xls", ".ods"): "fewer rows are taken for a header",
    (".json", ".jsonl", ".ndjson"): "a folder's tables are read by one field",
}


def migrated_settings(stored: dict[str, Any], version: int) -> dict[str, Any]:
    return stored | {1: {"legacy_reading": True}, 2: {"legacy_folders": True}}.get(version, {})


def migrated_state(stored: dict[str, Any]) -> dict[str, Any]:
    """Formats 3 and 4 noted which of two devices had been faster."""
    return {name: value for name, value in stored.items() if name != "device"}


def migrated_name(tensor: str, version: int) -> str:
    """Before format 5, a sub-layer was a `layer` beside its `norm` and its `shift`."""
    for old, new in RENAMED_IN_FORMAT_5 if version < 5 else ():
        tensor = re.sub(old, new, tensor)
    return tensor


def on_resuming(settings: Settings, saved: Settings) -> Settings:
    """An earlier release's config.toml does not say how it read its files. Its checkpoint does."""
    how: dict[str, Any] = {name: getattr(saved, name) for name in READING}
    return replace(settings, **how)


def for_other_files(values: dict[str, Any]) -> dict[str, Any]:
    """An earlier way of reading was for that run's own files."""
    return values | dict.fromkeys(READING, False)


def corrections_since(saved: Settings) -> str:
    """A sentence on what may make today's reading of a run's files differ from its own."""
    if saved.legacy_reading:
        return ""
    tops = list(map(Path, (*saved.data, *saved.val_data)))
    suffixes = {inner_suffix(path) for top in tops for path in (top, *top.rglob("*"))}
    corrected = [*CORRECTED.items()] if saved.legacy_folders else []
    corrected += [*CORRECTED_IN_FORMAT_3.items(), *CORRECTED_IN_FORMAT_7.items()]
    changes = [change for kinds, change in corrected if suffixes.intersection(kinds)]
    if any(top.is_dir() for top in tops):
        changes.append("installed packages and what a .gitignore names are left out")
    if saved.task == "lines":
        changes.append("an item of several lines keeps its first indent")
    if saved.legacy_folders and saved.separator:
        changes.append("a separator like --- only cuts on a line of its own")
    return f" If an earlier release began it: now {'; '.join(changes)}." if changes else ""
