"""Notebooks, mail, subtitles, office files, archives and patterns; and what was misread."""

import gzip
import json
import mailbox
import random
import shutil
import tempfile
import zipfile
from email.message import EmailMessage
from pathlib import Path

import pytest
from conftest import TEXT, posix_only
from hypothesis import given
from hypothesis import strategies as st
from test_records import flags, lines, read, saved, train

from chargpt import limits
from chargpt.corpus import stream
from chargpt.corpus.dataset import Dataset
from chargpt.corpus.lists import is_list
from chargpt.corpus.reading import Reading, split_at, trimmed
from chargpt.migrations import corpora

PICTURES = ["   /\\\n  /  \\\n /____\\", "  o\n /|\\\n / \\"]
SENTENCES = [f"The {who} left {n} boxes by the door" for who in ("cook", "maid") for n in range(5)]


def items(*paths, **how):
    return Dataset(list(paths), Reading(items=True, **how)).items()


def text_of(cli, *words):
    outcome = cli("data", *words, "--text")
    assert outcome.status == 0, outcome.err
    return outcome


def test_a_picture_keeps_its_first_indent_however_it_is_saved():
    for number, picture in enumerate(PICTURES):
        saved(f"art/{number}.txt", f"\n{picture}\n")
    assert items("art", whole_files=True) == PICTURES
    assert items(saved("a.txt", "\n \n".join(PICTURES)), separator="\n\n") == PICTURES
    assert items(saved("b.txt", "\n---\n".join(PICTURES)), separator="---") == PICTURES
    assert items(saved("a.json", json.dumps(PICTURES))) == PICTURES
    assert items(saved("a.csv", "text\n" + "".join(f'"{p}"\n' for p in PICTURES))) == PICTURES
    assert list(split_at("a\nb<end> c\nd<end>  e ", "<end>")) == ["a\nb", "c\nd", "e"]


@given(st.text(" \t\nab"))
def test_trimming_takes_off_blank_space_alone(text):
    kept = trimmed(text)
    assert kept.strip() == text.strip() and kept == trimmed(kept) and kept in text


def grids(marks, gap):
    pick = random.Random(0).choices
    rows = ["".join(pick(marks, k=9)) for _ in range(240)]
    return gap.join("\n".join(rows[at : at + 8]) for at in range(0, 240, 8))


def in_script(first_letter, text):
    """The same layout and statistics, in letters without case."""
    return text.lower().translate({ord("a") + n: ord(first_letter) + n for n in range(26)})


BARE = [" ".join(filter(str.isalpha, line.split())) for line in TEXT.splitlines()]
KEEPS_ITS_ORDER = {
    "mazes": grids("#.@$", "\n\n"),
    "mazes with no gaps": grids("#.@$", "\n"),
    "sudokus": grids("123456789", "\n\n"),
    "Korean": "그는 문을 열었다.\n비가 왔다.\n우산은 없었다.\n그래도 걸었다.\n" * 3,
    "Hindi": "वह घर गया।\nरात हो गई थी।\n" * 6,
    "Amharic": "ወደ ቤት ሄደ።\nዝናብ ጣለ።\n" * 6,
    "a short story with no stops": in_script("ก", "\n".join(s for s in BARE if len(s) > 25)[:900]),
    "a long one": "\n".join(
        in_script("ก", " ".join(random.Random(n).sample(TEXT[n * 12 :][:300].split(), 3 + n % 9)))
        .replace(" ", "")
        .translate(dict.fromkeys(map(ord, ".,;:?!'")))
        for n in range(300)
    ),
    "Chinese verse in two metres": ("床前明月光\n朝辞白帝彩云间\n" * 2 + "\n") * 9,
    "word squares": "\n\n".join("\n".join([letter * n] * n) for n, letter in enumerate("abcde", 5)),
    "short lines of a song": "\n".join(" ".join(BARE[n].split()[:4]) for n in range(60) if BARE[n]),
    "a log": "\n".join(f"2031-01-02 10:{n:02} {SENTENCES[n % 9][: 9 + n % 20]}" for n in range(60)),
    "Chinese verse with no stops": "床前明月光\n疑是地上霜\n举头望明月\n低头思故乡\n\n" * 9,
}


@pytest.mark.parametrize("name", KEEPS_ITS_ORDER)
def test_without_evidence_of_a_list_a_text_keeps_its_order(name):
    assert not is_list(KEEPS_ITS_ORDER[name])


@pytest.mark.parametrize("first_letter", "aกअა가")
def test_a_list_is_one_in_any_script(first_letter):
    words, pick = sorted(set(" ".join(BARE).lower().split())), random.Random(0)
    for most in (1, 12):
        titles = (" ".join(pick.sample(words, pick.randint(1, most))) for _ in range(200))
        assert is_list(in_script(first_letter, "\n".join(titles)))


@pytest.mark.parametrize("delimiter", "\t,;|")
def test_a_table_named_txt_is_not_learnt_with_its_ids(cli, delimiter):
    rows = [("id", "date", "text"), *((str(n), "2031-01-02", s) for n, s in enumerate(SENTENCES))]
    table = "".join(delimiter.join(row) + "\n" for row in rows)
    for text in (table, table.partition("\n")[2]):
        read(cli, "t.txt", text).refused("table", "--column", "--raw")
    assert lines(cli, "t.txt", table, "--column=text") == SENTENCES
    assert read(cli, "t.txt", table, "--raw").out == table


@pytest.mark.parametrize(
    "form", ["\t{}", "2031-01-02, 10:15 - Ann: {}", "Well, {}", "{}\tSo be it"]
)
def test_text_with_tabs_or_commas_is_no_table(cli, form):
    text = "".join(form.format(sentence) + "\n" for sentence in SENTENCES)
    assert read(cli, "t.txt", text).out == text


@pytest.mark.parametrize("bare", [0, 1, 3])
def test_rows_with_an_empty_cell_are_no_title_and_the_next_is_no_header(cli, bare):
    labels = [""] * bare + ["new", "", "old", "new", "", "old", "new", "old", "", "new"]
    rows = [f"{name},{label}" for name, label in zip(SENTENCES, labels, strict=False)]
    assert lines(cli, "t.csv", "\n".join(rows)) == SENTENCES
    assert lines(cli, "t.csv", "\n".join(["My rooms", "text,state", *rows])) == SENTENCES


def test_commas_in_a_table_of_one_column_cut_nothing(cli):
    said = [
        f"{word}, {sentence}"
        for word, sentence in zip(("No", "Ah", "Yes"), SENTENCES, strict=False)
    ]
    assert lines(cli, "t.csv", "\n".join(["text", *said])) == said
    read(cli, "t.csv", "\n".join(said)).refused("commas")
    typed = "\n".join(["id, text", *(f"{n}, {s}" for n, s in enumerate(SENTENCES))])
    assert lines(cli, "t.csv", typed) == SENTENCES


def test_an_export_of_chats_is_read_by_one_field(cli):
    def day(texts):
        return [{"type": "message", "ts": "19.5", "text": text} for text in texts]

    saved("out/a/1.json", json.dumps(day(SENTENCES[:5])))
    saved("out/a/2.json", json.dumps([day([""])[0] | {"files": [{"title": "A plan " * 20}]}]))
    saved("out/b/1.json", json.dumps(day(SENTENCES[5:])))
    saved("out/rooms.json", json.dumps([{"id": "C1", "purpose": {"value": "To talk " * 20}}]))
    outcome = text_of(cli, "out")
    assert outcome.out.splitlines() == SENTENCES and "rooms.json" in outcome.err
    saved("out/verse.json", json.dumps([{"id": 1, "Gedicht": "A poem of its own"}]))
    assert "A poem of its own" in text_of(cli, "out").out


@pytest.fixture
def project():
    for name in ("README.md", "src/a.py", "src/deep/b.py", "src/made.py", "src/keep.log", "x.log"):
        saved(f"p/{name}", f"{name}\n")
    for name in ("dist/c.py", "src/node_modules/d.py", ".venv/e.py"):
        saved(f"p/{name}", "not ours\n")
    (
        saved("p/.gitignore", "bin\\\r\n!\r\n[z-a]\r\ndist/\r\n*.log\r\n"),
        saved("p/src/.gitignore", "/made.py\n!keep.log\n"),
    )


def test_what_git_ignores_is_left_out_and_counted(cli, project):
    outcome = text_of(cli, "p")
    assert outcome.out.split() == ["README.md", "src/a.py", "src/deep/b.py", "src/keep.log"]
    assert all(name in outcome.err for name in ("dist", "node_modules", "made.py", "x.log"))
    assert text_of(cli, "p/dist").out == "not ours\n"
    saved("p/.git/HEAD", ""), saved("p/src/a.log", "secret"), saved("p/dist/.gitignore", "e.py")
    saved("p/dist/e.py", "secret")
    for source in ("p/src", "p/src/**/*", "p/dist"):
        assert "secret" not in text_of(cli, source).out
    saved("data/.gitignore", "*\n"), saved("data/book.txt", "kept out of git\n")
    assert text_of(cli, "data").out == "kept out of git\n"


def test_a_pattern_reads_the_files_that_match(cli, project):
    assert text_of(cli, "p/**/*.py").out.split() == ["src/a.py", "src/deep/b.py"]
    assert text_of(cli, "p/*.log").out == "x.log\n"
    assert text_of(cli, "p/s*/dee?").out == "src/deep/b.py\n"
    assert text_of(cli, saved("odd [1]/a [2].txt", "one\n")).out == text_of(cli, "odd [1]/*").out
    cli("data", "p/*.rs").refused("matches")


@posix_only
def test_a_run_on_a_pattern_resumes_elsewhere_and_is_as_private_as_its_files(cli, monkeypatch):
    saved("all/a.txt", TEXT[:3000]), saved("all/b.txt", TEXT[3000:])
    Path("all/b.txt").chmod(0o600)
    assert cli("train", *flags(data="all/*.txt", out_dir="run")).status == 0
    assert not Path("run/best.safetensors").stat().st_mode & 0o077
    monkeypatch.chdir("all")
    assert cli("train", "--resume", "--out-dir=../run", "--max-iters=8").status == 0


def test_a_zip_archive_is_read_as_its_folder_and_leaves_nothing_behind(cli, project, monkeypatch):
    saved("p/__MACOSX/._README.md", b"\0\5\26\7"), saved("p/t.csv", "id,text\n1,From a table\n")
    shutil.make_archive("p", "zip", ".", "p")
    (
        Path("scratch").mkdir(),
        monkeypatch.setattr(tempfile, "tempdir", str(Path("scratch").resolve())),
    )
    assert text_of(cli, "p.zip").out == text_of(cli, "p").out
    listed = cli("data", "p.zip").out
    assert str(Path("p.zip/p/README.md")) in listed and "scratch" not in listed
    assert not list(Path("scratch").iterdir())
    assert text_of(cli, "*.zip").out == text_of(cli, "p").out
    shutil.copy("p.zip", "p/backup.zip")
    assert text_of(cli, "p").out == text_of(cli, "p.zip").out and "name it" in text_of(cli, "p").err


def test_an_archive_stays_in_its_place_and_within_its_limits(cli, monkeypatch):
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("../../escaped.txt", TEXT), archive.writestr("b.txt", "b" * 10**5)
    monkeypatch.setattr(stream, "CACHE_FROM", 100)
    for run in "ab":
        train(data="a.zip", out_dir=run, val_split="spread")
    assert len(list(Path("cache").rglob("*.ids"))) == 1 and not Path("../escaped.txt").exists()
    read(cli, "cut.zip", Path("a.zip").read_bytes()[:-30]).refused("damaged")
    monkeypatch.setattr(limits, "ARCHIVE_FILES", 1)
    cli("data", "a.zip").refused("2 files")
    monkeypatch.setattr(limits, "DOCUMENT_BYTES", 50_000)
    cli("data", "a.zip").refused("106,000", "50,000")


def test_a_notebook_gives_the_sources_of_its_cells(cli):
    outputs = [{"text": ["a secret " * 20]}, {"data": {"image/png": "QUJD" * 99}}]
    cells = [
        {"source": ["# Tides\n", f"![plot](data:image/png;base64,{'QUJD' * 99})"]},
        {"source": "if x:\n    print(x)", "outputs": outputs},
        {"source": []},
    ]
    sources = ["# Tides\n![plot](data:image/png;base64,)", "if x:\n    print(x)"]
    outcome = read(cli, "a.ipynb", whole := json.dumps({"cells": cells}))
    assert outcome.out == "\n\n".join(sources) + "\n" and "180 in outputs" in outcome.err
    assert items("a.ipynb") == sources and read(cli, "a.ipynb", whole, "--raw").out == f"{whole}\n"
    read(cli, "a.ipynb", whole[:-9]).refused("notebook")


def letter(text, number, **how):
    message = EmailMessage()
    message["Subject"], message["Message-ID"] = "Fête", f"<{number}@example.org>"
    message.set_content(text, **how)
    return message


def test_mail_gives_each_body_decoded_and_once(cli):
    both = letter("The café is shut.", 1, cte="quoted-printable")
    both.add_alternative("<p>The café is shut.</p>", subtype="html")
    both.add_attachment("an attached diary " * 20, filename="diary.txt")
    reply = letter("From now on, yes.\n\nOn 12 May, <a@example.org>\nwrote:\n> The café.\n", 2)
    others = [letter("Привет", 3, charset="koi8-r", cte="base64")]
    others += [letter("<p>Only a <b>page</b></p><p hidden>no</p>", 4, subtype="html")]
    box = mailbox.mbox("a.mbox")
    for message in (both, reply, both, *others):
        box.add(message)
    box.close()
    assert items("a.mbox") == ["The café is shut.", "From now on, yes.", "Привет", "Only a page"]
    assert "in attachments" in text_of(cli, "a.mbox").err
    assert read(cli, "a.EML", bytes(both).replace(b"\n", b"\r\n")).out == "The café is shut.\n"


@pytest.mark.parametrize(
    ("message", "body"),
    [
        (b"Content-Type: text/plain; charset=unknown-8bit\n\nIt\x92s", "It’s"),
        (b"Content-Type: text/plain; charset=iso-8859-1\n\nIt\x92s", "It’s"),
        ("Content-Type: text/plain; charset=us-ascii\n\ncafé".encode(), "café"),
        (b"Message-ID: <[a@example.org]>\nSubject: caf\xe9\n\nYes", "Yes"),
        (b"\nTry this:\n> old\nnew", "Try this:\nnew"),
        (b"\nYes\n-----Original Message-----\nFrom: Ann\n\nWell?", "Yes"),
        (b'Content-Type: text/html\n\nYes<div class="gmail_quote">Well?</div>', "Yes"),
        (b"X-Gmail-Labels: Spam,Unread\n\nBuy", None),
        (
            b"Content-Type: multipart/mixed; boundary=b\n\n--b\n\nBefore\n--b\n"
            b"Content-Type: image/png\n\nxx\n--b\n\nAfter\n--b--",
            "Before\nAfter",
        ),
    ],
)
def test_mail_as_programs_really_write_it(message, body):
    saved("Sent.mbox/mbox", b"From a\nTo: b\n" + message + b"\n\nFrom a\nTo: b\n\nThe next\n")
    assert items("Sent.mbox") == [*filter(None, [body]), "The next"]


SPOKEN = ["No.", "No.", "Salt & pepper,", "then the café."]
SUBTITLES = {
    "a.srt": "1\n00:00:01,000 --> 00:00:02,000\nNo.\n\n2\n00:00:02,000 --> 00:00:03,000\n"
    "<i>No.</i>\n\n3\n00:00:03,000 --> 00:00:04,000\n{\\an8}Salt & pepper,\nthen the café.\n",
    "a.vtt": "WEBVTT\n\nfirst\n00:01.000 --> 00:02.000\n<v Ann>No.</v>\n\nNOTE check this\n\n"
    "b7-e2\n00:02.000 --> 00:03.000\nNo.\n\n00:03.000 --> 00:04.000 align:start\n"
    "Salt &amp; pepper,\nthen<00:00:03.100><c> the</c><00:00:03.200><c> café.</c>\n",
    "a.ass": "[Script Info]\nScriptType: v4.00+\n\n[V4+ Styles]\n\n[Events]\n"
    + "".join(
        f"{kind}: 0,0:00:01.00,0:00:02.00,Default,,0,0,0,,{text}\n"
        for kind, text in [
            ("Dialogue", "No."),
            ("Comment", "check this"),
            ("Dialogue", "{\\i1}No.{\\i0}"),
            ("Dialogue", "Salt & pepper,\\Nthen the café."),
        ]
    ),
}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", SUBTITLES)
def test_subtitles_give_the_spoken_lines(cli, name, encoding):
    assert lines(cli, name, SUBTITLES[name].replace("\n", "\r\n").encode(encoding)) == SPOKEN


def test_rolling_captions_give_each_line_once(cli):
    shown = [" ", *SENTENCES]
    cues = [cue for a, b in zip(shown, SENTENCES, strict=False) for cue in (f"{a}\n{b}", f"{b}\n ")]
    timed = (f"00:{n:02}.000 --> 00:{n + 1:02}.000\n{cue}\n\n" for n, cue in enumerate(cues))
    assert lines(cli, "a.vtt", "WEBVTT\n\n" + "".join(timed)) == SENTENCES
    three = ("\n".join(SENTENCES[max(0, n - 2) : n + 1]) for n in range(10))
    timed = (f"{n}\n0:00:0{n},000 --> 0:00:0{n},900\n{cue}\n\n" for n, cue in enumerate(three))
    assert lines(cli, "a.srt.gz", gzip.compress("".join(timed).encode())) == SENTENCES


RTF = (
    r"{\rtf1\ansi\ansicpg1252{\fonttbl{\f0 Times;}}{\header A title " + "again " * 20 + r"}"
    r"A caf\'e9 in C:\\v {\b now}{\v  secret}{\deleted  gone}.\par "
    r"It \v secret \v0 smiles \u-10179?\u-8704?\par}"
)


def test_rtf_gives_its_text_and_counts_what_is_hidden(cli):
    outcome = read(cli, "a.rtf", RTF)
    assert outcome.out == "A café in C:\\v now.\nIt smiles 😀\n"
    assert "in hidden parts" in outcome.err and "headers" in outcome.err
    for encoding in ("cp1251", "utf-8"):
        assert lines(cli, "a.rtf", r"{\rtf1\ansi\ansicpg1251 Мир}".encode(encoding)) == ["Мир"]
    link = r'{\field{\*\fldinst{HYPERLINK "https://example.org/secret"}}{\fldrslt{a link}}}'
    toggled = r"{\rtf1 Before \v secret {\b x}\plain after " + link + r"\par End}"
    assert lines(cli, "a.rtf", toggled) == ["Before after a link", "End"]
    read(cli, "a.rtf", "Only text").refused(".txt")


def test_an_opendocument_text_gives_its_body_and_counts_the_rest(cli):
    import odfdo

    document = odfdo.Document("text")
    document.body.clear()
    for style in (
        '<style:style style:name="h" style:family="text">'
        '<style:text-properties text:display="none"/></style:style>',
        '<style:style style:name="heir" style:family="text" style:parent-style-name="h"/>',
    ):
        document.insert_style(odfdo.Element.from_tag(style), automatic=True)
    for part in (
        "<text:h>The mill</text:h>",
        '<text:p>It <text:a xlink:href="x">turns</text:a><text:s text:c="2"/>slowly<text:note>'
        "<text:note-body><text:p>a footnote</text:p></text:note-body></text:note>,"
        '<text:span text:style-name="heir"> secret</text:span><text:line-break/>all day.</text:p>',
        '<text:section text:display="none"><text:p>secret</text:p></text:section>',
        '<text:section text:is-hidden="true"><text:p>secret</text:p></text:section>',
        "<text:list><text:list-item><text:p>Flour</text:p></text:list-item></text:list>",
    ):
        document.body.append(odfdo.Element.from_tag(part))
    document.save("a.odt")
    outcome = text_of(cli, "a.odt")
    assert outcome.out == "The mill\nIt turns  slowly,\nall day.\nFlour\n"
    assert "19 in hidden parts" in outcome.err and "in footnotes" in outcome.err


def test_a_run_that_skipped_a_kind_of_file_goes_on_without_it(cli):
    saved("all/a.txt", TEXT), saved("all/b.rtf", RTF)
    skipping = corpora._skipped_then.set((Path("all/b.rtf").resolve(),))
    train(data=str(Path("all").resolve()), out_dir="run")
    corpora._skipped_then.reset(skipping)
    outcome = cli("train", "--resume", "--out-dir=run", "--max-iters=8")
    assert outcome.status == 0 and f"{len(TEXT):,} characters" in outcome.out


@pytest.mark.parametrize("name", ["pairs.txt", "pairs.tsv"])
@pytest.mark.parametrize("share", [1, 5])
def test_auto_names_seq2seq_for_a_file_of_pairs(cli, name, share):
    pairs = [
        f"{sentence[-12 * share :]} {n}\t{n} {sentence[:12]}"
        for n in "abc"
        for sentence in SENTENCES
    ]
    outcome = cli(
        "train",
        "--config=auto",
        "--data",
        saved(name, "\n".join(pairs)),
        "--max-iters=1",
        "--sample-tokens=0",
        "--init-from=none",
    )
    assert "seq2seq" in outcome.out + outcome.err
