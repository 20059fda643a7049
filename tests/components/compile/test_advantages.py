import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.objectives.value import GAE

from truestep.components.compile.advantages import CompiledAdvantages
from truestep.components.stages.advantages import Advantages


class HalvedGAE(GAE):
    def forward(self, batch):
        return super().forward(batch).apply(lambda x: x / 2 if x.is_floating_point() else x)


@pytest.mark.parametrize("estimator", [GAE, HalvedGAE])
@pytest.mark.parametrize("shape", [(1, 1), (5, 70), (3, 9, 2)])
def test_advantages_are_those_of_torchrl_s_estimator(shape, estimator):
    critic = TensorDictModule(nn.Linear(4, 1), ["observation"], ["state_value"])
    terminated, truncated, masked = torch.rand(3, *shape, 1) < 0.1
    following = {"observation": torch.randn(*shape, 4), "reward": torch.randn(*shape, 1)}
    following |= {"terminated": terminated, "done": terminated | truncated}
    entries = {"observation": torch.randn(*shape, 4), "collector": {"mask": ~masked[..., 0]}}
    batch = TensorDict(entries | {"next": following}, shape[:2])
    results = []
    for kind in (CompiledAdvantages, Advantages):
        stage = kind(critic, estimator(gamma=0.9, lmbda=0.7, value_network=None))
        stage.gamma = 0.8  # As a schedule would.
        results.append(stage(batch.clone()).select("advantage", "value_target").to_dict())
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)
