"""Word's .docx files: the body, as it would be with every tracked change accepted."""

import re
from collections.abc import Iterator
from typing import Any

from chargpt.corpus.readers.libraries import Library
from chargpt.corpus.readers.paragraphs import Document, Findings
from chargpt.corpus.readers.source import HIDDEN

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
