"""Windows, macOS and GPUs, simulated."""

import contextlib
import ctypes
import errno
import gc
import io
import os
import platform
import re
import runpy
import shutil
import signal
import ssl
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT, AtStep, flags, posix_only, python, random_checkpoint, train

import chargpt
from chargpt import UserError
from chargpt.cli import command_line, launch
from chargpt.commands import sample
from chargpt.errors import Interrupted, RunError
from chargpt.files import write_atomically
from chargpt.ownership import VOCABULARY
from chargpt.storage.checkpoint import load_checkpoint
from chargpt.storage.folders import is_locked
from chargpt.training.hardware import CPU, choose_device, trial_fault

ONE_STEP = {"n_layer": 1, "sample_tokens": 0, "max_iters": 1}
SAMPLE = "sample", "--checkpoint=random.safetensors", "--max-new-tokens=0"


@pytest.fixture
def on(monkeypatch):
    """Sets the platform. Import first what the test needs, or that would keep to it."""

    def set_platform(name):
        monkeypatch.setattr(sys, "platform", name)
        monkeypatch.setattr(shutil, "which", lambda _: None)  # which would call Windows itself

    return set_platform


@pytest.mark.parametrize(
    ("word", "quoted"),
    [
        (r"C:\runs\红楼-2", r"C:\runs\红楼-2"),
        (r"C:\My Runs\a", r'"C:\My Runs\a"'),
        ("it's", '"it\'s"'),
        ("a&b", '"a&b"'),
        ("n=1,m=2", '"n=1,m=2"'),
        ("My Runs\\", '"My Runs\\\\"'),
    ],
)
def test_printed_commands_are_quoted_for_cmd_and_powershell(on, word, quoted):
    on("win32")
    line = command_line("report", word)
    assert line.startswith("python ") and line.endswith(f" report {quoted}")


def test_a_printed_command_works_from_any_folder(cli):
    out = cli("train", *flags(out_dir="my run & more", **ONE_STEP)).out
    line = re.search("python( .* report .*)", out)[1]
    assert subprocess.run(f'"{sys.executable}"{line}', shell=True).returncode == 0
    assert Path("my run & more/report.html").exists()


def test_printed_commands_name_an_environment_that_is_not_active(monkeypatch):
    monkeypatch.setattr(sys, "executable", str(Path.cwd() / "env" / "python"))
    assert command_line("sample").startswith(str(Path("env", "python")))


def test_a_save_waits_for_whoever_holds_the_file(monkeypatch):
    refusals, replace = [3], os.replace

    def held(source, target):
        refusals[0] -= 1
        if refusals[0] >= 0:
            raise PermissionError(13, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", held)
    monkeypatch.setattr(time, "sleep", lambda _: None)
    write_atomically(Path("saved"), "new")
    refusals[0] = 99
    with pytest.raises(RunError, match="saved.*open"):
        write_atomically(Path("saved"), "newer")
    assert Path("saved").read_text() == "new" and not list(Path().glob(".*.tmp"))


def test_memory_is_known_without_sysconf(cli, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=200_000_000))
    cli("train", *flags(n_embd=1024, device="cpu")).refused("memory", "0.2 GB")


def test_running_out_of_memory_on_windows_is_explained(cli, monkeypatch):
    def exhausted(*_, **__):
        raise RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes.")

    monkeypatch.setattr(torch.autograd, "backward", exhausted)
    result = cli("train", *flags(**ONE_STEP))
    assert result.status == 1 and "memory" in result.err and "batch" in result.err


def test_redirected_samples_are_utf8_whatever_the_code_page(monkeypatch):
    random_checkpoint()
    typed, shown = io.BytesIO("红楼\n".encode()), io.BytesIO()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdin", io.TextIOWrapper(typed, "cp1252"))
        patch.setattr(sys, "stdout", io.TextIOWrapper(shown, "cp1252"))
        patch.setattr(sys, "argv", [*SAMPLE, "--interactive"])
        patch.setattr(gc, "freeze", lambda: None)  # this process goes on
        with pytest.raises(SystemExit, match="^0$"):
            launch(sample.main)
        assert shown.getvalue().decode().strip() == "红楼"


def test_the_prompt_names_the_key_that_ends_it(cli, on, monkeypatch):
    random_checkpoint()
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    for name, key in (("linux", "Ctrl-D"), ("win32", "Ctrl-Z")):
        on(name)
        result = cli(*SAMPLE, "--interactive")
        assert result.status == 0 and key in result.err


def test_closing_a_windows_console_saves_before_its_handler_returns(on, monkeypatch):
    train(**ONE_STEP)  # for its imports
    handlers, saved_at = [], []
    kernel32 = SimpleNamespace(SetConsoleCtrlHandler=lambda f, add: handlers.append((f, add)))
    monkeypatch.setattr(ctypes, "WINFUNCTYPE", ctypes.CFUNCTYPE, raising=False)
    monkeypatch.setattr(ctypes, "windll", SimpleNamespace(kernel32=kernel32), raising=False)
    on("win32")

    def close():  # Windows calls the handler on a thread of its own, and then ends the process
        assert not handlers[0][0](0) and handlers[0][0](2)
        saved_at.append(load_checkpoint(Path("run/last.safetensors")).state["step"])

    closing = threading.Thread(target=close)
    with pytest.raises(Interrupted):
        train(AtStep(10, closing.start), out_dir="run", **ONE_STEP | {"max_iters": 100_000})
    closing.join()
    assert saved_at[0] >= 10
    assert [add for _, add in handlers] == [True, False]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_failed_download_on_a_mac_mentions_the_certificates(cli, on, monkeypatch):
    def refuse(*_, **__):
        raise ssl.SSLCertVerificationError(1, "[SSL: CERTIFICATE_VERIFY_FAILED] verify failed")

    monkeypatch.setattr(urllib.request, "urlopen", refuse)
    for name in ("linux", "darwin"):
        on(name)
        (result := cli("data", "builtin:tinyshakespeare")).refused("CERTIFICATE_VERIFY_FAILED")
        assert ("Install Certificates" in result.err) == (name == "darwin")


@pytest.fixture
def card(monkeypatch):
    """One CUDA card. What is sent to it stays on the CPU, and is spoilt if it miscounts."""
    card, to = SimpleNamespace(capability=(8, 6), miscounts=False), torch.Tensor.to
    answers = {
        "is_available": lambda: True,
        "is_bf16_supported": lambda *_, **__: True,
        "device_count": lambda: 1,
        "get_arch_list": lambda: ["sm_75", "sm_80", "sm_100", "compute_120"],
        "get_device_capability": lambda *_: card.capability,
        "get_device_name": lambda *_: "A card",
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)

    def send(tensor, *where, **options):
        if where and str(where[0]).startswith("cuda"):
            return tensor.flip(0) if card.miscounts else tensor
        return to(tensor, *where, **options)

    monkeypatch.setattr(torch.Tensor, "to", send)
    return card


def test_auto_leaves_a_card_that_is_too_old_or_fails_its_trial(card, caplog):
    assert choose_device().type == "cuda"
    card.miscounts = True
    assert choose_device().type == "cpu" and "trial" in caplog.text
    assert choose_device("cuda").type == "cuda"
    card.miscounts, card.capability = False, (6, 1)
    assert choose_device().type == "cpu" and "6.1" in caplog.text and "7.5" in caplog.text
    with pytest.raises(UserError, match=r"6\.1.*--device cpu"):
        choose_device("cuda")


def test_two_processes_with_one_card_both_take_the_cpu(card, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("LOCAL_RANK", rank)
        assert choose_device().type == "cpu"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_trial_passes_a_sound_device_and_leaves_the_random_state(dtype):
    before = torch.get_rng_state()
    assert trial_fault(CPU, dtype) is None
    assert torch.equal(before, torch.get_rng_state())


def test_the_trial_finds_a_leaking_mask_a_wrong_gradient_and_a_crash(monkeypatch):
    assert "meta" in trial_fault(torch.device("meta"))
    sound = F.scaled_dot_product_attention

    def leaking(query, key, value):  # as in pytorch issue 195910: a mask for each four queries
        places = torch.arange(query.size(2))
        return sound(query, key, value, places <= (places | 3)[:, None])

    def wrong_backward(query, key, value):
        return sound(query.detach(), key, value, is_causal=True)

    for fault in (leaking, wrong_backward):

        def kernel(*tensors, fault=fault, **options):
            faulty = torch.is_autocast_enabled("cpu") and options.get("is_causal")
            return fault(*tensors) if faulty else sound(*tensors, **options)

        monkeypatch.setattr(F, "scaled_dot_product_attention", kernel)
        assert "results" in trial_fault(CPU, torch.bfloat16)


def test_logits_are_never_moved_and_cast_in_one_call():
    class OnMps(torch.Tensor):
        def to(self, *arguments):
            return torch.zeros(self.shape) if len(arguments) > 1 else super().to(*arguments)

    random_checkpoint()
    lm = chargpt.load("random.safetensors", dtype=torch.float16)
    expected = lm.generate("the", 4, temperature=0)
    lm.model.register_forward_hook(lambda _, __, logits: logits.as_subclass(OnMps))
    assert lm.generate("the", 4, temperature=0) == expected != lm.tokenizer.decode([0] * 4)


def test_the_pointwise_model_trains_without_reading_from_its_device():
    """A tensor on the meta device has no values, so reading one raises an error."""
    model = chargpt.TokenTransformer(3, 8, 3, heads=2).to("meta")
    points, valid = torch.empty(2, 5, 3, device="meta"), torch.ones(2, 5, device="meta").bool()
    assert model(points, valid).shape == (2, 5, 3)
    with pytest.raises((NotImplementedError, RuntimeError)):
        model.eval()(points, valid)


@pytest.fixture
def setup(on, monkeypatch):
    """quickstart.py in this folder. It records the commands that it would run."""
    commands, venv = [], Path(".venv").resolve()
    shutil.copy(ROOT / "quickstart.py", ".")
    Path("requirements.txt").write_text("torch==2.13.0\nnumpy\n")
    machine = SimpleNamespace(commands=commands, pythons={sys.executable}, pip_fails=False)
    machine.gpu, machine.cpu_build_at, machine.installed_from = True, None, []
    on("linux")
    exists = os.path.exists
    monkeypatch.setattr(
        os.path, "exists", lambda path: machine.gpu if "nvidia" in str(path) else exists(path)
    )

    def finds_cpu_build(command):
        index = command[-1] if "--index-url" in command else "mirror"
        machine.installed_from += [index] if index == machine.cpu_build_at else []
        return index == machine.cpu_build_at

    def run(command, **_):
        if "torch==2.13.0+cpu" in command:
            return SimpleNamespace(returncode=not finds_cpu_build(command))
        return SimpleNamespace(returncode=command[0] not in machine.pythons)

    def call(command):
        if "torch==2.13.0+cpu" in command:
            return not finds_cpu_build(command)
        commands.append(command)
        if "venv" in command:
            (venv / "bin").mkdir(parents=True)
            (venv / "bin" / "pip").touch()
            machine.pythons.add(str(venv / "bin" / "python"))
        return machine.pip_fails and "pip" in command

    monkeypatch.setattr(subprocess, "call", call)
    monkeypatch.setattr(subprocess, "run", run)
    return machine


def quickstart(*words):
    runpy.run_path("quickstart.py")["main"](list(words))


def test_setting_up_replaces_a_broken_environment_and_repeats_only_what_failed(setup):
    Path(".venv").mkdir()
    Path(".venv/mine").touch()
    setup.pip_fails = True
    with pytest.raises(SystemExit, match="pip"):
        quickstart("install")
    setup.pip_fails = False
    quickstart("install"), quickstart("install")
    assert [command[2] for command in setup.commands] == ["venv", "pip", "pip"]
    assert Path(".venv-unusable-1/mine").exists()


@pytest.mark.parametrize("index", ["mirror", "https://download.pytorch.org/whl/cpu"])
def test_linux_without_a_gpu_gets_the_cpu_build(setup, capsys, index):
    setup.gpu, setup.cpu_build_at = False, index
    quickstart("install")
    assert setup.installed_from == [index] and "gigabytes" not in capsys.readouterr().out
    assert setup.commands[-1][-2:] == ["torch==2.13.0", "numpy"]  # which the CPU build satisfies


@pytest.mark.parametrize(("gpu", "cpu_build_at"), [(True, "mirror"), (False, None)])
def test_the_cuda_build_is_announced_before_it_is_installed(setup, capsys, gpu, cpu_build_at):
    setup.gpu, setup.cpu_build_at, setup.pip_fails = gpu, cpu_build_at, True
    with pytest.raises(SystemExit):
        quickstart("install")
    assert "gigabytes" in capsys.readouterr().out and not setup.installed_from
    assert "torch==2.13.0" in setup.commands[-1]


@pytest.mark.parametrize("build", ["2.13.0", "2.13.0+rocm7.1"])
def test_an_installed_build_of_torch_stays(setup, capsys, build):
    quickstart("install")
    capsys.readouterr()
    Path("requirements.txt").write_text("torch==2.13.0\nnumpy\ntqdm\n")
    Path(f".venv/lib/python3.11/site-packages/torch-{build}.dist-info").mkdir(parents=True)
    setup.gpu, setup.cpu_build_at = False, "mirror"
    quickstart("install")
    assert setup.commands[-1][-1] == "tqdm"
    assert not setup.installed_from and not capsys.readouterr().out


def test_git_ignores_what_the_docs_export_into_the_checkout():
    docs = "".join(
        page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    )
    exports = set(re.findall(r"chargpt (?:export|import|report) .*--out (\S+)", docs))
    written = [name if "." in name else f"{name}/config.json" for name in sorted(exports)]
    written += [f"model.bin{VOCABULARY}", "checkpoints/quick/report.html"]
    subprocess.run(["git", "init", "-q"], check=True)
    shutil.copy(ROOT / ".gitignore", ".")
    asked = ["git", "check-ignore", *written, "chargpt/page/web/page.html"]
    assert subprocess.check_output(asked, text=True).split() == written and "model.html" in written


def test_an_old_python_finds_a_newer_one_or_says_what_is_missing(setup):
    setup.pythons = set()
    with pytest.raises(SystemExit, match="3.11"):
        quickstart("install")
    assert not setup.commands and not Path(".venv").exists()
    setup.pythons = {"python3.12"}
    quickstart("install")
    assert setup.commands[0][0] == "python3.12"


def test_an_intel_mac_is_told_at_once_and_macos_13_gets_a_torch_that_fits(setup, on, monkeypatch):
    on("darwin")
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    with pytest.raises(SystemExit, match="Intel"):
        quickstart()
    assert not setup.commands
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    for darwin, wanted in (("22.6.0", "torch==2.11.0"), ("23.1.0", "torch==2.13.0")):
        monkeypatch.setattr(platform, "release", lambda darwin=darwin: darwin)
        quickstart("install")
        assert setup.commands[-1][-2:] == [wanted, "numpy"]


def test_a_closed_pipe_on_windows_is_no_error(cli, on):
    class Closed(io.StringIO):
        def write(self, _):
            raise OSError(errno.EINVAL, "Invalid argument")

        def fileno(self):
            return sink.fileno()

    random_checkpoint()
    with open("sink", "w") as sink, contextlib.redirect_stdout(Closed()):
        for name, status in (("linux", 1), ("win32", 0)):
            on(name)
            assert cli(*SAMPLE, "--prompt=the").status == status


def test_a_refused_run_lets_go_of_its_lock_before_it_tidies_up(monkeypatch):
    unlink = Path.unlink

    def as_on_windows(path, missing_ok=False):
        if path.name == ".lock" and is_locked(path.parent):
            raise PermissionError(13, "The file is being used by another process")
        unlink(path, missing_ok)

    monkeypatch.setattr(Path, "unlink", as_on_windows)
    with pytest.raises(UserError, match="absent"):
        train(out_dir="run", data="absent")
    assert not Path("run").exists()


def test_macos_is_asked_to_flush_the_drive(on, monkeypatch):
    asked = []
    fcntl = SimpleNamespace(F_FULLFSYNC=51, fcntl=lambda _, request: asked.append(request))
    monkeypatch.setitem(sys.modules, "fcntl", fcntl)
    on("darwin")
    write_atomically(Path("saved"), "new")
    assert asked == [51, 51]  # the file, and then its folder


def test_a_gpu_whose_driver_is_too_old_is_refused_in_words(card, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match="driver"):
        choose_device("cuda")


def test_auto_says_why_it_leaves_a_gpu_that_torch_cannot_use(card, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert choose_device().type == "cpu" and "too old" in caplog.text
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    for program in ("/usr/bin/nvidia-smi", None):
        caplog.clear()
        monkeypatch.setattr(shutil, "which", lambda _, program=program: program)
        assert choose_device().type == "cpu"
        assert ("without CUDA" in caplog.text) == bool(program)


def test_adamw_counts_its_steps_past_256_in_bfloat16_and_skips_an_overflow_on_mps():
    model = torch.nn.Linear(1, 1, bias=False).bfloat16()
    optimizer = chargpt.Trainer(model, F.mse_loss, print).optimizer
    model.weight.grad = torch.ones_like(model.weight)
    for _ in range(260):
        optimizer.step()
    optimizer.found_inf = SimpleNamespace(is_mps=True)  # which is true, and is no tensor to pass on
    optimizer.step()
    assert optimizer.state_dict()["weight/step"] == 260


@posix_only
def test_a_signal_to_quickstart_reaches_the_run():
    shutil.copy(ROOT / "quickstart.py", ".")
    Path("requirements.txt").write_text("torch==2.13.0\n")
    Path("train.py").write_text(
        "import signal, sys, time\nsignal.signal(15, lambda *_: sys.exit(143))\n"
        "print('ready', flush=True)\ntime.sleep(20)"
    )
    Path(".venv/bin").mkdir(parents=True)
    Path(".venv/bin/pip").touch()
    script = Path(".venv/bin/python")  # it runs a file, and only pretends to run pip
    script.write_text(f'#!/bin/sh\ncase "$1" in -*) exit 0;; esac\nexec "{sys.executable}" "$@"\n')
    script.chmod(0o700)
    process = python("quickstart.py", "--config=quick")
    assert b"ready\n" in process.stdout
    process.terminate()
    assert process.wait(10) == 143


def test_sampling_leaves_a_gpus_random_numbers_as_they_were(monkeypatch):
    random_checkpoint()
    lm, states = chargpt.load("random.safetensors"), ["the user's"]
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda: states[-1])
    for name in ("set_rng_state", "manual_seed", "manual_seed_all"):
        monkeypatch.setattr(torch.cuda, name, states.append)
    lm.generate("a", 2)
    assert len(states) > 1 and states[-1] == "the user's"
