"""The commands of docs/recipes.md run as written, but for few steps, and short samples."""

import re
import runpy
import shlex

import pytest
from conftest import ROOT

SECTIONS = (ROOT / "docs/recipes.md").read_text("utf-8").split("\n## ")
BRIEFLY = "--max-iters 2 --batch-size 2"
COMMANDS = {
    text.split("\n")[0]: "".join(re.findall(r"(?s)```sh\n(.*?)```", text)).splitlines()
    for text in SECTIONS[1:]
}


def words_of(line):
    line = re.sub(r"\$('.*?')", lambda quoted: quoted[1].replace(r"\n", "\n"), line)  # as bash does
    _, program, *words = shlex.split(re.sub(r"--max-minutes \d+", BRIEFLY, line))
    if program == "train.py":
        words += ["--val-items=4", "--sample-tokens=0", "--eval-interval=0", "--eval-passes=0"]
        words += [] if "--max-iters" in words else ["--max-iters=20"]  # enough to end its names
    if program == "sample.py":
        words += ["--max-new-tokens=24"]
    return words[1:] if program == "-m" else [program.removesuffix(".py"), *words]


@pytest.mark.parametrize(
    "titles",
    [
        pytest.param(["New names", "Ranking", "Text with a label"], marks=pytest.mark.slow),
        pytest.param(["Whole poems"], marks=pytest.mark.slow),
        pytest.param(["A chat's voice"], marks=pytest.mark.external),
    ],
    ids=lambda titles: titles[0],
)
def test_a_recipe_runs(cli, titles):
    runpy.run_path(ROOT / "data/build_examples.py", run_name="__main__")
    for title in titles:
        assert COMMANDS[title]
        for line in COMMANDS[title]:
            result = cli(*words_of(line))
            assert result.status == 0 and result.out.strip(), result.err
