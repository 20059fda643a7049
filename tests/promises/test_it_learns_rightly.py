"""Tasks and values with one right answer, on which plausible code goes wrong."""

import math
from contextlib import closing

import gymnasium
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

from truestep.components import Advantages, Linear, NonFiniteGradientError, SetupError
from truestep.components.compile.stepper import CompiledStepper
from truestep.recipes import a2c, ddpg, mappo, ppo
from truestep.recipes.command import main

import scenarios
import toys
from helpers import (
    SMALL_OFF_POLICY,
    SMALL_PPO,
    SMALL_VMAS,
    quick_only,
    take,
    trained_convolution,
    uniform_ppo,
    with_ratios,
)

pytestmark = pytest.mark.usefixtures("no_export")


class Arms(gymnasium.Env):
    """Pays `offset`, and 1 more for the arm that it shows."""

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(4)

    def __init__(self, offset, length):
        self.offset, self.length, self.steps = offset, length, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.best = int(self.np_random.integers(4))
        return self.best, {}

    def step(self, action):
        right = bool(action == self.best)
        self.steps += 1
        return (
            self.reset()[0],
            self.offset + right,
            self.steps % self.length == 0,
            False,
            {"right": right},
        )


@pytest.mark.parametrize("length", quick_only([1, 10, math.inf], 1))
@pytest.mark.parametrize("offset", quick_only([10, -1000, 1e6], 10, 1e6))
@pytest.mark.slow
def test_ppo_s_defaults_learn_whatever_the_offset(offset, length):
    # In longer episodes the later steps' luck is noise, so it takes longer at any offset.
    config = ppo.Config(total_frames=5120 if length == 1 else 20_480, eval_episodes=0)
    rows = list(ppo.build(config, env=lambda: Arms(offset, length)))
    assert rows[-1]["info/right"] > 0.85


def steps(rewards, terminated, values=0.0, mask=None):
    def column(entries):
        return torch.as_tensor(entries).expand(len(rewards)).reshape(1, -1, 1).clone()

    following = {"observation": column(values), "reward": column(rewards).float()}
    following |= {"done": column(terminated), "terminated": column(terminated)}
    batch = TensorDict({"observation": column(values), "next": following}, [1, len(rewards)])
    return batch if mask is None else batch.set(("collector", "mask"), torch.tensor([mask]))


CRITIC = TensorDictModule(lambda x: x * 1, ["observation"], ["state_value"])


def test_removing_an_offset_lowers_every_return_alike():
    # With gamma 0.5 and these ends, a return of 1,000 pays 500 on the way and 1,000 at the end.
    terminated = torch.tensor([False, False, True, False, True, True])
    rewards = 500.0 + 500 * terminated + torch.tensor([0, 1, 0, 2, 0, 1])
    options = {"gamma": 0.5, "gae_lambda": 1.0, "standardize": "none"}
    plain, scaled = (
        Advantages(CRITIC, normalize_rewards=on, **options)(steps(rewards, terminated))[
            "value_target"
        ]
        for on in (False, True)
    )
    assert scaled.abs().max() < 10 and scaled.std() > 0.1
    torch.testing.assert_close(
        *((x - x.mean()) / x.std() for x in (plain, scaled)), atol=1e-3, rtol=0
    )


def test_rare_large_rewards_keep_their_proportions():
    rewards = torch.zeros(2000).index_put_((torch.tensor([5, 9]),), torch.tensor([1.0, 2.0]))
    targets = Advantages(CRITIC, normalize_rewards=True)(steps(rewards, True))["value_target"]
    assert (targets[0, 9] / targets[0, 5]).item() == pytest.approx(2)


def test_rare_rewards_do_not_restart_the_scaling_again_and_again(caplog):
    advantages = Advantages(CRITIC, normalize_rewards=True)
    for number in range(40):
        advantages(steps([-0.001] * 50 + [-0.002, 100 if number % 5 == 0 else 0], True))
    assert caplog.text.count("starts again") == 1


def test_a_reward_for_lasting_longer_is_no_offset():
    terminated = torch.tensor([False, True, False, False, False, True])
    batch = steps(1000 + torch.arange(6.0), terminated)
    targets = Advantages(CRITIC, gae_lambda=1, normalize_rewards=True)(batch)["value_target"][0]
    assert (targets[2] / targets[0]).item() == pytest.approx(2, rel=0.02)


def test_a_run_that_diverges_ends_with_an_error_of_ours():
    pipeline = ppo.build(ppo.Config(**SMALL_PPO | {"epochs": 9}))
    pipeline.learner.stepper.after_update.append(
        lambda: pipeline.learner.actor.head.linear.bias.data.fill_(math.nan)
    )
    with pytest.raises(NonFiniteGradientError):
        take(pipeline, 1)


def test_one_huge_reward_is_forgotten(caplog):
    glitches = [1e12]

    class Glitch(toys.Faulty):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, glitches.pop() if glitches and self.total == 40 else reward, *rest

    pipeline = ppo.build(ppo.Config(**SMALL_PPO | {"gamma": 0.5}), env=lambda: Glitch(None))
    stepper, targets = pipeline.learner.stepper, []
    stepper.after_update.append(lambda: targets.append(stepper.window[0]["value_target"].mean()))
    take(pipeline, 8)
    assert "the scaling of rewards starts again" in caplog.text
    assert targets[-1] > 2  # Rewards of 1, over a spread of returns of about 0.34.


@pytest.mark.parametrize("value", ["1.01", "{kind: linear, start: 0.2, end: 1.5}"])
def test_a_clip_epsilon_past_one_is_refused(value, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["ppo", "--clip-epsilon", value, "--total-frames=1"])
    assert "clip_epsilon: must be at most 1" in capsys.readouterr().err


def test_so_is_one_that_a_hook_sets():
    loss, stepper = uniform_ppo()
    stepper.schedule(loss, "clip_epsilon", Linear(0.2, 3, duration=1, clock="updates"))
    stepper.step(with_ratios(1))
    with pytest.raises(SetupError, match="clip_epsilon must lie between 0 and 1"):
        stepper.step(with_ratios(1))


def test_a_channels_last_layer_trains_the_same_when_compiled(without_inductor):
    torch.testing.assert_close(
        trained_convolution(CompiledStepper, whole_updates=False), trained_convolution()
    )


@pytest.mark.parametrize(("mean", "std"), [(0, 1), (0, 2), (0, 3), (1.5, 0.01), (-4, 30)])
def test_the_entropy_is_that_of_the_squashed_action(mean, std):
    config = ppo.Config(**SMALL_PPO, env="Pendulum-v1", squash_actions=True, initial_std=std)
    with closing(ppo.build(config)) as pipeline:
        actor = pipeline.learner.actor
    nn.init.constant_(actor.head.linear.bias, mean)
    draws = torch.linspace(-8, 8, 200_001, dtype=torch.float64)
    density = (-(draws**2) / 2).exp()
    log_slope = -2 * (mean + std * draws).cosh().log()
    expected = (
        math.log(std * math.sqrt(2 * math.pi * math.e)) + (density @ log_slope) / density.sum()
    )
    entropy = actor.get_dist(TensorDict(observation=torch.zeros(1, 3))).entropy()
    assert entropy.item() == pytest.approx(expected.item(), abs=2e-4)


@pytest.mark.parametrize("padding", [0.0, math.nan])
def test_a_return_bootstraps_before_padding(padding):
    batch = steps([1, 1, padding], False, [1, 1, padding], mask=[True, True, False])
    batch["next", "observation"][0, 1] = 1
    result = Advantages(CRITIC, gamma=0.9, gae_lambda=0.9, standardize="none")(batch)
    assert result["advantage"].flatten().tolist() == pytest.approx([1.629, 0.9, 0])


class Desertion(scenarios.Gather):
    """Each step costs everyone 1, and 1 more for each agent that has left by pushing right."""

    def make_world(self, batch_dim, device, **kwargs):
        self.left = torch.zeros(batch_dim, 3, dtype=torch.bool)
        return super().make_world(batch_dim, device, **kwargs)

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        self.left[slice(None) if env_index is None else env_index] = False

    def post_step(self):
        super().post_step()
        self.left |= torch.stack([agent.action.u[:, 0] > 0.5 for agent in self.world.agents], 1)

    def observation(self, agent):
        return torch.cat([self.left.float(), torch.ones_like(self.time[:, None])], -1)

    def reward(self, agent):
        return -1.0 - self.left.sum(1)

    def info(self, agent):
        return {"active": ~self.left[:, self.world.agents.index(agent)]}


def desertion(**settings):
    sizes = {
        "num_envs": 40,
        "frames_per_batch": 400,
        "minibatch_size": 200,
        "epochs": 4,
        "lr": 0.02,
    }
    config = mappo.Config(**SMALL_VMAS | sizes | settings, gamma=0.9, total_frames=8000)
    return list(mappo.build(config, env=Desertion))[-1]


def test_agents_desert_only_if_later_costs_are_set_to_be_ignored():
    row = desertion(inactive_rewards="ignore")
    assert row["agents/train/return"] > -6
    assert row["agents/train/episode_return"] < -35


def test_agents_stay_if_later_costs_count(caplog):
    row = desertion(inactive_rewards="count", eval_episodes=2, eval_every=0)
    assert row["agents/train/return"] == row["agents/train/episode_return"] > -13
    assert row["agents/eval/return"] == -10
    assert "Inactive agents" not in caplog.text


def test_counting_inactive_rewards_splits_exactly(float64):
    found = []
    for split in ({}, {"minibatch_size": 16, "accumulate": 2, "micro_batch_size": 5}):
        config = mappo.Config(**SMALL_VMAS | split, inactive_rewards="count", entropy_coeff=0.1)
        pipeline = mappo.build(config, env=Desertion)
        found.append(take(pipeline, 2)[-1] | {"seconds": 0, "agents/accumulate": 0})
    assert found[0]["agents/inactive_values/loss"] > 0
    assert found[1] == pytest.approx(found[0], abs=1e-10)


def test_an_atari_id_with_its_module_gets_the_preset():
    plain, spelt_out = (a2c.Config(env=f"{m}ALE/Pong-v5").to_data() for m in ("", "ale_py:"))
    assert spelt_out | {"env": "ALE/Pong-v5"} == plain


@pytest.mark.slow
def test_training_may_end_episodes_with_each_life_while_evaluation_plays_whole_games():
    sizes = {"num_envs": 1, "frames_per_batch": 400, "minibatch_size": 400, "epochs": 1, "lr": 0}
    config = ppo.Config(
        **SMALL_PPO | sizes, env="ALE/Breakout-v5", atari={"terminal_on_life_loss": True}
    )
    with closing(ppo.build(config)) as pipeline:
        assert take(pipeline, 1)[0]["train/length"] < 100
        with pipeline.make_evaluator(1) as evaluator:
            envs, length = evaluator.open(), 1
            envs.restart()
            while not envs.advance({"action": torch.tensor([1])})["done"]:
                length += 1
    assert length > 100


@pytest.mark.parametrize(("version", "inputs"), [(2, 20), (1, 4)])
def test_stacked_choices_stay_one_hot(version, inputs):
    config = ppo.Config(**SMALL_PPO, frame_stack=2, behavior_version=version)
    pipeline = ppo.build(
        config, env=lambda: toys.Sampler(spaces.MultiDiscrete([5, 5]), spaces.Discrete(2))
    )
    assert pipeline.learner.actor.encoder.preprocessor.space.shape == (inputs,)


@pytest.mark.parametrize("hidden_sizes", [[], [1], [8, 1]])
def test_a_default_critic_ends_in_a_linear_layer(hidden_sizes):
    for recipe, small in ((ppo, SMALL_PPO), (ddpg, SMALL_OFF_POLICY)):
        config = recipe.Config(**small | {"hidden_sizes": hidden_sizes})
        pipeline = recipe.build(
            config, env=lambda: toys.Counter(action_space=spaces.Box(-1, 1, (1,)))
        )
        assert isinstance(pipeline.learner.critic.head, nn.Linear)
