"""Advantages and value targets for one collected batch."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.objectives.value.functional import generalized_advantage_estimate

from truestep.components.networks.normalizer import RunningMoments
from truestep.components.optim.ranks import Ranks
from truestep.components.stages.reward_scaling import RewardScaler


class Advantages:
    """Adds "state_value", "advantage" and "value_target" to an `[envs, steps]` batch, by GAE.

    An episode cut off by a time limit bootstraps from the value of its final observation. Elements
    that `("collector", "mask")` rules out enter no statistic. Statistics are those of the whole
    batch on all ranks, so nothing depends on how it is later split.

    Args:
        critic: Writes "state_value".
        gamma: The discount.
        gae_lambda: GAE's lambda. With 1, the targets are n-step returns to the end of the batch.
        standardize: Over the whole "batch", for each "agent" of a group by itself, or "none".
        normalize_rewards: Whether rewards are divided by the running standard deviation of the
            discounted return, after a large offset is removed. The batch keeps the raw rewards.
        chunk_size: The most rows that the critic sees at once.
        ranks: Those whose batches the statistics cover.
        clip_rewards: Scale rewards as the first release did, which clipped them at 10.
        count_masked: Whether the rewards of masked elements count in the returns of earlier ones.
            The masked elements then get value targets, for an `InactiveValueLoss`.
    """

    def __init__(
        self,
        critic: nn.Module,
        *,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        standardize: Literal["batch", "agent", "none"] = "batch",
        normalize_rewards: bool = False,
        chunk_size: int | None = None,
        ranks: Ranks | None = None,
        clip_rewards: bool = False,
        count_masked: bool = False,
    ) -> None:
        self.critic, self.gamma, self.gae_lambda = critic, gamma, gae_lambda
        self.standardize, self.normalize_rewards = standardize, normalize_rewards
        self._chunk_size, self._ranks = chunk_size, ranks or Ranks()
        self._scaler = RewardScaler(self._ranks, robust=not clip_rewards)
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

        def by_time(tensor: Tensor) -> Tensor:
            return tensor.flatten(2)

        advantage, target = (
            result.view_as(reward)
            for result in generalized_advantage_estimate(
                self.gamma,
                self.gae_lambda,
                *map(by_time, (value, next_value, reward, cut | ~counted, terminated)),
            )
        )
        if self.standardize != "none":
            advantage = self._standardized(advantage, valid)
        advantage, target = advantage.where(valid, 0.0), target.where(counted, 0.0)
        return batch.update({"state_value": value, "advantage": advantage, "value_target": target})

    @property
    def _in_keys(self) -> Any:
        return self.critic.in_keys

    def _values(self, rows: TensorDictBase) -> Tensor:
        chunks = rows.select(*self._in_keys, strict=False).split(self._chunk_size or len(rows))
        return torch.cat([self.critic(chunk).get("state_value") for chunk in chunks])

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
