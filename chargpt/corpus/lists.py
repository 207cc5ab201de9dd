"""Telling a list, whose lines stand alone, from running text, whose lines follow one another.

A list is shuffled, so it takes evidence. None of it may depend on the script.
"""

import re
import unicodedata
from collections import Counter
from itertools import pairwise
from statistics import fmean, pstdev

FEWEST_ITEMS, ENOUGH_TO_TEST, MOST_TESTED = 8, 150, 2000  # lines
TERSE, LONGEST_ITEM = 24, 200  # columns: the mean of a list of names, and nearly any item's most
SPEAKER = re.compile(r"(?:[\d\W]|[AP]M\b){0,40}([^\W\d][\w ]{0,24})[:>：]")  # after any time of day


def is_list(text: str) -> bool:
    every_line = text.strip("\n").split("\n")[: 2 * MOST_TESTED]
    lines = [line.rstrip() for line in every_line if line.strip()]
    if len(lines) < FEWEST_ITEMS:
        return False
    each_width = list(map(_width, lines))
    widths = sorted(each_width)
    # A blank line after some lines makes paragraphs or stanzas. After every line, it is a style.
    grouped = 0.05 < (len(every_line) - len(lines)) / len(lines) < 0.9
    if widths[len(widths) * 19 // 20] > LONGEST_ITEM or _runs_on(lines, widths):
        return False
    marks = "".join("".join(lines).split())
    drawn = fmean(unicodedata.category(mark)[0] in "PS" for mark in marks) > 0.5
    even = fmean(a == b for a, b in pairwise(each_width)) > 0.75
    if drawn + even + grouped > 1:  # the rows of grids or pictures, or verse in a strict metre
        return False
    # A wide character, as in Chinese, is about half a word.
    measured = zip(lines, each_width, strict=True)
    words = fmean(max(len(line.split()), (width - len(line)) / 2) for line, width in measured)
    if (terse := words < 2.5 and fmean(widths) <= TERSE) or grouped:
        return terse
    in_order = fmean(a.casefold() <= b.casefold() for a, b in pairwise(lines)) > 0.9
    dated = words > 2 and fmean(not line[0].isalpha() for line in lines) > 0.9  # as a log is
    return not dated if in_order else _order_tells_nothing(lines)


def _runs_on(lines: list[str], widths: list[int]) -> bool:
    """Whether they are laid out as prose, a chat, code or sequences are."""
    with_commas = fmean(line.endswith(",") for line in lines) > 0.9  # a list, in source code
    punctuated = fmean(map(_ends_a_clause, lines)) > 0.2 and not with_commas
    speakers = Counter(match[1] for line in lines if (match := SPEAKER.match(line)))
    chat = sum(count for _, count in speakers.most_common(12) if count > 2) > len(lines) / 2
    indented = 0.2 < fmean(line[0].isspace() for line in lines) < 0.95
    margin = widths[len(widths) * 19 // 20]  # at which most lines end, if they were wrapped
    full = fmean(width > 0.8 * margin for width in widths) > 0.6
    wrapped = margin >= 40 and full and sum(width < margin for width in widths) > 1
    fasta = lines[0][0] == ">" and 0.05 < fmean(line[0] == ">" for line in lines) <= 0.6
    return punctuated or chat or indented or wrapped or fasta


def _ends_a_clause(line: str) -> bool:
    """A full stop after a short word with a capital is that of "Inc." or "Jr."."""
    word = line.split()[-1].rstrip("'\"’”»)」』") or line
    if word.endswith(".") and len(word) <= 5 and word[0].isupper():
        return False
    return unicodedata.category(word[-1]) == "Po" or word[-1] in "{}"


def _order_tells_nothing(lines: list[str]) -> bool:
    """In running text, neighbours share more runs of three characters than distant lines do."""
    if len(lines) < ENOUGH_TO_TEST:
        return False
    runs = [{line[at : at + 3] for at in range(max(1, len(line) - 2))} for line in lines]
    distant = runs[len(runs) // 2 :] + runs[: len(runs) // 2]
    gains = [
        len(own & after) / len(own | after) - len(own & far) / len(own | far)
        for own, after, far in zip(runs, runs[1:], distant, strict=False)
    ]
    return fmean(gains) <= 2 * pstdev(gains) / len(gains) ** 0.5  # two standard errors


def _width(line: str) -> int:
    """In the columns of a terminal, which hold about as much in any script."""
    wide = (unicodedata.east_asian_width(character) in "WF" for character in line)
    return len(line) + (0 if line.isascii() else sum(wide))
