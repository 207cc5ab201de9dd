"""Files that are text and no more, and what they share with documents."""

import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from chargpt.corpus.readers.source import SAMPLED_RECORDS, Omissions, Pair, Source, checked_pair
from chargpt.corpus.reading import Reading
from chargpt.corpus.textfile import TextFile
from chargpt.errors import UserError


class Prose(Source):
    def __init__(self, path: Path, reading: Reading) -> None:
        super().__init__(path, reading)
        self._gutenberg = not reading.raw and is_gutenberg(next(self._whole(), ""))
        if self._gutenberg:
            self.notes.append("Project Gutenberg's header and licence are cut (--raw keeps them)")

    def chunks(self) -> Iterator[str]:
        whole = self._whole()
        return filter(None, between_marks(whole)) if self._gutenberg else whole

    def omissions(self) -> Omissions:
        return omissions(self._whole()) if self._gutenberg else super().omissions()

    @abstractmethod
    def _whole(self) -> Iterator[str]: ...


class PlainText(Prose):
    def __init__(self, file: TextFile, reading: Reading) -> None:
        self.file = file
        super().__init__(file.path, reading)

    def describe(self) -> str:
        return f"text, {self.file.encoding}"

    def pairs(self) -> Iterator[Pair]:
        rows = lexicon_rows(self.file.lines())
        return (checked_pair(f"{self.path}, line {line}", cells) for line, cells in rows)

    def _whole(self) -> Iterator[str]:
        return self.file.chunks()


# Cutting Project Gutenberg's header and licence off its books -------------------------------------

HEADER_WITHIN = 100_000  # characters
# The second form of each is that of the 1990s.
START = re.compile(
    r"(?im)^[ \t]*(\*\*\*\s?START\sOF\s(THE|THIS)\sPROJECT\sGUTENBERG[^*]{0,300}\*\*\*"
    r"|\*END\*THE SMALL PRINT).*\n"
)
END = re.compile(
    r"(?im)^[ \t]*(\*\*\*\s?END\sOF\s(THE|THIS)\sPROJECT\sGUTENBERG"
    r"|End of (the )?Project Gutenberg('s)? Etext)([^*\n]{0,300}\*\*\*)?"
)
LICENCE_END = re.compile(r"hear\s+about\s+new\s+eBooks\.?")
LONGEST_MARK, USUAL_HEADER, LONGEST_LICENCE = 1000, 2000, 25_000
BEFORE, INSIDE, AFTER = "before the START line", "", "after the END line"


def is_gutenberg(start: str) -> bool:
    return bool(START.search(start[:HEADER_WITHIN]))


def between_marks(chunks: Iterator[str]) -> Iterator[str]:
    """What lies between the START and END lines, of each book in the file."""
    return (text for place, text in _by_place(chunks) if place == INSIDE)


def omissions(chunks: Iterator[str]) -> Omissions:
    """What lies outside them, beyond the usual header and the licence."""
    sizes, since_a_book = Counter[str](), 0
    for place, text in _by_place(chunks):
        sizes[place] += len(text)
        since_a_book = since_a_book + len(text) if place == AFTER else 0
        if place == AFTER and (end := LICENCE_END.search(text)):
            sizes[place] -= min(LONGEST_LICENCE, since_a_book - len(text[end.end() :].strip()))
    sizes[BEFORE] *= sizes[BEFORE] > USUAL_HEADER
    return Omissions(sizes.pop(INSIDE, 0), +sizes, "--raw keeps them, or a file of their own")


def _by_place(chunks: Iterator[str]) -> Iterator[tuple[str, str]]:
    place, held = BEFORE, ""
    for chunk in chain(chunks, [None]):
        held += chunk or ""
        while mark := (END if place == INSIDE else START).search(held):
            yield place, held[: mark.start()]
            held, place = held[mark.end() :], AFTER if place == INSIDE else INSIDE
        # A mark may straddle two chunks, so the last lines wait for the next.
        cut = held.rfind("\n", 0, -LONGEST_MARK) + 1 or max(0, len(held) - 2 * LONGEST_MARK)
        cut = len(held) if chunk is None else cut
        yield place, held[:cut]
        held = held[cut:]


# Pronouncing dictionaries, which hold pairs without being tables ----------------------------------


def lexicon_rows(lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
    """Each line's number, and its `word PHONE PHONE ...` as two cells."""
    for number, line in enumerate(lines, 1):
        if entry := re.sub(r"^;;;.*|(^|\s)#\s.*", "", line).split(maxsplit=1):
            word = re.sub(r"(?<=.)\(\d+\)$", "", entry[0])  # read(2) is read's second sound
            yield number, [word, *map(str.strip, entry[1:])]


def is_lexicon(lines: Iterable[str]) -> bool:
    """Whether most lines are a word and then phonemes in capitals, as in CMUdict."""
    sounds = [cells[-1] for _, cells in lexicon_rows(lines)]
    return 2 * sum(bool(re.fullmatch(r"[A-Z]+\d?( [A-Z]+\d?)+", s)) for s in sounds) > len(sounds)


def reads_as_lexicon(file: TextFile, reading: Reading) -> bool:
    lines = [line for line in islice(file.lines(), SAMPLED_RECORDS) if not line.startswith(";;;")]
    lines = [line for line in lines if line.strip()]
    if 2 * sum(bool(re.search("[\t,;|]", line)) for line in lines) >= len(lines):
        return False
    if not reading.lexicon and is_lexicon(lines):
        raise UserError(
            f"{file.path} is a pronouncing dictionary, not a table. Train on it with --config g2p, "
            "or pass --target-tokenizer whitespace."
        )
    return reading.lexicon
