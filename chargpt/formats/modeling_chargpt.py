"""A chargpt GPT as a transformers model. Exports carry this file, with model.py beside it."""

from typing import Any

import torch
import torch.nn.functional as F
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from .model import GPT, GPTConfig, KVCache, fused_attention  # type: ignore[import-not-found]

# transformers renamed it in the course of version 5.
CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"


class CharGPTConfig(PretrainedConfig):
    model_type = "chargpt"

    def __init__(
        self,
        gpt: dict[str, Any] | None = None,
        may_cache: bool = True,
        may_fuse: bool = True,
        **kwargs: Any,
    ) -> None:
        """The two switches are off where an edit to model.py makes that shortcut wrong."""
        self.gpt = gpt or {"vocab_size": 1}
        self.may_cache, self.may_fuse = may_cache, may_fuse
        self.num_hidden_layers = GPTConfig(**self.gpt).n_layer
        super().__init__(**kwargs)


class CharGPTCache(KVCache):
    """The GPT's own cache, with the names that `generate` calls it by."""

    is_compileable = False
    reorder_cache = KVCache.select

    def get_seq_length(self, layer: int = 0) -> int:
        return self.length


class CharGPTForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = CharGPTConfig
    base_model_prefix = "gpt"

    def __init__(self, config: CharGPTConfig) -> None:
        super().__init__(config)
        with torch.device("cpu"):  # not on "meta": the GPT draws its own initial weights
            self.gpt = GPT(GPTConfig(**config.gpt))
        for module in self.gpt.modules():
            if config.may_fuse and hasattr(module, "attend"):
                vars(module)["attend"] = fused_attention
            # transformers would leave an unsaved buffer empty, so the export has them all.
            for name, buffer in list(module.named_buffers(recurse=False)):
                module.register_buffer(name, buffer, persistent=True)
        self.post_init()

    def _init_weights(self, module: torch.nn.Module) -> None:
        """The GPT has done this."""

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False  # token shift and n-grams remember more than keys and values

    def get_input_embeddings(self) -> torch.nn.Module:
        return self.gpt.embedding.tokens

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        use_cache: bool | None = None,
        num_items_in_batch: torch.Tensor | int | None = None,
        **others: Any,
    ) -> CausalLMOutputWithPast:
        """Rows with padding get no cache: each would stand at its own position."""
        cache = others.get("cache") or others.get("past_key_values")
        is_pad = input_ids == self.gpt.config.vocab_size  # the tokenizer's, with no embedding
        input_ids = input_ids.masked_fill(is_pad, 0)
        if attention_mask is None or attention_mask.all():
            if use_cache and cache is None and labels is None and self.config.may_cache:
                cache = CharGPTCache(self.gpt.config.block_size)
            logits = self.gpt(input_ids, cache)
        elif cache is not None:
            raise ValueError("A cache can't be used with padding.")
        else:  # the GPT takes padding on the right only, so real tokens go first and then back
            order = (attention_mask == 0).long().argsort(dim=1, stable=True)
            logits = self.gpt(input_ids.gather(1, order))
            logits = logits.take_along_dim(order.argsort(dim=1)[..., None], dim=1)
        loss = None
        if labels is not None:
            scores, targets = logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
            # With accumulation, Trainer counts the targets of the whole step.
            count = (targets != -100).sum() if num_items_in_batch is None else num_items_in_batch
            loss = F.cross_entropy(scores, targets, reduction="sum") / count
        return CausalLMOutputWithPast(loss=loss, logits=logits, **{CACHE: cache})

    def prepare_inputs_for_generation(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        use_cache: bool | None = None,
        **others: Any,
    ) -> dict[str, Any]:
        block_size, cache = self.gpt.config.block_size, others.get(CACHE)
        if input_ids.size(1) > block_size:  # every step then reads the latest ids afresh
            mask = None if attention_mask is None else attention_mask[:, -block_size:]
            return {"input_ids": input_ids[:, -block_size:], "attention_mask": mask}
        return {
            "input_ids": input_ids[:, cache.length if cache else 0 :],
            "attention_mask": attention_mask,
            CACHE: cache,
            "use_cache": use_cache,
        }
