"""Targets worked out by hand. Here an observation is the agent's action values."""

import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch import nn
from torchrl.modules import VDNMixer
from torchrl.objectives import SoftUpdate

from truestep.components import (
    Encoder,
    EpsilonGreedy,
    Preprocessor,
    QActor,
    QLoss,
    Spaces,
    TeamMixer,
    TeamQLoss,
)


def mirror(agents=None, start=0):
    agent = Spaces(spaces.Box(-99, 99, (3,)), spaces.Discrete(3, start=start), True, agents)
    actor = QActor(Encoder(Preprocessor(agent.observation), nn.Identity(), agents=agents), agent)
    nn.init.eye_(actor.head.weight)
    nn.init.zeros_(actor.head.bias)
    return actor


def with_other_target(loss, actor):
    """The target network sees the values as they are. The trained one has 5 more for action 0."""
    SoftUpdate(loss, tau=0.1)
    actor.head.bias.data[0] = 5
    return loss


def tensors(**entries):
    return {key: torch.tensor(value) for key, value in entries.items()}


@pytest.mark.parametrize(("double", "future"), [(True, 1.0), (False, 4.0)])
@pytest.mark.parametrize("start", [0, -1])
def test_dqn_bootstraps_from_the_best_allowed_action(double, future, start):
    actor = mirror(start=start)
    loss = with_other_target(QLoss(actor, gamma=0.5, double=double), actor)
    allowed = [[True, True, False]] * 3 + [[False] * 3]
    following = tensors(
        observation=[[1.0, 4.0, 50.0]] * 4,
        action_mask=allowed,
        reward=[[1.0]] * 4,
        terminated=[[False], [True], [False], [False]],
        done=[[False], [True], [True], [True]],
    )
    now = tensors(
        observation=[[0.0, 0.5, 0.0]] * 4,
        action_mask=[[True] * 3] * 4,
        action=[start + 1] * 4,
        steps_to_next_obs=[[1], [1], [2], [1]],
    )
    batch = TensorDict(now | {"next": following}, 4)
    value = loss(batch)["loss"]

    errors = torch.tensor([1 + future / 2, 1, 1 + future / 4, 1]) - 0.5
    torch.testing.assert_close(batch["td_error"][:, 0], errors**2)
    torch.testing.assert_close(value, errors.square().mean())


def team_frame():
    """The first agent terminates, the second is truncated, and the third left earlier."""
    following = tensors(
        observation=[[[30.0, 30, 30], [1, 4, 50], [70, 70, 70]]],
        action_mask=[[[True, True, False]] * 3],
        active=[[[False], [True], [False]]],
        reward=[[[2.0], [4.0], [0.0]]],
        terminated=[[[True], [False], [True]]],
        done=[[[True]] * 3],
    )
    now = tensors(
        observation=[[[0.0, 1, 0], [0, 0, 2], [90, 90, 90]]],
        action_mask=[[[True] * 3] * 3],
        active=[[[True], [True], [False]]],
        action=[[1, 2, 1]],
        steps_to_next_obs=[[[2]] * 3],
    )
    batch = TensorDict(now | {"next": following}, 1)
    return batch.set(("collector", "mask"), batch["active"][..., 0])


class SumPlusTen(nn.Module):
    def forward(self, values):
        return values.sum(-2) + 10


@pytest.mark.parametrize(("double", "future"), [(True, 1.0), (False, 4.0)])
def test_a_team_bootstraps_only_from_agents_that_have_not_terminated(double, future):
    actor, options = mirror(agents=3), {"gamma": 0.5, "double": double, "loss_function": "l2"}
    loss = with_other_target(TeamQLoss(actor, TeamMixer(VDNMixer(3, "cpu")), **options), actor)
    result = loss(team_frame())
    assert result["pred_value"].item() == 1 + 2
    assert result["loss"].item() == pytest.approx((2 + future / 4 - 3) ** 2)


def test_a_mixer_s_bias_is_not_bootstrapped_from_once_all_have_terminated():
    actor, batch = mirror(agents=3), team_frame()
    loss = TeamQLoss(actor, TeamMixer(SumPlusTen()), gamma=0.5, loss_function="l2")
    with_other_target(loss, actor)
    assert loss(batch)["loss"].item() == pytest.approx((2 + (1 + 10) / 4 - 13) ** 2)
    batch["next", "terminated"][:] = True
    batch["next", "active"][:] = False
    assert loss(batch)["loss"].item() == pytest.approx((2 - 13) ** 2)


def test_independent_agents_have_targets_of_their_own():
    actor = mirror(agents=3)
    loss = with_other_target(QLoss(actor, gamma=0.5, loss_function="l2"), actor)
    assert loss(team_frame())["loss"].item() == pytest.approx(((2 - 1) ** 2 + (4.25 - 2) ** 2) / 2)


@pytest.mark.parametrize(("warming_up", "best"), [(False, 0.85), (True, 0.5)])
def test_each_agent_explores_by_itself_among_its_allowed_actions(warming_up, best):
    explorer = EpsilonGreedy(mirror(agents=2), epsilon=0.3)
    explorer.warming_up = warming_up
    inputs = tensors(observation=[-9.0, -5.0, 50.0], action_mask=[True, True, False])
    inputs = {key: value.expand(10_000, 2, 3) for key, value in inputs.items()}
    actions = explorer.act(inputs)["action"]
    assert actions.max() == 1
    assert (actions == 1).float().mean() == pytest.approx(best, abs=0.015)
    assert (actions == 1).all(1).float().mean() == pytest.approx(best**2, abs=0.015)
    assert (explorer.act(inputs, deterministic=True)["action"] == 1).all()
