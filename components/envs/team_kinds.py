"""Telling which library the environment that `env` names is written for."""

from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

from truestep.components.envs.gymnasium.factory import call_factory
from truestep.components.envs.pettingzoo.tuple_envs import is_gymnasium_id
from truestep.components.errors import SetupError
from truestep.components.state.seeding import RandomStream
from truestep.components.user_code import load_reference, signature_of, split_reference


class EnvKind(Enum):
    VMAS = "a VMAS scenario"
    PETTINGZOO = "a PettingZoo environment"
    FARAMA = "one of the simulators of PettingZoo or mpe2"
    TORCHRL = "a TorchRL environment"
    GYMNASIUM = "a Gymnasium environment"


# By the names of their base classes' modules, since PettingZoo need not be installed.
_LIBRARIES = {
    "vmas.simulator.scenario": EnvKind.VMAS,
    "pettingzoo.utils.env": EnvKind.PETTINGZOO,
    "torchrl.envs.common": EnvKind.TORCHRL,
    "gymnasium.core": EnvKind.GYMNASIUM,
}


def kind_of_env(source: str | Callable[..., Any], kwargs: Mapping[str, Any]) -> EnvKind:
    """A plain name is that of a scenario. A function is called once, to see what it makes."""
    if is_gymnasium_id(source):
        return EnvKind.GYMNASIUM
    if isinstance(source, str) and not (split_reference(source) or ":" in source):
        return EnvKind.VMAS
    factory = load_reference(source) if isinstance(source, str) else source
    name = getattr(source, "__name__", str(source))
    if not callable(factory) or _kind_of_class(type(factory)):
        raise SetupError(
            f"env must be a class or a function that makes a new environment, not {name}"
        )
    if isinstance(factory, type) and (kind := _kind_of_class(factory)):
        return EnvKind.FARAMA if _is_faramas(factory) else kind
    if "num_envs" in signature_of(factory).parameters:
        return EnvKind.TORCHRL  # It makes a whole batch.
    with RandomStream(0).active():
        # What makes a scenario takes no arguments: those are for its make_world.
        takes_none = _accepts(factory, {}) and not _accepts(factory, kwargs)
        made = call_factory(factory, {} if takes_none else dict(kwargs))
        kind = _kind_of_class(type(made))
        if kind is EnvKind.PETTINGZOO and _is_faramas(type(made.unwrapped)):
            kind = EnvKind.FARAMA
        if kind is EnvKind.TORCHRL:
            made.close(raise_if_closed=False)
        elif kind not in (None, EnvKind.VMAS):
            made.close()
    if kind is None:
        raise SetupError(
            f"env {name} gave a {type(made).__module__}.{type(made).__name__}, but must give a "
            "subclass of VMAS's BaseScenario, of PettingZoo's ParallelEnv or of TorchRL's EnvBase"
        )
    return kind


def _kind_of_class(cls: type) -> EnvKind | None:
    found = (_LIBRARIES.get(base.__module__) for base in cls.__mro__)
    return next(filter(None, found), None)


def _is_faramas(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in ("pettingzoo", "mpe2")


def _accepts(factory: Callable[..., Any], kwargs: Mapping[str, Any]) -> bool:
    try:
        signature_of(factory).bind(**kwargs)
    except TypeError:
        return False
    return True
