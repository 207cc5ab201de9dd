"""A chargpt GPT as a transformers model. Exports carry this file, with model.py beside it."""

from typing import Any

import torch
import torch.nn.functional as F
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from .model import GPT, GPTConfig  # type: ignore[import-not-found]


class CharGPTConfig(PretrainedConfig):
    model_type = "chargpt"

    def __init__(self, gpt: dict[str, Any] | None = None, **kwargs: Any) -> None:
        self.gpt = gpt or {"vocab_size": 1}
        self.num_hidden_layers = GPTConfig(**self.gpt).n_layer
        super().__init__(**kwargs)


class CharGPTForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = CharGPTConfig
    base_model_prefix = "gpt"

    def __init__(self, config: CharGPTConfig) -> None:
        super().__init__(config)
        with torch.device("cpu"):  # not on "meta": the GPT draws its own initial weights
            self.gpt = GPT(GPTConfig(**config.gpt))
        self.post_init()

    def _init_weights(self, module: torch.nn.Module) -> None:
        """The GPT has done this."""

    def get_input_embeddings(self) -> torch.nn.Module:
        return self.gpt.embedding.tokens

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        **_: Any,
    ) -> CausalLMOutput:
        if attention_mask is None:
            logits = self.gpt(input_ids)
        else:  # the GPT takes padding on the right only, so real tokens go first and then back
            order = (attention_mask == 0).long().argsort(dim=1, stable=True)
            logits = self.gpt(input_ids.gather(1, order))
            logits = logits.take_along_dim(order.argsort(dim=1)[..., None], dim=1)
        loss = None
        if labels is not None:
            loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        return CausalLMOutput(loss=loss, logits=logits)

    def prepare_inputs_for_generation(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None, **_: Any
    ) -> dict[str, Any]:
        """There is no cache: every step reads the latest block_size tokens."""
        recent = slice(-self.gpt.config.block_size, None)
        mask = None if attention_mask is None else attention_mask[:, recent]
        return {"input_ids": input_ids[:, recent], "attention_mask": mask}
