"""Write text, one token after another: python sample.py --prompt "Romeo."

Shapes: B batch, T positions, V vocabulary. docs/lesson.md walks through this file.
"""

from collections.abc import Callable, Iterator
from typing import Any

from chargpt.startup import run_script

import torch
import torch.nn.functional as F
from torch import Tensor

TEMPERATURE = 0.8  # unless --temperature says otherwise


@torch.inference_mode()  # nothing is learnt here, so no gradients are needed
def generate(
    model: Any,
    ids: Tensor,
    max_new_tokens: int,
    temperature: float = TEMPERATURE,
    adjust: Callable[[Tensor, Tensor], Tensor] | None = None,
    generator: torch.Generator | None = None,
) -> Iterator[Tensor]:
    """Continue the texts in ids [B, T], and yield each new token [B, 1] as it is drawn.

    `model` is a GPT, or a wrapper that adds a KV cache to one, so that it rereads nothing.
    `adjust(logits, ids)` may change the logits: --top-k, --top-p and --min-p work through it.
    """
    for _ in range(max_new_tokens):
        ids = ids[:, -model.config.block_size :]  # it can see no further back
        logits = model(ids)[:, -1]  # [B, V]: a score for each token that may come next
        logits = logits / max(temperature, 1e-6)  # under 1, the likely tokens get likelier still
        if adjust:
            logits = adjust(logits, ids)
        probs = F.softmax(logits, dim=-1)  # probabilities: positive, and adding up to 1
        token = torch.multinomial(probs, 1, generator=generator)  # [B, 1]: drawn at random by them
        ids = torch.cat((ids, token), dim=1)  # now it is part of the text
        yield token


if __name__ == "__main__":
    run_script("sample", globals())  # chargpt/commands/sample.py reads the flags, and prints text
