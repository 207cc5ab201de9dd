"""HTML as the text that a reader would see: saved web pages, and the chapters of EPUB books."""

import os
import posixpath
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import cached_property, partial
from itertools import islice
from typing import Any
from urllib.parse import unquote
from xml.etree import ElementTree

from chargpt import limits
from chargpt.corpus.readers.documents import Document, Findings
from chargpt.corpus.readers.source import HIDDEN, Library
from chargpt.errors import UserError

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


# Saved web pages: what a reader would see, without the site's menus -------------------------------

PAGE_BLOCKS = {*BLOCKS, "article", "section", "main", "aside", "header", "figure", "figcaption"}
PAGE_BLOCKS |= {"table", "caption", "ul", "ol", "hr", "address", "summary", "center"}
FURNITURE = {"nav", "footer", "button", "select", "noscript", "svg", "dialog"}
FURNITURE_ROLES = {"navigation", "banner", "contentinfo", "search"}


class WebPage(Document):
    library = Library("a web page", "bs4 tinycss2", "beautifulsoup4 tinycss2", "documents", False)

    def paragraphs(self, findings: Findings) -> Iterator[str]:
        def skip(tag: Any) -> bool:
            is_furniture = tag.name in FURNITURE or tag.get("role") in FURNITURE_ROLES
            if is_furniture:
                findings.left_out["in menus and footers"] += len(tag.get_text(strip=True))
            return is_furniture

        page = self.read_text(limits.WEB_PAGE_CHARACTERS)
        return html_lines(page, self._linked, findings.left_out, PAGE_BLOCKS, skip, indented=True)

    def _linked(self, name: str) -> bytes:
        path = self.path.parent / name
        return path.read_bytes() if os.path.isfile(path) else b""


# EPUB books: their chapters, in reading order -----------------------------------------------------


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


# Which elements of a page are hidden: by an attribute, their own style or a style sheet -----------

HIDING = {"display": {"none"}, "visibility": {"hidden", "collapse"}}
Declaration = tuple[bool, str, bool]  # whether it is !important, its property, and whether it hides


class Rule:
    """One selector, as tinycss2's tokens, and what it declares."""

    def __init__(self, tokens: list[Any], declarations: list[Declaration], order: int) -> None:
        self.tokens, self.declarations = tokens, declarations
        ids = classes = names = 0
        self.key = ""  # an id, class or name that an element needs in order to match
        for before, token in zip([None, *tokens], tokens, strict=False):
            if token.type == "hash":
                ids, self.key = ids + 1, f"#{token.value}"
            elif token.type == "ident" and before == ".":
                classes, self.key = classes + 1, f".{token.value}"
            elif token.type == "[] block" or before == ":":
                classes += 1
            elif token.type == "ident":
                names, self.key = names + 1, token.lower_value
            elif token.type == "whitespace" or token in (">", "+", "~"):
                self.key = ""
        self.rank = ids, classes, names, order

    def matches(self, tag: Any) -> bool:
        return bool(self._selector and self._selector.match(tag))

    @cached_property
    def _selector(self) -> Any:
        import soupsieve
        import tinycss2

        try:
            return soupsieve.compile(tinycss2.serialize(self.tokens))
        except (soupsieve.SelectorSyntaxError, NotImplementedError):  # such as ::before
            return None


class Styles:
    """The rules are filed by their keys, since a saved page may have thousands."""

    def __init__(self, soup: Any, linked: Callable[[str], bytes]) -> None:
        import tinycss2

        self._rules: dict[str, list[Rule]] = {}
        sheets = (tinycss2.parse_stylesheet(css, True, True) for css in _sheets(soup, linked))
        found = (rule for sheet in sheets for rule in _rules(sheet))
        for order, (selector, declarations) in enumerate(found):
            rule = Rule(selector, declarations, order)
            self._rules.setdefault(rule.key, []).append(rule)

    def hides(self, tag: Any) -> bool:
        if tag.name in ("[document]", "html", "body"):  # a page hides those only until it loads
            return False
        if tag.has_attr("hidden") or tag.name == "template":
            return True
        keys = ["", tag.name, f"#{tag.get('id')}", *(f".{name}" for name in tag.get("class", ()))]
        rules = sorted((r for key in keys for r in self._rules.get(key, ())), key=lambda r: r.rank)
        declared = [each for rule in rules if rule.matches(tag) for each in rule.declarations]
        declared += _declarations(tag["style"]) if tag.has_attr("style") else []
        declared.sort(key=lambda declaration: declaration[0])  # the last one of a property wins
        return any({name: hides for _, name, hides in declared}.values())


def _sheets(soup: Any, linked: Callable[[str], bytes]) -> Iterator[str]:
    """Of the linked ones, those that were saved with the page. Nothing is downloaded."""
    for tag in soup.find_all(["style", "link"]):
        on_screen = tag.get("media", "").strip().lower() in ("", "all", "screen")
        if not on_screen or tag.find_parent("noscript"):
            continue
        if tag.name == "style":
            yield tag.get_text()
        elif [word.lower() for word in tag.get("rel", ())] == ["stylesheet"]:
            path = unquote(re.split("[?#]", tag.get("href", ""))[0])
            if not re.search(r"^[/\\]|:", path):
                yield linked(path).decode("utf-8-sig", errors="replace")


def _rules(nodes: list[Any], always: bool = True) -> Iterator[tuple[list[Any], list[Declaration]]]:
    """A rule for only some screens can show text but not hide it: some readers do see it."""
    import tinycss2

    for node in nodes:
        if node.type == "qualified-rule":
            declarations = [each for each in _declarations(node.content) if always or not each[2]]
            for selector in _selectors(node.prelude) if declarations else ():
                yield selector, declarations
        elif node.type == "at-rule" and node.content:
            keyword, query = node.lower_at_keyword, tinycss2.serialize(node.prelude).strip().lower()
            if keyword in ("media", "supports", "layer") and query != "print":
                everywhere = keyword == "layer" or query in ("all", "screen")
                yield from _rules(tinycss2.parse_rule_list(node.content), always and everywhere)


def _selectors(prelude: list[Any]) -> Iterator[list[Any]]:
    tokens: list[Any] = []
    for token in [*prelude, ","]:
        if token != ",":
            tokens.append(token)
            continue
        while tokens and tokens[-1].type == "whitespace":
            tokens.pop()
        yield tokens
        tokens = []


def _declarations(block: str | list[Any]) -> list[Declaration]:
    import tinycss2

    found = []
    for node in tinycss2.parse_blocks_contents(block, skip_comments=True):
        if node.type == "declaration" and node.lower_name in HIDING:
            value = tinycss2.serialize(node.value).strip().lower()
            found.append((node.important, node.lower_name, value in HIDING[node.lower_name]))
    return found
