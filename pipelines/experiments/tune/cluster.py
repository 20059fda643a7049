"""Starting Ray on this machine without any outside contact, or joining a cluster."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from truestep.components.errors import SetupError


@contextlib.contextmanager
def started_ray(address: str | None, cpus: int) -> Iterator[None]:
    settings = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AIR_NEW_OUTPUT": "0",
        "RAY_BACKEND_LOG_LEVEL": "warning",
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
        "TUNE_GLOBAL_CHECKPOINT_S": "1",
        "TUNE_WARN_EXCESSIVE_EXPERIMENT_CHECKPOINT_SYNC_THRESHOLD_S": "0",
    }
    if address is None:
        # Without it Ray looks up, and listens on, the machine's outward address.
        settings["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    os.environ.update(settings)
    import ray

    quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    with tempfile.TemporaryDirectory() as home:
        if address is None:
            with _scratch_home(Path(home)):
                ray.init("local", num_cpus=cpus, include_dashboard=False, **quiet)
        else:
            try:
                ray.init(address, **quiet)
            except (ConnectionError, ValueError) as error:
                raise SetupError(f"cannot reach a Ray cluster at {address}: {error}") from error
        logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
        try:
            yield
        finally:
            ray.shutdown()


@contextlib.contextmanager
def _scratch_home(home: Path) -> Iterator[None]:
    """A Ray head asks cloud metadata addresses who hosts it, unless its home has a cluster file.

    The user's own files are linked in, so that trials find their caches and packages.
    """
    real = Path.home()
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    for entry in real.glob("*"):
        with contextlib.suppress(OSError):
            (home / entry.name).symlink_to(entry)
    names = ("HOME", "USERPROFILE")  # Windows reads the second.
    before = {name: os.environ[name] for name in names if name in os.environ}
    os.environ.update(dict.fromkeys(names, str(home)))
    try:
        yield
    finally:
        for name in names:
            del os.environ[name]
        os.environ.update(before)
