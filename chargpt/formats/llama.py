"""Our Llama-shaped GPT under Llama's names, for Hugging Face and GGUF alike."""

from torch import Tensor

from chargpt.formats.textbook import explicit_weights
from chargpt.storage.checkpoint import Checkpoint

LLAMA = {"norm": ("rms",), "position": ("rotary",), "activation": ("swiglu",), "bias": (False,)}
IN_A_BLOCK = {
    "attention.norm": ["input_layernorm"],
    "attention.layer.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention.layer.out": ["self_attn.o_proj"],
    "feed_forward.norm": ["post_attention_layernorm"],
    "feed_forward.layer.up": ["mlp.gate_proj"],
    "feed_forward.layer.gated": ["mlp.up_proj"],
    "feed_forward.layer.out": ["mlp.down_proj"],
}


def llama_weights(checkpoint: Checkpoint) -> dict[str, Tensor]:
    ours = explicit_weights(checkpoint)
    weights = {
        "model.embed_tokens.weight": ours["embedding.tokens.weight"],
        "model.norm.weight": ours["norm.weight"],
        "lm_head.weight": ours["head.weight"],
    }
    for index in range(checkpoint.settings.n_layer):
        for module, names in IN_A_BLOCK.items():
            parts = ours[f"blocks.{index}.{module}.weight"].chunk(len(names))
            for name, part in zip(names, parts, strict=True):
                weights[f"model.layers.{index}.{name}.weight"] = part
    return weights


def llama_hidden_dim(weights: dict[str, Tensor]) -> int:
    return len(weights["model.layers.0.mlp.up_proj.weight"])
