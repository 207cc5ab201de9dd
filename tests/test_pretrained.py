"""Llama-style models from the hub, beside transformers' own."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from conftest import ROOT, TEXT, records, same_weights, weights
from test_exports import gguf_of, in_llama_cpp

import chargpt
from chargpt.parity import randomised

transformers = pytest.importorskip("transformers")

SCRIPTS = "Zoë said:  2031!\n\n\tПривет, 世界。 مرحبا สวัสดี 😀"
TUNE = "train", "--data=text.txt", "--device=cpu", "--dtype=float32", "--sample-tokens=2"
SMOL = "HuggingFaceTB/SmolLM2-135M"


def tiny_llama(**config):
    """A random one in the folder llama. Like SmolLM2, it cuts digits apart and lacks a byte."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    words, by_bytes = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel(add_prefix_space=False)
    words.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), by_bytes])
    words.decoder = decoders.ByteLevel()
    alphabet = sorted(set(by_bytes.alphabet()) - {"Ą"})  # which spells the byte 4
    learn = {"vocab_size": 400, "special_tokens": ["<|endoftext|>"], "show_progress": False}
    words.train_from_iterator([TEXT], trainers.BpeTrainer(**learn, initial_alphabet=alphabet))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    shape = {"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2}
    shape |= {"hidden_size": 32, "intermediate_size": 40, "vocab_size": 400, "rms_norm_eps": 0.01}
    shape |= {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}
    model = randomised(transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape | config)))
    shutil.rmtree("llama", ignore_errors=True)
    model.save_pretrained("llama"), tokenizer.save_pretrained("llama")
    return model, tokenizer


def assert_alike(lm, model, tokenizer):
    ids = tokenizer(SCRIPTS, return_tensors="pt").input_ids
    assert lm.tokenizer.encode(SCRIPTS) == ids[0].tolist()
    assert chargpt.defect(lm.model(ids), model(ids).logits) < 2e-3


@pytest.mark.parametrize(
    "config", [{}, {"tie_word_embeddings": True, "num_key_value_heads": 4}], ids=str
)
def test_it_samples_and_scores_as_transformers_does(cli, config):
    model, tokenizer = tiny_llama(**config)
    assert_alike(chargpt.load("hf:llama"), model, tokenizer)

    ids = tokenizer("To be", return_tensors="pt").input_ids
    greedy = tokenizer.decode(model.generate(ids, max_new_tokens=6, eos_token_id=0)[0])
    asked = "--checkpoint=hf:llama", "--prompt=To be", "--temperature=0", "--max-new-tokens=6"
    assert cli("sample", *asked).out.rstrip("\n") == greedy.replace("\ufffd", "").rstrip("\n")

    Path("short.txt").write_text(TEXT[:900])
    ids = tokenizer(TEXT[:900], return_tensors="pt").input_ids
    score = cli("eval", "--checkpoint=hf:llama", "--data=short.txt", "--json").json
    assert score["loss"] == pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-3)
    assert score["characters"] == 900 - len(tokenizer.decode(ids[0, 0]))


def test_a_character_that_its_tokenizer_lacks_is_not_free(cli):
    tiny_llama()
    assert chargpt.load("hf:llama").score("to\x04 be or\x04").unknown == {"\x04": 2}
    cli("sample", "--checkpoint=hf:llama", "--prompt=a\x04").refused("U+0004")
    Path("text.txt").write_text(f"\x04{TEXT}")
    assert "U+0004" in cli(*TUNE, "--init-from=hf:llama", "--max-iters=0").err


def test_it_is_fine_tuned_resumed_and_exported(cli):
    tiny_llama(tie_word_embeddings=True)
    tune = *TUNE, "--init-from=hf:llama", "--tuned-blocks=1", "--learning-rate=0.002"
    assert cli(*tune, "--max-iters=4", "--out-dir=a").status == 0
    before, after = chargpt.load("hf:llama").model.state_dict(), weights("a")
    moved = {name.split(".")[1] for name in before if not torch.equal(before[name], after[name])}
    assert moved == {"2"} and records("a")[-1]["best_val_loss"] < records("a")[0]["val_loss"]

    shutil.copytree("a", "b")
    shutil.rmtree("llama")
    for run in "ab":
        assert cli("train", "--resume", f"--out-dir={run}", "--max-iters=6").status == 0
    assert same_weights("a", "b")

    assert cli("export", "--checkpoint=a", "--format=hf", "--out=out").status == 0
    assert json.loads(Path("out/config.json").read_text())["num_key_value_heads"] == 2
    loaders = transformers.AutoModelForCausalLM, transformers.AutoTokenizer
    assert_alike(chargpt.load("a"), *(loader.from_pretrained("out") for loader in loaders))


@pytest.mark.parametrize("favourite", ["\n", "<|endoftext|>"])
def test_it_writes_something_though_it_would_rather_end_or_leave_blank_lines(favourite):
    tiny_llama()
    lm = chargpt.load("hf:llama")
    (token,) = lm.tokenizer.encode(favourite)
    lift = 50 * (torch.arange(400) == token)
    lm.model.head.register_forward_hook(lambda _, __, logits: logits + lift)
    text = lm.generate("To be\n", 40, seed=0)
    assert len(text.split()) > 1 and "\n\n\n\n" not in f"\n{text}"


def test_finetune_plans_a_pass_and_a_half_and_ends_its_decay():
    tiny_llama(hidden_size=512, num_hidden_layers=1)
    Path("text.txt").write_text((ROOT / "data" / "shakespeare.txt").read_text()[:16_000])
    run = chargpt.fit("finetune", init_from="hf:llama", data="text.txt", sample_tokens=0)
    assert run.metrics[-1]["passes"] == pytest.approx(1.5, abs=0.05)
    assert run.metrics[-1]["learning_rate"] < run.settings.learning_rate / 10


def test_with_no_prompt_it_goes_on_from_its_held_out_text_while_that_is_there(cli):
    tiny_llama()
    Path("held.txt").write_text(held := "Ann: hi there\nBen: hello, Ann\n")
    tune = "--init-from=hf:llama", "--val-data=held.txt", "--max-iters=0", "--out-dir=a"
    assert cli(*TUNE, *tune).status == 0
    lm, untouched = chargpt.load("a"), chargpt.load("hf:llama")
    assert lm.samples(1, max_new_tokens=8, seed=1) == [lm.generate(held, 8, seed=1)]
    assert lm.next_probs() == lm.next_probs(held) != untouched.next_probs()
    Path("held.txt").unlink()
    assert chargpt.load("a").next_probs() == pytest.approx(untouched.next_probs())


def test_a_new_model_must_learn_with_all_its_weights(cli):
    cli(*TUNE, "--config=quick", "--tuned-blocks=1").refused("--tuned-blocks")


def test_a_run_that_does_harm_keeps_the_weights_that_it_began_with(cli):
    tiny_llama()
    cli(*TUNE, "--init-from=hf:llama", "--max-iters=3", "--learning-rate=30", "--out-dir=a")
    before, kept = (chargpt.load(name).model.state_dict() for name in ("hf:llama", "a"))
    assert all(torch.equal(before[name], kept[name]) for name in before)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_bias": True}, "attention_bias"),
        ({"head_dim": 4}, "head_dim"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 9.0}}, "rope"),
    ],
    ids=str,
)
def test_what_model_py_cannot_reproduce_is_refused(cli, config, cause):
    tiny_llama(**config)
    cli("sample", "--checkpoint=hf:llama").refused(cause)


def test_another_architecture_or_other_logits_are_refused(cli, monkeypatch):
    transformers.Qwen2Config().save_pretrained("qwen")
    cli("sample", "--checkpoint=hf:qwen").refused("qwen2")
    tiny_llama()
    monkeypatch.setattr(transformers.models.llama.modeling_llama, "rotate_half", lambda x: x)
    cli("sample", "--checkpoint=hf:llama").refused("logits")


def test_what_would_not_fit_is_refused_before_it_starts(cli, monkeypatch):
    transformers.LlamaConfig().save_pretrained("huge")  # 7 billion parameters, and no weights
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=8 * 10**9))
    cli(*TUNE, "--init-from=hf:huge").refused("memory", "8.0 GB")
    tiny_llama()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))
    cli(*TUNE, "--init-from=hf:llama", "--out-dir=a").refused("disk")
    assert not list(Path().glob("a/*.safetensors"))


@pytest.mark.external
def test_llama_cpp_has_its_tokens_and_its_probs(cli):
    tiny_llama()
    assert cli("import", "hf:llama").status == 0
    lm, prompt = chargpt.load("llama.safetensors"), "the  2031 of me,\n\n 12"
    ours = lm.model(torch.tensor([lm.tokenizer.encode(prompt)]))[0, -1].log_softmax(0).tolist()
    with in_llama_cpp(gguf_of(cli, "--checkpoint=llama.safetensors")) as ask:
        whole = {"logit_bias": [["a", 100]]}  # the server fails on half a character
        (step,) = ask(prompt, 1, n_probs=400, **whole)["completion_probabilities"]
    theirs = {token["id"]: token["logprob"] for token in step["top_logprobs"]}
    assert [theirs[index] for index in range(400)] == pytest.approx(ours, abs=1e-3)


@pytest.mark.external
def test_smollm2_gives_transformers_logits_and_ids():
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    with torch.no_grad():
        assert_alike(
            chargpt.load(f"hf:{SMOL}"), model, transformers.AutoTokenizer.from_pretrained(SMOL)
        )
