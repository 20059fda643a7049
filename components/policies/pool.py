"""A group that one of several policies plays, drawn anew for each episode."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from truestep.components.envs.spaces import Spaces, Tree
from truestep.components.envs.trees import choose_rows
from truestep.components.networks.actor import ACTION_NOISE, Policy
from truestep.components.policies.adapter import as_policy

_OPPONENT, _NOT_DRAWN = "opponent", -1


class OpponentPool(Policy):
    """In each episode, one member plays all agents of the group. Each is equally likely.

    Attributes:
        added: How many members there have been. `add` replaces the oldest.
    """

    added: Tensor

    def __init__(self, spaces: Spaces, members: Iterable[nn.Module] = ()) -> None:
        super().__init__()
        self.spaces, self.members = spaces, nn.ModuleList(map(self._frozen, members))
        self.register_buffer("added", torch.tensor(len(self.members)))
        self.in_keys = ["observation", *(["action_mask"] if spaces.masked else [])]
        self.out_keys = ["action"]

    def _frozen(self, member: nn.Module) -> nn.Module:
        return member.eval().requires_grad_(False)

    def make_room(self, actor: nn.Module, size: int) -> None:
        """For self-play: `size` places for copies of the actor, the first of which is taken."""
        self.members.extend(self._frozen(copy.deepcopy(actor)) for _ in range(size))
        self.added.fill_(1)

    def add(self, actor: nn.Module) -> None:
        self.members[int(self.added) % len(self.members)].load_state_dict(actor.state_dict())
        self.added += 1

    def _policies(self) -> dict[str, Any]:
        shape = self.spaces.agent_shape
        return {f"member_{n}": as_policy(one, shape) for n, one in enumerate(self.members)}

    def initial_state(self, num_envs: int) -> dict[str, Any]:
        states = {name: one.initial_state(num_envs) for name, one in self._policies().items()}
        drawn = self.added.new_full((num_envs, *self.spaces.agent_shape, 1), _NOT_DRAWN)
        return {_OPPONENT: drawn} | {name: state for name, state in states.items() if state}

    def draw_noise(self, num_envs: int) -> dict[str, Any]:
        choices = min(int(self.added), len(self.members))
        noise = {_OPPONENT: torch.randint(choices, (num_envs, 1, 1)).to(self.added.device)}
        own = {name: one.draw_noise(num_envs) for name, one in self._policies().items()}
        return {ACTION_NOISE: noise | {name: drawn for name, drawn in own.items() if drawn}}

    def act(self, inputs: Tree, deterministic: bool = False) -> dict[str, Any]:
        inputs = inputs if isinstance(inputs, dict) else inputs.to_dict()
        playing = inputs[_OPPONENT]
        noise = inputs.get(ACTION_NOISE) or self.draw_noise(len(playing))[ACTION_NOISE]
        playing = playing.where(playing != _NOT_DRAWN, noise[_OPPONENT])
        seen = {key: inputs[key] for key in (*self.in_keys, "active") if key in inputs}
        action, states = None, {_OPPONENT: playing}
        for index, (name, member) in enumerate(self._policies().items()):
            own = seen | inputs.get(name, {}) | noise.get(name, {})
            acted = member.act(own, deterministic)
            if "next" in acted:
                states[name] = acted["next"]
            plays = playing[:, 0, 0] == index
            action = choose_rows(plays, acted["action"], action) if index else acted["action"]
        return {"action": action, "next": states}
