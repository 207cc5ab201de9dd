"""Train a character-level GPT on any text, and sample from it."""

import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from chargpt.startup import OneModel, guard_scripts

__version__ = "0.8.1"

# The wheel has model.py, train.py and sample.py in the package. A checkout has them one folder up.
if not Path(__file__).with_name("model.py").exists():
    __path__.append(str(Path(__file__).resolve().parent.parent))
    sys.meta_path.insert(0, OneModel())

# Imported on first use, so that `import chargpt` does not wait for torch.
_HOMES = {
    "fit": "fitting",
    "Run": "fitting",
    "load": "loaded",
    "GPT": "model",
    "GPTConfig": "model",
    "EncoderDecoder": "architectures.encoder_decoder",
    "EncoderDecoderConfig": "architectures.encoder_decoder",
    "TokenTransformer": "architectures.pointwise",
    "SetModel": "architectures.pointwise",
    "defect": "parity",
    "Trainer": "trainer",
    "Settings": "settings",
    "load_settings": "fitting",
    "UserError": "errors",
}
_MODULES = ("loaded", "model", "sample", "train")
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from chargpt import loaded as loaded
    from chargpt import model as model
    from chargpt import sample as sample
    from chargpt import train as train
    from chargpt.architectures.encoder_decoder import EncoderDecoder as EncoderDecoder
    from chargpt.architectures.encoder_decoder import EncoderDecoderConfig as EncoderDecoderConfig
    from chargpt.architectures.pointwise import SetModel as SetModel
    from chargpt.architectures.pointwise import TokenTransformer as TokenTransformer
    from chargpt.errors import UserError as UserError
    from chargpt.fitting import Run as Run
    from chargpt.fitting import fit as fit
    from chargpt.fitting import load_settings as load_settings
    from chargpt.loaded import load as load
    from chargpt.model import GPT as GPT
    from chargpt.model import GPTConfig as GPTConfig
    from chargpt.parity import defect as defect
    from chargpt.settings import Settings as Settings
    from chargpt.trainer import Trainer as Trainer
else:

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return import_module(f"chargpt.{name}")
        if name in _HOMES:
            return getattr(import_module(f"chargpt.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'chargpt' has no attribute {name!r}")


guard_scripts()
