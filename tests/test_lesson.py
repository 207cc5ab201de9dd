"""The lesson is read as a script: its edits are applied, and its figures in bold must come true."""

import doctest
import re
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
from conftest import ROOT, records

LESSON = (ROOT / "docs/lesson.md").read_text("utf-8")
BETWEEN_MACHINES = 0.04
UNWATCHED = ["--sample-tokens=0", "--eval-interval=0"]  # which leave the last loss as it is


class Exercise(NamedTuple):
    trials: list[tuple[str, list[list[str]]]]  # a diff, which may be empty, and commands
    outcomes: list[tuple[str, str]]  # "over " or "", and what stands in bold


def read_exercise(section):
    trials = re.findall(r"(?s)(?:```diff\n(.*?)```\s*)?```sh\n(.*?)```", section)
    return Exercise(
        [(diff, list(map(command_words, lines.splitlines()))) for diff, lines in trials],
        re.findall(r"(over\s)?\*\*(.+?)\*\*", section),
    )


def command_words(line):
    _, program, *words = shlex.split(line)
    name, *words = words[1:] if program == "-m" else [program.removesuffix(".py"), *words]
    return [name, *words] if name == "sample" else [name, *UNWATCHED, *words]


SECTIONS = (part.split("\n", 1) for part in LESSON.split("\n### ")[1:])
EXERCISES = {title: read_exercise(text) for title, text in SECTIONS if "```sh" in text}


def apply(checkout, diff):
    """To the unedited files."""
    checkout.undo()
    if diff:
        header, *lines = diff.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        checkout.edit(header.split()[1], old, new)
        return (checkout.folder / header.split()[1]).read_text("utf-8")


@pytest.mark.always
def test_each_edit_fits_todays_files(checkout):
    diffs = [diff for exercise in EXERCISES.values() for diff, _ in exercise.trials if diff]
    assert len(diffs) == LESSON.count("```diff") >= 6
    for diff in diffs:
        compile(apply(checkout, diff), "edited", "exec")


@pytest.mark.slow
def test_the_way_from_text_to_logits_prints_what_is_shown(cli):
    cli("train", "--config=lesson", *UNWATCHED)
    typed = "\n".join(re.findall(r"(?s)```python\n(.*?)```", LESSON))
    session = doctest.DocTestParser().get_doctest(typed, {}, "lesson", None, 0)
    failed, attempted = doctest.DocTestRunner().run(session)
    assert attempted and not failed


@pytest.mark.parametrize("title", EXERCISES)
def test_an_exercise_has_its_stated_outcome(checkout, cli, title):
    shutil.copy(ROOT / "data/shakespeare.txt", checkout.folder / "data")
    shutil.copy(ROOT / "LICENSE", ".")
    checkout.commit()
    stated = iter(EXERCISES[title].outcomes)
    for diff, commands in EXERCISES[title].trials:
        apply(checkout, diff)
        runs = set(Path().glob("checkpoints/*"))
        last = checkout.run(*commands)[-1]
        if commands[-1][0] == "compare":
            assert f"{next(stated)[1]} than" in last.out.splitlines()[-1]
            continue
        if commands[-1][0] == "sample":
            assert last.out == cli(*commands[-1], "--top-k=3").out != cli(*commands[-1]).out
        for run in sorted(set(Path().glob("checkpoints/*")) - runs):
            loss, (over, figure) = records(run)[-1]["val_loss"], next(stated)
            assert loss > float(figure) if over else abs(loss - float(figure)) < BETWEEN_MACHINES
    assert not list(stated)
