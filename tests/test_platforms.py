"""Windows, macOS and GPUs, simulated."""

import ctypes
import errno
import io
import os
import re
import shutil
import signal
import ssl
import subprocess
import sys
import threading
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from conftest import ROOT, AtStep, flags, posix_only, python, random_checkpoint, train

import chargpt
import quickstart
from chargpt import cli as cli_module
from chargpt import files
from chargpt.__main__ import dispatch
from chargpt.cli import run_command
from chargpt.commands import sample
from chargpt.corpus import locations as sources
from chargpt.errors import Interrupted, RunError, UserError
from chargpt.inference.generation import Decoder
from chargpt.ownership import VOCABULARY
from chargpt.run import assembly as memory
from chargpt.run import interrupts
from chargpt.storage.checkpoint import load_checkpoint
from chargpt.storage.folders import is_locked
from chargpt.training import hardware as devices
from chargpt.training import machine as cgroups
from chargpt.training.optimizers import Optimizer, OptimizerConfig


def on(platform, monkeypatch, module):
    """Only that module is told so: torch and the standard library stay where they are."""
    monkeypatch.setattr(module, "sys", SimpleNamespace(**vars(sys) | {"platform": platform}))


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
def test_printed_commands_are_quoted_for_cmd_and_powershell(monkeypatch, word, quoted):
    on("win32", monkeypatch, files)
    line = files.command_line("report", word)
    assert line.startswith("python ") and line.endswith(f" report {quoted}")


def test_a_printed_command_works_from_any_folder():
    folder = train(out_dir="my run & more")
    line = files.command_line("report", folder).replace("python", f'"{sys.executable}"', 1)
    assert subprocess.run(line, shell=True).returncode == 0 and (folder / "report.html").exists()


def test_printed_commands_name_an_environment_that_is_not_active(monkeypatch):
    monkeypatch.setattr(sys, "executable", str(Path.cwd() / "env" / "python"))
    assert files.command_line("sample").startswith(str(Path("env", "python")))


def test_a_save_waits_for_whoever_holds_the_file(monkeypatch):
    refusals, replace = [3], os.replace

    def held(source, target):
        refusals[0] -= 1
        if refusals[0] >= 0:
            raise PermissionError(13, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", held)
    monkeypatch.setattr(files, "REPLACE_PAUSES", [0] * 5)
    files.write_atomically(Path("saved"), "new")
    refusals[0] = 99
    with pytest.raises(RunError, match="has the file open"):
        files.write_atomically(Path("saved"), "newer")
    assert Path("saved").read_text() == "new" and not list(Path().glob(".*.tmp"))


def test_memory_is_known_without_sysconf_and_running_out_is_explained(cli, monkeypatch, capsys):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=10**5))
    assert memory._memory_size(torch.device("cpu")) == 10**5
    cli("train", *flags()).refused("GB of memory")

    def exhausted(_):
        raise RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes.")

    assert run_command(exhausted, []) == 1 and "out of memory" in capsys.readouterr().err


def test_redirected_samples_are_utf8_whatever_the_code_page():
    random_checkpoint()
    words = ROOT / "sample.py", "--checkpoint=random.safetensors", "--max-new-tokens=0"
    western = os.environ | {"PYTHONIOENCODING": "cp1252"}
    process = python(*words, "--interactive", env=western, stdin=subprocess.PIPE)
    assert process.communicate("红楼\n".encode())[0].decode().strip() == "红楼"


def test_the_prompt_names_the_key_that_ends_it(monkeypatch, capsys):
    random_checkpoint()
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    on("win32", monkeypatch, sample)
    assert not run_command(dispatch, ["sample", "--checkpoint=random.safetensors", "--interactive"])
    assert "Ctrl-Z" in capsys.readouterr().err


def test_closing_a_windows_console_saves_before_its_handler_returns(monkeypatch):
    handlers, saved_at = [], []
    kernel32 = SimpleNamespace(SetConsoleCtrlHandler=lambda f, add: handlers.append((f, add)))
    windows = {"WINFUNCTYPE": ctypes.CFUNCTYPE, "windll": SimpleNamespace(kernel32=kernel32)}
    monkeypatch.setattr(interrupts, "ctypes", SimpleNamespace(**vars(ctypes) | windows))
    on("win32", monkeypatch, interrupts)

    def close():  # Windows calls the handler on a thread of its own, and then ends the process
        assert not handlers[0][0](0) and handlers[0][0](2)
        saved_at.append(load_checkpoint(Path("run/last.safetensors")).state["step"])

    closing = threading.Thread(target=close)
    with pytest.raises(Interrupted):
        train(AtStep(10, closing.start), out_dir="run", max_iters=100_000)
    closing.join()
    assert saved_at[0] >= 10
    assert [add for _, add in handlers] == [True, False]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_failed_download_on_a_mac_mentions_the_certificates(monkeypatch):
    def refuse(*_, **__):
        raise ssl.SSLCertVerificationError(1, "[SSL: CERTIFICATE_VERIFY_FAILED] verify failed")

    monkeypatch.setattr(urllib.request, "urlopen", refuse)
    on("darwin", monkeypatch, sources)
    with pytest.raises(UserError, match="Install Certificates"):
        sources.locate(sources.TINY_SHAKESPEARE)


@pytest.fixture
def card(monkeypatch):
    """One CUDA card, which passes its trial."""
    card = SimpleNamespace(capability=(8, 6), fault=None)
    answers = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "get_arch_list": lambda: ["sm_75", "sm_80", "sm_100", "compute_120"],
        "get_device_capability": lambda *_: card.capability,
        "get_device_name": lambda *_: "A card",
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    monkeypatch.setattr(devices, "trial_fault", lambda *_: card.fault)
    return card


def test_auto_leaves_a_card_that_is_too_old_or_fails_its_trial(card, caplog):
    assert devices.choose_device().type == "cuda"
    card.fault = "It miscounts"
    assert devices.choose_device().type == "cpu" and "It miscounts" in caplog.text
    assert devices.choose_device("cuda").type == "cuda"
    card.fault, card.capability = None, (6, 1)
    assert devices.choose_device().type == "cpu" and "6.1" in caplog.text and "7.5" in caplog.text
    with pytest.raises(UserError, match="--device cpu"):
        devices.choose_device("cuda")


def test_two_processes_with_one_card_both_take_the_cpu(card, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("LOCAL_RANK", rank)
        assert devices.choose_device().type == "cpu"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_trial_passes_a_sound_device_and_leaves_the_random_state(dtype):
    before = torch.get_rng_state()
    assert devices.trial_fault(devices.CPU, dtype) is None
    assert torch.equal(before, torch.get_rng_state())


def test_the_trial_finds_a_leaking_mask_a_wrong_gradient_and_a_crash(monkeypatch):
    assert "failed" in devices.trial_fault(torch.device("meta"))
    plain = chargpt.model.attention_weights

    def leaking(query, key, forbidden):  # as in pytorch issue 195910: a mask for each four queries
        if query.dtype == torch.bfloat16:
            forbidden = forbidden[torch.arange(len(forbidden)) | 3]
        return plain(query, key, forbidden)

    def wrong_backward(query, key, forbidden):
        return plain(query.detach() if query.dtype == torch.bfloat16 else query, key, forbidden)

    for fault in (leaking, wrong_backward):
        monkeypatch.setattr(chargpt.model, "attention_weights", fault)
        assert "other results" in devices.trial_fault(devices.CPU, torch.bfloat16)


def test_logits_are_never_moved_and_cast_in_one_call():
    class OnMps(torch.Tensor):
        def to(self, *arguments):
            return torch.zeros(self.shape) if len(arguments) > 1 else super().to(*arguments)

    decoder = Decoder(random_checkpoint())
    decoder.feed = lambda _: torch.tensor([[0.0, 0, 9]]).half().as_subclass(OnMps)
    assert decoder(torch.zeros(1, 1, dtype=torch.long)).argmax().item() == 2


def test_the_pointwise_model_trains_without_reading_from_its_device():
    """A tensor on the meta device has no values, so reading one raises an error."""
    model = chargpt.TokenTransformer(3, 8, 3, heads=2).to("meta")
    points, valid = torch.empty(2, 5, 3, device="meta"), torch.ones(2, 5, device="meta").bool()
    assert model(points, valid).shape == (2, 5, 3)
    with pytest.raises((NotImplementedError, RuntimeError)):
        model.eval()(points, valid)


@pytest.fixture
def setup(monkeypatch):
    """quickstart.py in this folder. It records the commands that it would run."""
    commands, venv = [], Path(".venv").resolve()
    monkeypatch.setattr(quickstart, "ROOT", Path.cwd())
    monkeypatch.setattr(quickstart, "VENV", venv)
    monkeypatch.setattr(quickstart, "PYTHON", venv / "bin" / "python")
    Path("requirements.txt").write_text("torch==2.13.0\nnumpy\n")
    machine = SimpleNamespace(commands=commands, pythons={sys.executable}, pip_fails=False)
    machine.gpu, machine.cpu_build_at, machine.installed_from = True, None, []
    on("linux", monkeypatch, quickstart)
    monkeypatch.setattr(quickstart, "has_nvidia_gpu", lambda: machine.gpu)

    def finds_cpu_build(command):
        index = command[-1] if "--index-url" in command else "mirror"
        machine.installed_from += [index] if index == machine.cpu_build_at else []
        return index == machine.cpu_build_at

    def succeeds(*command):
        if "torch==2.13.0+cpu" in command:
            return finds_cpu_build(command)
        return str(command[0]) in machine.pythons

    def call(command):
        if "torch==2.13.0+cpu" in command:
            return not finds_cpu_build(command)
        commands.append(command)
        if "venv" in command:
            (venv / "bin").mkdir(parents=True)
            (venv / "bin" / "pip").touch()
            machine.pythons.add(str(quickstart.PYTHON))
        return machine.pip_fails and "pip" in command

    monkeypatch.setattr(quickstart.subprocess, "call", call)
    monkeypatch.setattr(quickstart, "succeeds", succeeds)
    return machine


def test_setting_up_replaces_a_broken_environment_and_repeats_only_what_failed(setup):
    Path(".venv").mkdir()
    Path(".venv/mine").touch()
    setup.pip_fails = True
    with pytest.raises(SystemExit, match="tries again"):
        quickstart.main(["install"])
    setup.pip_fails = False
    quickstart.main(["install"]), quickstart.main(["install"])
    assert [command[2] for command in setup.commands] == ["venv", "pip", "pip"]
    assert Path(".venv-unusable-1/mine").exists()


@pytest.mark.parametrize("index", ["mirror", "https://download.pytorch.org/whl/cpu"])
def test_linux_without_a_gpu_gets_the_cpu_build(setup, capsys, index):
    setup.gpu, setup.cpu_build_at = False, index
    quickstart.main(["install"])
    assert setup.installed_from == [index] and "gigabytes" not in capsys.readouterr().out
    assert setup.commands[-1][-2:] == ["torch==2.13.0", "numpy"]  # which the CPU build satisfies


@pytest.mark.parametrize(("gpu", "cpu_build_at"), [(True, "mirror"), (False, None)])
def test_the_cuda_build_is_announced_before_it_is_installed(setup, capsys, gpu, cpu_build_at):
    setup.gpu, setup.cpu_build_at, setup.pip_fails = gpu, cpu_build_at, True
    with pytest.raises(SystemExit):
        quickstart.main(["install"])
    assert "gigabytes" in capsys.readouterr().out and not setup.installed_from
    assert "torch==2.13.0" in setup.commands[-1]


@pytest.mark.parametrize("build", ["2.13.0", "2.13.0+rocm7.1"])
def test_an_installed_build_of_torch_stays(setup, capsys, build):
    quickstart.make_environment()
    Path(f".venv/lib/python3.11/site-packages/torch-{build}.dist-info").mkdir(parents=True)
    setup.gpu, setup.cpu_build_at = False, "mirror"
    quickstart.main(["install"])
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
        quickstart.main(["install"])
    assert not setup.commands and not Path(".venv").exists()
    setup.pythons = {"python3.12"}
    quickstart.main(["install"])
    assert setup.commands[0][0] == "python3.12"


def test_an_intel_mac_is_told_at_once_and_macos_13_gets_a_torch_that_fits(setup, monkeypatch):
    on("darwin", monkeypatch, quickstart)
    monkeypatch.setattr(quickstart.platform, "machine", lambda: "x86_64")
    with pytest.raises(SystemExit, match="Intel"):
        quickstart.main([])
    assert not setup.commands
    monkeypatch.setattr(quickstart.platform, "machine", lambda: "arm64")
    for darwin, wanted in (("22.6.0", "torch==2.11.0"), ("23.1.0", "torch==2.13.0")):
        monkeypatch.setattr(quickstart.platform, "release", lambda darwin=darwin: darwin)
        quickstart.main(["install"])
        assert setup.commands[-1][-2:] == [wanted, "numpy"]


def test_a_closed_pipe_on_windows_is_no_error(monkeypatch):
    def closed(_):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(cli_module, "_discard", lambda _: None)
    assert run_command(closed, []) == 1
    on("win32", monkeypatch, cli_module)
    assert run_command(closed, []) == 0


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


def test_macos_is_asked_to_flush_the_drive(monkeypatch):
    asked = []
    fcntl = SimpleNamespace(F_FULLFSYNC=51, fcntl=lambda _, request: asked.append(request))
    monkeypatch.setitem(sys.modules, "fcntl", fcntl)
    on("darwin", monkeypatch, files)
    files.write_atomically(Path("saved"), "new")
    assert asked == [51, 51]  # the file, and then its folder


@pytest.mark.parametrize(
    ("membership", "file"),
    [
        ("0::/jobs/7/step", "jobs/7/memory.max"),
        ("4:memory:/docker/a", "memory/memory.limit_in_bytes"),
    ],
)
def test_a_containers_memory_limit_is_found_at_any_level(monkeypatch, membership, file):
    files.write_atomically(Path("groups", file), "123456\n")
    files.write_atomically(Path("groups/jobs/7/step/memory.max"), "max\n")
    Path("membership").write_text(f"1:cpu:/x\n{membership}\n")
    monkeypatch.setattr(cgroups, "ROOT", Path("groups"))
    monkeypatch.setattr(cgroups, "MEMBERSHIP", Path("membership"))
    assert memory._memory_size(torch.device("cpu")) == 123456


def test_a_gpu_whose_driver_is_too_old_is_refused_in_words(card, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match="driver"):
        devices.choose_device("cuda")


def test_auto_says_why_it_leaves_a_gpu_that_torch_cannot_use(card, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert devices.choose_device().type == "cpu" and "too old" in caplog.text
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    for program in ("/usr/bin/nvidia-smi", None):
        caplog.clear()
        monkeypatch.setattr(shutil, "which", lambda _, program=program: program)
        assert devices.choose_device().type == "cpu"
        assert ("without CUDA" in caplog.text) == bool(program)


def test_adamw_counts_its_steps_past_256_in_bfloat16_and_skips_an_overflow_on_mps():
    model = torch.nn.Linear(1, 1, bias=False).bfloat16()
    optimizer, model.weight.grad = (
        Optimizer(model, OptimizerConfig()),
        torch.ones_like(model.weight),
    )
    for _ in range(260):
        optimizer.step()
    optimizer.found_inf = SimpleNamespace(is_mps=True)  # which is true, and is no tensor to pass on
    optimizer.step()
    assert optimizer.state[model.weight]["step"] == 260


@posix_only
def test_a_signal_to_quickstart_reaches_the_run():
    Path("child.py").write_text(
        "import signal, sys, time\nsignal.signal(15, lambda *_: sys.exit(143))\n"
        "print('ready', flush=True)\ntime.sleep(20)"
    )
    code = "import quickstart, sys; quickstart.PYTHON = sys.executable; quickstart.run('child.py')"
    process = python("-c", code, env=os.environ | {"PYTHONPATH": str(ROOT)})
    process.stdout.readline()
    process.terminate()
    assert process.wait(10) == 143
