"""One HTML file from the files in web/ and a page's data."""

import json
import re
from functools import cache
from pathlib import Path
from string import Template
from typing import Any

from chargpt.monitor.metrics import Record

WEB = Path(__file__).with_name("web")
IMPORT = re.compile(r'^import \{[^}]*\} from "(.+)";\n', re.MULTILINE)


def page_data(title: str, **parts: Any) -> Record:
    """A PageData, as web/contract.js declares it."""
    absent = dict.fromkeys(("status", "live", "comparison", "model"))
    return {"title": title, "shared": False, "notices": [], "runs": []} | absent | parts


def to_json(data: Record) -> str:
    """With every "<" escaped, no text of a user's can end the element that holds it."""
    return json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def render(data: Record) -> str:
    return Template((WEB / "page.html").read_text("utf-8")).substitute(
        style=(WEB / "page.css").read_text("utf-8"),
        data=to_json(data),
        worker=script("engine/worker.js"),
        script=script("main.js"),
    )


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
