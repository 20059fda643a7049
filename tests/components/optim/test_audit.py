import pytest
import torch
from tensordict import TensorDict
from torch import nn

from truestep.components import AuditError, Stepper, Term, trainable_parameters

from helpers import rows


class Head(nn.Module):
    def __init__(self, encoder, detach=False):
        super().__init__()
        self.encoder, self.head, self.detach = encoder, nn.Linear(3, 1), detach

    def forward(self, batch):
        features = self.encoder(batch["x"][:, None])
        return TensorDict(loss=self.head(features.detach() if self.detach else features).mean())


class Decay(nn.Module):
    def __init__(self, detach=False):
        super().__init__()
        self.layer, self.detach = nn.Linear(3, 3, bias=False), detach

    def forward(self, batch):
        weight = self.layer.weight
        return TensorDict(loss=((weight.detach() if self.detach else weight) ** 2).sum())


def stepper_of(losses, parameters=None, **options):
    parameters = parameters or trainable_parameters(*losses.values())
    return Stepper(losses, torch.optim.SGD(parameters, 0.1), **options)


def test_a_layer_that_only_a_decay_loss_uses_shrinks():
    decay = Decay()
    before = decay.layer.weight.norm().item()
    stepper_of({"main": Head(nn.Linear(1, 3)), "decay": decay}).step(rows(1))
    assert decay.layer.weight.norm().item() == pytest.approx(0.8 * before)


def test_a_layer_left_out_of_the_optimizer_is_named():
    main = Head(nn.Linear(1, 3))
    with pytest.raises(AuditError, match=r"decay\.layer\.weight belong .* no optimizer"):
        stepper_of({"main": main, "decay": Decay()}, list(main.parameters()))


def test_a_detached_layer_is_named_before_anything_moves():
    main = Head(nn.Linear(1, 3))
    before = main.head.bias.item()
    with pytest.raises(AuditError, match=r"decay\.layer\.weight would not be trained"):
        stepper_of({"main": main, "decay": Decay(detach=True)}).step(rows(1))
    assert main.head.bias == before


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_held_twice_is_named():
    encoder = nn.Linear(1, 3)
    losses = {"a": Head(encoder), "b": Head(encoder)}
    with pytest.raises(AuditError, match=r"a\.encoder\.bias, a\.encoder\.weight would be stepped"):
        stepper_of(losses, [*losses["a"].parameters(), *losses["b"].parameters()])
    with pytest.raises(AuditError, match="stepped twice"):
        Stepper(losses, {name: torch.optim.SGD(x.parameters()) for name, x in losses.items()})


def test_an_encoder_cut_off_from_one_loss_is_caught_although_another_reaches_it():
    encoder = nn.Linear(1, 3)
    with pytest.raises(AuditError, match=r"aux\.encoder\.weight .* loss 'aux'"):
        stepper_of({"main": Head(encoder), "aux": Head(encoder, detach=True)}).step(rows(1))


@pytest.mark.parametrize("form", ["module", "parameters", "name", "pattern"])
def test_an_unreached_parameter_can_be_allowed(form):
    encoder = nn.Linear(1, 3)
    allowed = {
        "module": [encoder],
        "parameters": list(encoder.parameters()),
        "name": ["encoder"],
        "pattern": ["aux.enc*"],
    }[form]
    stepper = stepper_of({"aux": Term(Head(encoder, detach=True), allow_unused=allowed)})
    stepper.step(rows(1))
    assert stepper.updates == 1
    assert encoder.weight.grad is None


def test_a_layer_hidden_in_a_plain_list_is_caught():
    loss, hidden = Head(nn.Linear(1, 3)), nn.Linear(1, 1)
    loss.register_forward_pre_hook(lambda _, a: a[0].set("x", hidden(a[0]["x"][:, None])[:, 0]))
    with pytest.raises(AuditError, match=r"unnamed, shape \(1, 1\).*plain list"):
        stepper_of({"main": loss}).step(rows(1))


def test_a_parameter_that_only_the_optimizer_knows_is_caught():
    loss, stray = Head(nn.Linear(1, 3)), nn.Parameter(torch.zeros(7))
    with pytest.raises(AuditError, match=r"shape \(7,\)> would not be trained: no loss"):
        stepper_of({"main": loss}, [*loss.parameters(), stray]).step(rows(1))


def test_zero_weights_and_zero_heads_are_no_false_alarm():
    loss = Head(nn.Linear(1, 3))
    nn.init.zeros_(loss.head.weight)
    stepper = stepper_of({"main": Term(loss, weight=0.0)})
    stepper.step(rows(1))
    assert stepper.updates == 1


def test_a_loss_is_judged_on_its_first_batch_that_counts():
    encoder = nn.Linear(1, 3)
    late = Term(Head(encoder, detach=True), count=lambda batch: batch["x"].sum())
    stepper = stepper_of({"main": Head(encoder), "late": late})
    stepper.step(rows(0))
    with pytest.raises(AuditError, match="'late'"):
        stepper.step(rows(1))


def test_a_batch_with_an_autograd_graph_is_refused_by_key():
    batch = rows(1).set(("agents", "action_log_prob"), torch.ones(1, requires_grad=True) * 2)
    with pytest.raises(AuditError, match="action_log_prob"):
        stepper_of({"main": Head(nn.Linear(1, 3))}).step(batch)


def test_the_table_shows_unweighted_norms_by_loss_and_module():
    decay = Decay()
    expected = 2 * decay.layer.weight.norm().item()
    stepper = stepper_of({"main": Head(nn.Linear(1, 3)), "decay": Term(decay, weight=0.001)})
    stepper.step(rows(1))
    lines = [line.split() for line in stepper.audit.table().splitlines()]
    assert lines[0] == ["module", "parameters", "main", "decay"]
    assert lines[-1] == ["decay.layer", "9", "-", f"{expected:.3g}"]
    assert lines[1][0] == "main.encoder"
    assert lines[1][-1] == "-"


def test_a_lone_pattern_exempts_only_what_it_matches():
    with pytest.raises(AuditError, match="encoder"):
        stepper_of({"aux": Term(Head(nn.Linear(1, 3), detach=True), allow_unused="head*")}).step(
            rows(1)
        )


def test_a_layer_unfrozen_later_is_audited_too():
    loss = Head(nn.Linear(1, 3).requires_grad_(False))
    stepper = stepper_of({"main": loss})
    stepper.step(rows(1))
    loss.encoder.requires_grad_(True)
    with pytest.raises(AuditError, match=r"main\.encoder\.weight belong"):
        stepper.step(rows(1))


def test_a_detached_entry_draws_a_warning():
    loss = Decay()
    loss.register_forward_hook(lambda _, args, out: out.set("loss_extra", out["loss"].detach()))
    with pytest.warns(UserWarning, match="'loss_extra'.* is detached"):
        stepper_of({"main": loss}).step(rows(1))
