"""Stages that reward an agent for what is new to it, in the features of inverse dynamics."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from truestep.components.errors import SetupError
from truestep.components.losses.inverse_dynamics import ICMLoss, InverseDynamicsLoss
from truestep.components.networks.normalizer import RunningMoments
from truestep.components.optim.schedules import Clocks, Schedule
from truestep.components.optim.term import valid_mask
from truestep.components.ranks import Ranks
from truestep.components.stages.sequences import episode_ends

# The bonus drifts as the features are learnt, so its statistics forget what is older than this.
_REMEMBERED_STEPS = 20_000


class Curiosity:
    """Adds `weight` times a standardised bonus to the rewards of an `[envs, steps]` batch.

    Its recent mean is taken off, so it does not pay an agent to put off the end of an episode. The
    batch that is passed in keeps its rewards. A subclass defines `bonus`.

    Args:
        loss: Gives the features. Train it beside the policy's loss, on an encoder of its own.
        weight: A number or a schedule.
        clocks: For a schedule, usually `stepper.clocks`.
        chunk_size: The most frames that the encoder sees at once.
        ranks: Those whose batches the statistics cover.
        reward_key: Under "next". A team needs one for each agent, such as `("agents", "reward")`.

    Attributes:
        metrics: The latest batch's mean bonus before it was standardised, and the weight.
    """

    name = "curiosity"

    def __init__(
        self,
        loss: InverseDynamicsLoss,
        weight: float | Schedule = 0.01,
        *,
        clocks: Clocks | None = None,
        chunk_size: int | None = None,
        ranks: Ranks | None = None,
        reward_key: NestedKey = "reward",
    ) -> None:
        if not isinstance(loss, InverseDynamicsLoss):
            raise SetupError(
                f"curiosity takes an InverseDynamicsLoss, but got a {type(loss).__name__}"
            )
        if isinstance(weight, Schedule) and clocks is None:
            raise SetupError("a weight that is a schedule needs clocks, such as stepper.clocks")
        self.loss, self.weight, self._reward_key = loss, weight, reward_key
        self.metrics: dict[str, float] = {}
        self._clocks, self._chunk_size = clocks or Clocks(), chunk_size
        self._ranks, self._moments = ranks or Ranks(), RunningMoments()

    @property
    def networks(self) -> list[nn.Module]:
        return [self.loss.encoder]

    def bonus(self, batch: TensorDictBase, valid: Tensor) -> Tensor:
        """A number for each step and agent, in the shape of `valid`, which marks what counts."""
        raise NotImplementedError

    @torch.no_grad()
    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        if batch.dim() == 1:  # The steps of a single environment.
            return self(batch.unsqueeze(0)).squeeze(0)
        if batch.dim() != 2:
            raise SetupError(f"curiosity needs an [envs, steps] batch, not {list(batch.shape)}")
        key = ("next", self._reward_key)
        reward = batch.get(key, None)
        if reward is None:
            raise SetupError(f"the batch has no {key}: give curiosity the right reward_key")
        valid = valid_mask(self.loss, batch)
        valid = torch.ones_like(reward, dtype=torch.bool) if valid is None else valid
        valid = valid.reshape(reward.shape[:-1])
        # A rank without environments still takes part in the statistics.
        bonus = self.bonus(batch, valid).to(reward) if len(batch) else reward[..., 0]
        if bonus.shape != valid.shape:
            raise SetupError(
                f"{type(self).__name__}.bonus must have the shape of `valid`, {list(valid.shape)}, "
                f"but has {list(bonus.shape)}"
            )
        bonus = bonus.where(valid, 0.0)

        moments, weight = self._moments, self._clocks.evaluate(self.weight)
        moments.count = min(moments.count, _REMEMBERED_STEPS)
        moments.update(bonus.reshape(-1, 1), self._ranks, valid.reshape(-1, 1))
        standard = ((bonus - float(moments.mean)) / float(moments.std)).where(valid, 0.0)
        mean = float(bonus.sum() / valid.sum().clamp_min(1))
        self.metrics = {"curiosity/bonus": mean, "curiosity_weight": weight}
        return batch.copy().set(key, reward + weight * standard.unsqueeze(-1))

    def _encoded(
        self, batch: TensorDictBase, valid: Tensor
    ) -> Iterator[tuple[TensorDictBase, Tensor, Tensor]]:
        """The batch's frames in order, a few at a time, with the features before and after."""
        keys = [*self.loss.in_keys, "active", ("next", "active")]
        frames = batch.select(*keys, strict=False).reshape(-1)
        for chunk in frames.split(self._chunk_size or len(frames)):
            before, after = self.loss.features(chunk)
            if before.shape[1:-1] != valid.shape[2:]:
                raise SetupError(
                    f"curiosity needs one reward for each encoding, but a step has "
                    f"{valid.shape[2:].numel()} and {before.shape[1:-1].numel()}. For a team, "
                    "reward_key must name each agent's reward."
                )
            yield chunk, before, after

    def state_dict(self) -> dict[str, Any]:
        return {"moments": self._moments.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._moments.load_state_dict(state["moments"])


class ICM(Curiosity):
    """The bonus is the error of predicting the successor's features (Pathak et al., 2017).

    It takes an `ICMLoss`, and otherwise the arguments of `Curiosity`.
    """

    loss: ICMLoss

    def __init__(self, loss: ICMLoss, *args: Any, **options: Any) -> None:
        if not isinstance(loss, ICMLoss):
            raise SetupError(f"ICM needs an ICMLoss, but got a {type(loss).__name__}")
        super().__init__(loss, *args, **options)

    def bonus(self, batch: TensorDictBase, valid: Tensor) -> Tensor:
        errors = [self.loss.errors(*encoded) for encoded in self._encoded(batch, valid)]
        return torch.cat(errors).view(valid.shape)


class E3B(Curiosity):
    """The bonus says how new the successor is in its episode (Henaff et al., 2022).

    For features `x` it is `log(1 + x' C^-1 x)`, where `C` is `ridge` times the identity, plus
    `y y'` for the features `y` of each observation that the agent has had in the episode. The
    paper has no logarithm, and a ridge of 0.1. A smaller ridge tells nearby positions apart, and
    the logarithm keeps the huge values that it gives elsewhere from drowning all others. The other
    arguments are those of `Curiosity`.
    """

    def __init__(self, *args: Any, ridge: float = 0.001, **options: Any) -> None:
        if not ridge > 0:
            raise SetupError(f"ridge must be positive, but got {ridge}")
        super().__init__(*args, **options)
        self.ridge = ridge
        self._inverses: Tensor | None = None

    def bonus(self, batch: TensorDictBase, valid: Tensor) -> Tensor:
        envs, steps = batch.shape
        _, *features = zip(*self._encoded(batch, valid), strict=True)
        before, after = (_by_step(torch.cat(parts), valid) for parts in features)
        size = before.shape[-1]
        blank = torch.eye(size, dtype=torch.float64) / self.ridge
        if self._inverses is None:
            self._inverses = blank.repeat(before.shape[1], 1, 1)
        if len(self._inverses) != before.shape[1]:
            raise SetupError(
                "E3B follows each episode from batch to batch, but the number of environments or "
                "agents has changed. Call forget_open_episodes() first."
            )

        inverses, bonuses, ends = self._inverses, [], episode_ends(batch).cpu()
        for step in range(steps):
            # Sherman and Morrison's formula adds an observation without inverting anew.
            solved = before[step] @ inverses
            scale = 1 + (solved * before[step]).sum(-1, keepdim=True)
            inverses.addcmul_(solved.mT, solved / scale, value=-1)
            bonuses.append((after[step] @ inverses * after[step]).sum(-1))
            if ends[:, step].any():
                inverses.view(envs, -1, size, size)[ends[:, step]] = blank
        by_step = torch.stack(bonuses).log1p().view(steps, envs, -1)
        return by_step.transpose(0, 1).reshape(valid.shape)

    def forget_open_episodes(self) -> None:
        self._inverses = None

    def state_dict(self) -> dict[str, Any]:
        inverses = None if self._inverses is None else self._inverses.clone()
        return super().state_dict() | {"inverses": inverses}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        inverses = state["inverses"]
        self._inverses = None if inverses is None else inverses.to("cpu", copy=True)


def _by_step(features: Tensor, valid: Tensor) -> Tensor:
    """Features as `[steps, envs * agents, 1, size]`, and as zeros where they do not count.

    They are in float64, since the rounding of a long episode's updates adds up.
    """
    features = features.view(*valid.shape, -1).where(valid.unsqueeze(-1), 0.0).cpu().double()
    return features.transpose(0, 1).reshape(valid.shape[1], -1, 1, features.shape[-1])
