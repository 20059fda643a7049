"""MADDPG, MASAC and their independent variants, and the buffer that their groups share."""

import copy

import numpy as np
import pytest
import team_games
import torch
from gymnasium import spaces
from team_games import DROPPING_OUT, VARIANTS, build
from tensordict import TensorDict
from torch import nn

from truestep.components import Linear, SetupError, Spaces
from truestep.components.networks.q_value import AttendedTeammates
from truestep.pipelines import load_policy
from truestep.pipelines.groups import JointState
from truestep.pipelines.training.joint_rows import as_seen_by
from truestep.recipes import iddpg, isac, maddpg, masac

import pettingzoo_envs
from helpers import SUPPORT, quick_only, run_process, take, torchrun, weights


def minibatch_of(pipeline, group, rows):
    """The first rows of the buffer, as the group's main loss gets them, and that loss."""
    learner = pipeline.learners[group]
    term = next(iter(learner.stepper.terms.values()))
    batch = as_seen_by(group, learner.buffer[:rows], JointState(pipeline.spaces))
    term.prepare(batch)
    return batch, term.loss


def torchrl_loss(loss):
    return loss.td3 if hasattr(loss, "td3") else loss.sac


@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize("recipe", [maddpg, masac])
def test_targets_when_one_agent_terminates_and_another_is_truncated(recipe, n_step):
    """The target network adds up the next observations of those who are still there."""
    is_sac = recipe is masac
    settings = {"env": team_games.path("ContinuousScript")}
    if is_sac:  # Red's actions are discrete here.
        settings = {"env": pettingzoo_envs.path("Script"), "initial_alpha": 1e-12}
    layers = {"red": 3 if is_sac else 1, "blue": 1}
    critic = {g: lambda space, n=n: nn.Linear(*space.shape, n) for g, n in layers.items()}
    pipeline = build(
        recipe, {"critic": critic}, **settings, num_envs=1, gamma=0.5, n_step=n_step, lr=0
    )
    take(pipeline, 1)

    found = {}
    for group in ("red", "blue"):
        batch, loss = minibatch_of(pipeline, group, 4)
        inner = torchrl_loss(loss)
        inner.qvalue_network_params.data.zero_()
        inner.target_qvalue_network_params.data.zero_()
        end = -batch["other_actions"].shape[-1]
        inner.target_qvalue_network_params["network", "weight"].data[..., end - 3 : end] = 1
        loss(batch)
        errors = batch["td_error"] if is_sac else batch["td_error"].sqrt()
        found[group] = errors[batch["collector", "mask"]].tolist()

    # red_0 terminates. Then red_1 is truncated, and bootstraps from a state that has it.
    assert found["red"] == pytest.approx([1, 1 + (12 + 13) / 2, 2 + (22 + 23) / 2])
    # Blue's first target stops where red_1 leaves, and its last where blue is truncated.
    middle = 3 + 33 / 2 if n_step == 1 else 3 + 4 / 2 + 43 / 4
    assert found["blue"] == pytest.approx([2 + (22 + 23) / 2, middle, 4 + 43 / 2])


def test_a_frame_is_stored_once_and_the_env_s_state_only_if_it_is_read():
    stored = {}
    for recipe in (masac, isac):
        pipeline = build(recipe, env=pettingzoo_envs.path("Doors"), n_step=2, num_envs=1)
        take(pipeline, 1)
        stored[recipe] = pipeline.learner.buffer[:].exclude("index")
    assert set(stored[isac].keys()) == {"walker"}
    rows = stored[masac]
    assert set(rows.keys()) == {"walker", "state", "next"}
    assert "state" not in rows["walker"]
    # The env's state repeats the observations, so both must be from the same moment.
    for state, own in (
        (rows["state"], rows["walker"]),
        (rows["next", "state"], rows["walker", "next"]),
    ):
        active = own["active"][..., 0]
        assert torch.equal(state.view(-1, 3, 5)[active], own["observation"][active])
    assert rows["walker", "steps_to_next_obs"].unique().tolist() == [1, 2]


def test_the_joined_state_has_zeros_for_an_inactive_agent():
    pipeline = build(maddpg, **DROPPING_OUT, num_envs=1)
    take(pipeline, 1)
    batch, _ = minibatch_of(pipeline, "agent_1", 3)
    # agent_0 and agent_2 see 3 numbers each, and agent_1 sees 5. agent_2 leaves after two steps.
    assert batch["state"].shape == (3, 11)
    assert batch["state"][:, 3:6].any(1).tolist() == [True, True, False]
    assert batch["next", "state"][:, 3:6].any(1).tolist() == [True, False, False]
    assert batch["other_actions"][:, 2:].any(1).tolist() == [True, True, False]
    assert batch["next", "other_actions"][:, 2:].any(1).tolist() == [True, False, False]


def test_the_joined_state_has_choices_one_hot_and_pixels_scaled():
    pixels = spaces.Box(0, 255, (8, 8), np.uint8)
    kinds = {"counters": spaces.Discrete(3, start=1), "watchers": pixels}
    state = JointState({name: Spaces(kind, kind, agents=2) for name, kind in kinds.items()})
    seen = {"counters": torch.tensor([[3, 1]]), "watchers": torch.full((1, 2, 8, 8), 51).byte()}
    joined = state({name: TensorDict(observation=own) for name, own in seen.items()})
    assert joined.shape == (1, *state.space.shape)
    assert joined[0].tolist() == pytest.approx([0, 0, 1, 1, 0, 0] + [0.2] * 128)


class WideState(pettingzoo_envs.Doors):
    def state(self):
        return np.zeros(100_000, np.float32)


def test_a_state_counts_in_the_buffer_s_size_where_it_is_stored():
    settings = {"buffer_size": 5_000_000, "parts": {"env": WideState}}
    build(isac, **settings)
    with pytest.raises(SetupError, match=r"buffer_size: .* 3,72\d.\d GiB"):
        build(masac, **settings)


def test_an_independent_critic_s_attention_knows_no_other_action():
    critic = build(iddpg, critic_network="attention").learner.critic
    batch = TensorDict(observation=torch.randn(1, 4, 18), action=torch.zeros(1, 4, 2))
    before = critic(batch.copy())["state_action_value"]
    batch["action"][0, 1] = 1
    changed = critic(batch)["state_action_value"] != before
    assert changed.flatten().tolist() == [False, True, False, False]


def test_other_groups_act_next_by_their_target_actors():
    pipeline = build(maddpg, env="simple_tag", lr=0.1, tau=1e-9)
    at_first = copy.deepcopy(pipeline.learners["agent"].actor)
    take(pipeline, 2)
    batch, _ = minibatch_of(pipeline, "adversary", 5)
    seen = batch["other_groups", "agent", "next"].select("observation")
    now = pipeline.learners["agent"].actor(seen.copy())["action"]
    assert torch.equal(batch["other_actions"], batch["other_groups", "agent", "action"].flatten(1))
    torch.testing.assert_close(batch["next", "other_actions"], at_first(seen)["action"].flatten(1))
    assert not torch.allclose(batch["next", "other_actions"], now.flatten(1))


@pytest.mark.parametrize("network", ["mlp", "attention"])
def test_an_agent_s_value_depends_on_its_teammates_but_trains_only_its_own_action(network):
    pipeline = build(maddpg, critic_network=network, activation="tanh")
    take(pipeline, 1)
    batch, _ = minibatch_of(pipeline, "agents", 1)
    action = batch["action"].requires_grad_()
    value = pipeline.learner.critic(batch.copy())["state_action_value"][0, 1, 0]
    (gradient,) = torch.autograd.grad(value, action)
    assert gradient[0].any(-1).tolist() == [False, True, False, False]
    batch["action"] = action.detach() + torch.tensor([0.5, 0, 0, 0])[:, None]
    assert pipeline.learner.critic(batch)["state_action_value"][0, 1, 0] != value


def test_attention_ignores_order_and_inactive_teammates():
    critic = build(maddpg, critic_network="attention").learner.critic
    assert isinstance(critic.context.teammates, AttendedTeammates)
    active = torch.tensor([[True, True, False, True], [True, False, False, False]])[..., None]
    batch = TensorDict(observation=torch.randn(2, 4, 18), action=torch.rand(2, 4, 2), active=active)
    values = critic(batch.copy())["state_action_value"]
    turned = critic(batch.apply(lambda x: x.flip(1)))["state_action_value"]
    torch.testing.assert_close(turned.flip(1), values)
    batch["observation"] = batch["observation"].where(active, 100.0)
    torch.testing.assert_close(critic(batch)["state_action_value"][active], values[active])


@pytest.mark.slow
@pytest.mark.parametrize(("central", "independent"), [(maddpg, iddpg), (masac, isac)])
def test_only_a_centralised_critic_can_value_what_the_others_see_and_do(central, independent):
    settings = {
        "env": team_games.path("Secrets"),
        "env_kwargs": {"discrete": central is masac},
        "groups": {"rival": {"frozen": True}},
        **{"hidden_sizes": (32,), "minibatch_size": 64, "lr": 0, "critic_lr": 0.02},
        **{"warmup_frames": 200, "frames_per_iteration": 200, "updates_per_frame": 0.25},
    }
    name, critics = ("sac", 2) if central is masac else ("critic", 1)
    errors = [
        take(build(recipe, **settings), 4)[-1][f"team/{name}/loss_qvalue"] / critics
        for recipe in (central, independent)
    ]
    assert errors[0] < 0.05
    assert errors[1] > 1.8


@pytest.mark.parametrize("variant", quick_only(VARIANTS, "masked"))
def test_updates_do_not_depend_on_their_split(variant, float64):
    recipe, settings = VARIANTS[variant]
    settings = settings | {"n_step": 2, "inverse_dynamics_weight": 0.5, "minibatch_size": 64}

    def trained(**split):
        pipeline = build(recipe, **settings | split)
        row = take(pipeline, 2)[-1]
        reported = [v for k, v in row.items() if k.endswith(("entropy", "pred_value"))]
        return torch.cat([weights(pipeline), torch.tensor(reported)])

    assert (trained() - trained(minibatch_size=16, accumulate=4)).abs().max() < 1e-10
    whole = trained(prioritized_replay=True)
    assert (whole - trained(prioritized_replay=True, micro_batch_size=51)).abs().max() < 1e-10


@pytest.mark.slow
def test_two_ranks_learn_as_one_process_does():
    job = run_process(*torchrun(2, SUPPORT / "critics_on_ranks.py"), timeout=400)
    assert job.returncode == 0, job.stderr
    assert job.stdout.count("passed") == 2 * len(VARIANTS)


@pytest.mark.parametrize("variant", quick_only(["maddpg", "masac", "masked"], "masac"))
def test_a_restored_run_goes_on_exactly(variant, tmp_path):
    recipe, settings = VARIANTS[variant]
    settings = settings | {"n_step": 2, "prioritized_replay": True, "buffer_size": 30}
    if recipe is maddpg:
        settings["exploration_noise"] = Linear(1.0, 0.1, duration=36)
    whole, broken = build(recipe, **settings), build(recipe, **settings, buffer_dir=tmp_path)
    take(whole, 3)
    take(broken, 2)
    restored = build(recipe, **settings, buffer_dir=tmp_path)
    restored.load_state_dict(copy.deepcopy(broken.state_dict()))
    take(restored, 1)
    assert torch.equal(weights(whole), weights(restored))


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["maddpg", "masked"])
def test_compiled_losses_and_acting_give_the_same_run(variant, float64, without_inductor, caplog):
    recipe, settings = VARIANTS[variant]
    if recipe is maddpg:
        settings = {"env": team_games.path("Secrets"), "groups": {"rival": {"frozen": True}}}
        settings["exploration_noise"] = Linear(1.0, 0.1, duration=48)
    eager, compiled = build(recipe, **settings), build(recipe, **settings, compile=True)
    take(eager, 4)
    take(compiled, 4)
    assert (weights(eager) - weights(compiled)).abs().max() < 1e-10
    assert "without compilation" not in caplog.text
    stepper = next(iter(compiled.learners.values())).stepper
    assert stepper.graphs


@pytest.mark.slow
def test_the_exported_policies_act_as_the_trained_ones():
    recipe, settings = VARIANTS["masac"]
    pipeline = build(recipe, **settings, total_frames=24)
    pipeline.run()
    rows = pipeline.learners["agent_0"].buffer[:2]
    found = load_policy(pipeline.run_dir)({g: rows[g, "observation"] for g in pipeline.learners})
    for group, learner in pipeline.learners.items():
        expected = learner.actor.act(rows[group], deterministic=True)["action"]
        torch.testing.assert_close(found[group], expected)


def test_a_frozen_group_plays_its_policy_from_the_first_frame_and_others_explore():
    groups = {"agent": {"frozen": True}, "adversary": {"exploration_noise": 0.05}}
    pipeline = build(maddpg, env="simple_tag", groups=groups, lr=0, frames_per_iteration=40)
    take(pipeline, 1)
    rows = pipeline.learners["adversary"].buffer[:]
    noise = {
        name: rows[name, "action"] - one.actor.act(rows[name])["action"]
        for name, one in pipeline.learners.items()
    }
    assert noise["agent"].abs().max() < 1e-6
    assert noise["adversary"][:12].std() > 0.4
    assert noise["adversary"][12:].std().item() == pytest.approx(0.05, rel=0.25)


def test_a_loss_that_would_skip_the_rewards_of_inactive_agents_is_refused(monkeypatch):
    monkeypatch.setattr("truestep.recipes.parts.q_values.counts_inactive", lambda _: False)
    settings = {"env_kwargs": {"drop_at": 2, "late_reward": 1.0}, "inactive_rewards": "count"}
    with pytest.raises(SetupError, match="get rewards, which this learner would leave out"):
        take(build(maddpg, **DROPPING_OUT | settings), 1)


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        (maddpg, {"memory": "gru"}, "memory: this recipe .* Use mappo"),
        (maddpg, {"continuous_actions": False}, r"the action space is Discrete\(9\)"),
        (masac, {"continuous_actions": False, "multidiscrete_actions": True}, "is MultiDiscrete"),
        (masac, {"continuous_actions": False, "target_entropy": -2}, "between 0 and 2.197"),
        (masac, {"critic_network": "attention", "share_parameters": False}, "share_parameters"),
    ],
)
def test_what_cannot_work_is_refused(recipe, settings, message):
    with pytest.raises(SetupError, match=message):
        build(recipe, **settings)
