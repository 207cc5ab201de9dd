"""Writing a folder for transformers' AutoModelForCausalLM and AutoTokenizer."""

import json
import logging
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from chargpt import parity
from chargpt.corpus.items import eos_token_of
from chargpt.corpus.tokenizers import END_OF_TEXT, BpeTokenizer, ByteTokenizer, Tokenizer
from chargpt.errors import EditedModelError, UserError
from chargpt.files import Stage, write_together
from chargpt.formats.textbook import (
    GPT2_ACTIVATIONS,
    LLAMA,
    explicit_weights,
    gpt2_names,
    hidden_dim,
    llama_hidden_dim,
    llama_weights,
    obstacles,
)
from chargpt.inference.generation import start_ids
from chargpt.loaded import LanguageModel
from chargpt.model import GPTConfig
from chargpt.ownership import EXPORT_FILES, MODEL_CARD, is_ours, refuse_to_replace_others
from chargpt.settings import ARCHITECTURE
from chargpt.shortcuts import cache_agrees, fuse_attention
from chargpt.storage.code import HOME, RUNNING, read_code

log = logging.getLogger(__name__)

GPT2 = {
    "norm": ("layer",),
    "position": ("learned", "sinusoidal"),
    "activation": tuple(GPT2_ACTIVATIONS),
}
CARD_SETTINGS = ("optimizer", "learning_rate", "batch_size", "dropout", "weight_decay", "seed")
Converted = tuple[dict[str, Any], dict[str, Tensor]]  # config.json and the weights


def export_huggingface(lm: LanguageModel, folder: Path) -> None:
    settings, tokenizer = lm.settings, lm.tokenizer
    if tokenizer.kind == "missing":
        raise UserError("This model has no vocabulary to export. Import it again with --meta.")
    files: dict[str, bytes | str] = {}
    config, weights = _converted(lm)
    if "auto_map" in config:
        files["model.py"] = RUNNING["model.py"]
        files["modeling_chargpt.py"] = Path(__file__).with_name("modeling_chargpt.py").read_bytes()

    eos = None if lm.eos_id is None else tokenizer.tokens[lm.eos_id]
    end = tokenizer.ids[eos] if eos else tokenizer.stop_id
    start = end if eos else start_ids(tokenizer)[0]  # what an empty prompt begins from
    special_ids = {"bos_token_id": start, "eos_token_id": end, "pad_token_id": end}
    config |= special_ids | {"vocab_size": tokenizer.vocab_size, "tie_word_embeddings": False}
    # A pipeline asks for 256 tokens unless it is told, and GPT-2 fails past its context.
    cramped = config["model_type"] == "gpt2" and settings.block_size < 512
    length = {"max_new_tokens": max(1, settings.block_size // 2)} if cramped else {}
    pad = _pad_token(tokenizer, end, "auto_map" in config)
    words = _tokenizer_json(tokenizer, pad) | (_starting_with(eos, tokenizer) if eos else {})
    # Given no mask, `generate` hides every pad in the prompt, so it is told of none that is text.
    unwritten_pad = {"pad_token_id": pad["id"]} if pad["special"] else {}
    added = [token for token in words["added_tokens"] if token["id"] != pad["id"]]
    documents = {
        "config.json": config | {"dtype": "float32"},
        "generation_config.json": special_ids | unwritten_pad | length,
        "tokenizer.json": words | {"added_tokens": [*added, pad]},
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_max_length": settings.block_size,
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
            "pad_token": pad["content"],
            "padding_side": "left",
            "added_tokens_decoder": {},  # without it, transformers makes any pad token special
            "split_special_tokens": pad["content"] != END_OF_TEXT,  # typed, a pad is plain text
        },
    }
    files |= {name: json.dumps(value, indent=2) + "\n" for name, value in documents.items()}
    separate = {name: weight.contiguous().clone() for name, weight in weights.items()}
    files["model.safetensors"] = safetensors.torch.save(separate, {"format": "pt"})
    files[MODEL_CARD] = _model_card(lm, remote_code="auto_map" in config)
    (stage := Stage(folder, "export")).settle()
    refuse_to_replace_others(folder, files, "--out")
    old = [folder / name for name in (*sorted(EXPORT_FILES), MODEL_CARD)]  # config.json first
    write_together(stage, files, list(filter(is_ours, old)))


def _converted(lm: LanguageModel) -> Converted:
    """As one of transformers' own models where that is the same model, and otherwise as ours."""
    for shape, convert in ((GPT2, _as_gpt2), (LLAMA, _as_llama)):
        if not obstacles(lm.settings, shape):
            try:
                return convert(lm)
            except EditedModelError as error:
                log.warning(f"{error} So the export carries model.py, and needs trust_remote_code.")
                break
    return _as_remote_code(lm)


def _as_gpt2(lm: LanguageModel) -> Converted:
    settings, ours = lm.settings, explicit_weights(lm.settings, lm.model)
    names, weights = gpt2_names(settings.n_layer), {"lm_head.weight": ours.pop("head.weight")}
    for name, weight in ours.items():
        module, kind = name.rsplit(".", 1)
        conv1d = module.startswith("blocks") and weight.ndim == 2  # stored as [in, out]
        weights[f"{names[module]}.{kind}"] = weight.T if conv1d else weight
    config = {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "n_positions": settings.block_size,
        "n_embd": settings.n_embd,
        "n_layer": settings.n_layer,
        "n_head": settings.n_head,
        "n_inner": hidden_dim(ours),
        "activation_function": GPT2_ACTIVATIONS[settings.activation],
        "resid_pdrop": settings.dropout,
        "embd_pdrop": 0.0,
        "attn_pdrop": 0.0,
    }
    return config, weights


def _as_llama(lm: LanguageModel) -> Converted:
    settings, weights = lm.settings, llama_weights(lm.settings, lm.model)
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "max_position_embeddings": settings.block_size,
        "hidden_size": settings.n_embd,
        "intermediate_size": llama_hidden_dim(weights),
        "num_hidden_layers": settings.n_layer,
        "num_attention_heads": settings.n_head,
        "num_key_value_heads": settings.n_kv_head or settings.n_head,
        "rms_norm_eps": settings.rms_epsilon,
        "rope_theta": settings.rotary_base,
    }
    return config, weights


def _as_remote_code(lm: LanguageModel) -> Converted:
    beside = [name for name in read_code(HOME, ("model.py",)) if name != "model.py"]
    if beside or re.search(rb"(?m)^\s*(from|import) chargpt\b", RUNNING["model.py"]):
        raise UserError(
            f"model.py imports {beside[0] if beside else 'chargpt'}, and the export carries "
            "model.py alone. Move what it needs into model.py."
        )
    model, vocab_size = lm.model, lm.tokenizer.vocab_size
    config = {
        "model_type": "chargpt",
        "architectures": ["CharGPTForCausalLM"],
        "auto_map": {
            "AutoConfig": "modeling_chargpt.CharGPTConfig",
            "AutoModelForCausalLM": "modeling_chargpt.CharGPTForCausalLM",
        },
        "gpt": asdict(lm.settings.model_config(GPTConfig, vocab_size=vocab_size)),
        "may_cache": cache_agrees(model, model, parity.trial_ids(model)),
        "may_fuse": fuse_attention(model),
    }
    weights = dict(model.named_buffers(remove_duplicate=False)) | model.state_dict()
    return config, {f"gpt.{name}": weight for name, weight in weights.items()}


def _tokenizer_json(tokenizer: Tokenizer, pad: dict[str, Any]) -> dict[str, Any]:
    """The `tokenizers` library's file format."""
    if isinstance(tokenizer, BpeTokenizer):
        return tokenizer.definition
    document: dict[str, Any] = {"version": "1.0", "added_tokens": [], "normalizer": {"type": "NFC"}}
    if isinstance(tokenizer, ByteTokenizer):
        # No character is in the vocabulary, so every one falls back to its bytes.
        tokens = [*tokenizer.SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256))]
        ids = {token: index for index, token in enumerate(tokens)}
        silent = {"type": "Replace", "pattern": {"Regex": "^<(PAD|BOS|EOS)>$"}, "content": ""}
        unknown = {"type": "Replace", "pattern": {"String": "<UNK>"}, "content": "\ufffd"}
        decoders = [silent, unknown, {"type": "ByteFallback"}, {"type": "Fuse"}]
        return document | {
            "model": {"type": "BPE", "vocab": ids, "merges": [], "byte_fallback": True},
            "decoder": {"type": "Sequence", "decoders": decoders},
        }
    each_character = {"pattern": {"Regex": r"[\s\S]"}, "behavior": "Isolated", "invert": False}
    # `stop_strings` spells out "abcdef" to learn the tokens. The model has no row for a spare one.
    tokens = list(dict.fromkeys([*tokenizer.tokens, pad["content"], *"abcdef"]))
    ids = {token: index for index, token in enumerate(tokens)}
    return document | {
        "pre_tokenizer": {"type": "Split"} | each_character,
        "model": {"type": "WordLevel", "vocab": ids, "unk_token": "<unknown character>"},
        "decoder": {"type": "Fuse"},
    }


def _starting_with(eos: str, tokenizer: Tokenizer) -> dict[str, Any]:
    """Every item of a list follows its BOS: once, whether or not the prompt begins with it."""
    pattern = r"\A" + eos.replace("|", r"\|")
    typed = {"type": "Replace", "pattern": {"Regex": pattern}, "content": ""}
    start = {"SpecialToken": {"id": "start", "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}, typed]},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, first],
            "pair": [start, first, second],
            "special_tokens": {
                "start": {"id": "start", "ids": [tokenizer.ids[eos]], "tokens": [eos]}
            },
        },
    }


def _pad_token(tokenizer: Tokenizer, end: int | None, wrapped: bool) -> dict[str, Any]:
    """Decoding drops special tokens, so one that is part of the text must not be special."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    special = True
    if isinstance(tokenizer, ByteTokenizer):
        index = tokenizer.ids["<PAD>"]
    elif end is not None:
        index = end
    elif isinstance(tokenizer, BpeTokenizer):
        index = tokenizer.pieces.index(b"\0")
    elif wrapped:  # the wrapper reads one id more than it can write
        return {"id": tokenizer.vocab_size, "content": "<PAD>", "special": True} | flags
    else:  # in GPT-2 and Llama a new token would change the logits
        index, special = start_ids(tokenizer)[0], False
    return {"id": index, "content": tokenizer.tokens[index], "special": special} | flags


def _start(tokenizer: Tokenizer) -> str:
    return tokenizer.decode(start_ids(tokenizer))


def _model_card(lm: LanguageModel, remote_code: bool) -> str:
    settings, state = lm.settings, lm.checkpoint.state
    loss = "It was imported, so its validation loss is not known."
    if state.get("val_loss") is not None:
        loss = f"Validation loss: {state['val_loss']:.4f} nats, after {state['step']:,} steps."
    names = [
        name
        for name in (*ARCHITECTURE, *CARD_SETTINGS)
        if name not in ("pre_norm", "target_tokenizer")
    ]
    rows = "\n".join(f"| {name} | {getattr(settings, name)} |" for name in names)
    trust = ", trust_remote_code=True" if remote_code else ""
    tokenizer = lm.tokenizer
    prompt = _start(tokenizer)
    if lm.eos_id is not None:  # the tokenizer puts the BOS first
        prompt = eos_token_of(tokenizer) if tokenizer.kind == "char" else ""
    return f"""---
library_name: transformers
pipeline_tag: text-generation
tags: [chargpt, character-level]
---

# A chargpt model

A {lm.tokenizer.unit}-level GPT from chargpt. {loss}

```python
from transformers import pipeline

write = pipeline("text-generation", model="path/to/this/folder"{trust})
print(write({prompt!r}, max_new_tokens={min(200, settings.block_size - 1)})[0]["generated_text"])
```

Its context is {settings.block_size} tokens. A prompt may only use characters of its vocabulary.

| Setting | Value |
|---|---|
{rows}
"""
