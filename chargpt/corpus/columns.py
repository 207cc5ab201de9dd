"""Choosing the column that is the text, or the two that are a pair. In doubt, refuse."""

import re
from collections.abc import Sequence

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
PLAIN_SHARE = 0.8  # of all the letters: a column with so many plainly is the text
Records = Sequence[dict[str, str]]


class ColumnError(UserError):
    """In a folder, such a file is skipped."""

    def __init__(self, file: object, problem: str, names: Sequence[str], cure: str) -> None:
        listed = ", ".join(map(repr, names[:30])) + (" and more" if names[30:] else "")
        self.reason = f"{problem}; its columns are {listed or 'none'}. {cure}"
        super().__init__(f"{file}: {self.reason}")


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?\d[\d.,]*", cell))


def is_column_name(cell: str) -> bool:
    known = SOURCE_NAMES | TARGET_NAMES | LANGUAGE_NAMES | OTHER_NAMES
    words = _words(cell)
    return len(words) <= 2 and any({word, word.removesuffix("s")} & known for word in words)


def named_columns(file: object, names: Sequence[str], wanted: Sequence[str]) -> list[str]:
    """By name, in any letter case, or by number from 1."""
    known = {str(number): name for number, name in enumerate(names, 1)}
    known |= {name.casefold(): name for name in names} | {name: name for name in names}
    for name in wanted:
        if name not in known and name.casefold() not in known:
            raise ColumnError(file, f"it has no column {name!r}", names, "Pass --column with one.")
    return [known.get(name) or known[name.casefold()] for name in wanted]


def text_column(file: object, names: Sequence[str], records: Records) -> str:
    filled = [name for name in names if any(record.get(name) for record in records)] or names
    if not filled:
        raise ColumnError(file, "it has no text", names, "Pass --raw to learn it anyway.")
    if len(filled) == 1:
        return filled[0]
    if called_text := [name for name in filled if name.casefold() == "text"]:
        return called_text[0]
    letters = {
        name: sum(sum(map(str.isalpha, record.get(name, "")[:2000])) for record in records)
        for name in filled
    }
    most = max(letters, key=letters.__getitem__)
    if letters[most] >= PLAIN_SHARE * sum(letters.values()) > 0:
        return most
    cure = "Pass --column with one, or --raw to learn the file as it stands."
    raise ColumnError(file, "no one column plainly is the text", names, cure)


def pair_columns(file: object, names: Sequence[str], records: Records, headed: bool) -> list[str]:
    sources, targets, languages = (
        [name for name in names if _plain_name(name) in known]
        for known in (SOURCE_NAMES, TARGET_NAMES, LANGUAGE_NAMES)
    )
    filled = [name for name in names if any(record.get(name) for record in records)] or names
    if len(sources) == len(targets) == 1:
        return [*sources, *targets]
    if len(languages) == 2:
        return languages
    texts = [name for name in filled if not {"id", "index", "#"} & set(_words(name))]
    if len(texts) == 2:
        return texts[::-1] if texts[0] in targets or texts[1] in sources else texts
    if len(filled) > 2 and not headed:  # the usual download: source, target, credits
        firsts = [record.get(filled[0], "") for record in records]
        if not all(map(is_number, firsts)) and 2 * len(set(firsts)) > len(firsts):
            return list(filled[:2])
    cure = "Pass --column with two of them, the source first."
    raise ColumnError(file, "which columns are the source and the target is unclear", names, cure)


def _words(name: str) -> list[str]:
    return re.split(r"[\s_.-]+", name.casefold())


def _plain_name(name: str) -> str:
    """`Source text` is `source`, but `source_lang` is not."""
    return " ".join(word for word in _words(name) if word not in ("text", "sentence"))
