"""Reading and writing settings as YAML 1.2, in which `3e-4` is a number. JSON is YAML too."""

import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import YAMLError
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.representer import SafeRepresenter

from truestep.components.errors import SetupError

# Some environments need a tuple where YAML would give back a list.
_TUPLE = "tag:yaml.org,2002:python/tuple"


class _Constructor(SafeConstructor):
    pass


_Constructor.add_constructor(_TUPLE, lambda self, node: tuple(self.construct_sequence(node, True)))


def parse(text: str | bytes, source: str) -> Any:
    try:
        yaml = YAML(typ="safe", pure=True)
        yaml.Constructor = _Constructor
        return yaml.load(text)
    except ReaderError as error:
        raise SetupError(
            f"{source}: not UTF-8 text ({error.reason}, at byte {error.position}); save it as UTF-8"
        ) from None
    except (ValueError, YAMLError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or " ".join(str(error).split())
        where = source if mark is None else f"{source}, line {mark.line + 1}"
        raise SetupError(f"{where}: {problem}") from None


def read_settings(path: str | Path) -> dict[str, Any]:
    try:
        data = parse(Path(path).expanduser().read_bytes(), str(path))
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    if not isinstance(data, dict | None):
        raise SetupError(f"{path} must hold lines of `name: value`, but holds {data!r:.60}")
    return {str(name): value for name, value in (data or {}).items()}


class _Representer(SafeRepresenter):
    def represent_float(self, data: float) -> Any:
        node = super().represent_float(data)
        # Readers of YAML 1.1, PyYAML among them, take 1e-05 for a string.
        node.value = re.sub(r"^(-?\d+)e", r"\1.0e", node.value)
        return node


_Representer.add_representer(float, _Representer.represent_float)
_Representer.add_representer(tuple, lambda self, data: self.represent_sequence(_TUPLE, data))


def to_yaml(data: Mapping[str, Any]) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.Representer = _Representer
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width = 1000
    yaml.dump(dict(data), text)
    return text.getvalue()


def overlay(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes` on top. A change to `lr` also discards `lr.start` from the base."""
    kept = {k: v for k, v in base.items() if not any(k.startswith(f"{c}.") for c in changes)}
    return kept | dict(changes)


def with_path(value: Any, path: list[str], leaf: Any) -> Any:
    """A copy of nested data in which `path` leads to `leaf`."""
    if not path:
        return leaf
    head, *rest = path
    if isinstance(value, list | tuple) and head.isdigit() and int(head) < len(value):
        return [with_path(v, rest, leaf) if i == int(head) else v for i, v in enumerate(value)]
    entries = dict(value) if isinstance(value, Mapping) else {}
    return entries | {head: with_path(entries.get(head), rest, leaf)}
