"""Train a character-level GPT on any text, and sample from it."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Imported on first use, so that `import chargpt` does not wait for torch.
_HOMES = {
    "load": "loaded",
    "GPT": "model",
    "GPTConfig": "model",
    "EncoderDecoder": "architectures.encoder_decoder",
    "EncoderDecoderConfig": "architectures.encoder_decoder",
    "TokenTransformer": "architectures.pointwise",
    "SetModel": "architectures.pointwise",
    "defect": "architectures.pointwise",
    "Trainer": "training.trainer",
    "Settings": "settings",
    "load_settings": "options",
    "UserError": "errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'chargpt' has no attribute {name!r}")
    return getattr(import_module(f"chargpt.{_HOMES[name]}"), name)
