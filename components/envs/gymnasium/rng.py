"""The random generators of a Gymnasium environment: seeding, saving and restoring them."""

import copy
import importlib
import random
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from truestep.components.envs.gymnasium.factory import (
    Env,
    has_simple_wrappers,
    is_gymnasiums,
    layers,
)
from truestep.components.state.packing import generator_state, set_generator_state


def stream(seed: int, purpose: str) -> random.Random:
    """Seeds for one purpose, unrelated to the stream that an environment makes from `seed`."""
    return random.Random(f"{purpose} {seed}")


def seed_worker(seeds: random.Random) -> None:
    """Seed the global generators of a process that holds one environment and nothing else."""
    random.seed(seeds.getrandbits(64))
    np.random.seed(seeds.getrandbits(32))
    _TORCH.seed(seeds.getrandbits(63))


def take_over_worker(seed: int) -> None:
    sys.meta_path.insert(0, _TORCH)
    seed_worker(stream(seed, "construction"))


class _TorchSeeder:
    """Seeds torch now, or when the environment imports it. Most workers never pay for that."""

    def seed(self, seed: int) -> None:
        self.latest = seed
        if "torch" in sys.modules:
            sys.modules["torch"].manual_seed(seed)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name == "torch" else None
        if spec is None:
            return None
        loader: Any = spec.loader
        run_module = loader.exec_module

        def run_and_seed(module: Any) -> None:
            # Importing draws from the other generators, which a resumed run does at another time.
            others = random.getstate(), np.random.get_state()
            run_module(module)
            module.manual_seed(self.latest)
            random.setstate(others[0])
            np.random.set_state(others[1])

        loader.exec_module = run_and_seed
        return spec


_TORCH = _TorchSeeder()


class EnvGenerators:
    """An environment's `np_random`, the generators of its spaces, and a worker's global ones.

    In the main process, the global generators are the pipeline's to seed and save.
    """

    def __init__(self, env: Env, in_worker: bool) -> None:
        self._simulator, self._in_worker = env.unwrapped, in_worker
        # Gymnasium's own code samples no space, so the usual envs are spared the cost.
        self._layers = [] if is_gymnasiums(env) and has_simple_wrappers(env) else layers(env)
        for layer in self._layers:
            for name in ("observation_space", "action_space"):
                # A space of the class would be one generator for all copies, evaluation's too.
                if isinstance(getattr(type(layer), name, None), Space) and name not in vars(layer):
                    vars(layer)[name] = copy.deepcopy(getattr(layer, name))
        self._spaces: list[Space[Any]] = []

    def seed(self, seed: int) -> None:
        """All but `np_random`, which the environment's reset seeds."""
        held = [value for layer in self._layers for value in vars(layer).values()]
        self._spaces = [part for x in held if isinstance(x, Space) for part in _parts(x)]
        seeds = stream(seed, "episodes")
        for space in self._spaces:
            space.seed(seeds.getrandbits(32))
        if self._in_worker:
            seed_worker(seeds)

    def state(self) -> dict[str, Any]:
        state = {
            "env": generator_state(self._simulator.np_random),
            "spaces": [generator_state(space.np_random) for space in self._spaces],
        }
        if self._in_worker:
            state |= {"python": generator_state(random), "numpy": generator_state(np.random)}
            state["torch_seed"] = _TORCH.latest
            if "torch" in sys.modules:
                state["torch"] = generator_state(sys.modules["torch"].default_generator)
        return state

    def restore(self, state: Mapping[str, Any]) -> None:
        set_generator_state(self._simulator.np_random, state["env"])
        for space, saved in zip(self._spaces, state["spaces"], strict=False):
            set_generator_state(space.np_random, saved)
        if self._in_worker and "python" in state:
            _TORCH.seed(state["torch_seed"])
            if "torch" in state:
                torch = importlib.import_module("torch")
                set_generator_state(torch.default_generator, state["torch"])
            set_generator_state(random, state["python"])
            set_generator_state(np.random, state["numpy"])


def _parts(space: Space[Any]) -> list[Space[Any]]:
    """The spaces that draw when this one is sampled."""
    if isinstance(space, spaces.Dict):
        return [part for inner in space.values() for part in _parts(inner)]
    if isinstance(space, spaces.Tuple):
        return [part for inner in space for part in _parts(inner)]
    return [space]
