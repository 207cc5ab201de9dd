"""Usual edits to model.py, through every command: each is followed, or refused by name."""

import json
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from checkouts import CONVOLUTION, LEARNS, THREE_FILES, training
from conftest import TEXTBOOK, flags, page_of, records, train
from test_exports import in_llama_cpp

import chargpt

os.environ.setdefault("HF_MODULES_CACHE", tempfile.mkdtemp())  # read on import

PLAIN = {"qk_norm": False, "token_shift": False}
FORMS = {
    "fast": {"ngram_rows": 50},
    "llama": PLAIN | {"activation": "swiglu"},
    "textbook": TEXTBOOK | {"activation": "gelu_tanh", "bias": True, "attention_bias": False},
}
EXPERTS = '''class Experts(nn.Module):
    """Each position goes to one of three feed-forwards."""

    def __init__(self, config):
        super().__init__()
        plain = type(config)(**vars(config) | {"token_shift": False})
        self.shift = TokenShift(config) if config.token_shift else None
        self.router = nn.Linear(config.n_embd, 3, bias=False)
        self.experts = nn.ModuleList(FeedForward(plain) for _ in range(3))

    def forward(self, x, context):
        x = x if self.shift is None else self.shift(x, context)
        probs = self.router(x).softmax(-1)
        add_loss(0.03 * probs.mean((0, 1)).square().sum())
        gates, chosen = probs.max(-1)
        mixed = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            if (chosen == index).any():
                mixed[chosen == index] = expert(x[chosen == index], context)
        return mixed * gates[..., None]


class FeedForward('''
SQUASH = '''class Squash(nn.Module):
    """Dynamic tanh."""

    def __init__(self):
        super().__init__()
        self.slope = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return (self.slope * x).tanh()


def make_norm(config, affine=False):
    return Squash()


def old_norm('''


class Edit(NamedTuple):
    changes: tuple[str, ...]  # old and new texts, in turn
    named: str | None  # by the formats that can't hold it
    flags: dict = {}  # noqa: RUF012
    cached: bool = True
    traceable: bool = True


EDITS = {
    "a new setting": Edit(
        (
            *("    vocab_size: int\n", "    vocab_size: int\n    cap: float = 0.0\n"),
            *("return logits\n", "return self.config.cap * logits.tanh()\n"),
        ),
        "last",
        {"cap": 3},
    ),
    "a new layer": Edit(CONVOLUTION, "blocks.0.feed_forward_norm", cached=False),
    "fewer weights": Edit(("config.n_embd, config.hidden_dim", "config.n_embd, 8"), None),
    "another norm": Edit(("def make_norm(", SQUASH), "blocks.0.attention_norm"),
    "ALiBi": Edit(
        (
            "self.qkv = ",
            "slopes = 0.5 ** torch.arange(1.0, 1 + config.n_head)[:, None, None]; "
            "self.register_buffer('slopes', slopes, persistent=False); self.qkv = ",
            "return weights @ value",
            "near = weights * (self.slopes * torch.arange(key.size(2))).softmax(-1); "
            "return near / near.sum(-1, keepdim=True) @ value",
        ),
        "blocks.0.attention ",
    ),
    "a mixture of experts": Edit(
        ("= FeedForward(", "= Experts(", "class FeedForward(", EXPERTS),
        "blocks.0.feed_forward.up.weight",
        traceable=False,
    ),
}
IDS = torch.arange(3, 19)[None]
TRUTH = """
import chargpt, torch
lm = chargpt.load({form!r})
ids = torch.tensor([lm.tokenizer.encode("the")])
for _ in range(12):
    ids = torch.cat((ids, lm.model(ids)[:, -1:].argmax(-1)), 1)
logits = lm.model(torch.arange(3, 19)[None]).tolist()
print(json.dumps([logits, ids[0].tolist(), lm.tokenizer.decode(ids[0].tolist())]))
"""


def export(form, kind):
    return ["export", f"--checkpoint={form}", f"--format={kind}", f"--out={form}.{kind}"]


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_goes_through_every_command(checkout, cli, edit):
    checkout.edit("model.py", *edit.changes)
    commands = {}
    for form, values in FORMS.items():
        commands[form, "train"] = training(form, **values, **edit.flags)
        commands[form, "truth"] = TRUTH.format(form=form)
        commands[form, "hf"] = export(form, "hf")
    for form, kind in (("fast", "html"), ("llama", "gguf"), ("textbook", "mllm")):
        commands[kind] = export(form, kind)
    greedy = ["--prompt=the", "--temperature=0", "--max-new-tokens=12"]
    commands |= {
        "sample": ["sample", "--checkpoint=fast", *greedy],
        "eval": ["eval", "--checkpoint=fast", "--json"],
        "report": ["report", "fast"],
        "copy": "import shutil; shutil.copytree('fast', 'more')",
        "resume": ["train", "--resume", "--out-dir=more", "--max-iters=40"],
    }
    done = dict(zip(commands, checkout.run(*commands.values()), strict=True))

    for name in (("fast", "train"), "sample", "eval", "report", "resume"):
        assert done[name].status == 0 and "Warning" not in done[name].err, done[name].err
    assert (
        records("fast")[-1]["val_loss"] != records(train(**LEARNS, **FORMS["fast"]))[-1]["val_loss"]
    )
    assert done["eval"].json["loss"] == pytest.approx(
        records("fast")[-1]["best_val_loss"], abs=1e-4
    )
    assert records("more")[-1]["val_loss"] < records("fast")[0]["val_loss"] - 0.5
    assert done["sample"].out == done["fast", "truth"].json[2] + "\n"
    assert ("--cache false" not in done["sample"].err) == edit.cached
    report = page_of("fast/report.html")
    assert report["runs"][0]["attention"] and (report["model"] is None) == bool(edit.named)

    for form, kind in (("fast", "html"), ("llama", "gguf"), ("textbook", "mllm")):
        assert Path(f"{form}.{kind}").exists() == (not edit.named)
        if edit.named:
            done[kind].refused("model.py", edit.named, "--format hf")
            assert f"{form}.{kind}" not in done[kind].out
    if not edit.named:  # the unedited code can then read the file
        assert cli("import", "textbook.mllm", "--out=back").status == 0
        logits = torch.tensor(done["textbook", "truth"].json[0])
        assert chargpt.defect(chargpt.load("back").model(IDS), logits) < 1e-4

    transformers = pytest.importorskip("transformers")
    for form, native in (("fast", "chargpt"), ("llama", "llama"), ("textbook", "gpt2")):
        assert done[form, "hf"].status == 0
        kind = json.loads(Path(f"{form}.hf/config.json").read_text())["model_type"]
        assert kind == ("chargpt" if edit.named else native)
        theirs = transformers.AutoModelForCausalLM.from_pretrained(
            f"{form}.hf", trust_remote_code=True
        )
        logits, ids, _ = done[form, "truth"].json
        assert chargpt.defect(theirs(IDS).logits, torch.tensor(logits)) < 1e-4
        start = torch.tensor([ids[:3]])
        written = theirs.generate(start, attention_mask=torch.ones_like(start), max_new_tokens=12)
        assert written[0].tolist() == ids

    undone = cli("sample", "--checkpoint=fast")
    undone.refused("--code")
    assert "corrupt" not in undone.err


@pytest.mark.external
def test_onnx_follows_the_edits_that_can_be_traced(checkout):
    """All in one model, since a trace takes many seconds."""
    import onnxruntime

    values = FORMS["fast"] | {"n_layer": 1}
    for edit in EDITS.values():
        if edit.traceable:
            checkout.edit("model.py", *edit.changes)
            values |= edit.flags
    _, truth, exported = checkout.run(
        training("fast", **values), TRUTH.format(form="fast"), export("fast", "onnx")
    )
    assert exported.status == 0, exported.err
    (logits,) = onnxruntime.InferenceSession("fast.onnx").run(None, {"input_ids": IDS.numpy()})
    assert chargpt.defect(torch.tensor(logits), torch.tensor(truth.json[0])) < 1e-4


@pytest.mark.external
def test_onnx_names_the_line_that_it_cannot_trace(checkout):
    checkout.edit("model.py", *EDITS["a mixture of experts"].changes)
    _, exported = checkout.run(training("fast", max_iters=1), export("fast", "onnx"))
    exported.refused("model.py", "(chosen == index).any()")
    assert len(exported.err) < 600 and not Path("fast.onnx").exists()


@pytest.mark.external
def test_a_trace_that_is_right_only_at_its_own_length_is_refused(checkout):
    checkout.edit("model.py", "return logits\n", "return logits * (1 + (len(x) == 1))\n")
    _, exported = checkout.run(training("fast", n_layer=1), export("fast", "onnx"))
    exported.refused("model.py", "[1, 16]")


@pytest.mark.external
def test_llama_cpp_has_the_probs_of_an_edited_model(checkout):
    checkout.edit("model.py", *EDITS["fewer weights"].changes)
    _, truth, exported = checkout.run(
        training("llama", **FORMS["llama"]), TRUTH.format(form="llama"), export("llama", "gguf")
    )
    assert exported.status == 0
    with in_llama_cpp("llama.gguf") as ask:
        (step,) = ask(IDS[0, :12].tolist(), 1, n_probs=1000)["completion_probabilities"]
    ours = torch.tensor(truth.json[0])[0, 11].log_softmax(0).tolist()
    theirs = {token["id"]: token["logprob"] for token in step["top_logprobs"]}
    assert [theirs[index] for index in range(len(ours))] == pytest.approx(ours, abs=1e-3)


def test_an_edit_that_shows_only_far_into_a_text_is_seen(checkout):
    window = "(scores - 9 * torch.ones_like(scores).tril(-150)).softmax("
    checkout.edit("model.py", "scores.softmax(", window)
    long = FORMS["llama"] | {"block_size": 200, "max_iters": 8}
    _, exported, sampled = checkout.run(
        training("llama", **long), export("llama", "gguf"), ["sample", "--checkpoint=llama"]
    )
    exported.refused("blocks.0.attention")
    assert "--cache false" in sampled.err


@pytest.mark.parametrize("name", ["bends.py", "layers/bends.py"])
def test_a_module_beside_model_py_is_kept_with_the_run_and_stops_an_export(checkout, cli, name):
    (checkout.folder / name).parent.mkdir(exist_ok=True)
    (checkout.folder / name).write_text("def bend(x):\n    return x.sin()\n")
    module = name.removesuffix(".py").replace("/", ".")
    checkout.edit("model.py", "import math\n", f"import math\nfrom {module} import bend\n")
    checkout.edit("model.py", "F.relu(x).square()", "bend(x)")
    _, exported = checkout.run(training("fast"), export("fast", "hf"))
    exported.refused(name)
    assert Path("fast/code", name).exists() and not Path("fast.hf").exists()
    assert cli("train", *flags(out_dir="fast"), "--overwrite").status == 0
    assert sorted(path.name for path in Path("fast").glob("code*/*")) == sorted(THREE_FILES)


def test_weights_from_another_program_are_not_run_by_an_edited_model_in_silence(checkout, cli):
    train(out_dir="textbook", max_iters=30, **FORMS["textbook"])
    assert cli(*export("textbook", "mllm")).status == 0
    assert cli("import", "textbook.mllm", "--out=control").err == ""
    checkout.edit("model.py", "math.sqrt(query.size(-1))", "0.1")
    imported, sampled = checkout.run(
        ["import", "textbook.mllm", "--out=back"], ["sample", "--checkpoint=back"]
    )
    assert imported.status == 0 == cli("sample", "--checkpoint=back").status
    sampled.refused("model.py", "--current-code")
