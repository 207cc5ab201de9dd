"""What each technique of the fast form is worth: the loss and the step time without it."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.baselines import stepper
from benchmarks.speed import take_turns
from benchmarks.timing import train
from chargpt.corpus.locations import SHAKESPEARE, locate
from chargpt.training.cpu_kernels import SUBSTITUTES

WITHOUT: dict[str, dict[str, Any]] = {
    "nothing": {},
    "token shift": {"token_shift": False},
    "n-gram tables": {"ngram_rows": 0},
    "wide tables": {"wide_ngrams": False},
    "word tables": {"word_rows": 0},
    "copying": {"copying": False},
    "long context": {"block_size": 256, "attention_window": 0},
    "Muon": {"optimizer": "adamw"},
    "rotary positions": {"position": "learned"},
    "query-key norm": {"qk_norm": False},
    "RMSNorm": {"norm": "layer"},
    "SwiGLU": {"activation": "gelu", "ffn_ratio": 3.0},
    "zero start": {"init": "gpt2"},
    "faster embeddings": {"embedding_lr_scale": 1.0},
    "skipping attention": {"attention_every": 1},
}


def step_without(step: Callable[[], object], operation: Any) -> None:
    substitute = SUBSTITUTES.pop(operation)
    step()
    SUBSTITUTES[operation] = substitute


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("losses", "times", "kernels", "activations"))
    parser.add_argument("--data", default=SHAKESPEARE)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--config", default="shakespeare", help="The preset, for kernels.")
    parser.add_argument("--without", nargs="+", choices=WITHOUT, default=WITHOUT, help="Rows.")
    arguments = parser.parse_args()
    rows = {name: WITHOUT[name] for name in arguments.without}
    corpus: Path = locate(arguments.data).resolve()

    if arguments.part == "losses":
        for name, changes in rows.items():
            values = changes | {
                "max_iters": arguments.steps,
                "dtype": arguments.dtype,
                "eval_interval": 0,
            }
            flags = [f"--{key}={value}" for key, value in values.items()] + ["--sample-tokens=0"]
            seeds = range(1, arguments.seeds + 1)
            losses = [train("speedrun", corpus, *flags, f"--seed={seed}").loss for seed in seeds]
            each = ", ".join(f"{loss:.4f}" for loss in losses)
            print(f"without {name:20} loss {statistics.mean(losses):.4f} ({each})", flush=True)
        return
    jobs: dict[str, Callable[[], object]]
    if arguments.part == "times":
        jobs = {
            name: stepper("speedrun", corpus, dtype=arguments.dtype, **changes)
            for name, changes in rows.items()
        }
    elif arguments.part == "activations":
        widths = {"relu": 192, "gelu": 192, "relu2": 192, "swiglu": 128}  # equal parameters
        jobs = {
            name: stepper("quick", corpus, dtype=arguments.dtype, activation=name, ffn_dim=width)
            for name, width in widths.items()
        }
    else:
        step = stepper(arguments.config, corpus, dtype=arguments.dtype)
        jobs = {"nothing": step} | {
            op.__name__: partial(step_without, step, op) for op in SUBSTITUTES
        }
        jobs["all"] = stepper(arguments.config, corpus, dtype=arguments.dtype, fast_kernels=False)
    seconds = take_turns(jobs, rounds=25, calls=2)
    first, preposition = next(iter(seconds.values())), "with" if "relu" in jobs else "without"
    for name, taken in seconds.items():
        print(f"{preposition} {name:30} a step takes {taken / first:.2f}x as long")


if __name__ == "__main__":
    main()
