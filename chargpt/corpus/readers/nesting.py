"""Finding the records in a JSON value, at any depth.

What a list holds are records, and so are the values of an object that is keyed by ids. Any other
object is opened: its lists and objects are searched in turn, and its other fields are one record.
"""

import re
from collections.abc import Iterator
from typing import Any

from chargpt.corpus.readers.columns import PLAIN_SHARE
from chargpt.corpus.readers.fields import WHOLE_ROW, Number, is_pieces

Place = tuple[str, ...]  # the keys that lead there
Found = Iterator[tuple[Place, list[Any]]]

ROW_LABEL = re.compile(r"-?\d[\d.:TZ +-]*")  # a number or a date, as in a data frame's index
FEWEST_ENTRIES = 8  # of an object of texts, before its keys are taken for titles
MOST_COLUMNS = 50  # an object with more inner keys than this, and few outer ones, is by column


def find_records(value: Any, apart: bool, place: Place = (), turns: bool = False) -> Found:
    """`apart` makes a record of each string of a list that stands beside other fields.

    `turns` keeps a list of objects together, where it is in a list itself.
    """
    if isinstance(value, list):
        yield place, list(_elements(value, turns))
    elif not isinstance(value, dict):
        yield place, [value]
    elif turns and len(value) >= FEWEST_ENTRIES and all(map(_holds_objects, value.values())):
        yield place, list(value.values())
    elif (rows := _rows(value, apart)) is not None:
        yield place, rows
    elif len(value) == 1 and isinstance(inner := next(iter(value.values())), list | dict):
        (key,) = value
        yield from (
            [(place, [value])]
            if is_pieces(key, inner)
            else find_records(inner, apart, (*place, key), turns)
        )
    else:
        yield from _opened(value, apart, place, turns)


def _elements(values: list[Any], turns: bool) -> Iterator[Any]:
    """A list of plain values is a row. Any other list in a list is only more of it."""
    for value in values:
        inner = list if turns else (list, dict)
        if isinstance(value, list) and any(isinstance(part, inner) for part in value):
            yield from _elements(value, turns)
        else:
            yield value


def _rows(value: dict[str, Any], apart: bool) -> list[Any] | None:
    """The records of an object that is a table: by its ids, or in one of pandas' orientations."""
    parts, names, rows = list(value.values()), value.get("columns"), value.get("data")
    if _is_plain(names) and isinstance(rows, list) and all(map(_is_plain, rows)):
        return [dict(zip(map(str, names or ()), row, strict=False)) for row in rows]
    if value.keys() == {"name", "index", "data"} and isinstance(rows, list):
        return rows
    if len(parts) < 2:
        return None
    if all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts):
        labels = list(parts[0])
        by_column = _are_labels(labels) and not _are_labels(list(value))
        of_one_kind = all(len({type(c) for c in part.values() if c}) == 1 for part in parts)
        tall = max(FEWEST_ENTRIES, 2 * len(parts)) if of_one_kind else max(MOST_COLUMNS, len(parts))
        if by_column or len(labels) > tall:
            return [{name: cells[label] for name, cells in value.items()} for label in labels]
        groups = len(parts) < FEWEST_ENTRIES and any(map(_is_plain, parts[0].values()))
        return None if apart and groups else parts
    if _is_plain(parts) and _are_labels(list(value)):
        return parts
    titled = len(parts) >= FEWEST_ENTRIES and all(type(part) is str for part in parts)
    if titled and "text" not in value and not _one_outweighs(parts):
        return [{"key": key, "text": text} for key, text in value.items()]
    return None


def _opened(value: dict[str, Any], apart: bool, place: Place, turns: bool) -> Found:
    lists = {key: part for key, part in value.items() if part and _is_plain(part)}
    texts = {key: part for key, part in lists.items() if Number not in map(type, part)}
    columns = len(lists) > 1 and len(set(map(len, lists.values()))) == 1
    side_by_side = len(texts) > 1 and not columns and not _one_outweighs(list(texts.values()))
    own = {}
    for key, part in value.items():
        if side_by_side and key in texts:
            yield (*place, key), [{WHOLE_ROW: cell} for cell in (part if apart else [part])]
        elif key in lists and apart:
            yield from () if columns else [(place, [{key: cell} for cell in part])]
        elif key not in lists and isinstance(part, list | dict) and not is_pieces(key, part):
            yield from find_records(part, apart, (*place, key), turns)
        else:
            own[key] = part
    if columns and apart:
        yield (
            place,
            [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)],
        )
    if own:
        yield place, [own]


def _is_plain(value: Any) -> bool:
    return isinstance(value, list) and not any(isinstance(part, list | dict) for part in value)


def _holds_objects(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(part, dict) for part in value)


def _are_labels(keys: list[str]) -> bool:
    return bool(keys) and all(map(ROW_LABEL.fullmatch, keys))


def _one_outweighs(parts: list[Any]) -> bool:
    sizes = [len(str(part)) for part in parts]
    return max(sizes) >= PLAIN_SHARE * sum(sizes)
