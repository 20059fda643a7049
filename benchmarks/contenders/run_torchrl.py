"""PPO from TorchRL's stock parts."""

import logging

import gymnasium
import torch
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer, SamplerWithoutReplacement
from torchrl.envs import Compose, DoubleToFloat, GymWrapper, RewardSum, TransformedEnv
from torchrl.modules import MLP, IndependentNormal, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from turns import WORKLOAD, Turns

logging.getLogger("torchrl").setLevel(logging.WARNING)
vector = gymnasium.vector.SyncVectorEnv(
    [lambda: gymnasium.make(WORKLOAD["env"])] * WORKLOAD["envs"],
    autoreset_mode=gymnasium.vector.AutoresetMode.DISABLED,
)
env = TransformedEnv(
    GymWrapper(vector, categorical_action_encoding=True), Compose(RewardSum(), DoubleToFloat())
)
inputs, space = vector.single_observation_space.shape[0], vector.single_action_space
if isinstance(space, gymnasium.spaces.Discrete):
    keys, distribution = ["logits"], torch.distributions.Categorical
    network = MLP(inputs, int(space.n), num_cells=WORKLOAD["hidden"])
else:
    keys, distribution = ["loc", "scale"], IndependentNormal
    mean = MLP(inputs, space.shape[0], num_cells=WORKLOAD["hidden"])
    network = torch.nn.Sequential(mean, AddStateIndependentNormalScale(space.shape[0]))
actor = ProbabilisticActor(
    TensorDictModule(network, ["observation"], keys),
    keys,
    distribution_class=distribution,
    return_log_prob=True,
)
critic = ValueOperator(MLP(inputs, 1, num_cells=WORKLOAD["hidden"]))
advantage = GAE(gamma=0.99, lmbda=0.95, value_network=critic, average_gae=True)
loss = ClipPPOLoss(actor, critic, loss_critic_type="l2")
optimizer = torch.optim.Adam(loss.parameters(), 3e-4)
buffer = ReplayBuffer(
    storage=LazyTensorStorage(WORKLOAD["batch"]),
    sampler=SamplerWithoutReplacement(),
    batch_size=WORKLOAD["minibatch"],
)
collector = Collector(
    env, actor, frames_per_batch=WORKLOAD["batch"], auto_register_policy_transforms=False
)

turns = Turns()
for iteration, batch in enumerate(collector, start=1):
    buffer.extend(advantage(batch).reshape(-1))
    for _ in range(WORKLOAD["epochs"]):
        for minibatch in buffer:
            optimizer.zero_grad()
            sum(
                value for key, value in loss(minibatch).items() if key.startswith("loss")
            ).backward()
            torch.nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
            optimizer.step()
    turns(iteration * WORKLOAD["batch"])
