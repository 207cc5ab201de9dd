"""Translating with an encoder-decoder: beam search, of which greedy search is the width-1 case."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from chargpt import limits
from chargpt.architectures.encoder_decoder import EncoderDecoder
from chargpt.corpus.batches import EOS, in_groups, source_batch
from chargpt.errors import UserError
from chargpt.model import KVCache
from chargpt.parity import trial_ids
from chargpt.shortcuts import cache_agrees

HYPOTHESES_AT_ONCE = 256


def translate_ids(
    model: EncoderDecoder,
    sources: Sequence[list[int]],
    beam_size: int = 1,
    most: int | None = None,
    cache: bool = True,
) -> list[list[int]]:
    """The likeliest target found for each source, of at most `most` tokens."""
    if not 1 <= beam_size <= limits.BEAM_SIZE or (most or 0) < 0:
        raise UserError(
            f"beam_size must be from 1 to {limits.BEAM_SIZE}, and max_new_tokens 0 or more."
        )
    limit = model.config.block_size if most is None else min(most, model.config.block_size)
    cache = cache and _cache_agrees(model)
    order = sorted(range(len(sources)), key=lambda index: len(sources[index]))
    targets: dict[int, list[int]] = {}
    for chunk in in_groups(order, HYPOTHESES_AT_ONCE // beam_size):
        source, valid = source_batch([sources[index] for index in chunk])
        found = beam_search(model, source, valid, beam_size, limit, cache)
        targets.update(zip(chunk, found, strict=True))
    return [targets[index] for index in range(len(sources))]


def _cache_agrees(model: EncoderDecoder) -> bool:
    ids = trial_ids(model)
    source = ids % model.config.source_vocab_size

    def decode(target: Tensor, cache: KVCache | None = None) -> Tensor:
        return model.decode(target, model.encode(source), cache=cache)

    return cache_agrees(model, decode, ids, plain=decode)


@torch.inference_mode()
def beam_search(
    model: EncoderDecoder,
    source: Tensor,
    valid: Tensor,
    width: int,
    limit: int,
    cached: bool = True,
) -> list[list[int]]:
    device, batch = next(model.parameters()).device, len(source)
    source, valid = source.to(device), valid.to(device)
    memory = model.encode(source, valid).repeat_interleave(width, 0)  # a row for each hypothesis
    valid = valid.repeat_interleave(width, 0)
    cache = KVCache(limit) if cached else None
    tokens = torch.full((batch * width, 1), EOS, device=device)
    ended = torch.zeros(batch * width, dtype=torch.bool, device=device)
    scores = torch.full((batch, width), -math.inf, device=device)
    scores[:, 0] = 0  # the hypotheses start out equal, so only one counts
    first_rows = torch.arange(batch, device=device)[:, None] * width

    for _ in range(limit):
        logits = model.decode(tokens[:, -1:] if cache else tokens, memory, valid, cache)[:, -1]
        gains = logits.float().log_softmax(-1)
        gains[ended] = -math.inf
        gains[ended, EOS] = 0  # an ended hypothesis keeps its place and its score
        scores, choice = (scores.view(-1, 1) + gains).view(batch, -1).topk(width)
        parents = (first_rows + choice // gains.size(1)).flatten()
        tokens = torch.cat((tokens[parents], (choice % gains.size(1)).view(-1, 1)), dim=1)
        ended = tokens[:, -1] == EOS
        if ended[::width].all():  # scores only fall, so nothing can overtake an ended leader
            break
        if cache and width > 1:
            cache.select(parents)
    leaders = tokens[::width, 1:].tolist()  # each source's best, without the EOS that began it
    return [row[: row.index(EOS)] if EOS in row else row for row in leaders]
