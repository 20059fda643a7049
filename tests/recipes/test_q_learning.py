"""The recipes dqn, qmix, vdn and iql, and prioritised replay in a run."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from q_games import SMALL_Q, Corridor, TwoStepGame
from torch import nn
from torchrl.data import LazyTensorStorage, OneHot, TensorDictReplayBuffer
from torchrl.envs import GymEnv, RenameTransform, TransformedEnv
from torchrl.modules import MLP, QValueActor

from truestep.components import Linear, SetupError
from truestep.pipelines import resume
from truestep.recipes import dqn, iql, qmix, sac, td3, vdn

import pettingzoo_envs
import scenarios
from helpers import SUPPORT, assert_same_run, run_process, take, torchrun, weights

pytestmark = pytest.mark.usefixtures("no_export")

FORBIDDING = {"env": f"{SUPPORT / 'q_games.py'}:Forbidding"}
TWO_STEP = {"env": f"{SUPPORT / 'q_games.py'}:TwoStepGame"}
LEAVING = {"env": scenarios.path("Gather"), "env_kwargs": {"drop_at": 2}, "max_episode_steps": 5}
TASKS = {dqn: FORBIDDING, qmix: LEAVING, vdn: LEAVING, iql: LEAVING, sac: {}, td3: {}}
FALLING = Linear(start=1.0, end=0.1, duration=60)


def build(recipe, parts=None, **settings):
    task = {} if "env" in settings or "env" in (parts or {}) else TASKS[recipe]
    return recipe.build(recipe.Config(**SMALL_Q | task | settings), **parts or {})


def named(recipe):
    return recipe.__name__.rpartition(".")[2] if hasattr(recipe, "Config") else None


@pytest.mark.parametrize("recipe", TASKS, ids=named)
def test_updates_with_priorities_do_not_depend_on_the_split(recipe, float64):
    results = []
    for split in ({}, {"minibatch_size": 8, "accumulate": 2, "micro_batch_size": 5}):
        pipeline = build(
            recipe, prioritized_replay=True, n_step=2, inverse_dynamics_weight=1, **split
        )
        take(pipeline, 2)
        results.append([weights(pipeline), pipeline.learner.buffer.sampler.priorities])
    assert len(results[0][1].unique()) > 15
    torch.testing.assert_close(*results, rtol=0, atol=1e-10)


@pytest.mark.slow
def test_two_ranks_equal_one_process():
    job = run_process(*torchrun(2, SUPPORT / "q_on_ranks.py"))
    assert job.returncode == 0, job.stderr


@pytest.mark.parametrize("recipe", [dqn, qmix], ids=named)
def test_a_run_resumes_exactly(recipe):
    settings = {"epsilon": FALLING, "importance_exponent": Linear(start=0.4, end=1, duration=80)}
    settings |= {"prioritized_replay": True, "n_step": 2, "buffer_size": 30, "total_frames": 80}
    settings |= {"tau": 1, "target_update_every": 3, "checkpoint_every": 20}
    if recipe is dqn:
        settings["env"] = "Taxi-v4"
    list(build(recipe, run_dir="whole", **settings))
    pipeline = build(recipe, run_dir="parts", **settings)
    take(pipeline, 3)
    pipeline.close()
    list(resume("parts"))
    assert_same_run("whole", "parts")


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [dqn, qmix], ids=named)
def test_compiling_changes_nothing_while_epsilon_falls(recipe, float64, without_inductor, caplog):
    task = {"prioritized_replay": True} | ({} if recipe is dqn else TWO_STEP)
    pipelines = [build(recipe, epsilon=FALLING, compile=on, **task) for on in (False, True)]
    for pipeline in pipelines:
        take(pipeline, 5)
    assert len(pipelines[1].learner.stepper.graphs) == 1
    assert "without compilation" not in caplog.text
    torch.testing.assert_close(*map(weights, pipelines), rtol=0, atol=1e-10)


@pytest.mark.parametrize("double_q", [False, True])
def test_values_never_rise_to_that_of_a_forbidden_action(double_q):
    table = {"hidden_sizes": (), "optimizer": "sgd", "lr": 0.5, "tau": 1, "double_q": double_q}
    pipeline = build(dqn, {"env": Corridor}, gamma=0.5, updates_per_frame=3, **table)
    actor = pipeline.learner.actor
    actor.head.bias.data[1] = 100
    take(pipeline, 3)
    values = actor.action_values({"observation": torch.arange(3)})
    assert values[:, 0].tolist() == pytest.approx([1.75, 1.5, 1], abs=0.02)


def test_a_hard_target_is_copied_at_every_nth_update():
    pipeline = build(dqn, tau=1, target_update_every=3)
    stepper, is_a_copy = pipeline.learner.stepper, []
    loss = stepper.terms["dqn"].loss

    def compare():
        is_a_copy.append((loss.target_value_network_params == loss.value_network_params).all())

    stepper.add_hook("compare", compare)
    take(pipeline, 3)
    assert is_a_copy == [False, False, True, False, False, True, False, False]


def one_hot_actor(outputs=4):
    """As TorchRL's tutorial has it: a lazy first layer, one-hot actions, and no mask."""
    return QValueActor(MLP(out_features=outputs, num_cells=[8]), spec=OneHot(outputs))


def test_a_torchrl_actor_trains_and_keeps_to_the_mask():
    actor = one_hot_actor()
    pipeline = build(dqn, {"actor": actor}, epsilon=0.0, eval_episodes=1)
    before = [parameter.clone() for parameter in actor.parameters()]
    take(pipeline, 2)
    assert not any(map(torch.equal, before, actor.parameters()))
    assert pipeline.evaluate()[""].min() >= 5


def test_a_torchrl_actor_reads_a_torchrl_environment_s_own_key():
    def make_env():
        return TransformedEnv(GymEnv("CartPole-v1"), RenameTransform(["observation"], ["cart"]))

    layer = nn.Linear(4, 2)
    actor = QValueActor(layer, in_keys=["cart"], spec=OneHot(2))
    pipeline = build(dqn, {"env": make_env, "actor": actor}, num_envs=1)
    assert take(pipeline, 2)[-1]["updates"] == 4
    rows = pipeline.learner.buffer[:]
    assert pipeline.learner.actor.action_values(rows).equal(layer(rows["observation"]))


class Lamp(gymnasium.Env):
    """Pays for the action that says whether the image is bright."""

    observation_space, action_space = spaces.Box(0, 255, (8, 8, 1), np.uint8), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.is_on = int(self.np_random.integers(2))
        return np.full((8, 8, 1), 255 * self.is_on, np.uint8), {}

    def step(self, action):
        return np.zeros((8, 8, 1), np.uint8), float(action == self.is_on), True, False, {}


def test_dqn_learns_from_images():
    pipeline = build(
        dqn, {"env": Lamp}, hidden_sizes=(32,), lr=3e-3, updates_per_frame=1, threads=1
    )
    take(pipeline, 3)
    assert pipeline.evaluate(20)[""].mean() == 1


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "outcome"), [(qmix, 8), (vdn, 7)], ids=named)
def test_only_a_monotonic_mixer_finds_the_best_of_the_two_step_game(recipe, outcome):
    settings = {"epsilon": 1.0, "hidden_sizes": (32,), "td_loss": "squared"}
    settings |= {"warmup_frames": 400, "frames_per_iteration": 400, "updates_per_frame": 0.5}
    settings |= {"minibatch_size": 64, "lr": 0.02, "tau": 0.2, "share_parameters": False}
    pipeline = build(recipe, **TWO_STEP, **settings)
    take(pipeline, 2)
    assert pipeline.evaluate(1)["agents"].tolist() == [outcome]


@pytest.mark.slow
def test_qmix_solves_a_game_with_masks_a_state_and_agents_that_come_and_go():
    settings = {"hidden_sizes": (32,), "lr": 0.01, "tau": 0.1, "gamma": 0.5, "epsilon": 0.5}
    settings |= {"warmup_frames": 400, "frames_per_iteration": 400, "updates_per_frame": 0.5}
    pipeline = build(qmix, env=pettingzoo_envs.path("Doors"), minibatch_size=64, **settings)
    take(pipeline, 2)
    assert pipeline.evaluate(40)["walker"].mean() == pytest.approx(2)


def test_groups_mix_in_their_own_ways_and_have_their_own_priorities():
    groups = {"adversary": {"mixer_size": 3}, "agent": {"mixing": "independent", "epsilon": 0.25}}
    pipeline = build(qmix, env="simple_tag", groups=groups, prioritized_replay=True, epsilon=0.5)
    row = take(pipeline, 2)[-1]
    assert (row["adversary/epsilon"], row["agent/epsilon"]) == (0.5, 0.25)
    assert pipeline.learners["adversary"].critic.network.embed_dim == 3
    assert pipeline.learners["agent"].critic is None
    assert list(pipeline.learners["agent"].buffer.sampler.state_dict()["learners"]) == list(groups)


def test_the_mixer_reads_discrete_observations_one_hot():
    class Numbered(TwoStepGame):
        observations = spaces.Discrete(3)

        def show(self):
            return self.for_all(self.game)

    pipeline = build(qmix, {"env": Numbered})
    assert take(pipeline, 2)[-1]["updates"] == 4
    assert pipeline.learner.critic.network.state_dim == 2 * 3


def test_a_mixer_size_without_a_mixer_is_reported(caplog):
    build(vdn, mixer_size=7, **TWO_STEP)
    assert "No part of this run uses mixer_size" in caplog.text


def test_a_frozen_group_acts_greedily_from_the_start():
    pipeline = build(qmix, env="simple_tag", groups={"agent": {"frozen": True}})
    take(pipeline, 2)
    rows = pipeline.learners["adversary"].buffer[:]["agent"]
    assert rows["action"].equal(pipeline.learners["agent"].actor.act(rows)["action"])


def test_a_user_s_mixer_trains_on_the_normalised_state():
    class Weighted(nn.Linear):
        def forward(self, values, state):
            return (super().forward(state).exp() * values[..., 0]).sum(-1, keepdim=True)

    parts = {"mixer": lambda agents, size: Weighted(size, agents)}
    pipeline = build(qmix, parts, normalize_observations=True)
    mixer = pipeline.learner.critic
    before = mixer.network.weight.clone()
    take(pipeline, 2)
    assert not mixer.network.weight.equal(before)
    assert mixer.preprocessor.normalizer.moments.count == 40


@pytest.mark.parametrize(
    ("recipe", "parts", "settings", "cause"),
    [
        (dqn, {}, {"env": "Pendulum-v1"}, "needs a Discrete action space"),
        (qmix, {}, {"continuous_actions": True}, "needs a Discrete action space"),
        (qmix, {}, {"multidiscrete_actions": True}, "needs a Discrete action space"),
        (dqn, {}, {"epsilon": 1.5}, "epsilon: must be at most 1"),
        (dqn, {}, {"importance_exponent": 2}, "importance_exponent: must be at most 1"),
        (dqn, {"actor": nn.Linear(4, 4)}, {}, "Pass a plain network as encoder"),
        (dqn, {"actor": one_hot_actor(3)}, {}, r"shape \(2, 4\) here, but gave \(2, 3\)"),
        (dqn, {"actor": QValueActor(nn.Linear(9, 4), spec=OneHot(4))}, {}, "cannot run on"),
        (dqn, {"actor": one_hot_actor(), "encoder": nn.Linear(4, 4)}, {}, "both given"),
        (vdn, {"mixer": lambda agents, size: None}, {}, "mixing is 'sum'"),
        (
            dqn,
            {"buffer": TensorDictReplayBuffer(storage=LazyTensorStorage(9))},
            {"prioritized_replay": True},
            "brings its own sampler",
        ),
    ],
    ids=named,
)
def test_what_cannot_work_is_refused(recipe, parts, settings, cause):
    with pytest.raises(SetupError, match=cause):
        build(recipe, parts, **settings)
