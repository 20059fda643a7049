"""DDPG (Lillicrap et al., 2016): TD3 with one critic, no delay and no target noise."""

from typing import Any

from truestep.pipelines import OffPolicyPipeline, main, recipe
from truestep.recipes import td3
from truestep.recipes.settings import DDPGConfig as Config

__all__ = ["Config", "build"]


@recipe
def build(config: Config, **parts: Any) -> OffPolicyPipeline:
    return td3.build(config, **parts)


if __name__ == "__main__":
    main(Config, build)
