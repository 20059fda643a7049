"""The transforms of a TorchRL environment, however deep in a batch or a collector they lie."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torchrl.envs import (
    Compose,
    EnvBase,
    ParallelEnv,
    SerialEnv,
    Transform,
    TransformedEnv,
    VecNormV2,
)

from truestep.components import torchrl_internals
from truestep.components.envs.torchrl.transform_statistics import SharedStatistics, Workers
from truestep.components.errors import SetupError
from truestep.components.ranks import Ranks


def each_transform(transform: Transform) -> Iterator[Transform]:
    if isinstance(transform, Compose):
        for member in transform:
            yield from each_transform(member)
    else:
        yield transform


class EnvTransforms:
    """The transforms of the copies of an environment. Making this gives them the same statistics.

    It is a stateful part, whose state fits any number of copies. It is false if there are none.

    Attributes:
        outer: The first copy, with its transforms.
        base: The environment under all of them.
        chain: The transforms from `base` to `outer`.
    """

    def __init__(self, copies: Sequence[EnvBase]) -> None:
        self.outer = copies[0]
        self.chain: list[Transform] = []
        self._layers: list[SharedStatistics] = []
        envs, workers = list(copies), list[Workers]()
        while isinstance(envs[0], TransformedEnv | SerialEnv | ParallelEnv):
            if isinstance(envs[0], SerialEnv):
                envs = [member for env in envs for member in torchrl_internals.members_of(env)]
            elif isinstance(envs[0], ParallelEnv):
                # One more copy, which is never stepped, stands in for those in the workers.
                workers, envs = list(envs), [_started(envs[0])]
            else:
                self._add_layer(envs, workers)
                envs, workers = [env.base_env for env in envs], []
        self.base = envs[0]

    def _add_layer(self, envs: list[Any], workers: list[Any]) -> None:
        for env in envs:
            env.fake_tensordict()  # Some transforms make their buffers with the specs.
        members = list(each_transform(envs[0].transform))
        if any(isinstance(t, VecNormV2) and not t.initialized for t in members):
            for env in envs:
                env.reset()  # Only now does it make room for its statistics.
        self.chain[:0] = members
        copies = [env.transform for env in envs]
        self._layers.append(SharedStatistics(copies, len(envs[0].batch_size), workers))
        # A transform holds its environment only weakly.
        self._innermost = envs[0]

    def __bool__(self) -> bool:
        return bool(self.chain)

    def share_with(self, collector: Any) -> None:
        """Include the environments in the processes of one of TorchRL's collectors."""
        for layer in self._layers:
            layer.workers.append(_CollectorWorkers(collector))
        self.load_state_dict(self.state_dict())

    def join(self, ranks: Ranks) -> None:
        """Join the running statistics of all copies. Every rank must call it."""
        for layer in self._layers:
            layer.join(ranks)

    def freeze(self) -> None:
        for layer in self._layers:
            layer.freeze()

    def require_alike(self) -> None:
        """Evaluation and the export get the first copy's state, so the others' must not differ."""
        names = [name for layer in self._layers for name in layer.diverged()]
        if names:
            raise SetupError(
                f"each copy of the environment learns its transform's {names[0]!r} by itself, "
                "so the policy could not be evaluated or exported as it was trained. Use "
                "VecNormV2, whose statistics are joined, or transform one batched environment."
            )

    def state_dict(self) -> list[dict[str, Any]]:
        return [layer.state_dict() for layer in self._layers]

    def load_state_dict(self, states: Sequence[Mapping[str, Any]]) -> None:
        if len(states) != len(self._layers):
            raise SetupError("the environment has other transforms than the saved statistics")
        for layer, state in zip(self._layers, states, strict=True):
            layer.load_state_dict(state)


def _started(parallel: ParallelEnv) -> EnvBase:
    """A copy of the first member in this process, once the workers are running."""
    parallel.reset()  # Before that, some transforms cannot give their state.
    member = parallel.create_env_fn[0](**parallel.create_env_kwargs[0])
    member.set_seed(0)
    return member


def in_this_process(env: EnvBase) -> EnvBase:
    """The same environment without worker processes, in which statistics could not be frozen."""
    if isinstance(env, TransformedEnv) and isinstance(env.base_env, ParallelEnv):
        base = in_this_process(env.base_env)
        return TransformedEnv(base, env.transform.clone())
    if not isinstance(env, ParallelEnv):
        return env
    serial = SerialEnv(env.num_workers, env.create_env_fn, create_env_kwargs=env.create_env_kwargs)
    env.close(raise_if_closed=False)
    return serial


class _CollectorWorkers:
    def __init__(self, collector: Any) -> None:
        self._collector = collector

    def state_dict(self) -> dict[str, Any]:
        states = self._collector.map_fn("env.state_dict")
        return {f"worker{index}": state for index, state in enumerate(states)}

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        self._collector.map_fn("env.load_state_dict", [(state,) for state in states.values()])
