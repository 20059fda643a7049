"""Each seam takes a part that the loops know nothing about."""

from pathlib import Path

import gymnasium
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.data import (
    LazyTensorStorage,
    ReplayBuffer,
    SamplerWithoutReplacement,
    TensorDictReplayBuffer,
)
from torchrl.envs import (
    CatFrames,
    GymEnv,
    ObservationNorm,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    VecNormV2,
)
from torchrl.modules import MLP, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss

from truestep.components import (
    Actor,
    Advantages,
    DeterministicActor,
    Encoder,
    Explorer,
    GroupPolicy,
    GymEnvs,
    LeanCollector,
    Policy,
    Preprocessor,
    SetupError,
    Stepper,
    VmasWorlds,
    make_collector,
    trainable_parameters,
)
from truestep.components.networks.encoder import default_network
from truestep.pipelines import (
    GroupSettings,
    Learner,
    Observer,
    OffPolicyLoopSettings,
    OffPolicyPipeline,
    OnPolicyLoopSettings,
    OnPolicyPipeline,
    Run,
    evaluate,
    flatten_time,
    resume,
)
from truestep.pipelines.env_sources import vmas_source
from truestep.pipelines.settings.envs import TeamEnvSettings
from truestep.recipes import ppo, sac

import scenarios
import toys
from helpers import (
    CHECKPOINTED,
    SMALL_OFF_POLICY,
    SMALL_PPO,
    assert_same_run,
    read_rows,
    start,
    take,
)


class Bonus:
    """A stage that pays as much more as it has seen batches."""

    def __init__(self):
        self.batches, self.metrics = 0, {}

    def __call__(self, batch):
        self.batches += 1
        self.metrics = {"bonus": self.batches}
        batch["next", "reward"] = batch["next", "reward"] + self.batches
        return batch.set("paid", torch.full_like(batch["next", "reward"], self.batches))

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


def with_bonus(recipe):
    def build(config):
        pipeline = recipe.build(config)
        pipeline.learner.stages.insert(0, Bonus())
        return pipeline

    return build


def test_a_stage_changes_what_is_learnt_reports_and_resumes(no_export):
    settings = SMALL_PPO | CHECKPOINTED | {"env": toys.path("Counter"), "gamma": 0}
    pipeline = with_bonus(ppo)(ppo.Config(**settings, normalize_rewards=False))
    stepper, targets = pipeline.learner.stepper, set()
    stepper.add_hook(
        "look", lambda: targets.add(round(stepper.window[0]["value_target"][0].item()))
    )
    rows = take(pipeline, 2)
    assert [(row["bonus"], row["train/return"]) for row in rows] == [(1, 5), (2, 5)]
    assert targets == {2, 3}

    for name, iterations in (("whole", 6), ("broken", 3)):
        with with_bonus(ppo)(ppo.Config(**SMALL_PPO | CHECKPOINTED, run_dir=name)) as run:
            take(run, iterations)
    with pytest.raises(SetupError, match="'bonus', but nothing here claims it"):
        resume("broken")
    resume("broken", build=with_bonus(ppo)).run()
    assert_same_run("whole", "broken")


def test_the_buffer_stores_what_stages_add_and_losses_read():
    class ReadsTruncation(nn.Module):
        in_keys = (("next", "truncated"),)

        def __init__(self):
            super().__init__()
            self.w = nn.Parameter(torch.ones(()))

        def forward(self, batch):
            return TensorDict(loss=(self.w * batch["next", "truncated"]).mean())

    config = sac.Config(**SMALL_OFF_POLICY, max_episode_steps=4)
    pipeline = sac.build(config, extra_losses=lambda actor: {"own": ReadsTruncation()})
    pipeline.learner.stages.insert(0, Bonus())
    take(pipeline, 1)
    rows = pipeline.learner.buffer[:]
    assert rows["paid"][:, 0].tolist() == list(range(1, 21))
    assert rows["next", "truncated"][:, 0].tolist() == [False, False, False, True] * 5
    assert "collector" not in rows


class CountsSteps(Policy):
    """Remembers how many steps its episode has had."""

    def __init__(self, action, agents=()):
        super().__init__()
        self.action, self.agents = action, agents
        self.in_keys, self.out_keys = ["observation"], ["action"]

    def initial_state(self, num_envs):
        return {"count": torch.zeros(num_envs, *self.agents, 1)}

    def act(self, inputs, deterministic=False):
        action = self.action.expand(*inputs["count"].shape[:-1], *self.action.shape)
        return {"action": action, "next": {"count": inputs["count"] + 1}}


def test_a_policy_s_state_is_carried_cleared_and_saved():
    def collector():
        lengths = iter([3, 5])
        envs = GymEnvs(lambda: toys.Counter(next(lengths)), 2, replay_episodes=True)
        return LeanCollector(envs, CountsSteps(torch.tensor(0)), 14)

    first, second = collector(), collector()
    before = first.rollout()
    second.load_state_dict(first.state_dict())
    for batch in (before, second.rollout()):
        assert torch.equal(batch["count"], batch["observation"])
        assert torch.equal(batch["next", "count"], batch["next", "observation"])
    assert batch["count"][:, 0, 0].tolist() == [7 % 3, 7 % 5]


def test_state_may_be_of_a_type_that_numpy_lacks():
    policy = CountsSteps(torch.tensor(0))
    policy.initial_state = lambda envs: {"count": torch.zeros(envs, 1, dtype=torch.bfloat16)}
    batch = LeanCollector(GymEnvs(toys.Counter), policy, 7).rollout()
    assert batch["count"].flatten().tolist() == [0, 1, 2, 3, 4, 0, 1]


def test_each_group_keeps_its_own_state():
    envs = VmasWorlds(scenarios.Gather, 2, scenario_kwargs={"ends": [2, 3]})
    policy = GroupPolicy({"agents": CountsSteps(torch.zeros(2), agents=(3,))})
    batch = LeanCollector(envs, policy, 10).rollout()["agents"]
    assert batch["count"][:, :, 0, 0].tolist() == [[0, 1, 0, 1, 0], [0, 1, 2, 0, 1]]


def test_state_is_carried_through_an_env_s_transforms_too():
    envs = TransformedEnv(GymEnvs(toys.Counter), StepCounter())
    batch = make_collector(envs, CountsSteps(torch.tensor(0)), 7).rollout()
    assert batch["count"].flatten().tolist() == [0, 1, 2, 3, 4, 0, 1]


@pytest.mark.parametrize("continuous", [True, False])
def test_with_its_noise_given_acting_draws_nothing_and_takes_any_batch(continuous):
    envs = VmasWorlds(scenarios.Gather, 4, continuous_actions=continuous)
    spaces, options = envs.groups["agents"], {"share_parameters": False}
    encoder = Encoder(Preprocessor(spaces.observation), default_network([8]), agents=3, **options)
    actor, seen = Actor(encoder, spaces, **options), envs.restart()["agents"]
    torch.manual_seed(1)
    drawn = actor.act(seen)["action"]
    torch.manual_seed(1)
    inputs, before = seen | actor.draw_noise(4), torch.get_rng_state()
    assert torch.equal(actor.act(inputs)["action"], drawn)
    assert torch.equal(torch.get_rng_state(), before)
    in_pairs = {"observation": seen["observation"].unflatten(0, (2, 2))}
    torch.testing.assert_close(
        actor.act(in_pairs, True)["action"].flatten(0, 1), actor.act(seen, True)["action"]
    )


class TeamConfig(TeamEnvSettings, GroupSettings, OffPolicyLoopSettings):
    pass


class ImitatesRewards(nn.Module):
    """Pulls the actions towards the n-step reward, and checks that the other group is there."""

    def __init__(self, actor, other):
        super().__init__()
        self.actor, self.other = actor, other

    def forward(self, batch):
        assert batch["other_groups", self.other, "action"].shape[0] == len(batch)
        action = self.actor.values(batch["observation"], None)
        return TensorDict(loss=(action - batch["next", "reward"]).square().mean())


def off_policy_teams(config):
    with Run(config) as run:
        envs = run.open_envs(vmas_source(config))
        buffer, learners = TensorDictReplayBuffer(storage=LazyTensorStorage(999)), {}
        for name, other in zip(envs.groups, reversed(envs.groups), strict=True):
            spaces = envs.groups[name]
            encoder = Encoder(Preprocessor(spaces.observation), default_network([8]))
            loss = ImitatesRewards(DeterministicActor(encoder, spaces), other)
            stepper = Stepper({"own": loss}, torch.optim.Adam(trainable_parameters(loss), 0.03))
            learners[name] = Learner(actor=loss.actor, buffer=buffer, stepper=stepper)
        explorers = {name: Explorer(one.actor) for name, one in learners.items()}
        collector = make_collector(envs, GroupPolicy(explorers), config.num_envs)
        return OffPolicyPipeline(run, collector, learners, explorers)


def test_off_policy_groups_learn_from_one_buffer_and_resume(no_export):
    settings = {
        "env": scenarios.path("Gather"),
        "env_kwargs": {"unlike": True, "constant_reward": 0.25},
        "groups": {"agent_1": {"gamma": 0.0}},
        **{"gamma": 1.0, "n_step": 2, "num_envs": 2, "max_episode_steps": 500, "eval_episodes": 0},
        **{"warmup_frames": 10, "frames_per_iteration": 20, "total_frames": 80},
    }
    whole = off_policy_teams(TeamConfig(**settings, run_dir="whole"))
    last = whole.run()
    assert (last["agent_0/updates"], last["agent_1/updates"]) == (70, 70)
    rows = whole.learners["agent_0"].buffer[:]
    assert len(rows) == 80 - 2  # Each world's last step waits for the one after it.
    for name, reward in (("agent_0", 0.5), ("agent_1", 0.25)):
        actions = whole.learners[name].actor.act(rows[name])["action"]
        assert actions.mean().item() == pytest.approx(reward, abs=0.05)

    with off_policy_teams(TeamConfig(**settings, run_dir="broken")) as broken:
        take(broken, 2)
    resume("broken", build=off_policy_teams, config_class=TeamConfig).run()
    assert_same_run("whole", "broken")


def cartpole():
    return GymEnv("CartPole-v1", categorical_action_encoding=True)


def torchrl_ppo(config, transform=lambda env: env, batched=False):
    def source(members, seed, device, render=False):
        return transform(SerialEnv(len(members), cartpole) if batched else cartpole())

    with Run(config) as run:
        env = run.open_envs(source)
        logits = TensorDictModule(MLP(4, 2, num_cells=[8]), ["observation"], ["logits"])
        options = {"distribution_class": torch.distributions.Categorical, "return_log_prob": True}
        actor = ProbabilisticActor(logits, ["logits"], **options)
        critic = ValueOperator(MLP(4, 1, num_cells=[8]))
        loss = ClipPPOLoss(actor, critic)
        learner = Learner(
            actor=actor,
            critic=critic,
            stages=[Advantages(critic), flatten_time],
            buffer=ReplayBuffer(storage=LazyTensorStorage(64), sampler=SamplerWithoutReplacement()),
            stepper=Stepper({"ppo": loss}, torch.optim.Adam(trainable_parameters(loss))),
        )
        return OnPolicyPipeline(run, make_collector(env, actor, 64), learner)


OWN_ENV = {"num_envs": 1, "frames_per_batch": 64, "total_frames": 64, "eval_episodes": 1}


def test_any_torchrl_env_is_evaluated_and_exported():
    pipeline = torchrl_ppo(OnPolicyLoopSettings(**OWN_ENV, run_dir="run"))
    row = pipeline.run()
    policy, env = torch.export.load("run/policy.pt2").module(), gymnasium.make("CartPole-v1")
    observation, steps, over = env.reset(seed=Run(pipeline.config).seed("evaluation"))[0], 0, False
    while not over:
        observation, _, over, _, _ = env.step(policy(torch.tensor(observation)[None]).item())
        steps += 1
    assert row["eval/return"] == steps


def test_evaluation_borrows_the_statistics_of_an_env_s_transforms(no_export):
    made = []

    def normalized(env):
        made.append(ObservationNorm(torch.randn(4) + len(made), torch.ones(4), ["observation"]))
        return TransformedEnv(env, made[-1])

    def build(config):
        return torchrl_ppo(config, normalized)

    build(OnPolicyLoopSettings(**OWN_ENV, run_dir="run")).run()
    evaluate("run", 1, build=build, config_class=OnPolicyLoopSettings)
    assert len(made) == 5
    assert all(torch.equal(transform.loc, made[0].loc) for transform in made)


@pytest.mark.filterwarnings("ignore:Querying state_dict")
@pytest.mark.parametrize(
    "make",
    [
        lambda: StepCounter(50),
        lambda: VecNormV2(["observation"]),
        lambda: CatFrames(2, -1, ["observation"], ["stacked"]),
    ],
)
@pytest.mark.slow
def test_a_batch_of_torchrl_envs_is_seeded_and_fits_any_number_of_envs(make, no_export):
    def build(config):
        return torchrl_ppo(config, lambda env: TransformedEnv(env, make()), batched=True)

    settings = OWN_ENV | {"num_envs": 4, "eval_episodes": 2}
    for name in ("first", "second"):
        build(OnPolicyLoopSettings(**settings, run_dir=name)).run()
    assert read_rows("first") == read_rows("second")
    own = {"build": build, "config_class": OnPolicyLoopSettings}
    assert len(evaluate("first", 3, **own)[""]) == 3
    assert resume("first", **own, num_envs=2, total_frames=128).run()["iteration"] == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stages: stages.pop(), "must end in single rows"),
        (lambda stages: stages.extend([Bonus(), Bonus()]), "give one a `name`"),
        (lambda stages: stages.append(lambda batch: None), "must return the batch"),
    ],
)
def test_mistakes_with_stages_are_named(change, message):
    pipeline = sac.build(sac.Config(**SMALL_OFF_POLICY))
    change(pipeline.learner.stages)
    with pytest.raises(SetupError, match=message):
        take(pipeline, 1)


def test_a_new_entry_is_not_made_up_for_the_rows_of_a_resumed_buffer(no_export):
    sac.build(sac.Config(**SMALL_OFF_POLICY, total_frames=20, run_dir="run")).run()
    with pytest.raises(SetupError, match="'paid', which those in the buffer lack"):
        resume("run", build=with_bonus(sac), total_frames=40).run()


class Diary(Observer):
    def __init__(self, fails_at=None):
        self.entries, self.fails_at = [], fails_at

    def begin(self, status):
        self.entries.append(f"begin at {status.progress.frames}")

    def observe(self, row):
        assert row["iteration"] != self.fails_at, "the server is down"
        self.entries.append(row.pop("frames"))

    def end(self, status):
        self.entries.append(f"finished: {status.finished}")

    def close(self):
        self.entries.append("closed")


def test_observers_get_the_rows_and_cannot_end_or_change_the_run(no_export, caplog):
    pipeline, early, late, failing = start(total_frames=192), Diary(), Diary(), Diary(fails_at=2)
    pipeline.add_observer(failing)
    pipeline.add_observer(early)
    take(pipeline, 1)
    pipeline.add_observer(late)
    assert [row["frames"] for row in pipeline] == [128, 192]
    assert early.entries == ["begin at 0", 64, 128, 192, "finished: True", "closed"]
    assert late.entries == ["begin at 64", 128, 192, "finished: True", "closed"]
    assert failing.entries == ["begin at 0", 64, "closed"]
    assert caplog.text.count("Diary raised AssertionError: the server is down") == 1
    assert len(read_rows(Path("run"))) == 3
