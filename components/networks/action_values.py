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
from truestep.components.networks.actor import ACTION_NOISE, Policy, encode, features_of
from truestep.components.networks.encoder import Encoder
from truestep.components.networks.memory import ACTOR_MEMORY, EPISODE_START, Cell, Memory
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

    def next_action_values(self, batch: TensorDictBase) -> Tensor:
        """Those of the frames under "next"."""
        return self.action_values(batch.get("next"))

    def valued_choice(self, values: Tensor, inputs: Tree) -> tuple[Tensor, Tensor]:
        """The values to bootstrap from, 0 where nothing is allowed, and the best one's index."""
        if self.spaces.masked:
            values = values.where(inputs["action_mask"].any(-1, keepdim=True), 0.0)
        return values, self.best(values, inputs)

    def best(self, scores: Tensor, inputs: Tree) -> Tensor:
        """The index of the allowed action with the highest score, as `[..., 1]`."""
        if self.spaces.masked:
            scores = scores.where(inputs["action_mask"], -torch.inf)
        return scores.argmax(-1, keepdim=True)

    def values_and_state(self, inputs: Tree) -> tuple[Tensor, dict[str, Any]]:
        """For one step of acting: the values, and what it remembers under "next"."""
        return self.action_values(inputs), {}

    def act(self, inputs: Tree, deterministic: bool = False) -> dict[str, Any]:
        values, remembered = self.values_and_state(inputs)
        return {"action": self.layout.to_action(None, self.best(values, inputs))} | remembered

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        values, index = self.valued_choice(self.action_values(tensordict), tensordict)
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
        memory: A recurrent cell to put between the encoder and the head, as in `Actor`.
    """

    def __init__(
        self,
        encoder: Encoder,
        spaces: Spaces,
        *,
        share_parameters: bool = True,
        memory: Cell | None = None,
    ) -> None:
        super().__init__(spaces)
        self.encoder, self.memory, width = encoder, None, encoder.out_features
        if memory is not None:
            self.memory = Memory(
                memory, width, agents=spaces.agents, share_parameters=share_parameters
            )
            width = self.memory.out_features
            self.in_keys = [*self.in_keys, ACTOR_MEMORY, EPISODE_START]
        self.head = linear_head(width, self.choices, spaces.agents, share_parameters)
        if encoder.reads_active or (self.memory and spaces.agents):
            self.in_keys = [*self.in_keys, "active"]

    def initial_state(self, num_envs: int) -> dict[str, Any]:
        return {} if self.memory is None else {ACTOR_MEMORY: self.memory.blank(num_envs)}

    def action_values(self, inputs: Tree) -> Tensor:
        features = features_of(self.encoder, inputs)
        if self.memory is not None:
            features = self.memory(features, inputs, ACTOR_MEMORY, inputs.get("active", None))
        values: Tensor = self.head(features)
        return values

    def values_and_state(self, inputs: Tree) -> tuple[Tensor, dict[str, Any]]:
        if self.memory is None:
            return super().values_and_state(inputs)
        features, active = encode(self.encoder, inputs), inputs.get("active", None)
        features, state = self.memory.step(features, inputs[ACTOR_MEMORY], active)
        return self.head(features), {"next": {ACTOR_MEMORY: state}}

    def next_action_values(self, batch: TensorDictBase) -> Tensor:
        if self.memory is None:
            return super().next_action_values(batch)
        # Not the following step's values: at a time limit, that step is another episode's.
        first, starts, active = map(batch.get, (ACTOR_MEMORY, EPISODE_START, "active"))
        states = self.memory.states_after(encode(self.encoder, batch), first, starts, active)
        return self.values_and_state(batch.get("next").copy().set(ACTOR_MEMORY, states))[0]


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
        actor, scores = self.actor, noise["scores"]
        values, remembered = actor.values_and_state(inputs)
        if not self.warming_up:
            scores = scores.where(noise["explores"], values)
        return {"action": actor.layout.to_action(None, actor.best(scores, inputs))} | remembered

    def initial_state(self, num_envs: int) -> dict[str, Any]:
        return self.actor.initial_state(num_envs)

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
