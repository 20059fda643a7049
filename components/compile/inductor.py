"""Compiling a graph with Inductor, for what the tile kernel cannot run, and for accelerators."""

import copy
import logging
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from truestep.components.compile import native
from truestep.components.compile.capture import bare

_logger = logging.getLogger("truestep")

_OPTIONS = {
    # Random numbers then come from torch's own generator, as they do without compiling.
    "fallback_random": True,
    # Through exp, tanh is several times faster on a CPU, and the same to rounding.
    "cpp.use_decompose_tanh": True,
}


_MANY_ELEMENTS = 2**15
_FEW_COLUMNS = 4

# tanh(x) / x as a ratio of polynomials in x^2, highest power first. This fit is within 3e-8 of it
# up to x = 9, where a float32 rounds tanh to 1.
_NUMERATOR = (1.34196389e-08, 2.06611318e-05, 0.00349898817, 0.133839736, 1.0)
_DENOMINATOR = (7.80465486e-07, 0.000329102542, 0.0258901763, 0.467172951, 1.0)


def _tanh(x: Tensor) -> Any:
    """Inductor's own calls a library for every eight numbers."""
    if not _is_plain(x) or x.numel() < _MANY_ELEMENTS:
        return NotImplemented
    square = (x * x).clamp_max(81)
    return (x * _polynomial(_NUMERATOR, square) / _polynomial(_DENOMINATOR, square)).clamp(-1, 1)


def _polynomial(coefficients: tuple[float, ...], x: Tensor) -> Tensor:
    value = coefficients[0] * x + coefficients[1]
    for coefficient in coefficients[2:]:
        value = value * x + coefficient
    return value


def _mm(left: Tensor, right: Tensor) -> Any:
    """BLAS is slow on a thin product, such as a head's, and a loop fuses with its neighbours."""
    is_long = len(left) * max(right.shape) >= _MANY_ELEMENTS
    if not _is_plain(left) or not is_long or min(right.shape) > _FEW_COLUMNS:
        return NotImplemented
    return (left[:, None, :] * right.T).sum(-1)


def _addmm(bias: Tensor, left: Tensor, right: Tensor, **factors: float) -> Any:
    product = NotImplemented if factors else _mm(left, right)
    return product if product is NotImplemented else product + bias


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32


CPU_FORMS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.tanh.default: _tanh,
    torch.ops.aten.mm.default: _mm,
    torch.ops.aten.addmm.default: _addmm,
}


def compile_graph(
    graph: fx.GraphModule, inputs: Sequence[Tensor], what: str
) -> Callable[..., Sequence[Tensor]]:
    """On a CPU the result is a shared library in the cache, which a later run only has to load."""
    graph, kept = _without_repeated_inputs(graph, inputs)
    run = _compile(graph, [inputs[position].detach() for position in kept], what)
    return lambda *tensors: run([tensors[position] for position in kept])


def _without_repeated_inputs(
    graph: fx.GraphModule, inputs: Sequence[Tensor]
) -> tuple[fx.GraphModule, list[int]]:
    """Inductor refuses to change a tensor that it gets twice. Gives the positions that stay."""
    copied = copy.deepcopy(graph.graph)
    placeholders = copied.find_nodes(op="placeholder")
    first: dict[Any, int] = {}
    for position, (node, tensor) in enumerate(zip(placeholders, inputs, strict=True)):
        memory = native.memory_of(tensor)
        if first.setdefault(memory, position) != position:
            node.replace_all_uses_with(placeholders[first[memory]])
            copied.erase_node(node)
    return fx.GraphModule(torch.nn.Module(), copied), list(first.values())


def _compile(
    graph: fx.GraphModule, examples: list[Tensor], what: str
) -> Callable[[list[Tensor]], Sequence[Tensor]]:
    if not all(tensor.is_cpu for tensor in examples):
        _logger.info(f"Compiling {what}.")
        with torch.no_grad(), torch.random.fork_rng():
            compiled: Any = torch._inductor.compile(graph, [*examples], _OPTIONS)
        return lambda tensors: compiled(*tensors)

    def build(folder: Path) -> None:
        native.find_compiler()
        _logger.info(f"Compiling {what}. Later runs will find it in {folder.parent}.")
        _build_library(in_cpu_forms(graph, examples), examples, folder)

    blocks = [tensor.untyped_storage().data_ptr() for tensor in examples]
    layouts = [
        (tensor.shape, tensor.stride(), tensor.dtype, blocks.index(block))
        for tensor, block in zip(examples, blocks, strict=True)
    ]
    # Inductor writes the number of threads and the default type into its code.
    process = (torch.__version__, torch.get_num_threads(), torch.get_default_dtype())
    recipe = repr((graph.code, layouts, sorted(_OPTIONS.items()), process))
    load = torch._C._aoti.AOTIModelContainerRunnerCpu
    return native.loaded(recipe, build, lambda folder: load(str(folder / "graph.so"), 1)).run


def in_cpu_forms(graph: fx.GraphModule, examples: list[Tensor]) -> fx.GraphModule:
    with torch.no_grad(), torch.random.fork_rng([]):
        traced = make_fx(graph, CPU_FORMS)(*[tensor.clone() for tensor in examples])
    return bare(traced)


def _build_library(graph: fx.GraphModule, examples: list[Tensor], folder: Path) -> None:
    from torch._inductor import aot_compile

    settings = _OPTIONS | {"aot_inductor.output_path": str(folder / "graph.so")}
    with torch.no_grad(), torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
        aot_compile(graph, tuple(examples), options=settings)
