"""Independent PPO (de Witt et al., 2020): MAPPO with a critic for what each agent sees."""

from typing import Any

from truestep.pipelines import Pipeline, main, recipe
from truestep.recipes import configs, mappo


class Config(configs.IPPO, mappo.Config):
    """Independent PPO on VMAS: each agent's critic sees only what the agent sees."""


@recipe
def build(config: Config, **parts: Any) -> Pipeline:
    return mappo.build(config, **parts)


if __name__ == "__main__":
    main(Config, build)
