"""How a page's address and secret reach its owner, and no other account of the machine."""

import hashlib
import os
import secrets
import stat
import sys
import tempfile
import threading
import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from chargpt.cli import say
from chargpt.files import cache_folder

PORTS = range(20_000, 30_000)  # below those that systems hand out
REDIRECT = (
    '<!doctype html>\n<meta http-equiv="refresh" content="0;url={0}">\n<a href="{0}">{0}</a>\n'
)


class Channel(NamedTuple):
    """What the tabs that are open on a folder know of its server."""

    port: int
    secret: str


def new_channel(port: int | None = None) -> Channel:
    return Channel(port or secrets.choice(PORTS), secrets.token_hex())


def saved_channel(folder: Path) -> Channel | None:
    with suppress(OSError, ValueError), open(cached("watch", folder)) as file:
        port, secret = file.read().split()
        if _is_private(file.fileno()) and int(port) in range(1, 1 << 16):
            return Channel(int(port), secret)
    return None


def save_channel(folder: Path, channel: Channel) -> None:
    """Not in that folder, which people copy. Without it, only an open tab is lost."""
    path = cached("watch", folder)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        _write_privately(path.parent, f"{channel.port} {channel.secret}\n").replace(path)


def cached(kind: str, folder: Path) -> Path:
    """A place in the account's own cache for something about this folder."""
    return cache_folder() / f"{kind}-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]}"


@contextmanager
def announced(heading: str, address: str, near: Path, browser: bool = True) -> Iterator[bool]:
    """Print the address, and open it. Gives whether a browser is on its way."""
    redirect = _write_redirect(address, near)
    try:
        if _others_can_read_the_output():
            address = f"the address in {redirect}" if redirect else "needs a terminal"
        say(f"{heading:8}{address}")
        yield bool(browser and redirect and _open_browser(redirect.as_uri()))
    finally:
        if redirect:
            with suppress(OSError):
                redirect.unlink()


def _write_redirect(address: str, near: Path) -> Path | None:
    """A browser is given this file, since any account can read a command line."""
    # A browser from Snap, as Ubuntu's is, can read neither /tmp nor ~/.cache.
    for folder in (near, None) if sys.platform == "linux" else (None,):
        with suppress(OSError):
            return _write_privately(folder, REDIRECT.format(address), ".html")
    return None


def _others_can_read_the_output() -> bool:
    """As after `> train.log`, or under a job scheduler."""
    with suppress(OSError, ValueError):
        descriptor = sys.stdout.fileno()
        return stat.S_ISREG(os.fstat(descriptor).st_mode) and not _is_private(descriptor)
    return False


def _open_browser(address: str) -> bool:
    """Without a screen, Python would pick a text browser, which takes over the terminal."""
    screen = any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
    with suppress(webbrowser.Error):
        if screen or sys.platform in ("win32", "darwin"):
            threading.Thread(target=webbrowser.get().open, args=(address,), daemon=True).start()
            return True
    return False


def _write_privately(folder: Path | None, text: str, suffix: str = "") -> Path:
    """A new file that only this account can read. With no folder, it is a temporary one."""
    descriptor, name = tempfile.mkstemp(suffix, ".watch-", folder)
    with open(descriptor, "w") as file:
        if _is_private(descriptor):
            file.write(text)
            return Path(name)
    os.unlink(name)
    raise PermissionError(f"{Path(name).parent} keeps no permissions.")


def _is_private(descriptor: int) -> bool:
    """Windows has no modes: there it goes by the folder, and we use the account's own."""
    status = os.fstat(descriptor)
    return os.name != "posix" or (status.st_uid == os.geteuid() and not status.st_mode & 0o077)
