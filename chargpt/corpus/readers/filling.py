"""Filling a template from a record. Lines that name a list's fields come once for each turn."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from chargpt.corpus.readers.columns import Records, RecordsError
from chargpt.corpus.readers.fields import Flattener, NestedRecord, is_by_id, is_pieces
from chargpt.corpus.reading import normalise
from chargpt.corpus.template import Line, Template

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
        cells = {field: record.get(name, "").strip() for field, name in self.names.items()}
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
        return self.flattener.record({".".join(keys): inner}).get(self.paths[field], "").strip()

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
