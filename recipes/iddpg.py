"""Independent DDPG: MADDPG with a critic for what each agent sees and does."""

from typing import Any

from truestep.pipelines import Pipeline, main, recipe
from truestep.recipes import configs, maddpg


class Config(configs.IDDPG, maddpg.Config):
    """Independent DDPG: each agent's critic sees only its own observation and action."""


@recipe
def build(config: Config, **parts: Any) -> Pipeline:
    return maddpg.build(config, **parts)


if __name__ == "__main__":
    main(Config, build)
