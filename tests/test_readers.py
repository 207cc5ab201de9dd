"""Files that hold more than they show, are not what they are named, or are costly to read."""

import datetime
import io
import json
import re
import sys
import zipfile
from pathlib import Path

import docx
import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pypdf
import pytest
import python_calamine
import xlwt
from docx.enum.style import WD_STYLE_TYPE
from test_records import lines, pdf, read, saved

from chargpt import limits
from chargpt.corpus.readers import excel


def shown(cli, name, *words):
    """A file's text, and how many of its characters are said to be hidden."""
    result = cli("data", name, "--text", *words)
    assert result.status == 0, result.err
    hidden = re.search(r"(\d+) \D*hidden", result.err)
    return result.out, int(hidden[1]) if hidden else 0


def workbook(rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def archive(name, parts):
    with zipfile.ZipFile(name, "w") as file:
        for part, content in parts.items():
            file.writestr(part, content)
    return name


@pytest.mark.parametrize(
    "texts",
    [["«IRMÃ»", "Use a Ø½ drill", "pão"], ["Ø½", "Ø¼"], ["IRMÃ»"], ["Why does é show as Ã©?"]],
)
def test_sound_text_in_records_is_left_alone(cli, texts):
    records = [{"text": text} for text in texts]
    assert lines(cli, "a.json", json.dumps(records)) == texts
    assert lines(cli, "a.jsonl", "\n".join(map(json.dumps, records))) == texts
    pyarrow.parquet.write_table(pa.table({"text": texts}), "a.parquet")
    assert shown(cli, "a.parquet")[0].splitlines() == texts


@pytest.mark.parametrize("texts", [["déjà", "ok"], ["да", "Привет"], ["😀", "Ø½"]])
def test_json_that_spells_utf8_byte_by_byte_gives_its_text(cli, texts):
    messages = [{"content": text.encode().decode("latin-1")} for text in texts]
    assert lines(cli, "a.json", json.dumps({"messages": messages})) == texts


def test_hidden_sheets_rows_and_columns_are_counted_and_not_learnt(cli):
    rows = [("a long private remark", "one", "x", "two"), ("", "secret", "", "")]
    book = workbook([("notes", "text", "id", "more"), *rows, ("", "three", "", "four")])
    book.active.row_dimensions[3].hidden = book.active.column_dimensions["A"].hidden = True
    for state in ("hidden", "veryHidden"):
        sheet = book.create_sheet(state)
        sheet.sheet_state, sheet["A1"], sheet["A2"] = state, "text", "draft"
    book.save("a.xlsx")
    hidden = len("notes" + rows[0][0] + "secret" + 2 * "textdraft")
    assert shown(cli, "a.xlsx") == ("one\nthree\n", hidden)
    assert shown(cli, "a.xlsx", "--column=4")[0] == "two\nfour\n"


def test_hidden_parts_of_an_old_workbook_are_not_learnt(cli):
    book = xlwt.Workbook()
    sheet, drafts = book.add_sheet("shown"), book.add_sheet("drafts")
    for row, cells in enumerate([("text", "note"), ("no",), ("one", "mine")]):
        for column, text in enumerate(cells):
            sheet.write(row, column, text)
    drafts.write(0, 0, "draft")
    sheet.row(1).hidden = sheet.col(1).hidden = drafts.visibility = 1
    book.save("a.xls")
    assert shown(cli, "a.xls") == ("one\n", 15)


def test_hidden_rows_and_columns_of_libreoffice_are_not_learnt(cli):
    def row(*texts, attributes=""):
        cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
        return f"<table:table-row {attributes}>{''.join(map(cell.format, texts))}</table:table-row>"

    spaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    twice = 'table:visibility="filter" table:number-rows-repeated="2"'
    content = (
        f'<office:document-content {spaces}><table:table table:name="A">'
        '<table:table-column/><table:table-column table:visibility="collapse"/>'
        f"{row('text', 'note')}{row('no', attributes=twice)}{row('one', 'mine')}"
        "</table:table></office:document-content>"
    )
    parts = {"mimetype": "application/vnd.oasis.opendocument.spreadsheet", "content.xml": content}
    assert shown(cli, archive("a.ods", parts | {"META-INF/manifest.xml": "<m/>"})) == ("one\n", 12)


def test_hidden_text_of_word_is_counted_and_not_learnt(cli):
    document = docx.Document()
    base = document.styles.add_style("Private", WD_STYLE_TYPE.PARAGRAPH)
    document.styles.add_style("Aside", WD_STYLE_TYPE.PARAGRAPH).base_style = base
    document.styles.add_style("Quiet", WD_STYLE_TYPE.CHARACTER).font.hidden = True
    base.font.hidden = True
    paragraph = document.add_paragraph("The ferry ")
    paragraph.add_run("1").font.hidden = True
    paragraph.add_run("22", "Quiet")
    paragraph.add_run("left.")
    document.add_paragraph("333", "Aside")
    document.add_paragraph("4444", "Aside").add_run("At noon.").font.hidden = False
    for cell in document.add_table(1, 2).rows[0].cells:
        cell.paragraphs[0].add_run("55555").font.hidden = True
    document.save("a.docx")
    assert shown(cli, "a.docx") == ("The ferry left.\nAt noon.\n", 20)


@pytest.mark.parametrize(
    ("css", "attributes", "hidden"),
    [
        ("", "hidden", True),
        ("", 'style="color: red; DISPLAY : None !important"', True),
        ("", 'style="visibility:hidden"', True),
        ("", 'style="display:none; display:block"', False),
        ("b, .x { display: none } p { display: block }", 'class="w x"', True),
        ("div > #x { display: none }", 'id="x"', True),
        ("[data-x] { display: none }", "data-x", True),
        ("@media screen { .x { display: none } }", 'class="x"', True),
        (".x { display: none !important }", 'class="x" style="display:block"', True),
        (".x { display: none }", 'class="x" style="display:block"', False),
        (".x.open { display: block } .x { display: none }", 'class="x open"', False),
        (".x { display: none } @media (min-width: 9em) { .x { display: flex } }", "class=x", False),
        ("@media print { .x { display: none } }", 'class="x"', False),
        ("nav .x, .x::after, .x:hover, .x:odd-one, { display: none }", 'class="x"', False),
        ("body { display: none } /* .x { display: none } */", 'class="x"', False),
    ],
)
def test_what_a_page_or_a_book_hides_is_counted_and_not_learnt(cli, css, attributes, hidden):
    body = f"<body><div><p>One<p {attributes}>Se<i>cret</i><p>Two</div></body>"
    link = '<link rel="stylesheet" href="a_files/my%20look.css?v=2"><link rel=stylesheet href=no>'
    saved("a.html", f"<style>{css}</style>{body}")
    saved("b.html", link + body), saved("a_files/my look.css", css)
    parts = {
        "META-INF/container.xml": '<c><rootfile full-path="x/a.opf"/></c>',
        "x/a.opf": '<p><item id="a" href="a.xhtml"/><itemref idref="a"/></p>',
        "x/a.xhtml": link + body,
        "x/a_files/my look.css": css,
    }
    expected = ("One\nTwo\n", 6) if hidden else ("One\nSecret\nTwo\n", 0)
    assert (
        shown(cli, "a.html")
        == shown(cli, "b.html")
        == shown(cli, archive("a.epub", parts))
        == expected
    )


def test_a_file_whose_text_is_all_hidden_is_refused_for_that(cli):
    book = workbook([["secret"]])
    book.active.row_dimensions[1].hidden = True
    book.save("a.xlsx")
    for name in ("a.xlsx", saved("a.html", "<p hidden>secret</p><template>more</template>")):
        cli("data", name).refused("hidden")


@pytest.mark.parametrize("stray", ["XFD1", "XFD7", "A1048576", "XFD1048576"])
def test_a_stray_cell_does_not_widen_what_is_held(cli, stray):
    texts = [f"The miller counted {n} crates." for n in range(200)]
    book = workbook([("id", "text"), *enumerate(texts)])
    book.active[stray] = 7
    book.active["ZZ3"].number_format = "0.0"  # a cell with a format and no value
    book.save("a.xlsx")
    assert shown(cli, "a.xlsx")[0].splitlines() == texts
    copy, _ = excel.with_layouts(Path("a.xlsx"))
    held = python_calamine.load_workbook(copy).get_sheet_by_index(0)
    assert held.width * held.height < 100 * len(texts)


def test_a_row_beyond_a_gap_keeps_its_number(cli):
    book = workbook([("source", "target"), ("cat", "chat")])
    book.active["A9000"] = "alone"
    book.save("a.xlsx")
    cli("data", "a.xlsx", "--text", "--task=pairs").refused("row 9000")


def test_a_pages_parser_keeps_no_list_of_line_breaks_to_search(cli):
    """That search made the cost quadratic. It is in C, so what is measured is the list."""
    longest = 0

    def watch(frame, event, _):
        nonlocal longest
        if event == "call" and frame.f_code.co_name == "handle_endtag":
            held = vars(frame.f_locals["self"]).values()
            longest = max(longest, *(each.count("br") for each in held if type(each) is list))

    saved("a.html", "<p>words<br><b>x</b></p>" * 100)
    sys.setprofile(watch)
    try:
        text, _ = shown(cli, "a.html")
    finally:
        sys.setprofile(None)
    assert text == "words\nx\n" * 100 and longest <= 1


def test_cells_without_end_tags_stay_apart(cli):
    assert shown(cli, saved("a.html", "<table><tr><td>a<td>b<tr><td>c</table>"))[0] == "a b\nc\n"


@pytest.mark.parametrize("where", [0, 2])
def test_a_line_over_the_limit_is_the_cause_that_is_named(cli, monkeypatch, where):
    rows = ['{"text": "one"}'] * 2
    rows.insert(where, json.dumps({"text": "long " * 20}))
    monkeypatch.setattr(limits, "JSON_BYTES", 50)
    (result := cli("data", saved("a.jsonl", "\n".join(rows) + "\n"))).refused("line", "limit")
    assert "JSON Lines" not in result.err


@pytest.mark.parametrize("suffix", ["xls", "xlsx", "docx", "pdf", "epub", "parquet"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"<html><table><tr><td>one</td></tr></table></html>", "HTML"),
        ("<table><tr><td>one</td></tr></table>".encode("utf-16"), "HTML"),
        (b"id\ttext\n1\tone\n", "plain text"),
        (b'<?xml version="1.0"?><Workbook/>', "XML"),
        (b"{\\rtf1 one}", "RTF"),
        (b"", "empty"),
    ],
)
def test_a_misnamed_file_is_called_what_it_is(cli, suffix, content, cause):
    read(cli, f"a.{suffix}", content).refused(f"a.{suffix}", "but", cause)


def test_a_new_workbook_under_the_old_suffix_is_read(cli):
    workbook([["text"], ["one"]]).save("a.xls")
    assert shown(cli, "a.xls")[0] == "one\n"


def test_a_table_of_one_row_gets_the_flag_that_reads_it(cli):
    row = ["Once upon a time there was a fox", "x"]
    workbook([row]).save("a.xlsx")
    for name in ("a.xlsx", saved("a.csv", ",".join(row))):
        cli("data", name, "--text").refused("--header no")
        assert cli("data", name, "--text", "--header=no").out == f"{row[0]}\n"


def test_times_that_python_cannot_hold_do_not_stop_a_parquet_file(cli):
    fine = pa.timestamp("ns")
    columns = {
        "text": ["one"],
        "posted": pa.array([1_000_000_001], fine),
        "day": [datetime.datetime(2031, 2, 27, 23, 6)],
        "took": pa.array([1], pa.duration("ns")),
        "clock": pa.array([1], pa.time64("ns")),
        "never": pa.array([10**12], pa.timestamp("s")),
        "edits": pa.array([[{"at": 1}]], pa.list_(pa.struct({"at": fine}))),
        "seen": pa.array([[("by", 1)]], pa.map_(pa.string(), fine)),
    }
    pyarrow.parquet.write_table(pa.table(columns), "a.parquet")
    assert shown(cli, "a.parquet")[0] == "one\n"
    text, _ = shown(cli, "a.parquet", "--template={day}, {posted}")
    assert text == "2031-02-27 23:06:00, 1970-01-01 00:00:01.000000001\n"


@pytest.mark.parametrize("algorithm", ["AES-128", "AES-256"])
def test_an_encrypted_pdf_is_read_unless_it_needs_a_password(cli, algorithm):
    for name, password in (("open.pdf", ""), ("shut.pdf", "sesame")):
        writer = pypdf.PdfWriter(clone_from=io.BytesIO(pdf()))
        writer.encrypt(password, "owner", algorithm=algorithm)
        writer.write(name)
    assert shown(cli, "open.pdf")[0] == "Café one.\nSecond line.\n"
    cli("data", "shut.pdf").refused("password")


def test_a_separator_that_could_cut_in_two_ways_is_refused_with_a_cure(cli):
    text = "a---b---c\n---\nd\n"
    read(cli, "a.txt", text, "--separator=---").refused("--separator")
    assert lines(cli, "a.txt", text, r"--separator=\n---\n") == ["a---b---c", "d"]
