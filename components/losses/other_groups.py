"""What the other groups do, for a centralised Q network."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.envs import ExplorationType, set_exploration_type

from truestep.components.data.collector import initial_state
from truestep.components.envs.spaces import Spaces, Tree
from truestep.components.losses.off_policy import RowNoise
from truestep.components.networks.actor import ACTION_NOISE
from truestep.components.networks.off_policy import OffPolicyActor
from truestep.components.networks.q_value import OTHER_ACTIONS, ActionFeatures
from truestep.components.state.parts import load_parts, save_parts
from truestep.components.state.seeding import derive_seed

Acting = Callable[[TensorDictBase], TensorDictBase]

OTHER_GROUPS = "other_groups"
"""Where a learner's minibatch has the entries of the other groups, by their names."""


class OtherActions:
    """A `Term`'s `prepare` that adds "other_actions", at the root and under "next".

    The present ones are those in the buffer, and the next ones are what each group's policy does.

    Args:
        own_noise: The term's own `prepare`, which runs first.
        groups: The spaces of the other groups, whose entries are under "other_groups".
        policies: By group, what writes its "action". A stochastic `OffPolicyActor` gets noise that
            is drawn per row. They are looked up at each call.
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
        self._noises = {"": own_noise}
        for name in groups:
            policy = policies[name]
            if isinstance(policy, OffPolicyActor) and policy.is_stochastic:
                self._noises[name] = RowNoise(
                    policy.noise_shape,
                    [(OTHER_GROUPS, name, "next", ACTION_NOISE)],
                    seed=derive_seed(seed, name),
                )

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
