"""Loading, exporting and pairing saved policies."""

from contextlib import closing
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn

from truestep.components import SetupError
from truestep.pipelines import crossplay, evaluate, export, load_policy, load_run
from truestep.recipes import mappo, ppo
from truestep.recipes.command import main

from helpers import SMALL_PPO, SMALL_VMAS, start, take

SHORT = {"total_frames": 128, "lr": 0.05}


def trained(recipe, run_dir="run", parts=None, **settings):
    small = SMALL_VMAS if recipe is mappo else SMALL_PPO
    config = recipe.Config(**small | SHORT | settings, run_dir=run_dir)
    pipeline = recipe.build(config, **parts or {})
    list(pipeline)
    return pipeline


def acted(actor, observation, **state):
    with torch.no_grad():
        return actor.act({"observation": torch.as_tensor(observation), **state}, True)


def test_a_loaded_policy_takes_one_observation_or_a_batch_of_either_kind(no_export):
    actor = trained(ppo, env="Pendulum-v1").learner.actor
    policy, batch = load_policy("run"), np.random.default_rng(0).normal(size=(5, 3))
    expected = acted(actor, batch)["action"]
    assert isinstance(policy(batch), np.ndarray)
    np.testing.assert_allclose(policy(batch), expected, atol=1e-6)
    np.testing.assert_allclose(policy(batch[2].tolist()), expected[2], atol=1e-6)
    torch.testing.assert_close(policy(torch.from_numpy(batch[1])), expected[1])
    with pytest.raises(SetupError, match=r"shape \(3,\), or a batch of them, but got \(5, 2\)"):
        policy(batch[:, :2])


def test_a_loaded_policy_obeys_the_mask_of_the_info(no_export):
    trained(ppo, env="Taxi-v4")
    policy = load_policy("run")
    for action in range(6):
        assert policy(17, np.eye(6, dtype=np.int8)[action]) == action
    assert gymnasium.spaces.Discrete(6).contains(policy(17, np.ones(6)))
    with pytest.raises(SetupError, match="needs the action_mask"):
        policy(17)


@pytest.mark.parametrize("exported", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_loaded_policy_keeps_its_memory_until_reset(exported, request):
    if not exported:
        request.getfixturevalue("no_export")
    actor = trained(ppo, env="Pendulum-v1", memory="lstm", memory_size=4).learner.actor
    policy, steps = load_policy("run"), torch.randn(3, 2, 3)
    first = acted(actor, steps[0], **actor.initial_state(2))
    second = acted(actor, steps[1], **first["next"])
    torch.testing.assert_close(policy(steps[0]), first["action"])
    torch.testing.assert_close(policy(steps[1]), second["action"])
    policy.reset(np.array([True, False]))
    cleared, kept = policy(steps[0])
    torch.testing.assert_close(cleared, first["action"][0])
    torch.testing.assert_close(kept, acted(actor, steps[0], **second["next"])["action"][1])
    with pytest.raises(SetupError, match=r"call reset\(\) first"):
        policy(steps[0, 0])
    policy.reset()
    torch.testing.assert_close(policy(steps[0, 1]), first["action"][1])


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"actor_network": "attention", "memory": "gru"}])
def test_a_policy_with_shared_parameters_takes_any_number_of_agents(settings):
    actor = trained(mappo, env_kwargs={"n_agents": 3}, **settings).learner.actor
    ((group, policy),) = load_policy("run").items()
    for agents in (1, 8):
        seen = torch.randn(2, agents, 18)
        state = {k: v[:, :1].expand(2, agents, -1) for k, v in actor.initial_state(2).items()}
        policy.reset()
        torch.testing.assert_close(policy(seen), acted(actor, seen, **state)["action"])
    assert load_policy("run")({group: np.zeros((5, 18))})[group].shape == (5, 2)


@pytest.mark.slow
def test_separate_parameters_refuse_another_number_of_agents():
    trained(mappo, env_kwargs={"n_agents": 3}, share_parameters=False)
    (policy,) = load_policy("run").values()
    with pytest.raises(SetupError, match="3 agents"):
        policy(np.zeros((8, 18)))


@pytest.mark.slow
def test_a_recurrent_encoder_from_python_is_evaluated_through_its_file():
    parts = {"encoder": lambda space: nn.Linear(space.shape[0], 5)}
    pipeline = trained(ppo, parts=parts, env="Pendulum-v1", memory="gru", max_episode_steps=20)
    np.testing.assert_allclose(evaluate("run", 4)[""], pipeline.evaluate(4)[""], rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"env": "Pendulum-v1", "memory": "gru"}, {"env": "CartPole-v1"}]
)
def test_onnxruntime_acts_as_the_best_checkpoint_does(settings, no_export):
    import onnxruntime

    trained(ppo, eval_episodes=1, max_episode_steps=9, **settings)
    main(["export", "run", "--best", "--onnx"])
    session = onnxruntime.InferenceSession("run/best-policy.onnx")
    inputs = {x.name: np.zeros((5, x.shape[1]), np.float32) for x in session.get_inputs()}
    inputs["observation"] += np.random.default_rng(0).normal(size=inputs["observation"].shape)
    expected = load_policy("run", best=True)(inputs["observation"])
    np.testing.assert_allclose(session.run(["action"], inputs)[0], expected, atol=1e-5)


def test_a_chosen_checkpoint_is_played_and_exported(no_export):
    with closing(start(env="Pendulum-v1", max_episode_steps=5, lr=0.05)) as pipeline:
        take(pipeline, 2)
        early, seen = pipeline.evaluate(4)[""], torch.randn(4, 3)
        actions = acted(pipeline.learner.actor, seen)["action"]
        take(pipeline, 2)
    np.testing.assert_array_equal(evaluate("run", 4, checkpoint=2)[""], early)
    np.testing.assert_array_equal(evaluate("run/checkpoints/iteration-00000002.pt", 4)[""], early)
    assert (evaluate("run", 4)[""] != early).all()
    (file,) = export("run", checkpoint=2, out="elsewhere")
    assert file == Path("elsewhere/iteration-00000002-policy.pt2")
    torch.testing.assert_close(torch.export.load(file).module()(seen), actions)
    with pytest.raises(SetupError, match=r"has no checkpoint 3\. It has: iteration-00000002"):
        evaluate("run", checkpoint=3)


def test_env_kwargs_win_over_the_last_value_of_a_curriculum(no_export):
    trained(ppo, env="Pendulum-v1", max_episode_steps=9, curriculum={"g": 3.0})
    usual, same, other = (evaluate("run", 2, env_kwargs=x)[""] for x in ({}, {"g": 3}, {"g": 30}))
    np.testing.assert_array_equal(usual, same)
    assert (usual != other).all()


def test_a_loaded_run_gives_its_critic_and_episodes_with_their_info(no_export):
    critic = trained(ppo, env="Taxi-v4", max_episode_steps=7).learner.critic
    with load_run("run") as run:
        first, second = run.collect(2, deterministic=False)
        values = run.values(second)
    assert first.shape == second.shape == (7,)
    assert second["next", "done"].flatten().tolist() == [False] * 6 + [True]
    assert second["next", "info", "prob"].tolist() == [1.0] * 7
    expected = critic(TensorDict(observation=second["observation"]))["state_value"][:, 0]
    torch.testing.assert_close(values, expected)
    torch.testing.assert_close(run.critic()(second)["state_value"][:, 0], expected)


@pytest.mark.slow
def test_crossplay_pairs_each_run_s_group_with_each_run_s_others(no_export, capsys):
    # Without shaping, untrained agents' returns are mostly 0, whoever plays.
    task = {"env": "simple_tag", "env_kwargs": {"shape_agent_rew": True}, "total_frames": 64}
    first = trained(mappo, "a", **task)
    second = trained(mappo, "=b$", **task, seed=1, hidden_sizes=(5,))
    pairings = crossplay(["a", "=b$"], 4)
    assert (len(set(pairings.names)), pairings.group) == (2, "adversary")
    main(["eval", "a", "--episodes=4", "--group", "agent==b$"])
    assert f"agent: mean return {pairings.returns['agent'][0, 1].mean():.5g}" in (
        capsys.readouterr().out
    )
    np.testing.assert_array_equal(pairings.returns["agent"][0, 0], first.evaluate(4)["agent"])
    first.policy.policies[1] = second.learners["agent"].actor
    np.testing.assert_array_equal(pairings.returns["agent"][0, 1], first.evaluate(4)["agent"])
    assert (pairings.returns["agent"][0, 1] != pairings.returns["agent"][1, 0]).any()


@pytest.mark.slow
def test_the_crossplay_command_writes_a_table_and_a_heat_map(no_export):
    for seed in (0, 1):
        trained(mappo, f"runs/{seed}", env="simple_tag", total_frames=64, seed=seed)
    main(["crossplay", "runs", "--episodes=2", "--table=t.csv", "--plot=p.pdf"])
    assert len(Path("t.csv").read_text().splitlines()) == 5
    assert Path("p.pdf").read_bytes().startswith(b"%PDF")
    trained(mappo, "other", total_frames=64)
    with pytest.raises(SetupError, match=r"plays simple_tag, but .*other plays navigation"):
        crossplay(["runs/0", "other"])
    with pytest.raises(SetupError, match="has only one"):
        crossplay(["other", "other"])
