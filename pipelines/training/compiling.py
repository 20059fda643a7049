"""Whether compiling pays. That follows from the settings alone, so that a seed gives one run."""

import torch

from truestep.components.compile.effort import Effort, obstacle
from truestep.components.notices import notice
from truestep.pipelines import context
from truestep.pipelines.settings.base import RunSettings
from truestep.pipelines.settings.envs import TeamEnvSettings

# What compiling saves, in seconds on one core of a fast processor. These are at the low end.
_PER_MINIBATCH, _PER_ROW, _PER_STEP, _PER_TEAM_STEP = 1.5e-3, 1e-6, 5e-5, 1e-3
# What it must save: as much as it costs with an empty cache, and for Inductor ten times that.
_QUICK, _QUICK_FOR_TEAMS, _PATIENT = 4.0, 5.0, 600.0
# A run that may stop early, or that counts episodes, is taken to be this short.
_SHARE_BEFORE_STOPPING, _FRAMES_PER_EPISODE = 0.1, 20


def choose_effort(config: RunSettings, device: torch.device) -> Effort:
    if not config.compile or context.playing.get():
        return Effort.NONE
    effort = Effort.PATIENT if config.compile is True else _worth(config, device)
    if effort and (reason := obstacle()):
        notice(f"Training without compilation, because {reason}.")
        return Effort.NONE
    return effort


def _worth(config: RunSettings, device: torch.device) -> Effort:
    if device.type != "cpu":
        return Effort.NONE
    limits = [config.total_frames, (config.total_episodes or 0) * _FRAMES_PER_EPISODE]
    frames = min(filter(None, limits), default=10**9)
    is_team = isinstance(config, TeamEnvSettings)
    rows = config.rows_learnt_from(frames)
    saved = frames / config.num_envs * (_PER_TEAM_STEP if is_team else _PER_STEP)
    saved += rows / getattr(config, "minibatch_size", 1) * _PER_MINIBATCH + rows * _PER_ROW
    if config.stop_at_return is not None:
        saved *= _SHARE_BEFORE_STOPPING
    if saved >= _PATIENT:
        return Effort.PATIENT
    return Effort.QUICK if saved >= (_QUICK_FOR_TEAMS if is_team else _QUICK) else Effort.NONE
