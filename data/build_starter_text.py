"""Build the starter's train.txt, last.txt and valid.txt, from the sources in starter_sources.py.

python -m data.build_starter_text CLONES OUT_FOLDER
"""

import argparse
import random
import re
import string
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from chargpt.corpus.batches import in_groups
from chargpt.corpus.tokenizers import END_OF_TEXT, MULTILINE_EOS
from data.starter_sources import TRAINING, VALIDATION, Source

ALPHABET = set(string.ascii_letters + string.digits + string.punctuation + " \n£°àçèéêïñöü")
PLAIN = str.maketrans("‘’“”\xa0\u2011−", "''\"\" --", "\u2060\u200a\ufeff")
SLURS = r"(?i)\b(nigg(er|a)|fagg?ot|kike|darke?y|darkie|coons?\b|wops?\b|dago|fuck|cunt)"
SPEAKER = r'" said ([A-Z][a-z]{2,})'
FEWEST_CHARACTERS, SHORT_WORK = 80, 1500
LAST_SHORT, LAST_MIXED = 1200, 600  # works in last.txt


class Work(NamedTuple):
    text: str
    is_chat: bool


def works_of(source: Source, clones: Path) -> Iterator[list[str]]:
    """With straight quotes and `--` for a dash, and without the paragraphs that it must skip."""
    if not (paths := sorted(clones.glob(source.files))):
        raise SystemExit(f"No file matches {clones / source.files}. Clone that repository there.")
    for work in (work for path in paths for work in source.read(path)):
        plain = (re.sub(r" ?— ?| – ", "--", part.translate(PLAIN)) for part in work)
        plain = (part.replace("…", "...").replace("–", "-").strip() for part in plain)
        kept = [p for p in plain if p and set(p) <= ALPHABET and not re.search(SLURS, p)]
        if sum(map(len, kept)) >= FEWEST_CHARACTERS:
            yield kept


def typeset(work: list[str], dice: random.Random) -> str:
    """In one of the ways that people type, or that their programs correct it to."""
    if any(part.startswith("```") for part in work):
        return "\n\n".join(work)
    width = dice.choice([0, 0, dice.randint(60, 100)])
    gap, indent = dice.choices([("\n\n", ""), ("\n", "    " if width else "")], [3, 1])[0]
    if any("\n" in part for part in work):  # verse and lists keep their lines
        gap, indent = "\n\n", ""
    wrapper = textwrap.TextWrapper(width, initial_indent=indent, break_on_hyphens=False)
    dash = dice.choice(["--", "—", "—", " — ", " – ", " - "])
    parts = [part.replace("--", dash) for part in work]
    text = gap.join(wrapper.fill(p) if width and "\n" not in p else p for p in parts)
    if dice.random() < 0.7:
        text = text.replace("**", "")
    if dice.random() < 0.05:
        text = text.replace('"', "'")
    if dice.random() < 0.05:
        text = re.sub(r"(?<=[a-z]{3}[.!?]) (?=[A-Z])", "  ", text)
    return _curled(text) if dice.random() < 0.45 else text


def as_chat(turns: list[str], names: list[str], dice: random.Random) -> str:
    """Each chat has other speakers, so that their names can only be copied."""
    speakers = dice.choice([dice.sample(names, 2)] * 5 + [["A", "B"], ["Me", dice.choice(names)]])
    layouts = {"{name}: ": 10, "{capitals}: ": 1, "[{time}] {name}: ": 1, "- ": 1, "": 3}
    layout, minute = dice.choices([*layouts], [*layouts.values()])[0], dice.randrange(1380)
    lines = []
    for number, turn in enumerate(turns):
        name, minute = speakers[number % 2], minute + (dice.random() < 0.4)
        time = f"{minute // 60:02}:{minute % 60:02}"
        lines.append(layout.format(name=name, capitals=name.upper(), time=time) + turn)
    text = dice.choice(["\n", "\n", "\n", "\n\n"]).join(lines)
    return _curled(text) if dice.random() < 0.15 else text


def _curled(text: str) -> str:
    opening = r"""(?<![^\s(\[_"'])["']|(?<=[-—])["'](?=\w)"""
    text = re.sub(opening, lambda quote: "“" if quote[0] == '"' else "‘", text)
    return text.replace('"', "”").replace("'", "’").replace("...", "…")


def typed_works(sources: list[Source], clones: Path) -> list[Work]:
    """In a random order."""
    works = [(work, source.is_chat) for source in sources for work in works_of(source, clones)]
    prose = (part for work, is_chat in works if not is_chat for part in work)
    names = sorted({name for part in prose for name in re.findall(SPEAKER, part)})
    dice = random.Random(0)
    typed = [Work(as_chat(w, names, dice) if chat else typeset(w, dice), chat) for w, chat in works]
    dice.shuffle(typed)
    return typed


def last_texts(works: list[Work]) -> list[str]:
    """Most works are chats, so a model expects each item of a list to be one. These undo that.

    They are poems and short tales, among long runs of all kinds, which keep it from forgetting.
    """
    short = [work.text for work in works if not work.is_chat and len(work.text) < SHORT_WORK]
    runs = ("\n\n".join(work.text for work in run) for run in in_groups(works[:LAST_MIXED], 20))
    texts = [*short[:LAST_SHORT], *runs]
    random.Random(0).shuffle(texts)
    return texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clones", type=Path, help="A folder with each source, as OWNER/NAME.")
    parser.add_argument("out", type=Path)
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    training, validation = (typed_works(each, given.clones) for each in (TRAINING, VALIDATION))
    files = {  # running text has the end token itself, and a list gets it from the separator
        "train.txt": "".join(work.text + MULTILINE_EOS for work in training),
        "valid.txt": "".join(work.text + MULTILINE_EOS for work in validation),
        "last.txt": END_OF_TEXT.join(last_texts(training)),
    }
    for name, text in files.items():
        (given.out / name).write_bytes(text.encode())
        print(f"{name}: {len(text):,} characters")


if __name__ == "__main__":
    main()
