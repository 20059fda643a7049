"""A user's TorchRL actor in SAC, TD3 and DDPG.

TorchRL's distributions draw their own noise, which would make an update depend on its split. So
only the parameters of the actor's distribution are used, and the action is drawn from them here.
"""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import ProbabilisticTensorDictModule, TensorDictModuleBase
from torch import Tensor, nn
from torchrl import modules
from torchrl.envs import ExplorationType, set_exploration_type

from truestep.components.envs.spaces import Spaces, Tree
from truestep.components.envs.specs import observation_specs
from truestep.components.errors import SetupError
from truestep.components.networks.off_policy import (
    CategoricalActor,
    DeterministicActor,
    OffPolicyActor,
    SquashedGaussianActor,
)
from truestep.components.policies.module_inputs import add_env_names, require_only_the_observation

_OWN_EXPLORATION = (
    modules.AdditiveGaussianModule,
    modules.OrnsteinUhlenbeckProcessModule,
    modules.EGreedyModule,
)


def as_off_policy_actor(module: nn.Module, spaces: Spaces) -> OffPolicyActor:
    """An actor that acts as `module` does, and has it as its attribute `module`."""
    if isinstance(module, OffPolicyActor):
        return module
    if not isinstance(module, TensorDictModuleBase):
        raise SetupError(
            "actor: it must be a TensorDict module, such as TorchRL's Actor or ProbabilisticActor. "
            "Pass a plain network as encoder."
        )
    for inner in module.modules():
        if isinstance(inner, _OWN_EXPLORATION):
            raise SetupError(f"actor: leave out its {type(inner).__name__}; the recipe explores")
    require_only_the_observation(module, spaces)
    sampler = _sampler_of(module)
    kind = modules.Delta if sampler is None else sampler.distribution_class
    if issubclass(kind, modules.TanhNormal):
        return _Gaussian(module, spaces)
    if issubclass(kind, torch.distributions.Categorical):
        return _Categorical(module, spaces)
    if issubclass(kind, modules.TanhDelta):
        return _TanhDelta(module, spaces)
    if issubclass(kind, modules.Delta):
        return _Deterministic(module, spaces)
    raise SetupError(
        f"actor: its distribution is {kind.__name__}, which cannot be given its noise row by row, "
        "so updates would depend on their split. For SAC use TanhNormal or a Categorical, and for "
        "TD3 and DDPG use TanhDelta or no distribution."
    )


def _sampler_of(module: nn.Module) -> Any:
    samplers = [m for m in module.modules() if isinstance(m, ProbabilisticTensorDictModule)]
    if len(samplers) > 1 or (samplers and not hasattr(module, "get_dist_params")):
        raise SetupError("actor: it may sample only once, at its end, as a ProbabilisticActor does")
    return samplers[0] if samplers else None


class _Deterministic(DeterministicActor):
    def __init__(self, module: Any, spaces: Spaces) -> None:
        super().__init__(None, spaces)
        self.module = module
        self.in_keys += _optional_inputs(module)
        _try_out(self, self._without_noise)

    def _without_noise(self, inputs: Tree) -> Tensor:
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            action = self.module(_read_by(self, inputs))["action"]
        return self.layout.values_of(action)


class _TanhDelta(_Deterministic):
    """Does what TorchRL's `TanhDelta` does, which cannot be exported itself."""

    def __init__(self, module: Any, spaces: Spaces) -> None:
        (self._key,) = _sampler_of(module).in_keys
        super().__init__(module, spaces)
        _require_same_bounds(self)

    def _without_noise(self, inputs: Tree) -> Tensor:
        outputs: Tensor = self.module.get_dist_params(_read_by(self, inputs))[self._key]
        return (outputs + self.layout.center).tanh()


class _Gaussian(SquashedGaussianActor):
    def __init__(self, module: Any, spaces: Spaces) -> None:
        super().__init__(None, spaces)
        self.module = module
        self.in_keys += _optional_inputs(module)
        _try_out(self, lambda inputs: self._gaussian(inputs)[0])
        _require_same_bounds(self)

    def _gaussian(self, inputs: Tree) -> tuple[Tensor, Tensor]:
        normal = self.module.get_dist(_read_by(self, inputs))
        return normal.loc, normal.scale.log().expand_as(normal.loc)


class _Categorical(CategoricalActor):
    def __init__(self, module: Any, spaces: Spaces) -> None:
        super().__init__(None, spaces)
        self.module = module
        self.in_keys += _optional_inputs(module)
        _try_out(self, self._outputs)

    def _outputs(self, inputs: Tree) -> Tensor:
        logits: Tensor = self.module.get_dist(_read_by(self, inputs)).logits
        return logits.clamp_min(-1e9)


def _require_same_bounds(actor: Any) -> None:
    sampler, layout = _sampler_of(actor.module), actor.layout
    for side, sign in (("low", -1.0), ("high", 1.0)):
        wanted = layout.center + sign * layout.radius
        own = torch.as_tensor(sampler.distribution_kwargs.get(side, sign)).to(wanted)
        if not torch.allclose(own, wanted):
            raise SetupError(
                f"actor: its distribution's `{side}` does not match the action space "
                f"{actor.spaces.action}. Give it low and high in distribution_kwargs."
            )


def _optional_inputs(module: Any) -> list[str]:
    return ["active"] if "active" in module.in_keys else []


def _read_by(actor: OffPolicyActor, inputs: Tree) -> TensorDictBase:
    """A TensorDict of its own, since the module writes into it."""
    found = {key: inputs.get(key, None) for key in actor.in_keys if key != "noise"}
    read = TensorDict({key: value for key, value in found.items() if value is not None})
    return add_env_names(read, actor.spaces)


def _try_out(actor: Any, run: Callable[[Tree], Tensor]) -> None:
    """Check the module on zeros. Lazy layers get their shapes here."""
    batch = (2, *actor.spaces.agent_shape)
    example = TensorDict({k: v.zero() for k, v in observation_specs(actor.spaces, batch).items()})
    if actor.spaces.masked:
        example["action_mask"].fill_(True)
    example["active"] = torch.ones(*batch, 1, dtype=torch.bool)
    device = next(actor.module.parameters(), torch.zeros(0)).device
    example, wanted = example.to(device), (2, *actor.noise_shape)
    try:
        with torch.no_grad():
            actor.to(device)
            found = tuple(run(example).shape)
    except (AttributeError, KeyError, RuntimeError, TypeError) as error:
        given = list(_read_by(actor, example).keys())
        raise SetupError(
            f"actor: it must read only {given} and write 'action', but it reads "
            f"{actor.module.in_keys} and writes {actor.module.out_keys}, and fails on "
            f"{actor.spaces.observation}: {error}"
        ) from error
    if found != wanted:
        raise SetupError(f"actor: it must give outputs of shape {wanted} here, but gave {found}")
