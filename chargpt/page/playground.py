"""A GPT as the page's playground takes it, with logits for the page to check itself by."""

import base64
import copy
from typing import Any

import numpy as np
import torch

from chargpt import limits, parity, sample
from chargpt.errors import EditedModelError, UserError
from chargpt.inference.generation import start_ids
from chargpt.inference.stand_ins import stand_ins
from chargpt.inference.stock import StockGPT
from chargpt.loaded import LanguageModel
from chargpt.storage.metrics import Record

CONFIG = ("n_layer", "n_head", "n_kv_head", "n_embd", "block_size", "attention_window")
CONFIG_NUMBERS = ("rotary_base", "rms_epsilon")
CONFIG_SWITCHES = ("activation", "position", "norm", "qk_norm", "causal")
CONFIG_EXTRAS = ("ngram_rows", "wide_ngrams", "word_rows", "copying")
NO_SUBWORDS = "The page can't cut text into subwords, which this model reads and writes."
OWN_LOOP = "sample.py has been edited. The playground draws by the plain rule, without that edit."
MOST_IN_FLOAT32 = 2_000_000  # parameters: with more, the page would be too large to mail
CHECK_TOKENS, CHECK_LOGITS = 48, 200
CHECK_DRAWS, CHECK_PROMPT, CHECK_STEPS = 24, 8, 6
CHECK_TEMPERATURE = 3.0  # hot, so that unlikely tokens are drawn too


def describe_model(lm: LanguageModel, name: str) -> Record:
    """A Model, as web/contract.js declares it; or a UserError that says why there is none."""
    model, tokenizer, items = lm.model, lm.tokenizer, lm.eos_id is not None
    if tokenizer.kind == "bpe":
        raise UserError(NO_SUBWORDS)
    parameters = sum(weight.numel() for weight in model.state_dict().values())
    cure = "It is too large to run in a page."
    limits.require_at_most(limits.PAGE_PARAMETERS, parameters, "This model has {} parameters", cure)
    if half := parameters > MOST_IN_FLOAT32:
        model = copy.deepcopy(model)
        model.load_state_dict({name: w.half() for name, w in model.state_dict().items()})
    weights = {name: weight.float() for name, weight in model.state_dict().items()}
    check = _check(model)
    stock = StockGPT(lm.settings, weights)
    if difference := stock.difference(model):
        raise EditedModelError(
            f"model.py has been edited, and the page's engine can't follow: {difference}."
        )
    stock.require_stable(torch.tensor([check["ids"]]), parity.ROUNDING)
    start = start_ids(tokenizer)[0] if lm.eos_id is None else lm.eos_id
    keys = CONFIG + CONFIG_NUMBERS + CONFIG_SWITCHES + CONFIG_EXTRAS
    return {
        "name": name,
        "parameters": parameters,
        "step": lm.checkpoint.state.get("step"),
        "config": {key: getattr(model.config, key) for key in keys},
        "weights": {
            key: base64.b64encode(
                weight.numpy().astype("<f2" if half else "<f4").tobytes()
            ).decode()
            for key, weight in weights.items()
        },
        "half": half,
        "vocabulary": {
            "kind": tokenizer.kind,
            "tokens": tokenizer.tokens,
            "items": items,
            "start": start,
            "stop": start if items else tokenizer.stop_id,
            "longest": lm.item_limit,
            "length": lm.usual_length,
            "stand_ins": stand_ins(tokenizer),
        },
        "check": check,
    }


def sampling_notices(lm: LanguageModel) -> list[str]:
    """The page draws tokens by a loop of its own, which no edit to sample.py reaches."""
    ids = parity.trial_ids(lm.model, most=CHECK_PROMPT).expand(CHECK_DRAWS, -1)
    theirs, ours = (torch.Generator().manual_seed(0) for _ in range(2))
    for drawn in sample.generate(lm.model, ids, CHECK_STEPS, CHECK_TEMPERATURE, generator=ours):
        with torch.inference_mode():
            logits = lm.model(ids[:, -lm.settings.block_size :])[:, -1]
            plain = torch.multinomial((logits / CHECK_TEMPERATURE).softmax(-1), 1, generator=theirs)
        if not torch.equal(drawn, plain):
            return [OWN_LOOP]
        ids = torch.cat((ids, plain), dim=1)
    return []


@torch.no_grad()
def _check(model: Any) -> Record:
    """On random ids, which hold nothing of the corpus."""
    ids = parity.trial_ids(model, most=CHECK_TOKENS)
    logits = model(ids)[0]
    if not logits.isfinite().all():
        raise UserError("This model's logits are not finite: its training diverged.")
    places = np.random.default_rng(0).integers(logits.shape, size=(CHECK_LOGITS, 2)).tolist()
    return {
        "ids": ids[0].tolist(),
        "logits": [(at, token, logits[at, token].item()) for at, token in places],
        "allowance": parity.allowance(logits),
    }
