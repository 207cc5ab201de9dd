import json
import os
import pickle
import tempfile
from pathlib import Path

import pytest
import torch
from conftest import TEXTBOOK, random_checkpoint, train

import chargpt
from chargpt.corpus.tokenizers import ByteTokenizer
from chargpt.experiments.check import randomised
from chargpt.options import read_config
from chargpt.settings import ARCHITECTURE

os.environ["HF_MODULES_CACHE"] = tempfile.mkdtemp()  # read on import
transformers = pytest.importorskip("transformers")

PROMPT = "a  红\n\n楼 ,"


def preset(name):
    sizes = ("n_layer", "n_head", "n_embd", "block_size")
    return {k: v for k, v in read_config(name).items() if k in ARCHITECTURE and k not in sizes}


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
    assert cli("export", "--checkpoint=random.safetensors", "--format=hf", "--out=hf").status == 0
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
    assert cli("export", "--format=hf", "--out=hf").status == 0
    assert f"{lm.score_validation().loss:.4f}" in Path("hf/README.md").read_text()
    theirs = transformers.AutoModelForCausalLM.from_pretrained("hf", trust_remote_code=True)
    ids, mask = torch.tensor([[0, 0, 5, 6, 7]]), torch.tensor([[0, 0, 1, 1, 1]])
    assert chargpt.defect(theirs(ids, mask).logits[:, 2:], lm.model(ids[:, 2:])) < 1e-5
    assert theirs.generate(ids, max_new_tokens=30).shape == (1, 35)
    cli("export", "--format=hf", "--out=hf").refused("--overwrite")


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
