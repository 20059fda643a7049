"""Reading and writing settings as YAML 1.2, in which `3e-4` is a number. JSON is YAML too."""

import copy
import functools
import io
import itertools
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, SequenceNode
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.representer import SafeRepresenter

from truestep.components.errors import SetupError

# Some environments need a tuple where YAML would give back a list.
_TUPLE = "tag:yaml.org,2002:python/tuple"

_MOST_BYTES = 1_000_000
_MOST_LEVELS = 30
_MOST_VALUES = 1_000_000

_TOO_DEEP = (
    f"settings may be nested at most {_MOST_LEVELS} levels deep (or an alias refers to itself)"
)


class _Constructor(SafeConstructor):
    pass


_Constructor.add_constructor(_TUPLE, lambda self, node: tuple(self.construct_sequence(node, True)))


def parse(text: str | bytes, source: str) -> Any:
    return _parse(text, source, limited=True)


def _parse(text: str | bytes, source: str, limited: bool) -> Any:
    return copy.deepcopy(_parse_once(text, source, limited))


@functools.lru_cache(maxsize=16)  # A grid reads the same presets for every run.
def _parse_once(text: str | bytes, source: str, limited: bool) -> Any:
    try:
        if limited:  # Before anything is built, since aliases may multiply it.
            _require_modest_size(YAML(typ="safe", pure=True).compose(text))
        yaml = YAML(typ="safe", pure=True)
        yaml.Constructor = _Constructor
        return yaml.load(text)
    except ReaderError as error:
        raise SetupError(
            f"{source}: not UTF-8 text ({error.reason}, at byte {error.position}); save it as UTF-8"
        ) from None
    except RecursionError:
        raise SetupError(f"{source}: {_TOO_DEEP}") from None
    except (ValueError, YAMLError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or " ".join(str(error).split())
        where = source if mark is None else f"{source}, line {mark.line + 1}"
        raise SetupError(f"{where}: {problem}") from None


def _require_modest_size(root: Any, levels: int = _MOST_LEVELS) -> None:
    """For YAML's nodes or for Python's values."""
    level, values = [root], 0
    for _ in range(levels + 1):
        members = (member for value in level for member in _members(value))
        level = list(itertools.islice(members, _MOST_VALUES + 1))
        values += len(level)
        if values > _MOST_VALUES:
            raise ValueError(f"settings may hold at most {_MOST_VALUES:,} values, with aliases")
        if not level:
            return
    raise ValueError(_TOO_DEEP)


def _members(value: Any) -> Iterable[Any]:
    if isinstance(value, MappingNode):
        return itertools.chain.from_iterable(value.value)
    if isinstance(value, SequenceNode):
        return list(value.value)
    if isinstance(value, Mapping):
        return value.values()
    return value if isinstance(value, list | tuple) else ()


def require_shallow(name: str, value: Any) -> None:
    """The same limits for what comes from Python or from dotted names."""
    try:
        _require_modest_size(value, _MOST_LEVELS - 1 - name.count("."))
    except ValueError as error:
        raise SetupError(f"{name:.60}: {error}") from None


def read_settings(path: str | Path) -> dict[str, Any]:
    return _read(path, limited=True)


def read_own_file(path: Path) -> dict[str, Any]:
    """A file that Truestep wrote, which must open whatever its size."""
    return _read(path, limited=False)


def _read(path: str | Path, limited: bool) -> dict[str, Any]:
    try:
        with Path(path).expanduser().open("rb") as file:
            text = file.read(_MOST_BYTES + 1 if limited else -1)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    if limited and len(text) > _MOST_BYTES:
        raise SetupError(f"{path}: a settings file may have at most {_MOST_BYTES:,} bytes")
    is_own_json = not limited and Path(path).suffix == ".json"  # YAML's parser is far slower.
    data = _parse_json(text, str(path)) if is_own_json else _parse(text, str(path), limited)
    if not isinstance(data, dict | None):
        raise SetupError(f"{path} must hold lines of `name: value`, but holds {data!r:.60}")
    return {str(name): value for name, value in (data or {}).items()}


def _parse_json(text: bytes, source: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise SetupError(f"{source}: {error}") from None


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
    for length in range(2, len(path) + 1):  # A key may have dots itself, as in a curriculum.
        if ".".join(path[:length]) in entries:
            head, rest = ".".join(path[:length]), path[length:]
    return entries | {head: with_path(entries.get(head), rest, leaf)}
