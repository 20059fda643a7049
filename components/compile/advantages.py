"""Advantages with the critic as one compiled call, and GAE's loop over time in NumPy."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.objectives.value import GAE

from truestep.components.compile.function import CompiledFunction
from truestep.components.envs import trees
from truestep.components.stages.advantages import Advantages

# The critic always gets this many rows, so that one graph serves batches of any size.
_ROWS = 256


class CompiledAdvantages(Advantages):
    """`Advantages`, with the same arguments."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._compiled_critic = self.critic
        self._compiled = CompiledFunction(
            self._of_chunk, self.critic, "Advantages are computed", False
        )
        self._inner_shape: tuple[int, ...] = ()
        self._layouts: Any = None

    def _of_chunk(self, inputs: dict[str, Any]) -> Any:
        rows = TensorDict(inputs, (_ROWS, *self._inner_shape))
        return {"value": self.critic(rows).get("state_value")}

    def _values(self, rows: TensorDictBase) -> Tensor:
        inputs = rows.select(*self._in_keys, strict=False).to_dict()
        layouts = trees.mapped(lambda x: (x.shape[1:], x.dtype), inputs)
        self._layouts, self._inner_shape = self._layouts or layouts, tuple(rows.shape[1:])
        self._compiled.notice_changes()
        is_usual = self.critic is self._compiled_critic and layouts == self._layouts
        if self._compiled.declined or not is_usual or not len(rows):
            return super()._values(rows)

        def in_chunks(tensor: Tensor) -> Tensor:
            if missing := -len(tensor) % _ROWS:
                tensor = torch.cat([tensor, tensor[:1].expand(missing, *tensor.shape[1:])])
            return torch.unflatten(tensor, 0, (-1, _ROWS))

        chunks = trees.mapped(in_chunks, inputs)
        if not self._compiled.ready_for(trees.mapped(lambda x: x[0], chunks)):
            return super()._values(rows)
        return self._compiled.on_each(chunks)[0].flatten(0, 1)[: len(rows)]

    def _estimate(
        self, batch: TensorDictBase, value: Tensor, outcome: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The sums of TorchRL's `GAE`, whose calls of torch cost several times those of NumPy."""
        gae = self.estimator
        if not (_is_plain_gae(gae) and value.is_cpu and value.dtype == torch.float32):
            return super()._estimate(batch, value, outcome)
        gamma, lmbda = gae.gamma.fill_(self.gamma), gae.lmbda.fill_(self.gae_lambda)
        errors: Tensor = (
            outcome["reward"] + gamma * ~outcome["terminated"] * outcome["state_value"] - value
        )
        sums, discounts = (
            x.transpose(0, 1).contiguous().numpy()
            for x in (errors, lmbda * gamma * ~outcome["done"])
        )
        with np.errstate(all="ignore"):  # The stepper reports what is not finite.
            for step in reversed(range(len(sums) - 1)):
                sums[step] += sums[step + 1] * discounts[step]
        advantage = torch.from_numpy(sums).transpose(0, 1).contiguous()
        return advantage, advantage + value

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"compiled": self._compiled.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "compiled" in state:
            self._compiled.load_state_dict(state["compiled"])
        super().load_state_dict(state)


def _is_plain_gae(estimator: Any) -> bool:
    if type(estimator) is not GAE or estimator.tensor_keys != GAE.default_keys():
        return False
    has_hooks = estimator._forward_hooks or estimator._forward_pre_hooks
    return not (has_hooks or estimator.auto_reset_env or estimator.time_dim is not None)
