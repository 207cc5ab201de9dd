"""Saved web pages: what a reader would see, without the site's menus."""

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
    library = Library("a web page", "bs4", "beautifulsoup4", "documents")

    def __init__(self, file: TextFile, reading: Reading) -> None:
        self.file = file
        super().__init__(file.path, reading)

    def paragraphs(self, findings: Findings) -> Iterator[str]:
        def skip(tag: Any) -> bool:
            if (
                tag.name in FURNITURE
                or tag.get("role") in FURNITURE_ROLES
                or tag.has_attr("hidden")
            ):
                findings.left_out["in menus, footers and hidden parts"] += len(
                    tag.get_text(strip=True)
                )
                return True
            return False

        cure = "Save it as a .txt file."
        chunks = limits.bounded(self.file.chunks(), limits.WEB_PAGE_CHARACTERS, self.path, cure)
        return html_lines("".join(chunks), PAGE_BLOCKS, skip, indented=True)
