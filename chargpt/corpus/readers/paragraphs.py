"""What EPUB, DOCX and PDF files share: a library finds their paragraphs, all at once."""

import zipfile
from abc import abstractmethod
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from chargpt import limits
from chargpt.corpus.encodings import NotTextError
from chargpt.corpus.readers.prose import Prose
from chargpt.corpus.reading import Reading, normalise
from chargpt.errors import UserError


class Document(Prose):
    kind: str  # as a sentence names it
    module: str  # that reads it
    package: str  # which has that module

    def __init__(self, path: Path, reading: Reading) -> None:
        self.require_library(path)
        self._text = self.text_of(path)
        super().__init__(path, reading)

    @staticmethod
    @abstractmethod
    def paragraphs(path: Path) -> Iterator[str]: ...

    @classmethod
    def require_library(cls, path: Path) -> None:
        if not find_spec(cls.module):
            cure = 'To read it, run pip install ".[documents]" in the checkout, or pip install'
            raise NotTextError(str(path), cls.kind, f"{cure} {cls.package}")

    @classmethod
    def text_of(cls, path: Path) -> str:
        try:
            size = path.stat().st_size
            if zipfile.is_zipfile(path):
                with zipfile.ZipFile(path) as archive:
                    size = sum(entry.file_size for entry in archive.infolist())
            what = f"{path} unpacks to {{}} bytes"
            limits.require_at_most(limits.DOCUMENT_BYTES, size, what, "Export it to a .txt file.")
            text = "".join(f"{paragraph}\n" for paragraph in cls.paragraphs(path))
        except UserError:
            raise
        except Exception as error:  # each library has errors of its own for a broken file
            problem = f"{path} can't be read as {cls.kind}: damaged, or locked? ({error})"
            raise UserError(problem) from None
        if not text.strip():
            raise NotTextError(
                str(path), f"{cls.kind} with no text in it", "A scan needs OCR first."
            )
        return normalise(text.encode(errors="replace").decode().replace("\ufeff", ""))

    def describe(self) -> str:
        return self.path.suffix[1:].upper()

    def _whole(self) -> Iterator[str]:
        return iter([self._text])
