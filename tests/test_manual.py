"""Every command and Python example of the manual runs as it is written, but at a small size."""

import os
import pickle
import re
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path
from urllib.request import urlopen

import pytest
import torch
from conftest import ROOT
from labs import free_port, lab

import chargpt
from chargpt.formats.textbook import gpt2_names

PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
PLAYS = (ROOT / "data" / "shakespeare.txt").read_text("utf-8")
TINY_RUN = ["--max-iters=2", "--sample-tokens=4", "--eval-tokens=256", "--batch-size=2"]
TINY_MODEL = ["--n-layer=2", "--n-embd=24", "--block-size=32"]
SMALLER = {  # flags to add to a benchmark
    "speed": "--data my-book.txt --rows steps",
    "ablations": "--steps 2 --seeds 1 --without nothing",
    "auto": "--take 3000 --hold 500 --seconds 1 --rivals quick",
    "starts": "--take 2000 --hold 300 --starts nothing --minutes 0.02",
    "error_rate": "--trials 100",
    "busy": "--data letters.txt --steps 1",
    "kills": "--kills 1",
    "large_corpus": "--megabytes 1",
    "readers": "--kilobytes 3",
    "lab": "--config quick --steps 2 --rounds 1",
    "page": "--config tiny.toml --rounds 1",
    "treebank": "",
}


def examples(page):
    """In order: each Python block as a string, and each command as a list of words."""
    text = PAGES[page].read_text("utf-8").replace("\\\n", " ")
    pattern = r"(?s)```(\w*)\n(.*?)```|`(python [^`]*)`"
    for language, block, inline in re.findall(pattern, text):
        if language == "python" and not block.startswith(">>>"):  # test_lesson.py has those
            yield block
        inline = [inline.replace("\n", " ")] if inline else []
        for line in block.splitlines() if language == "sh" else inline:
            yield shlex.split(line, comments=True)


@pytest.fixture
def files():
    """Those that the manual takes a reader to have."""
    names = ["my-book", "letters", "tinyshakespeare", "train", "valid", "test"]
    for place, name in enumerate(names, 1):
        Path(f"{name}.txt").write_text(
            PLAYS[place * 100_000 :][:5000] + "\nROMEO Romeo. Juliet. Once upon\n"
        )
    words = sorted(set(re.findall(r"\b[a-z]{3,8}\b", PLAYS[:5000])))
    Path("pairs.tsv").write_text("source\ttarget\n" + "".join(f"{w}\t{w[::-1]}\n" for w in words))
    Path("cmudict.dict").write_text("".join(f"{w} {' '.join(w.upper())}\n" for w in words))
    Path("tiny.toml").write_text("n_layer = 1\nn_embd = 8\nmax_iters = 2\nval_fraction = 0.0001\n")
    Path("LICENSE").write_bytes((ROOT / "LICENSE").read_bytes())

    sizes = {"n_layer": 1, "n_head": 1, "n_embd": 4, "block_size": 4, "vocab_size": 2}
    textbook = {"norm": "layer", "position": "learned", "qk_norm": False, "token_shift": False}
    ours = chargpt.GPT(chargpt.GPTConfig(**sizes, **textbook, tie_head=True)).state_dict()
    theirs = {f"{name}.weight": ours[f"{own}.weight"] for own, name in gpt2_names(1).items()}
    torch.save({"model": theirs, "model_args": sizes | {"bias": False}}, "ckpt.pt")
    Path("meta.pkl").write_bytes(pickle.dumps({"itos": {0: "a", 1: "b"}}))


def smaller(words):
    """The same training, for two steps on a few pages."""
    line = shlex.join(words)
    if "--resume" in words:
        return shlex.split(re.sub(r"--max-iters \d+", "--max-iters 4", line))
    words = [*shlex.split(re.sub(r"--max-minutes \d+", "", line)), *TINY_RUN]
    if not {"--init-from", "finetune", "seq2seq"} & set(words):
        words += TINY_MODEL
    if "examples/names.txt" in words:  # the search that follows needs names that look like names
        words += ["--max-iters=100", "--batch-size=32"]
    if not {"--data", "seq2seq", "addition"} & set(words):
        words += ["--data=my-book.txt", "--val-fraction=0.1"]
    return words + ["--val-items=20"] * ("seq2seq" in words) + ["--seeds=1"] * ("compare" in words)


def program(*words, cwd=None):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        words, cwd=cwd, env=environment, stdin=subprocess.DEVNULL, capture_output=True
    )
    assert done.returncode == 0, (words, done.stderr.decode())
    return (done.stdout + done.stderr).decode(errors="replace")


def run_command(words, cli, checkout):
    match words:
        case ["python", "-m", "chargpt", "lab", *flags] | [
            "python3",
            "quickstart.py",
            "lab",
            *flags,
        ]:
            script = ROOT / ("quickstart.py" if "quickstart.py" in words else "chargpt")
            free = [re.sub(r"^\d+$", str(free_port()), flag) for flag in flags]
            with lab(*free, script=script) as (_, address), urlopen(address) as page:
                return page.read().decode()
        case ["python", "-m", "chargpt", "compare", first, *_] if not first.startswith("-"):
            assert cli(*smaller(["train", "--config=quick", "--dropout=0.1"])).status == 0
            result = cli(*words[3:], "--seeds=1")
        case ["python", "-m", "chargpt", "compare", *flags] if "--vary" not in flags:
            # It needs an edit, and a commit.
            checkout.commit()
            checkout.edit("model.py", "config.rotary_base **", "100.0 **")
            (result,) = checkout.run(smaller(["compare", *flags]))
        case ["python", "-m", "chargpt", "--code", *_]:
            return program(sys.executable, *words[1:])
        case ["python", "-m", "chargpt", "compare", *flags]:
            result = cli(*smaller(["compare", *flags]))
        case ["python", "-m", "chargpt", *rest]:
            result = cli(*rest)
        case ["python", "train.py", *flags]:
            result = cli(*smaller(["train", *flags]))
        case ["python", "sample.py", *flags]:
            result = cli("sample", *flags)
        case ["python", "-m", module, *flags]:
            extra = SMALLER[module.removeprefix("benchmarks.")].split()
            return program(sys.executable, "-m", module, *flags, *extra)
        case ["python", script]:
            return program(sys.executable, ROOT / script) or "it says nothing"
        case ["python3", "quickstart.py"]:
            return program(sys.executable, ROOT / "quickstart.py", *smaller([]))
        case ["python3", "quickstart.py", "test"]:
            return program(sys.executable, *words[1:], "-n0", "tests/test_settings.py", cwd=ROOT)
        case ["torchrun", *flags]:
            flags = [ROOT / word if word == "train.py" else word for word in smaller(flags)]
            return program(sys.executable, "-m", "torch.distributed.run", *flags)
        case ["pip", *flags]:
            said = program(sys.executable, "-m", "pip", *flags, "--dry-run", cwd=ROOT)
            assert "does not provide the extra" not in said
            return said
        case ["llama-completion", *_]:
            return program(*words)
        case _:
            pytest.fail(f"No test runs {words}.")
    assert result.status == 0, (words, result.err)
    return result.out


@pytest.mark.external
@pytest.mark.parametrize("page", [page for page in PAGES if list(examples(page))])
def test_a_pages_examples_run(page, cli, checkout, files, monkeypatch):
    small = {"max_iters": 2, "val_fraction": 0.0001, "sample_tokens": 4}
    monkeypatch.setattr(chargpt, "fit", partial(chargpt.fit, **small))
    assert cli(*smaller(["train", "--config=quick"])).status == 0  # as every reader has done

    done = []
    for example in examples(page):
        if isinstance(example, str):
            exec(example, {})
        elif example not in done:
            assert run_command(example, cli, checkout).strip(), example
        done.append(example)
