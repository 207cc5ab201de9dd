"""How runs are told apart and set against each other, in the terminal and on an overlay."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from checkouts import training
from conftest import ROOT, TEXT, flags, page_of, records, train

from chargpt.monitor.differences import Traits, labels, traits_of
from chargpt.options import read_config

QUICK = read_config("quick")


def quick(edits=None, version="1", **values):
    return Traits(QUICK | values, version, edits or {})


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        ([quick(), quick(n_layer=6), quick(seed=2)], ["quick", "n_layer 6", "seed 2"]),
        ([quick(n_layer=6), quick(n_layer=6, bias=True)], ["quick", "bias true"]),
        ([quick(), quick(dropout=0), quick(dropout=0.0, pace=[3])], ["quick"] * 3),
        ([quick(), quick(name="mine", n_layer=6)], ["quick", "mine"]),
        ([quick(), quick(data=["/home/me/diary.txt"])], ["quick", "data diary.txt"]),
        ([quick(), quick(sinks=4)], ["quick", "sinks 4"]),
        ([quick(), quick({"model.py": "a"})], ["quick", "model.py edit"]),
        ([quick({"model.py": "a"}), quick({"model.py": "a"}, seed=2)], ["quick", "seed 2"]),
        ([quick({"train.py": x}) for x in "aba"], [f"train.py edit {n}" for n in "121"]),
        ([quick(version="0.3"), quick()], ["version 0.3", "quick"]),
    ],
)
def test_a_run_is_named_by_what_differs(runs, expected):
    assert labels(runs) == expected


def test_runs_and_an_overlay_show_what_differs(cli):
    folders = train(), train(dropout=0.25), train(dropout=0.25)
    listed = {run["folder"]: run["differs"] for run in cli("runs", "--json").json}
    assert [listed[str(folder)] for folder in folders] == ["run", "dropout 0.25", "dropout 0.25"]
    assert "dropout 0.25" in cli("runs").out
    assert cli("report", *folders, "--out=all.html").status == 0
    arms = [run["arm"] for run in page_of("all.html")["runs"]]
    assert arms == ["run", "dropout 0.25 (run-2)", "dropout 0.25 (run-3)"]


def test_closing_lines_set_a_run_against_the_previous_one_on_its_text(cli):
    Path("empty.toml").touch()
    Path("other.txt").write_text(TEXT[::-1])

    def closing(**values):
        return cli("train", "--config=empty.toml", *flags(**values)).out

    assert "Before:" not in closing() + closing(data="other.txt") + closing(causal=False)
    out = closing(learning_rate=0.03)
    old, new = (
        records(f"checkpoints/{name}")[-1]["best_val_loss"] for name in ("empty", "empty-4")
    )
    before = re.search("Before:.*", out)[0]
    assert f"{Path('checkpoints/empty')}," in before and "learning_rate 0.03" in before
    assert new < old and f"{old - new:.4f} lower" in before
    both = shlex.split(re.search("Both: +(.*)", out)[1])
    assert cli(*both[both.index("report") :], "--out=both.html").status == 0
    assert [run["name"] for run in page_of("both.html")["runs"]] == ["empty", "empty-4"]


def test_compare_trains_the_settings_of_two_runs_on_new_seeds(cli):
    folders = train(seed=5), train(n_layer=1, learning_rate=0.03, seed=7)
    assert cli("compare", *folders, "--seeds=2", "--out-dir=out").status == 0
    one, other = json.loads(Path("out/summary.json").read_text())["arms"]
    assert other["varied"] == {"n_layer": 1, "learning_rate": 0.03} != one["varied"]
    again = train(n_layer=1, learning_rate=0.03, seed=8, out_dir="again")
    assert other["val_losses"][0] == records(again)[-1]["best_val_loss"]
    assert one["settings"]["seed"] == other["settings"]["seed"] == 8


def test_runs_that_differ_in_much_are_compared_by_name(cli):
    folders = train(), train(n_layer=1, n_embd=8, bias=True, dropout=0.1, tokenizer="byte")
    assert cli("compare", *folders, "--seeds=1", "--out-dir=out").status == 0
    summary = json.loads(Path("out/summary.json").read_text())
    assert [arm["varied"]["run"] for arm in summary["arms"]] == ["run", "run-2"]
    assert summary["measure"] == "bits_per_char"


def test_compare_refuses_runs_that_it_cannot_tell_apart(cli):
    one, other = train(), train(seed=2)
    cli("compare", one, other).refused("seed")
    cli("compare", one).refused("two runs")
    cli("compare", one, "text.txt").refused("two runs")
    cli("compare", one, other, "--vary=dropout=0,0.1").refused("--vary")


def test_a_copy_of_a_text_is_no_difference(cli):
    Path("copy.txt").write_text(TEXT)
    one, other = train(), train(data="copy.txt")
    assert labels([traits_of(one), traits_of(other)]) == ["run", "run"]
    cli("compare", one, other).refused("alike")


def test_runs_that_noted_no_edits_are_told_apart_by_their_code_and_not_compared(cli):
    shutil.unpack_archive(ROOT / "tests/fixtures/runs-907c162.zip", "old")
    runs = Path("old/text"), Path("old/edited"), train()
    plain, edited, _ = labels(list(map(traits_of, runs)))
    assert re.search(r"version [^,]*", plain)[0] not in edited
    cli("compare", *runs[:2]).refused("other code")


def test_an_edit_shows_as_the_difference_and_is_not_compared_as_a_setting(checkout):
    checkout.run(training("checkpoints/plain"))
    checkout.edit("model.py", "config.rotary_base **", "100.0 **")
    both = "checkpoints/plain", "checkpoints/edited"
    trained, listed, compared = checkout.run(
        training(both[1]), ["runs", "--json"], ["compare", *both]
    )
    assert "model.py" in re.search("Before:.*", trained.out)[0]
    assert "model.py edit" in {run["folder"]: run["differs"] for run in listed.json}[both[1]]
    compared.refused("--baseline")
