"""ONNX in onnxruntime, and GGUF in llama.cpp."""

import json
import math
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
from conftest import EXTRAS, ROOT, TEXT, TEXTBOOK, random_checkpoint, train

import chargpt

EXPORT = ["export", "--text-is-public"]
LLAMA = {"activation": "swiglu", "qk_norm": False, "token_shift": False, "block_size": 96}
CHINESE = (
    "满纸荒唐言，一把辛酸泪。\n都云作者痴，谁解其中味？\n假作真时真亦假，无为有处有还无。\n" * 40
)
LEARNS = LLAMA | {"n_embd": 24, "n_head": 3, "max_iters": 80, "learning_rate": 0.01}


@pytest.mark.parametrize(
    "form",
    [
        {"ngram_rows": 50, "activation": "swiglu", "attention_every": 2, "block_size": 600},
        TEXTBOOK | {"bias": True, "tie_head": True, "activation": "gelu", "n_layer": 1},
        EXTRAS | {"block_size": 40},
        pytest.param({"position": "sinusoidal", "causal": False}, marks=pytest.mark.external),
        pytest.param({"block_size": 1, "activation": "gelu_tanh"}, marks=pytest.mark.external),
        pytest.param({"block_size": 3, "activation": "relu"}, marks=pytest.mark.external),
    ],
    ids=str,
)
@pytest.mark.slow
def test_onnxruntime_gives_the_same_logits_at_any_batch_and_length(cli, form):
    onnxruntime, model = pytest.importorskip("onnxruntime"), random_checkpoint(**form)
    result = cli(*EXPORT, "--checkpoint=random.safetensors", "--format=onnx", "--out=model.onnx")
    assert (result.status, result.err) == (0, "") and len(result.out.splitlines()) == 1
    session, block_size = onnxruntime.InferenceSession("model.onnx"), model.config.block_size
    for shape in ((1, 1), (2, min(3, block_size)), (5, block_size)):
        ids = torch.randint(model.config.vocab_size, shape)
        (logits,) = session.run(["logits"], {"input_ids": ids.numpy()})
        assert chargpt.defect(torch.tensor(logits), model(ids)) < 1e-4
    vocabulary = json.loads(session.get_modelmeta().custom_metadata_map["vocabulary"])
    assert vocabulary["tokens"] == chargpt.load("random.safetensors").tokenizer.tokens
    assert str(ROOT).encode() not in Path("model.onnx").read_bytes()


def test_other_shapes_and_missing_packages_are_refused(cli, monkeypatch):
    train()
    cli(*EXPORT, "--format=gguf", "--out=m").refused("qk_norm", "--config llama")
    train(**LLAMA)
    for package, kind in (("gguf", "gguf"), ("onnxscript", "onnx")):
        monkeypatch.setitem(sys.modules, package, None)
        cli(*EXPORT, f"--format={kind}", "--out=m").refused(f".[{kind}]")
    assert not Path("m").exists()


def gguf_of(cli, *checkpoint):
    assert cli(*EXPORT, "--format=gguf", "--out=model.gguf", *checkpoint).status == 0
    return "model.gguf"


@contextmanager
def in_llama_cpp(path):
    """Serves a model on loopback, and gives a function that asks for a completion."""
    assert shutil.which("llama-server"), "Install llama.cpp to run this test."
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    exact = f"-m {path} -t 1 -np 1 -ctk f32 -ctv f32 -fa off --host 127.0.0.1 --log-disable"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(prompt, length, **options):
        body = {"prompt": prompt, "n_predict": length, "temperature": 0} | options
        with direct.open(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode()) as reply:
            return json.load(reply)

    with subprocess.Popen(["llama-server", *exact.split(), "--port", str(port)]) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), direct.open(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.05)
            yield ask
        finally:
            server.kill()


@pytest.mark.external
@pytest.mark.parametrize("tokenizer", ["char", "byte", "bpe"])
@pytest.mark.parametrize(
    ("text", "prompt"), [(TEXT, " To  me,\nthe"), (CHINESE, "味？\n假")], ids=["English", "Chinese"]
)
def test_llama_cpp_writes_our_greedy_text(cli, text, prompt, tokenizer):
    Path("text.txt").write_text(text)
    lm = chargpt.load(train(**LEARNS, tokenizer=tokenizer, vocab_size=300))
    with in_llama_cpp(gguf_of(cli)) as ask:
        ours, theirs = lm.generate(prompt, 45, temperature=0), ask(prompt, 45)["content"]
        assert theirs.rstrip("\ufffd") == ours and len(set(ours)) > 3
        if tokenizer == "char":  # the others know every character
            assert ask("Ω😀", 3, ignore_eos=True)["tokens_predicted"] == 3


@pytest.mark.external
def test_llama_cpp_has_our_probs_and_gives_the_added_tokens_none(cli):
    model, ids = random_checkpoint(**LLAMA, tie_head=True), list(range(3, 40))
    ours = model(torch.tensor([ids]))[0, -1].log_softmax(0).tolist()
    with in_llama_cpp(gguf_of(cli, "--checkpoint=random.safetensors")) as ask:
        (step,) = ask(ids, 1, n_probs=1000)["completion_probabilities"]
        hot = {"temperature": 5, "top_k": 0, "top_p": 1, "min_p": 0, "return_tokens": True}
        drawn = ask(ids, 50, **hot, seed=0)["tokens"]
    theirs = {token["id"]: token["logprob"] for token in step["top_logprobs"]}
    assert [theirs[index] for index in range(len(ours))] == pytest.approx(ours, abs=1e-3)
    assert max(p or -math.inf for index, p in theirs.items() if index >= len(ours)) < -80
    assert len(drawn) == 50 and max(drawn) < len(ours)


@pytest.mark.external
@pytest.mark.parametrize(
    ("separator", "prompt", "tokenizer"),
    [
        ("", "\nan", "char"),
        ("", "<|begin|>an", "char"),
        ("\n\n", "an", "char"),
        ("", "an", "bpe"),
        ("", "an", "byte"),
    ],
    ids=repr,
)
def test_a_list_model_stops_at_the_end_of_an_item_in_llama_cpp(cli, separator, prompt, tokenizer):
    names = [f"{a}{separator[:1]}{b}" for a in ("an", "bel", "cor") for b in ("na", "ton", "dre")]
    Path("text.txt").write_text((separator or "\n").join(names))
    lm = chargpt.load(train(**LEARNS, task="lines", separator=separator, tokenizer=tokenizer))
    with in_llama_cpp(gguf_of(cli)) as ask:
        reply = ask(prompt, 40)
    assert reply["stop_type"] == "eos"
    assert reply["content"].rstrip("\n") == lm.generate("an", temperature=0) != ""
