"""The gradient audit: whatever would fail to train is an error that names it."""

import fnmatch
import math
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import ExitStack, contextmanager

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.objectives import LossModule

from truestep.components.errors import AuditError
from truestep.components.optim.gradients import held_by
from truestep.components.optim.passes import total
from truestep.components.optim.term import Exemption, Exemptions, Term, all_modules, listed
from truestep.components.tables import format_table

_IF_INTENDED = (
    "If this is intended, freeze them with requires_grad_(False), or name them in allow_unused, "
    "which is a setting of every recipe and an argument of Term and Stepper"
)


class GradientAudit:
    """Checks that every parameter is held by one optimizer and reached by some loss.

    A loss must also reach each layer that it calls, even if another loss trains that layer.
    Reach is judged by the autograd graph of the unweighted loss, not by the gradient's value, so
    a zero weight or a zero-initialised layer raises no alarm.

    Attributes:
        idle: The losses that were due but had no rows that count.
    """

    def __init__(
        self,
        terms: Mapping[str, Term],
        optimizers: Iterable[torch.optim.Optimizer],
        allow_unused: Exemptions = (),
    ) -> None:
        self._terms = {name: term for name, term in terms.items() if not term.metrics_only}
        self._allow_unused = listed(allow_unused)
        self._names: dict[Tensor, str] = {}
        for name in self._terms:
            self._names = self._owned_by(name) | self._names
        held = Counter(p for optimizer in optimizers for p in held_by(optimizer))
        self._held = [parameter for parameter in held if parameter.requires_grad]
        self._norms: dict[str, dict[Tensor, float]] = {}
        self._called: set[Tensor] = set()
        self.idle: set[str] = set()
        owned = (p for term in self._terms.values() for p in term.loss.parameters())
        self._frozen = [parameter for parameter in owned if not parameter.requires_grad]

        self._refuse(
            [parameter for parameter, times in held.items() if times > 1],
            "would be stepped twice, because optimizers hold each more than once. Put each into "
            "one group of one optimizer; trainable_parameters(*losses) lists each once",
        )
        for name in self._terms:
            self._check_held(name, self._owned_by(name))

    def is_outdated(self) -> bool:
        """Whether a parameter has been unfrozen, which calls for a new audit."""
        return any(parameter.requires_grad for parameter in self._frozen)

    def awaits(self, name: str) -> bool:
        """Whether the loss `name` has still to be inspected."""
        return name in self._terms and name not in self._norms

    @contextmanager
    def noting_calls(self, name: str) -> Iterator[None]:
        """Run the pass that is to be inspected inside this block."""
        self._called = set()

        def note(module: nn.Module, _: object) -> None:
            self._called.update(module.parameters(recurse=False))

        with ExitStack() as hooks:
            for module in set(all_modules(self._terms[name].loss)):
                is_layer = not isinstance(module, LossModule | torch.jit.ScriptModule)
                if is_layer:
                    hooks.enter_context(module.register_forward_pre_hook(note))
            yield

    def inspect(self, name: str, losses: Mapping[str, Tensor]) -> None:
        """Judge the first entries of the loss `name`. Their graph is left for the real backward."""
        loss = total(losses)
        reached = list(_graph_leaves(loss))
        self._check_held(name, [p for p in reached if isinstance(p, nn.Parameter)])
        owned = self._owned_by(name)
        self._refuse(
            self._not_exempt((owned.keys() & self._called) - set(reached), name, owned),
            f"would not be trained by their loss {name!r}: it calls their layers, but no gradient "
            f"reaches them. Look for a detach() or a no_grad(). {_IF_INTENDED}",
            owned,
        )
        # TorchRL's losses have constant entries by design, as with a fixed temperature.
        if loss.requires_grad and not isinstance(self._terms[name].loss, LossModule):
            _warn_of_detached_entries(name, losses)
        gradients = (
            torch.autograd.grad(loss, reached, retain_graph=True, materialize_grads=True)
            if reached
            else ()
        )
        norms = {p: float(g.to_dense().norm()) for p, g in zip(reached, gradients, strict=True)}
        seen = {**self._norms, name: norms}
        if seen.keys() | self.idle >= self._terms.keys():
            self._check_all_reached({p for found in seen.values() for p in found}, seen.keys())
        self._norms = seen

    def _check_all_reached(self, reached: set[Tensor], inspected: Set[str]) -> None:
        unreached = self._not_exempt(p for p in self._held if p.requires_grad and p not in reached)
        for name in self._terms:
            owned = self._owned_by(name)
            exempt = owned.keys() - set(self._not_exempt(owned, name, owned))
            unreached = [p for p in unreached if p not in exempt]
        for name in self._terms.keys() - inspected:
            owned = self._owned_by(name)
            # What only this loss has is rightly at rest. A layer of a shared network is suspect.
            if shared := [p for p in unreached if p in owned and self._has_several_owners(p)]:
                warnings.warn(
                    f"No gradient has reached {self._listed(shared)} yet. They train only if the "
                    f"loss {name!r} uses them, which has had no rows that count so far.",
                    stacklevel=3,
                )
            unreached = [p for p in unreached if p not in owned]
        self._refuse(
            unreached,
            "would not be trained: no loss reaches them. Look for a layer that is never called, a "
            f"detach() or a no_grad(). {_IF_INTENDED}",
        )

    def _has_several_owners(self, parameter: Tensor) -> bool:
        return sum(parameter in self._owned_by(name) for name in self._terms) > 1

    def table(self) -> str:
        """The norm of each loss's unweighted gradient in each module, on its first batch."""
        modules: dict[str, list[Tensor]] = defaultdict(list)
        for parameter in self._held:
            modules[_module_name(self._names.get(parameter, "(unnamed).x"))].append(parameter)
        rows = [["module", "parameters", *self._terms]]
        for module, parameters in modules.items():
            cells = [self._cell(name, parameters) for name in self._terms]
            rows.append([module, f"{sum(p.numel() for p in parameters):,}", *cells])
        return format_table(rows)

    def _cell(self, name: str, parameters: list[Tensor]) -> str:
        if name not in self._norms:
            return "not run"
        norms = [self._norms[name][p] for p in parameters if p in self._norms[name]]
        return f"{math.hypot(*norms):.3g}" if norms else "-"

    def _owned_by(self, name: str) -> dict[Tensor, str]:
        named = self._terms[name].loss.named_parameters()
        return {p: f"{name}.{path}" for path, p in named if p.requires_grad}

    def _check_held(self, name: str, parameters: Iterable[Tensor]) -> None:
        self._refuse(
            self._not_exempt(set(parameters) - set(self._held), name),
            f"belong to the loss {name!r} but to no optimizer, so they would never change. Make "
            "every layer an attribute of its network or loss (in an nn.ModuleList, not a plain "
            "list), and let the optimizer keep all of trainable_parameters(*losses); or freeze "
            "them with requires_grad_(False)",
        )

    def _not_exempt(
        self,
        parameters: Iterable[Tensor],
        loss: str | None = None,
        names: Mapping[Tensor, str] | None = None,
    ) -> list[Tensor]:
        exemptions = [*self._allow_unused, *listed(self._terms[loss].allow_unused if loss else ())]
        known = names or self._names
        return [
            p for p in parameters if not any(_covers(e, p, known.get(p, "")) for e in exemptions)
        ]

    def _refuse(
        self, parameters: list[Tensor], problem: str, names: Mapping[Tensor, str] | None = None
    ) -> None:
        if parameters:
            raise AuditError(f"The parameters {self._listed(parameters, names)} {problem}.")

    def _listed(self, parameters: list[Tensor], names: Mapping[Tensor, str] | None = None) -> str:
        known = names or self._names
        found = (known.get(p, f"<unnamed, shape {tuple(p.shape)}>") for p in parameters)
        return ", ".join(sorted(found))


def refuse_autograd_graph(batch: TensorDictBase) -> None:
    stale = [key for key, value in batch.items(True, True) if value.requires_grad]
    if stale:
        raise AuditError(
            f"The batch still carries an autograd graph in {', '.join(map(repr, stale))}. "
            "Collect under torch.no_grad(), or call batch.detach() before stepping."
        )


def _warn_of_detached_entries(name: str, losses: Mapping[str, Tensor]) -> None:
    for key, value in losses.items():
        if not value.requires_grad:
            warnings.warn(
                f"the entry {key!r} of loss {name!r} is detached and trains nothing. If it is a "
                "metric, give it a name that does not start with 'loss'.",
                stacklevel=3,
            )


def _graph_leaves(root: Tensor) -> Iterator[Tensor]:
    if root.is_leaf and root.requires_grad:
        yield root
    pending, visited = [root.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in visited:
            visited.add(node)
            if hasattr(node, "variable"):
                yield node.variable
            pending.extend(parent for parent, _ in node.next_functions)


def _covers(exemption: Exemption, parameter: Tensor, name: str) -> bool:
    if isinstance(exemption, str):
        return any(fnmatch.fnmatchcase(f".{name}.", f"*.{exemption}{end}") for end in (".", ".*"))
    if isinstance(exemption, nn.Module):
        return any(parameter is own for own in exemption.parameters())
    return parameter is exemption


def _module_name(parameter_name: str) -> str:
    """`ppo.actor_network.encoder.trunk.0.weight` is listed as `ppo.actor_network.encoder`."""
    path = re.sub(r"_params\b|\.module\b|\.\d+(?=\.)", "", parameter_name).split(".")
    return ".".join(path[:-1][:3] if len(path) > 2 else path)
