"""A template such as "{mood}: {text}". A field's name is looked up, and never evaluated."""

import re
from collections.abc import Mapping

from chargpt.errors import UserError

_PART = re.compile(r"\{\{|\}\}|\{([^{}\n]+)\}|[{}]")


class Template:
    def __init__(self, text: str) -> None:
        self.lines = list(map(Line, text.split("\n")))
        self.fields = tuple(dict.fromkeys(field for line in self.lines for field in line.fields))
        lone_brace = any(len(part[0]) == 1 for part in _PART.finditer(text))
        if not self.fields or "" in self.fields or lone_brace:
            raise UserError(
                f"template must name fields in braces, as in '{{mood}}: {{text}}', not {text!r}. "
                "For a brace itself, write two."
            )


class Line:
    def __init__(self, text: str) -> None:
        self.text = text
        self.fields = [part[1].strip() for part in _PART.finditer(text) if part[1]]

    def fill(self, cells: Mapping[str, str]) -> str:
        return _PART.sub(lambda part: cells[part[1].strip()] if part[1] else part[0][0], self.text)
