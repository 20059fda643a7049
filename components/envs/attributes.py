"""Numbers that are set in a running environment. This module imports no torch."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from truestep.components.errors import SetupError, suggest
from truestep.components.state.walk import Kind, kind_of


def find_number(roots: Sequence[Any], path: str) -> tuple[Any, str]:
    """The owner and the name of a number, an array or a tensor, such as "world.agents.0.mass".

    The path begins at the first of `roots` that has its first part.
    """
    *parents, name = path.split(".")
    first = path.partition(".")[0]
    owner = next((root for root in roots if hasattr(root, first)), roots[-1])
    for parent in parents:
        owner = _member(owner, parent)
    value = _member(owner, name)
    if not (isinstance(value, Real) or kind_of(value) is Kind.ARRAY):
        raise SetupError(f"{name!r} is a {type(value).__name__}, which is not a number")
    declared = getattr(type(owner), name, None)
    if isinstance(declared, property) and declared.fset is None:
        # VMAS keeps the value of a property such as `radius` under `_radius`.
        if getattr(owner, f"_{name}", None) is not value:
            raise SetupError(f"{name!r} is a property that cannot be set; name what it reads")
        return owner, f"_{name}"
    return owner, name


def _member(owner: Any, name: str) -> Any:
    try:
        if isinstance(owner, Mapping):
            return owner[name]
        return owner[int(name)] if name.isdigit() else getattr(owner, name)
    except (AttributeError, LookupError, TypeError):
        known = owner if isinstance(owner, Mapping) else dir(owner)
        hint = suggest(name, map(str, known))
        raise SetupError(f"{type(owner).__name__} has no {name!r} to set{hint}") from None


def set_numbers(roots: Sequence[Any], values: Mapping[str, float]) -> None:
    """Arrays and tensors are filled. An integer stays one for as long as its values are whole."""
    for path, value in values.items():
        owner, name = find_number(roots, path)
        old = _member(owner, name)
        new: Any = value
        if isinstance(old, int | np.integer) and float(value).is_integer():
            new = type(old)(value)
        elif not isinstance(old, Real):
            old[...] = value
            continue
        if isinstance(owner, Mapping | Sequence):
            holder: Any = owner
            holder[name if isinstance(owner, Mapping) else int(name)] = new
        else:
            setattr(owner, name, new)
