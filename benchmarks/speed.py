"""The speed table of docs/benchmarks.md, as ratios to a baseline measured in the same run."""

import argparse
import statistics
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.baselines import Classic, NanoGPT, stepper, text_task
from benchmarks.timing import Training, train
from chargpt.corpus.locations import TINY_SHAKESPEARE, locate
from chargpt.errors import UserError
from chargpt.inference.filters import Sampling
from chargpt.inference.generation import joined, stream_text
from chargpt.model import GPT
from chargpt.monitor.plots import figure
from chargpt.training.hardware import choose_hardware

TARGET_STEPS = 200  # in which speedrun reaches the 1.4697 of nanoGPT's GPU recipe
SEEDS = {"quick": 3, "target": 3, "speedrun": 1, "shakespeare": 1, "thorough": 1, "classic": 1}
ROWS = (*SEEDS, "float32", "steps", "sampling")
SAMPLE_LENGTH, STREAMS = 2000, 32
Baseline = Classic | NanoGPT


def take_turns(
    jobs: dict[str, Callable[[], object]], rounds: int, calls: int = 1
) -> dict[str, float]:
    """Each job's median seconds a call. Taking turns spreads a noisy machine's moods evenly."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            began = time.perf_counter()
            for _ in range(calls):
                job()
            times[name].append((time.perf_counter() - began) / calls)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def time_to_loss(
    baseline: Baseline, corpus: Path, rows: list[str], most_seeds: int
) -> dict[str, Training]:
    plans = {preset: [preset] for preset in SEEDS if preset in rows}
    if "target" in rows:
        plans["target"] = ["speedrun", f"--max-iters={TARGET_STEPS}"]
    if "float32" in rows and choose_hardware("cpu").dtype != torch.float32:
        plans |= {
            f"{preset}, float32": [preset, "--dtype=float32"] for preset in ("quick", "speedrun")
        }
    if not plans:
        return {}

    def show(name: str, runs: list[Training]) -> None:
        seconds = statistics.median(run.seconds for run in runs)
        loss = statistics.median(run.loss for run in runs)
        each = ", ".join(f"{run.loss:.4f} in {run.seconds:.1f} s" for run in runs)
        print(
            f"{name:24} loss {loss:.4f}  {seconds:6.1f} s  {seconds / reference.seconds:5.3f} N  "
            f"{max(run.peak_megabytes for run in runs):4.0f} MB"
            + (f"  ({each})" if runs[1:] else ""),
            flush=True,
        )

    reference = baseline.train(corpus)
    show(baseline.name, [reference])
    results = {baseline.name: reference}
    for name, (preset, *flags) in plans.items():
        seeds = range(1, 1 + min(SEEDS.get(name, 1), most_seeds))
        runs = [train(preset, corpus, "--device=cpu", *flags, f"--seed={s}") for s in seeds]
        show(name, runs)
        results[name] = sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]
    return results


def peak_speed(precision: str) -> float:
    """FLOP/s of the fastest of a few large matrix products."""
    hardware = choose_hardware("cpu", precision)
    square = torch.randn(2048, 2048, dtype=hardware.dtype)
    with hardware.autocast():
        seconds = timeit.repeat(lambda: F.linear(square, square), number=1, repeat=20)
    return 2 * 2048**3 / min(seconds)


def step_times(baseline: Baseline, corpus: Path) -> None:
    jobs = {"baseline": baseline.stepper(corpus)}
    operations, peaks = {}, {}
    for dtype in dict.fromkeys((choose_hardware("cpu").dtype, torch.float32)):
        precision = str(dtype).removeprefix("torch.")
        peak = peak_speed(precision)
        for preset in ("classic", "speedrun", "shakespeare"):
            name = f"{preset}, {precision}"
            jobs[name], peaks[name] = stepper(preset, corpus, dtype=precision), peak
            with FlopCounterMode(display=False) as counter:  # it miscounts depthwise convolutions
                stepper(preset, corpus, dtype="float32", fast_kernels=False, token_shift=False)()
            operations[name] = counter.get_total_flops()
    seconds = take_turns(jobs, rounds=15, calls=8)
    print(f"step of the baseline: {1000 * seconds['baseline']:.1f} ms")
    for name, count in operations.items():
        ratio = (
            f", {seconds['baseline'] / seconds[name]:.2f}x the baseline"
            if "classic" in name
            else ""
        )
        print(
            f"step of {name}: {1000 * seconds[name]:.1f} ms{ratio}, "
            f"{count / seconds[name] / 1e9:.0f} of a peak {peaks[name] / 1e9:.0f} GFLOP/s"
        )


def sampling_speeds(baseline: Baseline, corpus: Path) -> None:
    def sampler(preset: str, streams: int) -> Callable[[], object]:
        task = text_task(preset, corpus, **({"block_size": 256} if preset == "classic" else {}))
        model = task.build_model(task.settings, task.vocabulary).eval()
        assert isinstance(model, GPT)
        return lambda: joined(
            stream_text(model, task.tokenizer, "", SAMPLE_LENGTH, Sampling(), num_samples=streams)
        )

    plans = {f"{p}, {n} at once": (p, n) for p in ("shakespeare", "classic") for n in (1, STREAMS)}
    jobs = {name: sampler(*plan) for name, plan in plans.items()}
    seconds = take_turns({"baseline": baseline.sampler(corpus, SAMPLE_LENGTH)} | jobs, rounds=3)
    print(f"sampling, the baseline: {SAMPLE_LENGTH / seconds['baseline']:,.0f} chars/s")
    for name, (_, streams) in plans.items():
        print(
            f"sampling, {name}: {streams * SAMPLE_LENGTH / seconds[name]:,.0f} chars/s, "
            f"{streams * seconds['baseline'] / seconds[name]:.1f}x the baseline"
        )


def plot(path: Path, title: str, results: dict[str, Training]) -> None:
    with figure(path, 7, 4) as canvas:
        axes = canvas.subplots()
        for name, result in results.items():
            if ", float32" not in name:
                axes.plot(*zip(*result.curve[1:], strict=True), "o-", ms=3, label=name)
        axes.set(title=title, xscale="log", xlabel="seconds since launch", ylabel="validation loss")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.legend(frameon=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--nanogpt", type=Path, metavar="DIR", help="A nanoGPT checkout to use as the baseline.")
    add("--data", default=TINY_SHAKESPEARE, help="A text file. (default: %(default)s)")
    add("--rows", nargs="+", choices=ROWS, default=ROWS, help="(default: all)")
    add("--seeds", type=int, default=3, help="For quick and target. (default: 3)")
    add("--plot", type=Path, metavar="PNG", help="Also draw loss against seconds.")
    arguments = parser.parse_args()
    try:
        corpus = locate(arguments.data).resolve()
    except UserError as error:
        parser.error(str(error))

    baseline = NanoGPT(arguments.nanogpt) if arguments.nanogpt else Classic()
    print(f"{corpus.name} on {choose_hardware('cpu')}, torch {torch.__version__}")
    print(f"N is the whole-process time of the baseline: {baseline.name}", flush=True)
    results = time_to_loss(baseline, corpus, arguments.rows, arguments.seeds)
    if arguments.plot and results:
        plot(arguments.plot, corpus.name, results)
    if "steps" in arguments.rows:
        step_times(baseline, corpus)
    if "sampling" in arguments.rows:
        sampling_speeds(baseline, corpus)


if __name__ == "__main__":
    main()
