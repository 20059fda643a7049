"""A saved run's policy, for use outside Truestep's loops."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from truestep.components.errors import SetupError
from truestep.pipelines.exporting.archive import (
    archive_of,
    cause_of,
    export_policy,
    without_origins,
)
from truestep.pipelines.exporting.deployed import Deployed
from truestep.pipelines.exporting.loaded_policy import loaded_policies
from truestep.pipelines.exporting.onnx_file import onnx_model, require_onnx
from truestep.pipelines.exporting.saved_program import SavedProgram
from truestep.pipelines.runs.checkpoints import choose_checkpoint
from truestep.pipelines.runs.run_folder import RunFolder, policy_file
from truestep.pipelines.runs.wording import write_output
from truestep.pipelines.saved_runs.opened import load_run
from truestep.pipelines.saved_runs.policies import (
    current_files,
    deployed_from_data,
    has_bundled_actors,
)
from truestep.pipelines.saved_runs.resuming import Build, needs_python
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

    The dict can be called too, with observations by group. The arguments are `evaluate`'s. Without
    `build`, no code is run that the folder holds or names, so the run may be anyone's.
    """
    folder, file = choose_checkpoint(run_dir, best, checkpoint)
    found: Mapping[str, Deployed | SavedProgram] = {}
    if build is None and config_class is None:
        found = deployed_from_data(folder, file) or {
            group: SavedProgram(path) for group, path in current_files(folder, file).items()
        }
        if not found and not folder.origin().swapped and _names_code(folder):
            raise SetupError(
                f"{folder.path} has no exported policy for this checkpoint, and making it "
                "would run the code that it names. If you trust it, use load_run(...).policy()."
            )
    found = found or _deployed(folder, file, build, config_class, "load_policy")
    return loaded_policies(found)


def _names_code(folder: RunFolder) -> bool:
    settings = folder.settings()
    groups = (settings, *settings.get("groups", {}).values())
    names = [settings["env"], *(own.get("played_by") for own in groups)]
    return not has_bundled_actors(folder) or any(":" in str(name) for name in names)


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
    deployed = deployed_from_data(folder, file) if build is None and config_class is None else {}
    files = current_files(folder, file) if build is None and folder.origin().swapped else {}
    if files and not deployed:
        programs = {
            group: without_origins(torch.export.load(path)) for group, path in files.items()
        }
    else:
        deployed = deployed or _deployed(folder, file, build, config_class, "export")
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
        return run.deployed()


def _exported(policy: Deployed) -> ExportedProgram:
    try:
        return export_policy(policy)
    except Exception as error:  # A user's network may fail to trace in any way.
        raise SetupError(f"the policy cannot be exported ({cause_of(error)})") from error
