"""No command costs the user a model, or an edit of theirs."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from conftest import BRISK, AtStep, posix_only, records, same_weights, tiny
from test_records import flags, train

import chargpt
from chargpt.errors import Interrupted
from chargpt.train import run


def files_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


@pytest.mark.parametrize(
    "how", [*({"learning_rate": rate} for rate in (1e30, 300, 1e-7)), {"causal": False}]
)
def test_overwriting_keeps_the_old_model_unless_the_new_one_is_sound(cli, how):
    before = files_of(train(out_dir="run", max_iters=10, learning_rate=0.02))
    assert cli("train", *flags(out_dir="run", max_iters=20, **how), "--overwrite").status == 1
    assert files_of("run") == before and records("run/failed")
    assert cli("train", *flags(out_dir="run", max_iters=9), "--overwrite").status == 0
    assert chargpt.load("run").checkpoint.state["step"] == 9
    assert not Path("run/overwriting").exists()


def test_an_overwriting_that_is_stopped_keeps_both_and_can_go_on(cli):
    before = files_of(train(out_dir="run"))
    stop = AtStep(4, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(Interrupted):
        run(
            tiny(out_dir="run", max_iters=12, log_interval=1, **BRISK), overwrite=True, display=stop
        )
    assert files_of("run") == before
    assert cli("train", "--resume", "--out-dir=run").status == 0
    assert same_weights("run", train(max_iters=12))


def edit_config(old, new):
    text = Path("run/config.toml").read_text()
    assert old in text
    Path("run/config.toml").write_text(text.replace(old, new))


def test_an_edit_to_a_runs_config_is_used_and_kept(cli):
    shutil.copytree(train(out_dir="run"), "by flag")
    edit_config("max_iters = 6", "# my note\nmax_iters = 11")
    edit_config("dropout = 0.0", "dropout = 0.2")
    assert cli("train", "--resume", "--out-dir=run").status == 0
    cli("train", "--resume", "--out-dir=by flag", "--max-iters=11", "--dropout=0.2")
    assert records("run")[-1]["step"] == 11 and same_weights("run", "by flag")
    assert "# my note\nmax_iters = 11" in Path("run/config.toml").read_text()


@pytest.mark.parametrize(
    ("new", "cause"),
    [
        ("n_layer = 3", "n_layer"),
        ("n_layer = ", "line"),
        ("n_layers = 1", "n_layer"),
        ("# n_layer = 1", "n_layer"),
    ],
)
def test_an_edit_that_cannot_be_used_is_refused_and_kept(cli, new, cause):
    train(out_dir="run", max_iters=0)
    edit_config("n_layer = 1", new)
    before = files_of("run")
    cli("train", "--resume", "--out-dir=run", "--max-iters=9").refused(cause)
    assert files_of("run") == before


@pytest.mark.parametrize("length", [0, 5, 40, 700])
def test_a_config_that_was_cut_short_is_written_again(cli, length):
    whole = (train(out_dir="run", max_iters=1) / "config.toml").read_bytes()
    os.truncate("run/config.toml", length)
    assert cli("train", "--resume", "--out-dir=run").status == 0
    assert Path("run/config.toml").read_bytes() == whole


@posix_only
def test_a_folder_that_is_renamed_during_a_save_is_followed(monkeypatch):
    real = os.replace

    def replace(source, target):
        if Path(target).name == "last.safetensors" and Path("run/last.safetensors").exists():
            os.rename("run", "renamed")
        real(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace)
        assert train(out_dir="run", eval_interval=2).name == "renamed"
    assert same_weights("renamed", train()) and not Path("run").exists()


def test_a_config_that_is_nested_too_deeply_is_refused(cli):
    Path("deep.toml").write_text("data = " + "[" * 5000 + "]" * 5000)
    cli("train", "--config=deep.toml").refused("nested")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
def test_a_file_whose_name_is_not_utf8_can_be_trained_on_again(cli):
    os.rename("text.txt", name := os.fsdecode(b"caf\xe9.txt"))
    assert cli("train", *flags(data=name, out_dir="run")).status == 0
    assert cli("train", "--config=run/config.toml", "--out-dir=again").status == 0
    assert same_weights("run", "again") and cli("eval", "--checkpoint=run").status == 0
