"""The words in notebooks, mail, subtitles, RTF and OpenDocument files. Libraries parse them all."""

import html
import json
import re
from collections.abc import Iterator
from contextlib import closing
from itertools import pairwise
from typing import Any

from chargpt.corpus.readers.documents import Document, Findings
from chargpt.corpus.readers.markup import WebPage, html_lines
from chargpt.corpus.readers.source import HIDDEN, Library
from chargpt.corpus.textfile import TextFile


class Notebook(Document):
    library, in_parts = Library("a Jupyter notebook", "", "", "", binary=False), True

    def paragraphs(self, findings: Findings) -> Iterator[str]:
        for cell in json.loads(TextFile(self.path, self.reading.encoding).read())["cells"]:
            for output in cell.get("outputs", ()):
                printed = output.get("text") or output.get("data", {}).get("text/plain", "")
                findings.left_out["in outputs"] += len("".join(printed))
            yield re.sub(r"(?<=;base64,)[\w+/=]{100,}", "", "".join(cell["source"]))  # pictures


QUOTED = re.compile(r"(?m)(^.*:\n+)?(^>.*\n?)+")  # with the line that says who wrote it


class Mail(Document):
    library, in_parts = Library("a mail file", "", "", "", binary=False), True

    def paragraphs(self, findings: Findings) -> Iterator[str]:
        seen = set()
        for message in self._messages():
            if (name := message["Message-ID"]) and name in seen:  # filed under two labels
                continue
            seen.add(name)
            findings.left_out["in subjects"] += len(message["Subject"] or "")
            for part in message.iter_attachments():
                if part.get_content_maintype() == "text":
                    findings.left_out["in attachments"] += len(part.get_payload(decode=True))
            if body := message.get_body(("plain", "html")):
                text = self._text(body, findings)
                yield (own := QUOTED.sub("", text))
                findings.left_out["in quoted messages"] += len(text) - len(own)

    def _messages(self) -> Iterator[Any]:
        import mailbox
        from email import message_from_bytes, policy

        with open(self.path, "rb") as file:
            if file.read(5) != b"From ":
                yield message_from_bytes(self.path.read_bytes(), policy=policy.default)
                return
        with closing(mailbox.mbox(self.path, create=False)) as box:
            for key in box.iterkeys():  # in a mailbox, a line that begins with From gets a >
                content = box.get_bytes(key).replace(b"\n>From ", b"\nFrom ")
                yield message_from_bytes(content, policy=policy.default)

    def _text(self, body: Any, findings: Findings) -> str:
        text = body.get_payload(decode=True).decode(body.get_content_charset("utf-8"), "replace")
        if body.get_content_subtype() == "plain":
            return text.replace("\r\n", "\n")
        WebPage.library.require(self.path)
        return "\n".join(html_lines(text, lambda _: b"", findings.left_out))


class Subtitles(Document):
    library = Library("a subtitle file", "pysubs2", "pysubs2", "documents", binary=False)

    def paragraphs(self, findings: Findings) -> Iterator[str]:
        import pysubs2

        text = TextFile(self.path, self.reading.encoding).read()
        subtitles = pysubs2.SSAFile.from_string(re.sub(r"<[\d:.]{9,}>", "", text))  # a word's time
        cues: list[list[str]] = []
        for event in subtitles:
            said = html.unescape(event.plaintext)
            if subtitles.format == "vtt":  # after an empty line come notes, and the next cue's name
                said = said.partition("\n\n")[0]
            findings.left_out["in comments"] += len(said) * event.is_comment
            if not (event.is_comment or event.is_drawing) and said.strip():
                cues.append(list(filter(None, map(str.strip, said.split("\n")))))
        # Rolling captions show each line again, above the next.
        again = [False, *(cue[0] == before[-1] for before, cue in pairwise(cues))]
        rolling = sum(again) > len(cues) / 2 and any(cue[1:] for cue in cues)
        for cue, repeats in zip(cues, again, strict=False):
            yield from cue[rolling and repeats :]


# Each matches an escaped backslash too, so as to pass over it.
RTF_HIDDEN = re.compile(r"\\\\|\\(v|deleted)1?(?![a-z\d])(?:([^{}]*?)\\\1 ?0 ?)?")
RTF_ASIDE = re.compile(r"\\\\|(?:\\\*)?\\(footnote|annotation|(?:header|footer)[lrf]?)\b")


class Rtf(Document):
    library = Library("an RTF document", "striprtf", "striprtf", "documents")

    def paragraphs(self, findings: Findings) -> Iterator[str]:
        from striprtf.striprtf import rtf_to_text

        def to_skip(found: re.Match[str]) -> str:
            """The library knows no hidden text, but skips the rest of a group that has a \\*."""
            return found[0] if not found[1] else "\\*" if found[2] is None else ""

        source = self.path.read_text("cp1252", "replace")
        if not source.lstrip().startswith("{\\rtf"):
            raise ValueError("it does not begin as one")
        shown = RTF_HIDDEN.sub(to_skip, source)
        text = rtf_to_text(shown, errors="replace")
        opened = RTF_ASIDE.sub(lambda found: "" if found[1] else found[0], shown)
        for place, other in ((HIDDEN, source), ("in notes, headers and footers", opened)):
            if other != shown:
                findings.left_out[place] = len(rtf_to_text(other, errors="replace")) - len(text)
        # An emoji comes as the two halves that UTF-16 has for it.
        yield text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").rstrip("\n")


ODT_ASIDES = {
    "in deleted text": "//text:tracked-changes",
    "in comments": "//office:annotation",
    "in footnotes": "//text:note",
    "in text boxes": "//draw:frame | //draw:custom-shape",
    "in ruby": "//text:ruby-text",
    HIDDEN: "//text:section[@text:display='none'] | //text:hidden-text"
    " | //text:p[text:hidden-paragraph]",
}


class OpenDocument(Document):
    library = Library("an OpenDocument text", "odfdo", "odfdo", "documents")

    def paragraphs(self, findings: Findings) -> Iterator[str]:
        import odfdo

        document = odfdo.Document(self.path)
        body, hidden = document.body, _hidden_styles(document)
        styled = body.get_elements("//*[@text:style-name]")
        styled = [e for e in styled if e.get_attribute_string("text:style-name") in hidden]
        asides = [(place, e) for place, path in ODT_ASIDES.items() for e in body.get_elements(path)]
        for place, element in [*asides, *((HIDDEN, element) for element in styled)]:
            findings.left_out[place] += sum(map(len, element.xpath(".//text()")))
            element.delete()
        for link in body.get_elements("//text:a"):  # which would be given with its address
            link.tag = "text:span"
        return (paragraph.inner_text for paragraph in body.get_elements("//text:p | //text:h"))


def _hidden_styles(document: Any) -> set[str]:
    """Those that hide their text, and those that are based on them."""
    styles = document.get_styles("text") + document.get_styles("paragraph")
    hidden = {s.name for s in styles if s.get_elements("*[@text:display='none']")}
    while heirs := {s.name for s in styles if s.parent_style in hidden} - hidden:
        hidden |= heirs
    return hidden
