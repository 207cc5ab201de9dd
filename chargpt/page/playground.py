"""A GPT as the page's playground takes it, with logits for the page to check itself by."""

import base64

import numpy as np
import torch

from chargpt import limits
from chargpt.errors import UserError
from chargpt.inference.generation import start_ids
from chargpt.loaded import LanguageModel, ListModel
from chargpt.monitor.metrics import Record
from chargpt.storage.witness import disagreement
from chargpt.tasks.lines import boundary_of

CONFIG = ("n_layer", "n_head", "n_embd", "block_size", "ngram_rows")
CONFIG_SWITCHES = ("activation", "position", "norm", "qk_norm", "causal")
NO_SUBWORDS = "The page can't cut text into subwords (--tokenizer bpe). sample.py runs this model."
CHECK_TOKENS, CHECK_LOGITS = 48, 200


def describe_model(lm: LanguageModel, name: str) -> Record:
    """A Model, as web/contract.js declares it; or a UserError that says why there is none."""
    model, tokenizer, items = lm.model, lm.tokenizer, isinstance(lm, ListModel)
    if tokenizer.kind == "bpe":
        raise UserError(NO_SUBWORDS)
    weights = model.state_dict()
    parameters = sum(weight.numel() for weight in weights.values())
    cure = "It is too large to run in a page."
    limits.require_at_most(limits.PAGE_PARAMETERS, parameters, "This model has {} parameters", cure)
    if lm.checkpoint.witness and disagreement(model, lm.checkpoint.witness):
        raise UserError("This model was trained with another model.py. Put that version back.")
    start = tokenizer.ids[boundary_of(tokenizer)] if items else start_ids(tokenizer)[0]
    return {
        "name": name,
        "parameters": parameters,
        "config": {key: getattr(model.config, key) for key in CONFIG + CONFIG_SWITCHES},
        "weights": {
            key: base64.b64encode(weight.float().numpy().astype("<f4").tobytes()).decode()
            for key, weight in weights.items()
        },
        "vocabulary": {
            "kind": tokenizer.kind,
            "tokens": tokenizer.tokens,
            "items": items,
            "start": start,
            "stop": start if items else tokenizer.stop_id,
        },
        "check": _check(lm),
    }


@torch.no_grad()
def _check(lm: LanguageModel) -> Record:
    """On random ids, which hold nothing of the corpus."""
    chance, vocab_size = np.random.default_rng(0), lm.tokenizer.vocab_size
    ids = chance.integers(vocab_size, size=min(CHECK_TOKENS, lm.settings.block_size)).tolist()
    logits = lm.model(torch.tensor([ids]))[0]
    if not logits.isfinite().all():
        raise UserError("This model's logits are not finite: its training diverged.")
    places = chance.integers((len(ids), vocab_size), size=(CHECK_LOGITS, 2)).tolist()
    return {"ids": ids, "logits": [(at, token, logits[at, token].item()) for at, token in places]}
