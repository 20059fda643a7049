"""`World.collides` as a tensor factor.

It ends by asking whether two bodies are near each other in any world, which is a branch on state
that changes all the time. The trace takes the branch, and makes its effects depend on the answer.
That is done where the effects are known: in VMAS's own contact forces, and in a scenario's
`if world.collides(a, b):` that only changes tensors in place. Elsewhere it stays a branch.
"""

import ast
import linecache
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor

_WORLDS_MEASURES = {"get_distance", "get_distance_from_point", "is_overlapping"}


@dataclass
class _Block:
    """The body of an `if` that runs in `frame` although its bodies may not be near."""

    frame: FrameType
    lines: range
    near: Tensor


class Nearness:
    def __init__(self, world: Any) -> None:
        self._world = world
        self._pairs: dict[frozenset[Any], Tensor] = {}
        self._blocks: list[_Block] = []
        self._sources: dict[str, ast.Module] = {}

    @contextmanager
    def scaling_contacts(self) -> Iterator[None]:
        """Inside, the force of a contact is zero unless its pair is near."""
        world, add_forces = self._world, self._world.update_env_forces

        def add_if_near(a: Any, f_a: Any, t_a: Any, b: Any, f_b: Any, t_b: Any) -> None:
            near = self._pairs.get(frozenset((a, b)))
            if near is not None and "joint" not in sys._getframe(1).f_code.co_name:
                f_a, t_a, f_b, t_b = (
                    torch.where(near, x, 0.0) if isinstance(x, Tensor) else x
                    for x in (f_a, t_a, f_b, t_b)
                )
            add_forces(a, f_a, t_a, b, f_b, t_b)

        if not self._has_vmas_physics():
            yield
            return
        world.update_env_forces = add_if_near
        try:
            yield
        finally:
            del world.update_env_forces

    def _has_vmas_physics(self) -> bool:
        """False if a subclass handles contacts in a way of its own."""
        own = [cls for cls in type(self._world).__mro__ if cls.__module__ != "vmas.simulator.core"]
        names = {name for holder in (self._world, *own) for name in vars(holder)}
        return not any(
            name.endswith(("_collision", "_force", "_forces"))
            and callable(getattr(self._world, name))
            for name in names
        )

    def takes_over(self, near: Tensor, frame: FrameType) -> bool:
        """Whether the test of `near` that `frame` makes may be answered with yes."""
        caller = frame.f_back
        if not _is_vmas(frame, "collides") or caller is None:
            return False
        if frame.f_locals["self"] is not self._world:
            return False
        self._blocks = [block for block in self._blocks if _is_running(block, caller)]
        if _is_vmas(caller, "_apply_vectorized_enviornment_force"):
            self._pairs[frozenset((frame.f_locals["a"], frame.f_locals["b"]))] = near
            return "update_env_forces" in vars(self._world)
        lines = self._harmless_body(caller)
        if lines is None or self._blocks:
            return False
        self._blocks.append(_Block(caller, lines, near))
        return True

    def condition(self) -> Tensor | None:
        """The test that the running code would be skipped by."""
        for block in self._blocks:
            if _is_running(block, sys._getframe()):
                return block.near
        return None

    def _harmless_body(self, frame: FrameType) -> range | None:
        """The lines under the `if ....collides(a, b):` that `frame` is at, if they qualify."""
        file = frame.f_code.co_filename
        if file not in self._sources:
            self._sources[file] = ast.parse("".join(linecache.getlines(file, frame.f_globals)))
        for function in ast.walk(self._sources[file]):
            if isinstance(function, ast.FunctionDef) and function.name == frame.f_code.co_name:
                for node in ast.walk(function):
                    if isinstance(node, ast.If) and _is_nearness_test(node, frame.f_lineno):
                        if not _only_changes_tensors(node, function, frame):
                            return None
                        return range(node.body[0].lineno, (node.end_lineno or 0) + 1)
        return None


def _is_vmas(frame: FrameType, function: str) -> bool:
    in_core = frame.f_globals.get("__name__") == "vmas.simulator.core"
    return in_core and frame.f_code.co_qualname == f"World.{function}"


def _is_running(block: _Block, innermost: FrameType) -> bool:
    frame: FrameType | None = innermost
    while frame is not None and frame is not block.frame:
        frame = frame.f_back
    return frame is not None and frame.f_lineno in block.lines


def _is_nearness_test(node: ast.If, line: int) -> bool:
    test = node.test
    if not isinstance(test, ast.Call) or getattr(test.func, "attr", None) != "collides":
        return False
    return test.lineno <= line <= (test.end_lineno or 0) < node.body[0].lineno and not node.orelse


def _only_changes_tensors(block: ast.If, function: ast.FunctionDef, frame: FrameType) -> bool:
    inside = [node for statement in block.body for node in ast.walk(statement)]
    outside = set(ast.walk(function)) - set(inside)
    used_outside = {node.id for node in outside if isinstance(node, ast.Name)}
    if any(isinstance(node, ast.Global | ast.Nonlocal) for node in outside):
        return False
    set_inside = {
        node.id for node in inside if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }
    changed_in_place = [node.target for node in inside if isinstance(node, ast.AugAssign)]

    def is_tensor(node: ast.expr) -> bool:
        try:
            return isinstance(eval(ast.unparse(node), frame.f_globals, frame.f_locals), Tensor)
        except Exception:  # It uses a name that the body has yet to set.
            return False

    def is_harmless(node: ast.AST) -> bool:
        if isinstance(node, ast.stmt):
            return isinstance(node, ast.Assign | ast.AugAssign | ast.If | ast.For | ast.Pass)
        if isinstance(node, ast.Call):
            name = getattr(node.func, "attr", "")
            from_torch = ast.unparse(node.func).startswith("torch.")
            if from_torch or name in _WORLDS_MEASURES:
                return True
            # A set has `add` too, so the receiver counts. What the body computes is a tensor.
            receiver: Any = getattr(node.func, "value", None)
            is_name = isinstance(receiver, ast.Name | ast.Attribute)
            is_own = getattr(receiver, "id", None) in set_inside
            return hasattr(Tensor, name) and (not is_name or is_own or is_tensor(receiver))
        if not isinstance(getattr(node, "ctx", None), ast.Store):
            return True
        if isinstance(node, ast.Subscript):
            return is_tensor(node.value)
        if isinstance(node, ast.Name | ast.Attribute) and node in changed_in_place:
            return is_tensor(node)
        if isinstance(node, ast.Name):
            return node.id not in used_outside
        return isinstance(node, ast.Tuple)

    return all(is_harmless(node) for node in inside)
