"""One HTML file from the files in web/ and a page's data."""

import html
import json
import re
from functools import cache
from pathlib import Path
from string import Template
from typing import Any

from chargpt.storage.metrics import Record

WEB = Path(__file__).with_name("web")
HOW_TO_OPEN = (
    "This is only a preview. For the whole page, save this file and open it in a web browser that "
    "runs JavaScript. It needs no network. On a phone, a file's preview may not do: try a computer."
)
LONGEST_PREVIEW = 1000  # characters: ownership.py looks for the data near the start of the file
IMPORT = re.compile(r'^import \{[^}]*\} from "(.+)";\n', re.MULTILINE)


def page_data(title: str, **parts: Any) -> Record:
    """A PageData, as web/contract.js declares it."""
    absent = dict.fromkeys(("status", "live", "served", "welcome", "comparison", "model"))
    return {"title": title, "shared": False, "notices": [], "runs": []} | absent | parts


def to_json(data: Record) -> str:
    """With every "<" escaped, no text of a user's can end the element that holds it."""
    return json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def render(data: Record) -> str:
    still, worker = _without_scripts(data), script("engine/worker.js")
    return _document(data, ["page.css"], script=script("main.js"), still=still, worker=worker)


def render_lab(data: Record) -> str:
    """From a LabData, as web/lab/contract.js declares it."""
    styles, still = ["page.css", "lab/lab.css"], "<p>The lab needs JavaScript.</p>"
    return _document(data, styles, script=script("lab/main.js"), still=still, worker="")


def _document(data: Record, styles: list[str], **parts: str) -> str:
    return Template((WEB / "page.html").read_text("utf-8")).substitute(
        parts,
        title=html.escape(data["title"]),
        style="".join((WEB / name).read_text("utf-8") for name in styles),
        data=to_json(data),
    )


def _without_scripts(data: Record) -> str:
    """What a mail's preview shows. The page's script takes it away."""
    parts, sample = [("h1", data["title"])], ""
    if welcome := data.get("welcome"):
        parts.append(("p", welcome["about"]))
        sample = welcome.get("sample", "")
    elif len(data["runs"]) == 1:
        (run,) = data["runs"]
        parts.append(("p", run["verdict"]["reason"]))
        sample = run["samples"][-1][1] if run.get("samples") else ""
    if sample := sample.strip("\n")[:LONGEST_PREVIEW].rstrip():
        parts += [("p", "It wrote this:"), ("pre", sample)]
    parts.append(("p", HOW_TO_OPEN))
    return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for tag, text in parts)


@cache
def script(entry: str) -> str:
    """A module after all that it imports, as one script. Their top-level names must differ."""
    sources: dict[Path, str] = {}

    def add(path: Path) -> None:
        if path not in sources:
            source = path.read_text("utf-8")
            for imported in IMPORT.findall(source):
                add((path.parent / imported).resolve())
            sources[path] = re.sub(r"(?m)^export ", "", IMPORT.sub("", source))

    add((WEB / entry).resolve())
    return '"use strict";\n' + "\n".join(sources.values())
