"""The words in notebooks, mail, subtitles, RTF and OpenDocument files. Libraries parse them all."""

import html
import json
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import closing, suppress
from email import message_from_bytes
from email.message import Message
from itertools import pairwise
from typing import Any

from chargpt.corpus.readers.documents import Document, Findings
from chargpt.corpus.readers.markup import WebPage, html_lines
from chargpt.corpus.readers.source import HIDDEN, Library


class Notebook(Document):
    library, in_parts = Library("a Jupyter notebook", "", "", "", binary=False), True

    def paragraphs(self, findings: Findings) -> Iterator[str]:
        for cell in json.loads(self.read_text())["cells"]:
            for output in cell.get("outputs", ()):
                printed = output.get("text") or output.get("data", {}).get("text/plain", "")
                findings.left_out["in outputs"] += len("".join(printed))
            yield re.sub(r"(?<=;base64,)[\w+/=]{100,}", "", "".join(cell["source"]))  # pictures


# Lines that begin with >, after those that say who wrote them and when; or all after Outlook's.
QUOTED = re.compile(
    r"(?m)(^.{0,200}(\d\d|@).{0,100}(\n\S+)?:\n+)?(^>.*\n?)+"
    r"|^(-+ ?Original Message ?-+$|From: .*\n(Sent|Date): )(?s:.*)"
)
# What mail programs mean by these labels.
CHARSETS = {"iso-8859-1": "cp1252", "gb2312": "gb18030", "shift_jis": "cp932"}
CHARSETS |= {"windows-874": "cp874", "iso-8859-8-i": "iso-8859-8", "ks_c_5601-1987": "cp949"}


class Mail(Document):
    library, in_parts = Library("a mail file", "", "", "", binary=False), True

    def paragraphs(self, findings: Findings) -> Iterator[str]:
        seen = set()
        for message in self._messages():
            if (name := str(message.get("Message-ID", ""))).strip("<>") and name in seen:
                continue  # it is filed under two labels
            seen.add(name)
            text = self._text(message, findings)
            binned = re.search("Spam|Trash", str(message["X-Gmail-Labels"]))
            if binned or re.fullmatch(r"\d..[89a-fA-F]", str(message["X-Mozilla-Status"])):
                findings.left_out["in spam and deleted messages"] += len(text)
                continue
            yield (own := QUOTED.sub("", text))
            findings.left_out["in quoted messages"] += len(text) - len(own)
            findings.left_out["in subjects"] += len(str(message.get("Subject", "")))

    def _messages(self) -> Iterator[Message]:
        import mailbox

        if self.path.suffix.lower() == ".eml":
            yield message_from_bytes(self.path.read_bytes().removeprefix(BOM_UTF8).lstrip())
            return
        with open(self.path, "rb") as file:
            if not file.read(99).lstrip().startswith(b"From "):
                raise ValueError("it does not begin with From. If it is packed, unpack it")
        with closing(mailbox.mbox(self.path, create=False)) as box:
            for key in box.iterkeys():  # in a mailbox, a line that begins with From gets a >
                yield message_from_bytes(box.get_bytes(key).replace(b"\n>From ", b"\nFrom "))

    def _text(self, part: Any, findings: Findings) -> str:
        kind = part.get_content_type()
        if part.is_multipart() and kind.startswith("multipart/"):
            texts = filter(str.strip, (self._text(each, findings) for each in part.get_payload()))
            return next(texts, "") if kind == "multipart/alternative" else "\n".join(texts)
        if not kind.startswith(("text/", "message/")):
            return ""
        content = part.get_payload(decode=True) or part.as_bytes() * part.is_multipart()
        if (
            kind not in ("text/plain", "text/html")
            or part.get_content_disposition() == "attachment"
        ):
            findings.left_out["in attachments"] += len(content)
            return ""
        text = self._decoded(content, part.get_content_charset("utf-8")).replace("\r\n", "\n")
        if kind == "text/plain":
            return text

        def is_quoted(tag: Any) -> bool:
            if quoted := tag.get("type") == "cite" or "gmail_quote" in tag.get("class", ()):
                findings.left_out["in quoted messages"] += len(tag.get_text())
            return quoted

        WebPage.library.require(self.path)
        return "\n".join(html_lines(text, lambda _: b"", findings.left_out, skip=is_quoted))

    def _decoded(self, content: bytes, charset: str) -> str:
        for codec in [*["utf-8"] * (not content.isascii()), CHARSETS.get(charset, charset)]:
            with suppress(UnicodeError, LookupError):  # labels are often wrong
                return content.decode(codec)
        named = self.reading.encoding.partition(":")[0]
        return content.decode("cp1252" if named == "auto" else named, "replace")


class Subtitles(Document):
    library = Library("a subtitle file", "pysubs2", "pysubs2", "documents", binary=False)

    def paragraphs(self, findings: Findings) -> Iterator[str]:
        import pysubs2

        # The library would take the time of a word, or the name of a cue, for part of the text.
        text = re.sub(r"<[\d:.]{9,}>|(?<=\n\n).+\n(?=.*\d --> )", "", self.read_text())
        subtitles = pysubs2.SSAFile.from_string(text, keep_html_tags=True)
        cues: list[list[str]] = []
        for event in subtitles:
            said = event.plaintext
            if subtitles.format in ("srt", "vtt"):  # in which braces are text
                said = re.sub(r"</?[a-zA-Z][^<>]*>|\{\\[^{}]*\}", "", event.text)
                said = html.unescape(re.sub(r"\\N\\NNOTE\b.*", "", said).replace("\\N", "\n"))
            findings.left_out["in comments"] += len(said) * event.is_comment
            if not (event.is_comment or event.is_drawing) and said.strip():
                cues.append(list(filter(None, map(str.strip, said.split("\n")))))
        # Rolling captions show the latest lines again, above the next.
        again = [0] + [
            max(n for n in range(len(cue) + 1) if not n or cue[:n] == before[-n:])
            for before, cue in pairwise(cues)
        ]
        rolling = sum(map(bool, again)) > len(cues) / 2 and any(cue[1:] for cue in cues)
        for cue, repeats in zip(cues, again, strict=False):
            yield from cue[repeats if rolling else 0 :]


# Each matches an escaped backslash too, so as to pass over it.
RTF_HIDDEN = re.compile(
    r"\\\\|\\(v|deleted)1?(?![a-z\d])(?:((?:[^{}]|\{[^{}]*\})*?)(?=\\\1 ?0|\\plain\b))?"
)
RTF_ASIDE = re.compile(r"\\\\|(?:\\\*)?\\(footnote|annotation|(?:header|footer)[lrf]?)\b")


class Rtf(Document):
    library = Library("an RTF document", "striprtf", "striprtf", "documents")

    def paragraphs(self, findings: Findings) -> Iterator[str]:
        from striprtf.striprtf import rtf_to_text

        def to_skip(found: re.Match[str]) -> str:
            """The library knows no hidden text, but skips the rest of a group that has a \\*."""
            return found[0] if not found[1] else "\\*" if found[2] is None else ""

        # A byte that is not UTF-8 is escaped, as RTF has it, to be read in the file's code page.
        source = self.path.read_text("utf-8-sig", "surrogateescape")
        source = re.sub("[\udc80-\udcff]", lambda byte: f"\\'{ord(byte[0]) % 256:x}", source)
        if not source.lstrip().startswith("{\\rtf"):
            raise ValueError("it does not begin as one")
        source = re.sub(r'HYPERLINK(?= +["\\])', "", source)  # or it would add the address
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
    HIDDEN: "//text:section[@text:display='none' or @text:is-hidden='true'] | //text:hidden-text"
    " | //text:p[.//text:hidden-paragraph[@text:is-hidden='true']]",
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
