"""Files of records, such as a table's rows. A field or a template is the text; two are a pair."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

from chargpt.cli import counted
from chargpt.corpus.readers import columns
from chargpt.corpus.readers.columns import (
    Flattener,
    NestedRecord,
    Records,
    RecordsError,
    is_by_id,
    is_pieces,
)
from chargpt.corpus.readers.source import (
    HIDDEN,
    SAMPLED_RECORDS,
    Omissions,
    Pair,
    Source,
    checked_pair,
)
from chargpt.corpus.reading import (
    Line,
    Reading,
    Template,
    normalise,
    refuse_in_doubt,
    split_at,
    trimmed,
)
from chargpt.corpus.textfile import CHUNK_BYTES

log = logging.getLogger(__name__)


SURVEYED_RECORDS = 20_000  # in which what is left out is counted


class Table(Protocol):
    """What the reader of a kind of table gives."""

    names: list[str]  # of the fields
    has_header: bool
    counted_in: str  # what the numbers of `records` count, such as "line"
    elsewhere: Counter[str]  # the characters of the file's text that are in no record, by place

    @property
    def notes(self) -> list[str]: ...

    @property
    def lists(self) -> Set[str]:
        """The fields that hold several texts in one record."""

    def records(self) -> Iterator[tuple[int, dict[str, str]]]: ...


class RecordSource(Source):
    """Each record gives one document. `form` is the file's encoding, or its kind."""

    def __init__(self, path: Path, reading: Reading, table: Table, form: str) -> None:
        super().__init__(path, reading)
        self.table, self.form = table, form
        first = [record for _, record in islice(table.records(), SAMPLED_RECORDS)]
        self.notes, self.columns, self._counted = list(table.notes), list[str](), False
        self._filler: Filler | None = None
        self.guessed = False  # which columns to read
        if not first:
            if table.has_header and table.names:
                cure = "If that row is data, pass --header no."
                refuse_in_doubt(f"{path} has a header and no rows below it. {cure}")
            return
        wanted = reading.wanted
        if wanted and (reading.strict or columns.has_columns(table.names, wanted)):
            cure = "Name those in --template." if reading.template else "Pass --column with one."
            self.columns = columns.named_columns(self.path, table.names, wanted, cure)
            if reading.template:
                self._filler = Filler(path, Template(reading.template), self.columns, first)
        elif not reading.pairs:
            self.columns = [columns.text_column(self.path, table.names, first, reading.items)]
        elif len(table.names) < 2:
            self.columns = [*table.names, ""]  # the first row will be refused by its line
        else:
            self.columns = columns.pair_columns(self.path, table.names, first, table.has_header)
            if table.lists & set(self.columns):  # such as the roles and turns of a chat
                raise columns.unclear_pair(self.path, table.names)
        self.guessed = not ((wanted and reading.strict) or self._filler)
        if self.guessed and (len(table.names) > len(self.columns) or table.has_header):
            self.notes.append(f"reading {self._named()} (--column picks another)")

    def follow(self, columns: list[str]) -> None:
        """Read the columns that other files are read by."""
        if columns != self.columns:
            self.columns = columns
            self.notes = [note for note in self.notes if not note.startswith("reading")]
            self.notes.append(f"reading {self._named()}, as in the others")

    def describe(self) -> str:
        return f"records, {self.form}, {self._named()}"

    def omissions(self) -> Omissions:
        read, unread = 0, []
        for _, record in islice(self.table.records(), SURVEYED_RECORDS):
            texts = [record.get(name, "") for name in self.columns]
            read += sum(map(len, texts))
            known = "".join("".join(texts).split())  # an export may hold a text in two forms
            others = (cell for cell in record.items() if cell[0] not in self.columns)
            unread.append({k: v for k, v in others if "".join(v.split()) not in known})
        places = Counter({f"in {name!r}": n for name, n in columns.text_sizes(unread).items()})
        cure = "--template can name them" if self._filler else "--column picks another"
        if len(unread) == SURVEYED_RECORDS:
            cure = f"counted in the first {SURVEYED_RECORDS:,} records; {cure}"
        places += self.table.elsewhere
        return Omissions(read, places, "" if places.keys() == {HIDDEN} else cure)

    def chunks(self) -> Iterator[str]:
        texts: list[str] = []
        size = 0
        for text in self.texts():
            texts.append(text if text.endswith("\n") else f"{text}\n")
            if (size := size + len(text)) >= CHUNK_BYTES:
                yield "".join(texts)
                texts, size = [], 0
        if texts:
            yield "".join(texts)

    def items(self) -> Iterator[str]:
        if self.reading.whole_files and self._filler:  # as where each file is a conversation
            yield from super().items()
            return
        separator = self.reading.separator
        for text in self.texts():
            yield from split_at(text, separator) if separator else [trimmed(text)]

    def pairs(self) -> Iterator[Pair]:
        for line, record in self.table.records():
            if any(record.values()):
                cells = [record.get(name, "").strip() for name in self.columns]
                yield checked_pair(f"{self.path}, {self.table.counted_in} {line}", cells)

    def texts(self) -> Iterator[str]:
        lacking, instead, filler = 0, Counter[str](), self._filler
        for _, record in self.table.records():
            text = filler.document(record) if filler else record.get(self.columns[0], "")
            if text.strip():
                yield text
            elif any(record.values()):
                lacking += 1
                instead.update(columns.text_sizes([record]))
        if lacking and not self._counted:
            most = "".join(
                f" They have {n:,} characters in {k!r}." for k, n in (+instead).most_common(1)
            )
            needed = f"column {filler.names[filler.main]!r}" if filler else self._named()
            log.warning(f"{self.path}: {lacking:,} records have nothing in {needed}.{most}")
        for field, count in filler.empty.items() if filler and not self._counted else ():
            fate = "those turns are left out" if filler and field == filler.main else "left blank"
            log.warning(f"{self.path}: {{{field}}} is empty in {counted(count, 'place')} ({fate}).")
        self._counted = True

    def _named(self) -> str:
        if self._filler:
            return f"columns {', '.join(map(repr, self.columns))}"
        return f"column {' -> '.join(map(repr, self.columns))}" if self.columns else "no rows"


# Filling a template from a record. Lines that name a list's fields come once for each turn --------

Keys = tuple[str, ...]


class Filler:
    """A record or a turn is left out if it lacks the main field: the one with most text."""

    def __init__(
        self, file: object, template: Template, columns: list[str], first: Records
    ) -> None:
        self.file, self.lines = file, template.lines
        self.names = dict(zip(template.fields, columns, strict=True))
        self.main = max(self.names, key=lambda f: sum(len(r.get(self.names[f], "")) for r in first))
        self.empty = Counter[str]()  # how often each field had nothing in it

    def document(self, record: dict[str, str]) -> str:
        cells = {field: trimmed(record.get(name, "")) for field, name in self.names.items()}
        if not cells[self.main]:
            return ""
        if isinstance(record, NestedRecord):
            paths = {field: record.paths.get(name, name) for field, name in self.names.items()}
            lines = self._nested(_Scope(record.value, paths, record.flattener), self.lines)
        else:
            lines = (self._filled(line, cells) for line in self.lines)
        return normalise("\n".join(lines))

    def _nested(self, scope: "_Scope", lines: Sequence[Line]) -> Iterator[str]:
        lists, start = [self._list_of(scope, line) for line in lines], 0
        while start < len(lines):
            keys, end = lists[start], start + 1
            if not keys:
                yield from (self._filled(lines[start], row) for row in scope.rows(lines[start]))
                start = end
                continue
            for later in range(start, len(lines)):  # to its last line before another list's
                if lists[later] not in ((), keys):
                    break
                end = later + 1 if lists[later] else end
            block, start = lines[start:end], end
            speaks = any(self.main in line.fields for line in block)
            for turn in scope.turns(keys):
                if speaks and not turn.cell(self.main):
                    self.empty[self.main] += 1
                else:
                    yield from self._nested(turn, block)

    def _list_of(self, scope: "_Scope", line: Line) -> Keys:
        lists = dict(filter(None, map(scope.list_above, line.fields)))
        if sum(length > 1 for length in lists.values()) > 1:
            raise RecordsError(
                self.file,
                f"the line {line.text!r} of --template names fields of several lists: "
                f"{', '.join(map('.'.join, lists))}. Give each list a line of its own.",
            )
        return max(lists, key=lists.__getitem__, default=())

    def _filled(self, line: Line, cells: Mapping[str, str]) -> str:
        self.empty.update(field for field in line.fields if not cells[field])
        return line.fill(cells)


class _Scope:
    """A record, in which one turn may stand in the place of its list."""

    def __init__(self, value: Any, paths: Mapping[str, str], flattener: Flattener) -> None:
        self.value, self.paths, self.flattener = value, paths, flattener

    def list_above(self, field: str) -> tuple[Keys, int] | None:
        """The outermost list that the field lies in, and its length."""
        keys, inner = self._follow(field)
        above = ".".join(keys) != self.paths[field] and (isinstance(inner, list) or is_by_id(inner))
        return (keys, len(inner)) if above else None

    def turns(self, keys: Keys) -> Iterator["_Scope"]:
        held = self.value
        for key in keys:
            held = held[key]
        for turn in held.values() if isinstance(held, dict) else held:
            yield _Scope(_replaced(self.value, keys, turn), self.paths, self.flattener)

    def cell(self, field: str) -> str:
        return self._text(field, *self._follow(field))

    def rows(self, line: Line) -> Iterator[dict[str, str]]:
        """One; or if the line names only lists of strings of one length, one for each place."""
        found = {field: self._follow(field) for field in line.fields}
        lengths = {
            len(inner) if isinstance(inner, list) and not is_pieces(keys[-1], inner) else 0
            for keys, inner in found.values()
        }
        if len(lengths) != 1 or not all(lengths):
            yield {field: self._text(field, *found[field]) for field in found}
            return
        for place in range(*lengths):
            yield {f: self._text(f, keys, inner[place]) for f, (keys, inner) in found.items()}

    def _text(self, field: str, keys: Keys, inner: Any) -> str:
        return trimmed(self.flattener.record({".".join(keys): inner}).get(self.paths[field], ""))

    def _follow(self, field: str) -> tuple[Keys, Any]:
        """Towards a field, as far as the first list. A key may have dots of its own."""
        keys: Keys = ()
        inner, rest = self.value, f"{self.paths[field]}."
        while rest and isinstance(inner, dict) and not (keys and is_by_id(inner)):
            if (key := next((k for k in inner if rest.startswith(f"{k}.")), None)) is None:
                return keys, None
            keys, inner, rest = (*keys, key), inner[key], rest[len(key) + 1 :]
        return keys, inner


def _replaced(value: Any, keys: Keys, turn: Any) -> Any:
    return value | {keys[0]: _replaced(value[keys[0]], keys[1:], turn)} if keys else turn
