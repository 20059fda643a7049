"""Finding the transforms that an exported policy must repeat, and those that it cannot."""

import contextlib
import copy
import io
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn
from torchrl import envs

from truestep.components.envs.torchrl import pure_steps
from truestep.components.envs.torchrl.layout import Key, Layout, as_key, numeric_keys
from truestep.components.envs.torchrl.pure_steps import Step
from truestep.components.envs.torchrl.transforms import EnvTransforms
from truestep.components.errors import SetupError
from truestep.components.torchrl_internals import transform_step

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
            step = pure_steps.Inverse(_detached(transform))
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
        return pure_steps.Stack(transform, samples[0])
    if isinstance(transform, envs.VecNormV2):
        return pure_steps.Standardize(transform, samples[0])
    if isinstance(transform, envs.StepCounter | envs.InitTracker):
        return pure_steps.Count(transform)
    if isinstance(transform, envs.TensorDictPrimer | envs.RewardSum | envs.TimeMaxPool):
        raise ValueError("the actor reads what it keeps from earlier steps")
    step = pure_steps.Stateless(_detached(transform))
    _require_pure(pure_steps.WithoutState(step), samples, trace=not _is_torchrls(transform))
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
            traced = torch.export.export(pure_steps.OnDicts(step), (samples[0].to_dict(),)).module()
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
