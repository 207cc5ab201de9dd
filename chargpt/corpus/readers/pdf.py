"""PDF files that hold text, with the marks of typesetting undone."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from chargpt.corpus.readers.libraries import Library
from chargpt.corpus.readers.paragraphs import Document, Findings
from chargpt.errors import UserError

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
