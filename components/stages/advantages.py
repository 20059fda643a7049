"""Advantages and value targets for one collected batch."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, Literal

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import InteractionType, set_interaction_type
from torch import Tensor, nn
from torchrl.objectives.value import GAE, ValueEstimatorBase, VTrace

from truestep.components.errors import SetupError
from truestep.components.networks.normalizer import RunningMoments
from truestep.components.ranks import Ranks
from truestep.components.stages.reward_scaling import RewardScaler

_PRESENT = "present_log_prob"


class Advantages:
    """Adds "state_value", "advantage" and "value_target" to an `[envs, steps]` batch.

    An episode cut off by a time limit bootstraps from the value of its final observation. Elements
    that `("collector", "mask")` rules out enter no statistic. Statistics are those of the whole
    batch on all ranks, so nothing depends on how it is later split.

    Args:
        critic: Writes "state_value".
        estimator: One of TorchRL's, such as `GAE` or `VTrace`. It is given the values, so its
            `value_network` may be None.
        gamma, gae_lambda: Without an estimator, for a `GAE`.
        standardize: Over the whole "batch", for each "agent" of a group by itself, or "none".
        normalize_rewards: Whether rewards are divided by the running standard deviation of the
            discounted return, after a large offset is removed. The batch keeps the raw rewards.
        chunk_size: The most rows that the critic sees at once.
        ranks: Those whose batches the statistics cover.
        count_masked: Whether the rewards of masked elements count in the returns of earlier ones.
            The masked elements then get value targets, for an `InactiveValueLoss`.
    """

    name = "advantages"

    def __init__(
        self,
        critic: nn.Module,
        estimator: ValueEstimatorBase | None = None,
        *,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        standardize: Literal["batch", "agent", "none"] = "batch",
        normalize_rewards: bool = False,
        chunk_size: int | None = None,
        ranks: Ranks | None = None,
        count_masked: bool = False,
    ) -> None:
        if estimator is None:
            estimator = GAE(gamma=gamma, lmbda=gae_lambda, value_network=None, vectorized=False)
        if estimator.value_network not in (None, critic):
            raise SetupError("the estimator's value_network must be the critic, or None")
        estimator.value_network = None  # It is given the values.
        self._actor = None
        if isinstance(estimator, VTrace):
            self._actor, estimator.actor_network = estimator.actor_network, _GivenLogProb()
        if any(getattr(estimator, f"average_{x}", False) for x in ("gae", "adv", "rewards")):
            raise SetupError(
                "the estimator would standardise this rank's rows by themselves. Leave that to "
                "Advantages, by its arguments standardize and normalize_rewards."
            )
        self.critic, self.estimator = critic, estimator
        self.gamma = _as_given(estimator.gamma)
        self.gae_lambda = _as_given(getattr(estimator, "lmbda", torch.ones(())))
        self.standardize, self.normalize_rewards = standardize, normalize_rewards
        self._chunk_size, self._ranks = chunk_size, ranks or Ranks()
        self._scaler = RewardScaler(self._ranks)
        self.count_masked = count_masked

    @torch.no_grad()
    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        if batch.dim() == 1:  # The steps of a single environment.
            return batch.update(self(batch.unsqueeze(0))[0])
        following = batch.get("next")
        reward = following.get("reward")
        done, terminated = (following.get(k).expand_as(reward) for k in ("done", "terminated"))
        valid = batch.get(("collector", "mask"), None)
        valid = torch.ones_like(done) if valid is None else valid.reshape(done.shape)
        counted = torch.ones_like(valid) if self.count_masked else valid
        reward = reward.where(counted, 0.0)
        if self.normalize_rewards:
            reward = self._scaler(reward, done, terminated, counted, self.gamma)

        # A return ends with its episode, with the batch, and before a step that does not count.
        cut = done | ~counted.roll(-1, 1)
        cut[:, -1] = True
        value = next_value = reward
        if len(batch):
            value = self._values(batch.reshape(-1)).view_as(reward)
            # Within an episode, the successor's value is that of the following row.
            next_value = value.roll(-1, 1)
            ends = (cut & (done | counted)).flatten(2).any(-1)
            ends[:, -1] = True
            next_value[ends] = self._values(following.select(*self._in_keys, strict=False)[ends])
        # Padding may be NaN, which multiplying by 0 would not remove.
        value, next_value = value.where(counted, 0.0), next_value.where(counted, 0.0)

        outcome = {"state_value": next_value, "reward": reward, "terminated": terminated}
        advantage, target = self._estimate(batch, value, outcome | {"done": cut | ~counted})
        if self.standardize != "none":
            advantage = self._standardized(advantage, valid)
        advantage, target = advantage.where(valid, 0.0), target.where(counted, 0.0)
        return batch.update({"state_value": value, "advantage": advantage, "value_target": target})

    def _estimate(
        self, batch: TensorDictBase, value: Tensor, outcome: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        if not len(batch):
            return value, value
        estimator = self.estimator
        estimator.gamma.fill_(self.gamma)  # These two may follow a schedule.
        if hasattr(estimator, "lmbda"):
            estimator.lmbda.fill_(self.gae_lambda)
        inputs = {"state_value": value, "next": outcome}
        if self._actor is not None:
            inputs[estimator.tensor_keys.sample_log_prob] = batch.get(self._actor.log_prob_keys[0])
            inputs[_PRESENT] = self._log_probs(batch.reshape(-1)).view(value.shape[:-1])
        # Each agent's steps are a trajectory of their own, and time comes last in the batch.
        by_agent = TensorDict(inputs, value.shape[:-1])
        with set_interaction_type(InteractionType.DETERMINISTIC):
            estimated = estimator(by_agent.transpose(1, -1)).transpose(1, -1)
        return estimated.get("advantage"), estimated.get("value_target")

    @property
    def _in_keys(self) -> Any:
        return self.critic.in_keys

    def _values(self, rows: TensorDictBase) -> Tensor:
        chunks = rows.select(*self._in_keys, strict=False).split(self._chunk_size or len(rows))
        return torch.cat([self.critic(chunk).get("state_value") for chunk in chunks])

    def _log_probs(self, rows: TensorDictBase) -> Tensor:
        """Of the actions that were taken, under the present policy."""
        actor: Any = self._actor
        chunks = rows.split(self._chunk_size or len(rows))
        taken = actor.dist_sample_keys[0]
        return torch.cat([actor.get_dist(chunk.copy()).log_prob(chunk[taken]) for chunk in chunks])

    def _standardized(self, advantage: Tensor, valid: Tensor) -> Tensor:
        columns = advantage.shape[2:].numel() if self.standardize == "agent" else 1
        moments, rows = RunningMoments(columns), advantage.reshape(-1, columns)
        moments.update(rows, self._ranks, valid.reshape(-1, columns))
        mean, std = (x.to(rows.dtype).to(rows.device) for x in (moments.mean, moments.std))
        return ((rows - mean) / std).view_as(advantage)

    def forget_open_episodes(self) -> None:
        self._scaler.forget_open_episodes()

    def state_dict(self) -> dict[str, Tensor]:
        return self._scaler.state_dict()

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._scaler.load_state_dict(state)


class _GivenLogProb(nn.Module):
    """Stands in for V-trace's actor. TorchRL would score a new action, not the one taken."""

    in_keys = (_PRESENT,)

    def get_dist(self, batch: TensorDictBase) -> Any:
        return SimpleNamespace(log_prob=lambda action: batch.get(_PRESENT))

    def _dist_sample(self, *args: Any, **kwargs: Any) -> None:
        return None


def _as_given(number: Tensor) -> float:
    """The shortest decimal that rounds to it, so that 0.99 is not 0.99000001."""
    return float(str(number.cpu().numpy()))
