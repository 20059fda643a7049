"""What the other groups do, for a centralised Q network."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor
from torchrl.envs import ExplorationType, set_exploration_type

from truestep.components.data.collector import initial_state
from truestep.components.envs.spaces import Spaces, Tree
from truestep.components.losses.off_policy import RowNoise
from truestep.components.networks.actor import ACTION_NOISE, Actor, Policy
from truestep.components.networks.off_policy import OffPolicyActor
from truestep.components.networks.q_value import OTHER_ACTIONS, ActionFeatures
from truestep.components.policies.pool import OpponentPool
from truestep.components.state.parts import load_parts, save_parts
from truestep.components.state.seeding import derive_seed, torch_stream

Acting = Callable[[TensorDictBase], TensorDictBase]

OTHER_GROUPS = "other_groups"
"""Where a learner's minibatch has the entries of the other groups, by their names."""


class OtherActions:
    """A `Term`'s `prepare` that adds "other_actions", at the root and under "next".

    The present ones are those in the buffer, and the next ones are what each group's policy does.

    Args:
        own_noise: The term's own `prepare`, which runs first.
        groups: The spaces of the other groups, whose entries are under "other_groups".
        policies: By group, what writes its "action". A stochastic one gets noise that is drawn per
            row. They are looked up at each call.
    """

    def __init__(
        self,
        own_noise: RowNoise,
        groups: Mapping[str, Spaces],
        policies: Mapping[str, Acting],
        *,
        seed: int = 0,
        device: torch.device | str = "cpu",
    ) -> None:
        self._features = {name: ActionFeatures(own).to(device) for name, own in groups.items()}
        self._policies = policies
        self._noises: dict[str, Any] = {"": own_noise}
        for name in groups:
            policy = policies[name]
            if isinstance(policy, OffPolicyActor) and policy.is_stochastic:
                self._noises[name] = RowNoise(
                    policy.noise_shape,
                    [(OTHER_GROUPS, name, "next", ACTION_NOISE)],
                    seed=derive_seed(seed, name),
                )
            elif isinstance(policy, Actor | OpponentPool):
                self._noises[name] = _PolicyNoise(policy, name, derive_seed(seed, name))

    @torch.no_grad()
    def __call__(self, batch: TensorDictBase) -> None:
        for noise in self._noises.values():
            noise(batch)
        others = batch.get(OTHER_GROUPS)
        with set_exploration_type(ExplorationType.RANDOM):
            acted = {
                name: self._policies[name](others[name, "next"].copy()) for name in self._features
            }
        batch.set(OTHER_ACTIONS, self._joined(others))
        batch.set(("next", OTHER_ACTIONS), self._joined(acted))

    def state_keys(self) -> list[NestedKey]:
        """The entries of a collected batch in which those policies keep what they remember."""
        states = {name: initial_state(self._policies[name], 1) for name in self._features}
        return [("next", name, key) for name, state in states.items() for key in state]

    def _joined(self, groups: Tree) -> Tensor:
        parts = [
            features(groups[name]["action"], groups[name].get("active", None)).flatten(1)
            for name, features in self._features.items()
        ]
        return torch.cat(parts, -1)

    def state_dict(self) -> dict[str, Any]:
        return save_parts(self._noises)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        load_parts(self._noises, state)


class _PolicyNoise:
    """A policy's own noise for each row, drawn in blocks whatever the minibatches' sizes."""

    _ROWS_PER_BLOCK = 256

    def __init__(self, policy: Policy, group: str, seed: int) -> None:
        self._policy, self._group, self._seed, self._used = policy, group, seed, 0

    def _block(self, number: int, device: torch.device) -> TensorDictBase:
        with torch_stream(derive_seed(self._seed, number), device):
            return TensorDict(self._policy.draw_noise(self._ROWS_PER_BLOCK), [self._ROWS_PER_BLOCK])

    def __call__(self, batch: TensorDictBase) -> None:
        first, offset = divmod(self._used, self._ROWS_PER_BLOCK)
        self._used += len(batch)
        numbers = range(first, math.ceil(self._used / self._ROWS_PER_BLOCK))
        device = batch.get(("next", "reward")).device
        noise = torch.cat([self._block(number, device) for number in numbers])[
            offset : offset + len(batch)
        ]
        batch.get((OTHER_GROUPS, self._group, "next")).update(noise)

    def state_dict(self) -> dict[str, int]:
        return {"used": self._used}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._used = state["used"]
