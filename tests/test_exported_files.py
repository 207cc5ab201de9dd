"""What other programs export is read rightly, and what is not read is counted."""

import bz2
import io
import json
import lzma
import random
import sys
import zipfile
from pathlib import Path

import pytest
from conftest import TEXT, posix_only, random_checkpoint, tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from test_records import flags, lines, pdf, read, saved, table, uninstall_readers

from chargpt.corpus.lists import is_list
from chargpt.corpus.tokenizers import Tokenizer
from chargpt.tasks import load_task

LINES = [f"The {a} sang {b} all night." for a in ("owl", "fox", "wren") for b in ("lo", "hi", "on")]
RECORDS = [{"id": 7 + n, "said": line} for n, line in enumerate(LINES)]
BY_ROW = dict(enumerate(LINES))
SHAPES = {
    "a wrapped list": {"about": "Songs.", "version": 2, "songs": LINES},
    "lists in lists": [[RECORDS[:2], RECORDS[2:5]], [RECORDS[5:]]],
    "keys that are titles": {"A": {"x": RECORDS[:2], "y": RECORDS[2:5]}, "B": {"z": RECORDS[5:]}},
    "two lists": {"train": RECORDS[:6], "test": RECORDS[6:]},
    "two lists of strings": {"about": "Songs.", "early": LINES[:4], "late": LINES[4:]},
    "a list for each column": {"id": list(range(9)), "said": LINES},
    "by id": {f"k{n}": record | {f"x{n % 2}": n} for n, record in enumerate(RECORDS)},
    "by title": {f"No. {n}": line for n, line in enumerate(LINES)},
    "columns": {"id": dict(enumerate(range(9))), "said": BY_ROW},
    "columns by name": {
        "n": dict(zip("abcdefghi", range(9), strict=True)),
        "said": dict(zip("abcdefghi", LINES, strict=True)),
    },
    "numbered columns": {0: dict(enumerate(range(9))), 1: BY_ROW},
    "groups of lists": {"north": {"said": LINES[:4], "n": 1}, "south": {"said": LINES[4:], "n": 2}},
    "one column": {"said": BY_ROW},
    "index": dict(enumerate(RECORDS)),
    "split": {"columns": ["id", "said"], "index": [*range(9)], "data": [*enumerate(LINES)]},
    "values": [*enumerate(LINES)],
    "table": {"schema": {"fields": [{"name": "id"}, {"name": "said"}]}, "data": RECORDS},
    "a Series": BY_ROW,
    "a split Series": {"name": None, "index": [*range(9)], "data": LINES},
    "pieces": [
        {"text": [line[:4], {"type": "bold", "text": line[4:9]}, line[9:]]} for line in LINES
    ],
    "typed pieces": [{"content": [{"type": "text", "text": line}]} for line in LINES],
    "boilerplate": [{"t": {"via": "Sent from my telephone", "said": line}} for line in LINES],
}


@pytest.mark.parametrize("shape", SHAPES)
def test_records_are_found_at_any_depth(cli, shape):
    content = json.dumps(SHAPES[shape])
    assert lines(cli, "a.json", content, "--task=lines") == LINES
    assert lines(cli, "a.json", content) == LINES


WRAPPINGS = st.lists(st.sampled_from(["list", "object", "beside", "halves"]), max_size=4)


@settings(max_examples=50)
@given(WRAPPINGS, st.booleans())
def test_no_wrapping_loses_or_reorders_a_record(cli, wrappings, named):
    def wrapped(records, kinds):
        if not kinds:
            return records
        inner, half = wrapped(records, kinds[1:]), len(records) // 2
        if kinds[0] == "halves":
            return {"a": wrapped(records[:half], kinds[1:]), "b": {"c": records[half:]}}
        if kinds[0] == "list":
            return [inner] if isinstance(inner, list) else inner
        return {"data": inner} | ({"version": 3} if kinds[0] == "beside" else {})

    content = json.dumps(wrapped(RECORDS, wrappings))
    assert lines(cli, "a.json", content, "--task=lines", *["--column=said"] * named) == LINES


def test_a_path_steers_and_the_rest_is_counted(cli):
    saved("a.json", json.dumps(SHAPES["two lists"]))
    result = cli("data", "a.json", "--column=test.said", "--text")
    assert result.out.splitlines() == LINES[6:]
    assert f"{len(''.join(LINES[:6]))} in 'train.said'" in result.err and "66%" in result.err
    assert "left out" not in cli("data", "a.json", "--text").err
    cli("data", "a.json", "--column=sung").refused("'sung'", "'said'")
    saved("b.json", json.dumps(SHAPES["two lists of strings"]))
    assert cli("data", "b.json", "--column=late", "--text").out.splitlines() == LINES[4:]


def test_other_columns_are_counted_but_not_ids_labels_or_copies(cli):
    rows = [(f"2024-01-0{n + 1}", f"user{n}0", "calm", line, line) for n, line in enumerate(LINES)]
    saved("a.csv", table([("day", "who", "mood", "text", "plain"), *rows]))
    assert "left out" not in cli("data", "a.csv").out
    saved("b.csv", table([("text", "reply"), *((line, line[::-1]) for line in LINES)]))
    assert "50%" in cli("data", "b.csv").out
    assert "'reply'" in cli("train", *flags(data="b.csv", max_iters=0)).err


def test_json_behind_an_assignment_is_read_and_code_stays_code(cli):
    script = f"window.YTD.tweets.part0 = {json.dumps(SHAPES['boilerplate'], indent=1)};"
    assert lines(cli, "a.js", script) == LINES
    assert lines(cli, "a.js", script, "--column=said") == LINES
    assert lines(cli, "b.js", "let a = [1];\nf(a);") == ["let a = [1];", "f(a);"]


def test_utf8_that_was_escaped_byte_by_byte_is_mended_and_that_is_said(cli):
    right = ["Voilà, c’est très étrange 😀", "Þórr går på café"]
    saved("a.json", json.dumps([{"content": text.encode().decode("latin-1")} for text in right]))
    saved("b.json", json.dumps([{"content": text} for text in right]))
    mended, plain = cli("data", "a.json", "--text"), cli("data", "b.json", "--text")
    assert mended.out.splitlines() == plain.out.splitlines() == right
    assert "mended" in mended.err and "mended" not in plain.err


def test_a_json_file_is_parsed_once(cli, monkeypatch):
    parsed, loads = [], json.loads
    counting = lambda text, **how: parsed.append("sang" in str(text)) or loads(text, **how)  # noqa: E731
    monkeypatch.setattr(json, "loads", counting)
    saved("a.json", json.dumps([f"{n} sang" for n in range(9)]))
    assert "9 items" in cli("data", "a.json", "--config=auto").out and sum(parsed) == 1
    assert (
        "9 items"
        in cli("train", "--config=auto", "--data=a.json", "--max-iters=0", "--sample-tokens=0").out
    )
    assert sum(parsed) <= 2


def test_columns_by_number_follow_the_first_files_order(cli):
    (
        saved("a.jsonl", '{"x": "cat", "y": "chat"}\n' * 2),
        saved("b.jsonl", '{"y": "b", "x": "a"}\n' * 2),
    )
    words = ["data", "a.jsonl", "b.jsonl", "--text", "--column", "1"]
    assert cli(*words, "2", "--task=pairs").out == "cat\tchat\n" * 2 + "a\tb\n" * 2
    assert cli(*words).out.split() == ["cat", "cat", "a", "a"]


QUESTION = "What did you hear in the wood (a sentence is plenty, or two)?"
HEADERS = {
    "a Series": [("", 0), *enumerate(LINES)],
    "a Series and a spare comma": [("", 0, ""), *((*row, "") for row in enumerate(LINES))],
    "a named Series": [("", "heard"), *enumerate(LINES)],
    "a Series with no index": [(0,), *zip(LINES)],
    "a frame with no names": [("", 0, 1), *((n, 5, line) for n, line in enumerate(LINES))],
    "a form": [("When", QUESTION), *(("3/1/2024 9:00:00", line) for line in LINES)],
    "a form with names": [("Email", QUESTION), *(("a@b.org", line) for line in LINES)],
    "Qualtrics": [
        ("Start", "Q1"),
        ("Start Date", QUESTION),
        ('{"ImportId":"a"}', '{"ImportId":"b"}'),
        *(("3/1/2024", line) for line in LINES),
    ],
    "one question": [(QUESTION,), *zip(LINES)],
    "one word": [("heard",), *zip(LINES)],
    "none": [("3/1/2024", line) for line in LINES],
    "none, in one column": [*zip(LINES)],
}


@pytest.mark.parametrize("kind", HEADERS)
def test_a_header_is_never_learnt_and_the_choice_is_said(cli, kind):
    result = cli("data", saved("a.csv", table(HEADERS[kind])), "--text")
    assert result.out.splitlines() == LINES
    assert ("--header yes" if kind.startswith("none") else "--header no") in result.err


def test_ids_and_labels_are_not_learnt_for_a_text_that_is_missing(cli):
    cli("data", saved("a.csv", "id,said\n1,\n2,\n")).refused("nothing", "'said'")
    cli("data", saved("b.csv", "text,mood\n" + ",calm\n" * 9)).refused("nothing", "'text'")


def parquet(rows):
    import pyarrow.parquet

    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), out)
    return out.getvalue()


def workbook(**sheets):
    import openpyxl

    book, out = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(out)
    return out.getvalue()


def page():
    body = "".join(f"<p class=x>{line.replace(' sang', ' <i>sang</i>')}" for line in LINES)
    return f"<title>No</title><style>p{{}}</style><nav>Home</nav>{body}<script>no()</script>"


ROWS = [tuple(record.values()) for record in RECORDS]
KINDS = {
    "a.parquet": (lambda: parquet(RECORDS), "parquet"),
    "b.parquet": (lambda: parquet([{"turn": {"by": 1, "text": [s]}} for s in LINES]), "parquet"),
    "a.xlsx": (lambda: workbook(A=[["Songs"], [], ["id", "said"], *ROWS]), "excel"),
    "b.XLSX": (
        lambda: workbook(A=[["id", "said"], *ROWS[:4]], B=[["id", "said"], *ROWS[4:]]),
        "excel",
    ),
    "a.html": (page, "documents"),
    "a.txt.bz2": (lambda: bz2.compress("\n".join(LINES).encode()), None),
    "a.json.xz": (lambda: lzma.compress(json.dumps(RECORDS).encode()), None),
}


@pytest.mark.parametrize("name", KINDS)
def test_more_kinds_are_read_or_name_their_extra(cli, monkeypatch, name):
    make, extra = KINDS[name]
    saved(f"all/{name}", content := make())
    assert cli("data", "all", "--text").out.splitlines() == LINES
    if name != "a.html":
        cli("data", saved(name, content[: len(content) // 2])).refused("damaged")
    if extra:
        uninstall_readers(monkeypatch)
        cli("data", "all").refused(f"[{extra}]")


def test_sheets_that_are_not_read_are_counted(cli):
    saved("a.xlsx", workbook(Songs=[["id", "said"], *ROWS], Notes=[["text"], [TEXT[:120]]]))
    assert "'Notes.text'" in cli("data", "a.xlsx").out
    assert cli("data", "a.xlsx", "--column=notes.text", "--text").out.strip() == TEXT[:120].strip()


def book(body):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr("META-INF/container.xml", '<c><rootfile full-path="a.opf"/></c>')
        archive.writestr("a.opf", '<p><item id="a" href="a.xhtml"/><itemref idref="a"/></p>')
        archive.writestr("a.xhtml", f"<body>{body}</body>")
    return out.getvalue()


@pytest.mark.parametrize(
    "aside",
    [
        '<span epub:type="pagebreak">17</span>',
        '<span role="doc-pagebreak" title="17"/>',
        '<span class="pagenum"><a id="p">[Pg 17]</a></span>',
        '<a epub:type="noteref" href="n.xhtml#a">b</a>',
        '<sup><a href="#n1">1</a></sup>',
        '<a href="#n1">[12]</a>',
    ],
)
def test_page_and_note_numbers_in_a_books_sentences_are_not_text(cli, aside):
    body = f'<p>We rowed{aside} <a href="#c">3</a> m<sup>2</sup>.</p>'
    assert lines(cli, "a.epub", book(body)) == ["We rowed 3 m2."]


def test_text_that_is_only_styled_as_a_page_break_is_read(cli):
    body = '<h2 class="pagebreak">IV</h2><p class="nopagebreak">No. See <a href="#e">(3)</a>.</p>'
    assert lines(cli, "a.epub", book(body)) == ["IV", "No. See (3)."]


def test_a_page_needs_no_end_to_its_head_and_keeps_the_layout_of_its_code(cli):
    page = "<html><head><title>T</title><body><p> Run<pre>if a:\n    b()\n\nc()</pre>"
    assert read(cli, "a.html", page).out == "Run\nif a:\n    b()\n\nc()\n"


def test_posts_in_html_and_titles_above_a_header_are_counted(cli):
    rows = [(LINES[0] * 5,), ("text", "body"), *(("Hi", f"<p>{line}</p>") for line in LINES)]
    said = cli("data", saved("a.csv", table(rows)), "--text").err
    assert "'body'" in said and f"{5 * len(LINES[0])} above" in said


def test_messages_that_are_keyed_by_their_ids_are_the_turns_of_their_record(cli):
    def chat(said):
        turns = {f"id-{line}": {"who": "me", "parts": [line]} for line in said}
        return {"mapping": {key: {"id": key, "message": turn} for key, turn in turns.items()}}

    path = saved("a.json", json.dumps([chat(LINES[:4]), chat(LINES[4:])]))
    assert cli("data", path, "--text", "--column=parts").out.splitlines() == LINES
    turns = cli("data", path, "--text", "--template={who}: {parts}").out
    assert turns.splitlines() == [f"me: {line}" for line in LINES]


def test_a_file_of_only_a_header_does_not_set_the_others_columns(cli):
    saved("all/a.csv", "id,text\n"), saved("all/b.csv", table([("id", "text"), *enumerate(LINES)]))
    assert cli("data", "all", "--text", "--column=2").out.splitlines() == LINES


def test_a_pdfs_typesetting_is_undone(cli, monkeypatch):
    import pypdf

    pages = ["The ﬁrst oﬃcer left the har-\n7", "bour wall, a well-known\n8"]
    pages += ["and well-\nknown Anglo-\nSaxon one, in\n1066\n9"]
    pages = [type("Page", (), {"extract_text": lambda _, text=text: text})() for text in pages]
    monkeypatch.setattr(pypdf.PdfReader, "pages", pages)
    assert " ".join(lines(cli, "a.pdf", pdf())) == (
        "The first officer left the harbour wall, a well-known and "
        "well-known Anglo-Saxon one, in 1066"
    )


def test_a_word_file_is_read_with_its_changes_accepted_and_its_asides_counted(cli):
    import docx
    from docx.oxml import parse_xml
    from docx.oxml.ns import nsdecls

    document = docx.Document()
    changes = "<w:del><w:r><w:delText>old</w:delText></w:r></w:del>"
    changes += "<w:moveFrom><w:r><w:t>moved</w:t></w:r></w:moveFrom>"
    changes += "<w:ins><w:r><w:t>new</w:t></w:r></w:ins>"
    ruby = "<w:rt><w:r><w:t>ri</w:t></w:r></w:rt><w:rubyBase><w:r><w:t>ly</w:t></w:r></w:rubyBase>"
    changes += f"<w:r><w:ruby>{ruby}</w:ruby></w:r>"
    control = f"<w:sdt {nsdecls('w')}><w:sdtContent><w:p>{changes}</w:p></w:sdtContent></w:sdt>"
    document.element.body.insert(0, parse_xml(control))
    grid = document.add_table(2, 2)
    grid.cell(0, 0).merge(grid.cell(0, 1)).text = "wide"
    grid.cell(1, 0).add_table(1, 1).cell(0, 0).text = "inner"
    document.sections[0].header.paragraphs[0].text = LINES[0] * 4
    document.save("a.docx")
    result = cli("data", "a.docx", "--text")
    assert result.out.split() == ["newly", "wide", "inner"]
    assert f"{4 * len(LINES[0])} in headers" in result.err


def test_text_after_gutenbergs_licence_is_counted(cli):
    whole = f"*** START OF THE PROJECT GUTENBERG EBOOK A ***\n{TEXT}\n"
    whole += "*** END OF THE PROJECT GUTENBERG EBOOK A ***\n" + "Terms.\n" * 2000
    whole += "Subscribe to hear about new eBooks.\n\n"
    assert "left out" not in cli("data", saved("a.txt", whole), "--text").err
    said = cli("data", saved("b.txt", whole + "x" * 700), "--text").err
    assert "700 after" in said and "--raw" in said


@pytest.mark.parametrize("task", ["text", "lines"])
def test_a_folder_goes_on_past_litter_and_broken_files(cli, task):
    bad = {"~$draft.docx": b"\x05Ann", "desktop.ini": "[.ShellClassInfo]", "cut.pdf": pdf()[:300]}
    bad |= {"late.jsonl": '{"text": "a"}\n' * 600 + '{"te', "late.txt.bz2": bz2.compress(b"a")[:-4]}
    for name, content in (bad | {"a.txt": TEXT}).items():
        saved(f"all/{name}", content)
    result = cli("train", *flags(data="all", task=task, block_size=80, max_iters=0))
    assert all(name in result.err for name in bad)
    assert load_task(tiny(task=task, block_size=80)).summary in result.out
    assert cli("data", "all", "--text").out.strip() == TEXT.strip()
    cli("data", "all/late.jsonl").refused("line 601")


@pytest.mark.parametrize("titled", [True, False])
def test_wrapped_sequences_are_no_list(titled):
    bases = "".join(random.Random(0).choices("ACGT", k=400))
    wrapped = "".join(f"{bases[start : start + 60]}\n" for start in range(0, 400, 60))
    assert not is_list((">moss\n" * titled + wrapped) * 4)
    assert is_list("\n".join([">_<", *(f"name{number}" for number in range(99))]))


def test_a_separator_of_signs_cuts_only_where_it_is_a_line(cli):
    def cut(text, separator):
        return lines(cli, "a.txt", text, f"--separator={separator}")

    assert cut("a --- b\n---\nc---\n ----- \nd", "---") == ["a --- b", "c---", "d"]
    read(cli, "a.txt", "a # b # c\n#\nd", "--separator=#").refused("'#'", "--separator")
    assert cut("a;b;c", ";") == cut("a<|end|>b\n<|end|>\nc", "<|end|>") == [*"abc"]


@pytest.mark.parametrize("terminal", [True, False])
def test_escapes_are_text_on_a_terminal_and_whole_in_a_pipe(cli, monkeypatch, terminal):
    random_checkpoint(tokenizer=Tokenizer(["\x1b", "\x9b"]))
    monkeypatch.setattr(type(sys.stdout), "isatty", lambda _: terminal, raising=False)
    sampled = cli(
        "sample",
        "--checkpoint=random.safetensors",
        "--num-samples=2",
        "--max-new-tokens=30",
        "--prompt=\x1b",
    )
    shown = cli("data", saved("a.txt", f"\x1b[31m{TEXT}"), "--text")
    assert ("\x1b" in sampled.out) == ("\x1b" in shown.out) == (not terminal)
    assert sampled.status == 0 and ("\x9b" not in sampled.out or not terminal)


@posix_only
def test_a_file_that_is_named_twice_is_read_once(cli):
    saved("all/a.txt", TEXT)
    Path("link").symlink_to("all/a.txt")
    result = cli("data", "all", "all/a.txt", "link", "--text")
    assert result.out.strip() == TEXT.strip() and result.err.count("already") == 2
