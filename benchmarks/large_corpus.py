"""Time and memory to encode a large corpus, and to open it again from the cache."""

import argparse
import json
import os
import tempfile
from pathlib import Path

from benchmarks.timing import run_python
from chargpt.corpus.locations import SHAKESPEARE, locate

LOAD = """
import sys, time, torch
from chargpt.options import config_settings
from chargpt.tasks import load_task
began = time.perf_counter()
load_task(config_settings(data=sys.argv[1])).windows(0, 0)
print(f"\\n{time.perf_counter() - began}")
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=SHAKESPEARE, help="Repeated to make up each size.")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[10, 100, 1000])
    parser.add_argument("--jsonl", action="store_true", help="As records, one a paragraph.")
    arguments = parser.parse_args()
    text = locate(arguments.data).read_bytes()
    if arguments.jsonl:
        records = ({"id": n, "text": part} for n, part in enumerate(text.decode().split("\n\n")))
        text = "".join(f"{json.dumps(record)}\n" for record in records).encode()
    name = "corpus.jsonl" if arguments.jsonl else "corpus.txt"
    torch_alone = run_python("-c", "import torch").peak_megabytes

    for megabytes in arguments.megabytes:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["CHARGPT_CACHE"], corpus = folder, Path(folder, name)
            with open(corpus, "wb") as file:
                while file.tell() < megabytes * 1e6:
                    file.write(text)
            size = corpus.stat().st_size / 1e6
            first, second = (run_python("-c", LOAD, corpus) for _ in range(2))
        seconds, cached = (float(done.lines[-1][1]) for done in (first, second))
        print(
            f"{size:5.0f} MB: {seconds:5.2f} s ({size / seconds:.0f} MB/s), "
            f"{first.peak_megabytes - torch_alone:.0f} MB beyond torch; cached {cached:.2f} s"
        )


if __name__ == "__main__":
    main()
