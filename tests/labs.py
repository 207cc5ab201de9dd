"""A lab in a process of its own, as a user starts it."""

import os
import re
import socket
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from conftest import ROOT, python


@contextmanager
def lab(*flags, script=ROOT / "chargpt"):
    """Gives its process and its address. Its runs outlive it: see `end_its_runs`."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with python(script, "lab", "--no-browser", *flags, text=True, env=environment) as process:
        try:
            found = filter(None, (re.search(r"http://\S+", line) for line in process.stdout))
            address = next(found, None)
            assert address, process.stderr.read()
            yield process, address[0]
        finally:
            process.terminate()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def its_runs():
    """The processes that the labs of this test have started, by the numbers in their queue."""
    queues = (path.read_text() for path in Path("cache").glob("lab-*/jobs.json"))
    for pid in map(int, re.findall(r'"pid": ([1-9]\d*)', "".join(queues))):
        with suppress(psutil.Error):
            if Path().samefile((process := psutil.Process(pid)).cwd()):
                yield process


def end_its_runs():
    for process in its_runs():
        with suppress(psutil.Error):
            process.kill()
