"""Following a graph's ATen operations, and writing each down as instructions."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from truestep.components.compile.tiles.forms import (
    ByRow,
    Flat,
    Form,
    Rows,
    Stored,
    positions_in,
)
from truestep.components.compile.tiles.instructions import Unsupported
from truestep.components.compile.tiles.operations import Operations
from truestep.components.compile.tiles.rules import COMPOSITES, elementwise_rule, rule_for
from truestep.components.compile.tiles.whole_numbers import MEETINGS, NARROW, WholeNumbers

TYPES = (torch.float32, torch.float64, torch.bool, *NARROW, torch.int32, torch.int64)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_DRAWS = ("rand", "randn", "rand_like", "randn_like")
_FROM_A_SHAPE = ("zeros_like", "ones_like", "full_like", "empty_like")


class Lowering(TorchDispatchMode):
    """Runs the operations as usual, and gives each result a form.

    Attributes:
        draws: For each input that torch draws before a run, its buffer and how to draw it.
        changed: The arguments that were changed in place, each with its buffer.
    """

    def __init__(self, batch: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations = Operations(batch)
        self.draws: list[tuple[int, Callable[[], Tensor]]] = []
        self.changed: dict[int, Tensor] = {}
        # A constant has no entry. A view of something that has changed since has None.
        self._forms: Any = WeakIdKeyDictionary()
        self._whole_numbers = WholeNumbers(self._forms)
        self._arguments: dict[int, tuple[int, Tensor]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would first import it, which takes seconds.

    def add_argument(self, tensor: Tensor, has_rows: bool) -> int:
        """Gives its buffer."""
        operations = self.operations
        buffer = operations.do.add_buffer(tensor.dtype)
        form: Form = Stored(positions_in(tensor), buffer)
        if has_rows and tensor.shape[:1] == (operations.batch,) and tensor.numel():
            rows, shape = Rows(operations.batch), tuple(tensor.shape)
            form = ByRow(operations.by_row(form, shape, rows), rows, shape)
        self._forms[tensor] = form
        self._arguments[_memory(tensor)] = buffer, tensor
        return buffer

    def form(self, tensor: Tensor) -> Form:
        if tensor.dtype not in TYPES:
            raise Unsupported(f"it computes in {tensor.dtype}")
        if tensor not in self._forms:
            return self.operations.constant(tensor)
        form: Form | None = self._forms[tensor]
        if form is None:
            raise Unsupported("it changes a tensor in place and then reads another view of it")
        if tensor.dtype == torch.float64 and isinstance(form, ByRow | Flat):
            raise Unsupported("it computes in torch.float64")
        return form

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._lowered(func, args, kwargs or {})
        name = func.__name__.partition(".")[0].removesuffix("_")
        self._whole_numbers.note(name, pytree.tree_leaves(args), pytree.tree_leaves(result))
        return result

    def _lowered(self, func: Any, args: Any, kwargs: Any) -> Any:
        full_name = func.__name__.partition(".")[0]
        name = full_name.removesuffix("_")
        if func.namespace != "aten" or "out" in kwargs:
            raise _unknown(func)
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE):
            with self:  # Inside a composite below, torch has not taken these apart.
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags:
            return self._draw(func, args, kwargs)
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        from_a_shape = name in _FROM_A_SHAPE or name.startswith("new_")
        if from_a_shape or not any(tensor in self._forms for tensor in tensors):
            result = func(*args, **kwargs)
            return result.zero_() if "empty" in name else result
        if torch.Tag.inplace_view in func.tags:
            form = self.form(args[0])
            if name not in ("squeeze", "unsqueeze"):
                raise _unknown(func)
            self._forms[args[0]] = self.operations.reshape(form, tuple(func(*args, **kwargs).shape))
            return args[0]
        if name != full_name:
            return self._change(func, name, args, kwargs)
        if rule := rule_for(name):
            result = func(*args, **kwargs)
            given = pytree.tree_map_only(Tensor, self.form, (args, kwargs))
            results = [result] if isinstance(result, Tensor) else list(result)
            try:
                made = rule(self.operations, results, *given[0], **given[1])
            except TypeError as error:  # The operator has an argument that the rule does not know.
                raise _unknown(func) from error
            for tensor, form in zip(
                results, made if isinstance(made, list) else [made], strict=True
            ):
                self._forms[tensor] = form
            return result
        if elementwise_rule(name, args, tensors[0].dtype):
            result = func(*args, **kwargs)
            self._forms[result] = self._each(func, name, args, kwargs, tensors, result)
            return result
        if composite := COMPOSITES.get(name) or decomposition_table.get(func):
            with self:
                result = composite(*args, **kwargs)
            if result is not NotImplemented:
                return result
        raise _unknown(func)

    def _each(
        self, func: Any, name: str, args: Any, kwargs: Any, tensors: list[Tensor], result: Tensor
    ) -> Form:
        rule = elementwise_rule(name, args, tensors[0].dtype, result.dtype)
        if rule is None:
            raise _unknown(func)
        is_double = any(tensor.dtype == torch.float64 for tensor in tensors)

        def apply(*symbols: Any) -> Any:
            remaining = iter(symbols)

            def operand(value: Any) -> Any:
                if isinstance(value, Tensor):
                    return next(remaining)
                return _rounded(value) if isinstance(value, float) and not is_double else value

            given = pytree.tree_map(operand, (args, kwargs))
            try:
                return rule(self.operations.do, *given[0], **given[1])
            except TypeError as error:
                raise _unknown(func) from error

        form = self.operations.each(apply, list(map(self.form, tensors)), tuple(result.shape))
        if name in MEETINGS and all(map(self._whole_numbers.may_be_large, args[:2])):
            _require_double_precision(form)
        return form

    def _change(self, func: Any, name: str, args: Any, kwargs: Any) -> Tensor:
        target: Tensor = args[0]
        with self:
            if name in ("copy", "fill", "zero"):
                value = args[1] if args[1:] else 0
                value = value if isinstance(value, Tensor) else target.new_full((), value)
                value = value.to(target.dtype).expand_as(target)
            elif hasattr(torch.ops.aten, name):
                value = getattr(torch.ops.aten, name)(*args, **kwargs).to(target.dtype)
            else:
                raise _unknown(func)
        form = self.form(value)
        if found := self._arguments.get(_memory(target)):
            if not _is_same(target, found[1]):
                raise Unsupported("it changes a part of an argument in place")
            if self._whole_numbers.may_be_large(value):
                _require_double_precision(form)
            self.changed[found[0]] = found[1]
        elif target not in self._forms and target._base is not None:
            raise Unsupported("it writes into a part of a constant")
        for other in [x for x in self._forms if _memory(x) == _memory(target)]:
            if _is_same(other, target):
                self._forms[other] = form
            elif np.shares_memory(other.numpy(), target.numpy()):
                self._forms[other] = None
        self._forms[target] = form
        return target.copy_(value)

    def _draw(self, func: Any, args: Any, kwargs: Any) -> Tensor:
        """The program takes the numbers as an input, and torch draws them before each run."""
        if func.__name__.partition(".")[0] not in _DRAWS or kwargs.get("generator"):
            raise _unknown(func)
        blanks = pytree.tree_map_only(Tensor, torch.empty_like, args)
        draw = partial(_contiguous_draw, func, blanks, kwargs)
        result = draw()
        self.draws.append((self.add_argument(result, has_rows=True), draw))
        return result


def _require_double_precision(form: Form) -> None:
    if isinstance(form, ByRow | Flat):
        raise Unsupported("it computes with whole numbers that may be large")


def _contiguous_draw(func: Any, args: Any, kwargs: Any) -> Tensor:
    drawn: Tensor = func(*args, **kwargs)
    return drawn.contiguous()


def _rounded(number: float) -> float:
    """As torch takes it beside a tensor of floats."""
    return float(np.float32(number)) if abs(number) < 3e38 or not math.isfinite(number) else number


def _memory(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _is_same(first: Tensor, second: Tensor) -> bool:
    layouts = [(x.storage_offset(), x.shape, x.stride()) for x in (first, second)]
    return layouts[0] == layouts[1]


def _unknown(func: Any) -> Unsupported:
    return Unsupported(f"it calls {func}")
