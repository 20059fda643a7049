"""Compiling a captured graph with Inductor, and the folder that keeps the result for later runs."""

import copy
import hashlib
import logging
import os
import platform
import shutil
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from truestep.components.errors import SetupError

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


def cache_folder() -> Path:
    """`TRUESTEP_CACHE` if that is set, and otherwise `truestep` in the user's cache folder."""
    if chosen := os.environ.get("TRUESTEP_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "truestep"


def built_once(recipe: str, build: Callable[[Path], None]) -> Path:
    """The folder that `build` filled, now or in an earlier run with the same `recipe`.

    Args:
        recipe: Everything that the result depends on, apart from the kind of machine.
        build: Writes its files into the folder that it is given.
    """
    machine = (platform.system(), platform.machine(), torch.backends.cpu.get_cpu_capability())
    folder = cache_folder() / hashlib.sha256(repr((machine, recipe)).encode()).hexdigest()[:32]
    if folder.is_dir():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix="draft-", dir=folder.parent))
    except OSError as error:
        raise SetupError(
            f"compiled code cannot be kept in {folder.parent} ({error.strerror}). Name another "
            "folder in the TRUESTEP_CACHE environment variable."
        ) from error
    try:
        build(draft)
        # A rename is atomic, so no process ever sees a folder that is half written.
        draft.rename(folder)
    except OSError:
        if not folder.is_dir():  # Otherwise another process was faster, which is as good.
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return folder


def find_compiler() -> str:
    """The path of the C++ compiler."""
    names = [os.environ["CXX"]] if os.environ.get("CXX") else ["g++", "clang++"]
    for name in names:
        if path := shutil.which(name):
            return path
    raise SetupError(
        "compile needs a C++ compiler, and none was found. Install one (on Debian or Ubuntu: "
        "apt-get install g++), name it in the CXX environment variable, or leave compile off."
    )


def has_compiler() -> bool:
    try:
        find_compiler()
    except SetupError:
        return False
    return True
