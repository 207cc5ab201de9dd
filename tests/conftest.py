import json
import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis_settings

from chargpt.__main__ import dispatch
from chargpt.cli import run_command
from chargpt.corpus.tokenizers import Tokenizer
from chargpt.monitor.display import Display
from chargpt.parity import randomised
from chargpt.run import recorder
from chargpt.settings import Settings
from chargpt.storage.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from chargpt.tasks import TASKS
from chargpt.train import run
from chargpt.training.optimizers import Optimizer

ROOT = Path(__file__).resolve().parent.parent
TEXT = (ROOT / "data" / "shakespeare.txt").read_text()[100_000:106_000]
TINY = {"n_layer": 2, "n_head": 2, "n_embd": 16, "block_size": 16, "batch_size": 4}
TINY |= {"max_iters": 6, "eval_interval": 0, "sample_tokens": 8}
TINY |= {"dtype": "float32", "device": os.environ.get("CHARGPT_TEST_DEVICE", "cpu")}
BRISK = {"n_layer": 1, "sample_tokens": 0}  # for tests that need little of a model
TEXTBOOK = {"norm": "layer", "position": "learned", "qk_norm": False, "token_shift": False}
EXTRAS = {"ngram_rows": 37, "wide_ngrams": True, "word_rows": 29, "copying": True}
EXTRAS |= {"attention_window": 3}
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX's signals, names or links")

hypothesis_settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
hypothesis_settings.load_profile("seeded")
torch.set_num_threads(1)  # the models are too small to share out
os.environ["OMP_NUM_THREADS"] = "1"


def pytest_configure(config):
    # A job in a script's background ignores Ctrl-C, and so would the processes that tests start.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config.addinivalue_line("markers", "plots: the test needs a real loss.png")
    config.addinivalue_line("markers", "always: not left to .ci/run, though it has a checkout")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A copy of the checkout takes processes of its own."""
    for item in items:
        if "checkout" in item.fixturenames and not item.get_closest_marker("always"):
            item.add_marker("slow")


@pytest.fixture(autouse=True)
def sandbox(tmp_path, monkeypatch, request):
    """Each test runs in an empty folder that holds text.txt, with a cache of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CHARGPT_CACHE", str(tmp_path / "cache"))
    Path("text.txt").write_text(TEXT)
    torch.manual_seed(0)
    monkeypatch.setattr(recorder, "edited_files", list)  # the tests may be run to try an edit
    monkeypatch.setattr("chargpt.page.run_data.SAMPLE_TOKENS", 80)  # 800 take longer than a run
    if not request.node.get_closest_marker("plots"):  # a plot takes longer than a tiny run
        monkeypatch.setattr(recorder, "plot_losses", lambda *_: None)


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def refused(self, *words):
        assert self.status == 2, self.out + self.err
        for word in words:
            assert word in self.err


@pytest.fixture
def cli(capsys):
    """Runs a command in this process."""

    def command(*words):
        capsys.readouterr()
        status = run_command(dispatch, [str(word) for word in words])
        return Outcome(status, *capsys.readouterr())

    return command


@pytest.fixture
def checkout(tmp_path, sandbox):
    from checkouts import Checkout  # which builds on this module

    return Checkout(tmp_path / "checkout")


@pytest.fixture
def clock(monkeypatch):
    """Time passes only in optimizer steps, each taking `clock.step(now)` seconds."""

    class Clock:
        now, step = 0.0, staticmethod(lambda now: 0.25)

    real_step = Optimizer.step

    def step(self, lr_factor=1.0):
        Clock.now += Clock.step(Clock.now)
        real_step(self, lr_factor)

    monkeypatch.setattr(Optimizer, "step", step)
    monkeypatch.setattr(time, "monotonic", lambda: Clock.now)
    monkeypatch.setattr(time, "process_time", lambda: 0.0)
    return Clock


def flags(**values):
    """Flags for a tiny run on text.txt."""
    values = TINY | {"data": "text.txt"} | values
    return [f"--{name}={value}" for name, value in values.items() if value is not None]


def tiny(**values):
    return Settings.from_values(TINY | {"data": str(Path("text.txt").resolve())} | values)


def train(display=None, resume=False, **values):
    return run(tiny(**values), resume=resume, display=display or Display())


def records(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def page_of(path):
    """The data that an HTML page holds."""
    return json.loads(re.search(r'id="data">(.*)</script>', Path(path).read_text())[1])


def weights(folder):
    return load_checkpoint(Path(folder, "last.safetensors")).model


def same_weights(a, b):
    a, b = weights(a), weights(b)
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def random_checkpoint(path="random.safetensors", tokenizer=None, **values):
    """Saves a GPT with every weight randomised, and returns it."""
    tokenizer = tokenizer or Tokenizer(sorted(set(TEXT + "1=-红楼😀")))
    settings, vocabulary = replace(tiny(**values), tokenizer=tokenizer.kind), {"target": tokenizer}
    model = randomised(TASKS["text"].build_model(settings, vocabulary))
    save_checkpoint(Checkpoint(settings, vocabulary, model.state_dict()), Path(path))
    return model


def python(*words, **options):
    return subprocess.Popen(
        [sys.executable, *map(str, words)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        **options,
    )


def shared(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"{name} is not here")
    return path


class AtStep(Display):
    """Does something when a step is logged."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def show(self, record, progress, unit):
        if record["step"] == self.step:
            self.step = None  # an interrupted run logs its last step again, with a score
            self.action()


def interrupt_at(step):
    return AtStep(step, lambda: signal.raise_signal(signal.SIGINT))
