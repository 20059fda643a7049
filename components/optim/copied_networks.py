"""Keeping a network and the copy that a TorchRL loss trains in step."""

from collections.abc import Iterable, Iterator

from tensordict import TensorDict
from torch import Tensor, nn
from torchrl.objectives import LossModule

from truestep.components.errors import SetupError


class CopiedNetworks:
    """A hook for losses that stack copies of a network, as SAC and TD3 do with their critics.

    The network that the loss was given, or the first of several, shares the memory of its copy
    from now on, so it shows what has been learnt. Freezing it freezes all the copies.

    Attributes:
        pairs: Each of the networks' tensors, and the stack of its copies.
    """

    def __init__(self, losses: Iterable[nn.Module]) -> None:
        modules = dict.fromkeys(module for loss in losses for module in loss.modules())
        self.pairs = [pair for m in modules if isinstance(m, LossModule) for pair in _copies(m)]
        for own, stack in self.pairs:
            is_frozen = isinstance(own, nn.Parameter) and not own.requires_grad
            if is_frozen and not stack[0].equal(own):
                stack.data.copy_(own)  # TorchRL has drawn new weights for a lone network.
            own.data = stack.data[0]
        self._trainable = [True] * len(self.pairs)
        self()

    def __call__(self) -> None:
        for index, (own, stack) in enumerate(self.pairs):
            if isinstance(own, nn.Parameter) and own.requires_grad != self._trainable[index]:
                self._trainable[index] = own.requires_grad
                stack.requires_grad_(own.requires_grad)


def _copies(loss: LossModule) -> Iterator[tuple[Tensor, Tensor]]:
    trained_in_place = set(loss.parameters())
    for name, network in vars(loss).items():
        stacks = getattr(loss, f"{name}_params", None) if isinstance(network, nn.Module) else None
        if stacks is not None and stacks.batch_dims == 1:
            for key, own in TensorDict.from_module(network).items(True, True):
                if own not in trained_in_place:
                    yield own, stacks.get(key)


def refuse_shared_parameters(actor: nn.Module, critics: Iterable[nn.Module]) -> None:
    """Copying would end the sharing, and each copy would learn something else."""
    seen = set(actor.parameters())
    for critic in critics:
        for name, parameter in critic.named_parameters(remove_duplicate=False):
            if parameter in seen and parameter.requires_grad:
                raise SetupError(
                    f"critic: its parameter {name} is shared with the actor, another critic or "
                    "another layer, but TorchRL trains a separate copy of each. Make new layers "
                    "for every critic, or freeze the shared ones."
                )
            seen.add(parameter)
