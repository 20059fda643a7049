"""An exported policy as ONNX, checked against onnxruntime."""

import contextlib
import importlib.util
import io
import logging
import os
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from truestep.components.errors import SetupError, missing_extra
from truestep.pipelines.exporting.archive import cause_of
from truestep.pipelines.exporting.deployed import resized

_CHECKED_ROWS = 17


def require_onnx() -> None:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise missing_extra("ONNX", "onnx")


def onnx_model(program: ExportedProgram) -> bytes:
    """The model's file. Its inputs and outputs are named by their paths, as in `state.memory`."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Our check is none of its business.
    import onnxruntime

    arguments, keywords = _varied(resized(program.example_inputs, (_CHECKED_ROWS,)))
    result = program.module()(*arguments, **keywords)
    inputs = _by_path(dict(zip(("observation", "action_mask"), arguments, strict=False)) | keywords)
    action, state = result if "state" in keywords else (result, {})
    outputs = _by_path({"action": action, "next_state": state})
    try:
        with _quietly():
            converted = torch.onnx.export(
                program, input_names=list(inputs), output_names=list(outputs), verbose=False
            )
        assert converted is not None
        model: bytes = converted.model_proto.SerializeToString()
        session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
        found = session.run(list(outputs), {x.name: inputs[x.name] for x in session.get_inputs()})
    except Exception as error:  # Each of the three libraries has errors of its own.
        raise SetupError(f"the policy cannot be written as ONNX ({cause_of(error)})") from error
    for (name, expected), values in zip(outputs.items(), found, strict=True):
        if values.shape != expected.shape or not np.allclose(values, expected, 1e-3, 1e-4):
            raise SetupError(f"onnxruntime gives another {name} than torch, so no file is written")
    return model


def _varied(inputs: Any) -> Any:
    """The examples are zeros, on which even a wrong model would agree."""
    generator = torch.Generator().manual_seed(0)

    def vary(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point():
            return torch.randn(tensor.shape, generator=generator, dtype=tensor.dtype)
        if tensor.dtype == torch.bool:
            return torch.rand(tensor.shape, generator=generator) < 0.8
        highest = 255 if tensor.dtype == torch.uint8 else 1
        return torch.randint(highest + 1, tensor.shape, generator=generator, dtype=tensor.dtype)

    return pytree.tree_map(vary, inputs)


def _by_path(tree: Any) -> dict[str, np.ndarray[Any, Any]]:
    return {
        ".".join(str(step).strip("[]'") for step in path): tensor.detach().numpy()
        for path, tensor in pytree.tree_leaves_with_path(tree)
    }


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The converter reports its progress, and every optional package that is not installed."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logger.setLevel(level)
