"""Telling a list, whose lines stand alone, from running text, whose lines follow one another."""

import re
import statistics
from collections import Counter

FEWEST_ITEMS = 8
LONGEST_ITEM = 200  # characters, for all but a twentieth of the lines
TERSE_BYTES = 18  # lines that are this short on average are names, however they are grouped
# A full stop counts after a long word only, since "Inc." and "Jr." end names.
ENDS_A_CLAUSE = re.compile(r"""([,;:!?…。，、；：！？।؟{}]|\w{4}\.)['"’”»)」』]?$""")
SPEAKER = re.compile(r"(?:[\d\W]|[AP]M\b){0,40}([^\W\d][\w ]{0,24})[:>：]")  # after any time of day


def is_list(text: str) -> bool:
    every_line = text.strip("\n").split("\n")
    lines = [line.rstrip() for line in every_line if line.strip()]
    if len(lines) < FEWEST_ITEMS:
        return False
    lengths = sorted(map(len, lines))
    long_line = lengths[len(lengths) * 19 // 20]

    with_commas = statistics.fmean(line.endswith(",") for line in lines) > 0.9  # as in source code
    punctuated = statistics.fmean(bool(ENDS_A_CLAUSE.search(line)) for line in lines) > 0.2
    speakers = Counter(match[1] for line in lines if (match := SPEAKER.match(line)))
    chat = sum(count for _, count in speakers.most_common(12) if count > 2) > len(lines) / 2
    indented = 0.2 < statistics.fmean(line[0].isspace() for line in lines) < 0.95
    # Prose that is wrapped at a margin has lines of many words, and most are about one length.
    full_lines = (len(line) > 0.8 * long_line and line.count(" ") > 5 for line in lines)
    wrapped = statistics.fmean(full_lines) > 0.6
    # So are sequences, but to the character, and FASTA has a > line above each.
    margin, at_margin = Counter(lengths).most_common(1)[0]
    ends = sum(len(line) < margin for line in lines[1:-1])
    wrapped |= margin >= 40 and at_margin > 0.6 * len(lines) and ends > 1
    wrapped |= (
        lines[0][0] == ">" and 0.05 < statistics.fmean(line[0] == ">" for line in lines) <= 0.6
    )
    # A blank line after some lines makes paragraphs or stanzas. After every line, it is a style.
    in_paragraphs = 0.05 < (len(every_line) - len(lines)) / len(lines) < 0.9
    terse = statistics.fmean(len(line.encode()) for line in lines) <= TERSE_BYTES
    terse &= statistics.fmean(len(line.split()) for line in lines) < 2.5
    running = (punctuated and not with_commas) or chat or indented or wrapped
    running |= in_paragraphs and not terse
    return long_line <= LONGEST_ITEM and not running
