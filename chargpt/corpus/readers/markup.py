"""The lines of text in HTML, for the chapters of a book and for saved pages."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from typing import Any

from chargpt.corpus.readers.source import HIDDEN
from chargpt.corpus.readers.stylesheets import Styles

BLOCKS = ["p", "div", "li", "tr", "blockquote", "pre", "dt", "dd", *(f"h{n}" for n in range(1, 7))]
UNSEEN = {"title", "script", "style", "rt"}
# In an epub:type, a role or a class: a page's number, or the mark that points to a note.
MARK = re.compile(r"(?i)page[-_]?(break|num|no\b)|noteref|fnanchor|fnref|footnote[-_]?(ref|anchor)")
MARK_TEXT = re.compile(r"(?i)\W*((page|pg|p|note|footnote)\W*)?(\d{1,4}|[ivxlc]+|[a-z])?\W*")
NOTE_SIGN = re.compile(r"[\[(]?(\d{1,4}|[*†‡§]+)[\])]?")
MOST_PARTS = 12  # an element with more is text, whatever it is called
# The open elements that a start tag ends, since their end tags may be left out.
ENDED_BY = {"p": {"p"}, "li": {"li", "p"}, "tr": {"tr", "td", "th", "p"}}
ENDED_BY |= {name: {"dt", "dd", "p"} for name in ("dt", "dd")}
ENDED_BY |= {name: {"td", "th", "p"} for name in ("td", "th")}
KEPT = "\ufdd1"  # stands at the start of a line whose spaces matter; Unicode keeps it for such uses


def html_lines(
    page: bytes | str,
    linked: Callable[[str], bytes],
    left_out: Counter[str],
    blocks: Collection[str] = BLOCKS,
    skip: Callable[[Any], bool] | None = None,
    indented: bool = False,
) -> Iterator[str]:
    """One walk that changes nothing, since each change to the tree costs a search of it.

    `linked` reads a style sheet by its path from the page. `indented` keeps the layout of <pre>.
    """
    from bs4 import CData, NavigableString, Tag

    soup = _parse(page)
    styles = Styles(soup, linked)
    waiting: list[tuple[Any, bool]] = [(soup, False)]
    pieces = []
    while waiting:
        node, verbatim = waiting.pop()
        if type(node) in (str, CData):
            pieces.append(node)
        elif type(node) is NavigableString and verbatim:
            pieces.append(re.sub(r"\n(?=\s)", f"\n{KEPT}", node) if indented else node)
        elif type(node) is NavigableString:
            pieces.append(re.sub(r"[ \t\r\n]+", " ", node))
        elif isinstance(node, Tag) and node.name not in UNSEEN and not _is_mark(node):
            edge = "\n" if node.name == "br" or node.name in blocks else ""
            inside = [] if skip and skip(node) else node.contents
            if inside and styles.hides(node):
                left_out[HIDDEN] += len(" ".join(node.get_text().split()))
                inside = []
            parts = [edge, *inside, " " if node.name in ("td", "th") else edge]
            waiting += [(part, verbatim or node.name == "pre") for part in reversed(parts)]
    lines = filter(None, map(str.strip, "".join(pieces).split("\n")))
    return (line.removeprefix(KEPT) for line in lines)


def _parse(page: bytes | str) -> Any:
    from bs4 import BeautifulSoup
    from bs4.builder import HTMLTreeBuilder

    void = HTMLTreeBuilder().empty_element_tags or set()

    class Soup(BeautifulSoup):
        def handle_starttag(self, name: str, *args: Any, **kwargs: Any) -> Any:
            while self.currentTag and self.currentTag.name in ENDED_BY.get(name, ()):
                self.handle_endtag(self.currentTag.name)
            tag = super().handle_starttag(name, *args, **kwargs)
            if name in void:
                self.handle_endtag(name)
            return tag

    # Left to end <br> and its like, bs4 keeps a list of them, which it searches at every end tag.
    with warnings.catch_warnings(action="ignore"):  # it doubts that XHTML is HTML
        return Soup(page, "html.parser", empty_element_tags=set())


def _is_mark(tag: Any) -> bool:
    named = MARK.search(" ".join(str(tag.get(key, "")) for key in ("epub:type", "role", "class")))
    link = tag.name == "a" and "#" in tag.get("href", "")
    if not (named or link) or len(list(islice(tag.descendants, MOST_PARTS))) == MOST_PARTS:
        return False
    text = tag.get_text().strip()
    if named:
        return bool(MARK_TEXT.fullmatch(text)) and not re.fullmatch(r"h\d", tag.name)
    raised = tag.parent.name == "sup" or tag.sup is not None
    return bool(NOTE_SIGN.fullmatch(text)) and (raised or not text.strip("()").isdigit())
