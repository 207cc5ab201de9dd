"""A copy of the checkout to edit, and to run commands in as a reader would."""

import json
import multiprocessing
import os
import shutil
import subprocess
import sys
from pathlib import Path

from conftest import ROOT, Outcome, flags, python

# Importing torch takes longer than a tiny run. A fork server does it once, and never sees chargpt.
PROCESSES = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
multiprocessing.set_forkserver_preload(["torch", "pytest"])  # a child imports __main__ again
RUNNER = """
import contextlib, io, json, os, pathlib, sys
os.environ.clear()
os.environ.update(environment)
sys.path.insert(0, environment["PYTHONPATH"])
from chargpt.__main__ import dispatch
from chargpt.cli import run_command
from chargpt.page import run_data
from chargpt.run import recorder
recorder.plot_losses = lambda *_: None  # a plot takes longer than a tiny run
run_data.SAMPLE_TOKENS = 40  # and so does a report's sample
outcomes = []
for words in commands:
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = exec(words) or 0 if isinstance(words, str) else run_command(dispatch, words)
    outcomes.append((status, out.getvalue(), err.getvalue()))
pathlib.Path(results).write_text(json.dumps(outcomes))
"""
THREE_FILES = ("model.py", "sample.py", "train.py")
TIMEOUT = 900
LEARNS = {"max_iters": 30, "learning_rate": 0.01}
CONVOLUTION = (  # an edit to model.py: a layer that reads earlier positions, unknown to the cache
    "self.feed_forward = ",
    "self.conv = nn.Conv1d(config.n_embd, config.n_embd, 3); "
    "self.gain = nn.Parameter(torch.tensor(1.0)); self.feed_forward = ",
    "self.feed_forward_norm(x)",
    "self.feed_forward_norm(x + self.gain * self.conv(F.pad(x.mT, (2, 0))).mT)",
)


class Checkout:
    def __init__(self, folder):
        self.folder = folder
        for name in ("chargpt", "configs"):
            shutil.copytree(ROOT / name, folder / name)
        self.undo()
        (folder / "data").mkdir()
        shutil.copy(ROOT / "data" / "starter.safetensors", folder / "data")
        Path("empty.toml").touch()  # so that a command has the defaults that `train` has

    def edit(self, name, *olds_and_news):
        source = (self.folder / name).read_text("utf-8")
        for old, new in zip(olds_and_news[::2], olds_and_news[1::2], strict=True):
            assert source.count(old) == 1, old
            source = source.replace(old, new)
        (self.folder / name).write_text(source, "utf-8")
        # Python would miss an edit that keeps the file's size, within a second of the last.
        shutil.rmtree((self.folder / name).parent / "__pycache__", ignore_errors=True)

    def undo(self):
        """The edits to the three files."""
        for name in THREE_FILES:
            shutil.copy(ROOT / name, self.folder)
        shutil.rmtree(self.folder / "__pycache__", ignore_errors=True)

    def commit(self):
        author = ["-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
        for words in (["init"], ["add", "*.py", "*.toml"], [*author, "commit", "-m", "So far"]):
            subprocess.run(["git", *words], cwd=self.folder, check=True, capture_output=True)

    @property
    def environment(self):
        return os.environ | {"PYTHONPATH": str(self.folder)}

    def start(self, *words):
        return python(*words, env=self.environment, text=True)

    def python(self, *words):
        process = self.start(*words)
        out, err = process.communicate(timeout=TIMEOUT)
        assert process.returncode == 0, err
        return out

    def run(self, *commands):
        """In one new process. Each is a list of a command's words, or a string of Python."""
        results = self.folder.with_name("outcomes.json")
        given = {"commands": commands, "environment": self.environment, "results": str(results)}
        process = PROCESSES.Process(target=exec, args=(RUNNER, given), daemon=True)
        process.start()
        try:
            process.join(TIMEOUT)
        finally:
            process.kill()
        assert process.exitcode == 0
        return [Outcome(*outcome) for outcome in json.loads(results.read_text())]


def training(out_dir, **values):
    return ["train", "--config=empty.toml", *flags(out_dir=out_dir, **LEARNS | values)]
