"""The columns of a table: which is the text, or which two are a pair. In doubt, refuse."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from chargpt.corpus.reading import normalise
from chargpt.errors import UserError

# Older runs are read by these three too, so a new name belongs in OTHER_NAMES.
SOURCE_NAMES = {"source", "src", "input", "question", "prompt", "word", "from", "original"}
TARGET_NAMES = {"target", "tgt", "trg", "output", "answer", "response", "completion", "to"}
TARGET_NAMES |= {"translation", "phonemes", "pronunciation"}
LANGUAGE_NAMES = {"english", "chinese", "mandarin", "french", "german", "spanish", "japanese"}
LANGUAGE_NAMES |= {"russian", "italian", "portuguese", "korean", "arabic", "hindi", "dutch"}
LANGUAGE_NAMES |= {"en", "zh", "fr", "de", "es", "ja", "ru", "eng", "cmn", "fra", "deu", "spa"}
OTHER_NAMES = {"id", "name", "text", "title", "item", "line", "sentence", "content", "lyric"}
OTHER_NAMES |= {"polish", "czech", "swedish", "turkish", "greek", "ukrainian", "latin", "hebrew"}
OTHER_NAMES |= {"tweet", "comment", "review", "quote", "message", "body", "poem", "caption"}
TEXT_NAMES = {"text", "content", "body", "message", "lyric", "lyrics"}
PLAIN_SHARE = 0.8  # of all the letters: a column with so many plainly is the text
Records = Sequence[dict[str, str]]


class RecordsError(UserError):
    """In a folder, such a file is skipped."""

    def __init__(self, file: object, reason: str) -> None:
        super().__init__(f"{file}: {reason}")
        self.reason = reason


class ColumnError(RecordsError):
    def __init__(self, file: object, problem: str, names: Sequence[str], cure: str) -> None:
        listed = ", ".join(map(repr, names[:30])) + (" and more" if names[30:] else "")
        super().__init__(file, f"{problem}; its columns are {listed or 'none'}. {cure}")


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?\d[\d.,]*", cell))


def is_column_name(cell: str) -> bool:
    known = SOURCE_NAMES | TARGET_NAMES | LANGUAGE_NAMES | OTHER_NAMES
    words = _words(cell)
    return len(words) <= 2 and any({word, word.removesuffix("s")} & known for word in words)


def named_columns(
    file: object, names: Sequence[str], wanted: Sequence[str], cure: str = "Pass --column with one."
) -> list[str]:
    """By name or the end of a dotted one, in any letter case, or by number from 1."""
    known = {str(number): name for number, name in enumerate(names, 1)}
    known |= {name.casefold(): name for name in names} | {name: name for name in names}
    found = []
    for want in wanted:
        exact = known.get(want) or known.get(want.casefold())
        matches = (
            [exact] if exact else [n for n in names if n.casefold().endswith(f".{want.casefold()}")]
        )
        if len(matches) != 1:
            problem = (
                f"several columns end in {want!r}" if matches else f"it has no column {want!r}"
            )
            raise ColumnError(file, problem, matches or names, cure)
        found += matches
    return found


def has_columns(names: Sequence[str], wanted: Sequence[str]) -> bool:
    return all(any(f".{n}".casefold().endswith(f".{w.casefold()}") for n in names) for w in wanted)


def is_list_title(cell: str) -> bool:
    """Stricter, for a lone column: an item of the list could be any words at all."""
    words = _words(cell)
    return is_column_name(cell) and (len(words) == 1 or words[-1] in ("name", "names"))


def text_column(file: object, names: Sequence[str], records: Records, items: bool) -> str:
    """`items` is for a list, which is as likely to be the names as the longer notes on them."""
    filled = _filled(names, records)
    cure = "Pass --column with one, or --raw to learn the file as it stands."
    empty = [name for name in names if name not in filled and not name.isdigit()]
    only_ids = all(is_number(record.get(name) or "0") for record in records for name in filled)
    no_prose = only_ids or all(
        len({r.get(name) for r in records}) < len(records) / 4 for name in filled
    )
    if empty and no_prose and (only_ids or "text" in map(str.casefold, empty)):
        raise ColumnError(
            file, f"it has only ids and labels, and nothing in {empty[0]!r}", names, cure
        )
    if len(filled) == 1:
        return filled[0]
    if called_text := [name for name in filled if name.casefold() == "text"]:
        return called_text[0]
    # A label or a line of boilerplate counts once, however many records repeat it.
    cells = _distinct_cells(records)
    letters = {name: sum(map(_letters, cells.get(name, ()))) for name in filled}
    most = max(filled, key=letters.__getitem__, default="")
    rivals = {name for name in filled if items and name.casefold() in ("name", "names")}
    if letters.get(most) and rivals <= {most}:
        plain = letters[most] >= PLAIN_SHARE * sum(letters.values())
        if plain or [name for name in filled if _words(name)[-1] in TEXT_NAMES] == [most]:
            return most
        every = sum(_letters(cell) for record in records for cell in record.values())
        if sum(_letters(record.get(most, "")) for record in records) >= PLAIN_SHARE * every:
            return most
    cure += " To turn one column into another, use --config seq2seq."
    raise ColumnError(file, "no one column plainly is the text", names, cure)


def pair_columns(file: object, names: Sequence[str], records: Records, headed: bool) -> list[str]:
    sources, targets, languages = (
        [name for name in names if _plain_name(name) in known]
        for known in (SOURCE_NAMES | {"instruction"}, TARGET_NAMES, LANGUAGE_NAMES)
    )
    filled = _filled(names, records)
    by_name = [found for found in (sources + targets, languages) if len(found) == 2]
    if len(by_name) == 1 and len(sources) < 2 and len(targets) < 2:
        return by_name[0]
    texts = [name for name in filled if not {"id", "index", "#"} & set(_words(name))]
    if len(texts) == 2:
        return texts[::-1] if texts[0] in targets or texts[1] in sources else texts
    if len(filled) > 2 and not headed:  # the usual download: source, target, credits
        firsts = [record.get(filled[0], "") for record in records]
        ids = all(re.fullmatch(r"(\S{0,8}\d)?", cell) for cell in firsts)
        if not ids and 2 * len(set(firsts)) > len(firsts):
            return filled[:2]
    raise unclear_pair(file, names)


def unclear_pair(file: object, names: Sequence[str]) -> ColumnError:
    cure = "Pass --column with two of them, the source first."
    return ColumnError(file, "which columns are the source and the target is unclear", names, cure)


def text_sizes(records: Iterable[dict[str, str]]) -> Counter[str]:
    """The characters of text in each field: no ids, dates or links, and what repeats only once."""
    cells = _distinct_cells(records)
    return Counter({name: sum(map(len, filter(_is_text, own))) for name, own in cells.items()})


def _distinct_cells(records: Iterable[dict[str, str]]) -> dict[str, set[str]]:
    cells: dict[str, set[str]] = {}
    for record in records:
        for name, cell in record.items():
            cells.setdefault(name, set()).add(cell)
    return cells


def _is_text(cell: str) -> bool:
    start = re.sub(r"<[^<>]*>", "", cell[:1000])[:100]  # a post's tags are no reason to miss it
    return _letters(start) > 3 * sum(map(str.isdigit, start))


def _filled(names: Sequence[str], records: Records) -> list[str]:
    used = {name for record in records for name, cell in record.items() if cell}
    return [name for name in names if name in used] or list(names)


def _letters(cell: str) -> int:
    return 0 if re.fullmatch(r"https?://\S+", cell) else sum(map(str.isalpha, cell[:2000]))


def _words(name: str) -> list[str]:
    return re.split(r"[\s_.-]+", name.casefold())


def _plain_name(name: str) -> str:
    """`Source text` is `source`, but `source_lang` is not."""
    return " ".join(word for word in _words(name) if word not in ("text", "sentence"))


# One nested value as a flat record. An inner field has a dotted name, and a list's are joined -----

WHOLE_ROW = "all"  # the field that joins a row without names, or several lists
MENDED = "text that had UTF-8's bytes for characters is mended (--raw keeps the file as it is)"
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")  # JSON can spell one, as in a cut-off emoji
# No language has these: a control character, or one of two capitals that follows no other.
_MOJIBAKE = re.compile("[\x80-\x9f]|(?<![A-Z])[ÂÃ]")


class Number(str):
    """A number, as it was written."""


class NestedRecord(dict[str, str]):
    """A record with lists in it. It keeps their shape, so that a template can take each turn."""

    def __init__(self, cells: dict[str, str], value: Any, flattener: "Flattener") -> None:
        super().__init__(cells)
        self.value, self.flattener = value, flattener
        self.paths: dict[str, str] = {}  # of the fields that have been given other names


class Flattener:
    """A row without names gives its `cells` as 1, 2, 3..., and as a `whole` under WHOLE_ROW."""

    def __init__(self, cells: bool = True, whole: bool = True) -> None:
        self.cells, self.whole = cells, whole
        self.lists: set[str] = set()  # the fields that have held several texts
        self.bytewise = False  # see is_bytewise

    def record(self, value: Any) -> dict[str, str]:
        if isinstance(value, list):
            cells = dict(zip(map(str, range(1, len(value) + 1)), value, strict=True))
            value = ({WHOLE_ROW: value} if self.whole else {}) | (cells if self.cells else {})
        fields: dict[str, list[str]] = {}
        for name, text in _leaves(value if isinstance(value, dict) else {"text": value}, ""):
            fields.setdefault(name, []).append(text if text.isascii() else self._clean(text))
        self.lists.update(lists := [name for name, texts in fields.items() if texts[1:]])
        record = {name: normalise(_joined(texts)) for name, texts in fields.items()}
        return NestedRecord(record, value, self) if lists else record

    def _clean(self, text: str) -> str:
        if self.bytewise:
            text = _from_bytes(text) or text
        return _HALF_CHARACTER.sub("\ufffd", text).replace("\ufeff", "")


def is_bytewise(values: list[Any]) -> bool:
    """Whether a file spells UTF-8 byte by byte, as Meta's exports do.

    All of its texts must, since a sound one can pass for that by chance: "Ø½" does.
    """
    garbled = False
    for _, text in _leaves(values, ""):
        if not text.isascii():
            if not _from_bytes(text):
                return False
            garbled = garbled or bool(_MOJIBAKE.search(text))
    return garbled


def _from_bytes(text: str) -> str | None:
    try:
        return text.encode("latin-1").decode("utf-8")
    except UnicodeError:
        return None


def is_pieces(name: str, value: Any) -> bool:
    """Whether a list is one text cut up by its formatting: ["Do ", {"text": "not"}, " go"]."""
    if not isinstance(value, list) or not all(isinstance(part, str | dict) for part in value):
        return False
    marked = [part for part in value if isinstance(part, dict)]
    if not any(isinstance(part.get("text"), str) for part in marked):
        return False
    typed = name.rpartition(".")[2] in ("text", "content") and all("type" in p for p in marked)
    return typed or len(marked) < len(value)


def is_by_id(value: Any) -> bool:
    """An object of objects that each repeat their key as "id" is a list, as in ChatGPT's export."""
    parts = value.items() if isinstance(value, dict) else ()
    return bool(parts) and all(isinstance(p, dict) and p.get("id") == key for key, p in parts)


def _leaves(value: Any, name: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield name, value
    elif name and is_by_id(value):
        yield from _leaves(list(value.values()), name)
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _leaves(inner, f"{name}.{key}" if name else key)
    elif is_pieces(name, value):
        yield name, "".join(p if isinstance(p, str) else str(p.get("text") or "") for p in value)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _leaves(inner, name)
    elif isinstance(value, bytes):  # in Parquet: a text, or else a picture or a sound
        yield name, "" if b"\0" in value else value.decode(errors="replace")
    else:
        yield (
            name,
            "" if value is None else json.dumps(value) if type(value) is bool else str(value),
        )


def _joined(texts: list[str]) -> str:
    """A line each. Lines that bring their own breaks, as a notebook's do, get no second one."""
    own_breaks = len(texts) > 1 and all(text.endswith("\n") for text in texts[:-1])
    return ("" if own_breaks else "\n").join(texts)


# One table from the several that a file may hold: a workbook's sheets, or the lists of JSON -------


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
