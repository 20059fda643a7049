"""Collection without the cost of a TensorDict per step."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, unravel_key
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.collectors import BaseCollector, Collector
from torchrl.envs import EnvBase, ExplorationType

from truestep.components.envs import trees
from truestep.components.envs.batched import DONE_KEYS, BatchedEnv, NotRestored
from truestep.components.envs.reset_rows import mask_reset_rows
from truestep.components.envs.torchrl.envs import TorchRLEnvs
from truestep.components.envs.torchrl.layout import as_key
from truestep.components.envs.trees import choose_rows
from truestep.components.errors import SetupError
from truestep.components.networks.actor import GroupPolicy
from truestep.components.networks.network_call import differs_in_training, in_eval_mode
from truestep.components.policies.adapter import as_policy
from truestep.components.state.shared import ClassVariables


def eager_collector(
    env: EnvBase,
    policy: Any,
    frames_per_batch: int,
    *,
    deterministic: bool = False,
) -> BaseCollector:
    """A `LeanCollector` where it applies, and TorchRL's `Collector` for everything else."""
    if not isinstance(env, BatchedEnv) and initial_state(policy, 1):
        env = TorchRLEnvs([env], device=env.device or "cpu")
    if isinstance(env, BatchedEnv) and getattr(policy, "can_act", False):
        return LeanCollector(env, policy, frames_per_batch, deterministic=deterministic)
    if isinstance(env, BatchedEnv) and _keeps_no_state_in_the_env(policy):
        adapted = _adapted(policy, env)
        return LeanCollector(env, adapted, frames_per_batch, deterministic=deterministic)
    _refuse_state_that_never_arrives(env, policy)
    return Collector(
        env,
        policy,
        frames_per_batch=frames_per_batch,
        exploration_type=ExplorationType.DETERMINISTIC if deterministic else ExplorationType.RANDOM,
        auto_register_policy_transforms=False,
    )


def _keeps_no_state_in_the_env(policy: Any) -> bool:
    """A recurrent TorchRL module leaves its state to a `TensorDictPrimer`."""
    if isinstance(policy, GroupPolicy):
        others = [one for one in policy.policies if not getattr(one, "can_act", False)]
        return all(map(_keeps_no_state_in_the_env, others))
    if not isinstance(policy, TensorDictModuleBase):
        return False
    return not any("next" in as_key(key)[:-1] for key in policy.out_keys)


def _adapted(policy: Any, env: BatchedEnv) -> Any:
    if not isinstance(policy, GroupPolicy):
        return as_policy(policy)
    return GroupPolicy({n: as_policy(p, env.groups[n].agent_shape) for n, p in policy._items()})


def _refuse_state_that_never_arrives(env: EnvBase, policy: Any) -> None:
    carried = {*env.observation_spec.keys(True), *env.state_spec.keys(True)}
    for key in map(unravel_key, getattr(policy, "out_keys", ())):
        is_state = isinstance(key, tuple) and "next" in key[:-1]
        if is_state and (key[0] != "next" or unravel_key(key[1:]) not in carried):
            raise SetupError(
                f"the policy writes {key!r}, which nothing would carry to the next step or clear "
                "when an episode ends. Subclass Policy and give it an initial_state, or add a "
                "TensorDictPrimer to the environment."
            )


def initial_state(policy: Any, num_envs: int) -> dict[str, Any]:
    """What the policy remembers when an episode begins. Most remember nothing."""
    return dict(policy.initial_state(num_envs)) if hasattr(policy, "initial_state") else {}


class LeanCollector(BaseCollector):
    """Yields the same `[envs, steps]` batches as TorchRL's `Collector`, without end.

    It serves a `BatchedEnv`, and a policy with `act` (one step, on nested
    dicts) and `complete` (what can be added to the whole batch at once, such as log-probabilities).
    State that `act` returns under "next" is an input of the following step, until the episode ends.
    """

    def __init__(
        self,
        env: BatchedEnv,
        policy: Any,
        frames_per_batch: int,
        *,
        deterministic: bool = False,
    ) -> None:
        super().__init__()
        self.env, self.policy = env, policy
        self._num_envs = env.batch_size[0]
        if frames_per_batch < 1 or frames_per_batch % self._num_envs:
            raise SetupError(
                f"frames_per_batch ({frames_per_batch}) must be a positive multiple of the number "
                f"of environments ({self._num_envs})"
            )
        self.requested_frames_per_batch = self.frames_per_batch = frames_per_batch
        self.total_frames = -1
        self.trajs_per_batch = None
        self._deterministic = deterministic
        self._variables = ClassVariables(env.classes)
        self._training_layers = [
            layer for layer in getattr(policy, "modules", list)() if differs_in_training(layer)
        ]
        self._current: dict[str, Any] | None = None
        self._trajectory_ids = torch.arange(self._num_envs, device=env.device)

    def iterator(self) -> Iterator[TensorDictBase]:
        while True:
            yield self.rollout()

    @torch.no_grad()
    def rollout(self) -> TensorDictBase:
        env, steps = self.env, self.frames_per_batch // self._num_envs
        with in_eval_mode(self._training_layers):
            stored = self._play(steps)
        done = stored["next"]["done"]
        stored |= {key: torch.zeros_like(done) for key in DONE_KEYS}
        stored["collector"] = {"traj_ids": self._number_trajectories(done[..., 0])}
        self.policy.complete(stored)
        batch = env.as_tensordict(stored, (self._num_envs, steps))
        return mask_reset_rows(batch).refine_names(None, "time")

    def _play(self, steps: int) -> dict[str, Any]:
        """The entries of the next steps, as `[envs, steps, ...]` tensors."""
        form, blank = stepping_for(self.env), initial_state(self.policy, self._num_envs)
        act = self._acting(steps)
        if self._current is None:
            current = trees.merge(form.restart(), form.from_tensors(blank))
        else:
            current = form.from_tensors(self._current)
        stored: dict[str, Any] = {}
        columns: list[Any] = []
        step = 0
        while step < steps:
            taken = self._take_several(current, stored, step) if step else None
            if taken is None:
                acted = form.from_tensors(act(form.to_tensors(current)))
                state = acted.pop("next", {})
                if state.keys() != blank.keys():
                    raise SetupError(
                        f"the policy returns the state {list(state)} under 'next', but its "
                        f"initial_state has {list(blank)}"
                    )
                taken = 1, trees.merge(form.advance(acted), state)
                frame = {**trees.merge(current, acted), "next": taken[1]}
                if step == 0:
                    stored = trees.mapped(partial(form.allocate, steps=steps), frame)
                    columns = trees.leaves(stored)
                form.write(columns, step, trees.leaves(frame))
            step, following = step + taken[0], taken[1]
            done = following["done"]
            if not done.any():
                current = trees.like(current, following)
                continue
            current = form.restart(done[:, 0])
            if blank:
                state = form.to_tensors(trees.like(blank, following))
                kept = choose_rows(torch.as_tensor(done)[:, 0], blank, state)
                current = trees.merge(current, form.from_tensors(kept))
        self._current = form.to_tensors(current)
        return form.to_tensors(stored)

    def _take_several(
        self, current: dict[str, Any], stored: dict[str, Any], step: int
    ) -> tuple[int, dict[str, Any]] | None:
        """A subclass may take and store some steps at once. It gives their number, and the last
        one's "next", whose finished environments it leaves to be reset.
        """
        return None

    def _acting(self, steps: int) -> Callable[[dict[str, Any]], dict[str, Any]]:
        """What acts in the next `steps` steps."""
        return lambda inputs: self.policy.act(inputs, self._deterministic)

    def _number_trajectories(self, done: Tensor) -> Tensor:
        """Number episodes in the order in which they begin, as TorchRL does."""
        fresh = done.T.flatten().cumsum(0).view(done.T.shape).T + self._trajectory_ids.max()
        ids = torch.cat([self._trajectory_ids[:, None], fresh * done], 1).cummax(1).values
        self._trajectory_ids = ids[:, -1]
        return ids[:, :-1].contiguous()

    def reset(self) -> None:
        """Begin the next batch with fresh episodes."""
        self._current = None

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        self.reset()
        return int(self.env.set_seed(seed, static_seed))

    def state_dict(self) -> OrderedDict[str, Any]:
        state: OrderedDict[str, Any] = OrderedDict(
            simulators=None,
            trajectory_ids=self._trajectory_ids.clone(),
            variables=self._variables.state_dict(),
        )
        if self._current is not None:
            state["simulators"] = self.env.save_simulators()
            remembered = trees.like(initial_state(self.policy, self._num_envs), self._current)
            state["policy_state"] = copy.deepcopy(remembered)
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume in mid-episode, or raise `NotRestored`."""
        try:
            self._restore_episodes(state_dict)
        finally:
            self.load_variables(state_dict)

    def load_variables(self, state_dict: Mapping[str, Any]) -> None:
        """Restore only what the environments' classes keep, which fresh episodes need too."""
        self._variables.load_state_dict(state_dict.get("variables", {}))

    def _restore_episodes(self, state_dict: Mapping[str, Any]) -> None:
        self._current = None
        if state_dict["simulators"] is not None:
            remembered = state_dict.get("policy_state", {})
            if remembered.keys() != initial_state(self.policy, self._num_envs).keys():
                raise NotRestored("the policy keeps other state than the saved one")
            observations = self.env.restore_simulators(state_dict["simulators"])
            self._current = trees.mapped(
                lambda x: x.to(self.env.device), trees.merge(observations, remembered)
            )
            self._trajectory_ids = state_dict["trajectory_ids"].to(self.env.device, copy=True)

    def update_policy_weights_(self, *args: Any, **kwargs: Any) -> None:
        """Nothing to do: this collector acts with the very policy that is trained."""

    def shutdown(
        self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True
    ) -> None:
        if close_env and not self.env.is_closed:
            self.env.close()


class InTensors:
    """Steps an environment, and converts between its form and the policy's."""

    def __init__(self, env: Any) -> None:
        self.advance, self.restart = env.advance, env.restart

    def to_tensors(self, tree: dict[str, Any]) -> dict[str, Any]:
        return tree

    def from_tensors(self, tree: dict[str, Any]) -> dict[str, Any]:
        return tree

    def allocate(self, value: Any, steps: int) -> Any:
        return value.new_empty(len(value), steps, *value.shape[1:])

    def write(self, columns: list[Any], step: int, values: list[Any]) -> None:
        # Views made ahead for all steps would live long enough to set off full GC passes.
        torch._foreach_copy_([column.select(1, step) for column in columns], values)


class InArrays(InTensors):
    """For an environment of NumPy's, since a call of torch costs several times one of NumPy."""

    def __init__(self, env: Any) -> None:
        self.advance, self.restart = env.advance_arrays, env.restart_arrays

    def to_tensors(self, tree: dict[str, Any]) -> dict[str, Any]:
        return trees.mapped(_as_tensor, tree)

    def from_tensors(self, tree: dict[str, Any]) -> dict[str, Any]:
        return trees.mapped(_as_array, tree)

    def allocate(self, value: Any, steps: int) -> Any:
        if isinstance(value, Tensor):
            return super().allocate(value, steps)
        return np.empty((len(value), steps, *value.shape[1:]), value.dtype)

    def write(self, columns: list[Any], step: int, values: list[Any]) -> None:
        for column, value in zip(columns, values, strict=True):
            column[:, step] = value


def _as_array(tensor: Tensor) -> Any:
    return tensor if tensor.dtype is torch.bfloat16 else tensor.numpy()  # NumPy lacks that type.


def _as_tensor(value: Any) -> Tensor:
    return torch.from_numpy(value) if type(value) is np.ndarray else value


def stepping_for(env: BatchedEnv) -> InTensors:
    return InArrays(env) if env.steps_arrays else InTensors(env)
