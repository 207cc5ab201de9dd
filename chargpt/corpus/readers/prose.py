"""Files that are text and no more, and what they share with documents."""

from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path

from chargpt.corpus.readers import gutenberg
from chargpt.corpus.readers.lexicon import lexicon_rows
from chargpt.corpus.readers.source import Omissions, Pair, Source, checked_pair
from chargpt.corpus.reading import Reading
from chargpt.corpus.textfile import TextFile


class Prose(Source):
    def __init__(self, path: Path, reading: Reading) -> None:
        super().__init__(path, reading)
        self._gutenberg = not reading.raw and gutenberg.is_gutenberg(next(self._whole(), ""))
        if self._gutenberg:
            self.notes.append("Project Gutenberg's header and licence are cut (--raw keeps them)")

    def chunks(self) -> Iterator[str]:
        whole = self._whole()
        return filter(None, gutenberg.between_marks(whole)) if self._gutenberg else whole

    def omissions(self) -> Omissions:
        return gutenberg.omissions(self._whole()) if self._gutenberg else super().omissions()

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
