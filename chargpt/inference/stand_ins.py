"""Characters that a model knows, in place of those that people type. The page gets the table."""

import logging
import unicodedata
from collections.abc import Iterator, Set
from functools import cache

from chargpt.corpus.reading import normalise
from chargpt.corpus.tokenizers import Tokenizer, name_tokens

log = logging.getLogger(__name__)

# For each character: at a word's start, and anywhere else. That may be several, or none.
StandIns = dict[str, tuple[str, str]]

SPACES = " \u00a0\u3000\u202f\u205f" + "".join(map(chr, range(0x2000, 0x200B)))
ALIKE = ("'’‘ʼ‚", '"”“„»«', "-–—―‐‑‒−", SPACES)  # the plainest first
OPENING, BEFORE_A_WORD = "‘“«", "([{"
VARIATION_SELECTORS = set(map(chr, range(0xFE00, 0xFE10)))  # keyboards add one to an emoji
WIDTH_FORMS = range(0xFF00, 0xFFEF)
# Latin, Greek and Cyrillic letters, ligatures and the ellipsis. Elsewhere a mark is no mere accent.
DECOMPOSED = (*range(0xC0, 0x2B0), *range(0x386, 0x500), *range(0x1E00, 0x1FBD), 0x2026)
DECOMPOSED += (*range(0xFB00, 0xFB07),)
SPELT_OUT = {"ß": "ss", "æ": "ae", "œ": "oe", "ø": "o", "ł": "l", "đ": "d", "ð": "d", "þ": "th"}


def stand_ins(tokenizer: Tokenizer) -> StandIns:
    """Only a model of characters lacks any."""
    if tokenizer.kind != "char":
        return {}
    known = tokenizer.ids.keys()
    cases = {case for token in known for case in (token, token.lower(), token.upper())}
    table = {}
    for typed in sorted((_kin().keys() | _plain_spellings().keys() | cases) - known):
        if len(typed) > 1:
            continue
        if found := list(_known_kin(typed, known)):
            opening = [kin for kin in found if kin in OPENING and not found[0].isascii()]
            table[typed] = (opening + found)[0], found[0]
        elif typed in SPACES:  # as in a list of names
            table[typed] = "", ""
        elif plain := _plain_spellings().get(typed):
            parts = [part if part in known else next(_known_kin(part, known), "") for part in plain]
            if all(parts):
                table[typed] = "".join(parts), "".join(parts)
    return table | dict.fromkeys(VARIATION_SELECTORS - known, ("", ""))


def with_stand_ins(text: str, tokenizer: Tokenizer) -> str:
    """The text as the model can read it. What has no stand-in is left, to be refused."""
    text = normalise(text)
    if not tokenizer.unknown(text):
        return text
    table, spelled, changes = stand_ins(tokenizer), [], {}
    for before, character in zip(" " + text, text, strict=False):
        opening, other = table.get(character, (character, character))
        spelled.append(opening if before.isspace() or before in BEFORE_A_WORD else other)
        if character in table:
            changes[character] = spelled[-1]
    if not (read := "".join(spelled)):  # an empty stop or source would mean something else
        return text
    if not tokenizer.unknown(read):
        _tell(changes)
    return read


def _tell(changes: dict[str, str]) -> None:
    if replaced := {typed: read for typed, read in changes.items() if read}:
        stands = ", ".join(map(repr, list(replaced.values())[:8]))
        log.warning(f"The model has no {name_tokens(replaced)}, so it reads {stands}.")
    if dropped := [typed for typed in changes if typed not in replaced]:
        log.warning(f"The model has no {name_tokens(dropped)}, so that is left out.")


def _known_kin(typed: str, known: Set[str]) -> Iterator[str]:
    forms = _kin().get(typed, typed)
    return (kin for kin in (*forms, *map(str.swapcase, forms)) if kin in known)


@cache
def _kin() -> dict[str, str]:
    """For each quote, space and width form: all that are written for the same thing."""
    groups = {character: group for group in ALIKE for character in group}
    for form in map(chr, WIDTH_FORMS):
        if decomposition := unicodedata.decomposition(form):
            plain = chr(int(decomposition.split()[1], 16))
            group = groups.get(plain, plain) + form
            groups |= dict.fromkeys(group, group)
    return groups


@cache
def _plain_spellings() -> dict[str, str]:
    """Letters without their accents, and what is written as one character but read as several."""
    spellings = {typed.upper(): plain.title() for typed, plain in SPELT_OUT.items()} | SPELT_OUT
    for typed in map(chr, DECOMPOSED):
        parts = unicodedata.normalize("NFKD", typed)
        plain = "".join(part for part in parts if not unicodedata.combining(part))
        if plain.strip() and plain != typed:
            spellings[typed] = plain
    return spellings
