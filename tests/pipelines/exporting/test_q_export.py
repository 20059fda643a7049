import pytest
import torch
from q_games import SMALL_Q, Forbidding
from torchrl.data import OneHot
from torchrl.modules import MLP, QValueActor

from truestep.recipes import dqn


def torchrl_actor(spaces):
    return QValueActor(MLP(out_features=4, num_cells=[8]), spec=OneHot(4))


@pytest.mark.slow
@pytest.mark.parametrize("actor", [None, torchrl_actor])
def test_the_exported_policy_takes_the_best_allowed_action(actor, monkeypatch):
    monkeypatch.setattr("truestep.pipelines.logging.files.Curves.end", lambda *args: None)
    config = dqn.Config(**SMALL_Q, total_frames=40, run_dir="run")
    pipeline = dqn.build(config, env=Forbidding, actor=actor)
    list(pipeline)
    policy = torch.export.load("run/policy.pt2").module()
    observations, allowed = torch.rand(50, 4), torch.rand(50, 4).argsort() < 2
    values = pipeline.learner.actor.action_values({"observation": observations})
    assert policy(observations, allowed).equal(5 + (values - 1e3 * ~allowed).argmax(-1))
