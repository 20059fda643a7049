"""Attention, a user's own network over agents, and observations that keep their structure."""

import memory_toys
import numpy as np
import pytest
import torch
from gymnasium import spaces
from memory_toys import ATTENTION, TEAM, built, staged
from tensordict import TensorDict
from torch import nn

from truestep.components import SetupError
from truestep.components.networks.agent_inputs import Positions
from truestep.components.networks.attention import AgentAttention
from truestep.components.networks.preprocessor import KeepStructure
from truestep.pipelines import evaluate, export
from truestep.recipes import ippo, mappo, ppo, sac

import pettingzoo_envs
from helpers import SMALL_PPO, SMALL_VMAS, take

pytestmark = pytest.mark.usefixtures("no_export")

GATHER = TEAM | {"memory": None, "memory_size": 64, "sequence_length": 16, "epochs": 1}
NAVIGATION = SMALL_VMAS | {"env_kwargs": {"n_agents": 3}, "epochs": 1, "total_frames": 64}


def test_attention_is_torch_s_among_the_agents_that_are_active_and_near(float64):
    attention, reference = AgentAttention(8, radius=1.5), nn.MultiheadAttention(8, 4)
    reference.in_proj_weight = attention.project.weight
    reference.out_proj.load_state_dict(attention.combine.state_dict())
    features, active = torch.randn(5, 8), torch.tensor([True, True, False, True, True])
    positions = torch.tensor([[0, 0], [1, 0], [1, 1], [2, 0], [9, 9.0]])
    found = attention(features[None], active[None], positions[None])[0]
    for agent, heard in enumerate([[0, 1], [0, 1, 3], [0, 1, 2, 3], [1, 3], [4]]):
        own, others = features[[agent]], features[heard]
        torch.testing.assert_close(found[[agent]], own + reference(own, others, others)[0])


def test_an_actor_s_radius_is_in_the_observation_s_own_units():
    settings = GATHER | ATTENTION | {"attention_radius": 0.5, "agent_positions": [0, 1]}
    with built(mappo, settings | {"hidden_sizes": (8, 8)}) as pipeline:
        take(pipeline, 1)
    seen = torch.tensor([[[0.0, 0, 1], [0.49, 0, 1], [0, -0.51, 1]]], requires_grad=True)
    action = pipeline.learner.actor.act({"observation": seen}, deterministic=True)["action"]
    hears = torch.autograd.grad(action[0, 0].sum(), seen)[0][0].any(-1)
    assert hears.tolist() == [True, True, False]


def test_nobody_hears_an_inactive_agent_in_any_loss():
    settings = {"inverse_dynamics_weight": 0.1, "inactive_rewards": "ignore"}
    with built(mappo, GATHER | ATTENTION | settings) as pipeline:
        rows = staged(pipeline.learner, pipeline.collector.rollout())
    terms = pipeline.learner.stepper.terms

    def losses():
        outputs = (term.loss(rows.copy()) for term in terms.values())
        return [x for output in outputs for key, x in output.items() if key.startswith("loss")]

    before = losses()
    rows["observation"][~rows["active"][..., 0]] += 1
    rows["next", "observation"][~rows["active"][..., 0] & ~rows["next", "active"][..., 0]] += 1
    assert not rows["active"].all()
    assert losses() == before


def test_the_critic_sees_all_groups_and_is_equivariant_to_the_order_of_agents(float64):
    settings = SMALL_VMAS | ATTENTION | {"env": "simple_tag", "normalize_observations": True}
    with built(mappo, settings | {"epochs": 1}) as pipeline:
        take(pipeline, 1)
        learner = pipeline.learners["adversary"]
        rows = staged(learner, pipeline.collector.rollout())
    values = learner.critic(rows.copy())["state_value"]
    assert values.shape == (64, 3, 1)
    assert [one.normalizer.moments.count for one in learner.preprocessors()] == [192, 192, 64]

    key, order = ("all_groups", "adversary", "observation"), [2, 0, 1]
    reordered = learner.critic(rows.copy().set(key, rows[key][:, order]))["state_value"]
    torch.testing.assert_close(reordered, values[:, order])
    rows["all_groups", "agent", "observation"] += 1
    assert (learner.critic(rows)["state_value"] != values).all()


class CutOffTogether(pettingzoo_envs.Script):
    """At step 1 red_0 terminates and blue_0 joins, and at 2 the other red ones are truncated."""

    ENDS = {"red_0": 1, "red_1": 2, "red_2": 2, "blue_0": 3}  # noqa: RUF012

    def reset(self, seed=None, options=None):
        self.agents, self.time = ["red_0", "red_1", "red_2"], 0
        return self._observe(self.agents), {agent: {} for agent in self.agents}


@pytest.mark.parametrize("recipe", [ippo, mappo])
def test_a_truncated_agent_is_valued_among_those_that_were_cut_off_with_it(recipe, float64):
    settings = {"num_envs": 1, "frames_per_batch": 2, "eval_episodes": 0, "hidden_sizes": (8,)}
    settings |= {"critic_network": "attention", "gamma": 0.9, "normalize_rewards": False}
    with built(recipe, settings, env=CutOffTogether) as pipeline:
        learner = pipeline.learners["red"]
        targets = staged(learner, pipeline.collector.rollout())["value_target"]
    red = {
        "observation": torch.tensor([[[0.0], [22], [23]]]),
        "active": torch.tensor([[[False], [True], [True]]]),
    }
    blue = {"observation": torch.tensor([[[24.0]]]), "active": torch.tensor([[[True]]])}
    final = TensorDict(red | {"all_groups": {"red": red, "blue": blue}}, [1])
    expected = 2 + 0.9 * learner.critic(final)["state_value"]
    torch.testing.assert_close(targets[1, 1:], expected[0, 1:], rtol=0, atol=1e-12)


def test_a_stack_is_filled_when_an_agent_joins_and_goes_on_to_its_final_observation():
    settings = {"num_envs": 1, "frames_per_batch": 4, "eval_episodes": 0, "frame_stack": 3}
    with built(mappo, settings, env=pettingzoo_envs.Script) as pipeline:
        stacks = pipeline.collector.rollout()["next", "blue", "observation"][0, :, 0, :, 0]
    assert stacks.tolist() == [[13, 13, 13], [13, 13, 23], [13, 23, 33], [23, 33, 43]]


def test_a_run_with_three_agents_is_evaluated_and_trained_on_with_eight(caplog):
    settings = NAVIGATION | ATTENTION | {"memory": "gru", "memory_size": 4}
    with built(mappo, settings | {"run_dir": "three"}) as three:
        take(three, 1)
    eight = {"env_kwargs": {"n_agents": 8}}
    with built(mappo, settings | eight | {"init_from": "three"}) as larger:
        for role in ("actor", "critic"):
            networks = (getattr(one.learner, role).state_dict() for one in (three, larger))
            torch.testing.assert_close(*networks, rtol=0, atol=0)
        with larger.make_evaluator(2) as evaluator:
            expected = evaluator(larger.policy, 2)["agents"]
        assert take(larger, 1)[0]["updates"] == 2
    np.testing.assert_array_equal(evaluate("three", 2, **eight)["agents"], expected)
    assert "nothing that fits" not in caplog.text


@pytest.mark.slow
def test_a_team_with_memory_runs_in_onnxruntime_with_any_number_of_agents():
    import onnxruntime

    settings = TEAM | ATTENTION | {"attention_radius": 1.5, "agent_positions": [0, 1], "epochs": 1}
    with built(mappo, settings | {"run_dir": "run", "memory": "lstm"}) as pipeline:
        take(pipeline, 1)
        pipeline.finish()
    session = onnxruntime.InferenceSession(export("run", onnx=True)[0])
    for agents in (1, 8):
        seen, state = torch.randn(2, agents, 3), torch.randn(2, agents, 10)
        active = torch.rand(2, agents) < 0.7
        inputs = {"observation": seen, "active": active, "state.memory": state}
        found = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
        inputs = {"observation": seen, "active": active[..., None], "memory": state}
        acted = pipeline.learner.actor.act(inputs, deterministic=True)
        expected = [acted["action"], acted["next"]["memory"]]
        torch.testing.assert_close(list(map(torch.from_numpy, found)), expected)


class Neighbours(nn.Module):
    """A user's network over agents, which keeps what it was last given."""

    def __init__(self, space, outputs=1):
        super().__init__()
        self.layer, self.given = nn.Linear(space.shape[0], outputs), []

    def forward(self, features, active, positions):
        self.given[:] = features, active, positions
        return self.layer(features)


@pytest.mark.parametrize(("recipe", "network"), [(mappo, "attention"), (ippo, "mlp")])
def test_a_user_s_critic_gets_the_mask_and_positions_and_its_values_stand(recipe, network):
    settings = GATHER | {"critic_network": network, "agent_positions": [1, 0]}
    with built(recipe, settings, critic=Neighbours) as pipeline:
        take(pipeline, 1)
        rows = staged(pipeline.learner, pipeline.collector.rollout())
    values = pipeline.learner.critic(rows.copy())["state_value"]
    own = pipeline.learner.critic.encoder.network
    features, active, positions = own.given
    assert torch.equal(values, own.layer(features))
    assert torch.equal(active, rows["active"][..., 0])
    assert torch.equal(positions, rows["observation"][..., [1, 0]])


@pytest.mark.slow
def test_a_critic_over_groups_finds_each_group_s_positions_where_that_group_has_them():
    settings = SMALL_VMAS | {"env": "simple_tag", "critic_network": "attention"}
    settings |= {"agent_positions": [0, 1], "groups": {"agent": {"agent_positions": [2, 3]}}}
    with built(mappo, settings, critic=Neighbours) as pipeline:
        batch, learner = pipeline.collector.rollout(), pipeline.learners["adversary"]
    learner.critic(staged(learner, batch))
    own, other = batch["adversary", "observation"][..., :2], batch["agent", "observation"][..., 2:4]
    positions = learner.critic.encoder.network.given[2]
    assert torch.equal(positions, torch.cat([own, other], -2).flatten(0, 1))


def test_what_a_user_s_network_leaves_unused_is_reported(caplog):
    settings = GATHER | {"attention_radius": 1, "agent_positions": [0]}
    mappo.build(mappo.Config(**settings), encoder=nn.Linear(3, 4)).close()
    assert "No part of this run uses attention_radius" in caplog.text


def test_attention_that_is_not_told_who_is_active_is_refused():
    encoder = nn.Sequential(nn.Linear(3, 4), AgentAttention(4))
    with pytest.raises(SetupError, match="AgentAttention is not told who is active"):
        mappo.build(mappo.Config(**GATHER), encoder=encoder)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_network_asks_for_nothing():
    with built(mappo, GATHER, encoder=torch.jit.script(nn.Linear(3, 4))) as pipeline:
        assert take(pipeline, 1)[0]["updates"] == 1


def test_a_user_s_encoder_gets_a_mask_also_where_all_agents_are_always_active():
    settings = TEAM | {"env_kwargs": {}, "agent_positions": [0, 1], "epochs": 1}
    with built(mappo, settings, encoder=lambda space: Neighbours(space, 4)) as pipeline:
        take(pipeline, 1)
    features, active, positions = pipeline.learner.actor.encoder.network.given
    assert active.all()
    assert (features.shape, active.shape, positions.shape) == ((36, 3, 3), (36, 3), (36, 3, 2))


def test_a_critic_of_the_joined_state_with_an_output_for_each_agent_gets_no_head():
    with built(mappo, GATHER, critic=lambda space: nn.Linear(space.shape[0], 3)) as pipeline:
        rows = staged(pipeline.learner, pipeline.collector.rollout())
    critic = pipeline.learner.critic
    assert torch.equal(critic(rows)["state_value"][..., 0], critic.encoder(rows["state"]))


def test_positions_are_read_from_an_entry_and_from_the_newest_frame():
    stacked = spaces.Dict(pos=spaces.Box(-1, 1, (4, 2)), other=spaces.Box(-1, 1, (4, 5)))
    observation = {"pos": torch.randn(2, 3, 4, 2)}
    assert torch.equal(Positions(stacked, "pos")(observation), observation["pos"][:, :, -1])
    with pytest.raises(
        SetupError, match=r"one of the entries \['pos', 'other'\]|\['other', 'pos'\]"
    ):
        Positions(stacked, [0, 1])


def test_indices_of_positions_count_within_the_observation_beside_a_mask():
    space = spaces.Dict(observation=spaces.Box(-1, 1, (5,)), action_mask=spaces.MultiBinary(4))
    seen = torch.randn(2, 3, 5)
    assert torch.equal(Positions(space, [3, 4])({"observation": seen}), seen[..., 3:])


class Misnamed(Neighbours):
    def forward(self, features, mask):
        return self.layer(features)


@pytest.mark.parametrize(
    ("settings", "parts", "message"),
    [
        ({"actor_network": "attention", "share_parameters": False}, {}, "actor_network: attention"),
        ({"critic_network": "attention", "share_parameters": False}, {}, "critic_network: atten"),
        (ATTENTION | {"attention_radius": 1}, {}, "needs agent_positions"),
        ({"attention_radius": 1, "agent_positions": [0]}, {}, "needs actor_network: attention"),
        (ATTENTION | {"attention_radius": 1, "agent_positions": [3]}, {}, "from 0 to 2"),
        ({}, {"encoder": Neighbours}, "say where they are in agent_positions"),
        ({}, {"encoder": Misnamed}, "`active` and `positions`.*'mask'"),
        ({}, {"critic": Neighbours}, "with critic_network: attention"),
        ({"share_parameters": False}, {"encoder": Neighbours}, "needs share_parameters"),
        ({}, {"critic": KeepStructure(Neighbours)}, "not for a Q network or a centralised critic"),
    ],
)
def test_what_cannot_work_is_refused(settings, parts, message):
    with pytest.raises(SetupError, match=message):
        mappo.build(mappo.Config(**GATHER | settings), **parts)


class SetEncoder(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.layer, self.given = nn.Linear(space["items"].shape[-1], 4), {}

    def forward(self, observation):
        self.given.update(observation)
        return (self.layer(observation["items"] / 1000) * observation["mask"][..., None]).sum(-2)


@pytest.mark.parametrize(("recipe", "memory"), [(ppo, None), (ppo, "gru"), (sac, None)])
def test_an_encoder_can_keep_the_observation_s_structure(recipe, memory):
    settings = {"env": memory_toys.path("PaddedSet"), "hidden_sizes": (8,), "eval_episodes": 0}
    if recipe is ppo:
        settings |= SMALL_PPO | {"memory": memory, "inverse_dynamics_weight": 0.1}
    else:
        settings |= {
            "warmup_frames": 8,
            "frames_per_iteration": 16,
            "minibatch_size": 32,
            "updates_per_frame": 0.25,
        }
    with built(recipe, settings, encoder=KeepStructure(SetEncoder)) as pipeline:
        assert take(pipeline, 1)[0]["updates"] > 0
    given = pipeline.learner.actor.encoder.network.given
    count = 64 if recipe is ppo else 32  # Inverse dynamics adds the successors to PPO's pass.
    assert given["items"].shape == (count, 5, 2) and given["items"].min() >= 1000
    assert given["mask"].dtype == torch.bool
    assert [(x.shape, x.dtype) for x in given["shape"]] == [((count,), torch.int64)]
