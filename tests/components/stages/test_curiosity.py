"""The bonuses against plain arithmetic, on batches made by hand."""

import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch import nn

from truestep.components import (
    E3B,
    ICM,
    Curiosity,
    ICMLoss,
    InverseDynamicsLoss,
    Linear,
    SetupError,
)
from truestep.components.optim.schedules import Clocks

pytestmark = pytest.mark.usefixtures("float64")

ENVS, STEPS = 2, 12


def episodes(agents=()):
    """Episodes of unequal lengths. Of a team, agents are at times inactive and then see NaN."""
    shape = (ENVS, STEPS, *agents)
    done = torch.zeros(ENVS, STEPS, 1, dtype=torch.bool)
    done[0, [2, 9]] = done[1, 5] = True
    valid = torch.rand(shape) > (0.3 if agents else -1)
    before, after = (torch.randn(*shape, 3).where(valid[..., None], torch.nan) for _ in range(2))
    following = {"observation": after, "reward": torch.randn(*shape, 1), "done": done}
    entries = {"observation": before, "action": torch.randint(2, shape), "next": following}
    return TensorDict(entries | {"collector": {"mask": valid}}, (ENVS, STEPS))


def inverse(kind=InverseDynamicsLoss, actions=None):
    return kind(nn.Linear(3, 4), actions or spaces.Discrete(2))


def by_inverting(encoder, batch, env, agent):
    bonuses, seen = [], []
    for frame in batch[env]:
        bonus = 0.0
        if frame["collector", "mask"][agent]:
            seen.append(encoder(frame["observation"][agent]))
            matrix = 0.3 * torch.eye(4) + torch.stack(seen).T @ torch.stack(seen)
            after = encoder(frame["next", "observation"][agent])
            bonus = float((1 + after @ torch.linalg.inv(matrix) @ after).log())
        bonuses.append(bonus)
        if frame["next", "done"]:
            seen = []
    return torch.tensor(bonuses)


@torch.no_grad()
@pytest.mark.parametrize("team", [(), (3,)])
def test_e3b_equals_the_inverted_matrix_within_episodes_and_across_batches(team):
    batch, loss = episodes(team), inverse()
    stage = E3B(loss, ridge=0.3, chunk_size=5)
    parts = [stage.bonus(part, part["collector", "mask"]) for part in batch.split([4, 2, 6], 1)]
    found = torch.cat(parts, 1)
    for env in range(ENVS):
        for agent in range(3) if team else [...]:
            expected = by_inverting(loss.encoder, batch, env, agent)
            assert (found[env, :, agent] - expected).abs().max() < 1e-10


@torch.no_grad()
@pytest.mark.parametrize("kind", [E3B, ICM])
def test_the_reward_gains_the_standardised_bonus_of_active_agents(kind):
    batch, loss = episodes((3,)), inverse(ICMLoss)
    valid, rewards = batch["collector", "mask"], batch["next", "reward"].clone()
    bonus = kind(loss).bonus(batch, valid)[valid]
    stage = kind(loss, Linear(1.0, 0.0, duration=100), clocks=Clocks(frames=75))
    gain = (stage(batch)["next", "reward"] - rewards)[..., 0]
    expected = 0.25 * (bonus - bonus.mean()) / bonus.std(correction=0)
    torch.testing.assert_close(gain[valid], expected, atol=1e-6, rtol=0)
    assert not gain[~valid].any()
    assert torch.equal(batch["next", "reward"], rewards)
    assert stage.metrics == {
        "curiosity/bonus": pytest.approx(bonus.mean()),
        "curiosity_weight": 0.25,
    }


def test_the_steps_of_a_single_environment_serve_too():
    batch, loss = episodes(), inverse()
    assert torch.equal(
        E3B(loss)(batch[0])["next", "reward"], E3B(loss)(batch[:1])[0]["next", "reward"]
    )


def test_icm_s_bonus_is_its_model_s_error_which_does_not_train_the_encoder():
    actions = spaces.Dict(push=spaces.Box(0, 4, (1,)), gear=spaces.Discrete(3, start=1))
    batch, loss = episodes(), inverse(ICMLoss, actions)
    push, gear = 4 * torch.rand(ENVS, STEPS, 1), torch.randint(1, 4, (ENVS, STEPS))
    batch["action"] = {"push": push, "gear": gear}
    before, after = loss.encoder(batch["observation"]), loss.encoder(batch["next", "observation"])
    inputs = torch.cat([before, push / 2 - 1, torch.eye(3)[gear - 1]], -1)
    expected = (before + loss.model(inputs) - after).square().mean(-1)
    torch.testing.assert_close(ICM(loss, chunk_size=7).bonus(batch, gear > 0), expected)
    error = loss(batch)["loss_forward_dynamics"]
    torch.testing.assert_close(error, expected.mean())
    error.backward()
    assert loss.encoder.weight.grad is None
    assert loss.model[0].weight.grad.any()


class ShapedLikeTheReward(Curiosity):
    def bonus(self, batch, valid):
        return torch.ones_like(batch["next", "reward"])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ICM(inverse()), "needs an ICMLoss"),
        (lambda: ICMLoss(nn.Identity(), spaces.Discrete(2)), "needs feature_size"),
        (lambda: E3B(nn.Linear(3, 4)), "takes an InverseDynamicsLoss, but got a Linear"),
        (lambda: E3B(inverse())(episodes().exclude(("next", "done"))), "where its episodes end"),
        (lambda: ShapedLikeTheReward(inverse())(episodes()), r"\[2, 12\], but has \[2, 12, 1\]"),
        (lambda: E3B(inverse(), ridge=0), "ridge must be positive"),
        (lambda: E3B(inverse(), Linear(1, 0, duration=9)), "needs clocks"),
    ],
)
def test_what_cannot_work_is_refused(make, message):
    with pytest.raises(SetupError, match=message):
        make()


def under_agents(batch):
    """A team's batch as TorchRL lays it out."""
    own = {"observation": batch["observation"].nan_to_num(), "action": batch["action"]}
    after = {key: batch["next", key].nan_to_num() for key in ("observation", "reward")}
    following = {"agents": after, "done": batch["next", "done"]}
    return TensorDict({"agents": own, "next": following}, batch.shape)


@pytest.mark.parametrize("kind", [E3B, ICM])
def test_a_team_in_torchrl_s_layout_needs_each_agent_s_reward(kind):
    batch, loss, key = under_agents(episodes((3,))), inverse(ICMLoss), ("agents", "reward")
    at_root = batch["agents"].copy().set("next", batch["next", "agents"])
    expected = kind(loss)(at_root.set(("next", "done"), batch["next", "done"]))["next", "reward"]
    loss.set_keys(observation=("agents", "observation"), action=("agents", "action"))
    assert torch.equal(kind(loss, reward_key=key)(batch)["next", key], expected)
    with pytest.raises(SetupError, match="the right reward_key"):
        kind(loss)(batch)
    with pytest.raises(SetupError, match="a step has 1 and 3"):
        kind(loss)(batch.set(("next", "reward"), torch.zeros(ENVS, STEPS, 1)))


def test_batches_that_cannot_follow_one_another_are_refused():
    batch, stage = episodes(), E3B(inverse())
    with pytest.raises(SetupError, match=r"\[envs, steps\]"):
        stage(batch.unsqueeze(0))
    stage(batch)
    with pytest.raises(SetupError, match="number of environments"):
        stage(batch[:1])
    stage.forget_open_episodes()
    valid = batch["collector", "mask"][:1]
    assert torch.equal(stage.bonus(batch[:1], valid), E3B(stage.loss).bonus(batch[:1], valid))


def test_one_hot_choices_count_as_their_indices_where_that_is_allowed():
    gears, push = spaces.MultiDiscrete([2, 3], start=[1, 0]), spaces.Box(0, 1, (2,))
    actions = spaces.Dict(door=spaces.Discrete(2), gears=gears, push=push)
    batch, loss = episodes(), ICMLoss(nn.Linear(3, 4), actions, allow_one_hot=True)
    door, low, high = (torch.randint(size, (ENVS, STEPS)) for size in (2, 2, 3))
    push = torch.rand(ENVS, STEPS, 2)
    batch["action"] = {"door": door, "gears": torch.stack([low + 1, high], -1), "push": push}
    expected = loss(batch)
    batch["action", "door"] = torch.eye(2)[door]
    batch["action", "gears"] = torch.cat([torch.eye(2)[low], torch.eye(3)[high]], -1).bool()
    assert (loss(batch) == expected).all()


def test_a_restored_e3b_goes_on_in_the_middle_of_its_episodes():
    (first, second), loss = episodes().split([4, 8], 1), inverse()
    whole, restored = E3B(loss), E3B(loss)
    whole(first)
    restored.load_state_dict(whole.state_dict())
    assert torch.equal(whole(second)["next", "reward"], restored(second)["next", "reward"])


def test_the_mean_that_is_taken_off_forgets_old_bonuses():
    class Given(Curiosity):
        def bonus(self, batch, valid):
            return batch["given"]

    stage, shape = Given(inverse(), weight=1.0), (1, 20_000)
    batch = TensorDict({"next": {"reward": torch.zeros(*shape, 1)}}, shape)
    for level in (0.0, 0.0, 0.0, 1.0):
        gain = stage(batch.set("given", torch.full(shape, level)))["next", "reward"]
    # Half of what is remembered is 1, so that is one deviation up. A quarter would make it 1.73.
    assert gain.mean() == pytest.approx(1.0)
