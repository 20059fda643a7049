"""From settings to a function that makes batches of environments."""

from truestep.pipelines.context import evaluating as evaluating
from truestep.pipelines.env_sources.multi_agent import fixed_player as fixed_player
from truestep.pipelines.env_sources.multi_agent import groups_of as groups_of
from truestep.pipelines.env_sources.multi_agent import team_source as team_source
from truestep.pipelines.env_sources.multi_agent import vmas_source as vmas_source
from truestep.pipelines.env_sources.single_agent import gymnasium_source as gymnasium_source
from truestep.pipelines.env_sources.source import Envs as Envs
from truestep.pipelines.env_sources.source import EnvSource as EnvSource
