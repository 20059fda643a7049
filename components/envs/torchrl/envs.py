"""Any TorchRL environment, with its transforms, in the layout that the recipes read."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from tensordict import TensorDictBase, is_non_tensor
from torch import Tensor
from torchrl.data import Unbounded
from torchrl.envs import EnvBase, GymWrapper, StepCounter, VecGymEnvTransform, VmasWrapper

from truestep.components.envs import trees
from truestep.components.envs.batched import DONE_KEYS, BatchedEnv
from truestep.components.envs.info import FinalInfo, InfoSums
from truestep.components.envs.spaces import LARGE, Tree
from truestep.components.envs.torchrl.layout import (
    BOOKKEEPING,
    Layout,
    as_key,
    group_names,
    numeric_keys,
)
from truestep.components.envs.torchrl.state import EpisodeState
from truestep.components.envs.torchrl.transforms import EnvTransforms
from truestep.components.errors import EnvError, SetupError, TruestepError


class TorchRLEnvs(BatchedEnv):
    """TorchRL environments, stepped together. Their transforms share one set of statistics.

    Args:
        envs: Copies without a batch size, or one environment that is a batch itself.
        device: Of the tensors that this gives. The environments stay where they are.
        name: What error messages call the environment.
        action_masks: Whether Truestep's actors obey an "action_mask".
        state: Whether to pass on a team's "state", if there is one at the root.
        keep_large_floats: As in `GymEnvs`.

    Attributes:
        transforms: Those of the environments.
        unread: The entries that Truestep's networks do not read, since there is an "observation".
    """

    def __init__(
        self,
        envs: Sequence[EnvBase],
        *,
        device: torch.device | str = "cpu",
        name: str = "the environment",
        action_masks: bool = True,
        state: bool = True,
        keep_large_floats: bool = False,
    ) -> None:
        first = envs[0]
        transforms = EnvTransforms(envs)
        layouts = {group: Layout(first, group) for group in group_names(first)}
        _require_usable(first, layouts, transforms, name)
        if not action_masks:
            for layout in layouts.values():
                layout.ignore_mask()
        seen = first.full_observation_spec_unbatched
        has_state = state and "state" in seen and not layouts.keys() & {"", "state"}
        for layout in layouts.values():
            wide = keep_large_floats and _is_too_large_to_round(first, layout)
            flat = _flat_space(seen["state"]) if has_state else None
            layout.spaces = replace(layout.spaces, float64=wide, state=flat)
        count = len(envs) * first.batch_size.numel()
        groups = {group: layout.spaces for group, layout in layouts.items()}
        super().__init__(groups, count, device, time_limit_under(transforms))
        self.transforms, self._envs, self._layouts, self._name = (
            transforms,
            list(envs),
            layouts,
            name,
        )
        self._has_state = has_state
        # What a transform has made the observation of is read, although it is still there.
        used = {as_key(key)[-1] for step in transforms.chain for key in _joined_by(step)}
        self.unread = [x for layout in layouts.values() for x in layout.unread if x not in used]
        if "" not in layouts:
            given = dict.fromkeys(key[0] for key in numeric_keys(seen))
            self.unread += [x for x in given if x not in {*layouts, *BOOKKEEPING, *used, "state"}]
        self._is_batch = len(first.batch_size) == 1
        self._add_specs(first)
        self._current: list[TensorDictBase] = []
        self._episodes = EpisodeState(envs)
        self.classes = self._episodes.classes
        self._info, self._steps = InfoSums(), [0]

    def _add_specs(self, env: EnvBase) -> None:
        """For the entries that are passed on as they are."""
        own, theirs = self.observation_spec.clone(), env.full_observation_spec_unbatched
        for layout in self._layouts.values():
            for key in ((*layout.root, *key) for key in layout.others):
                own[key] = theirs[key].expand(*self.batch_size, *theirs[key].shape).to(self.device)
            if layout.spaces.state is not None:
                own["state"] = Unbounded((*self.batch_size, *layout.spaces.state.shape))
        self.observation_spec = own.to(self.device)

    def advance(self, actions: Tree) -> dict[str, Any]:
        entries: dict[tuple[str, ...], Tensor] = {}
        for group, layout in self._layouts.items():
            entries |= layout.action_entries((actions[group] if group else actions)["action"])
        # A recurrent TorchRL actor leaves its state there, for a TensorDictPrimer to carry.
        if "next" in actions:
            entries |= {("next", *as_key(k)): v for k, v in actions["next"].items(True, True)}
        self._steps[0] += 1
        results = []
        for index, env in enumerate(self._envs):
            inputs = self._current[index].copy()
            for key, value in entries.items():
                own = value if self._is_batch else value[index]
                inputs.set(key, own.to(env.device or "cpu", copy=True))
            with self._faults("step", index):
                stepped = env.step(inputs)
                self._current[index] = env.step_mdp(stepped)
            results.append(stepped.get("next"))
        return self._outcome(self._joined(results))

    def restart(self, finished: Tensor | None = None) -> dict[str, Any]:
        if finished is None or not self._current:
            self._current = [self._reset_one(index) for index in range(len(self._envs))]
        elif self._is_batch:
            env, inputs = self._envs[0], self._current[0].copy()
            inputs.set("_reset", finished.to(env.device or "cpu").view_as(inputs.get("done")))
            with self._faults("reset", 0):
                self._current[0] = env.reset(inputs, select_reset_only=True)
        else:
            for index in finished.nonzero().flatten().tolist():
                self._current[index] = self._reset_one(index)
        return self._checked(self._observations(self._joined(self._current)))

    def _reset_one(self, index: int) -> TensorDictBase:
        with self._faults("reset", index):
            return self._envs[index].reset()

    def _joined(self, parts: list[TensorDictBase]) -> TensorDictBase:
        """As one batch of new tensors, since an environment may write into its own again."""
        if self._is_batch:
            return parts[0].clone().to(self.device)
        keys = [key for key in parts[0].keys(True, True) if all(key in part for part in parts)]
        return torch.stack([part.select(*keys) for part in parts]).to(self.device)

    def _observations(self, entries: TensorDictBase) -> dict[str, Any]:
        seen = {group: layout.read(entries) for group, layout in self._layouts.items()}
        if self._has_state and self._gives_state:
            state = entries.get("state")
            parts = [state] if isinstance(state, Tensor) else state.values(True, True)
            flat = [part.reshape(len(entries), -1).to(torch.get_default_dtype()) for part in parts]
            return {**seen, "state": torch.cat(flat, -1)}
        return seen.get("", seen)

    def _outcome(self, entries: TensorDictBase) -> dict[str, Any]:
        outcome = self._observations(entries)
        for group, layout in self._layouts.items():
            shape = (*self.batch_size, *layout.agent_shape, 1)
            reward = entries.get((*layout.root, "reward")).to(torch.get_default_dtype())
            (outcome[group] if group else outcome)["reward"] = reward.reshape(shape)
            self._add_info(group, entries.get((*layout.root, "info"), None))
        done, terminated = (entries.get(key).reshape(-1, 1) for key in DONE_KEYS[:2])
        truncated = entries.get("truncated", done & ~terminated).reshape(-1, 1)
        flags = {"done": done, "terminated": terminated, "truncated": truncated}
        add_final_info(self._final_info, entries, self.groups)
        return self._checked(outcome) | flags

    def _checked(self, tree: dict[str, Any]) -> dict[str, Any]:
        for own in (tree[group] if group else tree for group in self.groups):
            for name in own.keys() & {"observation", "reward"}:
                if not all(value.isfinite().all() for value in trees.leaves({name: own[name]})):
                    raise EnvError(
                        f"{self._name}, step {self._steps[0]}: the {name} contains NaN or "
                        "infinity, from the environment or from one of its transforms"
                    )
        return tree

    def _add_info(self, group: str, info: TensorDictBase | None) -> None:
        if info is not None:
            add_tensordict(self._info, f"{group}/info".lstrip("/"), info)

    @contextmanager
    def _faults(self, method: str, index: int) -> Iterator[None]:
        try:
            yield
        except TruestepError:
            raise
        except Exception as error:
            name = self._name if self._is_batch else f"{self._name} (copy {index})"
            cause = f"{method} raised {type(error).__name__}: {error}"
            raise EnvError(f"{name}, step {self._steps[0]}: {cause}") from error

    def pop_info(self) -> dict[str, tuple[float, float]]:
        if isinstance(self.transforms.base, BatchedEnv):
            self._info.merge(self.transforms.base.pop_info())
        return self._info.pop()

    def pop_final_info(self) -> FinalInfo:
        base, own = self.transforms.base, super().pop_final_info()
        return base.pop_final_info() if isinstance(base, BatchedEnv) else own

    def frame(self) -> np.ndarray[Any, Any]:
        return picture_under(self.transforms.base, self._name)

    def save_simulators(self) -> Any:
        return self._episodes.save(self._current) | {"steps": self._steps[0]}

    def restore_simulators(self, state: Any) -> dict[str, Any]:
        statistics = self.transforms.state_dict()
        try:
            self._current = self._episodes.restore(state)
        finally:
            self.transforms.load_state_dict(statistics)  # Restoring resets, which they would count.
        self._steps[0] = state["steps"]
        return self._observations(self._joined(self._current))

    def _set_seed(self, seed: int | None) -> None:
        for index, env in enumerate(self._envs):
            env.set_seed(None if seed is None else seed + index)

    def close(self, *, raise_if_closed: bool = True) -> None:
        for env in self._envs:
            env.close(raise_if_closed=False)
        super().close()


def add_tensordict(sums: InfoSums, prefix: str, info: TensorDictBase) -> None:
    """Add the info of a batch of steps."""
    for name, values in info.items():
        if isinstance(values, Tensor):
            sums.add_rows(f"{prefix}/{name}", values.flatten(0, info.dim() - 1).numpy(force=True))
        elif isinstance(values, TensorDictBase) and not is_non_tensor(values):
            add_tensordict(sums, f"{prefix}/{name}", values)
        else:
            sums.add_rows(f"{prefix}/{name}", [None])


def add_final_info(final: FinalInfo, following: TensorDictBase, groups: Iterable[str]) -> None:
    """Add the episodes that end in what a batch of `[envs]` or `[envs, steps]` has under "next"."""
    infos = {name: following.get((name, "info") if name else "info", None) for name in groups}
    if all(info is None for info in infos.values()):
        return
    ends = following.get("done").reshape(*following.shape, -1).any(-1)
    for where in ends.nonzero().tolist():
        sums = InfoSums()
        for name, info in infos.items():
            if info is not None:
                add_tensordict(sums, f"{name}/info".lstrip("/"), info[tuple(where)].unsqueeze(0))
        final.add(where[0], sums.pop())


def picture_under(base: EnvBase, name: str) -> np.ndarray[Any, Any]:
    """An RGB picture of an environment that has no transforms."""
    if isinstance(base, BatchedEnv):
        return base.frame()
    if isinstance(base, VmasWrapper):
        return np.asarray(base.render(mode="rgb_array"))
    picture = base.render() if hasattr(base, "render") else None
    if picture is None:
        raise EnvError(
            f"{name} draws nothing. Give the function that makes it a render_mode argument, and "
            "pass that on to the environment."
        )
    return np.asarray(picture)


def time_limit_under(transforms: EnvTransforms) -> int | None:
    """The most steps in an episode, if that is known."""
    limits = [t.max_steps for t in transforms.chain if isinstance(t, StepCounter)]
    return min(filter(None, [*limits, _time_limit(transforms.base)]), default=None)


def _time_limit(base: Any) -> int | None:
    if isinstance(base, BatchedEnv):
        return base.time_limit
    if isinstance(base, VmasWrapper):
        return base.max_steps  # type: ignore[no-any-return]
    spec = base.spec if isinstance(base, GymWrapper) else None
    return None if spec is None else spec.max_episode_steps


def _require_usable(
    env: EnvBase, layouts: Mapping[str, Layout], transforms: EnvTransforms, name: str
) -> None:
    if len(env.batch_size) > 1:
        raise SetupError(f"{name} has the batch size {list(env.batch_size)}: give it one dimension")
    if any(isinstance(transform, VecGymEnvTransform) for transform in transforms.chain):
        raise SetupError(
            f"{name} is a Gymnasium vector env inside TorchRL's wrapper, which loses the last "
            "observation of an episode. Give the vector env itself, or one GymEnv without num_envs."
        )
    if "done" not in env.full_done_spec:
        raise SetupError(f'{name} needs a "done" at its root, which ends the episode for everyone')
    rewards = env.full_reward_spec_unbatched
    for layout in layouts.values():
        key = (*layout.root, "reward")
        if key not in rewards.keys(True) or rewards[key].shape.numel() != (
            layout.spaces.agents or 1
        ):
            raise SetupError(f"{name} must pay each agent one number, under {'/'.join(key)!r}")


def _flat_space(spec: Any) -> Box:
    parts = spec.values(True, True) if hasattr(spec, "values") else [spec]
    return Box(-np.inf, np.inf, (sum(part.shape.numel() for part in parts),))


def _joined_by(transform: Any) -> list[Any]:
    """The entries that a transform reads, if it writes an "observation"."""
    writes = any(as_key(key)[-1] == "observation" for key in transform.out_keys or ())
    return list(transform.in_keys or ()) if writes else []


def _is_too_large_to_round(env: EnvBase, layout: Layout) -> bool:
    specs = env.full_observation_spec
    keys = [key for key in layout.observed if specs[key].dtype == torch.float64]
    first = env.reset() if keys else {}
    return any(first[key].abs().max() >= LARGE for key in keys)
