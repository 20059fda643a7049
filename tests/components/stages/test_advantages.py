import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.objectives.value import GAE

from truestep.components import Advantages

identity_critic = TensorDictModule(lambda x: x * 1, ["observation"], ["state_value"])


def episode(observations, following, done, terminated, rewards=None):
    def column(values, dtype=torch.float32):
        return torch.tensor(values, dtype=dtype).reshape(1, -1, 1)

    step = {
        "observation": column(following),
        "reward": column(rewards or [1] * len(done)),
        "done": column(done, torch.bool),
        "terminated": column(terminated, torch.bool),
    }
    return TensorDict({"observation": column(observations), "next": step}, [1, len(done)])


@pytest.mark.parametrize(("terminated", "target"), [(0, 5.5), (1, 1.0)])
def test_a_time_limit_bootstraps_from_the_final_observation(terminated, target):
    batch = episode([2, 100], [5, 7], done=[1, 0], terminated=[terminated, 0])
    result = Advantages(identity_critic, gamma=0.9, standardize="none")(batch)
    assert result["value_target"].flatten().tolist() == pytest.approx([target, 7.3])


def test_gae_by_hand():
    batch = episode([1, 2, 4], [2, 4, 8], [0, 0, 0], [0, 0, 0], rewards=[1, 2, 3])
    result = Advantages(identity_critic, gamma=0.5, gae_lambda=0.5, standardize="none")(batch)
    assert result["advantage"].flatten().tolist() == [1 + 2 / 4 + 3 / 16, 2 + 3 / 4, 3]


def test_it_equals_torchrl_s_gae_and_standardises_once():
    observations, done = torch.randn(3, 21, 1), torch.rand(3, 20, 1) < 0.2
    step = {
        "observation": torch.where(done, torch.randn(3, 20, 1), observations[:, 1:]),
        "reward": torch.randn(3, 20, 1),
        "done": done,
        "terminated": done & (torch.rand(3, 20, 1) < 0.5),
    }
    batch = TensorDict({"observation": observations[:, :-1], "next": step}, [3, 20])
    expected = GAE(gamma=0.99, lmbda=0.95, value_network=identity_critic)(batch.clone())
    result, raw = Advantages(identity_critic, chunk_size=7)(batch), expected["advantage"]
    torch.testing.assert_close(result["value_target"], expected["value_target"])
    torch.testing.assert_close(result["advantage"], (raw - raw.mean()) / raw.std(correction=0))


def test_rewards_are_scaled_by_the_spread_of_discounted_returns_across_batches():
    advantages = Advantages(identity_critic, gamma=0.5, gae_lambda=0, normalize_rewards=True)
    advantages(episode([0, 0], [0, 0], [1, 0], [1, 0], rewards=[2, 4]))
    result = advantages(episode([0], [0], [0], [0], rewards=[4]))
    assert result["value_target"].item() == pytest.approx(
        4 / torch.tensor([2.0, 4, 6]).std(correction=0)
    )
    assert result["next", "reward"] == 4
