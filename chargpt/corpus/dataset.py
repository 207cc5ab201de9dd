"""The one path from the files and folders that a user names to the documents in them."""

import logging
import os
import re
import unicodedata
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from chargpt import limits
from chargpt.corpus.batches import Item
from chargpt.corpus.locations import describe, joined_chunks, locate
from chargpt.corpus.readers import open_source, reader_of
from chargpt.corpus.readers.columns import RecordsError
from chargpt.corpus.readers.records import RecordSource
from chargpt.corpus.readers.source import Pair, Source
from chargpt.corpus.reading import Reading
from chargpt.corpus.textfile import NotTextError, inner_suffix
from chargpt.errors import UserError
from chargpt.ownership import is_ours

log = logging.getLogger(__name__)

NOTICES = 12  # shown by a run; `chargpt data` shows them all
HIDDEN, OURS, LITTER = "it is hidden", "chargpt wrote it", "a program left it there"
LITTER_NAMES = (
    r"(?i)~\$.*|.+~|desktop\.ini|thumbs\.db|__macosx|icon\r|.+\.(lnk|crdownload|part|tmp)"
)


class Dataset:
    """Every file is in `sources`, or in `skipped` with the reason."""

    def __init__(
        self, paths: Sequence[str], reading: Reading, held_out: Iterable[Path] = ()
    ) -> None:
        self.name, self.reading = describe(paths), reading
        self.sources: list[Source] = []
        self.skipped: list[tuple[Path, str]] = []
        self._taken = {_identity(path): "it is validation data." for path in held_out}
        tops = list(map(locate, paths))
        self._named = set(tops)  # a fault in one of these stops the command
        found = [path for top in tops for path in self._walk(top, set())]
        any_records = any(reader_of(path).records for path in found)
        for path in found:
            self._add(path, any_records)
        self._align_columns()
        self._require_a_source()

    def notes(self, source: Source) -> list[str]:
        """What the owner of a file should know of how it is read."""
        try:
            return [*filter(None, [source.omissions().sentence()]), *source.notes]
        except UserError:  # which will be met, and told, when the file is read
            return source.notes

    def announce(self) -> None:
        notices = [f"Skipping {path}: {reason}" for path, reason in self._notable_skips()]
        notes = [(source.path, note) for source in self.sources for note in self.notes(source)]
        notes.sort(key=lambda note: " are left out, " not in note[1])
        notices += [f"{path}: {note}." for path, note in notes]
        for reason, what in ((HIDDEN, "what is hidden"), (LITTER, "what programs left there")):
            if paths := [str(path) for path, why in self.skipped if why == reason]:
                notices.insert(0, f"Leaving out {what}: {describe(paths)}.")
        for notice in notices[:NOTICES]:
            log.warning(notice)
        if notices[NOTICES:]:
            log.warning(f"...and {len(notices) - NOTICES:,} more, which `chargpt data` lists.")

    def drop_unreadable(self) -> bool:
        """Read each file of a folder to its end, and skip those that fail. Tells if any did."""
        before = len(self.sources)
        for source in [source for source in self.sources if source.path not in self._named]:
            with self._skipping_on_failure(source):
                deque(source.pairs() if self.reading.pairs else source.chunks(), maxlen=0)
        return len(self.sources) < before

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
        return self._held(lambda source: source.items())

    def pairs(self) -> list[Pair]:
        if pairs := self._held(lambda source: source.pairs()):
            return pairs
        raise UserError(f"{self.name} has no pairs. It needs a source and a target on each line.")

    def _held(self, read: Callable[[Source], Iterator[Item]]) -> list[Item]:
        cure = "Lists and pairs are held in memory: use a part of it."
        limits.require_at_most(limits.HELD_BYTES, self.size, f"{self.name} has {{}} bytes", cure)
        held: list[Item] = []
        for source in list(self.sources):
            with self._skipping_on_failure(source):
                held += list(islice(read(source), limits.ITEMS + 1 - len(held)))
            limits.require_at_most(
                limits.ITEMS, len(held), f"{self.name} has {{}} items or more", cure
            )
        return held

    @contextmanager
    def _skipping_on_failure(self, source: Source) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            if source.path in self._named:
                raise
            self.sources.remove(source)
            self.skipped.append((source.path, reason := _reason(source.path, error)))
            self._require_a_source()
            log.warning(f"Skipping {source.path}: {reason}")

    def _require_a_source(self) -> None:
        if not self.sources:
            reasons = "".join(f"\n  {path}: {why}" for path, why in self._notable_skips()[:NOTICES])
            raise UserError(f"{self.name} holds no text files that can be read.{reasons}")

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
            elif reason := self._unwanted(child):
                self.skipped.append((child, reason))
            elif child.is_dir() and child.resolve() in entered:
                self.skipped.append((child, "it leads to a folder that is read already."))
            elif not os.access(child, os.R_OK) or not (child.is_file() or child.is_dir()):
                self.skipped.append((child, "it can't be read, or is no ordinary file."))
            else:
                files += self._walk(child, entered)
        return sorted(files, key=lambda file: unicodedata.normalize("NFC", file.as_posix()))

    def _unwanted(self, path: Path) -> str | None:
        """Why something in a folder is none of its owner's text."""
        page = path.name.removesuffix("_files")  # a browser saves a page's scripts beside it
        of_a_page = page != path.name and any(
            path.with_name(page + s).exists() for s in (".html", ".htm")
        )
        return LITTER if of_a_page or re.fullmatch(LITTER_NAMES, path.name) else None

    def _add(self, path: Path, any_records: bool) -> None:
        named, reader = path in self._named, reader_of(path)
        # A field's name says that there is a table, even where no file's name does.
        as_table = self.reading.strict and bool(self.reading.wanted) and not any_records
        no_table = inner_suffix(path) == ".md" or (any_records and not reader.records)
        markup = reader.markup and not self.reading.raw
        if reason := self._taken.get(_identity(path)):
            self.skipped.append((path, reason))
        elif markup and not named:
            self.skipped.append((path, "it is markup. Name it, or pass --raw, to learn that."))
        elif no_table and self.reading.pairs and not named:
            self.skipped.append((path, "it is no table of pairs. If it is, name it."))
        elif no_table and self.reading.template and self.reading.strict and not named:
            self.skipped.append((path, "it has no fields for --template. To learn it, name it."))
        else:
            try:
                source = self._open(path, as_table)
            except UserError as error:
                if named:
                    raise
                self.skipped.append((path, _reason(path, error)))
                return
            source.notes += ["its markup is learnt too"] if markup else []
            self._take(source)

    def _open(self, path: Path, as_table: bool) -> Source:
        return open_source(path, self.reading, as_table)

    def _take(self, source: Source) -> None:
        self.sources.append(source)
        self._taken[_identity(source.path)] = f"it is read already, as {source.path}."

    def _align_columns(self) -> None:
        """Files that have the same columns in another order go the first one's way."""
        by_number = any(map(str.isdigit, self.reading.wanted))
        orders: dict[frozenset[str], list[str]] = {}
        for source in self.sources:
            if isinstance(source, RecordSource) and source.table.has_header and source.columns:
                alike = frozenset(source.table.names if by_number else source.columns)
                if (order := orders.setdefault(alike, source.columns)) != source.columns:
                    source.columns, named = order, " -> ".join(map(repr, order))
                    source.notes = [note for note in source.notes if not note.startswith("reading")]
                    source.notes.append(f"reading {named}, as in the others")

    def _notable_skips(self) -> list[tuple[Path, str]]:
        return [(path, why) for path, why in self.skipped if why not in (HIDDEN, OURS, LITTER)]


def _identity(path: Path) -> Hashable:
    """The same for every link to a file. Some file systems number none of theirs."""
    status = path.stat()
    return (status.st_dev, status.st_ino) if status.st_ino else path.resolve()


def _reason(path: Path, error: UserError) -> str:
    if isinstance(error, NotTextError | RecordsError):
        return error.reason
    return re.sub(
        rf"^{re.escape(str(path))}([:,] )?", lambda name: "" if name[1] else "it", str(error)
    )
