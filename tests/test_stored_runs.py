"""Run folders that earlier releases really wrote, with the figures that those releases gave.

Each archive holds tiny runs, their corpora and expected.json. Their paths are relative. In place
of the starter, 907c162 fine-tuned a tiny model of the same name; bee0a10 had none.
"""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from conftest import ROOT, page_of, records

import chargpt

RUNS = ["text", "list", "pairs", "bpe", "points", "tuned", "comparison/activation=gelu-seed1337"]


@pytest.fixture(params=["bee0a10", "907c162"])
def expected(request):
    shutil.unpack_archive(ROOT / "tests" / "fixtures" / f"runs-{request.param}.zip")
    return json.loads(Path("expected.json").read_text())


def last_logits(run):
    ids, points = torch.arange(8)[None] % 5, torch.linspace(-1, 1, 12).view(1, 4, 3)
    inputs = {"points": (points,), "pairs": (ids, ids)}.get(run, (ids,))
    return chargpt.load(run).model(*inputs)[0, -1, :12].tolist()


@pytest.mark.parametrize("run", RUNS)
def test_a_run_gives_its_logits_and_its_score_and_resumes_as_it_would_have(cli, expected, run):
    assert last_logits(run) == pytest.approx(expected[run]["logits"], abs=1e-5)
    score = cli("eval", f"--checkpoint={run}", "--json").json["loss"]
    assert score == pytest.approx(expected[run]["loss"], abs=1e-5)

    assert cli("train", "--resume", f"--out-dir={run}", "--max-iters=16").status == 0
    # A lost optimizer state would move this by more than 0.01.
    assert records(run)[-1]["val_loss"] == pytest.approx(expected[run]["loss_at_step_16"], abs=1e-3)


@pytest.mark.parametrize("run", ["text", "list", "pairs", "bpe"])
def test_a_runs_config_trains_the_same_model_again(cli, expected, run):
    assert cli("train", f"--config={run}/config.toml", "--out-dir=again").status == 0
    assert records("again")[-1]["train_loss"] == pytest.approx(
        records(run)[-1]["train_loss"], abs=1e-3
    )


def test_the_config_of_an_earlier_starters_child_trains_from_todays_and_says_so(cli, expected):
    config = Path("tuned/config.toml")
    config.write_text(re.sub("init_from = .*", 'init_from = "builtin:starter"', config.read_text()))
    outcome = cli("train", f"--config={config}", "--out-dir=again", "--max-iters=0")
    assert outcome.status == 0 and "another model" in outcome.err
    assert chargpt.Run("again").settings.n_embd == chargpt.load("builtin:starter").settings.n_embd


def test_a_run_of_edited_code_is_refused_with_the_commit_that_runs_it(cli):
    shutil.unpack_archive(ROOT / "tests" / "fixtures" / "runs-907c162.zip")
    cli("sample", "--checkpoint=edited").refused("3f9be49", "--current-code")
    cli("--code", "edited/code", "sample", "--checkpoint=edited").refused("3f9be49")
    cli("compare", "--baseline=edited").refused("3f9be49")
    assert cli("sample", "--checkpoint=edited", "--current-code").status == 0


def test_the_runs_are_listed_and_the_comparison_has_its_report(cli, expected):
    listed = {Path(run["folder"]).as_posix(): run for run in cli("runs", ".", "--json").json}
    assert {listed[run]["status"] for run in expected} == {"finished"}

    assert cli("report", "comparison").status == 0
    page = page_of("comparison/report.html")
    assert page["comparison"]["arms"] == ["activation=relu", "activation=gelu"] and page["model"]
