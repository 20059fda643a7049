"""Changing any setting of any recipe changes the run, unless it is listed here with the reason.

A new recipe or setting falls under this by itself. Its other value is made from its type.
"""

import functools
import json
import tempfile

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from truestep.components import EnvError
from truestep.pipelines.runs.origin import load_recipe
from truestep.pipelines.settings.fields import mentioned_types
from truestep.pipelines.settings.files import read_settings
from truestep.recipes.catalog import RECIPES, settings_of, varied_by

import pettingzoo_envs
import scenarios
from helpers import weights

NO_EFFECT_ON_RESULTS = {
    "run_dir": "where the run is written",
    "label": "what it is called",
    "loggers": "where else it is logged",
    "allow_unused": "it only lifts an error",
    "buffer_dir": "where the buffer is kept",
    "checkpoint_every": "when it is saved",
    "keep_checkpoints": "how much is kept",
    "replay_episodes": "only a resume uses it",
    "device": "where it is computed",
    "threads": "how it is computed",
    "compile": "how it is computed",
    "env_workers": "where the environments run",
    "check_scenario": "it only lifts an error",
    "unread_entries": "the same",
    "micro_batch_size": "it changes memory alone",
}
# The other recipes only change the defaults of these.
OWN_BUILDS = [name for name in RECIPES if varied_by(name) == name]
NOTHING_TO_APPLY_TO = {
    # Continuous actions have no masks, and Atari lacks them.
    "td3": {"action_masks", "atari"},
    "maddpg": {
        "action_masks",
        "env_state",
        "memory",
        "continuous_actions",
        "multidiscrete_actions",
    },
    "dqn": {"critic_observations", "behavior_version"},
    "masac": {"memory", "multidiscrete_actions"},
    "happo": {"share_parameters", "agent_ids", "actor_network", "critic_network"}
    | {"attention_radius", "agent_positions"},
    "qmix": {"continuous_actions", "multidiscrete_actions", "behavior_version"},
}

SMALL = {
    "preset": False,
    "hidden_sizes": [4],
    "num_envs": 2,
    "max_episode_steps": 5,
    "total_frames": 16,
    "minibatch_size": 4,
    "eval_episodes": 1,
    "eval_every": 0,
    "checkpoint_every": 0,
    "frames_per_batch": 8,
    "epochs": 2,
    "frames_per_iteration": 8,
    "buffer_size": 100,
    "warmup_frames": 6,
    "updates_per_frame": 0.5,
    "lr": 0.1,
}


class Adjustable(gymnasium.Env):
    """Observes a Dict, and has a use for each setting of a single agent."""

    def __init__(self, choices=False, gain=1.0, length=None):
        self.choices, self.gain, self.length = choices, gain, length
        self.action_space = spaces.Discrete(3) if choices else spaces.Box(-1, 1, (1,))
        self.observation_space = spaces.Dict(x=spaces.Box(-9, 9, (2,)), y=spaces.Box(-9, 9, (1,)))

    def show(self):
        values = self.np_random.random(3, np.float32)
        info = {"action_mask": np.array([1, 0, 1])} if self.choices else {}
        return {"x": values[:2], "y": values[2:]}, info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.show()

    def step(self, action):
        observation, info = self.show()
        self.steps += 1
        return (
            observation,
            self.gain * float(np.sum(action) + observation["y"][0]),
            self.steps == self.length,
            False,
            info,
        )


ADJUSTABLE, GATHER = f"{__file__}:Adjustable", scenarios.path("Gather")
DOORS = {"env": pettingzoo_envs.path("Doors")}
RACE = {"env": scenarios.path("Race"), "teams": {"first": ["blue"]}}
SELF_PLAY = RACE | {"self_play": {"blue": "red"}, "total_frames": 48}
ATTENDS = {"actor_network": "attention", "agent_positions": [0, 1]}


def stand_still(observation):
    return torch.zeros(len(observation), 2)


def choose_first(observation):
    return torch.zeros(len(observation), dtype=torch.int64)


def special_cases(is_team):
    """By setting: what else it needs in order to matter, and another value if its type has none."""
    own_env = {"env_kwargs": ({}, {"constant_reward": 2.0} if is_team else {"gain": 2.0})}
    return own_env | {
        "env": ({}, "balance" if is_team else "Pendulum-v1"),
        "groups": ({}, {"agents": {"lr": 0.5}}),
        "total_episodes": ({"total_frames": 64}, 1),
        "eval_every": ({}, 8),
        "stop_at_return": ({"eval_every": 8}, -1e9),
        "eval_max_steps": (
            {"max_episode_steps": None, "eval_max_steps": 3}
            | {"env_kwargs": {"ends": [4] * 2} if is_team else {"length": 4}, "eval_episodes": 2},
            100,
        ),
        "scenario_state": ({"env": scenarios.path("Hidden")}, False),
        "teams": ({"env_kwargs": {"unlike": True}}, {"all": ["agent_0", "agent_1"]}),
        "self_play": (RACE, {"blue": "red"}),
        "pool_size": (SELF_PLAY | {"pool_size": 1}, 3),
        "pool_every": (SELF_PLAY, 1000),
        "td_lambda": ({"sequence_length": 2, "td_lambda": 0.1}, 0.9),
        "td_loss": ({"lr": 1.0}, "huber"),
        "max_grad_norm": ({"optimizer": "sgd"}, 1e-3),
        "accumulate": ({"accumulate": 1}, 2),
        "target_kl": ({}, 1e-9),
        "target_noise": ({}, 0.4),
        "target_noise_clip": ({"target_noise": 1.0}, 0.01),
        "buffer_size": ({}, 3),
        "priority_exponent": ({"prioritized_replay": True}, 0.9),
        "importance_exponent": ({"prioritized_replay": True}, 0.9),
        "epsilon": ({"epsilon": 0.0}, 1.0),
        "double_q": ({"target_update_every": 100, "lr": 1.0, "td_loss": "squared"}, False),
        # Beyond 1, the size of an error does not change the gradient of the Huber loss.
        "tau": ({"td_loss": "squared"}, 0.5),
        "target_update_every": ({"td_loss": "squared"}, 2),
        "mixer_size": ({"mixing": "monotonic"}, 4),
        "hidden_sizes": ({}, [5]),
        "actor_observations": ({}, ["x"]),
        "critic_observations": ({}, ["x"]),
        "action_masks": ({"env_kwargs": {"choices": True}}, False),
        "env_state": (DOORS, False),
        "curriculum": ({}, {"world.agents.0.mass": 3} if is_team else {"gain": 3}),
        "memory": ({"sequence_length": 2}, "gru"),
        "curiosity": ({}, "e3b"),
        "curiosity_weight": ({"curiosity": "icm"}, 1.0),
        "curiosity_lr": ({"curiosity": "e3b"}, 0.1),
        "memory_size": ({"memory": "gru", "memory_size": 3, "sequence_length": 2}, 4),
        "sequence_length": ({"memory": "gru", "memory_size": 3}, 2),
        "attention_radius": (ATTENDS, 0.01),
        "agent_positions": (ATTENDS | {"attention_radius": 0.5}, [2]),
        "multidiscrete_actions": ({"continuous_actions": False}, True),
        "inactive_rewards": ({"env_kwargs": {"drop_at": 2, "late_reward": 1.0}}, "ignore"),
        "behavior_version": ({"hidden_sizes": [1]}, 1),
        "atari": ({"env": "ALE/Pong-v5"}, {"screen_size": 42}),
    }


def other_value(field, value):
    kinds = mentioned_types(field.annotation)
    if bool in kinds:
        return not value
    if isinstance(value, str):
        return next(kind for kind in reversed(kinds) if isinstance(kind, str) and kind != value)
    if int in kinds:
        return 2 if value in (None, 0) else 2 * value
    return value / 2 if value else 0.25


@functools.cache
def outcome(recipe, settings_text):
    module = load_recipe(recipe)
    settings = {
        k: v for k, v in json.loads(settings_text).items() if k in module.Config.model_fields
    }
    if recipe == "dqn" and settings["env"] == ADJUSTABLE:
        settings["env_kwargs"] = settings.get("env_kwargs", {}) | {"choices": True}
    elif recipe == "dqn" and settings["env"] == "Pendulum-v1":
        settings["env"] = "CartPole-v1"
    with tempfile.TemporaryDirectory() as folder:
        pipeline = module.build(module.Config(**settings, run_dir=folder))
        # Not the whole rows: they repeat some settings, whether or not those were obeyed.
        rows = [{k: v for k, v in row.items() if k.endswith("/return")} for row in pipeline]
    return rows, weights(pipeline).tolist()


def cases():
    seen = set()
    for recipe in OWN_BUILDS:
        for name in settings_of(recipe).model_fields:
            if name not in {*NO_EFFECT_ON_RESULTS, *NOTHING_TO_APPLY_TO.get(recipe, ())}:
                # Each setting is tried quickly in the first recipe that has it.
                is_slow = name in seen or name == "atari"
                yield pytest.param(recipe, name, marks=[pytest.mark.slow] if is_slow else [])
                seen.add(name)


@pytest.mark.parametrize(("recipe", "name"), list(cases()))
@pytest.mark.slow
def test_changing_a_setting_changes_the_run(recipe, name, no_export):
    config_class = load_recipe(recipe).Config
    fields = config_class.model_fields
    is_team = "groups" in fields
    base = SMALL | {"env": GATHER if is_team else ADJUSTABLE}
    if name == "action_masks" and is_team:
        outcome(recipe, json.dumps(base | DOORS))
        with pytest.raises(EnvError, match="a locked door was tried"):
            outcome(recipe, json.dumps(base | DOORS | {name: False}))
        return
    if name in special_cases(is_team):
        needs, value = special_cases(is_team)[name]
        base |= needs
    elif name == "frozen":
        base, name, value = base | {"env": "simple_tag"}, "groups", {"agent": {"frozen": True}}
    elif name == "members":
        name, value = "groups", {"scouts": {"members": ["agent_0"]}}
    elif name == "played_by":
        player = "stand_still" if fields["continuous_actions"].default else "choose_first"
        base, name = base | {"env": "simple_tag"}, "groups"
        value = {"agent": {"played_by": f"{__file__}:{player}"}}
    elif name == "init_from":
        own = {k: v for k, v in base.items() if k in fields}
        if recipe == "dqn":
            own["env_kwargs"] = {"choices": True}
        load_recipe(recipe).build(config_class(**own, run_dir="other")).run()
        value = "other"
    elif name == "preset":
        tuned = read_settings(config_class.presets_file)
        env = next(iter(tuned)).replace("*", "Pong-v5")
        assert config_class(env=env).to_data() != config_class(env=env, preset=False).to_data() | {
            "preset": True
        }
        return
    else:
        value = other_value(fields[name], base.get(name, fields[name].default))
    assert outcome(recipe, json.dumps(base | {name: value})) != outcome(recipe, json.dumps(base))
