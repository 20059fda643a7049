"""The gradient audit: whatever would fail to train is an error that names it."""

import fnmatch
import math
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.objectives import LossModule

from truestep.components.errors import AuditError
from truestep.components.optim.gradients import held_by
from truestep.components.optim.passes import total
from truestep.components.optim.term import Exemption, Exemptions, Term, listed
from truestep.components.tables import format_table


class GradientAudit:
    """Checks that every parameter is held by one optimizer and reached by each loss that owns it.

    Reach is judged by the autograd graph of the unweighted loss, not by the gradient's value, so
    a zero weight or a zero-initialised layer raises no alarm.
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
        owned = (p for term in self._terms.values() for p in term.loss.parameters())
        self._frozen = [parameter for parameter in owned if not parameter.requires_grad]

        self._refuse(
            [parameter for parameter, times in held.items() if times > 1],
            "would be stepped twice, because optimizers hold each more than once. Build the "
            "optimizer from trainable_parameters(*losses)",
        )
        for name in self._terms:
            self._check_held(name, self._owned_by(name))

    def is_outdated(self) -> bool:
        """Whether a parameter has been unfrozen, which calls for a new audit."""
        return any(parameter.requires_grad for parameter in self._frozen)

    def awaits(self, name: str) -> bool:
        """Whether the loss `name` has still to be inspected."""
        return name in self._terms and name not in self._norms

    def inspect(self, name: str, losses: Mapping[str, Tensor]) -> None:
        """Judge the first entries of the loss `name`. Their graph is left for the real backward."""
        loss = total(losses)
        reached = list(_graph_leaves(loss))
        self._check_held(name, [p for p in reached if isinstance(p, nn.Parameter)])
        owned = self._owned_by(name)
        self._refuse(
            self._not_exempt(owned.keys() - set(reached), name, owned),
            f"would not be trained by their loss {name!r}: no gradient reaches them. Look for a "
            "detach(), a no_grad() or a layer that is never called. If this is intended, list them "
            "in Term(..., allow_unused=[...])",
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
        if seen.keys() == self._terms.keys():
            orphans = [p for p in self._held if p not in self._names]
            self._refuse(
                self._not_exempt(p for p in orphans if not any(p in n for n in seen.values())),
                "are in an optimizer, but no loss reaches them. If this is intended, list them in "
                "Stepper(..., allow_unused=[...])",
            )
        self._norms = seen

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
            f"belong to the loss {name!r} but to no optimizer, so they would never change. Build "
            "the optimizer from trainable_parameters(*losses), with every layer an attribute of "
            "its loss (not in a plain list), or freeze them with requires_grad_(False)",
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
            known = names or self._names
            found = sorted(known.get(p, f"<unnamed, shape {tuple(p.shape)}>") for p in parameters)
            raise AuditError(f"The parameters {', '.join(found)} {problem}.")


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
