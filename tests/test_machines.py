"""Machines as people have them: busy, cold, slow to save, under a quota, or with a GPU."""

import os
import sys
import threading
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from chargpt.run.rehearsal import Rehearsal
from conftest import ROOT, flags, python, same_weights, train
from torch.overrides import TorchFunctionMode

import chargpt
from chargpt import files
from chargpt.monitor.display import Display
from chargpt.options import config_settings, preset_names
from chargpt.run import auto as material
from chargpt.run import auto as planning
from chargpt.run import auto_rule as rule
from chargpt.run import placement, recorder, start
from chargpt.run.assembly import build_trainer
from chargpt.run.progress import RunState
from chargpt.tasks import load_task
from chargpt.training import machine as cgroups
from chargpt.training import machine as threads
from chargpt.training.hardware import Hardware
from chargpt.training.optimizers import Optimizer
from chargpt.training.processes import Group

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
PLAYS = (ROOT / "data" / "shakespeare.txt").read_text()[100_000:400_000]
AUTO = ("train", "--config=auto", "--device=cpu", "--dtype=float32", "--data=plays.txt")


@pytest.fixture
def two_threads(monkeypatch):
    for name in (*threads.OWN_COUNT, *threads.OWN_WAITING):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(threads, "_cores", lambda: 2)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_a_team_is_held_for_just_as_long_as_cores_are_scarce(monkeypatch):
    teams, held = [], []

    def shares(_):
        for share in (0.0, 0.15, 0.5, 0.15, 0.05, 0.15, 0.9, 0.9):
            held.append(any(team.is_alive() for team in teams))
            yield share

    monkeypatch.setattr(threads, "_waiting_shares", shares)
    threads._watch(lambda: teams.append(threading.current_thread()), threading.Event())
    assert held == [False, False, False, True, True, False, False, True]
    assert not any(team.is_alive() for team in teams)


@linux_only
def test_sleeping_threads_give_the_weights_of_spinning_ones(two_threads, monkeypatch):
    shape = {"n_embd": 64, "block_size": 128, "batch_size": 8, "ngram_rows": 64}
    monkeypatch.setattr(threads, "CROWDED", 2)
    train(out_dir="spinning", **shape)
    started, start_team = [], threads._team_starter()
    if not start_team:
        pytest.skip("this torch has another OpenMP")

    def noted():
        before = set(os.listdir(threads.THREADS))
        start_team()
        started.append(set(os.listdir(threads.THREADS)) - before)

    monkeypatch.setattr(threads, "_team_starter", lambda: noted)
    for name, value in {"CROWDED": -1, "CLEAR": -1, "LOOK_EVERY": 0.001}.items():
        monkeypatch.setattr(threads, name, value)
    train(out_dir="sleeping", **shape)
    assert len(started) == 1 and started[0] and same_weights("spinning", "sleeping")


@linux_only
def test_waiting_for_a_core_is_counted():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])  # a child inherits that
    rival = python("-c", "print(flush=True)\nwhile True: pass")
    try:
        rival.stdout.readline()
        own = str(threading.get_native_id())
        before, began = threads._seconds_waited()[own], time.thread_time()
        while time.thread_time() - began < 0.1:
            pass
        assert threads._seconds_waited()[own] > before
    finally:
        os.sched_setaffinity(0, cores)
        rival.kill()
        rival.communicate()


@pytest.mark.parametrize(
    ("cores", "most_threads", "expected"),
    [(2, "max", [2]), (8, "500", [8]), (256, "max", []), (8, "20", [])],
)
def test_no_idle_team_is_sized_by_a_large_host_or_passes_a_containers_limit(
    two_threads, monkeypatch, cores, most_threads, expected
):
    teams = []
    openmp = SimpleNamespace(free=None, GOMP_parallel=lambda _, __, size, ___: teams.append(size))
    monkeypatch.setattr(threads, "ctypes", SimpleNamespace(CDLL=lambda _: openmp))
    monkeypatch.setattr(threads, "THREADS", Path())
    monkeypatch.setattr(threads, "_cores", lambda: cores)
    monkeypatch.setattr(threads, "_waiting_shares", lambda _: iter([0.9]))
    files.write_atomically(Path("groups/pids.max"), f"{most_threads}\n")
    files.write_atomically(Path("groups/pids.current"), "15\n")
    monkeypatch.setattr(cgroups, "ROOT", Path("groups"))
    with threads.sharing_cores():
        pass
    assert teams == expected


def test_a_users_own_way_of_waiting_is_left_alone(two_threads, monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "active")
    before = threading.active_count()
    with threads.sharing_cores():
        assert threading.active_count() == before


@pytest.mark.parametrize(
    ("limits", "own", "expected"),
    [
        ({"cpu.max": "100000 100000"}, "", 1),
        ({"cpu/cpu.cfs_quota_us": "20000", "cpu/cpu.cfs_period_us": "100000"}, "", 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, "", 2),
        ({"cpu.max": "max 100000"}, "", 2),
        ({"cpu.max": "800000 100000"}, "", 2),
        ({"cpu.max": "100000 100000"}, "2", 2),
    ],
)
def test_a_quota_sets_the_threads_unless_the_user_has(
    two_threads, monkeypatch, limits, own, expected
):
    for name, content in limits.items():
        files.write_atomically(Path("groups", name), content + "\n")
    Path("membership").write_text("1:cpu:/\n0::/\n")
    monkeypatch.setattr(cgroups, "ROOT", Path("groups"))
    monkeypatch.setattr(cgroups, "MEMBERSHIP", Path("membership"))
    monkeypatch.setenv("OMP_NUM_THREADS", own)
    threads.keep_to_quota()
    assert torch.get_num_threads() == expected


def planned(cli, *words):
    """The plan of a run that is stopped as soon as it has one."""
    Path("plays.txt").write_text(PLAYS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(start, "leaving_out_copies", lambda task, _: sys.exit(task.settings))
        with pytest.raises(SystemExit) as stop:
            cli(*AUTO, *words)
    return stop.value.code


def test_a_cold_start_does_not_change_the_plan(cli, clock):
    clock.step = lambda now: 0.1
    warm = planned(cli, "--max-minutes=3")
    slow = iter([2.0, 2.0])
    clock.step = lambda now: next(slow, 0.1)
    cold = planned(cli, "--max-minutes=3")
    assert (cold.n_layer, cold.n_embd) == (warm.n_layer, warm.n_embd)
    assert cold.max_iters == pytest.approx(warm.max_iters, rel=0.05)


def test_a_budget_allows_for_slow_steps_saves_and_scoring(cli, clock, monkeypatch):
    def slowed(function, seconds):
        def slow(*arguments):
            clock.now += seconds
            return function(*arguments)

        return slow

    clock.step = lambda now: 5
    monkeypatch.setattr(recorder, "save_checkpoint", slowed(recorder.save_checkpoint, 6))
    assert cli("train", *flags(max_iters=None, max_minutes=5, eval_interval=0)).status == 0
    assert 275 < clock.now <= 300


@pytest.mark.parametrize(
    ("free_up_to", "minutes", "factor"), [(4, 0.2, 2), (1, 0.2, 1), (4, 600, 1)]
)
def test_a_gpu_gets_a_larger_batch_while_that_is_free_and_time_is_short(
    free_up_to, minutes, factor
):
    Path("plays.txt").write_text(PLAYS * 2)
    task = material.read_corpus(config_settings("auto", data="plays.txt"), {})

    def step_seconds(trial):
        return 0.01 * max(1, trial.settings.batch_size / (12 * free_up_to))

    plan = partial(planning._plan, task, rule.text_of(task), step_seconds, 1, 60 * minutes)
    cpu, gpu = plan(on_gpu=False).settings, plan(on_gpu=True).settings
    assert gpu.batch_size == factor * cpu.batch_size


class NoWaiting(TorchFunctionMode):
    """On the meta device a read fails by itself. This catches a blocking copy to it."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        from_the_host = name in ("tensor", "new_tensor", "as_tensor")
        assert not (from_the_host and result.is_meta), f"{name} makes a step wait for the device"
        return result


@pytest.mark.parametrize("preset", sorted(set(preset_names()) - {"auto", "finetune"}))
def test_nothing_in_a_step_waits_for_the_device(preset, monkeypatch):
    data = {"pairs": "builtin:dates", "points": []}.get(config_settings(preset).task, "text.txt")
    settings = config_settings(preset, data=data, n_layer=2, batch_size=2)
    task, steps = load_task(settings), []
    trainer = build_trainer(task, None, Hardware(torch.device("meta")), Group(), Optimizer)

    class Steps(Rehearsal):
        def steps(self):
            for step in range(2):
                with NoWaiting():
                    yield step
                steps.append(step)

    keeper = recorder.Recorder(Path("."), task, trainer, None)
    chargpt.train.train(Steps(task, trainer, RunState(""), keeper, Display(), 0))
    assert steps == [0, 1]


def test_a_step_that_waits_is_caught():
    with pytest.raises(AssertionError, match="new_tensor"), NoWaiting():
        torch.ones(1, device="meta").new_tensor([1, 2])


@pytest.mark.parametrize(("gpu_seconds", "winner"), [(0.01, "mps"), (0.03, "cpu")])
def test_apples_gpu_is_timed_against_the_cpu_once(cli, monkeypatch, gpu_seconds, winner):
    chosen = []

    def build(task, parent, hardware, *rest):
        chosen.append(hardware.device.type)
        return build_trainer(task, parent, replace(hardware, device=torch.device("cpu")), *rest)

    def step_seconds(loop, make_optimizer, task, hardware):
        return gpu_seconds if hardware.device.type == "mps" else 0.02

    monkeypatch.setattr(start, "choose_hardware", lambda *_: Hardware(torch.device("mps")))
    monkeypatch.setattr(start, "build_trainer", build)
    monkeypatch.setattr(start, "time_a_step", step_seconds)
    said = cli("train", *flags(device="auto")).err
    assert f"ms on mps and 20 ms on cpu, so this run takes {winner}" in said
    gpu_seconds = 0.04 - gpu_seconds
    assert "this run takes" not in cli("train", "--resume", "--max-iters=8").err
    assert "this run takes" not in cli("train", *flags(device="mps")).err
    assert chosen == [winner, winner, "mps"]


@pytest.mark.parametrize(("copy_seconds", "copies"), [(1, 4), (3, 2)])
def test_samples_are_drawn_where_that_is_faster(clock, caplog, copy_seconds, copies):
    model, drawn = torch.nn.Linear(1, 1), []

    def draw(used):
        clock.now += 9 if not drawn else 2 if used is model else copy_seconds
        drawn.append(used)
        return "text"

    sampler = placement.Sampler(model, draw, on_gpu=True)
    assert [sampler() for _ in range(6)] == ["text"] * 6
    assert sum(used is not model for used in drawn) == copies
    assert caplog.text.count("drawn on the CPU") == (copy_seconds < 2)
