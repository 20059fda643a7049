import pytest
import torch
from tensordict import TensorDict
from torchrl.data import ReplayBuffer

from truestep.components import RowStorage


@pytest.mark.parametrize("index", [torch.tensor([3, 0, 3]), torch.tensor([-1]), slice(1, 3), 2])
def test_rows_are_those_that_indexing_gives(index):
    team = TensorDict(seen=torch.randn(5, 2, 3), batch_size=[5, 2])
    rows = TensorDict(done=torch.rand(5) > 0.5, team=team, batch_size=[5])
    buffer = ReplayBuffer(storage=RowStorage(8))
    buffer.extend(rows)
    found = buffer.storage.get(index)
    assert (found == rows[index]).all()
    assert found["team"].shape == rows[index]["team"].shape


def test_rows_that_were_never_written_cannot_be_read():
    buffer = ReplayBuffer(storage=RowStorage(8))
    buffer.extend(TensorDict(x=torch.ones(5), batch_size=[5]))
    with pytest.raises(IndexError):
        buffer.storage.get(torch.tensor([5]))


def test_rows_keep_the_names_of_their_dimensions():
    buffer = ReplayBuffer(storage=RowStorage(8))
    buffer.extend(TensorDict(x=torch.ones(5, 3), batch_size=[5, 3], names=[None, "time"]))
    assert buffer.storage.get(torch.tensor([4, 1])).names == [None, "time"]
