"""The checkpoint format: one safetensors file. docs/runs.md describes it."""

import hashlib
import json
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from chargpt.corpus.tokenizers import Vocabulary, tokenizer_from_json
from chargpt.errors import DivergedError, OtherCodeError, UserError
from chargpt.files import write_atomically
from chargpt.migrations.checkpoints import migrated_name, migrated_settings, migrated_state
from chargpt.migrations.kept_code import why_it_cannot_run
from chargpt.settings import Settings
from chargpt.storage import private
from chargpt.storage.code import own_code

FORMAT, VERSION = "chargpt", 7
LARGEST_HEADER = 100_000_000  # safetensors' own limit
SECTIONS = ("model", "optimizer", "data", "reference")
_NONSENSE = (safetensors.SafetensorError, ValueError, LookupError, TypeError, AttributeError)


@dataclass
class Checkpoint:
    settings: Settings
    vocabulary: Vocabulary
    model: dict[str, Tensor]
    optimizer: dict[str, Tensor] = field(default_factory=dict)  # only in last.safetensors
    data: dict[str, Tensor] = field(default_factory=dict)  # see Task.checkpoint_data
    state: dict[str, Any] = field(default_factory=dict)  # see RunState
    reference: dict[str, Tensor] = field(default_factory=dict)  # logits: see restoring.py
    origin: Path | None = field(default=None, compare=False)  # the file that it was read from
    version: int = field(default=VERSION, compare=False)  # of that file's format


def of_other_code(
    path: Path | None, state: dict[str, Any], problem: str, fits: bool = False
) -> OtherCodeError:
    code = path and own_code(path.parent, state)
    if code and (too_old := why_it_cannot_run(code)):
        edits = "Undo any edit to model.py, or if the run had one, make that again in today's."
        code, cure = None, f"{edits} {too_old}"
    elif code:
        cure = f"Its own code is in {code}."
    else:
        cure = "Put back the model.py that it was made with."
    return OtherCodeError(f"{path or 'This model'} {problem} {cure}", path, code, fits)


def save_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """Without what names or confirms the user's text: see private.py."""
    tensors = {
        f"{section}/{name}": tensor.detach().cpu().contiguous()
        for section in SECTIONS
        for name, tensor in getattr(checkpoint, section).items()
        if not (section == "data" and name in private.HASHES)
    }
    holders = Counter(tensor.untyped_storage().data_ptr() for tensor in tensors.values())
    for name, tensor in tensors.items():
        if holders[tensor.untyped_storage().data_ptr()] > 1:  # as tied weights are
            tensors[name] = tensor.clone()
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
        version = int(metadata["format_version"])
        for key, tensor in tensors.items():
            section, name = migrated_name(key, version).split("/", 1)
            halved = section == "model" and tensor.dtype == torch.float16  # as the starter's are
            sections[section][name] = tensor.float() if halved else tensor
        state = migrated_state(dict(json.loads(metadata["state"])))
        corpus, stored = private.corpus_beside(path, state), json.loads(metadata["vocabulary"])
        sections["data"] |= private.hashes_in(corpus)
        return Checkpoint(
            settings=_stored_settings(path, metadata, corpus),
            vocabulary={side: tokenizer_from_json(tokens) for side, tokens in stored.items()},
            state=state,
            origin=path,
            version=version,
            **sections,
        )
    except OSError as error:
        raise UserError(f"Could not read {path}: {error.strerror}.") from None
    except UserError:
        raise
    except _NONSENSE as error:
        raise _damaged(path, f"its header makes no sense: {error}") from None


def read_settings(path: Path) -> Settings:
    """From the header alone. They are not to be trusted until the whole file has been loaded."""
    try:
        metadata = _read_metadata(path)
        corpus = private.corpus_beside(path, json.loads(metadata["state"]))
        return _stored_settings(path, metadata, corpus)
    except (OSError, *_NONSENSE):
        return load_checkpoint(path).settings  # which says what is wrong


def saved_step(path: Path) -> int:
    """From the header alone; 0 if there is no telling."""
    try:
        return int(json.loads(_read_metadata(path)["state"])["step"])
    except (OSError, *_NONSENSE):
        return 0


def _stored_settings(path: Path, metadata: dict[str, str], corpus: dict[str, Any]) -> Settings:
    stored, state = json.loads(metadata["settings"]), dict(json.loads(metadata["state"]))
    stored = migrated_settings(stored, int(metadata["format_version"]))
    try:
        return Settings.from_values(stored | private.settings_in(corpus))
    except UserError as error:
        problem = f"has settings that this code does not know, as from an edited model.py. {error}"
        raise of_other_code(path, state, problem) from None


def checksum(metadata: dict[str, str], tensors: dict[str, Tensor]) -> str:
    covered = {key: value for key, value in metadata.items() if key != "checksum"}
    digest = hashlib.sha256(json.dumps(covered, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _first_not_finite(tensors: dict[str, Tensor]) -> str | None:
    """A model may keep a mask of -inf. A weight of -inf would spoil the reference logits."""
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
