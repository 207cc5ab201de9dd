"""EPUB books: their chapters, in reading order."""

import posixpath
import zipfile
from collections.abc import Iterator
from functools import partial
from urllib.parse import unquote
from xml.etree import ElementTree

from chargpt.corpus.readers.libraries import Library
from chargpt.corpus.readers.markup import html_lines
from chargpt.corpus.readers.paragraphs import Document, Findings
from chargpt.errors import UserError


class Epub(Document):
    library = Library("an EPUB book", "bs4 tinycss2", "beautifulsoup4 tinycss2", "documents")

    def paragraphs(self, findings: Findings) -> Iterator[str]:
        with zipfile.ZipFile(self.path) as archive:
            container = ElementTree.fromstring(archive.read("META-INF/container.xml"))
            index = next(container.iterfind(".//{*}rootfile")).attrib["full-path"]
            package = ElementTree.fromstring(archive.read(index))
            files = {item.get("id"): item.attrib["href"] for item in package.iterfind(".//{*}item")}
            locks = "META-INF/encryption.xml"
            locked = unquote(archive.read(locks).decode()) if locks in archive.namelist() else ""
            for chapter in package.iterfind(".//{*}itemref"):
                name = posixpath.join(
                    posixpath.dirname(index), unquote(files[chapter.get("idref")])
                )
                if (name := posixpath.normpath(name)) in locked:
                    raise UserError(f"{self.path} is locked with DRM. Use a copy that is not.")
                linked = partial(_linked, archive, name)
                yield from html_lines(archive.read(name), linked, findings.left_out)


def _linked(archive: zipfile.ZipFile, chapter: str, path: str) -> bytes:
    name = posixpath.normpath(posixpath.join(posixpath.dirname(chapter), path))
    return archive.read(name) if name in archive.namelist() else b""
