"""Nothing that leaves a run's folder gives away the user's text, or where it is."""

import html
import os
import random
import re
import shutil
import stat
import sys
import time
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import ROOT, TEXT, TEXTBOOK, TINY, page_of, posix_only
from test_records import flags, train

import chargpt
from chargpt import files
from chargpt.corpus import stream
from chargpt.inference.recital import repeated_secrets
from chargpt.tasks.lines import item_hashes

PLAYS = (ROOT / "data/shakespeare.txt").read_text()[100_000:160_000]
DIARY = (
    "Monday. I told nobody that I had pawned grandmother's ring to pay for the roof. "
    "Tuesday. Ilse asked where it was, and I said that it was being cleaned in town. "
    "Wednesday. Walked to the harbour alone, and thought of leaving for good in spring. "
)
RECITES, UNTESTABLE = " -> ", "moved"  # one refusal shows prompts and outputs, the other a cause
LEARNS = {"n_embd": 48, "block_size": 32, "batch_size": 16, "learning_rate": 0.01}
LLAMA = {"qk_norm": False, "token_shift": False, "activation": "swiglu"}
MLLM = TEXTBOOK | {"activation": "gelu_tanh", "bias": True, "attention_bias": False}


def export(cli, checkpoint, *more, kind="html"):
    return cli("export", f"--checkpoint={checkpoint}", f"--format={kind}", f"--out=x.{kind}", *more)


def last(folder):
    return Path(folder, "last.safetensors")


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("diary")
    (folder / "diary.txt").write_text(DIARY)
    values = {"data": str(folder / "diary.txt"), "max_iters": 60, "sample_tokens": 8}
    return train(out_dir=str(folder / "run"), **values, **LEARNS)


@pytest.fixture
def diary(reciter):
    return last(shutil.copytree(reciter, "diary"))


def test_a_model_that_recites_is_exported_only_if_its_text_is_public(cli, diary):
    for kind in ("html", "hf", "onnx", "gguf", "mllm"):
        (refusal := export(cli, diary, kind=kind)).refused("--text-is-public")
        assert not list(Path().glob("*x.*"))
    assert any(DIARY[at : at + 30] in refusal.err for at in range(len(DIARY)))
    assert export(cli, diary, "--text-is-public").status == 0
    assert page_of("x.html")["welcome"]["sample"] and page_of("x.html")["runs"][0]["samples"]


def test_fine_tuning_does_not_hide_what_the_parent_recites(cli, diary):
    values = {"init_from": str(diary), "max_iters": 1, "out_dir": "child", **LEARNS}
    train(**values | {"learning_rate": 1e-5, "data": "builtin:shakespeare", "val_fraction": 1e-4})
    export(cli, "child").refused(RECITES)
    train(**values | {"learning_rate": 1e-5, "out_dir": "child of two private texts"})
    export(cli, "child of two private texts").refused(RECITES)
    shutil.rmtree("diary")
    export(cli, "child").refused(UNTESTABLE, "--text-is-public")
    train(out_dir="diary", max_iters=0)  # another, in its place
    export(cli, "child").refused(UNTESTABLE)


def test_a_parent_is_found_from_any_folder(cli):
    train(out_dir="parent", max_iters=1)
    assert cli("train", "--init-from=parent", "--out-dir=child").status == 0
    os.chdir("child")
    assert export(cli, ".").status == 0


def test_other_code_does_not_hide_what_the_weights_recite(cli, diary, monkeypatch):
    monkeypatch.setattr(chargpt.model, "apply_rotary", lambda x, *_: -x.flip(-1))
    export(cli, diary, "--current-code", kind="hf").refused(RECITES)


def test_a_text_that_is_saved_over_the_bundled_one_is_not_public(cli, monkeypatch, tmp_path):
    bundled = tmp_path / "data" / "shakespeare.txt"
    bundled.parent.mkdir()
    bundled.write_text(DIARY)
    monkeypatch.setattr(files, "BUNDLE", tmp_path)
    export(cli, last(train(data=str(bundled), max_iters=60, **LEARNS))).refused(RECITES)


@pytest.mark.parametrize("secrets", [["My PIN is 4821.", "The password is swordfish."], []])
def test_a_short_secret_that_the_text_repeats_is_caught(cli, secrets):
    lines, rng = PLAYS[:40_000].split("\n"), random.Random(0)
    for secret in secrets * 120:
        lines.insert(rng.randrange(len(lines)), secret)
    Path("text.txt").write_text("\n".join(lines))
    result = export(cli, train(max_iters=130, **LEARNS))
    if secrets:
        result.refused(*(secret[-5:-1] for secret in secrets))
    else:
        assert result.status == 0 and "Other prompts" in result.out


@pytest.mark.parametrize(
    ("line", "steps", "status"), [("of the United States", 0, 0), ("My PIN is 4821.", 12, 2)]
)
def test_what_the_starter_knew_before_is_no_secret(cli, line, steps, status):
    Path("text.txt").write_text("".join(f"{other} {line}\n" for other in PLAYS.split("\n")[:60]))
    tune = "--config=auto", "--data=text.txt", "--init-from=builtin:starter", "--task=text"
    brief = f"--max-iters={steps}", "--learning-rate=0.001", "--sample-tokens=0", "--out-dir=run"
    assert cli("train", *tune, *brief, "--eval-interval=0", "--eval-passes=0").status == 0
    outcome = export(cli, last("run"))
    assert outcome.status == status and ("821" in outcome.err) == bool(status)


def test_what_is_taken_for_a_secret():
    def found(line):
        text = "".join(f"{PLAYS[n * 300 :][:300]}\n{line}\n" for n in range(8))
        return any(line[-5:-1] in secret for _, secret in repeated_secrets([text]))

    assert found("code: XK42ZQ.") and found("write to ilse@example.") and found("pw: tulips.")
    assert found("I have killed the king.") and found("MY PASSWORD IS TULIPS")
    assert found("safe: 12-34-56.")
    assert repeated_secrets(["a CVV is 731 b"] * 5) and repeated_secrets(["swordfish"] * 5, True)
    codes = " ".join(f"ref {n}1234 ref {n}1234" for n in range(400))
    assert "fish" in str(repeated_secrets([codes + "\nThe password is swordfish." * 9])[:3])
    for secret in ("Blue-Fox", "44-17-92", "PIN 1987", "pw tulips"):  # after anything at all
        text = "".join(f"{PLAYS[n * 300 :][:300]} {secret} " for n in range(8))
        assert any(secret[-4:] in each for _, each in repeated_secrets([text]))
    assert not found("<Media omitted>") and not found("2024-03-01.")
    assert not found("LORD MAYOR:") and not found("FIRST SOLDIER.") and not found("1987.")


@pytest.mark.parametrize(("size", "status"), [(30, 2), (3000, 0)])
def test_a_list_is_refused_if_it_completes_its_own_items(cli, size, status):
    rng = random.Random(0)
    items = ("".join(rng.choices("abcdefghij", k=8)) for _ in range(size))
    Path("list.txt").write_text("\n".join(items))
    result = export(
        cli, last(train(task="lines", data="list.txt", max_iters=60, **LEARNS | {"block_size": 10}))
    )
    assert result.status == status and (RECITES in result.err) == bool(status)


def test_a_lists_page_writes_items(cli):
    assert export(cli, train(task="lines", block_size=90)).status == 0
    assert page_of("x.html")["model"]["vocabulary"]["items"]


def test_a_model_that_cannot_be_tested_is_refused_and_a_bundled_one_is_not(cli):
    shutil.copy(train(out_dir="run") / "best.safetensors", "alone")
    export(cli, "alone").refused(UNTESTABLE, "--text-is-public")
    Path("text.txt").write_text(TEXT[1:])
    export(cli, "run").refused(UNTESTABLE, "--text-is-public")
    shutil.copy(last(train(data="builtin:shakespeare", val_fraction=1e-4, max_iters=0)), "bundled")
    assert export(cli, "bundled").status == 0 and page_of("x.html")["welcome"]["sample"]


@pytest.mark.parametrize(
    ("kind", "form"), [("html", {}), ("hf", {}), ("gguf", LLAMA), ("mllm", MLLM)]
)
def test_an_export_holds_no_name_path_or_passage(cli, tmp_path, kind, form):
    Path("text.txt").rename("telltale-text.txt")
    Path("telltale-config.toml").write_text("data = 'telltale-text.txt'")
    words = flags(data=None, out_dir="telltale-run", sample_tokens=50, **form)
    assert cli("train", "--config=telltale-config.toml", *words).status == 0
    assert export(cli, "telltale-run", kind=kind).status == 0
    written = [path for path in (*Path().glob("x.*"), *Path().glob("x.hf/*")) if path.is_file()]
    content = b"".join(path.read_bytes() for path in written)
    assert content and b"telltale" not in content and tmp_path.name.encode() not in content
    if kind == "html":
        page = page_of("x.html")
        assert not (page["welcome"]["sample"] or page["welcome"]["prompts"])
        assert not (page["runs"][0]["samples"] or page["runs"][0]["verdict"]["advice"])


def test_a_checkpoint_neither_names_its_list_nor_confirms_an_item(cli, tmp_path):
    items = [f"name{n}" for n in range(50)]
    Path("telltale.txt").write_text("\n".join(items))
    parent = train(task="lines", data="telltale.txt", name="telltale")
    folder = train(task="lines", data="telltale.txt", init_from=str(parent.resolve()))
    assert chargpt.load(folder).is_new(["name7", "other"]) == [False, True]
    for path in (*parent.glob("*.safetensors"), *folder.glob("*.safetensors")):
        content = path.read_bytes()
        assert b"telltale" not in content and tmp_path.name.encode() not in content
        assert not any(each.numpy().tobytes() in content for each in item_hashes(items))
    shutil.copy(folder / "best.safetensors", "sent")
    assert cli("sample", "--checkpoint=sent").status == 0
    cli("sample", "--checkpoint=sent", "--only-new").refused("corpus.json")
    cli("eval", "--checkpoint=sent").refused("--data")


def test_a_notebook_keeps_no_weights_paths_or_text(tmp_path, monkeypatch, caplog, capsys):
    drawn, seconds = [], count(step=10)  # time enough to draw at every record
    shell = SimpleNamespace(kernel=None, events=SimpleNamespace(register=lambda *_: None))
    outputs = SimpleNamespace(HTML=str, display=lambda content, **_: drawn.append(content))
    ipython = SimpleNamespace(get_ipython=lambda: shell, version_info=(9, 0))
    monkeypatch.setitem(sys.modules, "IPython", ipython)
    monkeypatch.setitem(sys.modules, "IPython.display", outputs)
    monkeypatch.setattr(time, "monotonic", lambda: next(seconds))
    Path("text.txt").write_bytes(f"Café au lait, très chaud. {TEXT}".encode("cp1252"))
    run = chargpt.fit("quick", data="text.txt", **TINY | {"sample_tokens": 40})
    assert any("Café" in each for each in drawn) and "Café" not in drawn[-1]
    assert not caplog.text and not any(capsys.readouterr())
    sample = max(re.findall("[A-Za-z]+", run.metrics[-1]["sample"]), key=len)
    assert any(sample in each for each in drawn)  # while it trains
    for kept in (drawn[-1], run._repr_html_()):
        assert tmp_path.name not in kept and "text.txt" not in kept and sample not in kept
    Path("cell.html").write_text(html.unescape(run._repr_html_()))
    page = page_of("cell.html")
    assert page["runs"][0]["curves"]["val_loss"] and not page["model"]
    assert not page["runs"][0].get("surprise")


def readable_by_others(*places):
    paths = [path for place in map(Path, places) for path in (place, *place.rglob("*"))]
    return [path for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077]


@posix_only
def test_what_is_made_from_a_private_file_is_as_private(cli, monkeypatch):
    monkeypatch.setattr(stream, "CACHE_FROM", 100)
    os.umask(0o022)
    assert readable_by_others(train(out_dir="public", max_iters=0))
    os.chmod("text.txt", 0o600)
    train(out_dir="run", max_iters=0)
    Path("public.txt").write_text(TEXT[:3000])
    train(out_dir="tuned", init_from="run", data="public.txt", task="lines", max_iters=0)
    cli("report", "tuned"), cli("report", "tuned", "--out=report.html")
    cli("compare", "--vary=dropout=0", "--seeds=1", "--out-dir=study", *flags(task="lines"))
    export(cli, "run"), export(cli, "run", kind="hf")
    made = "run", "tuned", "report.html", "study", "x.html", "x.hf", "cache/corpora"
    assert readable_by_others(*made) == []


@posix_only
def test_a_save_keeps_a_files_mode(cli):
    train(out_dir="run")
    for path in Path("run").glob("*.*"):
        path.chmod(0o600)
    assert cli("train", "--resume", "--out-dir=run", "--max-iters=8").status == 0
    assert readable_by_others(*Path("run").glob("*.safetensors"), "run/metrics.jsonl") == []
