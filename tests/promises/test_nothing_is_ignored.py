"""What the user asks for takes effect or is refused, and what is shown is what ran."""

from contextlib import closing
from pathlib import Path

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.data import Bounded, LazyTensorStorage, TensorDictReplayBuffer
from torchrl.modules import EGreedyModule

from truestep.components import Linear, SetupError, Stepper
from truestep.pipelines import resume
from truestep.pipelines.runs.run_folder import RunFolder
from truestep.recipes import ddpg, mappo, ppo, sac, td3
from truestep.recipes.command import main

import scenarios
import toys
from helpers import (
    SMALL_OFF_POLICY,
    SMALL_PPO,
    SMALL_VMAS,
    MeanProduct,
    rows,
    start,
    take,
    uniform_ppo,
    with_ratios,
)

pytestmark = pytest.mark.usefixtures("no_export")


def halve(pipeline):
    pipeline.learner.stepper.optimizers[""].param_groups[0]["lr"] /= 2


def test_a_constant_rate_gives_way_to_the_user_until_it_is_set_anew():
    pipeline, rates = start(lr=0.8, total_frames=192), []
    for _ in range(3):
        halve(pipeline)
        rates.append(next(pipeline)["lr"])
    assert rates == [0.4, 0.2, 0.1]
    assert resume("run", total_frames=256).run()["lr"] == 0.1
    with closing(resume("run", total_frames=300)) as pipeline:
        halve(pipeline)  # After the last update, so that only the checkpoint knows of it.
        state = pipeline.state_dict()
    with closing(start("other", lr=0.8)) as other:
        other.load_state_dict(state)
        assert next(other)["lr"] == 0.05
    assert resume("run", total_frames=320, lr=0.03).run()["lr"] == 0.03


def test_reducing_the_rate_on_a_plateau():
    pipeline = start(lr=0.8)
    stepper = pipeline.learner.stepper
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(stepper.optimizers[""], "min", 0.5, 0)
    stepper.after_update.append(lambda: plateau.step(1.0))
    assert take(pipeline, 1)[0]["lr"] == 0.2  # The fourth update, after two without progress.


def test_a_scheduled_rate_cannot_give_way():
    pipeline = start(lr=Linear(0.1, 0))
    take(pipeline, 1)
    halve(pipeline)
    with pytest.raises(SetupError, match="lr has a schedule, but something else"):
        take(pipeline, 1)


def test_init_from_takes_what_was_learnt_and_not_the_settings():
    def loss_of(pipeline):
        return pipeline.learner.stepper.terms["sac"].loss

    first = sac.build(sac.Config(**SMALL_OFF_POLICY, total_frames=40, lr=0.01, run_dir="first"))
    first.run()
    same = sac.build(sac.Config(**SMALL_OFF_POLICY, init_from="first"))
    assert loss_of(same).log_alpha == loss_of(first).log_alpha != 0
    changes = {"target_entropy": -5, "initial_alpha": 0.01}
    other = loss_of(sac.build(sac.Config(**SMALL_OFF_POLICY, init_from="first", **changes)))
    assert (other.target_entropy, other.log_alpha.exp().item()) == (-5, pytest.approx(0.01))


def test_an_env_from_python_gets_neither_the_default_env_s_name_nor_its_preset():
    def make_reacher():
        return toys.Drift()

    settings = {"total_frames": 250, "eval_episodes": 0, "run_dir": "run"}
    sac.build(sac.Config(**settings), env=make_reacher).run()
    stored = RunFolder("run").settings()
    assert (stored["env"], stored["hidden_sizes"]) == ("<make_reacher>", [256, 256])
    assert sac.build(sac.Config(env="Pendulum-v1"), env=make_reacher).config.hidden_sizes == (
        64,
        64,
    )


def test_settings_from_model_copy_hold_beside_an_env_from_python():
    config = ppo.Config(**SMALL_PPO).model_copy(update={"gamma": 0.5})
    assert ppo.build(config, env=toys.Counter).config.gamma == 0.5


def test_an_edit_of_a_loss_before_the_first_update_holds():
    pipeline = start()
    pipeline.learner.stepper.terms["ppo"].loss.entropy_coeff.fill_(0.5)
    assert take(pipeline, 1)[0]["entropy_coeff"] == 0.5


def linear(space):
    return nn.Linear(space.shape[0], 4)


@pytest.mark.parametrize(
    ("recipe", "settings", "parts", "message"),
    [
        (mappo, {}, {"actor": lambda spaces: None, "encoder": linear}, "actor and encoder"),
        (
            mappo,
            {"env": "simple_tag", "groups": {"agent": {"frozen": True}}},
            {"critic": {"agent": linear}},
            "critic: the group 'agent' is frozen",
        ),
        (ppo, {"optimizer": "sgd"}, {"optimizer": torch.optim.NAdam}, "both as a setting and"),
        (
            sac,
            {"buffer_size": 50},
            {"buffer": TensorDictReplayBuffer(storage=LazyTensorStorage(9))},
            "buffer_size is 50, but",
        ),
        (sac, {"buffer_dir": "disk"}, {"buffer": TensorDictReplayBuffer()}, "buffer_dir is set"),
    ],
)
def test_two_requests_that_exclude_each_other_are_refused(recipe, settings, parts, message):
    with pytest.raises(SetupError, match=message):
        recipe.build(recipe.Config(**settings, num_envs=1), **parts)


def test_a_weight_for_a_loss_that_the_recipe_lacks_is_refused(capsys):
    main(["copy", "ppo", "mine.py"])
    source = Path("mine.py").read_text()
    call = 'parts.with_auxiliary_losses(run, config, {"ppo": ppo}, actor, extra_losses)'
    Path("mine.py").write_text(source.replace(call, '{"ppo": ppo}'))
    with pytest.raises(SystemExit, match="2"):
        main(["mine.py", "--inverse-dynamics-weight=0.1", "--total-frames=1"])
    assert "inverse_dynamics_weight is set, but" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "parts", "unused"),
    [
        ({"hidden_sizes": [9], "activation": "relu"}, {"encoder": linear}, None),
        ({"hidden_sizes": [9]}, {"encoder": linear, "critic": linear}, "hidden_sizes"),
        ({"initial_std": 2, "env": "Pendulum-v1"}, {}, None),
        ({"initial_std": 2}, {}, "initial_std"),
    ],
)
def test_a_setting_that_nothing_uses_is_named(settings, parts, unused, caplog):
    ppo.build(ppo.Config(**settings), **parts).close()
    expected = [f"No part of this run uses {unused}, so setting it has no effect."]
    assert caplog.messages == (expected if unused else [])


@pytest.mark.parametrize("recipe", [sac, td3, ddpg])
def test_the_learner_s_critic_is_one_that_trains(recipe):
    pipeline = recipe.build(recipe.Config(**SMALL_OFF_POLICY, updates_per_frame=0.1))
    before = pipeline.learner.critic.head.weight.clone()
    take(pipeline, 2)
    state = pipeline.state_dict()["learners"][""]
    (trained, *_) = (
        value
        for loss in state["stepper"]["losses"].values()
        for key, value in loss.items()
        if key.endswith("qvalue_network_params.head.weight") and "target" not in key
    )
    assert torch.equal(state["critic"]["head.weight"], trained[0])
    assert not torch.equal(trained[0], before)


@pytest.mark.parametrize("after_build", [False, True])
@pytest.mark.parametrize("recipe", [ppo, mappo, sac, td3, ddpg])
def test_frozen_layers_stay_as_they_are(recipe, after_build):
    def network(space):
        first = nn.Linear(space.shape[0], 5).requires_grad_(after_build)
        return nn.Sequential(first, nn.Linear(5, 6))

    small = {ppo: SMALL_PPO, mappo: SMALL_VMAS}.get(recipe, SMALL_OFF_POLICY)
    pipeline = recipe.build(recipe.Config(**small), encoder=network, critic=network)
    for module in (*pipeline.learner.actor.modules(), *pipeline.learner.critic.modules()):
        if isinstance(module, nn.Linear) and module.out_features == 5:
            module.requires_grad_(False)
    terms = pipeline.learner.stepper.terms.values()
    held = {p: p.clone() for term in terms for p in term.loss.parameters() if p.dim() > 1}
    held = {p: before for p, before in held.items() if p.shape[-2] in (5, 6)}
    take(pipeline, 2)
    moved = {(p.shape[-2], not torch.equal(p, before)) for p, before in held.items()}
    assert (5, True) not in moved and {(5, False), (6, True)} <= moved


def test_a_critic_given_as_a_module_is_the_one_that_trains():
    critic = nn.Linear(4, 1)
    before = critic.weight.clone()
    take(ddpg.build(ddpg.Config(**SMALL_OFF_POLICY, updates_per_frame=0.1), critic=critic), 2)
    assert not torch.equal(critic.weight, before)


def test_sharing_that_torchrl_s_copies_would_end_is_refused():
    shared = nn.Linear(4, 4)
    with pytest.raises(SetupError, match="is shared with"):
        sac.build(sac.Config(**SMALL_OFF_POLICY), critic=lambda space: nn.Sequential(shared))


def test_a_module_with_step_is_stepped():
    loss, epsilon = MeanProduct(), EGreedyModule(Bounded(-1, 1, (1,)), 1.0, 0.0, 4)
    Stepper({"main": loss}, torch.optim.SGD([loss.w]), after_update=[epsilon]).step(rows(1))
    assert epsilon.eps == 0.75


@pytest.mark.parametrize(("accumulate", "used"), [(64, 4), (3, 3)])
def test_the_log_has_the_accumulation_that_was_used(accumulate, used):
    assert take(start(accumulate=accumulate, minibatch_size=16), 1)[0]["accumulate"] == used


@pytest.mark.parametrize("micro_batch_size", [None, 1])
def test_ppo_s_statistics_leave_out_masked_agents(micro_batch_size):
    _, stepper = uniform_ppo(micro_batch_size=micro_batch_size)
    batch = with_ratios(2, 50, 1, 1).apply(lambda x: x.unflatten(0, (2, 2)), batch_size=[2])
    metrics = stepper.step(batch.set(("collector", "mask"), torch.tensor([[1, 0], [1, 1]]).bool()))
    log_2 = torch.tensor(2.0).log().item()
    expected = {"kl_approx": -log_2 / 3, "entropy": log_2, "clip_fraction": 1 / 3}
    expected |= {"max_ratio": 2, "mean_ratio": 4 / 3}
    assert {key: metrics[f"ppo/{key}"] for key in expected} == pytest.approx(expected)


def test_an_actor_whose_state_would_never_arrive_is_refused():
    def actor(spaces):
        outputs = ["action", ("next", "h")]
        return TensorDictModule(lambda x: (x[..., :2].tanh(), x), ["observation"], outputs)

    groups = {"agent_1": {"frozen": True}}
    settings = {"env": scenarios.path("Gather"), "env_kwargs": {"unlike": True}, "groups": groups}
    with pytest.raises(SetupError, match=r"writes .*'h'.*nothing would carry"):
        mappo.build(mappo.Config(**SMALL_VMAS, **settings), actor={"agent_1": actor})
