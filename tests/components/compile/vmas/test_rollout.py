"""A native rollout against the same programs, run one step at a time."""

import pytest
import torch
from vmas.scenarios import navigation

from truestep.components.compile.vmas.rollout import NativeRollout
from truestep.recipes import mappo, qmix

from helpers import quick_only, weights


class Hasty(navigation.Scenario):
    """Its worlds end at all sorts of times, and its agents drop out."""

    batched_reset = True

    def make_world(self, batch_dim, device, **kwargs):
        return super().make_world(batch_dim, device, n_agents=2, collisions=False, **kwargs)

    def done(self):
        return self.world.agents[0].state.vel.norm(dim=-1) > 0.25

    def info(self, agent):
        return super().info(agent) | {"active": agent.state.pos[:, 0] < 0.8}


class Noisy(Hasty):
    def observation(self, agent):
        seen = super().observation(agent)
        return seen + 0.1 * torch.randn_like(seen)


class Remembering(Hasty):
    """Keeps a tensor that the physics has replaced, and counts in place."""

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        self.before = self.world.agents[0].state.pos.clone()
        self.count = torch.zeros(self.world.batch_dim)

    def pre_step(self):
        self.earlier, self.before = self.before, self.world.agents[0].state.pos
        self.count += 1

    def reward(self, agent):
        return (agent.state.pos - self.earlier).sum(-1) + self.count


class Branching(Hasty):
    def reward(self, agent):
        is_fast = self.world.agents[1].state.vel.max() > 0.3
        return super().reward(agent) + (1.0 if is_fast else 0.0)


CASES = {
    "time limits": (mappo, {"env": "simple_spread", "continuous_actions": False}, None),
    "cached resets": (mappo, {}, Hasty),
    "draws": (mappo, {}, Noisy),
    "aliases": (mappo, {}, Remembering),
    "branches": (mappo, {}, Branching),
    "memory": (mappo, {"memory": "gru", "memory_size": 8, "sequence_length": 4}, Hasty),
    "groups": (mappo, {"env": "simple_tag"}, None),
    "joints": (mappo, {"env": "balance"}, None),
    "discovery": (mappo, {"env": "discovery", "env_kwargs": {"targets_respawn": False}}, None),
    "football": (mappo, {"env": "football", "env_kwargs": {"ai_red_agents": False}}, None),
    "curriculum": (
        mappo,
        {"curriculum": {"final_reward": {"kind": "linear", "start": 0, "end": 1}}},
        Hasty,
    ),
    "off-policy": (
        qmix,
        {"collection_steps": 40, "warmup_frames": 0, "updates_per_frame": 0.01},
        Hasty,
    ),
}


def train(case):
    recipe, settings, scenario = CASES[case]
    sizes = (
        {"frames_per_batch": 280, "epochs": 1} if recipe is mappo else {"frames_per_iteration": 280}
    )
    config = recipe.Config(
        **settings | sizes,
        num_envs=7,
        total_frames=1120,
        max_episode_steps=23,
        eval_episodes=0,
        check_scenario=False,
        preset=False,
        compile=True,
    )
    pipeline = recipe.build(config, env=scenario)
    rows = [{k: v for k, v in row.items() if "second" not in k} for row in pipeline]
    return pipeline, rows


@pytest.mark.parametrize("case", quick_only(list(CASES), "cached resets", "aliases"))
def test_a_native_rollout_changes_no_bit(case, monkeypatch, no_export):
    native, rows = train(case)
    assert native.collector.native_steps > 100
    monkeypatch.setattr(NativeRollout, "serves", lambda env: False)
    stepwise, expected = train(case)
    assert stepwise.collector.native_steps == 0
    assert repr(rows) == repr(expected)
    assert torch.equal(weights(native), weights(stepwise))
