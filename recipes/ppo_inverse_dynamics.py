"""PPO with the inverse-dynamics loss switched on."""

from typing import Any

from truestep.pipelines import OnPolicyPipeline, main, recipe
from truestep.recipes import ppo


class Config(ppo.Config, defaults={"inverse_dynamics_weight": 0.1}):
    """PPO whose encoder also learns to predict actions from their effects."""


@recipe
def build(config: Config, **parts: Any) -> OnPolicyPipeline:
    return ppo.build(config, **parts)


if __name__ == "__main__":
    main(Config, build)
