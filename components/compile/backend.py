"""Compiling a captured graph with Inductor, once for all runs on a machine."""

import copy
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from truestep.components.compile.cache import built_once, find_compiler

_logger = logging.getLogger("truestep")

_OPTIONS = {
    # Random numbers then come from torch's own generator, as they do without compiling.
    "fallback_random": True,
    # Through exp, tanh is several times faster on a CPU, and the same to rounding.
    "cpp.use_decompose_tanh": True,
}


def compile_graph(
    graph: fx.GraphModule,
    inputs: Sequence[Tensor],
    what: str,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Sequence[Tensor]]:
    """A function that does what `graph` does, including its changes to its inputs.

    On a CPU the result is a shared library in the cache folder. A later run that captures the same
    graph loads it without importing the compiler.

    Args:
        graph: From `capture`, so it holds no tensor of its own and returns a list.
        inputs: Examples. Later inputs must have the same shapes, strides and types, which is
            not checked. Examples that are the same memory must be the same in later calls too.
        what: For the line "Compiling {what}", which is logged unless the cache has the graph.
        options: Inductor's settings, on top of ours.
    """
    settings = {**_OPTIONS, **(options or {})}
    graph, kept = _without_repeated_inputs(graph, inputs)
    examples = [inputs[position].detach() for position in kept]
    run = _compile(graph, examples, what, settings)
    return lambda *tensors: run([tensors[position] for position in kept])


def _without_repeated_inputs(
    graph: fx.GraphModule, inputs: Sequence[Tensor]
) -> tuple[fx.GraphModule, list[int]]:
    """Inductor refuses to change a tensor that it gets twice. Gives the positions that stay."""
    copied = copy.deepcopy(graph.graph)
    placeholders = copied.find_nodes(op="placeholder")
    first: dict[Any, int] = {}
    for position, (node, tensor) in enumerate(zip(placeholders, inputs, strict=True)):
        memory = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
        if first.setdefault(memory, position) != position:
            node.replace_all_uses_with(placeholders[first[memory]])
            copied.erase_node(node)
    return fx.GraphModule(torch.nn.Module(), copied), list(first.values())


def _compile(
    graph: fx.GraphModule, examples: list[Tensor], what: str, settings: dict[str, Any]
) -> Callable[[list[Tensor]], Sequence[Tensor]]:
    if not all(tensor.is_cpu for tensor in examples):
        _logger.info(f"Compiling {what}.")
        with torch.no_grad(), torch.random.fork_rng():
            compiled: Any = torch._inductor.compile(graph, [*examples], settings)
        return lambda tensors: compiled(*tensors)

    def build(folder: Path) -> None:
        find_compiler()
        _logger.info(f"Compiling {what}. Later runs will find it in {folder.parent}.")
        _build_library(graph, examples, settings, folder)

    blocks = [tensor.untyped_storage().data_ptr() for tensor in examples]
    layouts = [
        (tensor.shape, tensor.stride(), tensor.dtype, blocks.index(block))
        for tensor, block in zip(examples, blocks, strict=True)
    ]
    # Inductor writes the number of threads and the default type into its code.
    process = (torch.__version__, torch.get_num_threads(), torch.get_default_dtype())
    folder = built_once(repr((graph.code, layouts, sorted(settings.items()), process)), build)
    runner = torch._C._aoti.AOTIModelContainerRunnerCpu(str(folder / "graph.so"), 1)
    return runner.run


def _build_library(
    graph: fx.GraphModule, examples: list[Tensor], settings: dict[str, Any], folder: Path
) -> None:
    from torch._inductor import aot_compile

    settings = settings | {"aot_inductor.output_path": str(folder / "graph.so")}
    with torch.no_grad(), torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
        aot_compile(graph, tuple(examples), options=settings)
