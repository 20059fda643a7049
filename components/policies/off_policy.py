"""A user's TorchRL actor in the off-policy recipes.

TorchRL's distributions draw their own noise, which would make an update depend on its split. So
only the parameters of the actor's distribution are used, and the action is drawn from them here.
"""

from typing import Any, cast

import torch
from tensordict.nn import ProbabilisticTensorDictModule, TensorDictModuleBase
from torch import Tensor, nn
from torchrl import modules
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import DistributionalQValueModule, QValueModule

from truestep.components.envs.spaces import Spaces, Tree
from truestep.components.errors import SetupError
from truestep.components.networks.action_values import GreedyActor
from truestep.components.networks.off_policy import (
    CategoricalActor,
    DeterministicActor,
    OffPolicyActor,
    SquashedGaussianActor,
)
from truestep.components.policies.adapter import (
    adopt,
    inputs_for,
)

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
        adopt(self, module, self._without_noise, self.noise_shape[-1])

    def _without_noise(self, inputs: Tree) -> Tensor:
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            action = self.module(inputs_for(self, inputs))["action"]
        return self.layout.values_of(action)


class _TanhDelta(_Deterministic):
    """Does what TorchRL's `TanhDelta` does, which cannot be exported itself."""

    def __init__(self, module: Any, spaces: Spaces) -> None:
        (self._key,) = _sampler_of(module).in_keys
        super().__init__(module, spaces)
        _require_same_bounds(self)

    def _without_noise(self, inputs: Tree) -> Tensor:
        outputs: Tensor = self.module.get_dist_params(inputs_for(self, inputs))[self._key]
        return (outputs + self.layout.center).tanh()


class _Gaussian(SquashedGaussianActor):
    def __init__(self, module: Any, spaces: Spaces) -> None:
        super().__init__(None, spaces)
        adopt(self, module, lambda inputs: self._gaussian(inputs)[0], self.noise_shape[-1])
        _require_same_bounds(self)

    def _gaussian(self, inputs: Tree) -> tuple[Tensor, Tensor]:
        normal = self.module.get_dist(inputs_for(self, inputs))
        return normal.loc, normal.scale.log().expand_as(normal.loc)


class _Categorical(CategoricalActor):
    def __init__(self, module: Any, spaces: Spaces) -> None:
        super().__init__(None, spaces)
        adopt(self, module, self._outputs, self.noise_shape[-1])

    def _outputs(self, inputs: Tree) -> Tensor:
        logits: Tensor = self.module.get_dist(inputs_for(self, inputs)).logits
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


class ModuleQActor(GreedyActor):
    """Takes its values from a TensorDict module, such as TorchRL's `QValueActor`.

    Only the module's "action_value" is used. So masks hold whether or not it reads them, and its
    own actions may be one-hot or categorical.
    """

    def __init__(self, module: Any, spaces: Spaces) -> None:
        super().__init__(spaces)
        choosers = [inner for inner in module.modules() if isinstance(inner, QValueModule)]
        self._key = choosers[0].action_value_key if choosers else "action_value"
        self._is_distributional = any(isinstance(x, DistributionalQValueModule) for x in choosers)
        if self._key not in getattr(module, "out_keys", ()):
            raise SetupError(
                "actor: it must be a TensorDict module that writes 'action_value', such as "
                "TorchRL's QValueActor. Pass a plain network as encoder."
            )
        adopt(self, module, self.action_values, self.choices)

    def action_values(self, inputs: Tree) -> Tensor:
        batch = inputs_for(self, inputs)
        if not self._is_distributional:
            return cast(Tensor, self.module(batch).get(self._key))
        for layer in self.module.module[:-1]:  # The last one's check cannot be exported.
            batch = layer(batch)
        weighted: Tensor = batch.get(self._key).exp() * self.module.module[-1].support[:, None]
        return weighted.sum(-2)
