"""The three files of earlier releases, which runs have kept, don't fit today's package."""

import re
from pathlib import Path

# A file, what shows that it is of an earlier release, and the last commit that runs it.
SIGNS = [
    ("model.py", rb"def own_losses\(", "3f9be49 (version 0.3.0)"),
    ("train.py", rb"import open_training", "3f9be49 (version 0.3.0)"),
    ("sample.py", rb"import retired_names", "3f9be49 (version 0.3.0)"),
    ("model.py", rb"(?s)\A(?!.*word_rows).*ngram_rows", "679a629 (version 0.4.0)"),
    ("model.py", rb"(?s)\A(?!.*n_kv_head).*word_rows", "4417c6e (version 0.6.0)"),
]


def why_it_cannot_run(folder: Path, names: tuple[str, ...] | None = None) -> str:
    """Nothing, if those of the three files that are in the folder fit today's package."""
    for name, sign, commit in SIGNS:
        path = folder / name
        if (not names or name in names) and path.is_file() and re.search(sign, path.read_bytes()):
            return (
                f"The code in {folder} is for an earlier chargpt, and can't run with this one. "
                f"Commit {commit} runs it, with `chargpt --code` or `compare --baseline`."
            )
    return ""
