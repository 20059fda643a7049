"""One episode as a GIF or an MP4, without a display."""

import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

import gymnasium
import imageio.v2 as imageio
import numpy as np

from truestep.components.errors import SetupError, TruestepError, missing_extra
from truestep.pipelines.evaluation.evaluator import Evaluator

_FRAMES_PER_SECOND = 25


class VideoWriter:
    """Checks the file's name at once, so that a mistake shows before any episode is played."""

    def __init__(self, path: Path) -> None:
        self._path, self._is_gif = path, path.suffix.lower() == ".gif"
        if path.suffix.lower() not in (".gif", ".mp4"):
            raise SetupError(f"video: the file must end in .gif or .mp4, but is {path}")
        if not self._is_gif and importlib.util.find_spec("imageio_ffmpeg") is None:
            raise missing_extra("an MP4 video", "video")
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        if sys.platform == "linux" and not os.environ.get("DISPLAY"):
            os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
            os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
            os.environ.setdefault("MUJOCO_GL", "egl")

    def record(self, evaluator: Evaluator, policy: Any) -> None:
        frames: list[Any] = []
        try:
            evaluator(policy, 1, on_frame=lambda frame: frames.append(np.array(frame)))
        except gymnasium.error.DependencyNotInstalled as error:
            raise missing_extra("drawing this environment", "video") from error
        except TruestepError:
            raise
        except Exception as error:  # Each renderer has errors of its own.
            raise SetupError(
                f"video: the environment cannot be drawn ({type(error).__name__}: {error}). "
                "Without a display, VMAS and MuJoCo need Mesa; on Debian or Ubuntu: "
                "apt-get install libegl1 libgl1 libglu1-mesa libgl1-mesa-dri"
            ) from error
        finally:
            evaluator.close()
        if not frames:
            raise SetupError(
                "video: the episode ended at its first step, so there is nothing to show"
            )
        options: dict[str, Any] = (
            {"duration": 1000 / _FRAMES_PER_SECOND, "loop": 0}
            if self._is_gif
            else {"fps": _FRAMES_PER_SECOND, "macro_block_size": 2, "ffmpeg_log_level": "error"}
        )
        self._path.parent.mkdir(parents=True, exist_ok=True)
        imageio.mimwrite(self._path, frames, **options)
