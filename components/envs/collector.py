"""Collection without the cost of a TensorDict per step."""

import copy
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase, unravel_key
from torch import Tensor
from torchrl.collectors import BaseCollector, Collector
from torchrl.envs import EnvBase, ExplorationType

from truestep.components.envs.batched import DONE_KEYS, BatchedEnv, NotRestored
from truestep.components.envs.spaces import Tree
from truestep.components.errors import SetupError


def make_collector(
    env: EnvBase, policy: Any, frames_per_batch: int, *, deterministic: bool = False
) -> BaseCollector:
    """A `LeanCollector` where it applies, and TorchRL's `Collector` for everything else."""
    if isinstance(env, BatchedEnv) and getattr(policy, "can_act", False):
        return LeanCollector(env, policy, frames_per_batch, deterministic=deterministic)
    if initial_state(policy, 1):
        raise SetupError(
            "the policy has an initial_state, which only a LeanCollector carries from step to "
            "step. That needs Truestep's own environments, without transforms."
        )
    _refuse_state_that_never_arrives(env, policy)
    return Collector(
        env,
        policy,
        frames_per_batch=frames_per_batch,
        exploration_type=ExplorationType.DETERMINISTIC if deterministic else ExplorationType.RANDOM,
        auto_register_policy_transforms=False,
    )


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

    It serves only a `BatchedEnv` without transforms, and a policy with `act` (one step, on nested
    dicts) and `complete` (what can be added to the whole batch at once, such as log-probabilities).
    State that `act` returns under "next" is an input of the following step, until the episode ends.
    """

    def __init__(
        self, env: BatchedEnv, policy: Any, frames_per_batch: int, *, deterministic: bool = False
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
        self._current: dict[str, Any] | None = None
        self._trajectory_ids = torch.arange(self._num_envs, device=env.device)

    def iterator(self) -> Iterator[TensorDictBase]:
        while True:
            yield self.rollout()

    @torch.no_grad()
    def rollout(self) -> TensorDictBase:
        env, steps = self.env, self.frames_per_batch // self._num_envs
        blank = initial_state(self.policy, self._num_envs)
        current = _merge(env.restart(), blank) if self._current is None else self._current
        stored: dict[str, Any] = {}
        columns: list[Tensor] = []
        for step in range(steps):
            acted = self.policy.act(current, self._deterministic)
            state = acted.pop("next", {})
            if state.keys() != blank.keys():
                raise SetupError(
                    f"the policy returns the state {list(state)} under 'next', but its "
                    f"initial_state has {list(blank)}"
                )
            following = _merge(env.advance(acted), state)
            frame = {**_merge(current, acted), "next": following}
            if not columns:
                stored = _allocate(frame, steps)
                columns = _tensors(stored)
            # Views made ahead for all steps would live long enough to set off full GC passes.
            torch._foreach_copy_([column.select(1, step) for column in columns], _tensors(frame))
            done = following["done"]
            if done.any():
                current = _merge(env.restart(done[:, 0]), _where(done, blank, state))
            else:
                current = _like(current, following)
        self._current = current

        done = stored["next"]["done"]
        stored |= {key: torch.zeros_like(done) for key in DONE_KEYS}
        stored["collector"] = {"traj_ids": self._number_trajectories(done[..., 0])}
        self.policy.complete(stored)
        batch = env.as_tensordict(stored, (self._num_envs, steps))
        return batch.refine_names(None, "time")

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
            simulators=None, trajectory_ids=self._trajectory_ids.clone()
        )
        if self._current is not None:
            state["simulators"] = self.env.save_simulators()
            remembered = _like(initial_state(self.policy, self._num_envs), self._current)
            state["policy_state"] = copy.deepcopy(remembered)
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on in mid-episode, or raise `NotRestored`."""
        self._current = None
        if state_dict["simulators"] is not None:
            remembered = state_dict.get("policy_state", {})
            if remembered.keys() != initial_state(self.policy, self._num_envs).keys():
                raise NotRestored("the policy keeps other state than the saved one")
            observations = self.env.restore_simulators(state_dict["simulators"])
            self._current = _on_device(_merge(observations, remembered), self.env.device)
            self._trajectory_ids = state_dict["trajectory_ids"].to(self.env.device, copy=True)

    def update_policy_weights_(self, *args: Any, **kwargs: Any) -> None:
        """Nothing to do: this collector acts with the very policy that is trained."""

    def shutdown(
        self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True
    ) -> None:
        if close_env and not self.env.is_closed:
            self.env.close()


def _tensors(tree: Mapping[str, Any]) -> list[Tensor]:
    found = []
    for value in tree.values():
        if isinstance(value, dict):
            found += _tensors(value)
        else:
            found.append(value)
    return found


def _allocate(frame: Tree, steps: int) -> Tree:
    if isinstance(frame, dict):
        return {key: _allocate(value, steps) for key, value in frame.items()}
    return frame.new_empty(len(frame), steps, *frame.shape[1:])


def _merge(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """Join two sets of entries, which may share the key of an agent group."""
    if not second:
        return first
    return first | {k: first[k] | v if k in first else v for k, v in second.items()}


def _like(template: Tree, tree: Tree) -> Tree:
    """The entries of `tree` that `template` has too."""
    if isinstance(template, dict):
        return {key: _like(value, tree[key]) for key, value in template.items()}
    return tree


def _where(done: Tensor, blank: Tree, state: Tree) -> Tree:
    if isinstance(blank, dict):
        return {key: _where(done, value, state[key]) for key, value in blank.items()}
    return torch.where(done.view(-1, *[1] * (blank.dim() - 1)), blank, state)


def _on_device(tree: Tree, device: torch.device) -> Tree:
    if isinstance(tree, dict):
        return {key: _on_device(value, device) for key, value in tree.items()}
    return tree.to(device)
