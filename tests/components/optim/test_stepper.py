import copy
import sys

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl.objectives import ClipPPOLoss, MAPPOLoss
from torchrl.trainers import Trainer

from truestep.components import (
    Actor,
    Critic,
    Encoder,
    Linear,
    NonFiniteGradientError,
    Preprocessor,
    SetupError,
    Spaces,
    Stepper,
    Term,
    TrainerStepper,
    trainable_parameters,
)

import toys
from helpers import MeanProduct, rows, run_process


def make(lr=1.0, **options):
    loss = MeanProduct()
    return loss, Stepper({"main": loss}, torch.optim.SGD(loss.parameters(), lr), **options)


def test_ragged_minibatches_are_weighted_by_their_rows():
    loss, stepper = make(accumulate=2)
    assert stepper.step(rows(8)) is None
    metrics = stepper.step(rows(0, 0, 0))
    assert loss.w.grad == 2
    assert metrics["main/loss"] == metrics["loss"] == metrics["grad_norm"] == 2


def test_a_short_last_window_has_full_weight():
    loss, stepper = make(accumulate=4)
    gradients = []
    stepper.after_update.append(lambda: gradients.append(loss.w.grad.item()))
    returned = [stepper.step(rows(1)) is not None for _ in range(10)]
    stepper.flush()
    assert returned == [False, False, False, True] * 2 + [False] * 2
    assert gradients == [1, 1, 1]
    assert stepper.flush() is None
    assert stepper.updates == 3


def test_every_minibatch_of_a_window_counts_and_none_of_the_last_window():
    loss, stepper = make(accumulate=3)
    for value in (300, 300, 300, 1, 20, 300):
        stepper.step(rows(value))
    assert loss.w.grad == pytest.approx(107)


def test_changing_a_minibatch_after_handing_it_over_changes_nothing():
    loss, stepper = make(accumulate=2)
    reused = rows(2, 2)
    stepper.step(reused)
    reused["x"].fill_(100)
    stepper.step(rows(4, 4))
    assert loss.w.grad == 3


def test_no_pass_exceeds_the_micro_batch_or_a_minibatch():
    for micro_batch_size, expected in ((2, [2, 2, 1, 2, 1]), (100, [5, 3]), (None, [5, 3])):
        loss, stepper = make(accumulate=2, micro_batch_size=micro_batch_size)
        sizes = []
        loss.register_forward_pre_hook(lambda _, args, sizes=sizes: sizes.append(len(args[0])))
        stepper.step(rows(*range(5)))
        stepper.step(rows(*range(3)))
        assert sizes == expected


@pytest.mark.parametrize("micro_batch_size", [8, 4, 1])
def test_weighted_losses_add_up(micro_batch_size):
    main, auxiliary = MeanProduct("x"), MeanProduct("y")
    auxiliary.w = main.w
    optimizer = torch.optim.SGD(trainable_parameters(main, auxiliary), 0.0)
    losses = {"main": main, "auxiliary": Term(auxiliary, weight=0.1)}
    spread = torch.linspace(-1, 1, 8)
    metrics = Stepper(losses, optimizer, micro_batch_size=micro_batch_size).step(
        TensorDict(x=2 + spread, y=3 - spread, batch_size=8)
    )
    assert metrics["loss"] == pytest.approx(2.3)
    assert metrics["auxiliary/loss"] == pytest.approx(3)
    assert main.w.grad == pytest.approx(2.3)


def test_a_nan_in_a_masked_row_does_no_harm():
    loss, stepper = make()
    stepper.step(
        rows(1, torch.nan, 3).set(("collector", "mask"), torch.tensor([True, False, True]))
    )
    assert loss.w.grad == 2


def test_a_loss_that_counts_zero_leaves_its_parameters_without_gradient():
    main, other = MeanProduct(), MeanProduct()
    optimizer = torch.optim.AdamW(trainable_parameters(main, other), weight_decay=0.5)
    stepper = Stepper({"main": main, "other": Term(other, count=lambda b: b["x"].sum())}, optimizer)
    stepper.step(rows(1))
    before = other.w.item()
    assert "other/loss" not in stepper.step(rows(0))
    assert other.w.grad is None
    assert other.w == before


def test_a_window_in_which_nothing_counts_is_no_update():
    _, stepper = make()
    assert stepper.step(rows(1).set(("collector", "mask"), torch.tensor([False]))) is None
    assert stepper.step(rows()) is None
    assert stepper.updates == 0


def test_each_optimizer_is_clipped_by_itself():
    first, second = MeanProduct("x"), MeanProduct("y")
    optimizers = {"a": torch.optim.SGD([first.w], 1.0), "b": torch.optim.SGD([second.w], 1.0)}
    stepper = Stepper({"x": first, "y": second}, optimizers, max_grad_norm=1.0)
    metrics = stepper.step(rows(30).set("y", torch.tensor([0.5])))
    assert (first.w.item(), second.w.item()) == pytest.approx((0, 0.5), abs=1e-6)
    assert (metrics["grad_norm/a"], metrics["grad_norm/b"]) == (30, 0.5)


def test_accumulate_is_read_when_a_window_opens():
    _, stepper = make(accumulate=Linear(1, 3, duration=2, clock="updates"))
    closed = [stepper.step(rows(1)) is not None for _ in range(6)]
    assert closed == [True, False, True, False, False, True]


def test_a_non_finite_gradient_skips_the_update_and_its_hooks():
    loss, stepper = make()
    calls = []
    stepper.after_update.append(lambda: calls.append(1))
    for _ in range(15):
        stepper.step(rows(torch.inf))
        stepper.step(rows(0))
    assert (loss.w, stepper.updates, stepper.skipped_updates, len(calls)) == (1, 15, 15, 15)


def test_a_run_of_non_finite_gradients_names_the_loss_even_if_its_value_is_finite():
    class Root(MeanProduct):
        def forward(self, batch):
            return TensorDict(loss=(self.w * 0).sqrt())

    good, bad = MeanProduct(), Root()
    optimizer = torch.optim.SGD(trainable_parameters(good, bad), 1.0)
    stepper = Stepper({"good": good, "bad": bad}, optimizer, max_skipped=3)
    stepper.step(rows(1))
    stepper.step(rows(1))
    with pytest.raises(NonFiniteGradientError, match="The loss 'bad' gave"):
        stepper.step(rows(1))
    assert good.w == 1


@pytest.mark.slow
def test_an_open_window_goes_on_in_a_new_process(tmp_path):
    def make_adam():
        loss = MeanProduct()
        return loss, Stepper({"main": loss}, torch.optim.Adam(loss.parameters(), 0.1), accumulate=3)

    loss, stepper = make_adam()
    for value in (1, 2, 3, 40):
        stepper.step(rows(value, value))
    torch.save(stepper.state_dict(), tmp_path / "state.pt")
    for value in (-5, 6):
        stepper.step(rows(value))
    script = """
import torch
from helpers import MeanProduct, rows
from truestep.components import Stepper
loss = MeanProduct()
stepper = Stepper({"main": loss}, torch.optim.Adam(loss.parameters(), 0.1), accumulate=3)
stepper.load_state_dict(torch.load("state.pt", weights_only=True))
for value in (-5, 6):
    stepper.step(rows(value))
print(loss.w.item(), stepper.updates)
"""
    assert run_process(sys.executable, "-c", script).stdout.split() == [str(loss.w.item()), "2"]


def test_a_torch_scheduler_is_a_hook_that_fires_once_per_update_and_is_saved():
    def with_scheduler():
        _, stepper = make(accumulate=2)
        stepper.after_update.append(torch.optim.lr_scheduler.StepLR(stepper.optimizers[""], 2, 0.5))
        return stepper

    stepper, resumed = with_scheduler(), with_scheduler()
    for _ in range(6):
        stepper.step(rows(1))
    resumed.load_state_dict(copy.deepcopy(stepper.state_dict()))
    used = [resumed.step(rows(1)) for _ in range(4)]
    assert [metrics["lr"] for metrics in used if metrics] == [0.5, 0.25]


def actor_critic():
    spaces = Spaces(toys.Counter.observation_space, toys.Counter.action_space)
    encoders = [Encoder(Preprocessor(spaces.observation), nn.Linear(1, 4)) for _ in range(2)]
    return Actor(encoders[0], spaces), Critic(encoders[1])


@pytest.mark.parametrize(
    ("make_loss", "fix"),
    [
        (lambda *nets: ClipPPOLoss(*nets, normalize_advantage=True), "normalize_advantage=False"),
        (MAPPOLoss, "normalize_advantage=False"),
        (lambda *nets: ClipPPOLoss(*nets, reduction="sum"), "reduction='mean'"),
    ],
)
def test_a_loss_that_splitting_would_change_is_refused(make_loss, fix):
    loss = make_loss(*actor_critic())
    with pytest.raises(SetupError, match=fix):
        Stepper({"ppo": loss}, torch.optim.SGD(trainable_parameters(loss)))


def test_a_missing_advantage_is_refused():
    loss = ClipPPOLoss(*actor_critic())
    with pytest.raises(SetupError, match="'advantage'"):
        Stepper({"ppo": loss}, torch.optim.SGD(trainable_parameters(loss))).step(rows(1))


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda w, x: TensorDict(error=(w * x).mean()), "starts with 'loss'"),
        (lambda w, x: TensorDict(loss=w * x), "must be a mean"),
        (lambda w, x: (w * x).mean(), "must return a TensorDict"),
    ],
)
def test_a_malformed_loss_is_named(forward, message):
    loss, stepper = make()
    loss.forward = lambda batch: forward(loss.w, batch["x"])
    with pytest.raises(SetupError, match=message):
        stepper.step(rows(1, 2))


@pytest.mark.parametrize(
    "options",
    [{"accumulate": 0}, {"accumulate": 2.5}, {"micro_batch_size": 0}, {"max_grad_norm": 0}],
)
def test_bad_options_are_named(options):
    with pytest.raises(SetupError, match=next(iter(options))):
        make(**options)


@pytest.mark.filterwarnings("ignore:Trainer is an experimental")
def test_inside_torchrl_s_trainer():
    class Batches(list):
        init_random_frames = 0

        def shutdown(self):
            pass

    loss, stepper = make(accumulate=2)
    stepper.schedule(stepper.optimizers[""], "lr", Linear(1.0, 0.0, duration=4))
    trainer = Trainer(
        collector=Batches([rows(1, 1), rows(10, 10)]),
        total_frames=4,
        frame_skip=1,
        optim_steps_per_batch=3,
        loss_module=loss,
        optimization_stepper=TrainerStepper(stepper),
        progress_bar=False,
    )
    trainer.train()
    # Each batch makes a full window and a short one, at the rates 1 and 0.5.
    assert stepper.updates == 4
    assert loss.w == 1 - 2 * 1 - 2 * 0.5 * 10


def test_losses_that_are_never_due_are_refused():
    loss = MeanProduct()
    with pytest.raises(SetupError, match="every=1"):
        Stepper({"main": Term(loss, every=2)}, torch.optim.SGD([loss.w]))


def test_a_state_dict_is_a_snapshot():
    loss, stepper = make()
    state = stepper.state_dict()
    stepper.step(rows(5))
    stepper.load_state_dict(state)
    assert loss.w == 1


def test_sparse_gradients_are_clipped():
    loss = MeanProduct()
    loss.w.requires_grad_(False)
    loss.table = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    loss.forward = lambda batch: TensorDict(loss=8 * loss.table(batch["x"].long()).mean())
    Stepper({"main": loss}, torch.optim.SGD([loss.table.weight], 1.0), max_grad_norm=2).step(
        rows(1, 1)
    )
    assert loss.table.weight.flatten().tolist() == pytest.approx([0, -2, 0])


def test_a_schedule_cannot_clip_the_gradient_to_nothing():
    _, stepper = make()
    stepper.schedule(stepper, "max_grad_norm", Linear(1.0, 0.0, duration=1, clock="updates"))
    stepper.step(rows(1))
    with pytest.raises(SetupError, match="max_grad_norm must be positive"):
        stepper.step(rows(1))
