"""What the lab's page may ask for. It names presets, texts and cards, and never gives a path."""

from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

from flask import Blueprint, Response, request
from werkzeug.exceptions import RequestEntityTooLarge

from chargpt import limits
from chargpt.errors import ChargptError, UserError
from chargpt.lab.board import Board
from chargpt.lab.jobs import Jobs
from chargpt.lab.texts import listed_texts, save_text
from chargpt.lab.worker import Worker
from chargpt.options import preset_names
from chargpt.ownership import CONFIG, holds_run
from chargpt.storage.folders import new_folder
from chargpt.storage.metrics import Record

Kind = TypeVar("Kind")
USE_THE_TERMINAL = "For more, pass the files to train.py as --data."


def lab_routes(board: Board, jobs: Jobs, worker: Worker) -> Blueprint:
    routes = Blueprint("lab", __name__)

    def run(key: str = "card") -> Path:
        if not holds_run(folder := board.folder(_given(key, str))):
            raise UserError(f"{folder} holds no run yet.")
        return folder

    def config() -> str:
        if _given("card", str):
            return str(run() / CONFIG)
        if (preset := _given("preset", str)) not in preset_names():
            raise UserError(f"There is no preset {preset!r}.")
        return preset

    def checked() -> Record:
        if (text := _given("text", str)) and text not in listed_texts():
            raise UserError("That text is not in the lab. Drop it in again.")
        changes = {name: str(value) for name, value in _given("changes", dict).items()}
        return worker.ask("check", config(), text, changes)

    @routes.post("/form")
    def form() -> Record:
        return worker.ask("form", config())

    @routes.post("/check")
    def check() -> Record:
        return checked()

    @routes.post("/start")
    def start() -> Record:
        if not (answer := checked())["problems"]:
            jobs.add(new_folder(answer["name"]), ["train", *answer["words"]])
        return answer

    @routes.post("/<any(stop, resume, forget):action>")
    def steer(action: str) -> Record:
        act = {"stop": jobs.stop, "resume": jobs.add, "forget": jobs.forget}[action]
        act(board.folder(_given("card", str)))
        return {}

    @routes.post("/compare")
    def compare() -> Record:
        jobs.add(*worker.ask("comparison", run("other"), run(), _given("seeds", int)))
        return {}

    @routes.post("/write")
    def write() -> Record:
        words = f"--checkpoint={run()}", f"--prompt={_given('prompt', str)}"
        text, notices = worker.ask("command", "sample", *words)
        return {"text": text, "notices": notices}

    @routes.post("/export")
    def export() -> Record:
        public = ["--text-is-public"] if _given("public", bool) else []
        words = "export", "--format=html", f"--checkpoint={run()}", *public
        return {"page": worker.ask("page", *words)}

    @routes.get("/report")
    def report() -> str:
        return worker.ask("page", "report", str(board.folder(request.args.get("card", ""))))

    @routes.post("/text")
    def text() -> Record:
        size, what = request.content_length or 0, "That is {} bytes"
        limits.require_at_most(limits.UPLOADED_BYTES, size, what, USE_THE_TERMINAL)
        request.max_content_length = limits.UPLOADED_BYTES  # of one that does not give its size
        request.max_form_parts = limits.UPLOADED_FILES
        try:
            files = request.files.getlist("file")
        except RequestEntityTooLarge:
            most = f"{limits.UPLOADED_FILES:,} files and {limits.UPLOADED_BYTES:,} bytes"
            raise UserError(f"The limit is {most} at once. {USE_THE_TERMINAL}") from None
        return {"source": save_text(files), "texts": list(listed_texts().items())}

    @routes.errorhandler(ChargptError)
    def refuse(error: ChargptError) -> Response:
        message = str(error).encode(errors="replace")
        return Response(message, HTTPStatus.UNPROCESSABLE_ENTITY, mimetype="text/plain")

    return routes


def _given(key: str, kind: type[Kind]) -> Kind:
    """A field of the request's JSON. One that is absent is empty."""
    request.max_content_length = limits.MEGABYTE
    body: Any = request.get_json()
    if not isinstance(body, dict) or not isinstance(value := body.get(key, kind()), kind):
        raise UserError(f"The request's {key} must be of type {kind.__name__}.")
    return value
