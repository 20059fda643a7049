"""Actors that take the action with the highest value, their exploration, and their mixer."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from truestep.components.envs.actions import ActionLayout
from truestep.components.envs.spaces import Spaces, Tree, leaves, lookup
from truestep.components.errors import SetupError
from truestep.components.networks.actor import ACTION_NOISE, Policy, features_of
from truestep.components.networks.encoder import Encoder
from truestep.components.networks.off_policy import linear_head
from truestep.components.networks.preprocessor import Preprocessor


class GreedyActor(Policy):
    """Takes the allowed action with the highest value. A subclass says what the values are.

    Called on a TensorDict, it writes what TorchRL's `DQNLoss` reads: "action_value" for every
    action, and the best allowed one's "action", "action_index" and "chosen_action_value". A mask
    only decides which action that is, so no infinite value ever enters a loss.
    """

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self.spaces, self.layout = spaces, ActionLayout(spaces.action)
        if self.layout.continuous or len(self.layout.choices) != 1:
            raise SetupError(
                "Q-learning compares the values of all actions, so it needs a Discrete action "
                f"space, but got {spaces.action}. For VMAS, set continuous_actions and "
                "multidiscrete_actions to false. Otherwise use ppo or mappo."
            )
        self.choices = self.layout.choices[0]
        self.in_keys = ["observation", *(["action_mask"] if spaces.masked else [])]
        self.out_keys = ["action", "action_index", "action_value", "chosen_action_value"]

    def action_values(self, inputs: Tree) -> Tensor:
        """`[..., choices]`, whether or not they are allowed."""
        raise NotImplementedError

    def best(self, scores: Tensor, inputs: Tree) -> Tensor:
        """The index of the allowed action with the highest score, as `[..., 1]`."""
        if self.spaces.masked:
            scores = scores.where(inputs["action_mask"], -torch.inf)
        return scores.argmax(-1, keepdim=True)

    def act(self, inputs: Tree, deterministic: bool = False) -> dict[str, Any]:
        index = self.best(self.action_values(inputs), inputs)
        return {"action": self.layout.to_action(None, index)}

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        values = self.action_values(tensordict)
        if self.spaces.masked:  # Where nothing is allowed, there is nothing to bootstrap from.
            values = values.where(tensordict.get("action_mask").any(-1, keepdim=True), 0.0)
        index = self.best(values, tensordict)
        tensordict.set("action", self.layout.to_action(None, index))
        tensordict.set("action_index", index)
        tensordict.set("chosen_action_value", values.gather(-1, index))
        return tensordict.set("action_value", values)


class QActor(GreedyActor):
    """The actor of DQN and QMIX: a linear head on an encoder gives each action's value.

    Args:
        encoder: From the raw observation to features.
        spaces: The agent's spaces.
        share_parameters: Whether the agents of a group use one head or one each.
    """

    def __init__(self, encoder: Encoder, spaces: Spaces, *, share_parameters: bool = True) -> None:
        super().__init__(spaces)
        self.encoder = encoder
        self.head = linear_head(encoder.out_features, self.choices, spaces.agents, share_parameters)
        if encoder.reads_active:
            self.in_keys = [*self.in_keys, "active"]

    def action_values(self, inputs: Tree) -> Tensor:
        values: Tensor = self.head(features_of(self.encoder, inputs))
        return values


class EpsilonGreedy(Policy):
    """A `GreedyActor` as it behaves while collecting.

    With probability `epsilon`, each agent takes an allowed action at random. It has a generator of
    its own, so what it does is independent of how updates are split.

    Attributes:
        epsilon: Schedule it with `stepper.schedule(explorer, "epsilon", schedule)`.
        warming_up: Whether all actions are random. The pipeline sets it.
    """

    def __init__(self, actor: GreedyActor, *, epsilon: float = 0.1, seed: int = 0) -> None:
        super().__init__()
        self.actor, self.warming_up = actor, False
        # A tensor, since a Python number that changes would make graphs be compiled again.
        self.epsilon = torch.tensor(epsilon, dtype=torch.float64, device="cpu")
        self.generator = np.random.default_rng(seed)
        self._some_entry = leaves(actor.spaces.observation)[0].key
        self.in_keys, self.out_keys = list(actor.in_keys), ["action"]

    def act(self, inputs: Tree, deterministic: bool = False) -> dict[str, Any]:
        if deterministic:
            return self.actor.act(inputs)
        if ACTION_NOISE in inputs:
            noise = inputs[ACTION_NOISE]
        else:
            num_envs = len(lookup(inputs["observation"], self._some_entry))
            noise = self.draw_noise(num_envs)[ACTION_NOISE]
        scores = noise["scores"]
        if not self.warming_up:
            scores = scores.where(noise["explores"], self.actor.action_values(inputs))
        return {"action": self.actor.layout.to_action(None, self.actor.best(scores, inputs))}

    def draw_noise(self, num_envs: int) -> dict[str, Any]:
        actor = self.actor
        drawn = self.generator.random((num_envs, *actor.spaces.agent_shape, 1 + actor.choices))
        explores, scores = drawn[..., :1] < float(self.epsilon), drawn[..., 1:]
        like = actor.layout.center
        noise = {
            "explores": torch.from_numpy(explores).to(like.device),
            "scores": torch.from_numpy(scores).to(like.dtype).to(like.device),
        }
        return {ACTION_NOISE: noise}


class TeamMixer(TensorDictModuleBase):
    """Reads each agent's "chosen_action_value" and writes "team_value".

    An inactive agent's value is replaced by 0, so it adds nothing and learns nothing.

    Args:
        network: Maps `[..., agents, 1]` values to `[..., 1]`, as TorchRL's `QMixer` and `VDNMixer`
            do. It must not fall when a value rises, or the agents' best actions are not the team's.
        preprocessor: Reads "state", which the network then gets as its second argument.
    """

    def __init__(self, network: nn.Module, preprocessor: Preprocessor | None = None) -> None:
        super().__init__()
        self.network, self.preprocessor = network, preprocessor
        self.in_keys = ["chosen_action_value", *([] if preprocessor is None else ["state"])]
        self.out_keys = ["team_value"]

    def mix(self, values: Tensor, batch: TensorDictBase, inactive_too: bool = False) -> Tensor:
        """The team's value in the frames of `batch`, given each agent's."""
        active = None if inactive_too else batch.get("active", None)
        inputs = [values if active is None else torch.where(active, values, 0.0)]
        if self.preprocessor is not None:
            inputs.append(self.preprocessor(batch.get("state")).contiguous())
        mixed: Tensor = self.network(*inputs)
        return mixed

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict.set(
            "team_value", self.mix(tensordict.get("chosen_action_value"), tensordict)
        )
