"""Writing a GPT as an ONNX file: int64 `input_ids` [B, T] to `logits` [B, T, V]."""

import io
import json
import traceback
import warnings
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from chargpt import limits, parity
from chargpt.cli import quiet
from chargpt.errors import EditedModelError, needs_extra
from chargpt.files import write_atomically
from chargpt.loaded import LanguageModel
from chargpt.model import GPT
from chargpt.shortcuts import attending_at_once, set_fused


def export_onnx(lm: LanguageModel, path: Path) -> None:
    with needs_extra("onnx", "--format onnx"):
        import onnxscript  # noqa: F401 (torch's exporter needs it)
    settings, model = lm.settings, lm.model
    parameters = sum(weight.numel() for weight in model.parameters())
    cure = "One ONNX file holds 2 GB."
    limits.require_at_most(limits.ONNX_PARAMETERS, parameters, "The model has {} parameters", cure)

    set_fused(model, False)
    longest, sizes = settings.block_size, {0: torch.export.Dim("B")}  # the file keeps no bound
    if longest > 1:
        sizes[1] = torch.export.Dim("T", max=longest)
    with warnings.catch_warnings(action="ignore"), quiet("torch"), quiet("onnxscript"):
        with attending_at_once(model):
            proto = _traced(model, torch.zeros(3, min(8, longest), dtype=torch.long), sizes)
        _check(proto, model)
    for part in (proto.graph, *proto.graph.node):
        part.ClearField("metadata_props")  # stack traces, with this machine's paths
    vocabulary = json.dumps(lm.tokenizer.to_json())
    facts = {"vocabulary": vocabulary, "block_size": settings.block_size, "task": settings.task}
    for key, value in facts.items():
        proto.metadata_props.add(key=key, value=str(value))
    write_atomically(path, proto.SerializeToString())


def _traced(model: GPT, ids: Tensor, sizes: dict[int, Any]) -> Any:
    try:
        with redirect_stderr(io.StringIO()):  # where a failing trace prints its whole graph
            program = torch.onnx.export(
                model,
                (ids,),
                input_names=["input_ids"],
                output_names=["logits"],
                dynamic_shapes=(sizes,),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = error.__cause__ or error
        frames = traceback.extract_tb(cause.__traceback__)
        lines = [frame for frame in frames if Path(frame.filename).name == "model.py"]
        where = f" at line {lines[-1].lineno}, `{lines[-1].line}`" if lines else ""
        reason = str(cause).strip().partition("\n")[0]
        raise EditedModelError(f"ONNX can't follow model.py{where}: {reason[:200]}") from None
    assert program
    return program.model_proto


@torch.no_grad()
def _check(proto: Any, model: GPT) -> None:
    """A trace keeps one path through the code. Try it on other sizes, in ONNX's own arithmetic."""
    from onnx.reference import ReferenceEvaluator

    ids = parity.trial_ids(model)
    for trial in (ids, torch.cat((ids[:, :1], ids[:, -1:]))):
        logits = model(trial)
        try:
            theirs: Any = ReferenceEvaluator(proto).run(None, {"input_ids": trial.numpy()})
            distance = parity.mismatch(torch.tensor(theirs[0]), logits)
            fault = f"its logits differ by up to {distance:.2g}" if distance else None
        except Exception as error:  # its operators fail with errors of many kinds
            fault = f"it fails ({str(error).partition(chr(10))[0][:200]})"
        if fault:
            raise EditedModelError(
                f"ONNX can't follow model.py: on ids of shape {list(trial.shape)}, {fault}."
            )
