"""Predicting the action from the observations before and after it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import Space, spaces
from tensordict import NestedKey, TensorDict, TensorDictBase, unravel_key
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl import data
from torchrl.objectives import LossModule

from truestep.components.envs.actions import ActionLayout
from truestep.components.envs.spaces import Leaf, leaves, lookup, nest
from truestep.components.envs.specs import space_from_spec
from truestep.components.errors import SetupError
from truestep.components.networks.actor import SHARED_FEATURES
from truestep.components.networks.encoder import Encoder, mlp
from truestep.components.optim.metrics import VARIANCE_MOMENTS, explained_variance
from truestep.components.torchrl_internals import reduce_like

_NEXT_FEATURES = "next_shared_features"


class InverseDynamicsLoss(LossModule):
    """Trains an encoder to keep what the agent can control (Pathak et al., 2017).

    A head, which acting never calls, predicts the action from the encodings of an observation and
    of its successor. "loss_inverse_dynamics" is the cross-entropy of the discrete parts of the
    action plus the squared error of the continuous ones, on a scale where bounds lie at -1 and 1;
    each is a mean over the parts. The metrics are "accuracy" and "explained_variance".

    Args:
        encoder: Maps an observation to `[..., features]`. Share it with the policy. A TensorDict
            module with one input and one output serves too.
        action_space: One agent's Gymnasium space, or its unbatched TorchRL spec.
        feature_size: The encoder's output size, if it has no `out_features`. Without either, the
            head's first layer is lazy.
        hidden_sizes: Of the head.
        reduction: "mean", "sum" or "none".
        allow_one_hot: Whether a choice may also be stored one-hot, which its shape then shows.
            With a one-hot spec it always is.
    """

    @dataclass
    class _AcceptedKeys:
        observation: NestedKey = "observation"
        action: NestedKey = "action"
        next_observation: NestedKey | None = None
        """By default the observation's key under "next"."""

    default_keys = _AcceptedKeys
    tensor_keys: _AcceptedKeys

    def __init__(
        self,
        encoder: nn.Module,
        action_space: Space[Any] | data.TensorSpec,
        feature_size: int | None = None,
        *,
        hidden_sizes: Sequence[int] = (64,),
        reduction: str = "mean",
        allow_one_hot: bool = False,
    ) -> None:
        super().__init__()
        if reduction not in ("mean", "sum", "none"):
            raise SetupError(f"reduction must be 'mean', 'sum' or 'none', but got {reduction!r}")
        self.encoder, self.reduction = encoder, reduction
        if isinstance(action_space, data.OneHot):
            action_space, allow_one_hot = action_space.to_categorical_spec(), True
        self.layout = ActionLayout(space_from_spec(action_space))
        self._maybe_one_hot = leaves(self.layout.space, "action") if allow_one_hot else []
        if isinstance(encoder, TensorDictModuleBase):
            self.set_keys(observation=encoder.in_keys[0])

        self.feature_size = feature_size = feature_size or getattr(encoder, "out_features", None)
        first, *others = *hidden_sizes, self.layout.continuous + sum(self.layout.choices)
        self.head = nn.Sequential(
            nn.Linear(2 * feature_size, first) if feature_size else nn.LazyLinear(first)
        )
        if others:
            self.head.extend([nn.ReLU(), *mlp(first, others, "relu")][:-1])
        like = next(encoder.parameters(), None)
        if like is not None:
            self.head.to(like.device, like.dtype)
            self.layout.to(like.device, like.dtype)

    @property
    def in_keys(self) -> list[NestedKey]:
        keys = self.tensor_keys
        following = keys.next_observation or unravel_key(("next", keys.observation))
        return [keys.observation, following, keys.action]

    @property
    def out_keys(self) -> list[NestedKey]:
        discrete = ["accuracy"] if self.layout.choices else []
        continuous = ["explained_variance", VARIANCE_MOMENTS] if self.layout.continuous else []
        return ["loss_inverse_dynamics", *discrete, *continuous]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return TensorDict(self._outputs(tensordict, *self.features(tensordict)))

    def add_features(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Encode observations and successors in one call, for this loss and for an `Actor`.

        The actor must have this loss's encoder. Give the method as `shared` to both their terms.
        """
        observation, following, _ = self.in_keys
        both = torch.cat([tensordict.get(observation), tensordict.get(following)])
        active = tensordict.get("active", None)
        if active is not None:
            active = torch.cat([active, tensordict.get(("next", "active"))])
        before, after = getattr(self.encoder, "with_heads", self._encode)(both, active).chunk(2)
        return tensordict.set(SHARED_FEATURES, before).set(_NEXT_FEATURES, after)

    def features(self, tensordict: TensorDictBase) -> tuple[Tensor, Tensor]:
        """The encodings of the observations and of their successors."""
        if (after := tensordict.get(_NEXT_FEATURES, None)) is not None:
            before = tensordict.get(SHARED_FEATURES)
            if hasattr(self.encoder, "with_heads"):  # Its heads' outputs follow the features.
                return before[..., : self.feature_size], after[..., : self.feature_size]
            return before, after
        observation, following, _ = self.in_keys
        before = self._encode(tensordict[observation], tensordict.get("active", None))
        return before, self._encode(tensordict[following], tensordict.get(("next", "active"), None))

    def _action_in(self, tensordict: TensorDictBase, features: Tensor) -> Any:
        action, parts = tensordict[self.tensor_keys.action], self._maybe_one_hot
        if not parts:
            return action
        values = [_from_one_hot(lookup(action, p.key), p, features.dim() - 1) for p in parts]
        return nest(parts, values)

    def _outputs(
        self, tensordict: TensorDictBase, before: Tensor, after: Tensor
    ) -> dict[str, Tensor]:
        action, layout = self._action_in(tensordict, before), self.layout
        values = logits = self.head(torch.cat([before, after], -1))
        if layout.continuous and layout.choices:
            values, logits = values.split([layout.continuous, sum(layout.choices)], -1)

        def mean(per_row: Tensor) -> Tensor:
            return reduce_like(self, per_row.detach(), tensordict, "mean")

        terms, outputs = [], {}
        if layout.choices:
            indices = _matching(layout.indices_of(action), values)
            log_probabilities = layout.logits_by_choice(logits).log_softmax(-1)
            terms.append(-log_probabilities.gather(-1, indices[..., None]).mean((-2, -1)))
            correct = log_probabilities.argmax(-1) == indices
            outputs["accuracy"] = mean(correct.to(logits.dtype).mean(-1))
        if layout.continuous:
            target = _matching(layout.values_of(action), values).to(values.dtype)
            errors = (values - target) ** 2
            terms.append(errors.mean(-1))
            moments = self._column_means(
                torch.cat([errors.detach(), target, target**2], -1), tensordict
            )
            outputs[VARIANCE_MOMENTS] = moments.view(3, -1)
            outputs["explained_variance"] = explained_variance(moments.view(3, -1))
        loss = reduce_like(self, sum(terms[1:], terms[0]), tensordict)
        return {"loss_inverse_dynamics": loss, **outputs}

    def _encode(self, observation: Any, active: Tensor | None) -> Tensor:
        if isinstance(self.encoder, TensorDictModuleBase):
            inputs = TensorDict({self.encoder.in_keys[0]: observation})
            features: Tensor = self.encoder(inputs)[self.encoder.out_keys[-1]]
        elif isinstance(self.encoder, Encoder):
            features = self.encoder(observation, active)
        else:
            features = self.encoder(observation)
        return features

    def _column_means(self, values: Tensor, tensordict: TensorDictBase) -> Tensor:
        valid = reduce_like(self, torch.ones_like(values[..., 0]), tensordict, reduction="none")
        sums: Tensor = values.where(valid[..., None] > 0, 0.0).reshape(-1, values.shape[-1]).sum(0)
        count: Tensor = valid.sum().clamp_min(1)
        return sums / count


def _from_one_hot(value: Tensor, part: Leaf, batch_dims: int) -> Tensor:
    """A part of the action as its space has it, whether or not it is stored one-hot."""
    shape = tuple(value.shape[batch_dims:])
    if shape == part.shape or isinstance(part.space, spaces.Box):
        return value
    sizes, starts = part.choices()
    if shape != (sum(sizes),):
        return value
    pieces = zip(value.long().split(sizes, -1), starts, strict=True)
    indices = torch.stack([piece.argmax(-1) + start for piece, start in pieces], -1)
    return indices.reshape(*value.shape[:batch_dims], *part.shape)


def _matching(target: Tensor, prediction: Tensor) -> Tensor:
    if target.shape[:-1] != prediction.shape[:-1]:
        raise SetupError(
            f"the actions have the batch shape {tuple(target.shape[:-1])}, but the encodings have "
            f"{tuple(prediction.shape[:-1])}. Is action_space that of one agent in one environment?"
        )
    return target


_HIDDEN_SIZE = 64


class ICMLoss(InverseDynamicsLoss):
    """Inverse dynamics, and a model that predicts the successor's features (Pathak et al., 2017).

    "loss_forward_dynamics" is that model's mean squared error. It does not train the encoder,
    which could lower it by making all observations alike. The arguments are those of
    `InverseDynamicsLoss`, but the size of the features must be known.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        if self.feature_size is None:
            raise SetupError("ICMLoss needs feature_size, since the encoder has no out_features")
        actions = self.layout.continuous + sum(self.layout.choices)
        self.model = nn.Sequential(
            nn.Linear(self.feature_size + actions, _HIDDEN_SIZE),
            nn.ReLU(),
            nn.Linear(_HIDDEN_SIZE, self.feature_size),
        ).to(next(self.head.parameters()))

    @property
    def out_keys(self) -> list[NestedKey]:
        return [*super().out_keys, "loss_forward_dynamics"]

    def errors(self, tensordict: TensorDictBase, before: Tensor, after: Tensor) -> Tensor:
        """The model's mean squared error on each transition, given its `features`."""
        action, layout = self._action_in(tensordict, before), self.layout
        inputs = [before.detach()]
        if layout.continuous:
            inputs.append(layout.values_of(action))
        if layout.choices:
            indices = layout.indices_of(action).split(1, -1)
            for index, size in zip(indices, layout.choices, strict=True):
                inputs.append(index == torch.arange(size, device=index.device))
        change = self.model(torch.cat([part.to(before.dtype) for part in inputs], -1))
        errors: Tensor = (change - (after - before).detach()).square().mean(-1)
        return errors

    def _outputs(
        self, tensordict: TensorDictBase, before: Tensor, after: Tensor
    ) -> dict[str, Tensor]:
        outputs = super()._outputs(tensordict, before, after)
        error = reduce_like(self, self.errors(tensordict, before, after), tensordict)
        return outputs | {"loss_forward_dynamics": error}
