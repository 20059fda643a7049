import os
import shutil
import subprocess

import pytest
import torch

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
torch.set_num_threads(1)


def run_as_it_is(graph, *args):
    return torch.no_grad()(lambda tensors: graph(*tensors))


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path, monkeypatch):
    """Runs without a run_dir write under the working directory."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def no_export(monkeypatch):
    """Exporting and plotting take seconds, which tests of other things need not spend."""
    monkeypatch.setattr("truestep.pipelines.exporting.archive.Exports.files", lambda *args: {})
    monkeypatch.setattr("truestep.pipelines.logging.files.Curves.end", lambda *args: None)


@pytest.fixture
def without_inductor(monkeypatch):
    """Run captured graphs as they are, which tests all but the code generator in no time."""
    monkeypatch.setattr("truestep.components.compile.inductor._compile", run_as_it_is)


@pytest.fixture
def loopback_only(tmp_path):
    """A command prefix under which Ray contacts no cloud metadata address and no other host."""
    home = tmp_path / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    prefix = [
        "env",
        f"HOME={home}",
        "RAY_USAGE_STATS_ENABLED=0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0",
    ]
    isolate = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if (
        shutil.which("unshare")
        and subprocess.run([*isolate, "true"], capture_output=True).returncode == 0
    ):
        prefix += isolate
    return prefix
