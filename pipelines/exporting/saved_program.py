"""Running a policy.pt2 without trusting it.

`torch.export.load` unpickles parts of the file and evaluates others. This reads it as data alone,
and calls nothing but torch's tensor operations and arithmetic on sizes.
"""

import io
import itertools
import json
import operator
import pickle
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverloadPacket
from torch.utils import _pytree as pytree

from truestep.components.errors import SetupError
from truestep.pipelines.exporting.deployed import Inputs

# By their numbers in the file.
_DTYPES = {
    **dict(enumerate((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64), 1)),
    **dict(enumerate((torch.float16, torch.float32, torch.float64), 6)),
    **dict(enumerate((torch.complex64, torch.complex128, torch.bool, torch.bfloat16), 10)),
}
_MEMORY_FORMATS = dict(
    enumerate(
        (
            torch.contiguous_format,
            torch.channels_last,
            torch.channels_last_3d,
            torch.preserve_format,
        ),
        1,
    )
)
_ON_SIZES = ("add", "sub", "mul", "floordiv", "truediv", "mod", "neg", "and_", "or_", "getitem")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"_operator.{name}": getattr(operator, name) for name in _ON_SIZES + _COMPARISONS},
    **{
        f"torch.sym_{name}": getattr(torch, f"sym_{name}")
        for name in ("max", "min", "not", "float")
    },
    "torch.ops.higher_order.wrap_with_set_grad_enabled": lambda _, graph, *args: graph(*args),
    "torch.ops.higher_order.cond": lambda test, true, false, args: (true if test else false)(*args),
}
_TOUCH_FILES = ("from_file", "save")
_LITERALS = ("int", "ints", "bool", "bools", "string", "strings", "int_lists", "float_lists")


class SavedProgram:
    """A function like the exported module.

    Attributes:
        example_inputs: Its positional arguments and its keyword arguments.
        weights: By their names in the module.
        agents: How many the second dimension of its input must have. None if any number will do.
    """

    def __init__(self, path: Path) -> None:
        try:
            with zipfile.ZipFile(path) as archive:
                files = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
            self._read(files)
        except (
            zipfile.BadZipFile,
            pickle.UnpicklingError,
            LookupError,
            RuntimeError,
            TypeError,
            ValueError,
        ) as error:
            raise SetupError(
                f"{path} is damaged, or holds more than tensors and operations on them, so it is "
                f"not run ({type(error).__name__}: {str(error).partition('.')[0]:.100})"
            ) from error

    def _read(self, files: Mapping[str, bytes]) -> None:
        module = json.loads(files["models/model.json"])["graph_module"]
        examples = io.BytesIO(files["data/sample_inputs/model.pt"])
        self.example_inputs: Inputs = torch.load(examples, weights_only=True)
        self.weights = _tensors(files, "weights")
        held = self.weights | _tensors(files, "constants")
        specs = [next(iter(spec.items())) for spec in module["signature"]["input_specs"]]
        self._held = [
            held[next(name for key, name in spec.items() if key.endswith("_name"))]
            for kind, spec in specs
            if kind != "user_input"
        ]
        self._graph = _Graph(module["graph"])
        self._results = ["user_output" in spec for spec in module["signature"]["output_specs"]]
        self._form = json.loads(module["module_call_graph"][0]["signature"]["out_spec"])[1]
        sizes = module["graph"]["tensor_values"][self._graph.inputs[len(self._held)]]["sizes"]
        self.agents: int | None = sizes[1].get("as_int") if len(sizes) > 1 else None

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        inputs = _in_order((arguments, keywords), self.example_inputs)
        outputs = itertools.compress(self._graph(*self._held, *inputs), self._results)
        return _formed(self._form, outputs)


class _Graph:
    def __init__(self, graph: Mapping[str, Any]) -> None:
        self.inputs = [_names(argument)[0] for argument in graph["inputs"]]
        self._outputs = [_reader(argument) for argument in graph["outputs"]]
        self._steps = [
            (
                _operation(node["target"]),
                [_reader(x["arg"]) for x in node["inputs"] if x.get("kind") != 2],
                {x["name"]: _reader(x["arg"]) for x in node["inputs"] if x.get("kind") == 2},
                [name for output in node["outputs"] for name in _names(output)],
            )
            for node in graph["nodes"]
        ]

    def __call__(self, *inputs: Any) -> list[Any]:
        values = dict(zip(self.inputs, inputs, strict=True))
        for operation, arguments, keywords, names in self._steps:
            result = operation(
                *(x(values) for x in arguments), **{k: x(values) for k, x in keywords.items()}
            )
            results = pytree.tree_leaves(result) if isinstance(result, list | tuple) else [result]
            values.update(zip(names, results, strict=False))
        return [read(values) for read in self._outputs]


def _operation(target: str) -> Callable[..., Any]:
    if target in _FUNCTIONS:
        return _FUNCTIONS[target]
    found = re.fullmatch(r"torch\.ops\.aten\.(\w+)\.(\w+)", target)
    if found and found[1] not in _TOUCH_FILES:
        overloads = getattr(torch.ops.aten, found[1], None)
        if isinstance(overloads, OpOverloadPacket) and found[2] in overloads.overloads():
            operation: Callable[..., Any] = getattr(overloads, found[2])
            return operation
    raise ValueError(f"it calls {target.replace('.', ' ')}")


def _names(argument: Mapping[str, Any]) -> list[str]:
    """Of the values that an input or an output defines."""
    ((_, content),) = argument.items()
    parts = content if isinstance(content, list) else [content]
    return [
        str(part.get("name") or part.get("as_name")) if isinstance(part, dict) else ""
        for part in parts
    ]


def _reader(argument: Mapping[str, Any]) -> Callable[[Mapping[str, Any]], Any]:
    """What gives an argument from the values so far."""
    ((kind, content),) = argument.items()
    kind = kind.removeprefix("as_")
    if kind == "name":
        return operator.itemgetter(content)
    if kind in ("tensor", "sym_int", "sym_bool", "sym_float", "optional_tensor"):
        return _reader(content)
    if kind in ("tensors", "sym_ints", "sym_bools", "sym_floats", "optional_tensors"):
        parts = list(map(_reader, content))
        return lambda values: [read(values) for read in parts]
    constant = content if kind in _LITERALS else _CONSTANTS[kind](content)
    return lambda _: constant


_CONSTANTS: dict[str, Callable[[Any], Any]] = {
    "none": lambda _: None,
    "float": float,  # Infinity is stored as text.
    "floats": lambda numbers: list(map(float, numbers)),
    "scalar_type": _DTYPES.__getitem__,
    "memory_format": _MEMORY_FORMATS.__getitem__,
    "layout": lambda _: torch.strided,
    "device": lambda _: torch.device("cpu"),
    "graph": lambda content: _Graph(content["graph"]),
}


def _tensors(files: Mapping[str, bytes], kind: str) -> dict[str, Tensor]:
    tensors = {}
    for name, entry in json.loads(files[f"data/{kind}/model_{kind}_config.json"])["config"].items():
        if entry["use_pickle"]:
            raise ValueError(f"its {kind} are pickled")
        form, content = entry["tensor_meta"], bytearray(files[f"data/{kind}/{entry['path_name']}"])
        dtype = _DTYPES[form["dtype"]]
        flat = torch.frombuffer(content, dtype=dtype) if content else torch.zeros(0, dtype=dtype)
        sizes, strides = ([x["as_int"] for x in form[key]] for key in ("sizes", "strides"))
        tensors[name] = flat.as_strided(sizes, strides, form["storage_offset"]["as_int"])
    return tensors


def _in_order(given: Any, example: Any) -> list[Any]:
    """The tensors of `given`, in the order in which `example` has them."""
    if isinstance(example, Tensor):
        return [given]
    keys = example.keys() if isinstance(example, dict) else range(len(example))
    return [tensor for key in keys for tensor in _in_order(given[key], example[key])]


def _formed(form: Mapping[str, Any], values: Iterator[Any]) -> Any:
    if form["type"] is None:
        return next(values)
    members = [_formed(child, values) for child in form["children_spec"]]
    if form["type"] == "builtins.dict":
        return dict(zip(json.loads(form["context"]), members, strict=True))
    return tuple(members)
