"""What books, Word files, PDFs and web pages share: a library finds their paragraphs at once."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from chargpt.corpus.encodings import NotTextError
from chargpt.corpus.readers.libraries import Library, all_hidden, parsed_once, require_modest_size
from chargpt.corpus.readers.prose import Prose
from chargpt.corpus.readers.source import HIDDEN, Omissions
from chargpt.corpus.reading import Reading, normalise


@dataclass
class Findings:
    text: str = ""
    left_out: Counter[str] = field(default_factory=Counter)  # characters, by their place
    notes: list[str] = field(default_factory=list)


class Document(Prose):
    library: Library

    def __init__(self, path: Path, reading: Reading) -> None:
        self.path = path
        with self.library.reading(path):
            require_modest_size(path)
            self._found = parsed_once(path, (type(self), reading.encoding), self._find)
        super().__init__(path, reading)
        self.notes += self._found.value.notes

    @abstractmethod
    def paragraphs(self, findings: Findings) -> Iterator[str]:
        """It counts in `findings` whatever text it does not give."""

    def describe(self) -> str:
        return self.library.kind.split(maxsplit=1)[1]

    def omissions(self) -> Omissions:
        found, cut = self._found.value, super().omissions()
        return Omissions(cut.read or len(found.text), cut.places + found.left_out, cut.cure)

    def _find(self) -> Findings:
        found = Findings()
        text = "".join(f"{paragraph}\n" for paragraph in self.paragraphs(found))
        if not text.strip() and found.left_out[HIDDEN]:
            raise all_hidden(self.path)
        if not text.strip():
            kind = f"{self.library.kind} with no text in it"
            raise NotTextError(str(self.path), kind, "A scan needs OCR first.")
        found.text = normalise(text.encode(errors="replace").decode().replace("\ufeff", ""))
        return found

    def _whole(self) -> Iterator[str]:
        return iter([self._found.value.text])
