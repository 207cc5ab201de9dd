"""Writing a GPT as an ONNX file: int64 `input_ids` [B, T] to `logits` [B, T, V]."""

import json
import warnings
from pathlib import Path

import torch

from chargpt import limits
from chargpt.cli import quiet
from chargpt.errors import needs_extra
from chargpt.files import write_atomically
from chargpt.model import LONGEST_PLAIN_ATTENTION
from chargpt.storage.checkpoint import Checkpoint


def export_onnx(checkpoint: Checkpoint, path: Path) -> None:
    with needs_extra("onnx", "--format onnx"):
        import onnxscript  # noqa: F401 (torch's exporter needs it)
    settings, model = checkpoint.settings, checkpoint.build_model()
    parameters = sum(weight.numel() for weight in model.parameters())
    cure = "One ONNX file holds 2 GB."
    limits.require_at_most(limits.ONNX_PARAMETERS, parameters, "The model has {} parameters", cure)

    # The trace takes plain attention, which is right at every length. The file keeps no bound.
    longest, sizes = min(settings.block_size, LONGEST_PLAIN_ATTENTION), {0: torch.export.Dim("B")}
    if longest > 1:
        sizes[1] = torch.export.Dim("T", max=longest)
    with warnings.catch_warnings(action="ignore"), quiet("torch.onnx"), quiet("onnxscript"):
        program = torch.onnx.export(
            model,
            (torch.zeros(3, min(8, longest), dtype=torch.long),),
            input_names=["input_ids"],
            output_names=["logits"],
            dynamic_shapes=(sizes,),
            dynamo=True,
            verbose=False,
        )
    assert program
    proto = program.model_proto
    for part in (proto.graph, *proto.graph.node):
        part.ClearField("metadata_props")  # stack traces, with this machine's paths
    vocabulary = json.dumps(checkpoint.vocabulary["target"].to_json())
    facts = {"vocabulary": vocabulary, "block_size": settings.block_size, "task": settings.task}
    for key, value in facts.items():
        proto.metadata_props.add(key=key, value=str(value))
    write_atomically(path, proto.SerializeToString())
