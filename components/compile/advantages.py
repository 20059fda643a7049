"""The critic's values for a collected batch as one compiled call."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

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
            return tensor.unflatten(0, (-1, _ROWS))

        chunks = trees.mapped(in_chunks, inputs)
        if not self._compiled.ready_for(trees.mapped(lambda x: x[0], chunks)):
            return super()._values(rows)
        return self._compiled.on_each(chunks)[0].flatten(0, 1)[: len(rows)]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"compiled": self._compiled.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "compiled" in state:
            self._compiled.load_state_dict(state["compiled"])
        super().load_state_dict(state)
