"""An exported policy, acting in Truestep's environments again."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from truestep.components.envs.spaces import Spaces, Tree, leaves, lookup, nest, unnest
from truestep.components.networks.actor import Policy
from truestep.pipelines.exporting.deployed import resized


class ExportedPolicy(Policy):
    """Stands in for an actor that was given in Python, which a run's record cannot rebuild."""

    def __init__(self, path: Path, agent: Spaces) -> None:
        super().__init__()
        program = torch.export.load(path)
        self._module = program.module().forward
        self.spaces, self._weights = agent, program.state_dict
        (observation, *mask), self._keywords = program.example_inputs
        self._takes_mask = bool(mask)
        self._entries = list(observation) if isinstance(observation, dict) else None
        self.in_keys, self.out_keys = ["observation"], ["action"]

    def has_weights(self, actor_state: Mapping[str, Any]) -> bool:
        """Whether this was exported from an actor with that `state_dict`."""
        own = {key.removeprefix("actor."): value for key, value in self._weights.items()}
        return all(torch.equal(own[key], actor_state[key]) for key in own.keys() & actor_state)

    def initial_state(self, num_envs: int) -> dict[str, Any]:
        return dict(resized(self._keywords.get("state", {}), (num_envs, *self.spaces.agent_shape)))

    def act(self, inputs: Tree, deterministic: bool = False) -> dict[str, Any]:
        observation = unnest(self.spaces.observation, inputs["observation"])
        if self._entries is not None:
            # A TorchRL environment may give some of them beside its "observation".
            is_inside = isinstance(observation, dict) and observation.keys() >= {*self._entries}
            source = observation if is_inside else inputs
            observation = {name: source[name] for name in self._entries}
        arguments = [observation, inputs["action_mask"]] if self._takes_mask else [observation]
        keywords = {}
        if "active" in self._keywords:
            keywords["active"] = inputs["active"][..., 0]
        if "state" not in self._keywords:
            return self._as_entries(self._module(*arguments, **keywords))
        state = {key: inputs[key] for key in self._keywords["state"]}
        action, state = self._module(*arguments, **keywords, state=state)
        return self._as_entries(action) | {"next": state}

    def _as_entries(self, action: Any) -> dict[str, Any]:
        parts = leaves(self.spaces.action)
        return {"action": nest(parts, [lookup(action, leaf.path) for leaf in parts])}
