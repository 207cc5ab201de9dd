"""Build the text that the starter model learns from: train.txt, and a held-out book as valid.txt.

It takes two archives, which data/README.md names, and some minutes to unpack the first.
python data/build_starter_text.py NLTK_DATA_ARCHIVE AUTOCORRECT_ARCHIVE OUT_FOLDER
"""

import argparse
import hashlib
import io
import random
import re
import tarfile
import textwrap
from collections.abc import Iterator
from pathlib import Path

SHA256 = {
    "nltk_data": "d29646b53ef23631c7ce77058ef4523531b31b307e960c5225a4af2c0690ef3e",
    "autocorrect": "b488be3f3aed9aafecd317e55d7d0be1f719c8b41c96a56abbc451700eeb9460",
}
# Of NLTK's Gutenberg selection, this leaves out Shakespeare, the Bible and the poets.
PROSE = (
    r"/corpora/(gutenberg/(austen|bryant|burgess|carroll|chesterton|edgeworth|melville)-"
    r"|(inaugural|state_union)/\d).*\.txt$"
)
HELD_OUT = "carroll-alice.txt"
BOOK = r"(?s)\*\*\* START OF [^\n]* EBOOK,? ([^\n]*) \*\*\*(.*?)\*\*\* END OF"
BACK_MATTER = r"(?m)^\W*(?i:end of (the |this )?project gutenberg)|^ *INDEX\n\n+(?= *A)"
NOT_PROSE = r"(?i)gutenberg|pgdp\.net|transcriber|\[illustration|[|\ufffd\x00-\x08\x80-\x9f]|Â|â"
PASSAGE = 12_000  # characters, all in one style


def nltk_works(archive: Path) -> dict[str, str]:
    with tarfile.open(archive, "r|bz2") as tar:
        return {
            member.name: file.read().decode(errors="replace")
            for member in tar
            if re.search(PROSE, member.name) and (file := tar.extractfile(member))
        }


def autocorrect_works(archive: Path) -> dict[str, str]:
    """Peter Norvig's big.txt has four whole books, and then lists of words."""
    words = _member(archive.read_bytes(), "autocorrect-0.3.0/autocorrect/words.bz2")
    return dict(re.findall(BOOK, _member(words, "words/big.txt").decode(errors="replace")))


def _member(archive: bytes, name: str) -> bytes:
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        file = tar.extractfile(name)
        assert file
        return file.read()


def paragraphs(name: str, work: str) -> Iterator[str]:
    """Each on one line, with straight quotes and `--` for a dash."""
    work = re.split(BACK_MATTER, work.replace("\r", ""))[0]
    for paragraph in re.split(r"\n" if "/state_union/" in name else r"\n\s*\n", work):
        lines = paragraph.strip("\n").splitlines()
        verse = len(lines) > 1 and all(line.startswith("  ") for line in lines)
        if paragraph.strip() and not verse and not re.search(NOT_PROSE, paragraph):
            line = re.sub(r"=(\S[^=]*)=", r"\1", " ".join(paragraph.split()))  # a mark for bold
            yield re.sub(r" ?(--+|—) ?", "--", line).translate(str.maketrans("‘’“”", "''\"\""))


def passages(name: str, work: str) -> Iterator[list[str]]:
    passage: list[str] = []
    for paragraph in paragraphs(name, work):
        passage.append(paragraph)
        if sum(map(len, passage)) > PASSAGE:
            yield passage
            passage = []
    yield passage


def typeset(passage: list[str], dice: random.Random) -> str:
    """In one of the ways that people type, or that their programs correct it to."""
    text = "\n".join(passage)
    if dice.random() < 0.7:
        text = text.replace("_", "")  # a mark for italics
    if dice.random() < 0.5:
        text = re.sub(r"(?<=\d) per ?cent\b", "%", text)
    if dice.random() < 0.1:
        text = text.replace('"', "'")
    if dice.random() < 0.1:
        text = re.sub(r"(?<=[a-z]{3}[.!?]) (?=[A-Z])", "  ", text)
    if dice.random() < 0.45:
        text = re.sub(r"""(?<![^\s(\[_"'])["']|(?<=--)["'](?=\w)""", _opening, text)
        text = text.replace('"', "”").replace("'", "’").replace("...", "…")
    text = text.replace("--", dice.choice(["--", "--", "—", "—", "—", " — ", " – ", " - "]))
    width = dice.choice([0, dice.randint(60, 80)])
    gap, indent = dice.choices([("\n\n", ""), ("\n", "    " if width else "")], [3, 1])[0]
    if not width:
        return text.replace("\n", gap) + gap
    wrapper = textwrap.TextWrapper(width, initial_indent=indent, break_on_hyphens=False)
    return "".join(wrapper.fill(paragraph) + gap for paragraph in text.splitlines())


def _opening(quote: re.Match[str]) -> str:
    return "“" if quote[0] == '"' else "‘"


def write_splits(works: dict[str, str], folder: Path) -> None:
    dice, splits = random.Random(0), {"train.txt": [""], "valid.txt": [""]}
    for name, work in sorted(works.items()):
        split = splits["valid.txt" if name.endswith(HELD_OUT) else "train.txt"]
        split += [typeset(passage, dice) for passage in passages(name, work)]
    folder.mkdir(parents=True, exist_ok=True)
    for name, parts in splits.items():
        (folder / name).write_bytes("".join(parts).encode())
        print(f"{folder / name}: {sum(map(len, parts)):,} characters")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in (*SHA256, "out"):
        parser.add_argument(name, type=Path)
    given = parser.parse_args()
    for name, sha256 in SHA256.items():
        archive = getattr(given, name)
        if not archive.is_file() or hashlib.sha256(archive.read_bytes()).hexdigest() != sha256:
            parser.error(f"{archive} is not the archive of {name} that data/README.md names")
    write_splits(nltk_works(given.nltk_data) | autocorrect_works(given.autocorrect), given.out)


if __name__ == "__main__":
    main()
