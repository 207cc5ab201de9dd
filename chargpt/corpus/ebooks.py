"""The text of EPUB, DOCX and PDF files, through the libraries of the `documents` extra."""

import logging
import posixpath
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import unquote
from xml.etree import ElementTree

from chargpt import limits
from chargpt.corpus.encodings import NotTextError
from chargpt.corpus.reading import normalise
from chargpt.errors import UserError

BLOCKS = ["p", "div", "li", "tr", "blockquote", "pre", "dt", "dd", *(f"h{n}" for n in range(1, 7))]


def require_library(path: Path) -> None:
    kind, module, package, _ = READERS[path.suffix.lower()]
    if not find_spec(module):
        cure = (
            f'To read it, run pip install ".[documents]" in the checkout, or pip install {package}'
        )
        raise NotTextError(str(path), kind, cure)


def ebook_text(path: Path) -> str:
    kind, _, _, paragraphs = READERS[path.suffix.lower()]
    try:
        size = path.stat().st_size
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                size = sum(entry.file_size for entry in archive.infolist())
        what = f"{path} unpacks to {{}} bytes"
        limits.require_at_most(limits.DOCUMENT_BYTES, size, what, "Export it to a .txt file.")
        text = "".join(f"{paragraph}\n" for paragraph in paragraphs(path))
    except UserError:
        raise
    except Exception as error:  # each library has errors of its own for a broken file
        raise UserError(f"{path} can't be read as {kind}: damaged, or locked? ({error})") from None
    if not text.strip():
        raise NotTextError(str(path), f"{kind} with no text in it", "A scan needs OCR first.")
    return normalise(text.encode(errors="replace").decode().replace("\ufeff", ""))


def _epub(path: Path) -> Iterator[str]:
    with zipfile.ZipFile(path) as archive:
        container = ElementTree.fromstring(archive.read("META-INF/container.xml"))
        index = next(container.iterfind(".//{*}rootfile")).attrib["full-path"]
        package = ElementTree.fromstring(archive.read(index))
        files = {item.get("id"): item.attrib["href"] for item in package.iterfind(".//{*}item")}
        locks = "META-INF/encryption.xml"
        locked = unquote(archive.read(locks).decode()) if locks in archive.namelist() else ""
        for chapter in package.iterfind(".//{*}itemref"):  # in reading order
            name = posixpath.join(posixpath.dirname(index), unquote(files[chapter.get("idref")]))
            if (name := posixpath.normpath(name)) in locked:
                raise UserError(f"{path} is locked with DRM. Use a copy that is not.")
            yield from _html_lines(archive.read(name))


def _html_lines(page: bytes) -> Iterator[str]:
    from bs4 import BeautifulSoup, NavigableString

    with warnings.catch_warnings(action="ignore"):  # it doubts that XHTML is HTML
        soup = BeautifulSoup(page, "html.parser")
    for unseen in soup(["head", "script", "style", "rt"]):
        unseen.decompose()
    for string in soup(string=True):
        if type(string) is NavigableString and not string.find_parent("pre"):
            string.replace_with(re.sub(r"[ \t\r\n]+", " ", string))
    for block in soup(["br", *BLOCKS]):
        block.insert_before("\n")
        block.insert_after("\n")
    for cell in soup(["td", "th"]):
        cell.append(" ")
    return filter(None, map(str.strip, soup.get_text().split("\n")))


def _docx(path: Path) -> Iterator[str]:
    import docx
    from docx.table import Table

    def paragraphs(container: Any) -> Iterator[str]:
        for part in container.iter_inner_content():
            if isinstance(part, Table):
                yield from ("\t".join(cell.text for cell in row.cells) for row in part.rows)
            else:
                yield part.text

    return paragraphs(docx.Document(str(path)))


def _pdf(path: Path) -> Iterator[str]:
    from pypdf import PdfReader

    logging.getLogger("pypdf").setLevel(logging.ERROR)  # it remarks on every oddity that it mends
    return (page.extract_text().rstrip("\n") for page in PdfReader(path).pages)


# What it is, the module and the package that read it, and its paragraphs.
READERS: dict[str, tuple[str, str, str, Callable[[Path], Iterator[str]]]] = {
    ".epub": ("an EPUB book", "bs4", "beautifulsoup4", _epub),
    ".docx": ("a Word file", "docx", "python-docx", _docx),
    ".pdf": ("a PDF file", "pypdf", "pypdf", _pdf),
}
