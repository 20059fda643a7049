"""PPO with the inverse-dynamics loss switched on."""

from typing import Any

from truestep.pipelines import OnPolicyPipeline, main, recipe
from truestep.recipes import ppo
from truestep.recipes.settings import PPOInverseDynamicsConfig as Config

__all__ = ["Config", "build"]


@recipe
def build(config: Config, **parts: Any) -> OnPolicyPipeline:
    return ppo.build(config, **parts)


if __name__ == "__main__":
    main(Config, build)
