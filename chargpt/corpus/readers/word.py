"""Word's .docx files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from chargpt.corpus.readers.paragraphs import Document


class Word(Document):
    kind, module, package = "a Word file", "docx", "python-docx"

    @staticmethod
    def paragraphs(path: Path) -> Iterator[str]:
        import docx
        from docx.table import Table

        def paragraphs(container: Any) -> Iterator[str]:
            for part in container.iter_inner_content():
                if isinstance(part, Table):
                    yield from ("\t".join(cell.text for cell in row.cells) for row in part.rows)
                else:
                    yield part.text

        return paragraphs(docx.Document(str(path)))
