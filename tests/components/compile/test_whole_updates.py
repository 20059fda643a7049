"""A compiled update and compiled acting give what the eager ones give, or step aside."""

import copy
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch import nn, optim

from truestep.components import (
    CompiledStepper,
    Exponential,
    ICMLoss,
    InverseDynamicsLoss,
    NonFiniteGradientError,
    Stepper,
    Term,
    trainable_parameters,
)
from truestep.components.compile.tiles.program import TileProgram
from truestep.recipes import a2c, mappo, ppo, ppo_inverse_dynamics

from helpers import (
    SMALL_ON_POLICY,
    SMALL_PPO,
    SMALL_VMAS,
    quick_only,
    take,
    uniform_ppo,
    weights,
    with_ratios,
)

pytestmark = pytest.mark.usefixtures("without_inductor", "float64", "no_export")


class Regression(nn.Module):
    def __init__(self, bend=lambda loss: loss):
        super().__init__()
        self.layers, self.bend = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)), bend

    def forward(self, batch):
        return TensorDict(loss=self.bend((self.layers(batch["x"]) - batch["y"]).square().mean()))


def data(rows=40):
    return TensorDict(x=torch.randn(rows, 3), y=torch.randn(rows, 1), batch_size=rows)


def both(make_optimizer=optim.Adam, loss=None, **options):
    loss = loss or Regression()
    twin = copy.deepcopy(loss)
    return [
        kind({"main": own}, make_optimizer(own.parameters(), lr=0.05), **options)
        for kind, own in ((Stepper, loss), (CompiledStepper, twin))
    ]


def assert_alike(steppers, batches, sizes=(8,) * 5):
    eager, compiled = (
        [m for rows in batches for m in s.step_through(rows, sizes)] for s in steppers
    )
    assert compiled == [pytest.approx(metrics, abs=1e-12, nan_ok=True) for metrics in eager]
    states = [stepper.state_dict() for stepper in steppers]
    for part in ("losses", "clocks", "skipped"):
        torch.testing.assert_close(*(_numbers(state[part]) for state in states), atol=1e-12, rtol=0)
    moments = [state["optimizers"][""]["state"] for state in states]
    torch.testing.assert_close(*moments, atol=1e-12, rtol=0)


def _numbers(state):
    return {k: v for k, v in state.items() if v is not None} if isinstance(state, dict) else state


@pytest.mark.parametrize("max_grad_norm", quick_only([None, 0.3], 0.3))
@pytest.mark.parametrize(
    ("optimizer", "graphs"),
    [
        (partial(optim.Adam, fused=True, eps=1e-3), 1),
        (partial(optim.Adam, weight_decay=0.1), 1),
        (optim.AdamW, 1),
        (partial(optim.RMSprop, weight_decay=0.1), 1),
        (optim.SGD, 1),
        (partial(optim.SGD, momentum=0.9), 0),
        (partial(optim.Adam, amsgrad=True), 0),
        (optim.NAdam, 0),
    ],
)
def test_it_steps_as_torch_s_optimizer_does(optimizer, graphs, max_grad_norm):
    steppers = both(optimizer, max_grad_norm=max_grad_norm)
    assert_alike(steppers, [data(43) for _ in range(3)], (8,) * 5 + (3,))
    assert len(steppers[1].graphs) == graphs


def test_an_epoch_is_read_back_once(monkeypatch):
    _, stepper = both()
    for _ in range(4):
        stepper.step_through(data(), [8] * 5)
    reads, tolist = [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda x: reads.append(x.shape) or tolist(x))
    for name in ("item", "__bool__", "__float__"):
        monkeypatch.setattr(torch.Tensor, name, None)
    assert len(stepper.step_through(data(), [8] * 5)) == 5
    assert len(reads) == 1


def test_a_non_finite_gradient_in_mid_epoch_skips_that_update_alone():
    steppers, batches = both(), [data() for _ in range(3)]
    batches[1]["x"][17] = torch.nan
    assert_alike(steppers, batches)
    assert (steppers[1].updates, steppers[1].skipped_updates) == (14, 1)
    with pytest.raises(NonFiniteGradientError, match="'main'"):
        for _ in range(2):
            steppers[1].step_through(data().apply(lambda x: x * torch.nan), [8] * 5)


def masked(rows, *left_out):
    mask = torch.ones(len(rows), dtype=torch.bool)
    mask[list(left_out)] = False
    return rows.set(("collector", "mask"), mask)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("left_out", "padding"), [((1, 9, 10), 5.0), ((1, 9, 10), torch.nan), (range(16, 24), 5.0)]
)
def test_masked_rows_of_ppo_count_for_nothing(left_out, padding):
    steppers, batches = both(loss=uniform_ppo()[0]), []
    for _ in range(3):
        rows = with_ratios(*(torch.rand(40) + 0.5).tolist())
        rows.update({key: torch.randn(40, 1) for key in ("observation", "advantage")})
        rows["observation"][list(left_out)] = padding
        batches.append(masked(rows, *left_out))
    assert_alike(steppers, batches)
    assert len(steppers[1].graphs) == 1


@pytest.mark.parametrize("kind", [InverseDynamicsLoss, ICMLoss])
@pytest.mark.slow
def test_masked_rows_of_a_dynamics_loss_count_for_nothing(kind):
    steppers, batches = both(loss=kind(nn.Linear(3, 4), spaces.Box(-1, 1, (1,)))), []
    for _ in range(2):
        before, after = data(), data()
        rows = TensorDict(observation=before["x"], action=before["y"], batch_size=40)
        batches.append(masked(rows.set(("next", "observation"), after["x"]), 1, 9, 10))
    assert_alike(steppers, batches)
    assert len(steppers[1].graphs) == 1


def test_a_loss_that_knows_no_masks_never_gets_a_masked_row():
    steppers = both()
    assert_alike(steppers, [masked(data()), masked(data(), 11), masked(data())])
    assert len(steppers[1].graphs) == 1


def test_a_branch_that_goes_the_other_way():
    steppers = both(loss=Regression(lambda loss: loss if loss < 20 else 3 * loss))
    batches = [data() for _ in range(3)]
    batches[1]["y"][17] = 50
    assert_alike(steppers, batches)
    assert len(steppers[1].graphs) == 1


@pytest.mark.parametrize("change", ["rate", "weight", "betas", "hook", "freeze"])
@pytest.mark.slow
def test_what_changes_between_updates_is_followed(change):
    steppers, seen = both(max_grad_norm=0.3), [[], []]
    assert_alike(steppers, [data()])
    decay = Exponential(0.5, 0.1, clock="updates")
    for stepper, own in zip(steppers, seen, strict=True):
        optimizer, layer = stepper.optimizers[""], stepper.terms["main"].loss.layers[0]
        if change == "rate":
            stepper.schedule(optimizer, "lr", decay)
        elif change == "weight":
            stepper.terms["main"].weight = decay
        elif change == "betas":
            optimizer.param_groups[0]["betas"] = (0.5, 0.9)
        elif change == "freeze":
            layer.requires_grad_(False)
        else:
            stepper.add_hook("look", lambda own=own, x=layer: own.append(x.weight.grad.clone()))
    assert_alike(steppers, [data(), data()])
    torch.testing.assert_close(*seen)


class Reversed(Regression):
    """Its factor changes the gradient, and not the loss."""

    def __init__(self, config):
        super().__init__()
        self.config = config

    def forward(self, batch):
        loss = super().forward(batch)["loss"]
        return TensorDict(loss=loss.detach() + self.config.factor * (loss - loss.detach()))


def assign_data(loss, optimizer):
    nn.utils.vector_to_parameters(
        0.5 * nn.utils.parameters_to_vector(loss.parameters()), loss.parameters()
    )


EDITS = {
    "data": assign_data,
    "cleared state": lambda loss, optimizer: optimizer.state.clear(),
    "loaded state": lambda loss, optimizer: optimizer.load_state_dict(
        copy.deepcopy(optimizer.state_dict())
    ),
    "helper": lambda loss, optimizer: setattr(loss.config, "factor", np.float32(-1)),
    "function": lambda loss, optimizer: setattr(loss, "bend", torch.sqrt),
    "layer": lambda loss, optimizer: loss.layers.__setitem__(1, nn.ReLU()),
    "gradient hook": lambda loss, optimizer: loss.layers[0].weight.register_hook(torch.neg),
    "forward hook": lambda loss, optimizer: loss.layers.register_forward_hook(
        lambda m, x, y: 2 * y
    ),
}


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.slow
def test_an_edit_takes_effect_at_the_next_update(edit, accumulate):
    steppers = both(loss=Reversed(SimpleNamespace(factor=1.0)), accumulate=accumulate)
    assert_alike(steppers, [data() for _ in range(4)])
    for stepper in steppers:
        EDITS[edit](stepper.terms["main"].loss, stepper.optimizers[""])
    assert_alike(steppers, [data(), data()])


@pytest.fixture
def hidden(monkeypatch):
    """A number inside a library, where no watch looks."""
    monkeypatch.setattr(torch, "factor", 1.0, raising=False)


def test_a_global_that_changes_only_the_gradient_is_found(hidden, caplog):
    steppers = both(loss=Regression(lambda x: x.detach() + torch.factor * (x - x.detach())))
    assert_alike(steppers, [data()])
    torch.factor = -1.0
    assert_alike(steppers, [data(), data()])
    assert "found other results" in caplog.text


def test_a_gradient_that_is_a_little_off_must_be_so_twice_in_a_row(hidden, caplog):
    _, stepper = both(loss=Regression(lambda x: x.detach() + torch.factor * (x - x.detach())))
    for update in range(1, 17):  # Those that are powers of two are checked.
        torch.factor = 1.05 if update == 2 or update >= 8 else 1.0
        stepper.step(data())
        assert ("found other results" in caplog.text) == (update == 16)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.slow
def test_a_resume_remembers_that_the_last_gradient_was_a_little_off(accumulate, hidden, caplog):
    def stepper():
        loss = Regression(lambda x: x.detach() + torch.factor * (x - x.detach()))
        return both(loss=loss, accumulate=accumulate)[1]

    def step(stepper, passes, scale):
        torch.factor = scale
        for _ in range(passes):
            stepper.step(data())

    # Calls 4 and 8 of a graph are checked. Loss by loss, two eager passes come before the first.
    first, second = stepper(), stepper()
    step(first, 3 if accumulate == 1 else 4, 1.0)
    step(first, accumulate, 1.05)
    second.load_state_dict(first.state_dict())
    step(second, 2, 1.0)
    assert "found other results" not in caplog.text
    step(second, 2, 1.05)
    assert "found other results" in caplog.text


def beside_another(loss, **options):
    terms = {"main": Regression(lambda x: 300 * x), "other": Term(loss, **options)}
    return CompiledStepper(terms, optim.SGD(trainable_parameters(*terms.values()), lr=1e-4))


@pytest.mark.slow
@pytest.mark.parametrize(("every", "factor"), [(1, -1.0), (2, 10.0), (3, 3.0)])
def test_a_stale_loss_is_found_although_it_is_small_or_rare(every, factor, hidden, caplog):
    loss = Regression(lambda x: x.detach() + torch.factor * (x - x.detach()))
    stepper = beside_another(loss, every=every)
    for rows in [8] * 4 + [7] + [8] * 2:  # The odd one shifts the calls against the updates.
        stepper.step(data(rows))
    assert "found other results" not in caplog.text
    torch.factor = factor
    for _ in range(20):
        stepper.step(data(8))
    assert "found other results" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_layer_that_a_global_lets_learn_later_does_learn(accumulate, hidden, caplog):
    loss = Regression()
    loss.layers[1].register_forward_hook(lambda _, __, x: x.detach() if torch.factor else x)
    _, stepper = both(loss=loss, accumulate=accumulate, audit=False)
    first = stepper.terms["main"].loss.layers[0].weight
    stepper.step_through(data(48), [8] * 6)
    assert torch.equal(first, loss.layers[0].weight)
    torch.factor = 0
    stepper.step_through(data(48), [8] * 6)
    assert "found other results" in caplog.text
    assert not torch.equal(first, loss.layers[0].weight)


def test_a_resume_that_traces_the_other_branch_says_so(caplog):
    (_, first), (_, second) = (
        both(loss=Regression(lambda x: x if x < 20 else 3 * x)) for _ in "ab"
    )
    first.step(data(8))
    second.load_state_dict(first.state_dict())
    second.step(data(8).apply(lambda x: 50 * x))
    assert "may round differently" in caplog.text


def test_python_state_that_cannot_be_watched_is_found(hidden):
    steppers = both(loss=Regression(lambda loss: torch.factor * loss))
    assert_alike(steppers, [data()])
    torch.factor = 2.0
    assert_alike(steppers, [data(), data()])
    assert not steppers[1].graphs


def test_two_losses_on_shared_layers():
    steppers = both()
    for index, stepper in enumerate(steppers):
        main = stepper.terms["main"].loss
        other = Regression(torch.sqrt)
        other.layers = main.layers
        terms = {"main": main, "other": Term(other, 0.3, every=2)}
        steppers[index] = type(stepper)(terms, stepper.optimizers[""])
    assert_alike(steppers, [data(), data()])
    assert len(steppers[1].graphs) == 2


class OnFeatures(nn.Module):
    def __init__(self, trunk):
        super().__init__()
        self.trunk, self.head = trunk, nn.Linear(4, 1)

    def add_features(self, batch):
        return batch.set("features", self.trunk(batch["x"]))

    def forward(self, batch):
        features = (batch if "features" in batch else self.add_features(batch))["features"]
        return TensorDict(loss=(self.head(features) - batch["y"]).square().mean())


def test_shared_work_is_in_the_graph_once_and_each_loss_keeps_its_weight():
    trunk = nn.Sequential(nn.Linear(3, 4), nn.Tanh())
    losses = nn.ModuleList([OnFeatures(trunk), Regression(), OnFeatures(trunk)])
    steppers = []
    for kind, own in ((Stepper, losses), (CompiledStepper, copy.deepcopy(losses))):
        shared = own[0].add_features if kind is CompiledStepper else None
        terms = {
            "first": Term(own[0], 0.7, shared=shared),
            "apart": Term(own[1], 2.0),
            "last": Term(own[2], Exponential(0.3, rate=0.1, clock="updates"), shared=shared),
        }
        steppers.append(kind(terms, optim.SGD(own.parameters(), lr=0.05)))
    assert_alike(steppers, [data(), data()])
    (graph,) = steppers[1].graphs.values()
    together, _ = graph.losses
    operations = [node.target for node in together.graph.graph.nodes]
    assert operations.count(torch.ops.aten.tanh.default) == 1


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        (ppo, SMALL_PPO | {"env": "Taxi-v4"}),
        (a2c, SMALL_ON_POLICY | {"env": "Pendulum-v1", "minibatch_size": 64}),
        (mappo, SMALL_VMAS | {"env": "simple_tag", "share_parameters": False}),
    ],
)
@pytest.mark.slow
def test_a_compiled_run_acts_and_learns_like_an_eager_one(recipe, settings, caplog):
    eager, compiled = (
        recipe.build(recipe.Config(**settings | {"compile": on})) for on in (False, True)
    )
    kind = type(compiled.policy)
    take(eager, 3), take(compiled, 2)
    with mock.patch.object(kind, "act", autospec=True, side_effect=kind.act) as act:
        take(compiled, 1)
    assert act.call_count <= 1
    assert (weights(eager) - weights(compiled)).abs().max() < 1e-5
    assert "acts without compilation" not in caplog.text


def test_acting_that_cannot_be_captured_stays_eager_and_says_so(caplog):
    class Peeks(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs) + 0 * inputs.sum().item()

    runs = [
        ppo.build(ppo.Config(**SMALL_PPO | {"compile": on}), encoder=lambda _: Peeks(4, 3))
        for on in (False, True)
    ]
    for run in runs:
        take(run, 2)
    assert torch.equal(*map(weights, runs))
    assert caplog.text.count("The policy acts without compilation") == 1


@pytest.mark.parametrize("accumulate", [2, 3])
def test_an_epoch_with_accumulation_and_inverse_dynamics_is_one_call(accumulate):
    torch.set_default_dtype(torch.float32)
    settings = SMALL_PPO | {"minibatch_size": 10, "accumulate": accumulate, "total_frames": 192}
    eager, compiled = (
        ppo_inverse_dynamics.build(ppo_inverse_dynamics.Config(**settings | {"compile": on}))
        for on in (False, True)
    )
    expected = eager.run()
    with mock.patch.object(
        TileProgram, "repeat", autospec=True, side_effect=TileProgram.repeat
    ) as spy:
        found = compiled.run()
    assert (
        sum(
            call.args[0].multiplications > 0 and call.args[3] == 6 // accumulate
            for call in spy.mock_calls
        )
        == 5
    )
    torch.testing.assert_close(weights(compiled), weights(eager), rtol=0, atol=1e-5)
    for key in ("updates", "accumulate", "loss", "inverse_dynamics/accuracy"):
        assert found[key] == pytest.approx(expected[key], abs=1e-5)
