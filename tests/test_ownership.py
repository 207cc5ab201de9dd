"""No command replaces or deletes a file that is the user's."""

import json
import shutil
from pathlib import Path

import pytest
from conftest import ROOT, TEXT, TEXTBOOK, posix_only, random_checkpoint, records
from test_records import flags, train

from chargpt.ownership import COMPARISON_FILES, RUN_FILES, is_ours

COMPARE = ["compare", "--vary=learning_rate=1e20,0.01", "--seeds=1", "--out-dir=mine"]
LIST = {"task": "lines", "max_iters": 2}  # its report draws short items, and so is quick


def mine(*names):
    Path("mine").mkdir(exist_ok=True)
    for name in names:
        Path("mine", name).write_text(TEXT)


def intact(*names):
    return all(Path("mine", name).read_text() == TEXT for name in names)


@pytest.mark.plots
def test_all_that_chargpt_writes_is_known_as_its_own(cli):
    assert cli(*COMPARE, *flags(tensorboard=True, task="lines", sample_tokens=8)).status == 0
    shutil.copytree(ROOT / "tests/fixtures/format-1", "mine/old")
    files = [path for path in Path("mine").rglob("[!.]*") if path.is_file()]
    assert {*RUN_FILES, *COMPARISON_FILES, "diverged.txt"} <= {path.name for path in files}
    assert {path.name for path in files if not is_ours(path)} == {"text.txt", "expected.json"}


def test_a_run_spares_what_is_beside_it(cli):
    names = "report.html", "diverged.txt", "events.out.txt", "events.out.tfevents.1", ".probe"
    mine(*names)
    assert cli("train", *flags(out_dir="mine")).status == 0
    assert cli("train", *flags(out_dir="mine"), "--overwrite").status == 0
    cli("report", "mine").refused("report.html", "--overwrite")
    assert intact(*names)


@pytest.mark.parametrize("name", [*RUN_FILES, ".lock"])
def test_a_users_file_with_a_run_files_name_stops_the_run(cli, name):
    mine(name)
    for extra in ([], ["--overwrite"]):
        result = cli("train", *flags(out_dir="mine"), *extra)
        result.refused("own", f"{name}")
        assert "holds a run" not in result.err
    cli("train", "--resume", "--out-dir=mine").refused("mine")
    assert intact(name)


def test_a_copy_of_a_runs_config_is_the_users_and_vouches_for_nothing(cli):
    mine("best.safetensors")
    shutil.copy(train(max_iters=0) / "config.toml", "mine")
    words = ["train", "--config=mine/config.toml", "--out-dir=mine", "--overwrite"]
    cli(*words).refused("own", "best.safetensors", "config.toml")
    cli("train", "--resume", "--out-dir=mine").refused("no run")


def test_a_refused_run_leaves_the_users_empty_folder(cli):
    mine()
    cli("train", *flags(out_dir="mine", data="absent")).refused("absent")
    assert Path("mine").is_dir()


def test_a_runs_own_samples_are_not_overwritten_as_they_are_read(cli):
    train(out_dir="run", sample_tokens=99)
    words = flags(out_dir="run", data="run/samples.txt")
    cli("train", *words, "--overwrite").refused("corpus")


@pytest.mark.plots
@pytest.mark.parametrize("out_dir", ["mine", "mine/deeper"])
def test_a_run_saved_inside_its_corpus_folder_resumes(cli, out_dir):
    mine("a.txt")
    Path("mine/deeper").mkdir()
    Path("mine/deeper/b.txt").write_text("more")
    shape = TEXTBOOK | {"activation": "gelu_tanh", "config": "classic"}
    assert cli("train", *flags(data="mine", out_dir=out_dir, sample_tokens=8, **shape)).status == 0
    assert cli("export", f"--checkpoint={out_dir}", "--format=mllm", "--out=mine/m").status == 0
    assert cli("report", out_dir).status == 0
    assert cli("export", f"--checkpoint={out_dir}", "--format=hf", "--out=mine/hf").status == 0
    assert cli("train", "--resume", f"--out-dir={out_dir}", "--max-iters=8").status == 0
    Path("mine/hf/notes.txt").write_text("mine")
    assert cli("data", "mine", "--text").out == f"{TEXT}\nmore\nmine\n"


@pytest.mark.parametrize("name", COMPARISON_FILES)
def test_a_comparison_spares_the_users_files(cli, name):
    mine(name)
    cli(*COMPARE, *flags()).refused("own", f"{name}")
    assert intact(name) and not list(Path("mine").glob("*seed*"))


def test_a_report_replaces_only_a_report_unless_told_to(cli):
    mine("index.html", "book.html")
    train(data="mine/book.html", raw=True, **LIST)
    cli("report", "--out=mine/index.html").refused("--overwrite")
    cli("report", "--out=mine/book.html", "--overwrite").refused("input")
    assert intact("index.html", "book.html")
    assert cli("report", "--out=mine/index.html", "--overwrite").status == 0
    assert cli("report", "--out=mine/index.html").status == 0


def test_export_and_import_spare_their_neighbours_and_their_input(cli):
    random_checkpoint(**TEXTBOOK, activation="gelu_tanh")
    mine("a.bin.vocab.json", "README.md")
    export = ["export", "--checkpoint=random.safetensors", "--overwrite", "--text-is-public"]
    cli(*export, "--format=mllm", "--out=mine/a.bin").refused("own", "a.bin.vocab.json")
    cli(*export, "--format=hf", "--out=mine").refused("own", "README.md")
    cli(*export, "--format=mllm", "--out=./random.safetensors").refused("input")
    assert intact("a.bin.vocab.json", "README.md") and not Path("mine/a.bin").exists()

    for kind in ("mllm", "hf"):
        assert cli(*export, f"--format={kind}", f"--out={kind}").status == 0
    train(out_dir="other", max_iters=0, **TEXTBOOK, activation="gelu_tanh")
    for kind in ("mllm", "hf"):
        assert cli(*export, f"--format={kind}", f"--out={kind}", "--checkpoint=other").status == 0
    cli(*export, "--format=mllm", "--out=text.txt", "--checkpoint=other").refused("input")
    cli("import", "mllm", "--out=mllm", "--overwrite").refused("input")


def test_a_users_lines_in_the_log_are_kept_and_ignored(cli):
    log, notes = (
        train(task="lines") / "metrics.jsonl",
        ['{"step": 3, "note": "hm"}', "# mine", '{"step": "x"}'],
    )
    log.write_text(log.read_text() + "\n".join(notes) + "\n")
    assert cli("report").status == 0
    assert cli("train", "--resume", "--max-iters=8").status == 0
    assert log.read_text().splitlines()[-3:] == notes
    log.write_text("")
    cli("report").refused("metrics.jsonl", "empty")


@pytest.mark.plots
@posix_only
def test_odd_names_stay_text(cli):
    result = cli("train", *flags(out_dir="./-x", name="<b>[a](b)\x1b[2J"))
    assert "--checkpoint ./-x" in result.out and "report ./-x" in result.out
    assert cli("export", "--checkpoint=./-x", "--format=hf", "--out=hf").status == 0
    for name in ("a\x1b[2J", "caf\udce9"):
        result = cli("train", *flags(out_dir=name, **LIST))
        assert result.status == 0 and "\x1b" not in result.out and records(name)
        assert Path(name, "loss.png").exists() and cli("report", name).status == 0
    assert json.loads(Path("hf/config.json").read_text())["model_type"] == "chargpt"


def test_a_plots_title_is_never_drawn_as_boxes():
    from matplotlib.font_manager import get_font

    from chargpt.monitor.plots import lettering

    assert lettering("café", "Run")["label"] == "café"
    assert lettering("\U000f0000", "Run") == {"label": "Run"}
    chinese = lettering("红楼梦", "Run")
    assert chinese == {"label": "Run"} or get_font(chinese["fontproperties"]).get_char_index(0x7EA2)
