"""Games and settings for the multi-agent off-policy recipes."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from truestep.recipes import maddpg, masac

import pettingzoo_envs
import scenarios
from helpers import SMALL

SMALL_TEAMS = SMALL | {
    "num_envs": 2,
    "max_episode_steps": 5,
    "warmup_frames": 12,
    "frames_per_iteration": 12,
    "updates_per_frame": 0.25,
    "minibatch_size": 16,
}
DROPPING_OUT = {"env": scenarios.path("Gather"), "env_kwargs": {"drop_at": 2, "unlike": True}}
TD3_S_ADDITIONS = {"num_critics": 2, "policy_delay": 2, "target_noise": 0.2}
ATTENTION = {"actor_network": "attention", "critic_network": "attention"}
# Each has agents that become inactive.
VARIANTS = {
    "maddpg": (maddpg, DROPPING_OUT | TD3_S_ADDITIONS | {"share_parameters": False}),
    "masac": (masac, DROPPING_OUT | ATTENTION | {"normalize_observations": True}),
    "masked": (masac, {"env": pettingzoo_envs.path("SavedDoors")}),
    "mixed": (masac, {"env": pettingzoo_envs.path("Script")}),
}


def path(name):
    return f"{__file__}:{name}"


def build(recipe, parts=None, **settings):
    return recipe.build(recipe.Config(**SMALL_TEAMS | settings), **(parts or {}))


class ContinuousScript(pettingzoo_envs.Script):
    def action_space(self, agent):
        return spaces.Box(-1, 1, (2,))


class Secrets(ParallelEnv):
    """In one step, each agent is paid what the other two see plus what they do.

    They see -1 or 1, so a critic that is not told has a squared error of at least 2.
    """

    metadata = {"name": "secrets"}  # noqa: RUF012

    def __init__(self, discrete=False):
        self.possible_agents, self.discrete = ["team_0", "team_1", "rival_0"], discrete

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2) if self.discrete else spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.random = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.seen = {a: self.random.choice([-1, 1], 1).astype(np.float32) for a in self.agents}
        return self.seen, {agent: {} for agent in self.agents}

    def step(self, actions):
        done = {a: 2.0 * x - 1 if self.discrete else x[0] for a, x in actions.items()}
        rewards = {
            agent: sum(self.seen[other][0] + done[other] for other in actions if other != agent)
            for agent in actions
        }
        self.agents, ended = [], dict.fromkeys(actions, True)
        return self.seen, rewards, ended, dict.fromkeys(actions, False), {a: {} for a in actions}
