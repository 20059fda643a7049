"""Each of torch's schedulers as a hook, against the same scheduler in a plain loop."""

import inspect
import io

import pytest
import torch
from torch.optim import lr_scheduler as lr

from truestep.components import Stepper

from helpers import MeanProduct, rows


def two(optimizer):
    return [lr.ConstantLR(optimizer, 0.5, 3), lr.ExponentialLR(optimizer, 0.8)]


SCHEDULERS = {
    lr.LambdaLR: lambda _: [lambda step: 0.9**step],
    lr.MultiplicativeLR: lambda _: [lambda step: 0.9],
    lr.StepLR: lambda _: [2],
    lr.MultiStepLR: lambda _: [[2, 6]],
    lr.ConstantLR: lambda _: [],
    lr.LinearLR: lambda _: [],
    lr.ExponentialLR: lambda _: [0.8],
    lr.PolynomialLR: lambda _: [9],
    lr.CosineAnnealingLR: lambda _: [9],
    lr.CosineAnnealingWarmRestarts: lambda _: [3],
    lr.CyclicLR: lambda _: [0.01, 0.1, 3],
    lr.OneCycleLR: lambda _: [0.1, 12],
    lr.SequentialLR: lambda optimizer: [two(optimizer), [5]],
    lr.ChainedScheduler: None,
    lr.ReduceLROnPlateau: lambda _: ["min", 0.5, 0],
}


def make(kind):
    loss = MeanProduct()
    optimizer = torch.optim.SGD(loss.parameters(), 0.1, momentum=0.5)
    if kind is lr.ChainedScheduler:
        return loss, optimizer, kind(two(optimizer))
    return loss, optimizer, kind(optimizer, *SCHEDULERS[kind](optimizer))


def stepper_with(kind):
    loss, optimizer, scheduler = make(kind)
    stepper = Stepper({"main": loss}, optimizer, accumulate=2)
    stepper.schedule(optimizer, "lr", optimizer.param_groups[0]["lr"])  # As recipes do.
    stepper.add_hook("scheduler", scheduler)
    return loss, stepper


def test_none_is_left_out():
    found = {x for x in map(vars(lr).get, lr.__all__) if inspect.isclass(x)} - {lr.LRScheduler}
    assert found == set(SCHEDULERS)


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_it_steps_once_per_update_and_resumes(kind, float64):
    plain, optimizer, scheduler = make(kind)
    loss, stepper = stepper_with(kind)
    for update in range(8):
        optimizer.zero_grad()
        value = plain(rows(update, update + 1.0))["loss"]
        value.backward()
        optimizer.step()
        scheduler.step(*[value.item()] * (kind is lr.ReduceLROnPlateau))
        stepper.step(rows(update)), stepper.step(rows(update + 1.0))
        if update == 3:
            torch.save(stepper.state_dict(), file := io.BytesIO())
            loss, stepper = stepper_with(kind)
            stepper.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert abs(loss.w - plain.w) < 1e-12
