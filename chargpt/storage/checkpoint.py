"""The checkpoint format: one safetensors file. docs/checkpoints.md describes it."""

import hashlib
import json
import textwrap
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from chargpt.compat.migrations import migrated
from chargpt.corpus.vocabularies import tokenizer_from_json
from chargpt.errors import DivergedError, OtherCodeError, UserError
from chargpt.files import write_atomically
from chargpt.inference.sanity_checks import fuse_only_if_equal, would_fuse
from chargpt.inference.stock import RELEASED_CONSTANTS, StockGPT
from chargpt.settings import Settings
from chargpt.storage import private
from chargpt.storage.code import own_code
from chargpt.storage.reference_outputs import as_reference_outputs, disagreement
from chargpt.tasks import TASKS, least_parameters
from chargpt.tasks.base import Task, Vocabulary, vocab_size

FORMAT, VERSION = "chargpt", 4
LARGEST_HEADER = 100_000_000  # safetensors' own limit
SMALL_MODEL = 10**7  # parameters: quick to build, and then the weights that differ can be named
CPU = torch.device("cpu")
SECTIONS = ("model", "optimizer", "data", "witness")
_NONSENSE = (safetensors.SafetensorError, ValueError, LookupError, TypeError, AttributeError)


@dataclass
class Checkpoint:
    settings: Settings
    vocabulary: Vocabulary
    model: dict[str, Tensor]
    optimizer: dict[str, Tensor] = field(default_factory=dict)  # only in last.safetensors
    data: dict[str, Tensor] = field(default_factory=dict)  # see Task.keepsakes
    state: dict[str, Any] = field(default_factory=dict)  # see RunState
    witness: dict[str, Tensor] = field(default_factory=dict)  # see reference_outputs.py
    origin: Path | None = field(default=None, compare=False)  # the file that it was read from

    def build_model(self, device: torch.device = CPU) -> Any:
        """The trained model, on the CPU but fit to be moved to `device`, in eval mode.

        It is refused unless it gives the stored logits. Torch's random state is left as it was.
        """
        check_sizes(self, self.origin or Path("The checkpoint"))
        with torch.random.fork_rng(devices=[]):
            model: nn.Module = TASKS[self.settings.task].build_model(self.settings, self.vocabulary)
        try:
            model.load_state_dict(self.model)
        except RuntimeError as error:
            detail = textwrap.shorten(str(error), 600, placeholder=" ...")
            problem = f"has weights that don't fit today's model. {detail}"
            raise _of_other_code(self.origin, self.state, problem) from None
        model.eval()
        if would_fuse(self.settings.block_size, device):
            fuse_only_if_equal(model)
        if self.witness and (distance := disagreement(model, self.witness)):
            problem = (
                "was saved under another model.py: today's makes other logits of its weights, up "
                f"to {distance:.3g} away."
            )
            raise _of_other_code(self.origin, self.state, problem, fits=True)
        return model

    def under_current_code(self) -> "Checkpoint":
        """The same weights, for whatever today's model.py makes of them."""
        return replace(self, witness={})

    def with_stock_reference(self) -> "Checkpoint":
        """For a GPT that came without reference logits: those of the model as it was released."""
        (ids,) = Task.trial_inputs(self.settings, self.vocabulary)
        logits = StockGPT(self.settings, self.model, RELEASED_CONSTANTS).logits(ids)
        return replace(self, witness=as_reference_outputs(self.model, [ids], logits))


def _of_other_code(
    path: Path | None, state: dict[str, Any], problem: str, fits: bool = False
) -> OtherCodeError:
    code = path and own_code(path.parent, state)
    cure = f"Its own code is in {code}." if code else "Put back the model.py that it was made with."
    return OtherCodeError(f"{path or 'This model'} {problem} {cure}", path, code, fits)


def save_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """Without what names or confirms the user's text: see private.py."""
    tensors = {
        f"{section}/{name}": tensor.detach().to("cpu", copy=True).contiguous()  # tied ones too
        for section in SECTIONS
        for name, tensor in getattr(checkpoint, section).items()
        if not (section == "data" and name in private.HASHES)
    }
    if spoiled := _first_not_finite(tensors):
        raise DivergedError(f"{spoiled} is not finite, so {path} was not written.")
    metadata = {
        "format": FORMAT,
        "format_version": str(VERSION),
        "settings": json.dumps(private.withheld(asdict(checkpoint.settings))),
        "vocabulary": json.dumps({side: t.to_json() for side, t in checkpoint.vocabulary.items()}),
        "state": json.dumps(checkpoint.state),
    }
    metadata["checksum"] = checksum(metadata, tensors)
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def load_checkpoint(path: Path) -> Checkpoint:
    try:
        metadata = _read_metadata(path)
        tensors = safetensors.torch.load(path.read_bytes())
        if checksum(metadata, tensors) != metadata["checksum"]:
            raise _damaged(path, "its checksum does not match")
        sections: dict[str, dict[str, Tensor]] = {section: {} for section in SECTIONS}
        for key, tensor in tensors.items():
            section, name = key.split("/", 1)
            halved = section == "model" and tensor.dtype == torch.float16  # as the starter's are
            sections[section][name] = tensor.float() if halved else tensor
        stored = json.loads(metadata["vocabulary"])
        checkpoint = Checkpoint(
            settings=_stored_settings(path, metadata),
            vocabulary={side: tokenizer_from_json(tokens) for side, tokens in stored.items()},
            state=dict(json.loads(metadata["state"])),
            origin=path,
            **sections,
        )
        checkpoint.data |= private.hashes_beside(path, checkpoint.state)
    except OSError as error:
        raise UserError(f"Could not read {path}: {error.strerror}.") from None
    except UserError:
        raise
    except _NONSENSE as error:
        raise _damaged(path, f"its header makes no sense: {error}") from None
    if metadata["format_version"] == "1" and checkpoint.settings.task in ("text", "lines"):
        with suppress(LookupError, RuntimeError):  # an edit gave it weights of its own
            return checkpoint.with_stock_reference()
    return checkpoint


def read_settings(path: Path) -> Settings:
    """From the header alone. They are not to be trusted until the whole file has been loaded."""
    try:
        return _stored_settings(path, _read_metadata(path))
    except (OSError, *_NONSENSE):
        return load_checkpoint(path).settings  # which says what is wrong


def saved_step(path: Path) -> int:
    """From the header alone; 0 if there is no telling."""
    try:
        return int(json.loads(_read_metadata(path)["state"])["step"])
    except (OSError, *_NONSENSE):
        return 0


def _stored_settings(path: Path, metadata: dict[str, str]) -> Settings:
    stored, state = json.loads(metadata["settings"]), dict(json.loads(metadata["state"]))
    stored = migrated(stored, int(metadata["format_version"]))
    try:
        return Settings.from_values(stored | private.settings_beside(path, state))
    except UserError as error:
        problem = f"has settings that this code does not know, as from an edited model.py. {error}"
        raise _of_other_code(path, state, problem) from None


def check_sizes(checkpoint: Checkpoint, origin: Path) -> None:
    """Refuse settings that would build a far larger model than the file can fill, before it is."""
    claimed = least_parameters(checkpoint.settings, vocab_size(checkpoint.vocabulary))
    held = sum(tensor.numel() for tensor in checkpoint.model.values())
    if claimed > 2 * held + SMALL_MODEL:
        problem = (
            f"claims {claimed:,} parameters but holds {held:,}: it is damaged, or of other code."
        )
        raise _of_other_code(origin, checkpoint.state, problem)


def checksum(metadata: dict[str, str], tensors: dict[str, Tensor]) -> str:
    covered = {key: value for key, value in metadata.items() if key != "checksum"}
    digest = hashlib.sha256(json.dumps(covered, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _first_not_finite(tensors: dict[str, Tensor]) -> str | None:
    """A model may keep a mask of -inf. A weight of -inf would spoil the reference outputs."""
    floats = ((name, t) for name, t in tensors.items() if t.is_floating_point() and t.numel())
    return next((name for name, tensor in floats if not tensor.max().isfinite()), None)


def _read_metadata(path: Path) -> dict[str, str]:
    """Read the header by hand, to say what is wrong with a file before loading any tensor."""
    size = path.stat().st_size
    with open(path, "rb") as file:
        start = file.read(9)
        header_size = int.from_bytes(start[:8], "little")
        if start.startswith((b"PK\x03\x04", b"MLLM")):
            raise _foreign(
                path, "If it is nanoGPT's or an MLLM file, `chargpt import` converts it."
            )
        if size < 9:
            raise _truncated(path, size, "a header")
        if start[8:] != b"{":
            raise _foreign(path, "If it once was, its first bytes are damaged.")
        if header_size > LARGEST_HEADER:
            raise _damaged(path, f"its header claims an absurd size of {header_size:,} bytes")
        if 8 + header_size > size:
            raise _truncated(path, size, f"a header of {header_size:,}")
        header = json.loads(b"{" + file.read(max(0, header_size - 1)))

    metadata = header.pop("__metadata__", None) or {}
    if metadata.get("format") != FORMAT:
        if {"vocabulary", "checksum"} <= metadata.keys():
            raise _damaged(path, f"its format is named {metadata.get('format')!r}")
        raise _foreign(path, "It is a safetensors file from another program.")
    if (version := int(metadata["format_version"])) > VERSION:
        raise UserError(
            f"{path} is from a newer chargpt: it has format version {version}, and this one reads "
            f"up to {VERSION}. Upgrade chargpt."
        )
    expected = 8 + header_size + max((t["data_offsets"][1] for t in header.values()), default=0)
    if size < expected:
        raise _truncated(path, size, f"the {expected:,} that its header claims")
    return metadata


OTHER_COPY = "Use another copy, or the run's other checkpoint (best or last)."


def _damaged(path: Path, how: str) -> UserError:
    return UserError(f"{path} is damaged (corrupt): {how}. {OTHER_COPY}")


def _truncated(path: Path, size: int, wanted: str) -> UserError:
    return UserError(f"{path} is truncated: {size:,} bytes are too few for {wanted}. {OTHER_COPY}")


def _foreign(path: Path, hint: str) -> UserError:
    return UserError(f"{path} is not a chargpt checkpoint. {hint}")
