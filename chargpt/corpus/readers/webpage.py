"""Saved web pages: what a reader would see, without the site's menus."""

import os
from collections.abc import Iterator
from typing import Any

from chargpt import limits
from chargpt.corpus.readers.libraries import Library
from chargpt.corpus.readers.markup import BLOCKS, html_lines
from chargpt.corpus.readers.paragraphs import Document, Findings
from chargpt.corpus.reading import Reading
from chargpt.corpus.textfile import TextFile

PAGE_BLOCKS = {*BLOCKS, "article", "section", "main", "aside", "header", "figure", "figcaption"}
PAGE_BLOCKS |= {"table", "caption", "ul", "ol", "hr", "address", "summary", "center"}
FURNITURE = {"nav", "footer", "button", "select", "noscript", "svg", "dialog"}
FURNITURE_ROLES = {"navigation", "banner", "contentinfo", "search"}


class WebPage(Document):
    library = Library("a web page", "bs4 tinycss2", "beautifulsoup4 tinycss2", "documents", False)

    def __init__(self, file: TextFile, reading: Reading) -> None:
        self.file = file
        super().__init__(file.path, reading)

    def paragraphs(self, findings: Findings) -> Iterator[str]:
        def skip(tag: Any) -> bool:
            is_furniture = tag.name in FURNITURE or tag.get("role") in FURNITURE_ROLES
            if is_furniture:
                findings.left_out["in menus and footers"] += len(tag.get_text(strip=True))
            return is_furniture

        cure = "Save it as a .txt file."
        chunks = limits.bounded(self.file.chunks(), limits.WEB_PAGE_CHARACTERS, self.path, cure)
        page = "".join(chunks)
        return html_lines(page, self._linked, findings.left_out, PAGE_BLOCKS, skip, indented=True)

    def _linked(self, name: str) -> bytes:
        path = self.path.parent / name
        return path.read_bytes() if os.path.isfile(path) else b""
