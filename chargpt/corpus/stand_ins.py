"""Characters that a model knows, in place of those that people type. The page gets the table."""

import logging
import unicodedata
from collections.abc import Iterator, Set
from functools import cache

from chargpt.corpus.reading import normalise
from chargpt.corpus.tokenizers import Tokenizer, name_tokens

log = logging.getLogger(__name__)

StandIns = dict[str, tuple[str, str]]  # for each character: at a word's start, and anywhere else

SPACES = " \u00a0\u3000\u202f\u205f" + "".join(map(chr, range(0x2000, 0x200B)))
ALIKE = ("'’‘ʼ‚", '"”“„', SPACES)  # the plainest first
OPENING, BEFORE_A_WORD = "‘“", "([{"
WIDTH_FORMS = range(0xFF00, 0xFFEF)


def stand_ins(tokenizer: Tokenizer) -> StandIns:
    """Only a model of characters lacks any."""
    known = tokenizer.ids.keys() if tokenizer.kind == "char" else set()
    cases = {case for token in known for case in (token, token.lower(), token.upper())}
    table = {}
    for typed in sorted(_kin().keys() | cases):
        if len(typed) == 1 and typed not in known and (found := list(_known_kin(typed, known))):
            opening = [kin for kin in found if kin in OPENING and not found[0].isascii()]
            table[typed] = (opening + found)[0], found[0]
    return table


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
    if changes and not tokenizer.unknown("".join(spelled)):
        stands = ", ".join(map(repr, list(changes.values())[:8]))
        log.warning(f"The model has no {name_tokens(changes)}, so it reads {stands}.")
    return "".join(spelled)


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
