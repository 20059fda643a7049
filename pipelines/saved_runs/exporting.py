"""A saved run's policy, for use outside Truestep's loops."""

from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from truestep.components.errors import SetupError
from truestep.pipelines.exporting.archive import archive_of, cause_of, export_policy, policy_file
from truestep.pipelines.exporting.deployed import Deployed
from truestep.pipelines.exporting.loaded_policy import LoadedGroups, LoadedPolicy
from truestep.pipelines.exporting.onnx_file import onnx_model, require_onnx
from truestep.pipelines.runs.checkpoints import choose_checkpoint
from truestep.pipelines.runs.outputs import write_output
from truestep.pipelines.runs.run_folder import RunFolder
from truestep.pipelines.saved_runs.opened import load_run
from truestep.pipelines.saved_runs.rebuilding import Build, needs_python
from truestep.pipelines.settings.base import RunSettings


def load_policy(
    run_dir: str | Path,
    best: bool = False,
    *,
    checkpoint: int | str | Path | None = None,
    build: Build | None = None,
    config_class: type[RunSettings] | None = None,
) -> Any:
    """A run's deterministic policy as a `LoadedPolicy`, or with groups as a dict of them.

    The dict can be called too, with observations by group. The arguments are `evaluate`'s.
    """
    folder, file = choose_checkpoint(run_dir, best, checkpoint)
    if programs := _current_programs(folder, file):
        policies = {group: _from_program(one, bool(group)) for group, one in programs.items()}
    else:
        deployed = _deployed(folder, file, build, config_class, "load_policy")
        policies = {group: _from_module(one, bool(group)) for group, one in deployed.items()}
    return policies[""] if "" in policies else LoadedGroups(policies)


def _from_program(program: ExportedProgram, is_group: bool) -> LoadedPolicy:
    first_input = program.graph_signature.user_inputs[0]
    shape = next(node.meta["val"].shape for node in program.graph.nodes if node.name == first_input)
    agents = shape[1] if is_group and isinstance(shape[1], int) else None
    return LoadedPolicy(program.module(), program.example_inputs, is_group, agents)


def _from_module(policy: Deployed, is_group: bool) -> LoadedPolicy:
    agents = None if policy.shares_parameters else policy.agent.agents
    return LoadedPolicy(policy, policy.example_inputs(), is_group, agents)


def export(
    run_dir: str | Path,
    /,
    *,
    best: bool = False,
    checkpoint: int | str | Path | None = None,
    onnx: bool = False,
    out: str | Path | None = None,
    build: Build | None = None,
    config_class: type[RunSettings] | None = None,
) -> list[Path]:
    """Write a checkpoint's policy for each group, and give the files.

    Args:
        onnx: Write ONNX, checked against onnxruntime, instead of a `torch.export` archive.
        out: The folder to write to, instead of the run's.

    The other arguments are `evaluate`'s. A chosen checkpoint gives the files its name, as in
    best-policy.pt2.
    """
    if onnx:
        require_onnx()
    folder, file = choose_checkpoint(run_dir, best, checkpoint)
    programs = _current_programs(folder, file) if build is None and folder.origin().swapped else {}
    if not programs:
        deployed = _deployed(folder, file, build, config_class, "export")
        programs = {group: _exported(policy) for group, policy in deployed.items()}
    contents = {}
    for group, program in programs.items():
        name = policy_file(group) if file is None else f"{file.stem}-{policy_file(group)}"
        path = Path(out or folder.path).expanduser() / name
        if onnx:
            contents[path.with_suffix(".onnx")] = onnx_model(program)
        else:
            contents[path] = archive_of(program)
    for path, content in contents.items():
        write_output(path, content)
    return list(contents)


def _current_programs(folder: RunFolder, file: Path | None) -> dict[str, ExportedProgram]:
    """What the run exported at its end, unless that is incomplete or not what is asked for."""
    if file is not None or folder.status() == "running":
        return {}
    paths = {group: folder.path / policy_file(group) for group in folder.exported_groups()}
    if not all(path.is_file() for path in paths.values()):
        return {}
    return {group: torch.export.load(path) for group, path in paths.items()}


def _deployed(
    folder: RunFolder,
    file: Path | None,
    build: Build | None,
    config_class: type[RunSettings] | None,
    function: str,
) -> dict[str, Deployed]:
    if build is None and folder.origin().swapped:
        raise needs_python(folder, function)
    with load_run(file or folder.path, build=build, config_class=config_class) as run:
        if not run.pipeline.exports.groups:
            raise SetupError(f"functions play every group of {folder.path}, so it has no policy")
        return {
            group: run.pipeline.exports.deployed(group) for group in run.pipeline.exports.groups
        }


def _exported(policy: Deployed) -> ExportedProgram:
    try:
        return export_policy(policy)
    except Exception as error:  # A user's network may fail to trace in any way.
        raise SetupError(f"the policy cannot be exported ({cause_of(error)})") from error
