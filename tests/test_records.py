"""Tables, JSON, e-books and folders, as people save them."""

import csv
import gzip
import io
import json
import os
import re
import sys
import zipfile
from functools import partial
from pathlib import Path

import conftest
import pytest
from conftest import BRISK, TEXT, posix_only, tiny
from hypothesis import given, settings
from hypothesis import strategies as st

import chargpt
from chargpt import limits
from chargpt.corpus import textfile
from chargpt.corpus.reading import normalise, trimmed
from chargpt.tasks import load_task, task_class

train, flags = partial(conftest.train, **BRISK), partial(conftest.flags, **BRISK)

POEMS = ["床前明月光，\n疑是地上霜。", 'She said "go", and went', "the third"]
SONGS = "".join(f"Song {n}\nla la {n}\nthe end\n \n" for n in range(30))


def saved(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def read(cli, name, content, *words):
    """What `chargpt data --text` makes of a file."""
    return cli("data", saved(name, content), "--text", *words)


def lines(cli, name, content, *words):
    result = read(cli, name, content, *words)
    assert result.status == 0, result.err
    return result.out.splitlines()


def items(path, **values):
    """For items of several lines, whose ends `chargpt data --text` does not show."""
    chosen = tiny(data=path, **values)
    return task_class(chosen).datasets(chosen)[0].items()


def uninstall_readers(monkeypatch):
    for library in ("bs4", "docx", "pypdf", "pyarrow", "python_calamine"):
        monkeypatch.setitem(sys.modules, library, None)


def table(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(rows)
    return out.getvalue()


ROWS = [["id", "Verse", "year"], *([n, poem, 700 + n] for n, poem in enumerate(POEMS))]
OBJECTS = [{"id": n, "meta": {"by": "Li"}, "verse": p.split("\n")} for n, p in enumerate(POEMS)]
LINES = "".join(json.dumps(record) + "\r\n\n" for record in OBJECTS)
SPELLINGS = {
    "a.csv": table(ROWS),
    "b.CSV": table([["My poems", "", ""], ["", "", ""], *ROWS], delimiter=";"),
    "c.tsv": table(ROWS, delimiter="\t"),
    "d.csv": "sep=|\n" + table(ROWS[:2] + ROWS[:1] + ROWS[2:], delimiter="|"),
    "e.csv": table(ROWS[1:]),
    "f.csv.gz": gzip.compress(table(ROWS).encode("utf-16")),
    "g.jsonl": LINES,
    "h.json": LINES,
    "i.txt": LINES,
    "j.json": json.dumps(OBJECTS, indent=2),
    "k.json": json.dumps({"version": 1, "poems": OBJECTS}),
    "m.jsonl": f"```json\n{json.dumps(OBJECTS, indent=2)}\n```\n",
    "n.csv": f"```csv\n{table(ROWS)}```\n",
    "o.json": json.dumps({"data": {f"poem{n}": record for n, record in enumerate(OBJECTS)}}),
    "p.json": json.dumps({"poems": POEMS}),
    "q.csv": table([("url", "verse"), *((f"https://{'x' * 200}", poem) for poem in POEMS)]),
    "l.json": json.dumps(POEMS),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_records_give_their_text_and_none_of_their_markup(cli, name):
    assert items(saved(name, SPELLINGS[name])) == POEMS
    result = cli("data", name, "--text")
    assert result.out == "".join(f"{poem}\n" for poem in POEMS)
    assert "column" in result.err


CELLS = st.text(st.sampled_from('ab é红,;|"\n\t\\'), min_size=1, max_size=8).filter(str.strip)


@settings(max_examples=60)
@given(st.lists(CELLS, min_size=1, max_size=6), st.sampled_from(",;"), st.integers(1, 9))
def test_any_cells_come_back_whatever_the_chunks(monkeypatch, cells, delimiter, chunk):
    monkeypatch.setattr(textfile, "CHUNK_BYTES", chunk)
    expected = [trimmed(normalise(cell)) for cell in cells]
    rows = table([("id", "text"), *enumerate(cells)], delimiter=delimiter, quoting=csv.QUOTE_ALL)
    assert items(saved("a.csv", rows)) == expected
    objects = "".join(json.dumps({"text": cell}) + "\n" for cell in cells)
    assert items(saved("a.jsonl", objects)) == expected


def test_one_record_is_not_taken_for_the_list_that_it_holds(cli):
    story = {"title": "x", "text": "A long story. " * 9, "authors": [{"name": "Bob"}]}
    assert lines(cli, "a.json", json.dumps(story)) == [story["text"]]


def test_rows_without_names_and_notes_beside_names_are_asked_about(cli):
    saved("a.jsonl", '["a very long first line of verse", "b"]\n["and so is this one", "d"]')
    cli("data", "a.jsonl").refused("'all', '1', '2'")
    assert cli("data", "a.jsonl", "--column=all", "--text").out.split("\n")[1::2] == ["b", "d"]
    saved("b.csv", "Name,Notes\nAl,a long remark about him\nJo,and a long one about her\n")
    cli("data", "b.csv", "--config=names").refused("'Name', 'Notes'")


def test_records_that_lack_the_field_are_counted(cli):
    saved("a.jsonl", '{"text": "a"}\n' * 501 + '{"content": "b"}\n' * 7)
    said = cli("data", "a.jsonl").err
    assert "7 records" in said and "'text'" in said


def test_no_item_is_taken_for_a_header(cli):
    songs = ["Yesterday", "Help", "From Me", "Michelle"]
    assert lines(cli, "a.csv", "Yesterday\nHelp\n\nFrom Me\nMichelle") == songs
    numbers = lines(cli, "b", "1\tone\n2\ttwo\n", "--task=pairs", "--column", "2", "1")
    assert numbers == ["one\t1", "two\t2"]


def test_a_folder_of_pairs_has_one_direction_and_no_prose(cli):
    saved("all/a.csv", "en,fr\ncat,chat\n"), saved("all/b.csv", "fr,en\nchien,dog\n")
    saved("all/README.txt", "Pairs, by me\n"), saved("all/tool.json", "// a comment\n{}")
    result = cli("data", "all", "--task=pairs", "--text")
    assert result.out == "cat\tchat\ndog\tchien\n"
    assert "README.txt" in result.err and "tool.json" in result.err


def test_an_unclear_column_is_asked_for(cli):
    saved("a.csv", "author,title\nAusten,Emma\nJoyce,Ulysses\n")
    cli("data", "a.csv").refused("'author', 'title'", "--column")
    cli("data", "a.csv", "--column=plot").refused("'plot'", "'author', 'title'")
    cli("data", "a.csv", "--column", "author", "title").refused("column", "pairs")
    for column in ("TITLE", "2"):
        assert cli("data", "a.csv", "--text", "--column", column).out == "Emma\nUlysses\n"
    assert cli("data", "a.csv", "--text", "--raw").out == Path("a.csv").read_text()
    Path("a.csv").rename("a.txt")
    assert cli("data", "a.txt", "--text", "--column=author").out == "Austen\nJoyce\n"


@pytest.mark.parametrize(
    "top", ["", "Name,\n", "My trees,\n,\nNAMES,\n", "# Saved today\nname,notes\n"]
)
def test_a_list_from_a_spreadsheet(cli, top):
    content = f'{top}elm,\nash,\n,\n"Oak, red",\n'
    assert lines(cli, "a.csv", content) == ["elm", "ash", "Oak, red"]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "id,text\n1,one\n2,two, three\n3,four\n", ["line 3", "2 columns"]),
        ("a.csv", "Name\nelm\nOak, red\nash\n", ["line 3", "1 column"]),
        ("a.csv", 'id,text\n1,one\n2,"open\n', ["line 3"]),
        ("a.jsonl", '{"text": "one"}\n\n{"text": "tw', ["line 3", "JSON"]),
        ("a.json", '[\n"one",\n]', ["line 3", "JSON"]),
        ("a.json", "[" * 100_000, ["nested"]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_record_is_named_by_its_line(cli, name, content, words):
    read(cli, name, content).refused(*words)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a", 'a, b\tx\nsay "c"\ty\n'),
        ("a", 'Source\tTarget\n\na, b\tx\n\t\nsay "c"\ty'),
        ("a", 'a, b\tx\tcredit\nsay "c"\ty\tcredit'),
        ("a", 'English;French;note\na, b;x;\n;;\n"say ""c""";y;\n'),
        ("a", 'sep=;\na, b;x\n"say ""c""";y\n'),
        ("a", 'My pairs,,\nid,target,source\n1,x,"a, b"\n2,y,"say ""c"""\n'),
        ("a", 'ID,Basque,Welsh\n1,"a, b",x\n2,"say ""c""",y\n'),
        ("a", 'question_id;question;answer_id;answer\n1;a, b;7;x\n2;"say ""c""";8;y\n'),
        ("a", 'source_lang|target_lang|source_text|target_text\nen|fr|a, b|x\nen|fr|say "c"|y'),
        (
            "a.jsonl",
            '{"completion":"x","prompt":"a, b"}\n{"prompt":"say \\"c\\"","completion":"y"}',
        ),
        ("a.json", json.dumps([["a, b", "x"], ['say "c"', "y"]])),
    ],
)
def test_pairs_as_people_save_them(cli, name, content):
    assert lines(cli, name, content, "--task=pairs") == ["a, b\tx", 'say "c"\ty']


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("l1,l2,t1,t2\n" + "".join(f"en,fr,a{n},b{n}\n" for n in range(9)), "--column"),
        ("1\tcat\t7\tchat\n2\tdog\t8\tchien\n", "'1', '2', '3', '4'"),
        ("yes, do|oui\nno, don't|non\n", "'|'"),
        ("s1\tcat\tchat\ns2\tdog\tchien\n", "--column"),
        ("instruction,input,output\nAdd,1 2,three\n", "--column"),
        ("source,en,fr,target\nwiki,cat,chat,train\n", "--column"),
        ('{"turns": [{"role": "a", "say": "b"}, {"role": "c", "say": "d"}]}\n' * 2, "--column"),
        ("a\tb\nhot\tdog\thot-dog\nc\td\n", "line 2"),
        ("source\ttarget\n", "--header no"),
        ("a\tb\n\nlonely\nc\td\n", "line 3"),
        ("a,b\nc,d\ne,\n", "line 3"),
        ("just\nwords\n", "line 1"),
        ("read R EH1 D\nbook B UH1 K\n", "g2p"),
    ],
)
def test_doubtful_pairs_are_refused_with_the_cause(cli, content, words):
    read(cli, "a", content, "--task=pairs").refused(words)


def test_eval_reads_files_as_training_does(cli):
    rows = [("who", "what"), *((line, line[::-1]) for line in TEXT.split("\n") if line.strip())]
    saved("a.csv", table(rows)), saved("plain.txt", "".join(f"{a.strip()}\n" for a, _ in rows[1:]))
    train(data="a.csv", column="who")
    plain, score = (
        cli("eval", "--data=plain.txt", "--json").json,
        ["eval", "--data=a.csv", "--json"],
    )
    assert cli(*score).json == plain != cli(*score, "--column=what").json
    assert cli(*score, "--raw").json["tokens"] > 2 * plain["tokens"] - 100
    train(task="pairs", data="a.csv", block_size=90, max_iters=0)
    cli("eval", "--data", saved("b.tsv", "source\ttarget\n")).refused("--header no")


@pytest.mark.parametrize("chunk", [5000, 1 << 20])
def test_gutenbergs_header_and_licence_are_cut(cli, monkeypatch, chunk):
    monkeypatch.setattr(textfile, "CHUNK_BYTES", chunk)
    book = "The eBook of A\n*** START OF THE PROJECT GUTENBERG EBOOK A,\nVOLUME 1 ***\n{}\n"
    book += "*** END OF THE PROJECT GUTENBERG EBOOK A ***\n" + "Licence.\n" * 900
    saved("a.txt", book.format(TEXT) + book.format("More."))
    result = cli("data", "a.txt", "--text")
    assert result.out == f"{TEXT}\nMore.\n" and "Gutenberg" in result.err
    assert cli("data", "a.txt", "--text", "--raw").out == Path("a.txt").read_text()


def epub():
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as book:
        book.writestr("mimetype", "application/epub+zip")
        root = '<container xmlns="urn:x"><rootfile full-path="OEBPS/book.opf"/></container>'
        book.writestr("META-INF/container.xml", root)
        items = '<item id="b" href="a.xhtml"/><item id="a" href="z%201.xhtml"/>'
        spine = '<itemref idref="a"/><itemref idref="b"/>'
        book.writestr("OEBPS/book.opf", f'<package xmlns="urn:y">{items}{spine}</package>')
        book.writestr("OEBPS/a.xhtml", "<body><!-- no --><p>Second\n <i>li</i>ne.</p></body>")
        book.writestr("OEBPS/z 1.xhtml", "<head><title>no</title></head><h1>Caf&eacute; one.</h1>")
    return out.getvalue()


def docx():
    document, out = pytest.importorskip("docx").Document(), io.BytesIO()
    document.add_paragraph("Café one.")
    document.add_table(1, 1).cell(0, 0).text = "Second line."
    document.save(out)
    return out.getvalue()


def pdf(lines=("Café one.", "Second line.")):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    page, out = Figure(), io.BytesIO()
    for number, line in enumerate(lines):
        page.text(0.1, 0.9 - number / 10, line)
    with rc_context({"pdf.use14corefonts": True}):
        page.savefig(out, format="pdf")
    return out.getvalue()


@pytest.mark.parametrize("make", [epub, docx, pdf])
def test_documents_give_their_text(cli, monkeypatch, make):
    name = f"books/a.{make.__name__}"
    assert cli("data", saved(name, make()), "--text").out == "Café one.\nSecond line.\n"
    with monkeypatch.context() as patch:
        patch.setattr(limits, "DOCUMENT_BYTES", 99)
        cli("data", name).refused("limit", "99")
        uninstall_readers(patch)
        cli("data", name).refused("[documents]")
        cli("data", "books").refused("[documents]")
    cli("data", saved(name, make()[:200])).refused("damaged")


def test_a_pdf_with_no_text_is_refused(cli):
    pytest.importorskip("pypdf")
    cli("data", saved("scan.pdf", pdf([]))).refused("OCR")


@pytest.mark.parametrize(("between", "typed"), [(" ", r"\n\n"), ("", ""), ("---", "---")])
def test_a_separator_makes_items_of_several_lines(cli, between, typed):
    saved("a.txt", SONGS.replace("\n \n", f"\n{between}\n"))
    words = [*flags(data="a.txt", block_size=32, max_iters=0), "--separator", typed]
    assert cli("train", *words).status == 0
    task = chargpt.load().training_task()
    assert sorted(task.train_items + task.val_items) == sorted(SONGS.split("\n \n")[:-1])


def test_such_items_are_sampled_and_scored_whole(cli):
    values = {"block_size": 32, "n_embd": 32, "max_iters": 80, "learning_rate": 0.01}
    train(data=saved("a.txt", SONGS), separator="\n\n", **values)
    songs = (
        cli("sample", "--temperature=0", "--num-samples=2").out[:-1].split("\n---------------\n")
    )
    assert len(songs) == 2 and songs[0].startswith("Song ") and songs[0].endswith("\nthe end")
    assert cli("sample", "--prompt=Song 1\\nla", "--temperature=0").out.startswith("Song 1\nla la")
    scored = cli("eval", "--data", saved("b.txt", "la\nla\n\nla\n"), "--json").json
    assert scored["tokens"] == 6 + 3 and cli("report").status == 0


def test_an_item_that_repeats_is_on_one_side_only():
    task = load_task(tiny(task="lines", data=saved("a", "\n".join(map(str, [*range(20)] * 8)))))
    assert len(task.val_items) == 16 and not set(task.val_items) & set(task.train_items)


def test_val_data_names_the_validation_files(cli):
    saved("all/a.txt", TEXT), saved("all/b.txt", "红楼 and the " * 9)
    result = cli("train", *flags(data="all", val_data="all/b.txt", out_dir="run"))
    assert "6,000" in result.out and "b.txt" in result.err
    assert cli("eval", "--checkpoint=run", "--json").json["loss"] == pytest.approx(
        chargpt.load("run").score("红楼 and the " * 9).loss
    )
    saved("all/b.txt", "the other")
    cli("train", "--resume", "--out-dir=run").refused("changed")
    cli("train", *flags(val_data="text.txt")).refused("text.txt", "validation")

    files = {"data": saved("c", "a\t1\nb\t2\nc\t3"), "val_data": saved("d", "c\t3\nd\t4")}
    listed, pairs = (load_task(tiny(task=task, **files)) for task in ("lines", "pairs"))
    assert (listed.train_items, listed.val_items) == (["a\t1", "b\t2"], ["c\t3", "d\t4"])
    assert [source for source, _ in pairs.train_pairs + pairs.val_pairs] == [*"abcd"]


@posix_only
def test_every_file_of_a_folder_is_used_or_named(cli):
    used = {"a.txt": TEXT[:99] + "\n", "link/b.md": "linked\n", "trip/notes.txt": "notes\n"}
    skipped = {"trip/plan.json": '{"from": "here", "to": "there"}', "z.svg": "<svg/>", ".x": "x"}
    for name, content in (used | skipped).items():
        saved(f"all/{name}", content)
    Path("all/link").rename("elsewhere")
    os.symlink("../elsewhere", "all/link"), os.symlink("..", "all/trip/loop")
    os.symlink("absent", "all/broken")
    result = cli("data", "all", "--text")
    assert result.out == "".join(used.values())
    assert all(name in result.err for name in (*skipped, "loop", "broken"))

    shown = cli("data", "all", "--block-size=8").out
    assert re.search("b.md.* 7 .*utf-8", shown) and re.search("z.svg.*markup", shown)
    assert f"| {TEXT[:99].splitlines()[0]}" in shown and "| notes" in shown and "Rarest" in shown
    assert (
        "block_size" in cli("data", "all", "--attention-window=0").out and "block_size" not in shown
    )


@pytest.mark.parametrize(
    ("limit", "command"),
    [
        ("HELD_BYTES", ["data", "text.txt", "--task=lines"]),
        ("ITEMS", ["data", "text.txt", "--task=lines"]),
        ("JSON_BYTES", ["data", "a.json"]),
        ("SCORED_BYTES", ["eval", "--data=text.txt"]),
        ("COMPARED_RUNS", ["compare", "--vary=dropout=0,0.1", "--seeds=100000"]),
    ],
)
def test_input_past_a_limit_is_refused(cli, monkeypatch, limit, command):
    if command[0] == "eval":
        train(max_iters=0)
    saved("a.json", json.dumps(TEXT.split(), indent=0))
    monkeypatch.setattr(limits, limit, 50)
    cli(*command).refused("limit", " 50")
