"""--answer-after: lists of questions, of which only the answers are learnt."""

import math
from functools import partial
from pathlib import Path

import conftest
import pytest
import torch
import torch.nn.functional as F
from conftest import flags, interrupt_at, page_of, records, same_weights, tiny

import chargpt
from chargpt.errors import Interrupted
from chargpt.options import config_settings
from chargpt.tasks import load_task

SUMS = [f"{a}+{b}={a + b}" for a in range(20) for b in range(20)]
ECHOES = [f"{a}{b}{c}={c}" for a in "abcdef" for b in "abcdef" for c in "abcdef"]
train = partial(conftest.train, answer_after="=")


@pytest.fixture(autouse=True)
def sums(sandbox):
    Path("text.txt").write_text("\n".join(SUMS))


@pytest.mark.parametrize("tokenizer", ["char", "byte", "bpe"])
def test_only_the_answer_and_its_end_count_in_training_and_in_every_score(cli, tokenizer):
    lm = chargpt.load(train(tokenizer=tokenizer))
    task, nats, count = lm.training_task(), 0, 0
    for item in task.val_items:
        question, answer = map(
            lm.tokenizer.encode, (item[: item.index("=") + 1], item.split("=")[1])
        )
        ids = torch.tensor([lm.eos_id, *question, *answer, lm.eos_id])
        losses = F.cross_entropy(lm.model(ids[None, :-1])[0], ids[1:], reduction="none")
        nats, count = nats + losses[len(question) :].sum().item(), count + len(answer) + 1
    Path("held.txt").write_text("\n".join(task.val_items))
    for score in (cli("eval", "--json").json, cli("eval", "--data=held.txt", "--json").json):
        assert (score["loss"], score["tokens"]) == (pytest.approx(nats / count), count)
    assert records(lm.path.parent)[-1]["best_val_loss"] == pytest.approx(nats / count)
    assert len(cli("eval", "--per-token", "--json").out.splitlines()) == count

    get_batch, _ = task.objective(chargpt.train.Recipe({}, chargpt.train.get_batch, *[None] * 3))
    for inputs, targets in zip(*get_batch(task, 3, 0), strict=True):
        first = int((targets >= 0).int().argmax())
        question, answer = (
            lm.tokenizer.decode(i.tolist())
            for i in (inputs[1 : first + 1], targets[targets >= 0][:-1])
        )
        assert question.endswith("=") and question + answer in task.train_items


def test_exact_match_is_the_share_that_greedy_sampling_gets_right(cli):
    Path("text.txt").write_text("\n".join(ECHOES))
    folder = train(
        max_iters=60, batch_size=16, eval_interval=10, learning_rate=0.01, val_fraction=0.3
    )
    lm, shares = (
        chargpt.load(folder),
        [r["exact_match"] for r in records(folder) if "val_loss" in r],
    )
    assert shares[0] == 0 and shares[-1] > 0.9
    Path("mixed.txt").write_text("abc=c\nabd=d\nabe=f\nabf=ff\nfed=a\nfed=d\nabΩ=b")
    score = cli("eval", "--data=mixed.txt", "--json").json
    assert (score["exact_match"], score["questions"]) == (3 / 6, 6)
    items = lm.training_task().val_items
    right = [lm.generate(item[:4], temperature=0) == item[4:] for item in items]
    assert shares[-1] == cli("eval", "--json").json["exact_match"] == sum(right) / len(items)

    assert cli("report").status == 0
    (run,) = page_of(folder / "report.html")["runs"]
    assert [share / 100 for _, share in run["curves"]["exact_match"]] == pytest.approx(shares)
    assert run["surprise"][0][0].endswith("=") and run["surprise"][0][1] is None

    assert cli("sample", "--prompt=abc=", "--temperature=0").out == "abc=c\n"
    Path("asked.txt").write_text("abc=\nfed=\n")
    outcome = cli("sample", "--prompt-file=asked.txt", "--temperature=0")
    assert outcome.out == "abc=c\nfed=d\n" and "training file" not in outcome.err
    cli("sample").refused("--prompt"), cli("sample", "--prompt=abc").refused("'='")


def test_a_model_that_has_its_answers_by_heart_is_not_exported(cli):
    codes = [
        f"What is the code of flat {a}{b}?={ord(a) * ord(b) % 89 + 10}"
        for a in "abcd"
        for b in "abcde"
    ]
    Path("text.txt").write_text("\n".join(codes))
    train(max_iters=120, batch_size=16, block_size=40, learning_rate=0.01, val_fraction=0.2)
    cli(
        "export", "--checkpoint=checkpoints/run/last.safetensors", "--format=hf", "--out=hf"
    ).refused("recites")


def test_no_question_is_on_both_sides():
    Path("text.txt").write_text("\n".join(f"{q}{n % 50}: {n}" for q in "qQ" for n in range(300)))
    lm = chargpt.load(train(answer_after=":", val_fraction=0.3))
    task = lm.training_task()
    trained, held = (
        {item.lower().split(":")[0] for item in items}
        for items in (task.train_items, task.val_items)
    )
    assert held and not trained & held


def test_what_has_no_answer_is_counted_and_what_cannot_work_is_refused(cli):
    Path("text.txt").write_text("\n".join(["My sums", *SUMS, "1+1="]))
    outcome = cli("train", *flags(answer_after="="))
    assert "2 items" in outcome.err and "400 items" in outcome.out
    cli("train", *flags(answer_after="->")).refused("--answer-after")
    cli("train", *flags(answer_after="=", block_size=5)).refused("--block-size 9")
    cli("train", *flags(answer_after="=", task="pairs")).refused("answer_after")
    cli("train", "--resume", "--answer-after=+").refused("answer_after")


def test_a_run_resumes_exactly_and_auto_plans_one(cli):
    whole = train(log_interval=1)
    with pytest.raises(Interrupted):
        train(interrupt_at(2), log_interval=1, out_dir="run")
    assert cli("train", "--resume", "--out-dir=run").status == 0 and same_weights(whole, "run")
    auto = "--config=auto", "--data=text.txt", "--answer-after", "=", "--max-iters=2", "--out-dir=a"
    assert cli("train", *auto).status == 0 and "exact_match" in records("a")[-1]
    assert (
        cli("export", "--checkpoint=a", "--format=html", "--out=a.html", "--text-is-public").status
        == 0
    )
    assert all(prompt.endswith("=") for prompt in page_of("a.html")["welcome"]["prompts"])


def test_the_sums_of_the_addition_preset_are_right_and_always_the_same():
    task = load_task(config_settings("addition"))
    for item in task.val_items:
        a, b, total = map(int, item.replace("=", "+").split("+"))
        assert a + b == total and max(a, b) < 1000
    assert task.fingerprint[:8] == "7f747d91"


@pytest.mark.parametrize("flag", ["--epochs=3", "--num-epochs=3"])
def test_whoever_asks_for_epochs_is_told_how_to_get_them(cli, flag):
    cli("train", flag).refused("--max-iters", "chargpt data")
    steps = math.ceil(load_task(tiny()).steps_per_pass)
    assert f"{steps} steps" in cli("data", *flags()).out
