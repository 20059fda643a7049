"""An actor and a critic from one module that returns the policy's outputs and the value."""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from truestep.components.envs.actions import ActionLayout
from truestep.components.envs.spaces import Spaces, Tree, leaves, nest, unnest
from truestep.components.errors import SetupError
from truestep.components.networks.actor import Actor
from truestep.components.networks.critic import Critic
from truestep.components.networks.encoder import Encoder, Network, make_network
from truestep.components.networks.network_call import in_eval_mode, like_weights
from truestep.components.networks.preprocessor import Preprocessor, input_dtype


class TwoHeadedActor(Actor):
    """An `Actor` whose network also gives the value.

    Args:
        preprocessor: Reads the raw observation.
        network: Maps that to `(policy outputs, value)`. The outputs are the means of continuous
            actions, optionally their log standard deviations, and then the logits of discrete ones.
        spaces: The agent's spaces. The other arguments are `Actor`'s.

    Attributes:
        encoder: Gives the trunk's features: the last input of a layer that both heads depend on.
    """

    encoder: "_Trunk"

    def __init__(
        self,
        preprocessor: Preprocessor,
        network: Network,
        spaces: Spaces,
        *,
        initial_std: float = 1.0,
        squash: bool = False,
    ) -> None:
        super().__init__(_Trunk(preprocessor, network), spaces, squash=squash)
        self.head = _PolicyOutputs(self.encoder.network.policy_size, self.layout, initial_std)

    @property
    def network(self) -> nn.Module:
        """The user's module."""
        return self.encoder.network.module

    def make_critic(self) -> Critic:
        critic = _TwoHeadedCritic(self.encoder)
        critic.head = _Value(self.encoder.out_features)
        return critic

    def _features_to_act_on(self, observation: Tree, active: Tensor | None) -> Tensor:
        # Nothing is computed from the value, so that the export can leave its head out.
        outputs: Tensor = self.network(self.encoder.preprocessor(observation))[0]
        return outputs


class _TwoHeadedCritic(Critic):
    encoder: "_Trunk"

    def own_parameters(self) -> list[nn.Parameter]:
        """Those that the policy's outputs do not depend on."""
        named = dict(self.encoder.network.module.named_parameters())
        return [named[name] for name in self.encoder.network.value_only]


class _Trunk(Encoder):
    network: "_Joined"

    def __init__(self, preprocessor: Preprocessor, network: Network) -> None:
        super().__init__(preprocessor, lambda space: _Joined(make_network(network, space), space))
        self.out_features = self.network.feature_size

    def with_heads(self, observation: Tree, active: Tensor | None = None) -> Tensor:
        return super().forward(observation)

    def forward(self, observation: Tree, active: Tensor | None = None) -> Tensor:
        return self.with_heads(observation)[..., : self.out_features]


class _Joined(nn.Module):
    """Gives the trunk's features, the value and the policy's outputs, side by side."""

    def __init__(self, module: nn.Module, space: Space[Any]) -> None:
        super().__init__()
        self.module = module
        with in_eval_mode(module.modules()), torch.enable_grad():
            self._run(_example(module, space), [])  # This gives lazy layers their shapes.
            layers = [n for n, x in module.named_modules() if n and list(x.parameters(False))]
            policy, value, calls = self._run(_example(module, space), layers)
        self.policy_size = policy.shape[1]
        shared = [
            (name, sum(earlier == name for earlier, _ in calls[:place]), inputs)
            for place, (name, inputs) in enumerate(calls)
            if inputs is not calls[0][1] and _reaches(inputs, policy) and _reaches(inputs, value)
        ]
        self._layers = [shared[-1][0]] if shared else []
        self._call_number = shared[-1][1] if shared else 0
        self.feature_size = shared[-1][2][0].numel() if shared else 0
        self.value_only = [name for name, p in module.named_parameters() if not _reaches(p, policy)]

    def forward(self, inputs: Tree) -> Tensor:
        policy, value, calls = self._run(inputs, self._layers)
        features = [calls[self._call_number][1].flatten(1)] if calls else []
        return torch.cat([*features, value, policy], -1)

    def _run(
        self, inputs: Tree, watched: Iterable[str]
    ) -> tuple[Tensor, Tensor, list[tuple[str, Tensor]]]:
        """The two outputs, and the input of each call of the `watched` layers."""
        calls: list[tuple[str, Tensor]] = []

        def note(name: str, layer: nn.Module, args: tuple[Any, ...]) -> None:
            if args and isinstance(args[0], Tensor):
                calls.append((name, args[0]))

        with ExitStack() as hooks:
            for name in watched:
                layer = self.module.get_submodule(name)
                hooks.enter_context(layer.register_forward_pre_hook(partial(note, name)))
            outputs = self.module(inputs)
        is_pair = isinstance(outputs, tuple | list) and len(outputs) == 2
        if not (is_pair and all(isinstance(x, Tensor) for x in outputs)):
            found = [type(x).__name__ for x in outputs] if is_pair else type(outputs).__name__
            raise SetupError(
                "network: its forward must return two tensors, the logits or means and then the "
                f"value, but returned {found}"
            )
        policy, value = outputs
        if policy.dim() != 2 or value.numel() != policy.shape[0]:
            raise SetupError(
                "network: it must give [batch, outputs] and then one value for each row, but gave "
                f"the shapes {tuple(policy.shape)} and {tuple(value.shape)}"
            )
        return policy, value.reshape(-1, 1), calls


def _example(module: nn.Module, space: Space[Any]) -> Tree:
    """With a gradient, so that what depends on what shows in a frozen trunk too."""
    like, parts = like_weights(module), leaves(space)
    zeros = [like.new_zeros(2, *p.shape, dtype=input_dtype(p, like.dtype)) for p in parts]
    values = [x.requires_grad_().clone() if x.is_floating_point() else x for x in zeros]
    return unnest(space, nest(parts, values))


def _reaches(source: Tensor, result: Tensor) -> bool:
    if not (source.requires_grad and result.requires_grad):
        return False
    gradients = torch.autograd.grad(result.sum(), source, retain_graph=True, allow_unused=True)
    return gradients[0] is not None


class _Value(nn.Module):
    def __init__(self, column: int) -> None:
        super().__init__()
        self._column = column

    def forward(self, joined: Tensor) -> Tensor:
        return joined.narrow(-1, self._column, 1)


class _PolicyOutputs(nn.Module):
    """The last `size` columns, with learnt log standard deviations unless those are among them."""

    def __init__(self, size: int, layout: ActionLayout, initial_std: float) -> None:
        super().__init__()
        means, logits = layout.continuous, sum(layout.choices)
        if size not in (means + logits, 2 * means + logits):
            raise SetupError(
                f"network: it gives {size} policy outputs, but the action space {layout.space} "
                f"takes {means} means and {logits} logits"
            )
        self._size, self._sizes = size, [means, logits]
        is_learnt = means and size == means + logits
        log_std = torch.full((means,), math.log(initial_std))
        self.log_std = nn.Parameter(log_std) if is_learnt else None

    def forward(self, joined: Tensor) -> Tensor:
        outputs = joined[..., -self._size :]
        if self.log_std is None:
            return outputs
        means, logits = outputs.split_with_sizes(self._sizes, -1)
        return torch.cat([means, self.log_std.expand_as(means), logits], -1)
