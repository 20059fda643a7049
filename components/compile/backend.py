"""Choosing what runs a captured graph."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx

from truestep.components.compile import inductor
from truestep.components.compile.capture import NotCapturable
from truestep.components.compile.tiles.instructions import Unsupported
from truestep.components.compile.tiles.program import TileProgram

_logger = logging.getLogger("truestep")

# The tile kernel has one thread. From here on, torch's matrix products gain more from several.
_MANY_MULTIPLICATIONS = 2 * 10**9


class TooShort(NotCapturable):
    """Nothing is wrong, and there is nothing to mend."""


def compile_graph(
    graph: fx.GraphModule, inputs: Sequence[Tensor], what: str, batch: range, patient: bool = True
) -> Callable[..., Sequence[Tensor]]:
    """A function that does what `graph` does, including its changes to its inputs.

    Args:
        graph: From `capture`, so it holds no tensor of its own and returns a list.
        inputs: Examples. Later inputs must have the same shapes, strides and types, which is
            not checked. Examples that are the same memory must be the same in later calls too.
        what: For the line "Compiling {what}", which is logged if that takes long.
        batch: The positions of the inputs that have a row for each item of the batch.
        patient: Whether Inductor may spend its minute on what the tile kernel cannot run.
    """
    try:
        return _for_tiles(graph, inputs, batch)
    except Unsupported as reason:
        if not patient:
            raise TooShort(f"{reason}, and the run is too short for Inductor to pay") from None
        _logger.debug(f"Inductor takes {what}, because {reason}.")
    return inductor.compile_graph(graph, inputs, what)


def repeat(
    run: Callable[..., Sequence[Tensor]], tensors: Sequence[Tensor], stacked: range
) -> list[Tensor]:
    """Call `run` on each item of the inputs `stacked`, natively if it can, and stack results."""
    calls = len(tensors[stacked[0]])
    if isinstance(run, TileProgram):
        return run.repeat(tensors, stacked, calls)
    results = [
        run(*[tensor[call] if n in stacked else tensor for n, tensor in enumerate(tensors)])
        for call in range(calls)
    ]
    return [torch.stack(column) for column in zip(*results, strict=True)]


def say_declined(subject: str, reason: Exception | str) -> None:
    level = logging.INFO if isinstance(reason, TooShort) else logging.WARNING
    first_line = str(reason).strip().partition("\n")[0]
    _logger.log(level, f"{subject} without compilation: {first_line}.")


def _for_tiles(graph: fx.GraphModule, inputs: Sequence[Tensor], batch: range) -> TileProgram:
    for tensor in inputs:
        if not tensor.is_cpu:
            raise Unsupported(f"it runs on {tensor.device}")
    if torch.ops.aten.convolution.default in {node.target for node in graph.graph.nodes}:
        raise Unsupported("it has convolutions")  # Said before each pixel has become a symbol.
    program = TileProgram(graph, inputs, batch)
    if torch.get_num_threads() > 1 and program.multiplications > _MANY_MULTIPLICATIONS:
        raise Unsupported("it has large matrices")
    return program
