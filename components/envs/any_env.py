"""What a run needs to know about any TorchRL environment, Truestep's own or not."""

from collections.abc import Iterable, Mapping
from typing import Any

from gymnasium import Space, spaces
from torchrl import data
from torchrl.envs import EnvBase, TransformedEnv

from truestep.components.envs.batched import BatchedEnv
from truestep.components.envs.spaces import Spaces
from truestep.components.envs.specs import space_from_spec
from truestep.components.envs.torchrl.envs import TorchRLEnvs, time_limit_under
from truestep.components.envs.torchrl.layout import other_entries
from truestep.components.envs.torchrl.transforms import EnvTransforms


def own_env(env: Any) -> BatchedEnv | None:
    """The `BatchedEnv` that `env` is, or that lies under its transforms."""
    base = env.base_env if isinstance(env, TransformedEnv) else env
    return base if isinstance(base, BatchedEnv) else None


def transforms_of(env: EnvBase) -> EnvTransforms:
    """The environment's transforms, whose copies share their statistics from now on."""
    return env.transforms if isinstance(env, TorchRLEnvs) else EnvTransforms([env])


def time_limit_of(env: EnvBase) -> int | None:
    """The most steps in an episode, if that is known."""
    return time_limit_under(transforms_of(env))


def spaces_of(env: EnvBase, groups: Iterable[str] = ("",)) -> dict[str, Spaces]:
    """The spaces of those groups that have an "observation" and an "action", by the env's specs.

    The group "" is a single agent, whose entries are at the root. `spaces_of(env)[""]` is what
    the networks of a recipe are made from.
    """
    if isinstance(env, BatchedEnv):
        return dict(env.groups)
    found = {}
    for name in groups:
        seen, done = env.full_observation_spec_unbatched, env.full_action_spec_unbatched
        if name:
            seen, done = seen.get(name, {}), done.get(name, {})
        if "observation" in seen and "action" in done:
            found[name] = _spaces(seen, done, has_agents=bool(name))
    return found


def _spaces(seen: Mapping[str, Any], done: Mapping[str, Any], has_agents: bool) -> Spaces:
    observation, action, agents = seen["observation"], done["action"], None
    if has_agents:
        observation, action, agents = observation[0], action[0], action.shape[0]
    masked, others = "action_mask" in seen, other_entries(seen)
    marks = has_agents and "active" in seen
    return Spaces(
        _space(observation),
        _space(action),
        masked,
        agents,
        other_entries=others,
        marks_active=marks,
    )


def _space(spec: Any) -> Space[Any]:
    if isinstance(spec, data.OneHot):
        return spaces.MultiBinary(tuple(spec.shape))
    return space_from_spec(spec)
