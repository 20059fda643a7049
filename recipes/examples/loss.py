"""PPO with a loss of your own, which teaches the policy's encoder to predict the reward."""

from typing import Any

from tensordict import TensorDict, TensorDictBase
from torch import nn

from truestep.components import Encoder, Term
from truestep.pipelines import Pipeline, Scheduled, main
from truestep.recipes import ppo


class RewardPrediction(nn.Module):
    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = nn.Linear(encoder.out_features, 1)  # It trains, and is not exported.

    def forward(self, batch: TensorDictBase) -> TensorDict:
        predicted = self.head(self.encoder(batch["observation"]))
        return TensorDict(loss=(predicted - batch["next", "reward"]).square().mean())


class Config(ppo.Config):
    """PPO that also learns to predict the reward."""

    reward_weight: Scheduled = 0.1
    """Weight of the reward's prediction: a number or a schedule."""


def build(config: Config) -> Pipeline:
    def extra_losses(actor: Any) -> dict[str, Term]:
        return {"reward": Term(RewardPrediction(actor.encoder), weight=config.reward_weight)}

    return ppo.build(config, extra_losses=extra_losses)


if __name__ == "__main__":
    main(Config, build)
