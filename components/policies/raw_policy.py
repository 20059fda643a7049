"""An actor together with its environment's transforms, as a policy for the bare environment."""

import copy
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn

from truestep.components.envs.spaces import Spaces, Tree
from truestep.components.envs.torchrl.layout import Key, Layout, as_key, numeric_keys
from truestep.components.envs.torchrl.transform_steps import Step, action_steps, observation_steps
from truestep.components.envs.torchrl.transforms import EnvTransforms
from truestep.components.errors import SetupError
from truestep.components.networks.actor import Policy
from truestep.components.policies.adapter import as_policy

_STATE = "transforms"


def on_raw_observations(
    actor: nn.Module, transforms: EnvTransforms, group: str = ""
) -> tuple[Policy, Spaces]:
    """A traceable policy for the environment under the transforms, and that environment's spaces.

    It holds copies on the CPU, with the statistics as they are now. A SetupError names the
    transform that cannot be exported.
    """
    outer = Layout(transforms.outer, group)
    needed = set[Key]()
    for key in map(as_key, actor.in_keys):  # type: ignore[arg-type]
        if key[0] == "observation":
            needed.update(outer.observed)
        needed.update((*outer.root, *own) for own in outer.others if own[: len(key)] == key)

    base = transforms.base
    specs = base.full_observation_spec_unbatched
    with torch.random.fork_rng(), torch.no_grad():
        steps, sources = observation_steps(transforms, needed)
        actions = action_steps(transforms, outer)
    sources &= set(numeric_keys(specs))
    foreign = [key for key in sources if key[: len(outer.root)] != outer.root]
    if foreign:
        raise SetupError(f"the transforms cannot be exported: they read {'/'.join(foreign[0])!r}")
    raw = Layout(base, group, only=sources)
    dtypes = {key: specs[key].dtype for key in raw.observed}
    policy = _RawPolicy(copy.deepcopy(actor).cpu(), raw, outer, dtypes, steps, actions)
    return policy, raw.spaces


class _RawPolicy(Policy):
    def __init__(
        self,
        actor: nn.Module,
        raw: Layout,
        outer: Layout,
        dtypes: dict[Key, torch.dtype],
        steps: list[Step],
        action_steps: list[Any],
    ) -> None:
        super().__init__()
        self.actor, self._raw, self._outer, self._dtypes = actor, raw, outer, dtypes
        self._acting = [as_policy(actor, outer.agent_shape)]  # In a list, to be registered once.
        self._steps = steps
        self.steps, self.action_steps = nn.ModuleList(steps), nn.ModuleList(action_steps)
        self.in_keys = ["observation", *(["action_mask"] if raw.spaces.masked else [])]
        self.out_keys = ["action"]

    def initial_state(self, num_envs: int) -> dict[str, Any]:
        states = {str(i): step.initial_state(num_envs) for i, step in enumerate(self._steps)}
        kept = {name: state for name, state in states.items() if state}
        return dict(self._acting[0].initial_state(num_envs)) | ({_STATE: kept} if kept else {})

    def act(self, inputs: Tree, deterministic: bool = False) -> dict[str, Any]:
        seen = self._raw.observation_entries(inputs["observation"])
        rows = next(iter(seen.values())).shape[:1]
        entries = TensorDict({k: v.to(self._dtypes[k]) for k, v in seen.items()}, rows)
        if self._raw.spaces.masked:
            entries.set((*self._raw.root, "action_mask"), inputs["action_mask"])
        states = {}
        for index, step in enumerate(self._steps):
            entries, state = step(entries, inputs.get(_STATE, {}).get(str(index), {}))
            if state:
                states[str(index)] = state

        own = {name: value for name, value in inputs.items() if name != _STATE}
        acted = self._acting[0].act(own | self._outer.read(entries), deterministic)
        following = acted.get("next", {}) | ({_STATE: states} if states else {})
        action = self._to_raw(TensorDict(self._outer.action_entries(acted["action"]), rows))
        return {"action": action, "next": following} if following else {"action": action}

    def _to_raw(self, entries: TensorDictBase) -> Tree:
        for step in self.action_steps:
            entries = step(entries)
        return self._raw.action_from(entries)
