"""Writing a GGUF file for llama.cpp.

llama.cpp needs tokens that the model never had: an end of text, and every byte, to spell what is
not in the vocabulary. To keep those from being sampled, the file's model is a little wider than
ours. One spare channel holds a tiny constant that no block reads or writes. The final norm
magnifies it, and the head turns it into a hugely negative logit for each added token.
A model of subwords that knows an end of text needs none of that.
"""

import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from chargpt.corpus.tokenizers import MULTILINE_EOS, BpeTokenizer, ByteTokenizer, Tokenizer
from chargpt.errors import UserError, needs_extra
from chargpt.files import atomic_path
from chargpt.formats.textbook import LLAMA, llama_hidden_dim, llama_weights, obstacles
from chargpt.inference.generation import start_ids
from chargpt.loaded import LanguageModel

SPACE = "\u2581"  # as the llama tokenizer spells one
BEGIN = "<|begin|>"  # the last token. It is read as what our own samples start from
PRE_TOKENIZERS = {("ByteLevel",): "gpt-2", ("Digits", "ByteLevel"): "smollm"}
SPARE_CHANNELS = 32  # at least; a whole block of a quantised file
CONSTANT, MAGNIFIED, PENALTY = 1e-3, 1e5, -1e3


def export_gguf(lm: LanguageModel, path: Path) -> None:
    settings, tokenizer = lm.settings, lm.tokenizer
    if problems := obstacles(settings, LLAMA):
        raise UserError(
            f"GGUF holds Llama's shape, which can't express {', '.join(problems)}. "
            "Train with --config llama, which fits."
        )
    with needs_extra("gguf", "--format gguf"):
        import gguf

    weights = llama_weights(lm.settings, lm.model)
    eos = None if lm.eos_id is None else tokenizer.tokens[lm.eos_id]
    writer, head_size = gguf.GGUFWriter(None, "llama"), settings.n_embd // settings.n_head
    spare = 0
    if added := _add_vocabulary(writer, gguf.TokenType, tokenizer, eos):
        spare = math.lcm(SPARE_CHANNELS, settings.n_head)
        start = tokenizer.ids[eos] if eos else start_ids(tokenizer)[0]
        weights = _widened(weights, spare, added, start)
    writer.add_name("chargpt")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(settings.block_size)
    writer.add_embedding_length(settings.n_embd + spare)
    writer.add_block_count(settings.n_layer)
    writer.add_feed_forward_length(llama_hidden_dim(weights))
    writer.add_head_count(settings.n_head)
    writer.add_head_count_kv(settings.n_kv_head or settings.n_head)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(settings.rotary_base)
    diluted = settings.n_embd / (settings.n_embd + spare)  # as each mean square is
    writer.add_layer_norm_rms_eps(settings.rms_epsilon * diluted)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, settings.n_layer)
    for name, weight in weights.items():
        if "q_proj" in name or "k_proj" in name:  # we turn channels i and i + D/2; it, neighbours
            weight = weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, [".weight"]) or name, weight.contiguous().numpy())
    with atomic_path(path) as temporary:
        try:
            writer.write_header_to_file(temporary)
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()


def _widened(weights: dict[str, Tensor], spare: int, added: int, start: int) -> dict[str, Tensor]:
    """The same logits from `spare` more channels, and `added` more tokens that never win."""
    table = weights["model.embed_tokens.weight"]
    known, width = table.shape
    rows = table, table.mean(0).expand(added - 1, -1), table[start, None]
    weights = weights | {
        "model.embed_tokens.weight": torch.cat(rows),
        "lm_head.weight": F.pad(weights["lm_head.weight"], (0, 0, 0, added)),
    }
    for name, weight in weights.items():
        writes = "o_proj" in name or "down_proj" in name
        weights[name] = F.pad(weight, (0, 0, 0, spare) if writes else (0, spare))
        if "norm" in name:  # its mean square is over the spare channels too
            weights[name] *= math.sqrt(width / (width + spare))
    weights["model.embed_tokens.weight"][:, -1] = CONSTANT * table.std()
    weights["model.norm.weight"][-1] = MAGNIFIED
    weights["lm_head.weight"][known:, -1] = PENALTY
    return weights


def _add_vocabulary(writer: Any, kinds: Any, tokenizer: Tokenizer, eos: str | None) -> int:
    """Our tokens keep their ids. Returns how many were added after them."""
    if isinstance(tokenizer, BpeTokenizer):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer(tokenizer))
        writer.add_token_merges(tokenizer.merges)
        tokens = dict.fromkeys(tokenizer.tokens, kinds.NORMAL)
        tokens |= {each["content"]: kinds.CONTROL for each in tokenizer.definition["added_tokens"]}
    else:
        writer.add_tokenizer_model("llama")
        writer.add_add_space_prefix(False)
        tokens = dict(_spelled(tokenizer, token, kinds) for token in tokenizer.tokens)
        if len(tokens) < tokenizer.vocab_size or SPACE in tokenizer.ids:
            raise UserError("llama.cpp takes U+2581 for a space, and this vocabulary has it.")
        tokens |= {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)}
    end = begin = tokenizer.ids[eos] if eos else tokenizer.stop_id
    if end is None or not isinstance(tokenizer, BpeTokenizer):
        tokens |= {"<|unknown|>": kinds.UNKNOWN, "<|finish|>": kinds.CONTROL, BEGIN: kinds.CONTROL}
        unknown, stop, begin = range(len(tokens) - 3, len(tokens))
        end = stop if end is None else end
        writer.add_unk_token_id(unknown)
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_eos_token_id(end)
    writer.add_bos_token_id(begin)
    writer.add_add_bos_token(eos not in (None, "\n"))  # nobody would type that one
    return len(tokens) - tokenizer.vocab_size


def _pre_tokenizer(tokenizer: BpeTokenizer) -> str:
    """llama.cpp knows each way of cutting a text into words by a name."""
    cutter = tokenizer.definition["pre_tokenizer"]
    steps = tuple(step["type"] for step in cutter.get("pretokenizers", [cutter]))
    if steps not in PRE_TOKENIZERS:
        raise UserError("This tokenizer cuts words in a way that GGUF can't hold. Use --format hf.")
    return PRE_TOKENIZERS[steps]


def _spelled(tokenizer: Tokenizer, token: str, kinds: Any) -> tuple[str, Any]:
    if len(token) > 1 or token == MULTILINE_EOS:
        return token, kinds.CONTROL
    if token == " ":
        return SPACE, kinds.NORMAL
    if token < " " or isinstance(tokenizer, ByteTokenizer):
        return f"<0x{ord(token):02X}>", kinds.BYTE
    return token, kinds.NORMAL
