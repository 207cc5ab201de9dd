"""Serving one page and its updates, on the loopback address, to whoever has the key.

A key lasts as long as its process. An open tab also has a secret, which it never sends: with that
it tells the next process from a stranger who has taken the port, and works out the new key.
"""

import hmac
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import Any

from flask import Blueprint, Flask, Response, abort, request
from werkzeug.exceptions import HTTPException
from werkzeug.serving import WSGIRequestHandler, make_server

from chargpt.page.access import Channel, new_channel
from chargpt.page.document import render, to_json
from chargpt.storage.metrics import Record

LOOPBACK = "127.0.0.1"
# A web site can point its own name at 127.0.0.1, and would then be let read the page.
OWN_HOSTS = (LOOPBACK, "localhost")
HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}
# Seconds between updates. The loss falls fastest at first, and each redrawing takes the run's CPU.
FIRST_PAUSE, LATER_PAUSE, PAUSE_GROWTH = 0.5, 4.0, 0.15
PAUSE_FACTOR = 100  # a later pause is at least this many times as long as an update took
NO_NEWS = "null"  # is sent too, so that the page can tell a quiet run from a lost one
NO_KEY = "This page needs its key. Open the whole address that the command has printed."


class PageServer:
    """`/` is the page, and `/events` a stream of its data. Only `/hello` needs no key."""

    def __init__(
        self,
        snapshot: Callable[[], Record],
        channel: Channel | None = None,
        page: Callable[[Record], str] = render,
        routes: Blueprint | None = None,
    ) -> None:
        """With an earlier process's `channel`, it takes over that one's tabs."""
        self.snapshot, self.channel = snapshot, channel or new_channel()
        try:
            listener = socket.create_server((LOOPBACK, self.channel.port))
        except OSError:
            listener = socket.create_server((LOOPBACK, 0))
            # A new secret, or whoever has the old port could pass a tab's requests on to this one.
            self.channel = new_channel(listener.getsockname()[1])
        self.salt = secrets.token_hex(16)
        self.key = self.sign(f"key {self.salt}")
        self.address = f"http://{LOOPBACK}:{self.channel.port}/?key={self.key}"
        self._last_data: Record | None = None
        self._streams: list[threading.Thread] = []
        self._news, self._woken_at, self._ended = threading.Condition(), 0.0, False

        app = Flask(__name__, static_folder=None)
        app.before_request(self._admit)
        app.after_request(_with_headers)
        app.register_error_handler(HTTPException, _in_plain_text)
        app.add_url_rule("/", "page", lambda: page(snapshot()))
        app.add_url_rule("/hello", "hello", self._hello)
        app.add_url_rule("/events", "events", self._events)
        if routes:
            app.register_blueprint(routes)
        with listener:
            options: Record = {"request_handler": _Quiet, "fd": listener.fileno()}
            self._server = make_server(LOOPBACK, self.channel.port, app, threaded=True, **options)
        self._serving = threading.Thread(
            target=self._server.serve_forever, args=[0.05], daemon=True
        )
        self._serving.start()

    def sign(self, message: str) -> str:
        """As web/following.js does."""
        return hmac.digest(self.channel.secret.encode(), message.encode(), "sha256")[:16].hex()

    def wake(self) -> None:
        """Something has happened, so tabs hear now, and often for a while."""
        with self._news:
            self._woken_at = time.monotonic()
            self._news.notify_all()

    def end(self, data: Record, awaited: bool, seconds: float) -> None:
        """Give every open page the last data. `awaited`: a browser is on its way."""
        self._last_data, self._ended = data, True
        self.wake()
        deadline = time.monotonic() + seconds
        while awaited and not self._streams and time.monotonic() < deadline:
            time.sleep(0.05)
        for stream in self._streams:
            stream.join(max(0, deadline - time.monotonic()))

    def close(self) -> None:
        self._ended = True
        self.wake()
        self._server.shutdown()
        self._serving.join()  # that thread closes the port, which is only free once it has

    def _admit(self) -> None:
        name, _, port = request.headers.get("Host", "").lower().partition(":")
        if name not in OWN_HOSTS or (port and not port.isdigit()):
            abort(HTTPStatus.FORBIDDEN)
        if request.origin not in (None, f"http://{request.host}"):  # another site's page is asking
            abort(HTTPStatus.FORBIDDEN)
        given = request.args.get("key", "").encode()
        if request.path != "/hello" and not hmac.compare_digest(given, self.key.encode()):
            abort(HTTPStatus.FORBIDDEN, NO_KEY)

    def _hello(self) -> Record:
        return {"proof": self.sign(f"hello {request.args.get('challenge')}"), "salt": self.salt}

    def _events(self) -> Response:
        self._streams.append(threading.current_thread())
        self.wake()
        events = (f"data: {text}\n\n" for text in self._updates())
        return Response(events, mimetype="text/event-stream")

    def _updates(self) -> Iterator[str]:
        sent = ""
        while not self._ended:
            woken_at, began = self._woken_at, time.thread_time()
            text = to_json(self.snapshot())
            yield NO_NEWS if text == sent else text
            sent, cost = text, time.thread_time() - began
            pause = min(LATER_PAUSE, FIRST_PAUSE + PAUSE_GROWTH * (time.monotonic() - woken_at))
            pause *= max(1, PAUSE_FACTOR * cost / LATER_PAUSE)
            while not self._wait(woken_at, min(pause, LATER_PAUSE)) and pause > LATER_PAUSE:
                pause -= LATER_PAUSE
                yield NO_NEWS
        if self._last_data:
            yield to_json(self._last_data)

    def _wait(self, woken_at: float, seconds: float) -> bool:
        """Returns whether it was woken."""
        with self._news:
            return self._news.wait_for(lambda: self._ended or self._woken_at != woken_at, seconds)


def _with_headers(response: Response) -> Response:
    response.headers.update(HEADERS)
    return response


def _in_plain_text(error: HTTPException) -> Response:
    return Response(error.description, error.code, mimetype="text/plain")


class _Quiet(WSGIRequestHandler):
    """A request's address holds the key, so none is logged."""

    timeout = 30

    def log(self, *_: Any, **__: Any) -> None:
        pass
