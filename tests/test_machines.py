"""Machines as people have them: busy, cold, slow to save, under a quota, or with a GPU."""

import ctypes
import os
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from conftest import BRISK, ROOT, AtStep, flags, python, same_weights, train
from torch.overrides import TorchFunctionMode

import chargpt
from chargpt.monitor.display import Display
from chargpt.options import preset_names
from chargpt.run.assembly import build_train_state
from chargpt.run.auto import Planner
from chargpt.tasks import load_task
from chargpt.tasks.base import Recipe
from chargpt.train import OPTIMIZERS, evaluate, get_batch, get_loss, train_step
from chargpt.training.hardware import Hardware
from chargpt.training.machine import sharing_cores
from chargpt.training.processes import Group

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
PLAYS = (ROOT / "data" / "shakespeare.txt").read_text()[100_000:400_000]
RECIPE = Recipe(OPTIMIZERS, get_batch, get_loss, train_step, evaluate)
GPU = Hardware(torch.device("meta"))  # its tensors have no values, so reading one fails


@pytest.fixture
def linux(monkeypatch):
    """What the kernel's files say: of control groups, and of the main thread's wait for a core."""
    kernel = SimpleNamespace(groups={}, membership="0::/", seconds_waited=lambda: 0)
    main = f"/proc/self/task/{threading.get_native_id()}/schedstat"
    read_bytes, read_text = Path.read_bytes, Path.read_text

    def bytes_of(path):
        if path.name == "schedstat":
            return b"0 %d 0" % (1e9 * kernel.seconds_waited() if str(path) == main else 0)
        if not path.is_relative_to("/sys/fs/cgroup"):
            return read_bytes(path)
        if (name := path.relative_to("/sys/fs/cgroup").as_posix()) not in kernel.groups:
            raise FileNotFoundError(path)
        return f"{kernel.groups[name]}\n".encode()

    def text_of(path, *rest, **options):
        is_membership = path == Path("/proc/self/cgroup")
        return kernel.membership if is_membership else read_text(path, *rest, **options)

    monkeypatch.setattr(Path, "read_bytes", bytes_of)
    monkeypatch.setattr(Path, "read_text", text_of)
    return kernel


@pytest.fixture
def two_threads(monkeypatch):
    """On two cores, for a user who has set nothing about them."""
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1}, raising=False)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def teams(two_threads, monkeypatch):
    """Each team that GNU's OpenMP is asked for. It lasts as long as the thread that asked."""
    asked = []

    def parallel(_function, _data, size, _flags):
        asked.append(SimpleNamespace(size=size, thread=threading.current_thread()))

    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(free=0, GOMP_parallel=parallel))
    return asked


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@linux_only
def test_a_team_is_held_for_just_as_long_as_cores_are_scarce(linux, teams, monkeypatch):
    waits, held = [0, 0.45, 1, 0, 0, 0, 0, 0.3, 1, 1], []  # in each second

    def seconds_waited():
        held.append(any(team.thread.is_alive() for team in teams))
        return sum(waits[: len(held)])

    linux.seconds_waited = seconds_waited
    monkeypatch.setattr(time, "perf_counter", lambda: len(held))
    with sharing_cores():
        wait_for(lambda: len(held) >= len(waits))
    assert held[: len(waits)] == 3 * [False] + 4 * [True] + 2 * [False] + [True]
    assert len(teams) == 2 and not any(team.thread.is_alive() for team in teams)


@linux_only
def test_sleeping_threads_give_the_weights_of_spinning_ones(linux, two_threads):
    openmp = ctypes.CDLL(torch._C.__file__)
    if not hasattr(openmp, "GOMP_parallel") or hasattr(openmp, "kmp_set_blocktime"):
        pytest.skip("this torch has another OpenMP")

    def native_threads():
        pythons = {thread.native_id for thread in threading.enumerate()}
        return set(map(int, os.listdir("/proc/self/task"))) - pythons

    def crowd_the_machine():
        before, linux.seconds_waited = native_threads(), time.perf_counter
        wait_for(lambda: native_threads() - before)

    values = {"n_embd": 64, "block_size": 128, "batch_size": 8, "ngram_rows": 64, "max_iters": 1}
    values |= {"init": "gpt2", "tie_head": True}  # so that the first step moves every weight
    spinning = train(**values, **BRISK)
    assert same_weights(spinning, train(AtStep(0, crowd_the_machine), **values, **BRISK))


@linux_only
def test_a_real_rival_for_a_core_is_noticed(teams):
    cores = psutil.Process().cpu_affinity()
    os.sched_setaffinity(0, cores[:1])  # a child inherits that
    rival = python("-c", "print(flush=True)\nwhile True: pass")
    try:
        rival.stdout.readline()
        deadline = time.monotonic() + 30
        with sharing_cores():
            while not teams and time.monotonic() < deadline:
                pass
        assert teams
    finally:
        os.sched_setaffinity(0, cores)
        rival.kill()
        rival.communicate()


@linux_only
@pytest.mark.parametrize(
    ("cores", "most_threads", "policy", "expected"),
    [
        (2, "max", "", [2]),
        (8, "500", "", [8]),
        (256, "max", "", []),
        (8, "20", "", []),
        (2, "max", "active", []),
    ],
)
def test_no_idle_team_suits_a_large_host_a_tight_container_or_a_users_own_policy(
    linux, teams, monkeypatch, cores, most_threads, policy, expected
):
    looks = []
    linux.groups = {"pids.max": most_threads, "pids.current": 15}
    linux.seconds_waited = lambda: looks.append(1) or 1000 * len(looks)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)))
    monkeypatch.setenv("OMP_WAIT_POLICY", policy)
    before = set(threading.enumerate())
    with sharing_cores():
        wait_for(lambda: len(looks) > 1 or set(threading.enumerate()) <= before)
    assert [team.size for team in teams] == expected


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
    linux, two_threads, monkeypatch, limits, own, expected
):
    linux.groups, linux.membership = limits, "1:cpu:/\n0::/\n"
    monkeypatch.setenv("OMP_NUM_THREADS", own)
    with sharing_cores():
        assert torch.get_num_threads() == expected


@pytest.mark.parametrize(
    ("membership", "file"),
    [
        ("0::/jobs/7/step", "jobs/7/memory.max"),
        ("4:memory:/docker/a", "memory/memory.limit_in_bytes"),
    ],
)
def test_a_containers_memory_limit_is_found_at_any_level(cli, linux, membership, file):
    linux.groups = {file: 300_000_000, "jobs/7/step/memory.max": "max"}
    linux.membership = f"1:cpu:/x\n{membership}\n"
    cli("train", *flags(n_embd=1024, device="cpu")).refused("memory", "0.3 GB")


class AtTheStart(Display):
    def begin(self, folder, baselines):
        raise SystemExit(folder)


def test_a_cold_start_does_not_change_the_plan(clock):
    Path("plays.txt").write_text(PLAYS)
    values = {"data": "plays.txt", "init_from": "none", "n_embd": 8, "batch_size": 2}
    settings = chargpt.load_settings("auto", **values, device="cpu", dtype="float32")

    def planned(*first_steps):
        slow = iter(first_steps)
        clock.step = lambda now: next(slow, 0.1)
        with pytest.raises(SystemExit) as stop:
            chargpt.train.run(settings, display=AtTheStart())
        return chargpt.Run(stop.value.code).settings

    warm, cold, slow = planned(), planned(2, 2), planned(*[2] * 99)
    assert (cold.n_layer, cold.block_size) == (warm.n_layer, warm.block_size)
    assert (slow.n_layer, slow.block_size) != (warm.n_layer, warm.block_size)
    assert cold.max_iters == pytest.approx(warm.max_iters, rel=0.05)


def test_a_budget_allows_for_slow_steps_saves_and_scoring(cli, clock, monkeypatch):
    replace = os.replace

    def on_a_slow_disk(source, target):
        clock.now += 6 * str(target).endswith(".safetensors")
        replace(source, target)

    clock.step = lambda now: 5
    monkeypatch.setattr(os, "replace", on_a_slow_disk)
    assert cli("train", *flags(max_iters=None, max_minutes=3, **BRISK)).status == 0
    assert 155 < clock.now <= 180


@pytest.mark.parametrize(
    ("free_up_to", "minutes", "factor"), [(2, 0.02, 2), (1, 0.02, 1), (2, 600, 1)]
)
def test_a_gpu_gets_a_larger_batch_while_that_is_free_and_time_is_short(
    clock, free_up_to, minutes, factor
):
    values = {"data": "builtin:shakespeare", "init_from": "none", "max_minutes": minutes}
    settings = chargpt.load_settings("auto", **values, n_layer=1, n_embd=8)

    def step(state, batch, *_):
        clock.now += 0.01 * max(1, len(batch[0]) / free_up_to)
        return torch.zeros(())

    def batch_size(hardware):
        planner = Planner(RECIPE._replace(train_step=step), hardware, Group(), clock.now)
        return planner.plan(settings, None, Display())[0].settings.batch_size

    assert batch_size(GPU) == factor * batch_size(Hardware())


class NoWaiting(TorchFunctionMode):
    """On the meta device a read fails by itself. This catches a blocking copy to it."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        from_the_host = name in ("tensor", "new_tensor", "as_tensor")
        assert not (from_the_host and result.is_meta), f"{name} makes a step wait for the device"
        return result


@pytest.mark.parametrize("preset", sorted(set(preset_names()) - {"auto", "finetune"}))
def test_nothing_in_a_step_waits_for_the_device(preset):
    data = {"pairs": "pairs.tsv", "points": []}.get(chargpt.load_settings(preset).task, "text.txt")
    Path("pairs.tsv").write_text("".join(f"{n}\t{n**2}\n" for n in range(20)))
    if preset == "addition":
        Path("text.txt").write_text("".join(f"{n}+1={n + 1}\n" for n in range(20)))
    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 16, "block_size": 64, "batch_size": 2}
    task = load_task(chargpt.load_settings(preset, data=data, **sizes))
    state, (batch_of, loss_of) = (
        build_train_state(task, RECIPE, GPU, Group()),
        task.objective(RECIPE),
    )
    with NoWaiting():
        assert train_step(state, batch_of(task, 0, 0.0), loss_of, 1.0).is_meta


def test_a_step_that_waits_is_caught():
    with pytest.raises(AssertionError, match="new_tensor"), NoWaiting():
        torch.ones(1, device="meta").new_tensor([1, 2])
