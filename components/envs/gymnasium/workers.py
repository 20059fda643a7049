"""Gymnasium's two ways of stepping several environments, fitted to `Monitor`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces, vector

from truestep.components.envs.gymnasium.factory import Env

_OPTIONS: dict[str, Any] = {"copy": False, "autoreset_mode": vector.AutoresetMode.DISABLED}


class InProcess(vector.SyncVectorEnv):
    """Steps in half the overhead, since `Monitor` has made the results uniform."""

    def __init__(self, makers: Sequence[Callable[[], Env]]) -> None:
        super().__init__(makers, **_OPTIONS)

    def step(self, actions: Any) -> Any:
        steps = zip(self.envs, vector.utils.iterate(self.action_space, actions), strict=True)
        results = [env.step(action) for env, action in steps]
        observations, rewards, terminated, truncated, masks = zip(*results, strict=True)
        self._env_obs[:] = observations  # Where a reset of some finds those of the others.
        batch, info = self._join(masks)
        return batch, np.array(rewards), np.array(terminated), np.array(truncated), info

    def reset_some(self, finished: np.ndarray[Any, Any]) -> Any:
        masks: list[dict[str, Any]] = [{}] * self.num_envs
        for index in finished.nonzero()[0].tolist():
            self._env_obs[index], masks[index] = self.envs[index].reset()
        return self._join(masks)

    def _join(self, masks: Sequence[dict[str, Any]]) -> tuple[Any, dict[str, Any]]:
        space = self.single_observation_space
        batch: Any = np.array(self._env_obs) if isinstance(space, spaces.Box) else None
        if batch is None or batch.dtype != space.dtype:
            with np.errstate(over="ignore"):  # It is reported as an error later.
                batch = vector.utils.concatenate(space, self._env_obs, self._observations)
        info: dict[str, Any] = {}
        if any(masks):
            for index, mask in enumerate(masks):
                info = self._add_info(info, mask, index)
        return batch, info


class Workers(vector.AsyncVectorEnv):
    """Its processes ignore SIGTERM, so they are killed when they cannot be asked to close."""

    def __init__(self, makers: Sequence[Callable[[], Env]]) -> None:
        self.processes = []
        try:
            super().__init__(makers, shared_memory=False, context="spawn", **_OPTIONS)
        except BaseException:
            self._kill()
            raise

    def reset_some(self, finished: np.ndarray[Any, Any]) -> Any:
        return self.reset(options={"reset_mask": finished})

    def close(self, **options: Any) -> None:
        if self.closed:
            return
        healthy = all(process.is_alive() for process in self.processes)
        healthy = healthy and all(pipe is not None for pipe in self.parent_pipes)
        try:
            if healthy and self._state == vector.async_vector_env.AsyncState.DEFAULT:
                super().close()
        finally:
            self._kill()

    def _kill(self) -> None:
        for process in self.processes:
            if process.pid is not None:
                process.kill()
                process.join()
        self.closed = True
