import http.client
import json
import math
import os
import random
import re
import shlex
import shutil
import signal
import time
import webbrowser
from contextlib import closing, redirect_stdout
from pathlib import Path
from queue import Queue
from types import SimpleNamespace
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest
from conftest import TEXT, AtStep, page_of, posix_only, records
from test_records import flags, train

import chargpt
from chargpt import limits
from chargpt.corpus.tokenizers import Tokenizer
from chargpt.errors import Interrupted, UserError
from chargpt.inference.copying import CopyFinder, copied_positions
from chargpt.inference.stand_ins import with_stand_ins
from chargpt.monitor.display import Display
from chargpt.page import live
from chargpt.page.access import new_channel, save_channel, saved_channel
from chargpt.page.document import page_data
from chargpt.page.server import PageServer
from chargpt.tasks.base import ngram_losses

NAMES = [f"{first}{last}" for first in ("an", "em", "li", "zo") for last in ("a", "ra", "y")]
LIST = {"task": "lines", "max_iters": 4}  # its report draws short items, and so is quick


def reported(cli, *folders):
    """What `chargpt report` shows of each run."""
    assert cli("report", *folders, "--out=shown.html").status == 0
    return page_of("shown.html")["runs"]


def interrupted(folder):
    stop = AtStep(2, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(Interrupted):
        train(stop, out_dir=folder, log_interval=1, **LIST)


def test_baselines_of_a_text_that_alternates():
    losses = ngram_losses(np.arange(10_000) % 2, np.arange(100) % 2, 2)
    assert losses == pytest.approx({"unigram": math.log(2), "bigram": 0}, abs=1e-3)


def test_only_long_enough_runs_count_as_copied():
    copied = copied_positions(np.array([9, 3, 4, 5, 6, 9, 1, 2, 0]), np.arange(9), span=3)
    assert copied.nonzero()[0].tolist() == [1, 2, 3, 4]


def test_the_report_shows_validation_text_and_causal_attention(cli):
    (run,) = reported(cli, train(n_layer=2))
    assert TEXT[5401:].startswith("".join(text for text, _ in run["surprise"]))
    head = np.array(run["attention"][1]["heads"][0])
    assert not np.triu(head, 1).any() and abs(head.sum(1) - 100).max() < 9
    assert run["baselines"]["bigram"] < run["baselines"]["unigram"] < run["baselines"]["ln(vocab)"]


def test_a_run_whose_corpus_is_gone_still_gets_its_curves(cli):
    folder = train(task="lines", block_size=90)
    assert reported(cli, folder)[0]["copying"]["share"] < 1
    Path("text.txt").unlink()
    (run,) = reported(cli, folder)
    assert run["curves"]["val_loss"] and "moved" in run["note"]
    cli("report", "absent").refused("absent", "run")


def test_the_report_knows_how_a_run_ended(cli):
    interrupted("run")
    assert reported(cli, "run")[0]["status"] == "interrupted"
    assert cli("train", "--resume", "--out-dir=run").status == 0
    assert reported(cli, "run")[0]["status"] == "finished"
    assert "ended" not in Path("run/metrics.jsonl").read_text()
    diverged = train(task="lines", learning_rate=30, weight_decay=0)
    assert reported(cli, diverged)[0]["status"] == "diverged"


@pytest.mark.parametrize("kind", [{}, {"tokenizer": "byte"}, {"task": "lines"}], ids=str)
def test_a_shared_page_holds_no_path_and_samples_only_of_a_public_text(cli, tmp_path, kind):
    secrets = ["dear diary, é, I have told nobody of this", "my pin"]
    Path("private").mkdir()
    Path("private/diary.txt").write_text("".join(f"{line}\n" for line in secrets) * 40)
    values = {"data": tmp_path / "private/diary.txt", "block_size": 48, "sample_tokens": 200} | kind
    values |= {"val_data": "text.txt"}
    folder = train(**values, max_iters=70, learning_rate=0.03)
    assert "I have told nobody" in Path(folder, "samples.txt").read_text()

    export = "export", "--format=html", "--out=model.html", "--overwrite", "--checkpoint"
    assert cli(*export, folder).status == 0  # its best weights are the untrained ones
    assert not re.search("I have told nobody|diary", Path("model.html").read_text())
    assert cli(*export, folder, "--text-is-public").status == 0
    page, data = Path("model.html").read_text(), page_of("model.html")
    assert data["model"] and "I have told nobody" in data["runs"][0]["samples"][-1][1]
    for private in ("diary.txt", tmp_path.name, "checkpoints/"):
        assert private not in page
    shutil.copy(folder / "best.safetensors", "alone.safetensors")
    assert cli(*export, "alone.safetensors", "--text-is-public").status == 0
    assert not page_of("model.html")["runs"]


@posix_only
def test_a_report_is_as_private_as_the_most_private_of_its_runs(cli):
    public = train(out_dir="public", **LIST)
    Path("diary.txt").write_text(TEXT)
    Path("diary.txt").chmod(0o600)
    for folders, readable in (([public], True), ([public, train(data="diary.txt", **LIST)], False)):
        assert cli("report", *folders, "--out=page.html").status == 0
        assert bool(Path("page.html").stat().st_mode & 0o077) == readable


def test_past_the_limit_the_report_has_no_playground_and_export_refuses(cli, monkeypatch):
    folder = train(**LIST)
    export = "export", "--format=html", "--checkpoint", folder
    cli(*export, "--out=model.txt").refused(".html")
    monkeypatch.setattr(limits, "PAGE_PARAMETERS", 100)
    cli(*export, "--out=model.html").refused("too large")
    assert cli("report").status == 0 and not Path("model.html").exists()
    data = page_of(folder / "report.html")
    assert data["model"] is None and "too large" in data["notices"][0] and data["runs"]


def test_the_default_model_makes_a_page_under_8_megabytes(cli):
    assert (
        cli(
            "train", "--max-iters=0", "--data=text.txt", "--val-fraction=0.05", "--sample-tokens=0"
        ).status
        == 0
    )
    assert cli("export", "--format=html", "--out=model.html").status == 0
    assert 1e6 < Path("model.html").stat().st_size < 8e6


def get(address, host=None):
    parts = urlsplit(address)
    connection = http.client.HTTPConnection(parts.hostname, parts.port)
    headers = {} if host is None else {"Host": host}
    connection.request("GET", f"{parts.path}?{parts.query}", headers=headers)
    with closing(connection), connection.getresponse() as response:
        return response.status, response.read().decode()


@pytest.fixture
def opened(monkeypatch):
    """What each browser has on its command line. None connects, and the wait takes no time."""
    addresses, slept, monotonic = Queue(), [], time.monotonic
    monkeypatch.setenv("DISPLAY", ":0")
    monkeypatch.setattr(webbrowser, "get", lambda: SimpleNamespace(open=addresses.put))
    monkeypatch.setattr(time, "sleep", slept.append)
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + sum(slept))
    return addresses


def test_the_server_gives_its_page_for_its_key_and_nothing_else():
    with closing(PageServer(lambda: page_data("</script> mine"))) as server:
        root, key = server.address.split("/?")
        listening = [each.laddr for each in psutil.Process().net_connections() if not each.raddr]
        assert {ip for ip, port in listening if port == server.channel.port} == {"127.0.0.1"}
        status, page = get(server.address)
        assert status == 200 and "\\u003c/script> mine" in page
        assert get(server.address, "localhost:1234")[0] == 200
        for wrong in ("", "key=", key[:-1], f"{key}0", "key=%C3%A9", f"key={server.salt}"):
            assert get(f"{root}/?{wrong}")[0] == get(f"{root}/events?{wrong}")[0] == 403
        hello = get(f"{root}/hello?challenge={server.salt}")[1]
        assert not any(part in hello for part in (server.key, server.channel.secret, "mine"))
        for host in ("example.com", "127.0.0.1.example.com", "localhost@example.com", ""):
            assert get(server.address, host)[0] == get(f"{root}/events?{key}", host)[0] == 403
        for path in ("/text.txt", "/../text.txt", "/events/..", "/main.js"):
            assert get(f"{root}{path}?{key}")[0] == 404


def test_a_key_ends_with_its_process_and_a_secret_with_its_port():
    with closing(PageServer(lambda: page_data("mine"))) as first:
        pass
    with closing(PageServer(lambda: page_data("mine"), first.channel)) as second:
        assert second.channel == first.channel
        assert (get(first.address)[0], get(second.address)[0]) == (403, 200)
        with closing(PageServer(lambda: page_data("mine"), first.channel)) as displaced:
            assert displaced.channel.secret != first.channel.secret
            assert get(displaced.address)[0] == 200


@posix_only
def test_the_key_is_on_no_command_line_and_in_no_file_that_others_can_read(capsys, opened):
    with live.LivePage("mine", [[train(max_iters=0)]]) as page:
        address, secret = capsys.readouterr().out.split()[-1], page.snapshot()["served"]["secret"]
        key = address.partition("key=")[2]
        files = {path: path.read_bytes() for path in Path.cwd().rglob("*") if path.is_file()}
        telling = [path for path in files if re.search(f"{key}|{secret}".encode(), files[path])]
        assert [path.stat().st_mode & 0o777 for path in telling] == [0o600] * 2
        given = opened.get(timeout=60)
        (redirect,) = (path for path in telling if path.as_uri() == given)
        assert key not in given and address in redirect.read_text()
    assert not redirect.exists()


@posix_only
@pytest.mark.parametrize("mode", [0o644, 0o600])
def test_the_key_is_kept_out_of_a_log_that_others_can_read(opened, mode):
    with open("train.log", "w") as log, redirect_stdout(log):
        Path("train.log").chmod(mode)
        with live.LivePage("mine", [[train(max_iters=0)]]):
            log.flush()
            place = Path("train.log").read_text().split()[-1]
            assert ("key=" in place) == (mode == 0o600)
            assert "key=" in place or "key=" in Path(place).read_text()


@posix_only
def test_a_secret_that_others_could_read_is_not_used_again():
    save_channel(Path("run"), channel := new_channel())
    assert saved_channel(Path("run")) == channel and not saved_channel(Path("other"))
    next(Path("cache").glob("watch-*")).chmod(0o644)
    assert not saved_channel(Path("run"))


def test_watching_opens_a_browser_and_spares_a_page_of_the_users(cli, opened):
    Path("mine").mkdir()
    Path("mine/report.html").write_text("mine")
    assert cli("train", *flags(**LIST), "--watch", "--out-dir=mine").status == 0
    assert urlsplit(opened.get(timeout=60)).scheme == "file" and opened.empty()
    assert Path("mine/report.html").read_text() == "mine"


def test_the_live_page_follows_a_run_that_moves(opened):
    told = []
    inner = Display()
    inner.move = told.append
    with live.Watched(inner) as display:
        display.begin(train(out_dir="old", **LIST), dict)
        before = display.page.snapshot()
        Path("old").rename("new")
        assert display.page.snapshot()["runs"] == before["runs"] != []
        display.move(Path("new"))
        after = display.page.snapshot()
    assert told == [display.folder] == [Path("new")] and after["title"] == "new"
    assert after["served"]["to_report"].endswith("new") and Path("new/report.html").exists()
    assert saved_channel(Path("new").resolve()).secret == before["served"]["secret"]
    assert not Path("old").exists()


def test_the_live_page_follows_a_comparison_that_moves_and_outlasts_one_that_is_gone(opened):
    arms = [[train(out_dir=f"old/{name}", max_iters=0)] for name in "ab"]
    with live.LivePage("two", arms, ["a", "b"]) as page:
        Path("old").rename("new")
        assert page.snapshot()["runs"] == []
        page.arms = [[Path("new", name)] for name in "ab"]
        assert [run["arm"] for run in page.snapshot()["runs"]] == ["a", "b"]
        assert page.snapshot()["served"]["to_report"].endswith("new")
        shutil.rmtree("new")
        assert len(page.snapshot()["runs"]) == 2


def test_a_timed_run_that_is_extended_counts_its_earlier_time(clock):
    clock.step = lambda now: 1.0
    page, seen = live.LivePage("run", [[Path("run")]]), []
    train(out_dir="run", max_minutes=0.5)
    look = AtStep(records("run")[-1]["step"] + 1, lambda: seen.append(page.snapshot()))
    train(look, resume=True, out_dir="run", max_minutes=1, log_interval=1)
    assert seen[0]["live"]["share"] == pytest.approx(0.5, abs=0.05)
    assert seen[0]["live"]["last_step"] == pytest.approx(records("run")[-1]["step"], rel=0.1)


def run_as_shown(cli, command):
    _, script, *words = shlex.split(command)
    return cli(*words) if Path(script).name == "chargpt" else cli(Path(script).stem, *words)


def test_the_command_that_a_report_shows_resumes_its_own_run(cli):
    folders = Path("checkpoints/it's older"), Path("checkpoints/newer")
    for folder in folders:
        interrupted(folder)
    cli("export", "--checkpoint", folders[0], "--format=html", "--out=a.html", "--text-is-public")
    assert "command" not in page_of("a.html")["runs"][0]  # it has a path
    assert run_as_shown(cli, reported(cli, folders[0])[0]["command"]).status == 0
    assert [chargpt.Run(folder).status for folder in folders] == ["finished", "interrupted"]


def test_the_other_commands_that_a_report_shows_name_their_run_too(cli):
    folder = train(task="lines", learning_rate=1e-9)
    train(max_iters=0)
    assert "text.txt" in run_as_shown(cli, reported(cli, folder)[0]["command"]).out
    Path("text.txt").rename("moved.txt")
    command = reported(cli, folder)[0]["note"].splitlines()[-1]
    assert run_as_shown(cli, command.replace("PATH", "moved.txt")).status == 0
    assert page_of(folder / "report.html")["runs"][0]["surprise"]


def test_an_overlay_replaces_no_other_page(cli):
    first, second, third = (train(out_dir=name, **LIST) for name in "abc")
    sets = [first], [first, second], [first, third], [first, second]
    paths = [cli("report", *folders).out.split()[-1] for folders in sets]
    shown = ["".join(run["name"] for run in page_of(path)["runs"]) for path in paths]
    assert shown == ["a", "ab", "ac", "ab"] and len(set(paths)) == 3


def test_items_count_as_copied_though_their_list_was_read_as_running_text(cli):
    Path("text.txt").write_text("\n".join(random.Random(0).choices(NAMES, k=2000)))
    folder = train(task="text", max_iters=60, learning_rate=0.02)
    assert reported(cli, folder)[0]["copying"]["share"] > 0.5
    speaker = next(line for line in TEXT.splitlines() if 3 < len(line) < 12)
    assert CopyFinder(TEXT).share([speaker]) == 0  # a play is no list


def scored_on(folder, digest, left_out=0):
    validation = {"digest": digest, "left_out": left_out, "of": 600, "unit": "characters"}
    log = records(folder)
    log[0].pop("validation", None)
    log[0] |= {"validation": validation | {"seen": False}} if digest else {}
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in log))
    return folder


def test_runs_are_drawn_together_only_if_they_were_scored_on_one_text(cli):
    def corpora(*folders):
        return [run["corpus"] for run in reported(cli, *folders)]

    Path("other.txt").write_text(TEXT[100:])
    whole = scored_on(train(**LIST), "5eed")
    cut = scored_on(shutil.copytree(whole, Path("cut")), "c0de", left_out=99)
    earlier = scored_on(shutil.copytree(whole, Path("earlier")), None)
    same_text = scored_on(train(data="other.txt", **LIST), "5eed")
    in_bytes = scored_on(train(tokenizer="byte", **LIST), "5eed")
    assert corpora(whole, cut, same_text, in_bytes) == [0, 1, 0, 2]
    assert corpora(whole, cut, earlier) == [0, 1, 0]
    page = live.LivePage("live", [[whole], [cut], [same_text]], "abc")
    assert [run["corpus"] for run in page.snapshot()["runs"]] == [0, 1, 0]
    (outline,) = reported(cli, cut)
    assert outline["held_out"]["left_out"] == 99 and "c0de" not in json.dumps(outline)


def test_weights_that_are_refused_leave_the_curves_and_the_reason(cli):
    folder = train(**LIST)
    for path in folder.glob("*.safetensors"):
        os.truncate(path, 5000)
    assert cli("report").status == 0
    data = page_of(folder / "report.html")
    (run,) = data["runs"]
    assert run["curves"]["val_loss"] and not data["model"] and "surprise" not in run
    assert "truncated" in run["note"] and "truncated" in data["notices"][0]


@pytest.mark.parametrize(
    ("known", "typed", "read"),
    [
        ("an", "Anna ", "anna"),
        ("zoe", "Zoë", "zoe"),
        ("zoeë", "ZOË", "zoë"),
        ("so.- ", "so… so — so", "so... so - so"),
        ("so—", "so-so", "so—so"),
        ("Aaeostr", "Æstraße", "Aestrasse"),
        ('"a', "«a»", '"a"'),
        ("αβ", "ά", "α"),
    ],
)
def test_a_prompt_is_read_as_the_nearest_characters_and_that_is_said(caplog, known, typed, read):
    assert with_stand_ins(typed, Tokenizer(known)) == read and caplog.records


@pytest.mark.parametrize("typed", [" ", "が", "…", "😀"])
def test_what_has_nothing_near_it_is_still_refused(typed):
    tokenizer = Tokenizer("aか")
    with pytest.raises(UserError):
        tokenizer.encode(with_stand_ins(typed, tokenizer))
