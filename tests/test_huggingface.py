import json
import os
import pickle
import shutil
import sys
import tempfile
import tomllib
from dataclasses import fields
from pathlib import Path

import pytest
import torch
from conftest import ROOT, TEXT, TEXTBOOK, random_checkpoint, records, same_weights, train

import chargpt
from chargpt.corpus.tokenizers import ByteTokenizer, Tokenizer
from chargpt.parity import randomised

os.environ["HF_MODULES_CACHE"] = tempfile.mkdtemp()  # read on import
transformers = pytest.importorskip("transformers")

PROMPT = "a  红\n\n楼 ,"
PUBLIC = ["export", "--text-is-public", "--format=hf"]
EXPORT = [*PUBLIC, "--checkpoint=random.safetensors", "--out=hf"]


def preset(name):
    """Its architecture, without its sizes."""
    values = tomllib.loads((ROOT / f"configs/{name}.toml").read_text("utf-8"))
    sizes = {"n_layer", "n_head", "n_embd", "block_size", "vocab_size", "dropout", "init"}
    kept = {field.name for field in fields(chargpt.GPTConfig)} - sizes
    return {name: value for name, value in values.items() if name in kept}


@pytest.mark.parametrize(
    ("form", "model_type"),
    [
        (preset("shakespeare"), "chargpt"),
        (preset("quick") | {"tie_head": True}, "chargpt"),
        (preset("classic"), "gpt2"),
        (preset("minillm") | {"tokenizer": ByteTokenizer()}, "gpt2"),
        (TEXTBOOK | {"position": "sinusoidal", "bias": True, "activation": "relu2"}, "gpt2"),
        ({"activation": "swiglu", "qk_norm": False, "token_shift": False}, "llama"),
    ],
)
def test_transformers_gives_the_same_logits_and_text(cli, form, model_type):
    ours, lm = random_checkpoint(block_size=48, **form), chargpt.load("random.safetensors")
    assert cli(*EXPORT).status == 0
    assert json.loads(Path("hf/config.json").read_text())["model_type"] == model_type
    assert not any(
        "import chargpt" in p.read_text() or "from chargpt" in p.read_text()
        for p in Path("hf").glob("*.py")
    )

    trust = {"trust_remote_code": model_type == "chargpt"}
    theirs = transformers.AutoModelForCausalLM.from_pretrained("hf", **trust)
    tokenizer = transformers.AutoTokenizer.from_pretrained("hf", **trust)
    inputs = tokenizer(PROMPT, return_tensors="pt")
    assert inputs.input_ids[0].tolist() == lm.tokenizer.encode(PROMPT)
    assert tokenizer.decode(inputs.input_ids[0]) == PROMPT
    assert chargpt.defect(theirs(**inputs).logits, ours(inputs.input_ids)) < 1e-4

    expected = PROMPT + lm.generate(PROMPT, 20, temperature=0)
    generated = theirs.generate(**inputs, max_new_tokens=20, do_sample=False)[0]
    assert lm.tokenizer.decode(generated.tolist()).rstrip("\ufffd") == expected.rstrip("\ufffd")
    if lm.tokenizer.kind == "char":  # random bytes are not valid UTF-8
        write = transformers.pipeline("text-generation", "hf", device="cpu", **trust)
        assert write(PROMPT, max_new_tokens=20, do_sample=False)[0]["generated_text"] == expected


def test_the_wrapper_takes_left_padding_and_the_card_has_the_loss(cli):
    lm = chargpt.load(train())
    assert cli(*PUBLIC, "--out=hf").status == 0
    assert f"{lm.score_validation().loss:.4f}" in Path("hf/README.md").read_text()
    theirs = transformers.AutoModelForCausalLM.from_pretrained("hf", trust_remote_code=True)
    ids, mask = torch.tensor([[0, 0, 5, 6, 7]]), torch.tensor([[0, 0, 1, 1, 1]])
    assert chargpt.defect(theirs(ids, mask).logits[:, 2:], lm.model(ids[:, 2:])) < 1e-5
    assert theirs.generate(ids, max_new_tokens=30).shape == (1, 35)
    cli(*PUBLIC, "--out=hf").refused("--overwrite")


def nanogpt_files(bias, prefix):
    """nanoGPT is GPT-2 with erf GELU, its matrices transposed, and biases optional."""
    shape = {"n_layer": 2, "n_head": 2, "n_embd": 16, "vocab_size": 5}
    config = transformers.GPT2Config(**shape, n_positions=8, activation_function="gelu")
    model, weights = randomised(transformers.GPT2LMHeadModel(config)), {}
    for name, weight in model.state_dict().items():
        if name.endswith(".bias") and not bias:
            weight.zero_()
        else:
            weights[prefix + name] = weight.T if ".c_" in name and weight.ndim == 2 else weight
    torch.save({"model": weights, "model_args": shape | {"block_size": 8, "bias": bias}}, "ckpt.pt")
    Path("meta.pkl").write_bytes(
        pickle.dumps({"vocab_size": 5, "itos": dict(enumerate("\n ab红"))})
    )
    return model


@pytest.mark.parametrize(("bias", "prefix"), [(True, ""), (False, "_orig_mod.")])
def test_a_nanogpt_checkpoint_is_imported(cli, bias, prefix):
    theirs = nanogpt_files(bias, prefix)
    cli("import", "ckpt.pt", "--out=ours").refused("--meta")
    assert cli("import", "ckpt.pt", "--meta=meta.pkl", "--out=ours").status == 0
    lm = chargpt.load("ours")
    ids = torch.tensor([lm.tokenizer.encode("ab 红\nba")])
    assert ids.tolist() == [[2, 3, 1, 4, 0, 3, 2]]
    assert chargpt.defect(lm.model(ids), theirs(ids).logits) < 1e-4


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_importing_runs_no_code_from_either_file(cli):
    nanogpt_files(True, "")
    Path("code.pkl").write_bytes(pickle.dumps({"itos": MakesAFolder()}))
    torch.save({"model": MakesAFolder()}, "code.pt")
    cli("import", "ckpt.pt", "--meta=code.pkl", "--out=ours").refused("run code")
    cli("import", "code.pt", "--meta=meta.pkl", "--out=ours").refused("run code")
    assert not Path("ran").exists()


FORMS = {
    "wrapper": preset("shakespeare"),
    "gpt2": preset("classic"),
    "llama": preset("llama"),
    "bytes": preset("minillm") | {"tokenizer": ByteTokenizer()},
}


def exported(cli, **form):
    random_checkpoint(block_size=48, **form)
    assert cli(*EXPORT).status == 0
    return transformers.pipeline("text-generation", "hf", device="cpu", trust_remote_code=True)


@pytest.mark.parametrize("form", FORMS)
def test_a_batched_pipeline_gives_each_prompt_its_own_text_with_no_warning(cli, form, caplog):
    write, prompts = exported(cli, **FORMS[form]), ["a", "to be,\nor not"]
    transformers.logging.enable_propagation()
    alone = [write(prompt, max_new_tokens=20, do_sample=False) for prompt in prompts]
    assert write(prompts, batch_size=2, max_new_tokens=20, do_sample=False) == alone
    assert alone[1][0]["generated_text"].startswith(prompts[1])
    assert "max_length" not in caplog.text and "pad_token" not in caplog.text
    assert write("a")  # with no length given, it stays inside the context


@pytest.mark.parametrize("form", FORMS)
def test_a_pipeline_writes_every_character(cli, form):
    write = exported(cli, **FORMS[form])
    for character in "\n e":
        favour = [[write.tokenizer(character).input_ids, 1e4]]
        written = write(["a", "to be"], batch_size=2, max_new_tokens=3, sequence_bias=favour)
        assert written[0][0]["generated_text"] == "a" + 3 * character


@pytest.mark.parametrize("form", FORMS)
def test_generate_needs_no_mask_and_no_prompt(cli, form):
    write, lm = exported(cli, **FORMS[form]), chargpt.load("random.safetensors")
    ids = torch.tensor([lm.tokenizer.encode("to be,\nor\nnot")])
    masked = write.model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=20)
    assert torch.equal(write.model.generate(ids, max_new_tokens=20), masked)
    begun = write.model.generate(max_new_tokens=9)[0, 1:].tolist()
    assert lm.tokenizer.decode(begun).rstrip("\ufffd") == lm.generate("", 9, temperature=0).rstrip(
        "\ufffd"
    )


@pytest.mark.parametrize("form", ["wrapper", "gpt2"])
def test_stop_strings_work_in_any_alphabet(cli, form):
    write = exported(cli, **FORMS[form], tokenizer=Tokenizer([*"\n红楼梦"]))
    favour = {"sequence_bias": [[[2], 1e4]], "max_new_tokens": 9, "tokenizer": write.tokenizer}
    assert write.model.generate(torch.tensor([[1]]), stop_strings=["楼楼"], **favour).numel() == 3


def test_the_wrappers_line_breaks_survive_a_collator_and_saving(cli):
    write = exported(cli, **FORMS["wrapper"])
    write.tokenizer.save_pretrained("saved")
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained("saved"), ["a\nb", "to be,\nor"]
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    batch = collate([tokenizer(text) for text in texts])
    assert tokenizer.batch_decode(batch["input_ids"], skip_special_tokens=True) == texts
    assert torch.equal(batch["labels"] != -100, batch["attention_mask"].bool())
    assert write.model(**batch).loss.isfinite()


def test_a_batch_of_list_items_ends_each_at_its_eos(cli):
    lm = chargpt.load(train(task="lines", block_size=64))
    assert cli(*PUBLIC, "--out=hf").status == 0
    write = transformers.pipeline("text-generation", "hf", device="cpu", trust_remote_code=True)
    eos, e = lm.tokenizer.encode("\ne")
    assert write.tokenizer(["e", "\ne", ""]).input_ids == [[eos, e], [eos, e], [eos]]
    favour = {"sequence_bias": [[[e], 1e2], [[e, eos], 1e4]], "max_new_tokens": 5}
    written = write(["th", "\nthe"], batch_size=2, **favour)
    assert [row[0]["generated_text"] for row in written] == ["the", "\nthe"]


@pytest.mark.parametrize("tokenizer", ["byte", "bpe"])
def test_a_list_of_subwords_starts_with_bos_and_ends_at_eos(cli, tokenizer):
    lm = chargpt.load(train(task="lines", block_size=64, tokenizer=tokenizer))
    assert cli(*PUBLIC, "--out=hf").status == 0
    write = transformers.pipeline("text-generation", "hf", device="cpu", trust_remote_code=True)
    prompt = [lm.eos_id, *lm.tokenizer.encode("To be")]
    assert write.tokenizer(["To be", ""]).input_ids == [prompt, prompt[:1]]
    favour = {"sequence_bias": [[[lm.eos_id], 1e4]], "max_new_tokens": 5}
    assert write("To be", **favour)[0]["generated_text"] == "To be"


def test_the_wrapper_generates_through_its_cache(cli):
    theirs, ids, read = exported(cli, **FORMS["wrapper"]).model, torch.tensor([[5, 6, 7]]), []
    theirs.gpt.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].size(1)))
    theirs.generate(ids, max_new_tokens=4)
    assert read == [3, 1, 1, 1]
    for options in ({"max_new_tokens": 60}, {"max_new_tokens": 9, "num_beams": 3}):
        cached, plain = (theirs.generate(ids, use_cache=c, **options) for c in (True, False))
        assert torch.equal(cached, plain)


def test_transformers_trainer_gets_the_same_loss_with_accumulation(cli):
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1, 30, (4, 9))]
    theirs, losses = exported(cli, **preset("lesson")).model, []  # tables would drop at random
    for micro_batches in (1, 2):
        arguments = transformers.TrainingArguments(
            "out",
            per_device_train_batch_size=4 // micro_batches,
            gradient_accumulation_steps=micro_batches,
            max_steps=1,
            learning_rate=0,
            use_cpu=True,
            save_strategy="no",
        )
        losses.append(transformers.Trainer(theirs, arguments, None, rows).train().training_loss)
    assert losses[0] == pytest.approx(losses[1], rel=1e-4) and losses[0] > 1


def test_a_subword_model_is_exported_with_its_tokenizer(cli):
    lm = chargpt.load(train(tokenizer="bpe", vocab_size=400, block_size=48))
    assert cli(*PUBLIC, "--out=hf").status == 0
    write = transformers.pipeline("text-generation", "hf", device="cpu", trust_remote_code=True)
    text = "the  Ā 红\n\nof"
    assert write.tokenizer(text).input_ids == lm.tokenizer.encode(text)
    written = write(["the", text], batch_size=2, max_new_tokens=9, do_sample=False)[0][0]
    assert written["generated_text"] == "the" + lm.generate("the", 9, temperature=0)


def test_a_subword_export_can_be_imported_and_exported_again(cli):
    lm = chargpt.load(train(tokenizer="bpe", vocab_size=300, **preset("classic")))
    assert cli(*PUBLIC, "--out=hf").status == cli("import", "hf:hf").status == 0
    back = chargpt.load("hf.safetensors").tokenizer
    assert back.vocab_size == lm.tokenizer.vocab_size
    assert all(back.decode([i]) == lm.tokenizer.decode([i]) for i in range(back.vocab_size))
    assert back.encode(TEXT + PROMPT) == lm.tokenizer.encode(TEXT + PROMPT)
    assert cli(*PUBLIC, "--checkpoint=hf.safetensors", "--out=again").status == 0
    cli("import", "hf").refused("hf:hf")


def tiny_gpt2(**config):
    """A random one in the folder gpt2, whose table has rows to spare, as some have."""
    import tokenizers

    words = tokenizers.ByteLevelBPETokenizer()
    words.train_from_iterator([TEXT], 400, special_tokens=["<|endoftext|>"], show_progress=False)
    words = tokenizers.Tokenizer.from_str(words.to_str())
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    shape = {"n_layer": 2, "n_head": 2, "n_embd": 16, "n_positions": 300, "vocab_size": 404}
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    model = randomised(
        transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape | ends | config))
    )
    model.save_pretrained("gpt2"), tokenizer.save_pretrained("gpt2")
    return model, tokenizer


def assert_alike(lm, model, tokenizer):
    text = "ROMEO:  I'll  go,\r\n\n\tcafe\u0301 红楼😀<|endoftext|>12345 "
    ids = tokenizer(text, return_tensors="pt").input_ids
    assert lm.tokenizer.encode(text) == ids[0].tolist() and lm.tokenizer.decode(ids[0]) == text
    assert chargpt.defect(lm.model(ids), model(ids).logits[..., : len(tokenizer)]) < 1e-3


@pytest.mark.parametrize("config", [{}, {"tie_word_embeddings": False, "n_inner": 20}], ids=str)
def test_a_gpt2_is_imported_and_fine_tuned(cli, config):
    theirs = tiny_gpt2(**config)
    assert cli("import", "hf:gpt2").status == 0
    lm = chargpt.load("gpt2.safetensors")
    assert_alike(lm, *theirs)
    assert cli("sample", "--checkpoint=gpt2.safetensors", "--max-new-tokens=5").status == 0

    tune = "train", "--data=text.txt", "--max-iters=4", "--device=cpu", "--sample-tokens=2"
    assert cli(*tune, "--init-from=hf:gpt2", "--out-dir=a").status == 0
    assert cli(*tune, "--init-from=gpt2.safetensors", "--out-dir=b").status == 0
    assert same_weights("a", "b") and chargpt.load("a").settings.block_size == 256
    before = lm.score(TEXT[int(0.97 * len(TEXT)) :]).loss
    assert records("a")[-1]["best_val_loss"] < records("a")[0]["val_loss"]
    assert records("a")[0]["val_loss"] == pytest.approx(before, abs=0.02)
    assert "--config finetune" in cli(*tune, "--init-from=hf:gpt2", "--config=quick").err
    shutil.rmtree("gpt2")
    assert cli("train", "--resume", "--out-dir=a", "--max-iters=5").status == 0


def test_what_is_no_whole_gpt2_is_refused(cli, monkeypatch):
    cli("import", "hf:./absent/folder").refused("absent/folder", "SmolLM2")
    tiny_gpt2(layer_norm_epsilon=0.1)
    cli("import", "hf:gpt2").refused("layer_norm_epsilon")
    model, _ = tiny_gpt2()
    cli("import", "hf:gpt2", "--out=gpt2/model.safetensors", "--overwrite").refused("input")
    model.save_pretrained("gpt2", state_dict={"transformer.wte.weight": model.lm_head.weight})
    cli("import", "hf:gpt2").refused("lacks")
    for form, cause in (("llama", "byte-level"), ("gpt2", "byte-level")):
        shutil.rmtree("hf", ignore_errors=True)
        exported(cli, **FORMS[form])
        cli("import", "hf:hf").refused(cause)
    monkeypatch.setitem(sys.modules, "transformers", None)
    cli("train", "--init-from=hf:gpt2").refused(".[hf]")


@pytest.mark.external
def test_distilgpt2_gives_transformers_logits_and_ids(cli):
    name = "distilbert/distilgpt2"
    assert cli("import", f"hf:{name}").status == 0
    lm, model = chargpt.load("distilgpt2.safetensors"), transformers.GPT2LMHeadModel
    model, tokenizer = model.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    assert_alike(lm, model, tokenizer)
    ids = tokenizer("The sea", return_tensors="pt")
    greedy = tokenizer.decode(model.generate(**ids, max_new_tokens=12, do_sample=False)[0])
    assert "The sea" + lm.generate("The sea", 12, temperature=0) == greedy
