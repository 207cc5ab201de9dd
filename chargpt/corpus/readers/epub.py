"""EPUB books: their chapters, in reading order."""

import posixpath
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

from chargpt.corpus.readers.paragraphs import Document
from chargpt.errors import UserError

BLOCKS = ["p", "div", "li", "tr", "blockquote", "pre", "dt", "dd", *(f"h{n}" for n in range(1, 7))]


class Epub(Document):
    kind, module, package = "an EPUB book", "bs4", "beautifulsoup4"

    @staticmethod
    def paragraphs(path: Path) -> Iterator[str]:
        with zipfile.ZipFile(path) as archive:
            container = ElementTree.fromstring(archive.read("META-INF/container.xml"))
            index = next(container.iterfind(".//{*}rootfile")).attrib["full-path"]
            package = ElementTree.fromstring(archive.read(index))
            files = {item.get("id"): item.attrib["href"] for item in package.iterfind(".//{*}item")}
            locks = "META-INF/encryption.xml"
            locked = unquote(archive.read(locks).decode()) if locks in archive.namelist() else ""
            for chapter in package.iterfind(".//{*}itemref"):  # in reading order
                name = posixpath.join(
                    posixpath.dirname(index), unquote(files[chapter.get("idref")])
                )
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
