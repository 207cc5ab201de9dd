"""Documents whose paragraphs a library finds: Word files, PDFs, and the base of the others."""

import logging
import re
import unicodedata
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from chargpt import limits
from chargpt.corpus.readers.prose import Prose
from chargpt.corpus.readers.source import (
    HIDDEN,
    Library,
    Omissions,
    all_hidden,
    parsed_once,
    require_modest_size,
)
from chargpt.corpus.reading import Reading, normalise, trimmed
from chargpt.corpus.textfile import NotTextError, TextFile
from chargpt.errors import UserError


@dataclass
class Findings:
    text: str = ""
    parts: list[str] = field(default_factory=list)  # of a document that is `in_parts`
    left_out: Counter[str] = field(default_factory=Counter)  # characters, by their place
    notes: list[str] = field(default_factory=list)


class Document(Prose):
    library: Library
    in_parts = False  # its paragraphs are texts of their own, as a mailbox's messages are

    def __init__(self, path: Path, reading: Reading) -> None:
        self.path, self.reading = path, reading
        with self.library.reading(path):
            require_modest_size(path)
            self._found = parsed_once(path, (type(self), reading.encoding), self._find)
        super().__init__(path, reading)
        self.notes += self._found.value.notes

    @abstractmethod
    def paragraphs(self, findings: Findings) -> Iterator[str]:
        """It counts in `findings` whatever text it does not give."""

    def read_text(self, limit: int = limits.DOCUMENT_BYTES) -> str:
        chunks = TextFile(self.path, self.reading.encoding).chunks()
        return "".join(limits.bounded(chunks, limit, self.path, "Save it as a .txt file."))

    def describe(self) -> str:
        return self.library.kind.split(maxsplit=1)[1]

    def items(self) -> Iterator[str]:
        apart = self.in_parts and not (self.reading.separator or self.reading.whole_files)
        return iter(self._found.value.parts) if apart else super().items()

    def omissions(self) -> Omissions:
        found, cut = self._found.value, super().omissions()
        return Omissions(cut.read or len(found.text), cut.places + found.left_out, cut.cure)

    def _find(self) -> Findings:
        found = Findings()
        paragraphs = [_sound(paragraph) for paragraph in self.paragraphs(found)]
        if self.in_parts:
            found.parts = list(filter(None, map(trimmed, paragraphs)))
            paragraphs = ["\n\n".join(found.parts)]
        found.text = text = "".join(f"{paragraph}\n" for paragraph in paragraphs)
        if not text.strip() and found.left_out[HIDDEN]:
            raise all_hidden(self.path)
        if not text.strip():
            kind = f"{self.library.kind} with no text in it"
            cure = "A scan needs OCR first." if self.library.binary else "Check that it is whole."
            raise NotTextError(str(self.path), kind, cure)
        return found

    def _whole(self) -> Iterator[str]:
        return iter([self._found.value.text])


def _sound(text: str) -> str:
    return normalise(text.encode(errors="replace").decode().replace("\ufeff", ""))


# Word's .docx files: the body, as it would be with every tracked change accepted ------------------

W = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
GONE = {W + "del", W + "moveFrom"}
VANISH = f"{W}rPr/{W}vanish"  # the format that Word calls Hidden
ASIDES = {"footnotes": "in footnotes", "endnotes": "in endnotes", "comments": "in comments"}
ASIDES |= {"header": "in headers and footers", "footer": "in headers and footers"}
TEXT_BOXES = ".//w:txbxContent[not(ancestor::*[local-name()='Fallback'])]//w:t/text()"


class Word(Document):
    library = Library("a Word file", "docx", "python-docx", "documents")

    def paragraphs(self, findings: Findings) -> Iterator[str]:
        import docx
        from docx.oxml import parse_xml

        document = docx.Document(str(self.path))
        findings.left_out[HIDDEN] = _remove_hidden(document)
        findings.left_out["in text boxes"] = sum(map(len, document.element.xpath(TEXT_BOXES)))
        findings.left_out["in equations"] = sum(map(len, document.element.xpath(".//m:t/text()")))
        for part in document.part.package.iter_parts():
            name = re.fullmatch(r"/word/([a-z]+)\d*\.xml", part.partname)
            if place := name and ASIDES.get(name[1]):
                texts = parse_xml(part.blob).iter(W + "t")
                findings.left_out[place] += sum(len(text.text or "") for text in texts)
        return _blocks(document.element.body)


def _remove_hidden(document: Any) -> int:
    """Takes out hidden runs, and the paragraphs and rows that had no others. Returns their size."""
    styles = {style.get(W + "styleId"): style for style in document.styles.element}
    size = 0
    for run in [run for run in document.element.body.iter(W + "r") if _is_hidden(run, styles)]:
        size += len(run.text)
        holders = list(run.iterancestors(W + "p", W + "tr"))
        run.getparent().remove(run)
        for holder in holders:
            if next(holder.iter(W + "t"), None) is None and holder.getparent() is not None:
                holder.getparent().remove(holder)
    return size


def _is_hidden(run: Any, styles: dict[str, Any]) -> bool:
    """A run's own format outranks its style, and that its paragraph's."""
    if (vanish := run.find(VANISH)) is not None:
        return vanish.val
    paragraph_styles = (p.find(f"{W}pPr/{W}pStyle") for p in run.iterancestors(W + "p"))
    for link in (run.find(f"{W}rPr/{W}rStyle"), next(paragraph_styles, None)):
        followed = set()  # a broken file may base a style on itself
        while link is not None and link.val in styles and link.val not in followed:
            followed.add(link.val)
            if (vanish := styles[link.val].find(VANISH)) is not None:
                return vanish.val
            link = styles[link.val].find(W + "basedOn")
    return False


def _blocks(container: Any) -> Iterator[str]:
    """python-docx's own walk misses insertions and inner tables, and repeats a merged cell."""
    for block in _within(container, "p", "tbl"):
        if block.tag == W + "p":
            text = _text(block)
            if text or block.find(f"{W}pPr/{W}rPr/{W}del") is None:
                yield text
            continue
        for row in _within(block, "tr"):
            if row.find(f"{W}trPr/{W}del") is None:
                yield "\t".join("\n".join(_blocks(cell)) for cell in _within(row, "tc"))


def _text(element: Any) -> str:
    """Of ruby, the words and not the reading above them."""
    runs = _within(element, "r")
    return "".join(run.text + "".join(map(_text, _within(run, "rubyBase"))) for run in runs)


def _within(element: Any, *names: str) -> Iterator[Any]:
    """The outermost elements so named, through links, insertions and content controls."""
    for child in element:
        if child.tag in [W + name for name in names]:
            yield child
        elif child.tag not in GONE:
            yield from _within(child, *names)


# PDF files that hold text, with the marks of typesetting undone -----------------------------------

LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
PAGE_NUMBER = re.compile(r"(?i)[-–— ]*(?:page )?(\d{1,5})(?: ?(?:of|/) ?\d+)?[-–— ]*")
BROKEN_WORD = re.compile(r"\b([^\W\d]+)([-\u00ad\u2010]) ?\n([^\W\d]+)(\S*)([ \n]?)")
FEWEST_NUMBERED = 3  # pages, before a number at their edge is taken for theirs


class Pdf(Document):
    library = Library("a PDF file", "pypdf", '"pypdf[crypto]"', "documents")

    def paragraphs(self, findings: Findings) -> Iterator[str]:
        from pypdf import PdfReader
        from pypdf.errors import DependencyError, FileNotDecryptedError

        logging.getLogger("pypdf").setLevel(logging.ERROR)  # it remarks on each oddity it mends
        try:
            texts = [page.extract_text() for page in PdfReader(self.path).pages]
        except DependencyError as error:
            raise UserError(f'{self.path}: {error}. Run pip install "pypdf[crypto]".') from None
        except FileNotDecryptedError:
            raise UserError(f"{self.path} needs a password. Save a copy without one.") from None
        pages = [text.rstrip("\n").split("\n") for text in texts]
        if blank := sum(not "".join(lines).strip() for lines in pages):
            findings.notes.append(
                f"{blank:,} of its {len(pages):,} pages have no text; scans need OCR"
            )
        text = "\n".join(_without_page_numbers(pages)).translate(LIGATURES)
        yield _with_whole_words(text)


def _without_page_numbers(pages: list[list[str]]) -> Iterator[str]:
    """A page's number is its first or last line, and keeps in step with the pages."""
    offsets = {
        (page, line): int(number[1]) - page
        for page, lines in enumerate(pages)
        for line in (0, len(lines) - 1)
        if (number := PAGE_NUMBER.fullmatch(lines[line]))
    }
    in_step = Counter(offsets.values())
    numbers = {place for place, offset in offsets.items() if in_step[offset] >= FEWEST_NUMBERED}
    for page, lines in enumerate(pages):
        yield from (text for line, text in enumerate(lines) if (page, line) not in numbers)


def _with_whole_words(text: str) -> str:
    """A hyphen at a line's end stays if the word has one elsewhere, or goes on with a capital."""
    words = re.findall(r"[\w-]+", text.lower())
    compounds = {pair for word in words if "-" in word for pair in pairwise(word.split("-"))}

    def joined(broken: re.Match[str]) -> str:
        start, hyphen, end, rest, gap = broken.groups()
        own = (start.lower(), end.lower()) in compounds or (
            end[0].isupper() and not start.isupper()
        )
        kept = "-" if own and hyphen != "\u00ad" else ""
        return f"{start}{kept}{end}{rest}" + ("\n" if gap else "")

    return BROKEN_WORD.sub(joined, text).replace("\u00ad", "")
