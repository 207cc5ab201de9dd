"""What chargpt is measured against: the user's nanoGPT checkout, or `classic` in plain float32."""

import importlib.util
import pickle
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.timing import Training, run_python, train
from chargpt.formats.imported import import_nanogpt
from chargpt.inference.scoring import mean_loss
from chargpt.model import GPT
from chargpt.options import config_settings
from chargpt.restoring import restore_model
from chargpt.tasks import load_task
from chargpt.tasks.text import TextTask
from chargpt.train import get_batch
from chargpt.trainer import Trainer
from chargpt.training.hardware import choose_hardware

# The CPU recipe in nanoGPT's README.
RECIPE = {"device": "cpu", "compile": False, "eval_iters": 20, "log_interval": 1, "dropout": 0.0}
SHAPE = {"block_size": 64, "n_layer": 4, "n_head": 4, "n_embd": 128}
BUDGET = {"batch_size": 12, "max_iters": 2000, "lr_decay_iters": 2000}


def stepper(preset: str, corpus: Path, **overrides: Any) -> Callable[[], object]:
    """A function that takes one training step of a preset, as late in a run."""
    settings = config_settings(preset, data=str(corpus), **overrides)
    task = load_task(settings)
    return Trainer(
        task.build_model(settings, task.vocabulary),
        task.loss,
        lambda step: get_batch(task, step, 1),
        hardware=choose_hardware("cpu", settings.dtype, settings.fast_kernels),
        optimizer=settings.optimizer,
        grad_clip=settings.grad_clip,
        weight_decay=settings.weight_decay,
    ).step


def text_task(preset: str, corpus: Path, **overrides: Any) -> TextTask:
    return TextTask(config_settings(preset, data=str(corpus), **overrides), {})


class Classic:
    name = "classic, plain float32"

    def train(self, corpus: Path) -> Training:
        return train("classic", corpus, "--device=cpu", "--dtype=float32", "--fast-kernels=false")

    def stepper(self, corpus: Path) -> Callable[[], object]:
        return stepper("classic", corpus, dtype="float32", fast_kernels=False)

    def sampler(self, corpus: Path, length: int) -> Callable[[], object]:
        task = text_task("classic", corpus, block_size=256)
        model = task.build_model(task.settings, task.vocabulary).eval()
        assert isinstance(model, GPT)

        @torch.no_grad()
        def without_a_cache() -> None:
            ids = [0]
            for _ in range(length):
                logits = model(torch.tensor([ids[-256:]]))[0, -1]
                ids.append(int(logits.softmax(0).multinomial(1)))

        return without_a_cache


class NanoGPT:
    name = "nanoGPT's CPU recipe"

    def __init__(self, checkout: Path) -> None:
        self.checkout = checkout.resolve()
        spec = importlib.util.spec_from_file_location("nanogpt_model", self.checkout / "model.py")
        if not (spec and spec.loader and (self.checkout / "configurator.py").is_file()):
            sys.exit(f"{checkout} is not a nanoGPT checkout.")
        self.module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self.module)

    def train(self, corpus: Path) -> Training:
        """Its own train.py, on our split. The result is then scored by our definition of loss."""
        task = text_task("classic", corpus)
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            task.train_ids[:].astype(np.uint16).tofile(folder / "train.bin")
            task.val_ids[:].astype(np.uint16).tofile(folder / "val.bin")
            meta = {"vocab_size": task.vocab_size, "itos": dict(enumerate(task.tokenizer.tokens))}
            (folder / "meta.pkl").write_bytes(pickle.dumps(meta))
            values = RECIPE | SHAPE | BUDGET | {"dataset": folder, "out_dir": folder}
            flags = [f"--{key}={value}" for key, value in values.items()]
            done = run_python(
                "train.py", "config/train_shakespeare_char.py", *flags, cwd=self.checkout
            )
            model = restore_model(import_nanogpt(folder / "ckpt.pt", folder / "meta.pkl"))
        loss, _ = mean_loss(model, task.loss, task.validation())
        found = ((when, re.search(r"val loss ([\d.]+)", line)) for when, line in done.lines)
        curve = [(when, float(match[1])) for when, match in found if match]
        return Training(
            loss, done.seconds, done.peak_megabytes, [*curve[:-1], (done.seconds, loss)]
        )

    def stepper(self, corpus: Path) -> Callable[[], object]:
        task = text_task("classic", corpus)
        model = self._model(task.vocab_size, 64)
        optimizer = model.configure_optimizers(0.1, 1e-3, (0.9, 0.99), "cpu")

        def step() -> None:
            _, loss = model(*get_batch(task, int(torch.randint(1000, ())), 1))
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

        return step

    def sampler(self, corpus: Path, length: int) -> Callable[[], object]:
        model = self._model(text_task("classic", corpus).vocab_size, 256).eval()
        return lambda: model.generate(torch.zeros(1, 1, dtype=torch.long), length, 0.8)

    def _model(self, vocab_size: int, block_size: int) -> Any:
        shape = SHAPE | {"block_size": block_size, "vocab_size": vocab_size}
        return self.module.GPT(self.module.GPTConfig(**shape, bias=False))
