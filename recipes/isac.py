"""Independent SAC: MASAC with critics for what each agent sees and does."""

from typing import Any

from truestep.pipelines import Pipeline, main, recipe
from truestep.recipes import configs, masac


class Config(configs.ISAC, masac.Config):
    """Independent soft actor-critic: critics see only an agent's own observation and action."""


@recipe
def build(config: Config, **parts: Any) -> Pipeline:
    return masac.build(config, **parts)


if __name__ == "__main__":
    main(Config, build)
