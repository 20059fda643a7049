"""Telling apart the parts that were given in Python, so that their runs are not taken for seeds."""

import ast
import functools
import hashlib
import inspect
from collections.abc import Collection, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

from truestep.components.user_code import split_reference

_MOST_LEVELS = 12
_MODULE_CONTENTS = ("_modules", "_parameters", "_buffers")


def fingerprint(part: Any) -> str:
    """A name and a digest, such as `Linear#1a2b3c4d`, which are the same in every process.

    The digest covers a network's layers and shapes but not its weights, and a function's code
    with the values that it refers to, except for seeds.
    """
    digest = hashlib.sha256(repr(_Outliner().outline(part)).encode()).hexdigest()
    return f"{_name(part)}#{digest[:8]}"


def _name(part: Any) -> str:
    if isinstance(part, functools.partial):
        return _name(part.func)
    return str(getattr(part, "__name__", type(part).__name__)).strip("<>")


def _differs_between_seeds(name: object) -> bool:
    return "seed" in str(name).lower() or name in ("run_dir", "training")


def _is_installed(definition: type | FunctionType) -> bool:
    """A library's class or function is known by its name, and a user's by its code."""
    module = inspect.getmodule(definition)
    if module is None or module.__name__ == "__main__":
        return False
    file = vars(module).get("__file__")
    return file is None or "-packages" in file or module.__name__.startswith("truestep.")


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


class _Outliner:
    """Turns an object into plain data, without anything that depends on the process."""

    def __init__(self) -> None:
        self._definitions_seen: set[type | FunctionType] = set()
        self._level = 0

    def outline(self, value: Any, read: Collection[str] = ()) -> Any:
        """`read` has the names of the attributes that the code which refers to `value` reads."""
        if self._level == _MOST_LEVELS:
            return None
        self._level += 1
        outline = self._by_kind(value, read)
        self._level -= 1
        return outline

    def _by_kind(self, value: Any, read: Collection[str]) -> Any:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list | tuple):
            return [self.outline(item) for item in value]
        if isinstance(value, dict):
            return self._entries(value, read)
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, functools.partial):
            return self.outline([value.func, value.args, value.keywords])
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, self.outline(value.co_consts)
        if isinstance(value, type | FunctionType):
            return self._definition(value)
        if inspect.ismethod(value):
            return self.outline(value.__func__), self._instance(value.__self__, whole=True)
        if inspect.isbuiltin(value):
            return value.__name__
        return self._instance(value, read, whole=callable(value))

    def _entries(self, entries: Mapping[Any, Any], read: Collection[str] = ()) -> Any:
        return [
            (self.outline(name), self.outline(value, read))
            for name, value in entries.items()
            if not _differs_between_seeds(name)
        ]

    def _instance(self, value: Any, read: Collection[str] = (), whole: bool = False) -> Any:
        import numpy as np
        import torch  # Not at the top, so that `--help` does without it.

        if isinstance(value, torch.Tensor) and torch.nn.parameter.is_lazy(value):
            return "lazy"
        if isinstance(value, torch.Tensor | np.ndarray | np.generic):
            return tuple(value.shape) or value.item()
        attributes = {
            name: attribute
            for name, attribute in getattr(value, "__dict__", {}).items()
            if name in read or (whole and (name in _MODULE_CONTENTS or not name.startswith("_")))
        }
        return self.outline(type(value)), self._entries(attributes, read)

    def _definition(self, definition: type | FunctionType) -> Any:
        is_named = "<" not in definition.__qualname__
        if definition in self._definitions_seen or (is_named and _is_installed(definition)):
            return definition.__name__
        self._definitions_seen.add(definition)
        if isinstance(definition, type):
            members = {k: v for k, v in vars(definition).items() if not k.startswith("_")}
            methods = [v for v in vars(definition).values() if isinstance(v, FunctionType)]
            return definition.__name__, self.outline([definition.__bases__, members, methods])
        code, names = definition.__code__, _names_in(definition.__code__)
        referred = {name: definition.__globals__.get(name) for name in sorted(names)}
        for name, cell in zip(code.co_freevars, definition.__closure__ or (), strict=True):
            try:
                referred[name] = cell.cell_contents
            except ValueError:  # The variable has not been assigned yet.
                referred[name] = None
        for name, parameter in inspect.signature(definition).parameters.items():
            referred[name] = parameter.default
        return self.outline(code), self._entries(referred, names)


def code_digest(settings: Mapping[str, Any]) -> str | None:
    """Of the file that `env` names, and of the files beside it that it imports.

    Comments, docstrings and layout do not count.
    """
    reference = split_reference(str(settings["env"]))
    files, code = [reference[0]] if reference else [], []
    for file in files:
        if file.is_file():
            tree = ast.parse(file.read_bytes())
            for node in ast.walk(tree):
                if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                    node.value.value = None
                elif isinstance(node, ast.Import | ast.ImportFrom):
                    names = [getattr(node, "module", None), *(alias.name for alias in node.names)]
                    beside = (file.with_name(f"{name}.py") for name in names)
                    files += [path for path in beside if path not in files]
            code.append(ast.unparse(tree))
    return hashlib.sha256(repr(code).encode()).hexdigest()[:8] if code else None
