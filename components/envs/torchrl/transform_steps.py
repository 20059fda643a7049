"""The transforms that an exported policy repeats, as pure functions, and those that it cannot."""

import contextlib
import copy
import io
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torchrl import envs

from truestep.components.envs.torchrl.layout import Key, Layout, as_key, numeric_keys
from truestep.components.envs.torchrl.transforms import EnvTransforms
from truestep.components.errors import SetupError
from truestep.components.torchrl_internals import transform_step

State = dict[str, Tensor]
Result = tuple[TensorDictBase, State]


class Step(nn.Module):
    """Maps a batch of entries and its state to the transformed entries and the next state."""

    def initial_state(self, num_envs: int) -> State:
        return {}


class Stateless(Step):
    def __init__(self, transform: envs.Transform) -> None:
        super().__init__()
        self.transform = transform

    def forward(self, entries: TensorDictBase, state: State) -> Result:
        return transform_step(self.transform, entries, first=False), {}


class Stack(Step):
    """`CatFrames`, with its frames as state."""

    def __init__(self, stack: envs.CatFrames, example: TensorDictBase) -> None:
        super().__init__()
        pairs = zip(stack.in_keys, stack.out_keys, strict=True)
        self._keys = [(source, target) for source, target in pairs if source in example]
        self._count, self._dim = stack.N, stack.dim
        self._repeats_first = stack.padding == "same"
        self._blanks = [
            torch.full_like(self._repeated(example[source])[0], stack.padding_value)
            for source, _ in self._keys
        ]

    def _repeated(self, frame: Tensor) -> Tensor:
        return torch.cat([frame] * self._count, self._dim)

    def initial_state(self, num_envs: int) -> State:
        state = {str(i): x.expand(num_envs, *x.shape).clone() for i, x in enumerate(self._blanks)}
        return state | {"started": torch.zeros(num_envs, dtype=torch.bool)}

    def forward(self, entries: TensorDictBase, state: State) -> Result:
        following = {}
        for index, (source, target) in enumerate(self._keys):
            frame, frames = entries.get(source), state[str(index)]
            if self._repeats_first:
                started = state["started"].view(-1, *[1] * (frame.dim() - 1))
                frames = torch.where(started, frames, self._repeated(frame))
            size = frame.shape[self._dim]
            older = frames.narrow(self._dim, size, size * (self._count - 1))
            following[str(index)] = torch.cat([older, frame], self._dim)
            entries.set(target, following[str(index)])
        return entries, following | {"started": torch.ones_like(state["started"])}


class Standardize(Step):
    """`VecNormV2`, frozen."""

    def __init__(self, norm: envs.VecNormV2, example: TensorDictBase) -> None:
        super().__init__()
        self._parts = []
        for source, target in zip(norm.in_keys, norm.out_keys, strict=True):
            if source in example:
                # Where each environment has a row of statistics, the rows are the same.
                shape = example[source].shape[1:]
                loc, scale = (x[source].reshape(-1, *shape)[0] for x in (norm.loc, norm.scale))
                self._parts.append((source, target, loc.cpu().clone(), scale.cpu().clone()))

    def forward(self, entries: TensorDictBase, state: State) -> Result:
        for source, target, loc, scale in self._parts:
            entries.set(target, (entries.get(source) - loc) / scale)
        return entries, {}


class Count(Step):
    """`StepCounter` or `InitTracker`, with the episode's steps as state."""

    def __init__(self, transform: envs.StepCounter | envs.InitTracker) -> None:
        super().__init__()
        self._counts = isinstance(transform, envs.StepCounter)
        self._keys = list(transform.step_count_keys if self._counts else transform.init_keys)

    def initial_state(self, num_envs: int) -> State:
        return {"steps": torch.zeros(num_envs, 1, dtype=torch.int64)}

    def forward(self, entries: TensorDictBase, state: State) -> Result:
        for key in self._keys:
            entries.set(key, state["steps"] if self._counts else state["steps"] == 0)
        return entries, {"steps": state["steps"] + 1}


class Inverse(nn.Module):
    """What a transform does to actions."""

    def __init__(self, transform: envs.Transform) -> None:
        super().__init__()
        self.transform = transform

    def forward(self, entries: TensorDictBase) -> TensorDictBase:
        inverted: TensorDictBase = self.transform.inv(entries)
        return inverted


class WithoutState(nn.Module):
    def __init__(self, step: Step) -> None:
        super().__init__()
        self.step = step

    def forward(self, entries: TensorDictBase) -> TensorDictBase:
        result: Result = self.step(entries, {})
        return result[0]


class OnDicts(nn.Module):
    """A module of TensorDicts in the form that `torch.export` takes."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, entries: dict[str, Any]) -> Any:
        return self.module(TensorDict(entries, pytree.tree_leaves(entries)[0].shape[:1])).to_dict()


# These change when an episode begins or ends, or only watch. No policy has to repeat them.
_NOT_THE_POLICY_S = (
    *(envs.NoopResetEnv, envs.TrajCounter, envs.FiniteTensorDictCheck, envs.DeviceCastTransform),
    *(envs.ActionMask, envs.ExcludeTransform, envs.SelectTransform, envs.RemoveEmptySpecs),
    envs.transforms.RandomTruncationTransform,
)
_STEPS_THE_ENV = (envs.FrameSkipTransform, envs.MultiAction, envs.ConditionalSkip)


def observation_steps(transforms: EnvTransforms, needed: set[Key]) -> tuple[list[Step], set[Key]]:
    """The steps that lead to the entries `needed`, and the entries that they may read."""
    kept = []
    for transform in reversed(transforms.chain):
        if isinstance(transform, _STEPS_THE_ENV):
            raise _refusal(transform, "it steps the environment itself")
        written = _written_by(transform)
        is_unrelated = bool(written) and not any(_overlap(a, b) for a in written for b in needed)
        if not (is_unrelated or isinstance(transform, _NOT_THE_POLICY_S)):
            kept.append(transform)
            needed = (needed - written) | {as_key(key) for key in transform.in_keys or ()}

    specs, steps = transforms.base.full_observation_spec_unbatched, list[Step]()
    samples = _samples(specs, numeric_keys(specs))
    for transform in reversed(kept):
        with _naming(transform):
            step = _step_for(transform, samples)
            samples = [step(sample.copy(), step.initial_state(3))[0] for sample in samples]
        steps.append(step)
    return steps, needed


def action_steps(transforms: EnvTransforms, layout: Layout) -> list[nn.Module]:
    """The modules that take a policy's action to the environment under the transforms."""
    specs, steps = transforms.outer.full_action_spec_unbatched, list[nn.Module]()
    samples = _samples(specs, layout.action_keys)
    for transform in reversed(transforms.chain):
        if _is_torchrls(transform) and not _acts_on_actions(transform):
            continue
        with _naming(transform):
            step = Inverse(_detached(transform))
            _require_pure(step, samples, trace=not _is_torchrls(transform))
            samples = [step(sample.copy()) for sample in samples]
        steps.append(step)
    return steps


def _samples(specs: Any, keys: list[Key]) -> list[TensorDictBase]:
    """Two batches of three random values."""
    return [TensorDict({key: specs[key].rand((3,)) for key in keys}, [3]).cpu() for _ in range(2)]


def _acts_on_actions(transform: Any) -> bool:
    return bool(transform.in_keys_inv) or isinstance(transform, envs.DTypeCastTransform)


def _written_by(transform: Any) -> set[Key]:
    """Empty if the transform does not say."""
    if isinstance(transform, envs.StepCounter):
        return {as_key(key) for key in transform.step_count_keys}
    if isinstance(transform, envs.InitTracker):
        return {as_key(key) for key in transform.init_keys}
    if isinstance(transform, envs.TensorDictPrimer):
        return set(numeric_keys(transform.primers))
    return {as_key(key) for key in transform.out_keys or ()}


def _overlap(first: Key, second: Key) -> bool:
    return first[: len(second)] == second[: len(first)]


def _step_for(transform: Any, samples: list[TensorDictBase]) -> Step:
    if isinstance(transform, envs.CatFrames):
        return Stack(transform, samples[0])
    if isinstance(transform, envs.VecNormV2):
        return Standardize(transform, samples[0])
    if isinstance(transform, envs.StepCounter | envs.InitTracker):
        return Count(transform)
    if isinstance(transform, envs.TensorDictPrimer | envs.RewardSum | envs.TimeMaxPool):
        raise ValueError("the actor reads what it keeps from earlier steps")
    step = Stateless(_detached(transform))
    _require_pure(WithoutState(step), samples, trace=not _is_torchrls(transform))
    at_reset = transform_step(step.transform, samples[0].copy(), first=True)
    if not _same(at_reset, step(samples[0].copy(), {})[0]):
        raise ValueError("it treats an episode's first observation unlike the others")
    return step


def _is_torchrls(transform: Any) -> bool:
    takes_code = isinstance(transform, envs.UnaryTransform) or type(transform).__name__[0] == "_"
    return type(transform).__module__.startswith("torchrl.") and not takes_code


def _detached(transform: Any) -> Any:
    """A copy without the environment, which passes over the entries that a policy lacks."""
    detached = copy.deepcopy(transform.clone()).cpu()
    detached.set_missing_tolerance(True)
    if hasattr(detached, "freeze"):
        detached.freeze()
    return detached


def _require_pure(step: nn.Module, samples: list[TensorDictBase], trace: bool) -> None:
    first = step(samples[0].clone()).clone()
    step(samples[1].clone())
    if not _same(first, step(samples[0].clone())):
        raise ValueError("its result is random, or depends on earlier steps")
    if not _same(first[:2], step(samples[0][:2].clone())):
        raise ValueError("it does not work on a batch")
    if trace:
        # A failed export prints whole graphs.
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            traced = torch.export.export(OnDicts(step), (samples[0].to_dict(),)).module()
        if not _same(TensorDict(traced(samples[1].to_dict()), [3]), step(samples[1].clone())):
            raise ValueError("its trace gives other results than it does")


def _same(first: TensorDictBase, second: TensorDictBase) -> bool:
    return set(first.keys(True, True)) == set(second.keys(True, True)) and all(
        value.shape == second[key].shape and torch.allclose(value, second[key], equal_nan=True)
        for key, value in first.items(True, True)
    )


@contextlib.contextmanager
def _naming(transform: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A transform may fail in any way.
        raise _refusal(transform, str(error).strip().partition("\n")[0][:200]) from error


def _refusal(transform: Any, cause: str) -> SetupError:
    return SetupError(f"the transform {type(transform).__name__} cannot be exported: {cause}")
