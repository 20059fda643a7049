"""Value-decomposition networks (Sunehag et al., 2018): QMIX with a sum for its mixer."""

from typing import Any

from truestep.pipelines import Pipeline, main, recipe
from truestep.recipes import configs, qmix


class Config(configs.VDN, qmix.Config):
    """Value-decomposition networks: the team's value is the sum of its agents'."""


@recipe
def build(config: Config, **parts: Any) -> Pipeline:
    return qmix.build(config, **parts)


if __name__ == "__main__":
    main(Config, build)
