"""Python floats that may be set between steps without tracing the step again."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Formula = Callable[[Sequence[float]], Any]

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


class RuntimeScalar:
    """Stands in for such a float, or for a number computed from some, while the step is traced.

    It keeps the formula, so that Python works the number out again before each step, in its own
    precision. Where it meets a tensor it becomes an input of the program.

    Args:
        formula: Takes the settings of all the scalars.
        settings: What they are while the step is traced.
        require: Is given each formula whose present result the step has relied on.
    """

    def __init__(
        self, formula: Formula, settings: Sequence[float], require: Callable[[Formula], Any]
    ) -> None:
        self.formula, self.settings, self._require = formula, settings, require

    def _then(self, function: Callable[..., Any], *operands: Any) -> Formula:
        formulas = [
            x.formula if isinstance(x, RuntimeScalar) else (lambda _, x=x: x) for x in operands
        ]
        return lambda settings: function(*[formula(settings) for formula in formulas])

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        if not all(isinstance(x, RuntimeScalar | int | float) for x in operands):
            return NotImplemented
        return RuntimeScalar(self._then(function, *operands), self.settings, self._require)

    def decide(self, function: Callable[..., Any], *operands: Any) -> Any:
        if not all(isinstance(x, RuntimeScalar | int | float) for x in operands):
            return NotImplemented
        return self._require(self._then(function, *operands))

    def __neg__(self) -> Any:
        return self.compute(operator.neg, self)

    def __abs__(self) -> Any:
        return self.compute(abs, self)

    def __bool__(self) -> Any:
        return self.decide(bool, self)

    def __float__(self) -> Any:
        return self.decide(float, self)

    def __int__(self) -> Any:
        return self.decide(int, self)

    def __hash__(self) -> Any:
        return self.decide(hash, self)

    def __round__(self, digits: int | None = None) -> Any:
        return self._require(self._then(round, self, digits))

    def __format__(self, spec: str) -> Any:
        return self._require(self._then(format, self, spec))

    def __repr__(self) -> Any:
        return self.decide(repr, self)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return np.array(float(self), *args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float  # So `isinstance(self.radius, float)` takes the branch that it always does.

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Having this method is what makes torch accept a scalar. The trace replaces it before here.
        return NotImplemented


def _add_operators() -> None:
    def method(kind: Callable[..., Any], name: str, reflected: bool = False) -> Any:
        function = getattr(operator, name)
        if reflected:
            return lambda self, other: kind(self, function, other, self)
        return lambda self, other: kind(self, function, self, other)

    for name in _ARITHMETIC:
        setattr(RuntimeScalar, f"__{name}__", method(RuntimeScalar.compute, name))
        setattr(RuntimeScalar, f"__r{name}__", method(RuntimeScalar.compute, name, reflected=True))
    for name in _COMPARISONS:
        setattr(RuntimeScalar, f"__{name}__", method(RuntimeScalar.decide, name))


_add_operators()
