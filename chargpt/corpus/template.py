"""A template such as "{mood}: {text}". A field's name is looked up, and never evaluated."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping

from chargpt.errors import UserError

_PART = re.compile(r"\{\{|\}\}|\{([^{}\n]+)\}|[{}]")
Cells = Mapping[str, str]


class Template:
    def __init__(self, text: str) -> None:
        parts = list(_PART.finditer(text))
        self.fields = tuple(dict.fromkeys(part[1].strip() for part in parts if part[1]))
        if not self.fields or "" in self.fields or any(len(part[0]) == 1 for part in parts):
            raise UserError(
                f"template must name fields in braces, as in '{{mood}}: {{text}}', not {text!r}. "
                "For a brace itself, write two."
            )
        self._lines = text.split("\n")
        self._fields_by_line = [
            {part[1].strip() for part in _PART.finditer(line) if part[1]} for line in self._lines
        ]

    def fill(self, cells: Cells) -> str:
        return _filled(self._lines, cells.__getitem__)

    def fill_turns(self, cells: Cells, inner: Collection[str], turns: Iterable[Cells]) -> str:
        """The lines that name an `inner` field come once for each turn, and those around once."""
        named = [place for place, own in enumerate(self._fields_by_line) if own.intersection(inner)]
        before, after = self._lines[: named[0]], self._lines[named[-1] + 1 :]
        repeated = self._lines[named[0] : named[-1] + 1]
        blocks = [(before, cells), *((repeated, turn) for turn in turns), (after, cells)]
        return "\n".join(_filled(lines, own.__getitem__) for lines, own in blocks if lines)


def _filled(lines: list[str], cell: Callable[[str], str]) -> str:
    return _PART.sub(
        lambda part: cell(part[1].strip()) if part[1] else part[0][0], "\n".join(lines)
    )
