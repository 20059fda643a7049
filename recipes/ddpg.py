"""DDPG (Lillicrap et al., 2016): TD3 with one critic, no delay and no target noise."""

from typing import Any

from truestep.pipelines import OffPolicyPipeline, main, recipe
from truestep.recipes import configs, td3


class Config(configs.DDPG, td3.Config):
    """Deep deterministic policy gradient: TD3 without its three additions."""


@recipe
def build(config: Config, **parts: Any) -> OffPolicyPipeline:
    return td3.build(config, **parts)


if __name__ == "__main__":
    main(Config, build)
