"""The one path from the files and folders that a user names to the documents in them."""

import logging
import re
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from chargpt import limits
from chargpt.corpus.batches import Item
from chargpt.corpus.locations import describe, joined_chunks
from chargpt.corpus.readers import open_source, reader_of
from chargpt.corpus.readers.columns import TEXT_NAMES, RecordsError
from chargpt.corpus.readers.records import RecordSource
from chargpt.corpus.readers.source import Pair, Source
from chargpt.corpus.reading import Reading
from chargpt.corpus.textfile import NotTextError, inner_suffix
from chargpt.corpus.walk import HIDDEN, IGNORED, LITTER, OURS, Walk, is_litter
from chargpt.errors import UserError

log = logging.getLogger(__name__)

NOTICES = 12  # shown by a run; `chargpt data` shows them all
IN_ONE_LINE = {HIDDEN: "what is hidden", LITTER: "what programs left there"}
IN_ONE_LINE |= {IGNORED: "what a .gitignore names"}


class Dataset:
    """Every file is in `sources`, or in `skipped` with the reason."""

    _archives: Mapping[Path, Any] = {}

    def __init__(
        self, paths: Sequence[str], reading: Reading, held_out: Iterable[Path] = ()
    ) -> None:
        self.name, self.reading = describe(paths), reading
        self.sources: list[Source] = []
        self._taken = {_identity(path): "it is validation data." for path in held_out}
        walk = Walk(self._unwanted)
        found = [path for source in paths for path in walk.files(source)]
        self.skipped, self._archives = walk.skipped, walk.archives
        self._named = walk.named  # a fault in one of these stops the command
        any_records = any(reader_of(path).records for path in found)
        for path in found:
            self._add(path, any_records)
        self._align_columns()
        self._take_one_field()
        self._require_a_source()

    def notes(self, source: Source) -> list[str]:
        """What the owner of a file should know of how it is read."""
        try:
            return [*filter(None, [source.omissions().sentence()]), *source.notes]
        except UserError:  # which will be met, and told, when the file is read
            return source.notes

    def shown(self, text: str) -> str:
        """With each unpacked file named by its archive."""
        for archive, folder in self._archives.items():
            text = text.replace(folder.value.name, str(archive))
        return text

    def announce(self) -> None:
        notices = [f"Skipping {path}: {reason}" for path, reason in self._notable_skips()]
        notes = [(source.path, note) for source in self.sources for note in self.notes(source)]
        notes.sort(key=lambda note: " are left out, " not in note[1])
        notices += [f"{path}: {note}." for path, note in notes]
        for reason, what in IN_ONE_LINE.items():
            if paths := [str(path) for path, why in self.skipped if why == reason]:
                notices.insert(0, f"Leaving out {what}: {describe(paths)}.")
        for notice in notices[:NOTICES]:
            log.warning(self.shown(notice))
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
            log.warning(self.shown(f"Skipping {source.path}: {reason}"))

    def _require_a_source(self) -> None:
        if not self.sources:
            reasons = "".join(f"\n  {path}: {why}" for path, why in self._notable_skips()[:NOTICES])
            raise UserError(
                f"{self.name} holds no text files that can be read.{self.shown(reasons)}"
            )

    def _unwanted(self, path: Path) -> str | None:
        return LITTER if is_litter(path) else None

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
                source.follow(orders.setdefault(alike, source.columns))

    def _take_one_field(self) -> None:
        """An export of chats has its messages in one field, and files that describe the rest."""
        files = [s for s in self.sources if isinstance(s, RecordSource) and s.guessed]
        files = [s for s in files if inner_suffix(s.path).startswith(".json") and not s.columns[1:]]
        for field, count in Counter(s.columns[0] for s in files).most_common(1):
            for source in files if field in TEXT_NAMES and count > 1 else ():
                if field in source.table.names:
                    source.follow([field])
                elif source.path not in self._named and _describes(source.columns[0]):
                    self.sources.remove(source)
                    self.skipped.append((source.path, f"it has no {field!r}, as the others do."))

    def _notable_skips(self) -> list[tuple[Path, str]]:
        return [(path, why) for path, why in self.skipped if why not in (OURS, *IN_ONE_LINE)]


def _describes(field: str) -> bool:
    """Such as a room's purpose.value, or a user's real_name."""
    return field.endswith("name") or ("." in field and field.split(".")[-1] not in TEXT_NAMES)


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
