"""Open the lab: choose a text, change a preset, and watch the runs side by side in a browser."""

import signal
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress

from chargpt.cli import Parser, command_line, say
from chargpt.errors import UserError
from chargpt.files import BUNDLE, RUNS
from chargpt.lab.board import Board, code_version
from chargpt.lab.jobs import open_jobs
from chargpt.lab.routes import lab_routes
from chargpt.lab.worker import Worker
from chargpt.page.access import announced, cached, new_channel, save_channel, saved_channel
from chargpt.page.document import render_lab
from chargpt.page.server import PageServer
from chargpt.storage.code import HOME

SECONDS_BETWEEN_LOOKS = 0.25  # at whether the next run may start


def make_parser() -> Parser:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--port", type=int, metavar="N", help="The port to listen on. (default: a free one)")
    add("--no-browser", action="store_true", help="Only print the address.")
    return parser


def main(argv: Sequence[str]) -> None:
    arguments, place = make_parser().parse_args(argv), RUNS.resolve()
    if (port := arguments.port) is not None and not 0 < port < 1 << 16:
        raise UserError(f"--port must be from 1 to 65535, not {port}.")
    if HOME != BUNDLE:
        raise UserError("The lab trains with today's code, so it can't be used with --code.")
    channel = saved_channel(place)
    if port and not (channel and channel.port == port):
        channel = new_channel(port)

    with ExitStack() as stack:
        jobs = stack.enter_context(open_jobs(cached("lab", place)))
        worker, board = stack.enter_context(closing(Worker(code_version))), Board(jobs)
        server = PageServer(board.snapshot, channel, render_lab, lab_routes(board, jobs, worker))
        stack.callback(server.close)
        if port and server.channel.port != port:
            raise UserError(f"Port {port} is in use, or not allowed. Pass another --port, or none.")
        board.secret = server.channel.secret
        save_channel(place, server.channel)
        stack.enter_context(
            announced("Lab", server.address, place.parent, not arguments.no_browser)
        )
        say(f"Runs    {place}\nCtrl-C closes the lab.")
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGTERM, previous)
        with suppress(KeyboardInterrupt):
            while True:
                if jobs.advance():
                    server.wake()
                time.sleep(SECONDS_BETWEEN_LOOKS)
        for job in jobs.listed():
            if job.state in ("running", "waiting"):
                fate = "goes on training" if job.state == "running" else "waits for the lab"
                say(f"{job.folder} {fate}. To see it or to stop it: {command_line('lab')}")
