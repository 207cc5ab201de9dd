"""Serving one page and its updates, on the loopback address, to whoever has the key.

A key lasts as long as its process. An open tab also has a secret, which it never sends: with that
it tells a resumed run from a stranger who has taken the port, and works out the new key.
"""

import hashlib
import hmac
import json
import os
import re
import secrets
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from chargpt.files import cache_folder
from chargpt.page.document import render, to_json
from chargpt.storage.metrics import Record

# A web site can point its own name at 127.0.0.1, and would then be let read the page.
OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?", re.IGNORECASE)
# Seconds between updates. The loss falls fastest at first, and each redrawing takes the run's CPU.
FIRST_PAUSE, LATER_PAUSE, PAUSE_GROWTH = 0.5, 3.0, 1.1
PAUSE_FACTOR = 100  # and at least this many times as long as one took, so training hardly slows
NO_NEWS = "null"  # is sent too, so that the page can tell a quiet run from a lost one
PORTS = range(20_000, 30_000)  # below those that systems hand out
NO_KEY = "This page needs its key. Open the whole address that the command has printed."


class Channel(NamedTuple):
    """What the tabs that are open on a run know of its server."""

    port: int
    secret: str


def new_channel() -> Channel:
    return Channel(secrets.choice(PORTS), secrets.token_hex())


def saved_channel(run: Path) -> Channel | None:
    with suppress(OSError, ValueError), open(_channel_file(run)) as file:
        port, secret = file.read().split()
        if is_private(file.fileno()) and int(port) in range(1 << 16):
            return Channel(int(port), secret)
    return None


def save_channel(run: Path, channel: Channel) -> None:
    """Not in the run's folder, which people copy. Without it, only an open tab is lost."""
    path = _channel_file(run)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_privately(path.parent, f"{channel.port} {channel.secret}\n").replace(path)


def _channel_file(run: Path) -> Path:
    return cache_folder() / f"watch-{hashlib.sha256(os.fsencode(run)).hexdigest()[:16]}"


def write_privately(folder: Path | None, text: str, suffix: str = "") -> Path:
    """A new file that only this account can read. With no folder, it is a temporary one."""
    descriptor, name = tempfile.mkstemp(suffix, ".watch-", folder)
    with open(descriptor, "w") as file:
        if is_private(descriptor):
            file.write(text)
            return Path(name)
    os.unlink(name)
    raise PermissionError(f"{Path(name).parent} keeps no permissions.")


def is_private(descriptor: int) -> bool:
    """Windows has no modes: there it goes by the folder, and we use the account's own."""
    status = os.fstat(descriptor)
    return os.name != "posix" or (status.st_uid == os.geteuid() and not status.st_mode & 0o077)


class PageServer(ThreadingTCPServer):
    """`/` is the page, and `/events` a stream of its data. Only `/hello` needs no key."""

    daemon_threads = True
    allow_reuse_address = os.name == "posix"  # on Windows it would take a port that is in use

    def __init__(self, snapshot: Callable[[], Record], channel: Channel | None = None) -> None:
        """With an earlier process's `channel`, it takes over that one's tabs."""
        self.channel = channel or new_channel()
        try:
            super().__init__(("127.0.0.1", self.channel.port), _Handler)
        except OSError:
            super().__init__(("127.0.0.1", 0), _Handler)
            # A new secret, or whoever has the old port could pass a tab's requests on to this one.
            self.channel = new_channel()._replace(port=self.server_address[1])
        self.snapshot, self.salt = snapshot, secrets.token_hex(16)
        self.key = self.sign(f"key {self.salt}")
        self.address = f"http://127.0.0.1:{self.channel.port}/?key={self.key}"
        self.last_data: Record | None = None
        self.ended = threading.Event()
        self.streams: list[threading.Thread] = []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def sign(self, message: str) -> str:
        """As web/following.js does."""
        return hmac.digest(self.channel.secret.encode(), message.encode(), "sha256")[:16].hex()

    def end(self, data: Record, awaited: bool, seconds: float) -> None:
        """Give every open page the last data. `awaited`: a browser is on its way."""
        self.last_data = data
        self.ended.set()
        deadline = time.monotonic() + seconds
        while awaited and not self.streams and time.monotonic() < deadline:
            time.sleep(0.05)
        for stream in self.streams:
            stream.join(max(0, deadline - time.monotonic()))

    def close(self) -> None:
        self.ended.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: PageServer
    timeout = 30

    def handle(self) -> None:
        with suppress(OSError):  # the tab was closed
            super().handle()

    def do_GET(self) -> None:
        server, (path, _, query) = self.server, self.path.partition("?")
        given = dict(parse_qsl(query))
        if not OWN_HOST.fullmatch(self.headers.get("Host", "")):
            self.send_error(HTTPStatus.FORBIDDEN)
        elif path == "/hello":
            proof = server.sign(f"hello {given.get('challenge')}")
            self._begin("application/json")
            self.wfile.write(json.dumps({"proof": proof, "salt": server.salt}).encode())
        elif not hmac.compare_digest(given.get("key", "").encode(), server.key.encode()):
            self.send_error(HTTPStatus.FORBIDDEN, explain=NO_KEY)
        elif path == "/":
            page = render(server.snapshot()).encode()
            self._begin("text/html; charset=utf-8")
            self.wfile.write(page)
        elif path == "/events":
            self._begin("text/event-stream")
            self._stream()
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def _begin(self, content_type: str) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", content_type)
        self.send_header("Cache-Control", "no-store")
        self.send_header("Referrer-Policy", "no-referrer")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()

    def _stream(self) -> None:
        server, sent, pause, least_pause = self.server, "", 0.0, FIRST_PAUSE
        server.streams.append(threading.current_thread())
        while not server.ended.wait(min(pause, LATER_PAUSE)):
            if (pause := pause - LATER_PAUSE) > 0:
                self._send(NO_NEWS)
                continue
            began = time.thread_time()
            text = to_json(server.snapshot())
            self._send(NO_NEWS if text == sent else text)
            sent = text
            pause = max(least_pause, PAUSE_FACTOR * (time.thread_time() - began))
            least_pause = min(LATER_PAUSE, PAUSE_GROWTH * least_pause)
        if server.last_data:
            self._send(to_json(server.last_data))

    def _send(self, text: str) -> None:
        self.wfile.write(f"data: {text}\n\n".encode())

    def log_message(self, *_: Any, **__: Any) -> None:
        pass
