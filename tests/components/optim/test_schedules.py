import dataclasses
import doctest
import math
import pickle
import sys

import pytest
import torch

from truestep.components import Cosine, Exponential, Linear, Piecewise, SetupError, Stepper
from truestep.components.optim import schedules
from truestep.components.optim.window_hooks import KLLimit

from helpers import MeanProduct, rows, run_process, uniform_ppo, with_ratios

STEPS = Piecewise([(0, 1.0), (10, 3.0), (20, 0.0)], interpolation="step")


@pytest.mark.parametrize(
    ("schedule", "values"),
    [
        (Linear(1e-3, 0, duration=1000), {0: 1e-3, 500: 5e-4, 1000: 0, 5000: 0}),
        (Linear(1, 3, duration=30, warmup=10), {0: 0, 5: 0.5, 10: 1, 20: 2, 30: 3, 99: 3}),
        (Cosine(4, 2, duration=60), {0: 4, 20: 3.5, 30: 3, 60: 2, 120: 2}),
        (Exponential(2, 0.5, clock="updates"), {0: 2, 2: 2 / math.e}),
        (Exponential(2, 0.5, clock="updates", duration=2), {9: 2 / math.e}),
        (Piecewise([(5, 1.0), (15, 3.0)]), {0: 1, 5: 1, 10: 2, 15: 3, 99: 3}),
        (STEPS, {0: 1, 9: 1, 10: 3, 19: 3, 20: 0}),
    ],
)
def test_values(schedule, values):
    assert {ticks: schedule(ticks) for ticks in values} == pytest.approx(values)
    assert pickle.loads(pickle.dumps(schedule)) == schedule
    assert schedules.schedule_from_dict(schedules.schedule_to_dict(schedule)) == schedule
    with pytest.raises(dataclasses.FrozenInstanceError):
        schedule.warmup = 1


def test_the_examples_in_the_docstrings():
    assert doctest.testmod(schedules) == (0, 4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Exponential(start=1, rate=0.1), "clock"),
        (lambda: Exponential(start=1, rate=-1, clock="frames"), "rate"),
        (lambda: Linear(1, math.nan), "finite"),
        (lambda: Linear(1, 0)(5), "duration"),
        (lambda: Linear(1, 0, duration=5, warmup=5), "warmup"),
        (lambda: Linear(1, 0, clock="steps"), "clock"),
        (lambda: Piecewise([(5, 1), (5, 2)]), "increasing"),
    ],
)
def test_bad_arguments_never_become_a_constant(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_schedules_and_settings_import_no_torch():
    code = (
        "import sys, truestep.recipes.command; from truestep.components import Exponential; "
        "print('torch' in sys.modules)"
    )
    assert run_process(sys.executable, "-c", code).stdout == "False\n"


def scheduled(schedule, **options):
    loss = MeanProduct()
    optimizer = torch.optim.SGD(loss.parameters(), 1.0)
    stepper = Stepper({"main": loss}, optimizer)
    stepper.schedule(optimizer, "lr", schedule, **options)
    return stepper


def test_an_exponential_rate_does_not_compound_over_saves_and_loads():
    schedule = Exponential(start=3e-3, rate=0.01, clock="updates")
    stepper = scheduled(schedule)
    for update in range(11):
        metrics = stepper.step(rows(1))
        if update in (2, 5, 8):
            state, stepper = stepper.state_dict(), scheduled(schedule)
            stepper.load_state_dict(state)
    assert metrics["lr"] == pytest.approx(2.7145e-3, abs=1e-7)


def test_any_function_of_a_named_clock():
    stepper = scheduled(lambda n: 1 / (n + 1), clock="updates")
    assert [stepper.step(rows(1))["lr"] for _ in range(2)] == [1, 0.5]


def test_a_clock_that_nobody_advances_is_an_error():
    with pytest.raises(SetupError, match=r"stepper\.clocks\.frames"):
        scheduled(Linear(1, 0, duration=10)).step(rows(1))


def test_a_misspelt_attribute_is_an_error():
    stepper = scheduled(0.1)
    with pytest.raises(SetupError, match="did you mean 'momentum'"):
        stepper.schedule(stepper.optimizers[""], "momentun", 0.5)


def test_the_loss_uses_the_scheduled_entropy_weight():
    ppo, stepper = uniform_ppo()
    stepper.schedule(ppo, "entropy_coeff", Linear(0.02, 0, duration=1000))
    for frames, weight in ((500, 0.01), (2000, 0)):
        stepper.clocks.frames = frames
        assert stepper.step(with_ratios(1))["ppo/loss_entropy"] == pytest.approx(
            -weight * math.log(2)
        )


@pytest.mark.parametrize(("target_kl", "stops"), [(0.12, True), (0.13, False)])
def test_kl_is_the_masked_mean_over_the_whole_window(target_kl, stops):
    ppo, stepper = uniform_ppo(accumulate=2, micro_batch_size=2)
    stepper.add_hook("kl_limit", KLLimit(ppo, target_kl))
    mask = torch.tensor([True, False, True, True])
    stepper.step(with_ratios(2, 50, 1, 1).set(("collector", "mask"), mask))
    metrics = stepper.step(with_ratios(0.5).set(("collector", "mask"), mask[:1]))
    # The two logarithms cancel, which is why a signed mean log-ratio would see no drift.
    assert metrics["early_stop/kl"] == pytest.approx((1 - 0.5) / 4)
    assert stepper.stop_requested == stops


def test_unequal_rates_are_not_flattened():
    first, second = MeanProduct(), MeanProduct()
    optimizer = torch.optim.SGD([{"params": [first.w]}, {"params": [second.w], "lr": 0.1}], 1.0)
    stepper = Stepper({"a": first, "b": second}, optimizer)
    with pytest.raises(SetupError, match="lr_scale"):
        stepper.schedule(optimizer, "lr", 0.5)
    optimizer.param_groups[1]["lr_scale"] = 0.1
    stepper.schedule(optimizer, "lr", 0.5)
    stepper.step(rows(1))
    assert (first.w.item(), second.w.item()) == pytest.approx((0.5, 0.95))


def test_a_torch_scheduler_takes_over_from_a_constant_and_not_from_a_schedule():
    constant, decaying = scheduled(1.0), scheduled(Exponential(1, 1, clock="updates"))
    for stepper in (constant, decaying):
        stepper.after_update.append(
            torch.optim.lr_scheduler.ExponentialLR(stepper.optimizers[""], 0.5)
        )
    assert [constant.step(rows(1))["lr"] for _ in range(3)] == [1, 0.5, 0.25]
    with pytest.raises(SetupError, match="keep only one"):
        decaying.step(rows(1))
