"""The one path from the files and folders that a user names to the documents in them."""

import logging
import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from chargpt import limits
from chargpt.corpus.batches import Item
from chargpt.corpus.encodings import NotTextError
from chargpt.corpus.locations import describe, joined_chunks, locate
from chargpt.corpus.readers import open_source, reader_of
from chargpt.corpus.readers.columns import RecordsError
from chargpt.corpus.readers.records import RecordSource
from chargpt.corpus.readers.source import Pair, Source
from chargpt.corpus.reading import Reading
from chargpt.corpus.textfile import inner_suffix
from chargpt.errors import UserError
from chargpt.ownership import is_ours

log = logging.getLogger(__name__)

NOTICES = 12  # shown by a run; `chargpt data` shows them all
HIDDEN, OURS = "it is hidden", "chargpt wrote it"


class Dataset:
    """Every file is in `sources`, or in `skipped` with the reason."""

    def __init__(
        self, paths: Sequence[str], reading: Reading, held_out: Iterable[Path] = ()
    ) -> None:
        self.name, self.reading = describe(paths), reading
        self.sources: list[Source] = []
        self.skipped: list[tuple[Path, str]] = []
        self._held_out = {path.resolve() for path in held_out}
        found = [
            (path, path == top) for top in map(locate, paths) for path in self._walk(top, set())
        ]
        any_records = any(reader_of(path).records for path, _ in found)
        for path, named in found:
            self._add(path, named, any_records)
        self._align_columns()
        if not self.sources:
            reasons = "".join(f"\n  {path}: {why}" for path, why in self._notable_skips()[:NOTICES])
            raise UserError(f"{self.name} holds no text files that can be read.{reasons}")

    def announce(self) -> None:
        notices = [f"Skipping {path}: {reason}" for path, reason in self._notable_skips()]
        notices += [f"{source.path}: {note}." for source in self.sources for note in source.notes]
        if hidden := [str(path) for path, reason in self.skipped if reason == HIDDEN]:
            notices.insert(0, f"Leaving out what is hidden: {describe(hidden)}.")
        for notice in notices[:NOTICES]:
            log.warning(notice)
        if notices[NOTICES:]:
            log.warning(f"...and {len(notices) - NOTICES:,} more, which `chargpt data` lists.")

    @property
    def size(self) -> int:
        return sum(source.path.stat().st_size for source in self.sources)

    def chunks(self) -> Iterator[str]:
        return joined_chunks(self.sources)

    def document_lengths(self) -> Iterator[int]:
        """Of each file or record in `chunks`, with the line break that ends it."""
        if len(self.sources) == 1 and not isinstance(self.sources[0], RecordSource):
            return  # one document divides nothing, and is not worth a second reading
        for source in self.sources:
            records = source.texts() if isinstance(source, RecordSource) else None
            for chunks in [source.chunks()] if records is None else ([text] for text in records):
                length, chunk = 0, "\n"
                for chunk in chunks:
                    length += len(chunk)
                yield length + (not chunk.endswith("\n"))

    def items(self) -> list[str]:
        return self._held(item for source in self.sources for item in source.items())

    def pairs(self) -> list[Pair]:
        if pairs := self._held(pair for source in self.sources for pair in source.pairs()):
            return pairs
        raise UserError(f"{self.name} has no pairs. It needs a source and a target on each line.")

    def _held(self, documents: Iterator[Item]) -> list[Item]:
        cure = "Lists and pairs are held in memory: use a part of it."
        limits.require_at_most(limits.HELD_BYTES, self.size, f"{self.name} has {{}} bytes", cure)
        held = list(islice(documents, limits.ITEMS + 1))
        limits.require_at_most(limits.ITEMS, len(held), f"{self.name} has {{}} items or more", cure)
        return held

    def _walk(self, path: Path, entered: set[Path]) -> list[Path]:
        """In name order, through links too."""
        if not path.is_dir():
            return [path]
        entered.add(path.resolve())
        files = []
        for child in sorted(path.iterdir(), key=lambda child: (child.is_symlink(), child.name)):
            if child.name.startswith("."):
                self.skipped.append((child, OURS if child.name == ".lock" else HIDDEN))
            elif is_ours(child):
                self.skipped.append((child, OURS))
            elif child.is_dir() and child.resolve() in entered:
                self.skipped.append((child, "it leads to a folder that is read already."))
            elif not os.access(child, os.R_OK) or not (child.is_file() or child.is_dir()):
                self.skipped.append((child, "it can't be read, or is no ordinary file."))
            else:
                files += self._walk(child, entered)
        return sorted(files, key=lambda file: unicodedata.normalize("NFC", file.as_posix()))

    def _add(self, path: Path, named: bool, any_records: bool) -> None:
        # --column says that there is a table, even where no file's name does.
        as_table = self.reading.strict and bool(self.reading.column) and not any_records
        no_table = inner_suffix(path) == ".md" or (any_records and not reader_of(path).records)
        markup = reader_of(path).markup and not self.reading.raw
        if path.resolve() in self._held_out:
            self.skipped.append((path, "it is validation data."))
        elif markup and not named:
            self.skipped.append((path, "it is markup. Name it, or pass --raw, to learn that."))
        elif no_table and self.reading.pairs and not named:
            self.skipped.append((path, "it is no table of pairs. If it is, name it."))
        else:
            try:
                self.sources.append(source := open_source(path, self.reading, as_table))
                source.notes += ["its markup is learnt too"] if markup else []
            except (NotTextError, RecordsError) as error:
                if named:
                    raise
                self.skipped.append((path, error.reason))

    def _align_columns(self) -> None:
        """Files that name the same two columns in another order go the first one's way."""
        orders: dict[frozenset[str], list[str]] = {}
        for source in self.sources:
            if isinstance(source, RecordSource) and source.table.has_header:
                order = orders.setdefault(frozenset(source.columns), source.columns)
                if order != source.columns:
                    source.columns = order
                    source.notes[-1] = f"reading {order[0]!r} -> {order[1]!r}, as in the others"

    def _notable_skips(self) -> list[tuple[Path, str]]:
        return [(path, reason) for path, reason in self.skipped if reason not in (HIDDEN, OURS)]
