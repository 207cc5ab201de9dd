"""PDF files that hold text, and not only pictures of it."""

import logging
from collections.abc import Iterator
from pathlib import Path

from chargpt.corpus.readers.paragraphs import Document


class Pdf(Document):
    kind, module, package = "a PDF file", "pypdf", "pypdf"

    @staticmethod
    def paragraphs(path: Path) -> Iterator[str]:
        from pypdf import PdfReader

        logging.getLogger("pypdf").setLevel(
            logging.ERROR
        )  # it remarks on every oddity that it mends
        return (page.extract_text().rstrip("\n") for page in PdfReader(path).pages)
