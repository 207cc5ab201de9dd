"""One table from the several that a file may hold: a workbook's sheets, or the lists of JSON."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from chargpt.corpus.readers.columns import text_sizes
from chargpt.corpus.readers.fields import WHOLE_ROW, NestedRecord


class Part(NamedTuple):
    place: tuple[str, ...]  # the keys that lead to it, or a sheet's name
    records: list[tuple[int, dict[str, str]]]

    def names(self) -> list[str]:
        return list(dict.fromkeys(name for _, record in self.records for name in record))


class Pool:
    """The parts that have the wanted fields, or else those that have the field with most text."""

    def __init__(self, parts: Sequence[Part], wanted: Sequence[str]) -> None:
        sizes = [text_sizes(record for _, record in part.records) for part in parts]
        renamings = [_renaming(part, wanted) for part in parts]
        taken = [renaming is not None for renaming in renamings]
        self.has_wanted = any(taken)
        if not self.has_wanted:
            totals = Counter[str]()
            for each in sizes:
                totals.update(each)
            main = [name for name, size in totals.most_common(1) if size]
            taken = [not main or main[0] in each for each in sizes]

        self.taken: list[Part] = []
        self.elsewhere = Counter[str]()  # the characters of text in the other parts
        others = []
        for part, renaming, size, take in zip(parts, renamings, sizes, taken, strict=True):
            if take:
                self.taken.append(_renamed(part, renaming) if renaming else part)
                continue
            paths = {".".join((*part.place, name)): count for name, count in size.items()}
            self.elsewhere.update({f"in {path!r}": count for path, count in paths.items()})
            others += list(paths)
        self.names = list(dict.fromkeys(name for part in self.taken for name in part.names()))
        if wanted and not self.has_wanted:  # for the message that refuses it
            self.names += others

    def records(self) -> Iterator[tuple[int, dict[str, str]]]:
        return (record for part in self.taken for record in part.records)


def _renaming(part: Part, wanted: Sequence[str]) -> dict[str, str] | None:
    """If the part has all that is wanted: those of its fields that were named by a path."""
    names, place, found = part.names(), "".join(f".{key}" for key in part.place), {}
    for want in wanted:
        ending = f".{want.casefold()}"
        if any(f".{name.casefold()}".endswith(ending) for name in names):
            continue
        matches = [name for name in names if f"{place}.{name}".casefold().endswith(ending)]
        if not matches and names in (["text"], [WHOLE_ROW]) and place.casefold().endswith(ending):
            matches = names  # a list of strings goes by its key
        if not matches:
            return None
        found[matches[0]] = want
    return found if wanted and not all(map(str.isdigit, wanted)) else None


def _renamed(part: Part, names: dict[str, str]) -> Part:
    def renamed(record: dict[str, str]) -> dict[str, str]:
        cells = {names.get(name, name): cell for name, cell in record.items()}
        if isinstance(record, NestedRecord):
            cells = NestedRecord(cells, record.value, record.flattener)
            cells.paths = {new: old for old, new in names.items()}
        return cells

    return Part(part.place, [(number, renamed(record)) for number, record in part.records])
