"""Choosing the column that is the text, or the two that are a pair. In doubt, refuse."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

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
