"""Independent Q-learning (Tan, 1993): QMIX without a mixer."""

from typing import Any

from truestep.pipelines import Pipeline, main, recipe
from truestep.recipes import configs, qmix


class Config(configs.IQL, qmix.Config):
    """Independent Q-learning: each agent learns from its own reward."""


@recipe
def build(config: Config, **parts: Any) -> Pipeline:
    return qmix.build(config, **parts)


if __name__ == "__main__":
    main(Config, build)
