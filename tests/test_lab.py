"""The lab's server, asked as its page asks. tests/browser/test_lab_page.py has the page."""

import http.client
import json
import shlex
import shutil
import socket
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote, urlsplit

import pytest
from conftest import ROOT, TEXT, TINY, flags, posix_only, records, same_weights, train
from labs import end_its_runs, free_port, lab

from chargpt import limits
from chargpt.lab import questions
from chargpt.lab.board import Board
from chargpt.lab.jobs import open_jobs
from chargpt.lab.routes import lab_routes
from chargpt.page.document import render_lab
from chargpt.page.server import PageServer
from chargpt.storage.status import parameters_of

SMALL = {name: str(value) for name, value in TINY.items()} | {"ngram_rows": "9", "word_rows": "9"}


def send(address, path, body=b"", method="POST", key=True, **headers):
    parts = urlsplit(address)
    query = f"{'&' if '?' in path else '?'}{parts.query}" if key else ""
    with closing(http.client.HTTPConnection(parts.netloc)) as connection:
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(method, f"/{path}{query}", body, headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def ask(address, path, **body):
    status, text = send(address, path, json.dumps(body), Content_Type="application/json")
    return json.loads(text) if status == 200 else SimpleNamespace(status=status, text=text)


def upload(address, *files):
    head = '--cut\r\nContent-Disposition: form-data; name="file"; filename="{}"\r\n\r\n'
    parts = (head.format(name).encode() + text.encode() + b"\r\n" for name, text in files)
    body = b"".join(parts) + b"--cut--\r\n"
    status, text = send(address, "text", body, Content_Type="multipart/form-data; boundary=cut")
    assert status == 200, text
    return json.loads(text)["source"]


@pytest.fixture
def served(monkeypatch):
    """In this process, where no job starts until `work` is called."""
    monkeypatch.setattr("sys.argv", ["chargpt lab"])
    with open_jobs(Path("cache/lab-here")) as jobs:
        worker = SimpleNamespace(ask=lambda name, *given: getattr(questions, name)(*given))
        board = Board(jobs)
        routes = lab_routes(board, jobs, worker)

        def work():
            while any(job.state not in ("stopped", "failed") for job in jobs.listed()):
                jobs.advance()
                time.sleep(0.05)

        def cards():
            return {card["name"]: card for card in board.snapshot()["cards"]}

        with closing(PageServer(board.snapshot, None, render_lab, routes)) as server:
            yield SimpleNamespace(address=server.address, jobs=jobs, work=work, cards=cards)
    end_its_runs()


def draft(served, **changes):
    text = upload(served.address, ("mine.txt", TEXT))
    return {"preset": "quick", "text": text, "changes": SMALL | changes}


def test_a_run_is_the_one_that_its_command_makes_and_has_the_size_that_was_shown(served, cli):
    answer = ask(served.address, "start", **draft(served, separator="", name="my run"))
    assert served.cards()["my run"]["job"] == "waiting" and "mine.txt" in answer["reading"]
    served.work()
    assert answer["size"] == f"{parameters_of(Path('checkpoints/my run')):,} parameters"
    assert cli("train", *shlex.split(answer["command"])[2:], "--out-dir=same").status == 0
    assert same_weights("checkpoints/my run", "same")
    card = served.cards()["my run"]
    assert (card["job"], card["text"], card["run"]["status"]) == (None, "mine.txt", "finished")
    assert cli("train", *shlex.split(card["command"])[2:], "--out-dir=again").status == 0
    assert same_weights("again", "same")


@pytest.mark.parametrize(
    ("name", "value"),
    [("n_layer", "many"), ("n_head", "5"), ("norm", "batch"), ("optimizer", "x"), ("name", "../x")],
)
def test_a_bad_value_is_refused_at_its_field_in_the_command_lines_words(served, cli, name, value):
    ((field, problem),) = ask(served.address, "start", **draft(served, **{name: value}))["problems"]
    assert field == name and not served.jobs.listed() and not served.cards()
    cli("train", *flags(**{name: value})).refused(problem)


def test_each_of_several_bad_values_gets_its_own_message(served):
    problems = ask(served.address, "check", **draft(served, dropout="2", seed="-1"))["problems"]
    assert sorted(field for field, _ in problems) == ["dropout", "seed"]


@pytest.mark.parametrize("preset", ["auto", "seq2seq", "pointwise", "lesson"])
def test_a_presets_own_values_pass_as_its_form_shows_them(served, preset):
    fields = ask(served.address, "form", preset=preset)["fields"]
    shown = {field["name"]: field["value"] for field in fields if field["value"]}
    text = "" if preset in ("seq2seq", "pointwise") else draft(served)["text"]
    answer = ask(served.address, "check", preset=preset, text=text, changes=shown)
    assert answer["problems"] == [] and answer["size"] and answer["reading"]


def test_what_would_not_fit_or_has_no_text_is_refused_before_the_start(served):
    huge = draft(served, n_embd="1000000", n_layer="1000")
    assert "memory" in ask(served.address, "start", **huge)["problems"][0][1]
    empty = draft(served) | {"text": upload(served.address, ("empty.txt", ""))}
    assert "empty" in ask(served.address, "start", **empty)["problems"][0][1]
    assert not served.cards()


def test_several_files_make_one_text_and_what_is_left_out_is_told(served):
    files = ("一.txt", TEXT), ("一.txt", "Another."), ("cat.png", "\0" * 200)
    given = draft(served) | {"text": upload(served.address, *files)}
    reading = ask(served.address, "check", **given)["reading"]
    assert reading.count("一.txt") == 2 and "cat.png: skipped" in reading


@posix_only
def test_an_upload_stays_in_the_labs_folder_is_private_and_replaces_nothing(served, tmp_path):
    names = "../../../../../out.txt", "/out.txt", "..", "a" * 999, "metrics.jsonl"
    log = '{"step": 0, "elapsed": 1}\n'
    sources = [Path(upload(served.address, (name, log))) for name in names]
    assert all(path.resolve().is_relative_to(tmp_path / "checkpoints") for path in sources)
    assert all(path.read_text() == log and not path.stat().st_mode & 0o077 for path in sources)
    first, second = (upload(served.address, ("same.txt", text)) for text in ("one", "two"))
    assert (Path(first).read_text(), Path(second).read_text()) == ("one", "two")
    assert not served.cards()


def test_an_upload_past_the_limit_is_refused_before_it_is_sent(served):
    status, text = send(served.address, "text", Content_Length=str(limits.UPLOADED_BYTES + 1))
    assert status == 422 and f"{limits.UPLOADED_BYTES:,}" in text


def test_too_many_files_are_refused_with_the_limit(served, monkeypatch):
    monkeypatch.setattr(limits, "UPLOADED_FILES", 2)
    with pytest.raises(AssertionError, match="limit is 2 files"):
        upload(served.address, *((f"{name}.txt", name) for name in "abc"))
    assert upload(served.address, ("a.txt", "a"), ("b.txt", "b"))


def test_no_request_is_taken_without_the_key_or_from_another_site(served):
    body, kind = json.dumps(draft(served)), {"Content_Type": "application/json"}
    for path in ("start", "text", "stop", "write", "export", "compare", "form"):
        assert send(served.address, path, body, key=False, **kind)[0] == 403
        for origin in ("http://example.com", "null", "http://127.0.0.1:1"):
            assert send(served.address, path, body, Origin=origin, **kind)[0] == 403
        assert send(served.address, path, body, Host="example.com", **kind)[0] == 403
    assert not served.jobs.listed()
    own = served.address.partition("/?")[0]
    assert (
        send(served.address, "start", body, Origin=own, **kind)[0] == 200 and served.jobs.listed()
    )


def test_the_page_can_name_no_path_of_its_own(served):
    outside, good = train(out_dir="outside"), draft(served)
    paths = {"data": "text.txt", "val_data": "text.txt", "out_dir": "x", "init_from": str(outside)}
    paths |= {"config": "outside/config.toml", "overwrite": "true", "out-dir": "x"}
    wrong = [{"changes": {name: path}} for name, path in paths.items()]
    wrong += [{"text": "text.txt"}, {"preset": "outside/config.toml"}, {"card": "../outside"}]
    for change in [*wrong, {"changes": []}, {"text": 1}]:
        assert ask(served.address, "start", **good | change).status == 422
    for name in ("../outside", str(outside.resolve()), ".", ""):
        for path in ("write", "export", "resume", "stop", "forget"):
            assert ask(served.address, path, card=name).status == 422
        assert send(served.address, f"report?card={quote(name)}", method="GET")[0] == 422
    assert not served.jobs.listed()


def test_what_is_typed_reaches_no_shell_and_becomes_no_flag(served):
    name = "$(touch made); `touch made` --overwrite"
    assert not ask(served.address, "start", **draft(served, name=name))["problems"]
    served.work()
    assert records(Path("checkpoints", name))[-1]["step"] == 6 and not Path("made").exists()
    Path("secret.txt").write_text("the")
    refusal = ask(served.address, "write", card=name, prompt="--prompt-file=secret.txt")
    assert "'='" in refusal.text  # a character that the model lacks, so it was taken as a prompt


def test_a_report_is_made_anew_and_a_private_text_is_tested_before_a_download(served):
    folder = train(name="mine")
    (folder / "report.html").write_text("<script>planted</script>")
    status, page = send(served.address, "report?card=mine", method="GET")
    assert status == 200 and "planted" not in page and '"weights"' in page
    Path("text.txt").unlink()
    assert "recites" in ask(served.address, "export", card="mine").text
    assert '"weights"' in ask(served.address, "export", card="mine", public=True)["page"]


def test_a_job_that_fails_says_why_and_the_next_one_runs(served):
    doomed = draft(served) | {"text": upload(served.address, ("doomed.txt", TEXT))}
    for given in (doomed, draft(served), draft(served)):
        ask(served.address, "start", **given)
    ask(served.address, "stop", card="quick-3")
    Path(doomed["text"]).unlink()
    served.work()
    failed, finished, stopped = (served.cards()[name] for name in ("quick", "quick-2", "quick-3"))
    assert "doomed.txt" in failed["error"] and finished["ranked"] and stopped["job"] == "stopped"
    for name in ("quick", "quick-2", "quick-3"):
        ask(served.address, "forget", card=name)
    assert list(served.cards()) == ["quick-2"] == [p.name for p in Path("checkpoints").glob("q*")]


def test_only_runs_on_one_validation_text_are_set_together(served):
    Path("other.txt").write_text(TEXT[::-1])
    for values in ({}, {"n_layer": 1}, {"data": "other.txt"}, {"causal": False}):
        train(**values)
    cards = [served.cards()[name] for name in ("run", "run-2", "run-3", "run-4")]
    first, shallow, other, cheat = (card["run"] for card in cards)
    assert first["corpus"] == shallow["corpus"] == cheat["corpus"] != other["corpus"]
    assert "n_layer 1" in shallow["arm"] and "causal false" in cheat["arm"]
    assert [card["ranked"] for card in cards] == [True, True, True, False]


@pytest.mark.parametrize("damage", [b"", b"\0" * 99, b'{"step": 0, "elapsed": 1}\n', b"[1"])
@pytest.mark.parametrize("name", ["metrics.jsonl", "config.toml", "run.json"])
def test_a_damaged_run_does_not_hide_the_others(served, name, damage):
    (train() / name).write_bytes(damage)
    train(n_layer=1)
    assert served.cards()["run-2"]["ranked"] and send(served.address, "", method="GET")[0] == 200


def test_a_comparison_leaves_the_queue_only_when_it_has_its_result(served):
    train(), train(n_layer=1)
    ask(served.address, "compare", card="run", other="run-2", seeds=1)
    served.work()
    (name,) = (name for name, card in served.cards().items() if card["compares"])
    assert not served.jobs.listed() and "n_layer" in served.cards()[name]["result"][0]
    ask(served.address, "compare", card="run-2", other="run", seeds=2)
    ask(served.address, "stop", card=name)
    assert (served.cards()[name]["job"], served.cards()[name]["result"]) == ("stopped", [])
    ask(served.address, "resume", card=name)
    served.work()
    assert len(list(Path("checkpoints", name).glob("*-seed*"))) == 4 and len(served.cards()) == 3


@pytest.mark.parametrize("release", ["bee0a10", "907c162"])
def test_the_runs_and_comparisons_of_earlier_releases_have_their_cards(served, release):
    shutil.unpack_archive(ROOT / f"tests/fixtures/runs-{release}.zip", "checkpoints")
    cards = served.cards().values()
    assert all(card["run"] or card["result"] for card in cards)
    assert {card["compares"] for card in cards} == {True, False}


def test_a_port_that_is_taken_and_a_second_lab_are_refused(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cli("lab", "--no-browser", "--port", taken.getsockname()[1]).refused("--port")
    cli("lab", "--port=70000").refused("--port")
    (home,) = Path("cache").glob("lab-*")
    with open_jobs(home):
        cli("lab", "--no-browser").refused("already open")


@pytest.mark.slow
def test_the_lab_listens_on_the_port_that_it_is_given_and_closes_quietly():
    port = free_port()
    with lab(f"--port={port}") as (process, address):
        assert urlsplit(address).port == port and ask(address, "form", preset="quick")["fields"]
        process.terminate()
        assert process.communicate()[1] == "" and process.returncode == 0
    assert not list(Path().glob(".watch-*"))
