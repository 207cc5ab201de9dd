"""Set chargpt up in .venv, and then train and sample, open the lab, or run the tests.

  python3 quickstart.py [--config quick ...]    train and sample; or, with flags of train.py, train
  python3 quickstart.py lab [--port N]          train and compare in a browser
  python3 quickstart.py test [pytest's flags]
  python3 quickstart.py install [dev]           only set up

On Windows, type `py` for `python3`.
"""

from __future__ import annotations  # this file must start on a Python that is too old for the rest

import hashlib
import itertools
import os
import platform
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
PYTHON_VERSIONS = ("3.11", "3.12", "3.13", "3.14")  # those that the pinned torch is built for
TORCH_BEFORE_MACOS_14 = "torch==2.11.0"  # the last that is built for it
CPU_INDEX = "https://download.pytorch.org/whl/cpu"
SUITABLE = (
    "import sys; "
    f"sys.exit('%d.%d' % sys.version_info[:2] not in {PYTHON_VERSIONS} or sys.maxsize < 2**32)"
)
NVIDIA_DRIVER = ("/dev/nvidiactl", "/usr/lib/wsl/lib/nvidia-smi")
ELSEWHERE = "Use a Linux machine, or docs/first-model.ipynb on Colab."


def obstacle() -> str | None:
    """Why torch can't be installed here, if that is plain before any download."""
    if sys.platform == "darwin" and platform.machine() != "arm64":
        return (
            "This Python is for Intel Macs, and PyTorch has had no build for those since 2.2. On a "
            f"Mac with Apple silicon, install Python from python.org. Otherwise: {ELSEWHERE}"
        )
    if sysconfig.get_platform() == "win-arm64":
        return "PyPI has no PyTorch for Arm Python on Windows. Install the x64 one from python.org."
    return None


def succeeds(*command: object) -> bool:
    try:
        return not subprocess.run([*map(str, command)], capture_output=True).returncode
    except OSError:
        return False


def suitable_python() -> list[str]:
    """This Python, or else another that is installed."""
    others = ([[f"python{v}"], ["py", f"-{v}"]] for v in reversed(PYTHON_VERSIONS))
    for command in [[sys.executable], *itertools.chain(*others)]:
        in_venv = VENV in Path(shutil.which(command[0]) or "").parents  # which is about to move
        if not in_venv and succeeds(*command, "-c", SUITABLE):
            return command
    sys.exit(
        f"chargpt needs a 64-bit Python from {PYTHON_VERSIONS[0]} to {PYTHON_VERSIONS[-1]}, and "
        f"this is {platform.python_version()}. Install one from python.org, and run this again."
    )


def has_pip() -> bool:
    return any(PYTHON.parent.glob("pip*")) or succeeds(PYTHON, "-m", "ensurepip")


def make_environment() -> None:
    if fault := obstacle():
        sys.exit(fault)
    python = suitable_python()
    if os.path.lexists(VENV):  # moved and not deleted, since it may hold the user's own packages
        names = (ROOT / f".venv-unusable-{number}" for number in itertools.count(1))
        try:
            VENV.rename(aside := next(path for path in names if not path.exists()))
        except OSError as error:
            sys.exit(f"{VENV} can't be used, or moved aside ({error.strerror}). Remove it.")
        print(f"{VENV.name} could not be used. It is now {aside.name}, which you may delete.")
    if subprocess.call([*python, "-m", "venv", str(VENV)]):
        shutil.rmtree(VENV, ignore_errors=True)
        sys.exit("Could not make a virtual environment. On Debian or Ubuntu, install python3-venv.")


def requirements(name: str) -> list[str]:
    old_mac = sys.platform == "darwin" and int(platform.release().split(".")[0]) < 23
    wanted = []
    for line in (ROOT / name).read_text("utf-8").splitlines():
        if line.startswith("-r "):
            wanted += requirements(line[3:])
        elif line and not line.startswith("#"):
            wanted.append(TORCH_BEFORE_MACOS_14 if old_mac and line.startswith("torch=") else line)
    return wanted


def has_nvidia_gpu() -> bool:
    """By its driver, whose program WSL may leave off the PATH."""
    return bool(shutil.which("nvidia-smi")) or any(map(os.path.exists, NVIDIA_DRIVER))


def install_cpu_torch(version: str) -> bool:
    """From the index that pip is set to use, which may be a mirror, or else from PyTorch's own."""
    print(f"No NVIDIA GPU was found. Installing the CPU build of torch {version}.", flush=True)
    # With +cpu, no index can answer with the CUDA build. Its dependencies come with the rest.
    command = [str(PYTHON), "-m", "pip", "install", "--no-deps", f"torch=={version}+cpu"]
    command += ["--retries", "1", "--timeout", "15"]
    return succeeds(*command) or not subprocess.call([*command, "--index-url", CPU_INDEX])


def prepare_torch(wanted: list[str]) -> None:
    """On Linux, PyPI's torch is the CUDA build. A build of that version that is installed stays."""
    version = next(line for line in wanted if line.startswith("torch==")).split("==")[1]
    if sys.platform != "linux" or any(VENV.glob(f"lib/*/site-packages/torch-{version}[+.]*")):
        return
    if has_nvidia_gpu():
        print("Installing the CUDA build of torch, which takes several gigabytes.", flush=True)
    elif not install_cpu_torch(version):
        print(
            f"The CPU build could not be had, from {CPU_INDEX} or from pip's own index. Installing "
            "the CUDA build instead, which runs on a CPU too but takes several gigabytes. To avoid "
            "that, press Ctrl-C, and set PIP_FIND_LINKS to a folder with the CPU build's wheel.",
            flush=True,
        )


def install(name: str) -> None:
    """Does nothing if the same requirements have been installed, to the end, before."""
    if not (succeeds(PYTHON, "-c", SUITABLE) and has_pip()):
        make_environment()
    wanted, stamp = requirements(name), (VENV / name).with_suffix(".installed")
    digest = hashlib.sha256(str(wanted).encode()).hexdigest()
    if not stamp.exists() or stamp.read_text("utf-8") != digest:
        prepare_torch(wanted)
        if subprocess.call([str(PYTHON), "-m", "pip", "install", *wanted]):
            sys.exit("The installation failed, as pip says above. The same command tries again.")
        stamp.write_text(digest, "utf-8")


def run(*arguments: object, folder: Path | None = None) -> None:
    with subprocess.Popen([str(PYTHON), *map(str, arguments)], cwd=folder) as process:
        signal.signal(signal.SIGTERM, lambda *_: process.terminate())  # on which a run saves
        while process.returncode is None:
            try:
                process.wait()
            except KeyboardInterrupt:
                continue  # it has had the Ctrl-C too, and is saving
    if process.returncode:
        sys.exit(process.returncode)


def main(argv: list[str]) -> None:
    if "-h" in argv or "--help" in argv:
        print(__doc__)
    elif argv[:1] == ["install"]:
        install("requirements-dev.txt" if argv[1:] == ["dev"] else "requirements.txt")
    elif argv[:1] == ["test"]:
        install("requirements-dev.txt")
        os.environ["PYTHONUTF8"] = "1"  # the tests write their inputs without naming an encoding
        on_several_cores = ["--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal"]
        run("-m", "pytest", "-q", *on_several_cores, *argv[1:], folder=ROOT)
    elif argv[:1] == ["lab"]:
        install("requirements.txt")
        run(ROOT / "chargpt", *argv)
    else:
        install("requirements.txt")
        run(ROOT / "train.py", *argv)
        if not argv:  # any other run has printed the command that suits it
            run(ROOT / "sample.py")


if __name__ == "__main__":
    main(sys.argv[1:])
