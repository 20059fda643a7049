"""The deterministic policy as a file that needs only torch."""

import contextlib
import io
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram
from torch.utils import _pytree as pytree

from truestep.components.envs.spaces import Spaces
from truestep.components.envs.torchrl.transforms import EnvTransforms
from truestep.components.errors import SetupError
from truestep.components.notices import notice
from truestep.components.policies.fixed import FixedPolicy
from truestep.components.policies.pool import OpponentPool
from truestep.pipelines.exporting.deployed import Deployed, Inputs, deploy, resized
from truestep.pipelines.runs.run_folder import policy_file as policy_file


class Exports:
    """A run's present actors, each behind the environment's transforms.

    Args:
        learners: By group.
        env: None if it is unknown.
    """

    def __init__(
        self,
        learners: Mapping[str, Any],
        spaces: Mapping[str, Spaces],
        env: Any,
        transforms: EnvTransforms | None,
    ) -> None:
        self._learners, self._spaces = learners, spaces
        self._env, self._transforms = env, transforms

    @property
    def has_transforms(self) -> bool:
        """Whether the environments have TorchRL transforms."""
        return self._transforms is not None

    @property
    def groups(self) -> list[str]:
        """All groups but those that others play."""
        return [
            name
            for name, one in self._learners.items()
            if not isinstance(one.actor, FixedPolicy | OpponentPool)
        ]

    def deployed(self, group: str = "") -> Deployed:
        """A copy of a group's policy as it is exported: a plain module on raw observations."""
        actor, spaces = self._learners[group].actor, self._spaces.get(group)
        return deploy(actor, group, self._env, spaces, self._transforms)

    def foretell_failures(self) -> None:
        """Say before training if a policy cannot even be put together with the transforms."""
        for group in self.groups if self.has_transforms else ():
            try:
                self.deployed(group)
            except Exception as error:  # A user's transform may fail in any way.
                notice(f"This run will write no {policy_file(group)} ({cause_of(error)}).")

    def files(self) -> dict[str, bytes | None]:
        """The policies' files by group. One that cannot be exported is None, and gets a notice."""
        files: dict[str, bytes | None] = {}
        for group in self.groups:
            try:
                files[group] = archive_of(export_policy(self.deployed(group)))
            except Exception as error:  # A user's network may fail to trace in any way.
                files[group] = None
                notice(
                    f"{policy_file(group)} was not written, because the policy cannot be exported "
                    f"({cause_of(error)}). Its weights are in the checkpoint."
                )
        return files


def cause_of(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return first_line if isinstance(error, SetupError) else f"{type(error).__name__}: {first_line}"


def without_origins(program: ExportedProgram) -> ExportedProgram:
    """Each operation notes the file that it came from, and so the author's folders and name."""
    for graph in program.graph_module.modules():
        for node in graph.graph.nodes if isinstance(graph, torch.fx.GraphModule) else ():
            for note in ("stack_trace", "from_node"):
                node.meta.pop(note, None)
    return program


def archive_of(program: ExportedProgram) -> bytes:
    archive = io.BytesIO()
    torch.export.save(program, archive)
    return archive.getvalue()


def export_policy(policy: Deployed) -> ExportedProgram:
    """For any size of batch, and with shared parameters for any number of agents.

    Weights that acting does not use are dropped.
    """
    program = _trace_for_any_team(policy, policy)
    if unused := _unused_weights(program):
        # From the graph, since the module itself would still compute what nothing reads.
        graph = program.module(check_guards=False)
        graph.graph.eliminate_dead_code()
        graph.recompile()
        for name in unused:
            path, _, attribute = name.rpartition(".")
            delattr(graph.get_submodule(path), attribute)
        program = _trace_for_any_team(policy, graph)
    # The policy converts its inputs itself, so float32 and float64 observations may both pass.
    for node in list(program.graph.nodes):
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            program.graph.erase_node(node)
    return without_origins(program)


def _trace_for_any_team(policy: Deployed, module: nn.Module) -> ExportedProgram:
    inputs, batch = policy.example_inputs(), {0: Dim("batch")}
    if policy.agent.agents is not None and policy.shares_parameters:
        # A user's network may still be made for one size of team.
        with contextlib.suppress(Exception):
            team = resized(inputs, (2, max(policy.agent.agents, 2)))
            return _trace(module, team, batch | {1: Dim("agents")})
    return _trace(module, inputs, batch)


def _trace(policy: nn.Module, inputs: Inputs, free: dict[int, Any]) -> ExportedProgram:
    arguments, keywords = inputs
    shapes = pytree.tree_map(lambda _: free, (*arguments, *keywords.values()))
    # A failed export prints whole graphs.
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
        return torch.export.export(policy, arguments, keywords, dynamic_shapes=shapes)


def _unused_weights(program: ExportedProgram) -> list[str]:
    names = program.graph_signature.inputs_to_parameters
    needed: set[torch.fx.Node] = set()
    for node in reversed(program.graph.nodes):
        if node in needed or (node.op != "placeholder" and node.is_impure()):
            needed.update(node.all_input_nodes)
    weights = program.state_dict
    # Tied weights have several names, and only one of them is used.
    used = {weights[names[node.name]].data_ptr() for node in needed if node.name in names}
    return [name for name in names.values() if weights[name].data_ptr() not in used]
