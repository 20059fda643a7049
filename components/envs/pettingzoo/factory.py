"""From an `env` setting to one PettingZoo environment that Gymnasium's machinery can run."""

from collections.abc import Callable, Mapping
from typing import Any

from gymnasium import wrappers

from truestep.components.envs.agent_groups import Members
from truestep.components.envs.gymnasium.factory import Env, call_factory
from truestep.components.envs.pettingzoo.adapter import ParallelAsGym
from truestep.components.errors import SetupError
from truestep.components.references import load_reference
from truestep.components.user_code import user_code_failed


def make_zoo_env(
    source: str | Callable[..., Any],
    kwargs: Mapping[str, Any],
    max_episode_steps: int | None,
    action_masks: bool,
    state: bool,
    members: Members | None = None,
) -> Env:
    factory = load_reference(source) if isinstance(source, str) else source
    name = source if isinstance(source, str) else getattr(source, "__name__", repr(source))
    parallel = call_factory(factory, dict(kwargs))
    try:
        require_parallel(parallel, name)
        env: Env = ParallelAsGym(parallel, action_masks, state, members)
    except SetupError:
        raise
    except Exception as error:
        raise user_code_failed(f"the first reset of {name}", error) from error
    return env if max_episode_steps is None else wrappers.TimeLimit(env, max_episode_steps)


def require_parallel(env: Any, name: str) -> None:
    from pettingzoo.utils.conversions import turn_based_aec_to_parallel_wrapper
    from pettingzoo.utils.env import ParallelEnv

    if not isinstance(env, ParallelEnv) or isinstance(env, turn_based_aec_to_parallel_wrapper):
        raise SetupError(
            f"{name} is turn-based, but these recipes learn from steps in which all agents act at "
            "once. If its agents do, name its parallel_env, or wrap it in PettingZoo's "
            "aec_to_parallel."
        )
    if not getattr(env, "possible_agents", None):
        raise SetupError(f"{name} must list every agent that can appear in possible_agents")
