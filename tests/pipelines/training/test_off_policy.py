import copy
import itertools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import MemoryMappedTensor, TensorDict
from torchrl.data import LazyTensorStorage, RandomSampler, TensorDictReplayBuffer

from truestep.components import NStep, SetupError
from truestep.recipes import ddpg, ppo, sac, td3

import toys
from helpers import SMALL_OFF_POLICY, SMALL_PPO, take, weights

pytestmark = pytest.mark.usefixtures("no_export")


def build(recipe=sac, parts=None, **settings):
    return recipe.build(recipe.Config(**SMALL_OFF_POLICY | settings), **(parts or {}))


@pytest.mark.parametrize(("num_envs", "accumulate"), [(1, 1), (4, 1), (20, 1), (4, 3)])
@pytest.mark.parametrize("ratio", [0.3, 1.5])
def test_updates_per_frame_hold_for_any_envs_and_accumulation(num_envs, accumulate, ratio):
    settings = {"num_envs": num_envs, "accumulate": accumulate, "updates_per_frame": ratio}
    rows = take(build(ddpg, warmup_frames=30, **settings), 3)
    assert [row["updates"] for row in rows] == [0, round(10 * ratio), round(30 * ratio)]
    assert rows[-1]["samples_per_frame"] == pytest.approx(ratio * accumulate * 16)


@pytest.mark.parametrize("recipe", [sac, td3, ddpg])
def test_accumulation_is_exact(recipe, float64):
    trained = []
    for split in ({}, {"micro_batch_size": 51}, {"minibatch_size": 16, "accumulate": 4}):
        settings = {
            "minibatch_size": 64,
            "inverse_dynamics_weight": 0.5,
            "n_step": 2,
            "num_envs": 4,
        }
        pipeline = build(recipe, updates_per_frame=0.3, **settings | split)
        take(pipeline, 2)
        trained.append(weights(pipeline))
    assert max((other - trained[0]).abs().max() for other in trained[1:]) < 1e-10


@pytest.mark.parametrize(("recipe", "period"), [(sac, 1), (td3, 2), (ddpg, 1)])
def test_targets_move_once_per_update_and_td3_s_with_its_actor(recipe, period):
    pipeline = build(recipe, tau=0.25, accumulate=2, num_envs=20, updates_per_frame=0.2)
    stepper = pipeline.learner.stepper
    loss = next(iter(stepper.terms.values())).loss
    loss = getattr(loss, "td3", loss)
    watched = [loss.qvalue_network_params["head", "weight"], pipeline.learner.actor.head.weight]
    watched.append(loss.target_qvalue_network_params["head", "weight"])
    history = [[tensor.detach().clone() for tensor in watched]]
    stepper.after_update.append(lambda: history.append([t.detach().clone() for t in watched]))
    take(pipeline, 2)
    assert len(history) == 5
    for update, (before, after) in enumerate(itertools.pairwise(history), start=1):
        due = update % period == 0
        assert torch.equal(before[1], after[1]) != due
        torch.testing.assert_close(after[2], before[2].lerp(after[0], 0.25 * due))


def test_q_networks_keep_their_initialisation():
    for recipe in (sac, ddpg):
        pipeline = build(recipe)
        trained = pipeline.learner.stepper.optimizers["critic"].param_groups[0]["params"]
        assert torch.equal(trained[0][0], next(pipeline.learner.critic.parameters()))


def test_the_buffer_is_raw_and_targets_see_the_present_normaliser():
    pipeline = build(
        td3, env=toys.path("Drift"), env_kwargs={"drift": 10.0}, normalize_observations=True
    )
    take(pipeline, 2)
    rows = pipeline.learner.buffer[:]
    assert rows["observation"].max() > 300
    loss = pipeline.learner.stepper.terms["actor"].loss.td3
    loss.target_actor_network_params.data.update_(loss.actor_network_params.data)
    with loss.target_actor_network_params.to_module(loss.actor_network):
        target = loss.actor_network(rows.select("observation"))["action"]
    torch.testing.assert_close(target, pipeline.learner.actor(rows.select("observation"))["action"])
    for network in (pipeline.learner.actor.encoder, pipeline.learner.critic):
        torch.testing.assert_close(
            network.preprocessor.normalizer.moments.mean.float(), rows["observation"].mean(0)
        )


def test_warm_up_is_uniform_and_seeded_and_then_comes_noise():
    def actions(seed):
        pipeline = build(
            td3,
            seed=seed,
            lr=0,
            num_envs=20,
            warmup_frames=400,
            updates_per_frame=0.01,
            frames_per_iteration=400,
        )
        take(pipeline, 2)
        rows = pipeline.learner.buffer[:]
        return rows["action"][:400], (
            rows["action"] - pipeline.learner.actor(rows.copy())["action"]
        )[400:]

    warm_up, noise = actions(0)
    assert torch.equal(warm_up, actions(0)[0])
    assert not torch.equal(warm_up, actions(1)[0])
    assert warm_up.std().item() == pytest.approx(4 / 12**0.5, rel=0.1)
    assert noise.std().item() == pytest.approx(0.1 * 2, rel=0.15)


def test_n_step_returns_end_with_their_episode():
    n_step, made = NStep(3, gamma=0.5), []
    for time, done in enumerate([False, False, False, True, False, False]):
        flag, now = torch.tensor([[done]]), torch.tensor([[float(time)]])
        following = {"observation": now + 1, "reward": now + 1, "done": flag, "terminated": flag}
        made.append(
            n_step(TensorDict({"observation": now, "action": now, "next": following}, 1)[:, None])
        )
    rows = torch.cat(made).apply(lambda value: value[:, 0])
    assert rows["next", "reward"].tolist() == [1 + 1 + 0.75, 2 + 1.5 + 1, 3 + 2, 4]
    assert rows["next", "observation"].tolist() == [3, 4, 4, 4]
    assert rows["next", "terminated"].tolist() == [False, True, True, True]
    assert rows["steps_to_next_obs"].tolist() == [3, 3, 2, 1]
    assert rows["successor"].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("recipe", [sac, td3])
def test_the_n_step_target_is_discounted_by_its_steps(recipe):
    settings = {"n_step": 3, "gamma": 0.5, "warmup_frames": 100} | (
        {"initial_alpha": 1e-12} if recipe is sac else {}
    )
    env = lambda: toys.Counter(truncate=True, action_space=spaces.Box(-1, 1, (1,)))  # noqa: E731
    pipeline = build(recipe, parts={"env": env}, **settings)
    take(pipeline, 1)
    loss = next(iter(pipeline.learner.stepper.terms.values())).loss
    inner = getattr(loss, "td3", loss)
    for parameters, value in (
        (inner.qvalue_network_params, 0),
        (inner.target_qvalue_network_params, 8),
    ):
        parameters["head", "weight"].data.zero_()
        parameters["head", "bias"].data.fill_(value)
    rows = pipeline.learner.buffer[:5]
    loss(rows)
    errors = rows["td_error"] if recipe is sac else rows["td_error"].sqrt()
    assert errors.tolist() == pytest.approx([1.75 + 1] * 3 + [1.5 + 2, 1 + 4])


class RecordingSampler(RandomSampler):
    """A prioritised sampler in pure Python, whose weights depend on the row."""

    def __init__(self):
        super().__init__()
        self.updates = []

    def sample(self, storage, batch_size):
        index, info = super().sample(storage, batch_size)
        return index, info | {"priority_weight": (index + 1.0) ** 2}

    def update_priority(self, index, priority, **options):
        self.updates.append((index.clone(), priority.clone()))


@pytest.mark.parametrize("recipe", [sac, td3])
def test_priority_weights_count_and_td_errors_return_in_row_order(recipe, float64):
    results = []
    for split in ({}, {"minibatch_size": 8, "accumulate": 2, "micro_batch_size": 3}):
        buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(100), sampler=RecordingSampler())
        pipeline = build(
            recipe,
            parts={"buffer": buffer},
            num_envs=20,
            updates_per_frame=0.2,
            inverse_dynamics_weight=1,
            **split,
        )
        take(pipeline, 2)
        results.append(
            [weights(pipeline), *map(torch.cat, zip(*buffer.sampler.updates, strict=True))]
        )
    assert len(results[0][2].unique()) > 30
    torch.testing.assert_close(results[0], results[1], rtol=0, atol=1e-10)


@pytest.mark.parametrize("n_step", [1, 3])
def test_demonstrations_are_learnt_from(n_step):
    pipeline = build(n_step=n_step, warmup_frames=0, updates_per_frame=0.1)
    following = {
        "observation": np.ones((500, 3)),
        "reward": np.full(500, 1e3),
        "terminated": np.ones(500, bool),
    }
    shown = TensorDict(
        {"observation": np.zeros((500, 3)), "action": np.ones((500, 1)), "next": following}, 500
    )
    with pytest.raises(SetupError, match="'action' is missing"):
        pipeline.add_demonstrations(shown.exclude("action"))
    pipeline.add_demonstrations(shown)
    assert take(pipeline, 1)[0]["sac/loss_qvalue"] > 1e6
    assert len(pipeline.learner.buffer) == 521 - n_step


def test_a_memory_mapped_buffer_trains_and_restores_the_same(tmp_path):
    plain, mapped, restored = (
        build(buffer_size=30, buffer_dir=d) for d in (None, tmp_path, tmp_path)
    )
    take(plain, 3)
    take(mapped, 2)
    restored.load_state_dict(copy.deepcopy(mapped.state_dict()))
    take(restored, 1)
    assert isinstance(restored.learner.buffer.storage._storage["observation"], MemoryMappedTensor)
    assert torch.equal(weights(plain), weights(restored))


def test_unbounded_actions_train_with_ppo_and_are_refused_by_sac():
    env = toys.Counter(action_space=spaces.Box(-np.inf, np.inf, (1,)))
    with pytest.raises(SetupError, match="is unbounded"):
        build(parts={"env": lambda: env})
    assert not env.actions
    take(ppo.build(ppo.Config(**SMALL_PPO | {"num_envs": 1, "initial_std": 5}), env=lambda: env), 1)
    assert np.abs(env.actions).max() > 5


def test_discrete_actions_are_refused_by_name():
    with pytest.raises(SetupError, match=r"the action space is Discrete\(2\)"):
        build(td3, env="CartPole-v1")


def demonstrations(rows=10, action=1.0):
    following = {
        "observation": torch.ones(rows, 3),
        "reward": torch.ones(rows),
        "terminated": torch.zeros(rows),
    }
    return TensorDict(
        {
            "observation": torch.ones(rows, 3),
            "action": torch.full((rows, 1), action),
            "next": following,
        },
        rows,
    )


@pytest.mark.parametrize(
    ("shown", "message"),
    [
        (demonstrations(action=50.0), "do not all lie in"),
        (demonstrations(action=torch.nan), "NaN"),
        (demonstrations(201), "room for 200"),
    ],
)
def test_bad_demonstrations_are_refused(shown, message):
    with pytest.raises(SetupError, match=message):
        build(buffer_size=200).add_demonstrations(shown)


def test_a_filled_list_buffer_keeps_its_discount_and_is_saved():
    buffer = TensorDictReplayBuffer()
    buffer.extend(demonstrations())
    pipeline = build(parts={"buffer": buffer}, n_step=3, total_frames=25, frames_per_iteration=25)
    pipeline.run()
    saved = pipeline.state_dict()["shared"]["buffer"]["rows"]
    assert saved["steps_to_next_obs"][:12, 0].tolist() == [1] * 10 + [3] * 2
