"""Time and memory of reading each kind of file, at one size and at ten times that.

python -m benchmarks.readers [--kilobytes 500]    needs requirements-dev.txt
"""

import argparse
import bz2
import csv
import json
import lzma
import multiprocessing
import resource
import tempfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path

from chargpt.corpus.dataset import Dataset
from chargpt.corpus.locations import SHAKESPEARE, locate
from chargpt.corpus.reading import Reading

Lines = list[str]
CUE, LETTER = "1\n00:00:01,000 --> 00:00:02,000\n", "From a@example.org\nSubject: A play\n\n"


def as_html(lines: Lines) -> str:
    return "<html><body>" + "".join(f"<p><i>{line[:9]}</i>{line[9:]}</p>\n" for line in lines)


def write_csv(path: Path, lines: Lines) -> None:
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(lines)])


def write_epub(path: Path, lines: Lines) -> None:
    with zipfile.ZipFile(path, "w") as book:
        book.writestr("META-INF/container.xml", '<c><rootfile full-path="a.opf"/></c>')
        book.writestr("a.opf", '<p><item id="a" href="a.xhtml"/><itemref idref="a"/></p>')
        book.writestr("a.xhtml", as_html(lines))


def write_docx(path: Path, lines: Lines) -> None:
    import docx

    document = docx.Document()
    last = document.add_paragraph()
    for line in lines:
        last.insert_paragraph_before(line)
    document.save(str(path))


def write_pdf(path: Path, lines: Lines) -> None:
    from matplotlib import rcParams
    from matplotlib.backends.backend_pdf import PdfPages
    from matplotlib.figure import Figure

    rcParams["pdf.use14corefonts"] = True
    with PdfPages(path) as file:
        for text in pages(lines):
            (page := Figure()).text(0, 0, text, size=6)
            file.savefig(page)


def write_parquet(path: Path, lines: Lines) -> None:
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"id": range(len(lines)), "text": lines}), path)


def write_xlsx(path: Path, lines: Lines) -> None:
    import openpyxl

    sheet = (book := openpyxl.Workbook(write_only=True)).create_sheet()
    for row in [("id", "text"), *enumerate(lines)]:
        sheet.append(row)
    book.save(path)


def write_odt(path: Path, lines: Lines) -> None:
    import odfdo

    (document := odfdo.Document("text")).body.extend(list(map(odfdo.Paragraph, lines)))
    document.save(path)


def write_zip(path: Path, lines: Lines) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for number, page in enumerate(pages(lines)):
            archive.writestr(f"{number}.txt", page)


def pages(lines: Lines) -> Lines:
    return ["\n".join(lines[start : start + 60]) for start in range(0, len(lines), 60)]


def as_bytes(spell: Callable[[Lines], str], pack: Callable[[bytes], bytes] = bytes) -> Callable:
    return lambda path, lines: path.write_bytes(pack(spell(lines).encode()))


WRITERS: dict[str, Callable[[Path, Lines], object]] = {
    "txt.bz2": as_bytes("\n".join, bz2.compress),
    "txt.xz": as_bytes("\n".join, lambda text: lzma.compress(text, preset=1)),
    "csv": write_csv,
    "jsonl": as_bytes(lambda lines: "\n".join(json.dumps({"text": line}) for line in lines)),
    "json": as_bytes(lambda lines: json.dumps({"all": [{"text": line} for line in lines]})),
    "parquet": write_parquet,
    "xlsx": write_xlsx,
    "html": as_bytes(as_html),
    "epub": write_epub,
    "docx": write_docx,
    "pdf": write_pdf,
    "odt": write_odt,
    "rtf": as_bytes(lambda lines: "{\\rtf1 " + "\\par ".join(lines) + "}"),
    "srt": as_bytes(lambda lines: "".join(f"{CUE}{line}\n\n" for line in lines)),
    "mbox": as_bytes(lambda lines: "".join(f"{LETTER}{page}\n\n" for page in pages(lines))),
    "ipynb": as_bytes(lambda lines: json.dumps({"cells": [{"source": p} for p in pages(lines)]})),
    "zip": write_zip,
}


def measure(warm_up: Path, path: Path) -> tuple[float, float]:
    """Seconds, and the rise of the peak memory in MB, once the libraries have been imported."""
    for each in (warm_up, path):
        before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
        dataset = Dataset([str(each)], Reading())
        dataset.notes(dataset.sources[0])
        assert sum(map(len, dataset.chunks()))
    return time.perf_counter() - began, (resource.getrusage(0).ru_maxrss - before) / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kilobytes", type=int, default=500)
    parser.add_argument("--kinds", nargs="+", choices=WRITERS, default=list(WRITERS))
    given, text = parser.parse_args(), locate(SHAKESPEARE).read_text("utf-8")
    for suffix in given.kinds:
        size, write = 1000 * given.kilobytes, WRITERS[suffix]
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, f"{n}.{suffix}") for n in (1000, size, 10 * size)]
            for path in paths:
                lines = list(filter(None, text[: int(path.name.split(".")[0])].split("\n")))
                (writing := multiprocessing.Process(target=write, args=(path, lines))).start()
                writing.join()
            with multiprocessing.Pool(1, maxtasksperchild=1) as pool:
                results = [pool.apply(measure, (paths[0], path)) for path in paths[1:]]
        print(f"{suffix:9}", *(f"{seconds:6.2f} s {memory:5.0f} MB" for seconds, memory in results))


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")
    main()
