"""Following each tensor operation of a step, and noting what every element is made of."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from truestep.components.compile.arithmetic import BOOLEAN_RULES, RULES
from truestep.components.compile.symbols import Symbols
from truestep.components.compile.vmas.indexing import INDEXING_RULES
from truestep.components.compile.vmas.memory import Memory, check_type
from truestep.components.state.places import Untraceable

# These only rearrange elements, so torch itself can apply them to symbols. The number is the
# position of an index, which has to be a constant for that.
_REARRANGING = {"index": 1, "index_select": 2, "gather": 2} | dict.fromkeys(
    ("cat", "stack", "clone", "repeat", "flip", "roll"), 0
)
_SHAPE_ONLY = ("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like")
_COPIES = {"copy": 1, "fill": 1, "_to_copy": 0}
_DRAWS_IN_PLACE = ("uniform", "normal", "exponential", "random", "bernoulli", "log_normal")


class Tracer(TorchDispatchMode):
    """Runs the operations as usual, and writes them down as well.

    Attributes:
        draws: Those of the memory's sources that draw random numbers, in that order.
        branches: The numbers of the guards that stand for a branch.
        outcomes: What each branch on a tensor came to.
        condition: Gives the tensor that changes in place now depend on, if there is one.
    """

    def __init__(self, memory: Memory) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._memory, self._builder = memory, memory.builder
        self.draws: list[int] = []
        self.branches: set[int] = set()
        self.outcomes: list[Any] = []
        self.condition: Callable[[], Tensor | None] = lambda: None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would first import it, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, kind = _describe(func)
        if kind == "view":
            result = func(*args, **kwargs)
            if name == "view" and result.dtype != args[0].dtype:
                raise _unknown(func)
            if name == "lift_fresh":  # How torch.tensor hands over what it has made.
                self._memory.add_constant(result)
            return result
        if kind == "random":
            return self._draw(func, name, args, kwargs)
        if "out" in kwargs:
            raise _unknown(func)

        in_place = kind == "in place"
        tensors = [] if name in _SHAPE_ONLY or name.startswith("new_") else _tensors(args, kwargs)
        condition = self.condition() if in_place else None
        if condition is None and all(self._memory.is_constant(tensor) for tensor in tensors):
            result = func(*args, **kwargs)
            for tensor in _tensors([result], {}):
                self._memory.add_constant(tensor)
            return result
        if name == "_local_scalar_dense":
            return self._leave_the_graph(args[0])
        if in_place:
            return self._change(func, name, args, kwargs, condition)

        result = func(*args, **kwargs)
        outputs = _tensors([result], {})
        if not outputs:
            raise _unknown(func)
        made = self._apply_rule(func, name, args, kwargs, outputs[0])
        for output, symbols in zip(outputs, made if len(outputs) > 1 else [made], strict=True):
            self._memory.fill(output, symbols)
        return result

    def _change(
        self, func: Any, name: str, args: Any, kwargs: Any, condition: Tensor | None
    ) -> Tensor:
        target: Tensor = args[0]
        symbols = self._memory.symbols(target, writing=True)
        new = self._apply_rule(func, name, args, kwargs, target)
        if condition is not None:
            new = self._builder("where", self._memory.symbols(condition), new, symbols)
        symbols[...] = new
        self._memory.note_change(target)
        if condition is None or condition:
            func(*args, **kwargs)
        return target

    def _apply_rule(self, func: Any, name: str, args: Any, kwargs: Any, output: Tensor) -> Any:
        for tensor in [output, *(one for one in _tensors(args, kwargs) if one.dim() > 0)]:
            check_type(tensor)
        if name in _COPIES or name == "zero":
            return self._converted(0 if name == "zero" else args[_COPIES[name]], output.dtype)
        if name in ("index", "index_put"):
            args = (
                args[0],
                [self._memory.constant_if_all_worlds(args[1][0]), *args[1][1:]],
                *args[2:],
            )
        if name in INDEXING_RULES or name in _REARRANGING:
            index = _REARRANGING.get(name, 1 if name == "index_put" else 2)
            indices = _tensors([args[index]], {}) if index else []
            if all(self._memory.is_constant(tensor) for tensor in indices):
                return self._rearranged(func, args, kwargs, index)
            if any(tensor.dtype == torch.bool for tensor in indices):
                raise Untraceable(
                    "indexes with a mask in a way that gives a varying shape", "Use torch.where"
                )

        rule = RULES.get(name) or INDEXING_RULES.get(name)
        if output.dtype == torch.bool:
            rule = BOOLEAN_RULES.get(name, rule)
        if rule is None:
            raise _unknown(func)
        operands = _map_tensors(
            self._memory.operand if name in RULES else self._memory.symbols, args
        )
        keywords = {key: _map_tensors(self._memory.symbols, value) for key, value in kwargs.items()}
        try:
            result = rule(self._builder, *operands, **keywords)
        except TypeError as error:  # The operator has an argument that the rule does not know.
            raise _unknown(func) from error
        if name in ("add", "sub", "rsub", "mul", "pow", "sum", "cumsum", "mm", "bmm"):
            self._memory.kept_exact(result, output.dtype)
        return result

    def _rearranged(self, func: Any, args: Any, kwargs: Any, index: int) -> Any:
        if kwargs.get("reduce") or (func.__name__.startswith("index_put") and any(args[3:])):
            raise _unknown(func)  # It would add symbols up.
        moved = [
            _map_tensors(
                lambda tensor: torch.from_numpy(self._memory.symbols(tensor).copy()), argument
            )
            if position != index or index == 0
            else argument
            for position, argument in enumerate(args)
        ]
        if func.__name__.startswith("scatter") and not isinstance(args[3], Tensor):
            moved[3] = int(self._converted(args[3], args[0].dtype))
        return func(*moved, **kwargs).numpy()

    def _converted(self, value: Tensor | float, dtype: torch.dtype) -> Symbols:
        if not isinstance(value, Tensor):
            return self._memory.constants(torch.tensor(value).to(dtype))
        symbols = self._memory.symbols(value)
        if dtype == torch.bool and value.dtype != torch.bool:
            return self._builder("ne", symbols, 0)
        if value.is_floating_point() and not dtype.is_floating_point:
            return self._memory.kept_exact(self._builder("trunc", symbols), dtype)
        return symbols

    def _leave_the_graph(self, tensor: Tensor) -> Any:
        """Python gets the number, and the program holds for as long as it would get the same."""
        value = tensor.item()
        known = len(self._builder.guards)
        self._builder.guard(self._builder("eq", self._memory.symbols(tensor), value))
        self.branches.update(range(known, len(self._builder.guards)))
        self.outcomes.append(value)
        return value

    def _draw(self, func: Any, name: str, args: Any, kwargs: Any) -> Tensor:
        """The program takes the numbers as an input, and torch draws them before each run."""
        like = args[0] if name in _SHAPE_ONLY or name == "randint_like" else None
        in_place = func.__name__.partition(".")[0].endswith("_") and name in _DRAWS_IN_PLACE
        if in_place:
            like = args[0]
        others = args if like is None else args[1:]
        if self.condition() is not None:
            raise Untraceable("draws random numbers only if two bodies are near", "Always draw")
        if not all(self._memory.is_constant(tensor) for tensor in _tensors(others, kwargs)):
            raise Untraceable(
                f"draws from {name} with parameters that change",
                "Draw with torch.rand or torch.randn, and scale the result",
            )
        others = _map_tensors(Tensor.clone, others)
        layout = None if like is None else (like.shape, like.stride(), like.dtype)

        def draw(*_: Any) -> Tensor:
            if layout is None:
                return func(*others, **kwargs)  # type: ignore[no-any-return]
            blank = torch.empty_strided(layout[0], layout[1], dtype=layout[2])
            return func(blank, *others, **kwargs).contiguous()  # type: ignore[no-any-return]

        self.draws.append(len(self._memory.sources))
        result = self._memory.as_input(draw(), draw)
        if in_place:
            return self._change(torch.ops.aten.copy_.default, "copy", (like, result), {}, None)
        return result


@functools.cache
def _describe(func: Any) -> tuple[str, str]:
    """An operator's name without a final underscore, and its kind."""
    full_name = func.__name__.partition(".")[0]
    name = full_name.removesuffix("_")
    if func.is_view or torch.Tag.inplace_view in func.tags or name == "_unsafe_view":
        return name, "view"
    if torch.Tag.nondeterministic_seeded in func.tags:
        return name, "random"
    return name, "in place" if name != full_name else "new"


def _tensors(args: Any, kwargs: Any) -> list[Tensor]:
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


def _map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_map_tensors(function, item) for item in value]
    return function(value) if isinstance(value, Tensor) else value


def _unknown(func: Any) -> Untraceable:
    return Untraceable(
        f"calls {func}, which the compiled step does not have", "Write it with simpler operations"
    )
