"""A ready-made Gymnasium `VectorEnv`, in any of its three autoreset modes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from torchrl import data

from truestep.components.envs import trees
from truestep.components.envs.batched import NotRestored
from truestep.components.envs.gymnasium.array_envs import Array, ArrayEnvs, in_numpy
from truestep.components.envs.gymnasium.factory import layers
from truestep.components.envs.gymnasium.state import is_description
from truestep.components.envs.info import InfoSums, sums_of
from truestep.components.envs.reset_rows import RESETTING
from truestep.components.envs.spaces import (
    Spaces,
    Tree,
    is_too_large_to_round,
    lookup,
    mask_size,
    nest,
    readable_part,
)
from truestep.components.errors import EnvError, SetupError
from truestep.components.state.snapshots import StateKeeper, describe


class GymVectorEnv(ArrayEnvs):
    """A Gymnasium `VectorEnv`, whose `("next", "observation")` is always the true successor.

    If it resets a member on the step after an episode's end, that step is no transition. A
    collected batch rules it out by `("collector", "mask")`.

    Args:
        vector: It must declare its `autoreset_mode` in its metadata.
        seed: For its first reset.
        name: What error messages call the environment.
        action_masks: Whether to pass on an `action_mask` from the info or the observation.
        keep_large_floats: As in `GymEnvs`.
    """

    def __init__(
        self,
        vector: VectorEnv[Any, Any, Any],
        *,
        seed: int = 0,
        device: torch.device | str = "cpu",
        name: str = "the environment",
        action_masks: bool = True,
        keep_large_floats: bool = False,
    ) -> None:
        self._vector, self._name, self._first_index, self._steps = vector, name, 0, [0]
        self._mode = _mode_of(vector, name)
        self._keeper = StateKeeper({type(vector).__name__: vector}, ignore=is_description)
        self._mask_size = mask_size(vector.single_action_space) if action_masks else 0
        first = self._call("reset", seed=seed)
        masked = self._mask_size > 0 and _mask_in(*first) is not None
        observation_space = readable_part(vector.single_observation_space)
        wide = keep_large_floats and is_too_large_to_round(observation_space, first[0])
        agent = Spaces(observation_space, vector.single_action_space, masked, float64=wide)
        # Its spec may give the id's limit where it was made with another.
        super().__init__(agent, vector.num_envs, device, time_limit=None)
        members = vector.unwrapped.envs[:1] if isinstance(vector.unwrapped, SyncVectorEnv) else []
        self.classes = [
            type(x) for x in (*layers(vector), *(y for x in members for y in layers(x)))
        ]
        if self._mode is AutoresetMode.NEXT_STEP:
            specs = self.observation_spec.clone()
            specs[RESETTING] = data.Binary(1, (vector.num_envs, 1), dtype=torch.bool)
            self.observation_spec = specs
        self._reward_dtype = in_numpy(torch.get_default_dtype())
        self._nobody = np.zeros((vector.num_envs, 1), bool)
        self._info, self._next_seed = InfoSums(), [seed]
        self._current: dict[str, Any] = {}

    def advance_arrays(self, actions: Tree) -> dict[str, Any]:
        self._steps[0] += 1
        observation, reward, terminated, truncated, info = self._call(
            "step", self._to_send(actions)
        )
        terminated, truncated = (np.array(x, bool)[:, None] for x in (terminated, truncated))
        done = terminated | truncated
        reward = np.array(reward, self._reward_dtype).reshape(done.shape)
        if not np.isfinite(reward).all():
            raise self._fault(f"the reward is {reward[~np.isfinite(reward)][0]}")
        following = seen = self._read(observation, info, over=done)
        is_step = ~self._current.get(RESETTING, self._nobody)
        if done.any():
            last = info.get("final_info", {}) if self._mode is AutoresetMode.SAME_STEP else info
            for member in np.flatnonzero(done & is_step).tolist():
                self._final_info.add(member, sums_of(_of_member(last, member, len(done))))

        if self._mode is AutoresetMode.NEXT_STEP:
            # A step that only resets ends an episode of its own, so that a policy forgets it.
            following, seen = seen | {RESETTING: self._nobody}, seen | {RESETTING: done}
            done, truncated = done | ~is_step, truncated | ~is_step
        elif self._mode is AutoresetMode.SAME_STEP and done.any():
            following = self._with_final_observations(seen, info, done[:, 0])
            self._add_info("info", info.get("final_info", {}), done[:, 0])
            is_step = ~done  # Their info is that of the reset.
        if info:
            self._add_info("info", info, is_step[:, 0])
        self._current.update(seen)
        flags = {"done": done, "terminated": terminated, "truncated": truncated}
        return {**following, "reward": reward, **flags}

    def restart_arrays(self, finished: Array | None = None) -> dict[str, Any]:
        if finished is None:
            seed = self._next_seed.pop() if self._next_seed else None
            observation, info = self._call("reset", seed=seed)
            self._current.update(self._read(observation, info, over=self._nobody))
            if self._mode is AutoresetMode.NEXT_STEP:
                self._current[RESETTING] = self._nobody
        elif self._mode is AutoresetMode.DISABLED:
            self._reset_some(finished)
        return dict(self._current)

    def _reset_some(self, finished: Array) -> None:
        observation, info = self._call("reset", options={"reset_mask": finished.copy()})
        seen = self._read(observation, info, over=~finished[:, None])
        before, after = (trees.leaves({"": x["observation"]}) for x in (self._current, seen))
        pairs = zip(before, after, strict=True)
        if not all(np.array_equal(old[~finished], new[~finished]) for old, new in pairs):
            raise self._fault("reset ignored options['reset_mask'], and changed running members")
        if self.spaces.masked:
            old = self._current["action_mask"]
            seen["action_mask"] = np.where(finished[:, None], seen["action_mask"], old)
        self._current.update(seen)

    def _read(self, observation: Any, info: Mapping[str, Any], over: Array) -> dict[str, Any]:
        """The observations and their masks. Members that are `over` need no mask."""
        try:
            seen = {"observation": self._stored(observation)}
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            cause = f"an observation is not NumPy's form of {self.spaces.observation}: {error}"
            raise self._fault(cause) from error
        if self.spaces.masked:
            mask = _mask_in(observation, info)
            shape = (len(over), self._mask_size)
            flags = np.zeros(shape, bool) if mask is None else np.asarray(mask) != 0
            if flags.size != np.prod(shape):
                raise self._fault(f"action_mask must be an array of the shape {shape}")
            is_empty = ~flags.reshape(shape).any(1, keepdims=True)
            if (is_empty & ~over).any():
                raise self._fault("action_mask allows no action, although the episode is not over")
            seen["action_mask"] = flags.reshape(shape) | is_empty
        return seen

    def _with_final_observations(
        self, seen: dict[str, Any], info: Mapping[str, Any], done: Array
    ) -> dict[str, Any]:
        if "final_obs" not in info:
            raise self._fault("an episode ended, but info has no final_obs, which SAME_STEP needs")
        arrays = []
        for leaf in self._observation_leaves:
            array = lookup(seen["observation"], leaf.key).copy()
            array[done] = [lookup(info["final_obs"][i], leaf.path) for i in done.nonzero()[0]]
            self._check_values(leaf, array, array.dtype)
            arrays.append(array)
        final = {"observation": nest(self._observation_leaves, arrays)}
        if self.spaces.masked:
            final["action_mask"] = flags = seen["action_mask"].copy()
            last = _mask_in(final["observation"], info.get("final_info", {}))
            flags[done] = True if last is None else np.asarray(last).reshape(flags.shape)[done] != 0
            flags |= ~flags.any(1, keepdims=True)
        return final

    def _add_info(self, prefix: str, info: Mapping[str, Any], members: Array) -> None:
        for name, values in info.items():
            is_flag = name.startswith("_") and name[1:] in info
            if is_flag or name in ("action_mask", "final_obs", "final_info"):
                continue
            present = members & info.get(f"_{name}", True)
            if isinstance(values, Mapping):
                self._add_info(f"{prefix}/{name}", values, present)
            elif isinstance(values, np.ndarray) and values.shape[:1] == present.shape:
                rows = values[present]
                self._info.add_rows(
                    f"{prefix}/{name}", rows.tolist() if rows.dtype.hasobject else rows
                )
            else:  # One value for the whole batch.
                self._info.add(prefix, {name: values})

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        try:
            return getattr(self._vector, method)(*arguments, **options)
        except Exception as error:
            raise self._fault(f"{method} raised {type(error).__name__}: {error}") from error

    def _fault(self, cause: str) -> EnvError:
        return EnvError(f"{self._name}, step {self._steps[0]}: {cause}")

    def pop_info(self) -> dict[str, tuple[float, float]]:
        return self._info.pop()

    def frame(self) -> Array:
        frames = self._vector.render() if self._vector.render_mode == "rgb_array" else None
        if not frames:
            raise EnvError(f"{self._name} draws nothing: give it a render_mode argument to pass on")
        return np.asarray(frames[0])

    def save_simulators(self) -> Any:
        return {
            "attributes": self._keeper.save(),
            "observations": trees.mapped(torch.tensor, self._current),
            "steps": self._steps[0],
        }

    def restore_simulators(self, state: Any) -> dict[str, Any]:
        observations = trees.mapped(lambda x: x.cpu().numpy().copy(), state["observations"])
        if len(trees.leaves(observations)[0]) != self.batch_size[0]:
            raise NotRestored("their number has changed")
        missed = [record for record in state["attributes"] if record["kind"] == "hidden"]
        missed = missed or self._keeper.restore(state["attributes"])
        if missed:
            raise NotRestored(f"out of reach is {describe(missed[0])}")
        self._steps[0] = state["steps"]
        self._next_seed.clear()
        self._current.update(observations)
        return trees.mapped(self._tensor, self._current)

    def _set_seed(self, seed: int | None) -> None:
        self._next_seed[:] = [] if seed is None else [seed]

    def close(self, *, raise_if_closed: bool = True) -> None:
        self._vector.close()
        super().close()


def _mode_of(vector: VectorEnv[Any, Any, Any], name: str) -> AutoresetMode:
    if "autoreset_mode" not in vector.metadata:
        raise SetupError(
            f"{name} does not say when it resets. Set its metadata['autoreset_mode'] to one of "
            "gymnasium.vector.AutoresetMode."
        )
    mode = AutoresetMode(vector.metadata["autoreset_mode"])
    # These two reset a member when asked, and then skip the step that would only have reset it.
    if mode is AutoresetMode.NEXT_STEP and type(vector) in (SyncVectorEnv, AsyncVectorEnv):
        return AutoresetMode.DISABLED
    return mode


def _mask_in(observation: Any, info: Mapping[str, Any]) -> Any:
    if isinstance(observation, Mapping) and "action_mask" in observation:
        return observation["action_mask"]
    return info.get("action_mask")


def _of_member(info: Mapping[str, Any], member: int, members: int) -> dict[str, Any]:
    own: dict[str, Any] = {}
    for name, values in info.items():
        is_flag = name.startswith("_") and name[1:] in info
        if is_flag or (f"_{name}" in info and not info[f"_{name}"][member]):
            continue
        if isinstance(values, Mapping):
            own[name] = _of_member(values, member, members)
        else:
            is_batch = isinstance(values, np.ndarray) and values.shape[:1] == (members,)
            own[name] = values[member] if is_batch else values
    return own
