import json
import random
import re
from dataclasses import fields
from pathlib import Path

import pytest
import torch
from conftest import TEXT, TEXTBOOK, page_of, random_checkpoint, train
from pages import chromium, expect, exported, visit, write, written  # noqa: F401

import chargpt
from chargpt.corpus.tokenizers import ByteTokenizer
from chargpt.page.document import script
from chargpt.parity import trial_ids
from chargpt.settings import FROM_THE_TEXT

pytestmark = pytest.mark.browser

SHAPES = {
    "fast": {},
    "textbook": TEXTBOOK | {"bias": True, "tie_head": True, "activation": "gelu", "init": "gpt2"},
    "sinusoids": {"position": "sinusoidal", "n_embd": 15, "n_head": 3, "activation": "relu"},
    "llama": {"rotary_base": 9, "rms_epsilon": 0.5, "rms_gain": True, "n_head": 4, "n_kv_head": 2},
    "n-grams": {"ngram_rows": 37, "n_embd": 18, "n_head": 1, "activation": "swiglu", "ffn_dim": 7},
    "words": {"ngram_rows": 37, "wide_ngrams": True, "word_rows": 29, "n_embd": 18, "n_head": 1},
    "copying": {"copying": True, "tie_head": True, "block_size": 40},
    "window": {"attention_window": 3, "block_size": 40, "copying": True},
    "sparse": {"n_layer": 3, "attention_every": 2, "tie_head": True, "ffn_ratio": 1.5},
    "biases": {"bias": True, "attention_bias": False, "activation": "gelu_tanh", "dropout": 0.5},
    "norm": {"norm": "layer", "block_size": 5},
    "no mask": {"causal": False},
    "bytes": {"tokenizer": ByteTokenizer(), "ngram_rows": 11, "word_rows": 11},
}
LOGITS = """(ids) => {
  const gpt = new Gpt(JSON.parse(document.getElementById("data").textContent).model);
  return gpt.forward(ids, new KVCache()).map((logits) => [...logits]);
}"""


def distance(page, model):
    ids = trial_ids(model)[0]
    logits = page.evaluate(
        f"(ids) => {{ {script('engine/gpt.js')} return ({LOGITS})(ids); }}", ids.tolist()
    )
    return (torch.tensor(logits) - model.eval()(ids[None])[0]).abs().max().item()


def test_the_shapes_cover_every_setting_and_activation():
    varied = {name for shape in SHAPES.values() for name in shape}
    assert {field.name for field in fields(chargpt.GPTConfig)} - varied == {*FROM_THE_TEXT}
    assert {shape.get("activation", "relu2") for shape in SHAPES.values()} == {
        *chargpt.model.ACTIVATIONS
    }


@pytest.mark.parametrize("shape", SHAPES)
def test_logits_and_greedy_text_are_pytorchs(cli, visit, shape):
    model = random_checkpoint(**SHAPES[shape])
    page, lm = visit(exported(cli)), chargpt.load("random.safetensors")
    assert distance(page, model) < 1e-3
    for prompt in ("", "the 红楼😀", TEXT[:40]):
        assert write(page, prompt, 50) == [prompt + lm.generate(prompt, 50, temperature=0)]


def test_a_large_model_travels_in_half_precision(cli, visit):
    starter = chargpt.load("builtin:starter")  # whose weights float16 holds exactly
    assert (
        cli("export", "--checkpoint=builtin:starter", "--format=html", "--out=s.html").status == 0
    )
    page = visit(Path("s.html"))
    assert Path("s.html").stat().st_size < 3 * sum(w.numel() for w in starter.model.parameters())
    assert distance(page, starter.model) < 1e-3
    assert write(page, "It was", 30) == ["It was" + starter.generate("It was", 30, temperature=0)]


def test_a_page_whose_engine_goes_wrong_says_so_and_does_not_generate(cli, visit):
    model, data = random_checkpoint(), page_of(exported(cli))
    data["model"]["config"]["activation"] = "relu"
    page = visit(written(data))
    assert distance(page, model) > 1e-2
    expect(page.get_by_role("alert")).to_contain_text("PyTorch")
    assert page.get_by_role("button", name="Write").count() == 0


def test_a_chosen_character_shows_pytorchs_probs_and_attention(cli, visit):
    model, lm = random_checkpoint(), chargpt.load("random.safetensors")
    page = visit(exported(cli), width=390)
    (text,) = write(page, "the red", 30)
    characters = page.locator("#output span")

    # Typed; generated; and generated after the context was refilled from its newer half.
    for index, first in ((5, 0), (12, 0), (20, 9)):
        probs = model(torch.tensor([lm.tokenizer.encode(text[first:index])]))[0, -1].softmax(-1)
        characters.nth(index - 1).click()
        page.keyboard.press("ArrowRight")
        page.get_by_role("button", name="Block 2, head 1").click()
        expect(page.locator("#output .chosen")).to_have_text(text[index])
        weights = lm.attention(text[first:index])[1, 0, -1]
        strongest = characters.nth(first + int(weights.argmax()))
        expect(strongest).to_have_attribute("style", f"--shade: {100 * weights.max().sqrt():.0f}%;")
        shown = [float(x) for x in re.findall(r"([\d.]+)%", page.inner_text(".probs"))]
        assert shown[:7] == pytest.approx((100 * probs.topk(7).values).tolist(), abs=0.51)
        assert not characters.nth(index).get_attribute("style")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_it_stops_draws_at_random_and_names_an_unknown_character(cli, visit):
    random_checkpoint(n_embd=128, n_layer=6)
    page = visit(exported(cli))
    assert write(page, "", 40, temperature=1) != write(page, "", 40, temperature=1)
    write(page, "the ж", 5)
    expect(page.locator("#playground .warning")).to_contain_text("ж")

    page.get_by_label("Prompt").fill("")
    page.locator("#playground input[type=number]").fill("20000")
    page.get_by_role("button", name="Write").click()
    expect(page.locator("#output span").nth(50)).to_be_attached()
    page.get_by_role("button", name="Stop").click()
    stopped = page.text_content("#output")
    assert len(stopped) < 20000 and len(write(page, "", 9)[0]) == 9


@pytest.mark.parametrize("separator", ["", "\n\n"])
def test_a_list_model_gives_whole_items(cli, visit, separator):
    items = [f"ab{'c' * (n % 4)}{separator[:1]}d{n}" for n in range(99)]
    Path("text.txt").write_text((separator or "\n").join(items))
    folder = train(task="lines", separator=separator, max_iters=60, learning_rate=0.02)
    greedy = "a" + chargpt.load(folder).generate("a", temperature=0)
    page = visit(exported(cli, folder))
    assert write(page, "a", 3) == [greedy] * 3 and len(greedy) < 12
    assert write(page, "A", 1) == [greedy]
    assert "“A”" in page.inner_text("#playground [role=status]")
    assert json.loads(page.text_content("#data"))["shared"]
    assert page.locator("section").first.get_attribute("id") == "playground"


def test_a_run_shows_inside_a_notebooks_frame(visit):
    run = chargpt.Run(train())
    Path("notebook.html").write_text(f"<meta charset=utf-8>{run._repr_html_()}")
    frame = visit("notebook.html").frame_locator("iframe")
    expect(frame.locator("#verdict")).to_contain_text(run.verdict.reason)
    expect(frame.locator("#loss .dot").first).to_be_visible()


def test_a_character_of_several_bytes_is_given_the_probability_of_them_all(cli, visit):
    Path("text.txt").write_text(" ".join(random.Random(0).choices("àéèêç", k=999)))
    folder = train(tokenizer="byte", max_iters=40, learning_rate=0.02)
    lm = chargpt.load(folder)
    ids = torch.tensor(lm.tokenizer.encode("é à"))
    probs = lm.model(ids[None])[0].softmax(-1)[[2, 3], ids[3:]]
    page = visit(exported(cli, folder))
    write(page, "é à", 1)
    page.locator("#output span").nth(2).click()
    expect(page.locator("#inspector")).to_contain_text("2 bytes")
    shown = float(re.search(r"([\d.]+)%", page.inner_text("#inspector h3"))[1])
    assert shown == pytest.approx(100 * probs.prod().item(), abs=0.51) and probs[1] < 0.5
