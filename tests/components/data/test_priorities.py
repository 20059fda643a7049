import pytest
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from truestep.components import Linear, PrioritySampler, PriorityUpdate, Stepper
from truestep.components.optim.schedules import Clocks

from helpers import MeanProduct


def filled(rows, size=2000, **options):
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(size),
        sampler=PrioritySampler(size, **options),
        generator=torch.Generator().manual_seed(0),
    )
    add(buffer, rows)
    return buffer


def add(buffer, rows):
    buffer.extend(TensorDict(x=torch.zeros(rows), batch_size=rows))


@pytest.mark.parametrize("squared", [False, True])
def test_rows_are_drawn_and_weighted_as_in_the_paper(squared):
    buffer = filled(1100, alpha=0.5, beta=1.0, squared_errors=squared)
    rows, errors = torch.tensor([0, 33, 1099]), torch.tensor([100.0, -400.0, 4900.0])
    buffer.update_priority(torch.arange(1100), torch.zeros(1100))
    buffer.update_priority(rows, errors**2 if squared else errors)
    total = 10 + 20 + 70 + 1097 * 1e-3

    sample = buffer.sample(20_000)
    shares = sample["index"].bincount(minlength=2000) / 20_000
    assert shares[rows].tolist() == pytest.approx([10 / total, 20 / total, 70 / total], abs=0.01)
    assert shares[1100:].sum() == 0
    weight = sample["priority_weight"][sample["index"] == 33][0]
    assert weight == pytest.approx(1 / (1100 * 20 / total), rel=1e-5)


def test_new_rows_get_the_highest_priority_in_use_also_over_old_ones():
    buffer = filled(3, size=4, alpha=1.0)
    buffer.update_priority(torch.arange(3), torch.tensor([0.5, 9.0, 2.0]))
    buffer.update_priority(1, 3.0)
    add(buffer, 2)
    assert buffer.sampler.priorities.tolist() == pytest.approx([3, 3, 2, 3], abs=1e-5)


def test_each_learner_has_its_own_priorities_and_clocks():
    buffer = filled(2, alpha=1.0, beta=Linear(start=0, end=1, duration=10, clock="updates"))
    for learner, errors in (("a", [3.0, 1.0]), ("b", [1.0, 7.0])):
        buffer.sampler.serve(learner, Clocks())
        buffer.update_priority(torch.arange(2), torch.tensor(errors))
    assert buffer.sample(50)["priority_weight"].unique().tolist() == [1]
    buffer.sampler.serve("a", Clocks(updates=10))
    assert buffer.sample(50)["priority_weight"].unique().tolist() == pytest.approx([2 / 3, 2], 1e-5)


def test_an_error_that_is_not_finite_spoils_no_weight():
    buffer = filled(3)
    buffer.update_priority(torch.arange(2), torch.tensor([torch.inf, torch.nan]))
    assert buffer.sample(20)["priority_weight"].isfinite().all()


def test_it_survives_torchrl_s_own_dumps(tmp_path):
    buffer, other = filled(40), filled(1)
    buffer.update_priority(torch.arange(40), torch.rand(40) * 5)
    buffer.sampler.dumps(tmp_path / "sampler")
    other.sampler.loads(tmp_path / "sampler")
    assert other.sampler.priorities.equal(buffer.sampler.priorities)


def test_a_row_s_error_is_the_largest_among_its_active_agents():
    buffer, loss = filled(3, alpha=1.0), MeanProduct()
    stepper = Stepper({"main": loss}, torch.optim.SGD(loss.parameters(), 0.0))
    mask = torch.tensor([[True, True], [True, False], [False, False]])
    errors = torch.tensor([[1.0, 2.0], [3.0, 99.0], [99.0, 99.0]])[..., None]
    entries = {"index": torch.arange(3), "td_error": errors, "collector": {"mask": mask}}
    stepper.window = [TensorDict(entries, 3)]
    PriorityUpdate(stepper, buffer)()
    assert buffer.sampler.priorities.tolist() == pytest.approx([2, 3, 0], abs=1e-5)
