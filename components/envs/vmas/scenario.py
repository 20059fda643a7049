"""Loading a VMAS scenario, and naming its method when something goes wrong in it."""

import contextlib
import importlib
import io
import traceback
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.components.envs.info import LONGEST_VECTOR
from truestep.components.errors import SetupError, suggest
from truestep.components.user_code import load_reference, split_reference

# VMAS imports the old gym, which prints a notice.
with contextlib.redirect_stderr(io.StringIO()):
    import vmas
    from vmas.simulator.core import World
    from vmas.simulator.environment import Environment
    from vmas.simulator.scenario import BaseScenario

_scenario_files = importlib.import_module("vmas.scenarios")
BUNDLED_SCENARIOS: list[str] = [*vmas.scenarios, *vmas.mpe_scenarios, *vmas.debug_scenarios]

# A test shows, for each, that unfinished worlds go on bit for bit as without the reset.
BATCHED_RESET_SCENARIOS = frozenset(
    {*vmas.scenarios, *vmas.mpe_scenarios}
    - {"discovery", "football", "road_traffic"}
    - {"simple_adversary", "simple_push", "simple_reference", "simple_speaker_listener"}
)

# The states of the generators that all VMAS environments of a process draw from.
SHARED_RANDOM_STATE: list[Any] = Environment.vmas_random_state

_NUMBERS = (float, int, np.generic, np.ndarray)

# VMAS looks at every pair of entities in Python, at every step.
_MOST_ENTITIES = 1000


class BadResult(Exception):
    """A method of the scenario returned something unusable. The message names both."""


class CheckedScenario:
    """Stands between VMAS and a scenario, and checks the results before VMAS stumbles over them.

    Attributes:
        unlogged: The agent's name and the key of each info entry that is no number or short vector.
    """

    def __init__(self, scenario: Any, num_worlds: int) -> None:
        self._scenario, self._worlds = scenario, num_worlds
        self._first_shapes: dict[int, Any] = {}
        self.unlogged: tuple[tuple[str, str], ...] = ()

    def __getattr__(self, name: str) -> Any:
        if name == "_scenario":  # Asked for while a copy is being made.
            raise AttributeError(name)
        return getattr(self._scenario, name)

    def env_make_world(self, *args: Any, **kwargs: Any) -> Any:
        world = self._scenario.env_make_world(*args, **kwargs)
        if not isinstance(world, World):
            raise BadResult(f"make_world must return a World, but gave {_show(world)}")
        return world

    def reward(self, agent: Any) -> Tensor:
        return self._one_per_world(self._scenario.reward(agent), f"reward({agent.name})")

    def done(self) -> Tensor:
        return self._one_per_world(self._scenario.done(), "done()")

    def read_state(self) -> Tensor:
        state = self._scenario.state()
        if not isinstance(state, Tensor) or state.dim() != 2 or len(state) != self._worlds:
            raise BadResult(
                f"state() must be a tensor of shape ({self._worlds}, size), with one row for each "
                f"world, but is {_show(state)}"
            )
        if (first := self._first_shapes.setdefault(0, tuple(state.shape))) != state.shape:
            raise BadResult(f"state() has the shape {tuple(state.shape)}, but had {first}")
        return state

    def observation(self, agent: Any) -> Any:
        observation = self._scenario.observation(agent)
        shapes = self._shapes(observation, agent)
        first = self._first_shapes.setdefault(id(agent), shapes)
        if shapes != first:
            raise BadResult(f"observation({agent.name}) has the shape {shapes}, but had {first}")
        return observation

    def info(self, agent: Any) -> dict[str, Tensor]:
        """Its numbers and short vectors, as tensors. A single number stands for all worlds."""
        info = self._scenario.info(agent)
        if not isinstance(info, Mapping):
            raise BadResult(f"info({agent.name}) must return a dict, but gave {_show(info)}")
        numeric = {}
        for key, value in _flat(info).items():
            if isinstance(value, _NUMBERS) and np.asarray(value).dtype.kind in "biuf":
                value = torch.tensor(np.asarray(value), device="cpu")
                value = value.to(self._scenario.world.device, torch.get_default_dtype())
            if isinstance(value, Tensor) and not value.dim():
                value = value.expand(self._worlds)
            if key == "active" or self._can_be_logged(value):
                numeric[key] = value
            elif (agent.name, key) not in self.unlogged:
                self.unlogged += ((agent.name, key),)
        if "active" in info:
            self._one_per_world(numeric.get("active"), f"info({agent.name})['active']")
        return numeric

    def _can_be_logged(self, value: Any) -> bool:
        if not isinstance(value, Tensor):
            return False
        is_vector = len(value) == self._worlds and 0 < value.shape[1:].numel() <= LONGEST_VECTOR
        return is_vector or value.numel() == self._worlds

    def _one_per_world(self, value: Any, source: str) -> Tensor:
        if not isinstance(value, Tensor) or value.numel() != self._worlds:
            raise BadResult(
                f"{source} must be a tensor of shape ({self._worlds},), with one entry for each "
                f"world, but is {_show(value)}"
            )
        return value

    def _shapes(self, observation: Any, agent: Any) -> Any:
        if isinstance(observation, dict):
            return {key: self._shapes(part, agent) for key, part in observation.items()}
        if not isinstance(observation, Tensor) or observation.shape[:1] != (self._worlds,):
            hint = "; join its parts with dim=-1" if isinstance(observation, Tensor) else ""
            raise BadResult(
                f"observation({agent.name}) must be a tensor of shape ({self._worlds}, ...), with "
                f"one row for each world, but is {_show(observation)}{hint}"
            )
        return tuple(observation.shape)


def _flat(info: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in info.items():
        if isinstance(value, Mapping):
            entries |= _flat(value, f"{prefix}{key}/")
        else:
            entries[f"{prefix}{key}"] = value
    return entries


def _show(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    return "None" if value is None else f"a value of type {type(value).__name__}"


def explain(error: BaseException, scenario: Any) -> str:
    """One line with the scenario's method in which an error arose, the error, and its place."""
    if isinstance(error, BadResult):
        return str(error)
    frames = list(traceback.walk_tb(error.__traceback__))
    # The methods that begin with env_ are VMAS's own, which call those that the user wrote.
    own = [
        (frame.f_code, line)
        for frame, line in frames
        if frame.f_locals.get("self") is scenario and not frame.f_code.co_name.startswith("env_")
    ]
    code, line = own[-1] if own else (frames[-1][0].f_code, frames[-1][1])
    method = own[0][0].co_name if own else code.co_qualname
    if isinstance(error, SystemExit):
        what = f"called sys.exit({error.code!r})"
    else:
        what = f"raised {type(error).__name__}: {' '.join(str(error).split())}"
    return f"{method} {what} ({code.co_filename}, line {line})"


def load_scenario(source: str | Callable[[], Any], name: str) -> Any:
    try:
        if not isinstance(source, str):
            scenario = source()
        elif split_reference(source) or ":" in source:
            scenario = load_reference(source)()
        elif source in BUNDLED_SCENARIOS:
            scenario = _scenario_files.load(f"{source}.py").Scenario()
        else:
            hint = "; name any other environment as package.module:name, package:ID or file.py:Name"
            if "." not in source:
                hint = suggest(source, BUNDLED_SCENARIOS) or hint
            raise SetupError(f"env {source!r} is not a VMAS scenario{hint}")
    except SetupError:
        raise
    except (Exception, SystemExit) as error:
        cause = explain(error, scenario=object())
        raise SetupError(f"the scenario {name} cannot be made: {cause}") from error
    if not isinstance(scenario, BaseScenario):
        raise SetupError(f"env {source!r} must be a subclass of VMAS's BaseScenario")
    return scenario


def make_simulator(
    name: str, scenario: Any, kwargs: dict[str, Any], num_envs: int, **options: Any
) -> tuple[Any, list[dict[str, Tensor]]]:
    """VMAS's environment around the scenario, and each agent's first info."""
    own_arguments = Environment.__init__.__wrapped__.__code__.co_varnames[:12]
    taken = [key for key in kwargs if key in own_arguments]
    if taken:
        hint = "; use max_episode_steps" if taken[0] == "max_steps" else ""
        raise SetupError(
            f"env_kwargs are for the scenario, but {taken[0]!r} is one of VMAS's own{hint}"
        )
    is_bundled = name in BUNDLED_SCENARIOS
    for key, value in kwargs.items():
        is_count = key.startswith(("n_", "num_")) and (is_bundled or key.endswith("agents"))
        if is_count and isinstance(value, int | float) and value > _MOST_ENTITIES:
            raise SetupError(
                f"env_kwargs.{key}: must be at most {_MOST_ENTITIES:,}, but got {value:g}"
            )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", message="Scenario kwargs|.* iterations to spawn")
        try:
            checked = CheckedScenario(scenario, num_envs)
            simulator = Environment(checked, num_envs=num_envs, **options, **kwargs)
            return simulator, simulator.get_from_scenario(False, False, True, False)[0]
        except UserWarning as warning:
            if "iterations to spawn" in str(warning):  # VMAS would go on trying for ever.
                raise SetupError(
                    f"the scenario {name} finds no room for its entities with env_kwargs {kwargs}"
                ) from None
            unused = str(warning).removeprefix("Scenario kwargs: ").partition(" passed but")[0]
            raise SetupError(f"the scenario {name} does not use the env_kwargs {unused}") from None
        except (Exception, SystemExit) as error:
            given = f" with env_kwargs {kwargs}" if kwargs else ""
            raise SetupError(f"the scenario {name}{given}: {explain(error, scenario)}") from error
