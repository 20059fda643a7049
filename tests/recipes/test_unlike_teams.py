"""Agents that differ: states, indices, teams of groups, HAPPO, and a recipe for each group."""

import copy

import pytest
import torch
from q_games import Roles, SplitTwoStepGame
from team_games import SMALL_TEAMS

from truestep.components import SetupError
from truestep.pipelines import compare_runs, evaluate, load_policy, resume
from truestep.recipes import dqn, happo, ippo, iql, maddpg, mappo, masac, qmix, vdn

import scenarios
from helpers import SMALL_OFF_POLICY, SMALL_VMAS, assert_same_run, quick_only, take, weights

GATHER = {"env": scenarios.path("Gather"), "env_kwargs": {"drop_at": 3}}
UNLIKE = {"env": scenarios.path("Gather"), "env_kwargs": {"drop_at": 3, "unlike": True}}
HIDDEN, RACE = {"env": scenarios.path("Hidden")}, {"env": scenarios.path("Race")}
PAIR = {"teams": {"all": ["agent_0", "agent_1"]}}
ON, OFF = SMALL_VMAS | {"total_frames": 192}, SMALL_TEAMS | {"total_frames": 48}
SEQUENCES = {"memory": "gru", "memory_size": 4, "sequence_length": 4, "td_lambda": 0.5}
BY_MADDPG = {"recipe": "maddpg", "warmup_frames": 64, "updates_per_frame": 0.05}
BY_QMIX = BY_MADDPG | {"recipe": "qmix", "td_lambda": 0.5, "sequence_length": 3}
TAG = {"env": "simple_tag", "memory": "gru", "groups": {"adversary": BY_MADDPG | {"memory": None}}}
LBF = {"env": "lbforaging:Foraging-8x8-2p-2f-coop-v3", "max_episode_steps": 7}

FEATURES = {
    "state": (mappo, ON | HIDDEN),
    "state for a mixer": (qmix, OFF | HIDDEN | SEQUENCES),
    "state for critics": (masac, OFF | HIDDEN),
    "ids": (
        ippo,
        ON | GATHER | {"agent_ids": True, "inverse_dynamics_weight": 0.1, "curiosity": "e3b"},
    ),
    "ids off-policy": (maddpg, OFF | GATHER | {"agent_ids": True, "normalize_observations": True}),
    "team": (qmix, OFF | UNLIKE | PAIR | {"normalize_observations": True, "n_step": 2}),
    "team with memory": (vdn, OFF | UNLIKE | PAIR | SEQUENCES | {"prioritized_replay": True}),
    "independent memory": (
        iql,
        OFF | GATHER | SEQUENCES | {"memory": "lstm", "inactive_rewards": "ignore"},
    ),
    "dqn": (
        dqn,
        SMALL_OFF_POLICY
        | SEQUENCES
        | {"num_envs": 2, "total_frames": 60, "inverse_dynamics_weight": 0.1},
    ),
    "happo": (happo, ON | UNLIKE | PAIR),
    "happo with memory": (happo, ON | GATHER | {"memory": "gru", "sequence_length": 5}),
    "two recipes": (mappo, ON | TAG),
    "maddpg beside memory": (
        mappo,
        ON | TAG | RACE | {"groups": {"red": TAG["groups"]["adversary"]}},
    ),
    "qmix beside mappo": (
        mappo,
        ON | RACE | {"continuous_actions": False, "groups": {"red": BY_QMIX}},
    ),
    "happo beside masac": (
        masac,
        OFF | RACE | {"groups": {"red": {"recipe": "happo", "epochs": 1}}},
    ),
    "two off-policy": (maddpg, OFF | RACE | {"groups": {"red": {"recipe": "isac"}}}),
    "self-play": (
        mappo,
        ON | RACE | {"self_play": {"blue": "red"}, "pool_size": 2, "memory": "gru"},
    ),
    "self-play off-policy": (maddpg, OFF | RACE | {"self_play": {"blue": "red"}, "pool_size": 3}),
    "lbforaging": (qmix, OFF | LBF | {"td_lambda": 0.5, "sequence_length": 4}),
    "rware": (mappo, ON | {"env": "rware:rware-tiny-2ag-v2"}),
}
IN_FLOAT64 = [name for name in FEATURES if name != "two recipes"]  # simple_tag needs float32.


def build(feature, **changes):
    recipe, settings = FEATURES[feature]
    return recipe.build(recipe.Config(**settings | changes))


@pytest.mark.parametrize("feature", quick_only(FEATURES, "two recipes", "team with memory"))
def test_it_resumes_bit_for_bit_evaluates_and_exports(feature, caplog):
    whole = build(feature, run_dir="whole")
    start = weights(whole)
    whole.run()
    assert not torch.equal(weights(whole), start)
    with build(feature, run_dir="broken") as broken:
        take(broken, 2)
    resume("broken").run()
    assert_same_run("whole", "broken")
    assert not [
        x
        for x in caplog.messages
        if "restored" in x or "raised" in x or "No part" in x or "written" in x
    ]
    assert evaluate("whole", 2).keys() >= whole.learners.keys()
    assert load_policy("whole") is not None


@pytest.mark.parametrize("feature", quick_only(IN_FLOAT64, "happo", "dqn"))
def test_it_splits_exactly(feature, float64, no_export):
    whole, split = build(feature), build(feature, micro_batch_size=13)
    whole.run(), split.run()
    assert (weights(split) - weights(whole)).abs().max() < 1e-10


def test_a_critic_that_asks_a_stochastic_opponent_accumulates_exactly(float64, no_export):
    runs = [
        build(
            "self-play off-policy",
            self_play={},
            groups={"red": {"recipe": "ippo", "minibatch_size": 6, "accumulate": 1}},
            **sizes,
        )
        for sizes in ({"minibatch_size": 300}, {"minibatch_size": 100, "accumulate": 3})
    ]
    for run in runs:
        run.run()
    assert (weights(runs[0]) - weights(runs[1])).abs().max() < 1e-10


@pytest.mark.parametrize("feature", quick_only(FEATURES, "self-play"))
def test_it_compiles(feature, no_export, without_inductor):
    eager, compiled = build(feature), build(feature, compile=True)
    take(eager, 2), take(compiled, 2)
    assert (weights(compiled) - weights(eager)).abs().max() < 1e-4


def test_a_critic_reads_the_state_of_each_step(no_export):
    pipeline = build("state")
    batch = pipeline.learner.stages[0](next(iter(pipeline.collector)))
    assert pipeline.learner.critic.encoder.preprocessor.space.shape == (2,)
    assert torch.equal(batch["state"][..., 0], batch["next", "reward"][..., 0, 0])
    assert batch["state"][0, :, 1].tolist() == [*range(10), *range(6)]
    assert batch["next", "state"][0, :, 1].tolist() == [*range(1, 11), *range(1, 7)]
    blind = build("state", scenario_state=False)
    assert blind.learner.critic.encoder.preprocessor.space.shape == (9,)


def test_a_state_of_the_wrong_shape_is_named():
    class Flat(scenarios.Hidden):
        def state(self):
            return self.secret

    with pytest.raises(SetupError, match=r"state\(\) must be a tensor of shape"):
        mappo.build(mappo.Config(**ON), env=Flat)


@pytest.mark.parametrize("seed", quick_only([0, 1, 2], 0))
def test_agents_that_see_the_same_take_roles_only_with_their_ids(seed, no_export):
    settings = SMALL_VMAS | {"total_frames": 1280, "lr": 0.01, "eval_episodes": 2, "seed": seed}
    settings |= {"activation": "tanh", "epochs": 10}  # For so small a network and run.
    for agent_ids in (False, True):
        row = ippo.build(ippo.Config(**settings, agent_ids=agent_ids), env=Roles).run()
        assert row["agents/eval/return"] == agent_ids


def test_a_team_has_one_return_and_is_one_task(no_export):
    teams = {"all": ["agent_0", "agent_1"]}
    row = mappo.build(
        mappo.Config(**ON | UNLIKE | {"eval_episodes": 3}, teams=teams, run_dir="run")
    ).run()
    for key in ("train/return", "eval/return"):
        by_hand = (2 * row[f"agent_0/{key}"] + row[f"agent_1/{key}"]) / 3
        assert row[f"all/{key}"] == pytest.approx(by_hand)
    ((task,),) = (scores.values() for scores in compare_runs("run").scores.values())
    assert task == pytest.approx([row["all/train/return"]])


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_qmix_solves_the_two_step_game_with_its_agents_in_two_groups(seed, no_export):
    config = qmix.Config(
        teams={"pair": ["chooser", "partner"]},
        **{"num_envs": 8, "total_frames": 4000, "frames_per_iteration": 400, "warmup_frames": 400},
        **{"updates_per_frame": 0.5, "epsilon": 1.0, "tau": 0.05, "minibatch_size": 64},
        **{"lr": 3e-3, "eval_episodes": 1, "seed": seed},
    )
    assert qmix.build(config, env=SplitTwoStepGame).run()["pair/eval/return"] == 8


def test_a_mixer_that_would_mix_nothing_is_refused():
    with pytest.raises(SetupError, match=r"set teams: {all: \[chooser, partner\]}"):
        qmix.build(qmix.Config(**OFF), env=SplitTwoStepGame)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"teams": {"all": ["blue", "rde"]}}, "teams.all: there is no group 'rde'.*'red'"),
        ({"teams": {"blue": ["blue", "red"]}}, "'blue' is the name of a group"),
        ({"teams": {"a": ["blue"], "b": ["blue"]}}, "'blue' is listed more than once"),
        ({"groups": {"red": {"recipe": "sac"}}}, "groups.red.recipe: 'sac' is no recipe for teams"),
        ({"groups": {"red": {"recipe": "maddpg", "epochs": 2}}}, "'epochs' cannot be set"),
        ({"groups": {"red": {"recipe": "qmix"}}}, "needs a Discrete action"),
        ({"groups": {"red": {"recipe": "happo", "share_parameters": True}}}, "one agent at a time"),
        ({"self_play": {"blue": "green"}}, "self_play: there is no group 'green'"),
        ({"self_play": {"blue": "blue"}}, "only once"),
        ({"env": "simple_tag", "self_play": {"agent": "adversary"}}, "'agent' cannot play"),
        ({"env": "CartPole-v1"}, "must have Tuple spaces"),
    ],
)
def test_bad_settings_are_named_before_training(settings, message):
    with pytest.raises(SetupError, match=message):
        mappo.build(mappo.Config(**ON | RACE | settings))


class Alone(Roles):
    possible_agents = ["agent_0"]  # noqa: RUF012

    def step(self, actions):
        self.agents = []
        return self.show(), *map(self.for_all, (float(actions["agent_0"]), True, False, {}))


def test_with_one_agent_happo_is_ppo(float64, no_export):
    settings = ON | {"share_parameters": False, "entropy_coeff": 0.01}
    runs = [recipe.build(recipe.Config(**settings), env=Alone) for recipe in (happo, mappo)]
    start = weights(runs[0])
    for run in runs:
        run.run()
    assert (weights(runs[0]) - start).abs().max() > 1e-3
    assert (weights(runs[0]) - weights(runs[1])).abs().max() < 1e-10


class Three(Roles):
    possible_agents = ["agent_0", "agent_1", "agent_2"]  # noqa: RUF012


def test_happo_s_factor_is_the_joint_ratio_of_the_agents_before(float64, monkeypatch):
    pipeline = happo.build(happo.Config(**ON | {"lr": 0.03, "total_frames": 640}), env=Three)
    actor, turns = pipeline.learner.actor, []
    take_turn = happo.InTurn.take_turn

    def chances(agent, rows):
        features = actor.encoder.network[agent](rows["observation"][:, agent])
        return (
            actor.head[agent](features).softmax(-1).gather(1, rows["action"][:, agent, None])[:, 0]
        )

    def watched(self, agent, rows, factor):
        before = copy.deepcopy(actor)
        if len(turns) % 3 == 0:
            watched.old = [chances(other, rows) for other in range(3)]
        by_hand = torch.ones(len(rows))
        for other in turns[len(turns) // 3 * 3 :]:
            by_hand = by_hand * chances(other, rows) / watched.old[other]
        torch.testing.assert_close(factor, by_hand, rtol=0, atol=1e-10)
        turns.append(agent)
        metrics = take_turn(self, agent, rows, factor)
        moved = [
            not torch.equal(a.linear.weight, b.linear.weight)
            for a, b in zip(actor.head, before.head, strict=True)
        ]
        assert moved == [other == agent for other in range(3)]
        return metrics

    monkeypatch.setattr(happo.InTurn, "take_turn", watched)
    take(pipeline, 5)
    orders = {tuple(turns[start : start + 3]) for start in range(0, 15, 3)}
    assert len(orders) > 1
    assert all(sorted(order) == [0, 1, 2] for order in orders)


def test_a_group_s_recipe_has_its_own_defaults_and_what_was_given_for_the_run():
    config = mappo.Config(
        env="simple_tag", lr=0.002, groups={"adversary": {"recipe": "maddpg", "tau": 0.5}}
    )
    for settings in (config, mappo.Config(**config.resolved().to_data())):
        own = settings.for_group("adversary")
        assert (own.lr, own.tau, own.minibatch_size, own.total_frames) == (0.002, 0.5, 128, 300_000)


def test_a_shared_setting_that_changes_later_reaches_a_group_with_its_own_recipe(no_export):
    build("two off-policy", lr=0.01, run_dir="first").run()
    row = resume("first", total_frames=60, lr=0.002).run()
    assert row["red/lr"] == row["blue/lr"] == 0.002


def test_groups_of_different_recipes_start_from_an_earlier_run(no_export):
    first = build("qmix beside mappo", run_dir="first")
    first.run()
    second = build("qmix beside mappo", init_from="first")
    assert torch.equal(weights(second), weights(first))


def test_happo_s_own_limits_leave_other_recipes_groups_alone(no_export):
    config = happo.Config(**ON | RACE, groups={"red": BY_MADDPG})
    assert happo.build(config).run()["red/updates"] > 0


def test_a_team_has_one_mixer_whoever_names_its_recipe(no_export):
    row = build("team", groups={"agent_1": {"recipe": "qmix"}}).run()
    assert [key for key in row if key.endswith("q/loss")] == ["agent_0/q/loss"]
    for changes, setting in (({"recipe": "vdn"}, "mixing"), ({"gamma": 0.5}, "gamma")):
        with pytest.raises(SetupError, match=f"one mixer, but differ in {setting}"):
            build("team", groups={"agent_1": changes})
