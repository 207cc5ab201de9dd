"""The starter's sources, by their names on GitHub, and a reader for each kind.

A reader gives whole works. A work is a list of paragraphs, stanzas or turns of a chat.
"""

import csv
import html
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

Works = Iterator[list[str]]

FRONT_MATTER = r"(?s)\A\s*(---|\+\+\+)\n.*?\n\1\n"
CODE = r"(?ms)^(```.*?^```)$"
LINK = r"(?<!!)\[((?:[^\[\]]|\[[^\]]*\])*)\](?:\((?:[^()]|\([^()]*\))*\)|\[[^\]]*\])"
MARKUP = r"(?m)<[a-zA-Z/!]|\{[{%:]|!\[|\]\(|\]:|https?:|www\.|\w@\w|\||^---"
XHTML, EPUB = "{http://www.w3.org/1999/xhtml}", "{http://www.idpf.org/2007/ops}"


def article(path: Path) -> Works:
    """Markdown, with its headings, lists and short code, and without links and HTML."""
    text = re.sub(FRONT_MATTER, "", path.read_text("utf-8", "replace"))
    paragraphs = []
    for part in re.split(CODE, text):
        if part.startswith("```"):
            paragraphs += [part] * (len(part) < 400 and "{{" not in part)
            continue
        part = re.sub(r" ?\(\[\\\[link\\\]\]\(#[^)]*\)\)|\{:[^}]*\}", "", part)  # OpenStax's
        for block in re.split(r"\n\s*\n", html.unescape(re.sub(LINK, r"\1", part))):
            if not re.search(MARKUP, block) and "link\\]" not in block:
                lines = re.split(r"\n\s*(?=[-*#] |\d+\. )", block.strip())
                paragraphs.append("\n".join(" ".join(line.split()) for line in lines))
    if sum(map(len, paragraphs)) > 1500:  # shorter ones are mostly notices and lists of links
        yield paragraphs


def picture_book(path: Path) -> Works:
    story, _, terms = path.read_text("utf-8").partition("* License:")
    if terms.startswith((" [CC-BY]", " [Public Domain]")):  # some forbid commercial use
        yield [" ".join(part.split()) for part in re.split(r"#+|\n\s*\n", story)]


def fairy_tale(path: Path) -> Works:
    text = "\n\n".join(row["text"] for row in _rows(path))
    yield [" ".join(part.split()) for part in re.split(r"\n\s*\n", text)]


def ebook(path: Path) -> Works:
    """Each chapter, story or poem in a file of Standard Ebooks."""
    source = re.sub(r'<a [^>]*"noteref"[^>]*>\d+</a>', "", path.read_text("utf-8"))
    source = re.sub(r"\s*<br/>\s*", "\n", re.sub(r"\s*\n\s*", " ", source))
    body = ElementTree.fromstring(source).find(f"{XHTML}body")
    if body is None or "bodymatter" not in body.get(f"{EPUB}type", ""):
        return
    parts = [each for each in body.iter() if each.tag in (f"{XHTML}section", f"{XHTML}article")]
    for part in parts:
        if sum(each in parts for each in part.iter()) == 1:
            blocks = (e for e in part.iter() if re.search(r"\}(p|h\d)$", e.tag))
            yield ["".join(block.itertext()).strip() for block in blocks]


def self_dialogue(path: Path) -> Works:
    blocked = (path.parents[2] / "blocked_workers.txt").read_text("utf-8").split()
    for row in _rows(path):
        if row["WorkerId"] not in blocked and row["AssignmentStatus"] != "Rejected":
            turns = (row.get(f"Answer.sentence{number}") or "" for number in range(1, 21))
            yield [" ".join(turn.split()) for turn in turns if turn != "{}"]


def persona_chat(path: Path) -> Works:
    for row in _rows(path):
        if "[" not in (chat := row["Best Generated Conversation"]):  # as in [user 1's name]
            yield re.findall(r"(?m)^User \d: (.*)", chat)


def negotiation(path: Path) -> Works:
    for chat in json.loads(path.read_bytes()):
        yield [turn["text"] for turn in chat["chat_logs"] if not turn["text"].endswith("-Deal")]


def _rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        return list(csv.DictReader(file))


class Source(NamedTuple):
    files: str  # a pattern, from the repository's owner down
    read: Callable[[Path], Works]
    is_chat: bool = False


def ebooks(names: str) -> list[Source]:
    return [Source(f"standardebooks/{name}/src/epub/text/*.xhtml", ebook) for name in names.split()]


TEXTBOOKS = ("astronomy", "biology-concepts", "economics", "psychology", "sociology", "us-history")
TRAINING = [
    Source("jfainberg/self_dialogue_corpus/corpus/*/*.csv", self_dialogue, True),
    Source("google-research-datasets/Synthetic-Persona-Chat/data/*_valid.csv", persona_chat, True),
    Source("google-research-datasets/Synthetic-Persona-Chat/data/*_test.csv", persona_chat, True),
    Source("global-asp/pb-source/en/0*.md", picture_book),
    Source("global-asp/asp-source/en/0*.md", picture_book),
    Source("uci-soe/FairytaleQAData/data-by-origin/section-stories/*/*.csv", fairy_tale),
    Source("18F/18f.gsa.gov/content/posts/*.md", article),
    Source("18F/handbook/pages/**/*.md", article),
    Source("GSA/digitalgov.gov/content/news/**/*.md", article),
    Source("carpentries/carpentries.org/content/posts/**/*.md", article),
    Source("rust-lang/blog.rust-lang.org/content/**/*.md", article),
    Source("rust-lang/book/src/*.md", article),
    *(Source(f"philschatz/{subject}-book/contents/*.md", article) for subject in TEXTBOOKS),
    *ebooks("""
        a-a-milne_winnie-the-pooh aesop_fables_v-s-vernon-jones agatha-christie_the-secret-adversary
        andre-norton_the-time-traders anton-chekhov_short-fiction_constance-garnett
        arthur-conan-doyle_the-adventures-of-sherlock-holmes charles-dickens_great-expectations
        clifford-d-simak_short-fiction dashiell-hammett_red-harvest e-nesbit_the-railway-children
        edgar-lee-masters_spoon-river-anthology ernest-hemingway_the-sun-also-rises
        f-scott-fitzgerald_short-fiction f-scott-fitzgerald_the-great-gatsby
        frances-hodgson-burnett_the-secret-garden frederik-pohl_short-fiction
        fritz-leiber_short-fiction george-eliot_middlemarch h-beam-piper_short-fiction
        jack-london_short-fiction jane-austen_emma kenneth-grahame_the-wind-in-the-willows
        l-frank-baum_the-wonderful-wizard-of-oz l-m-montgomery_anne-of-green-gables
        louisa-may-alcott_little-women mack-reynolds_short-fiction p-g-wodehouse_short-fiction
        philip-k-dick_short-fiction poul-anderson_short-fiction ray-bradbury_short-fiction
        robert-frost_new-hampshire robert-frost_north-of-boston robert-sheckley_short-fiction
        sinclair-lewis_main-street w-b-yeats_poetry walt-whitman_leaves-of-grass
        willa-cather_my-antonia william-carlos-williams_poetry
    """),
]
VALIDATION = [
    Source("kushalchawla/CaSiNo/data/split/casino_test.json", negotiation, True),
    Source("github/opensource.guide/_articles/*.md", article),
    *ebooks("lewis-carroll_alices-adventures-in-wonderland_john-tenniel"),
]
