"""Restoring the environments that a checkpoint of format 1 holds, as they were restored then."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from gymnasium import wrappers
from gymnasium.utils.env_checker import data_equivalence

from truestep.components.envs.gymnasium.factory import layers
from truestep.components.envs.gymnasium.state import NO_WAY, Failure, load_state_dict
from truestep.components.state.packing import set_generator_state


def restore_env(monitor: Any, state: Mapping[str, Any], replays: bool) -> None:
    """Raises `Failure` where the episode cannot be resumed."""
    env = monitor.env
    if "own" in state and env.has_wrapper_attr("state_dict"):
        load_state_dict(env, state["own"])
        set_generator_state(env.np_random, state["random"])
        for layer, saved in zip(layers(env), state["wrappers"], strict=False):
            if isinstance(layer, wrappers.TimeLimit) and isinstance(saved, int):
                vars(layer)["_elapsed_steps"] = saved
            elif isinstance(layer, wrappers.FrameStackObservation):
                layer.obs_queue.extend(saved)
        monitor.recording = None  # Its episode is not the one that goes on.
        return
    if "actions" not in state or not replays:
        raise Failure(NO_WAY)
    if state["random"] is not None:
        set_generator_state(env.np_random, state["random"])
    monitor.recording = None
    observation, _ = monitor.reset(seed=state["seed"])
    for action in state["actions"]:
        observation, _, terminated, truncated, _ = monitor.step(copy.deepcopy(action))
        if terminated or truncated:
            raise Failure("replaying its open episode ended it early")
    if not data_equivalence(observation, state["observation"], exact=True):
        raise Failure("replaying its open episode gave another observation")


def restore_scenario(
    scenario: Any, state: Mapping[str, Any], to_device: Callable[[Any], Any]
) -> None:
    """Each value comes with its path, of indices, keys and names of attributes."""
    root = [list(scenario.world.entities), scenario]
    changes = [(path, _find(root, target)) for path, target in state["links"]]
    changes += [(path, to_device(value)) for path, value in copy.deepcopy(state["values"])]
    places = [(_find(root, path[:-1]), path[-1], value) for path, value in changes]
    for holder, key, value in places:
        if not isinstance(holder, tuple):
            _members(holder)[key] = value
    for path, content in copy.deepcopy(state["opaque"]):
        holder = _find(root, path)
        if isinstance(content, list):  # A deque's.
            holder.clear()
            holder.extend(to_device(content))
        elif hasattr(content, "numpy"):  # That of torch's generator.
            holder.set_state(content)
        else:
            set_generator_state(holder, content)


def _members(holder: Any) -> Any:
    return holder if isinstance(holder, list | tuple | dict) else vars(holder)


def _find(root: Any, path: tuple[Any, ...]) -> Any:
    for key in path:
        root = _members(root)[key]
    return root
