"""What only a GPU would otherwise show about a step."""

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from scheduler_app.worker.errors import JobError
from scheduler_app.worker.jobs.data import to_device
from scheduler_app.worker.metrics.tally import Tally, numbers


def test_a_packed_sequence_keeps_its_sizes_on_the_cpu():
    packed = to_device([pack_sequence([torch.ones(3), torch.ones(2)])], torch.device("meta"))[0]

    assert (packed.data.device.type, packed.batch_sizes.tolist()) == ("meta", [2, 2, 1])


def test_an_expanded_tensor_gets_memory_of_its_own_so_that_it_can_be_pinned():
    positions = torch.arange(3).expand(2, 3)
    moved = to_device({"positions": positions}, torch.device("cpu"))["positions"]

    # Pinning copies into a tensor with the same strides.
    pinned = torch.empty_strided(moved.shape, moved.stride(), dtype=moved.dtype).copy_(moved)
    assert torch.equal(pinned, positions)


def test_a_figure_of_many_numbers_is_refused_before_a_round_of_them_is_kept():
    with pytest.raises(JobError, match="logits in compute_loss's dict is not one number"):
        Tally().add({"loss": torch.ones(()), "logits": torch.ones(4, 3)}, 4)


def test_a_figure_on_the_cpu_is_kept_as_a_number_and_one_on_a_device_is_not_read():
    tally = Tally()
    tally.add({"loss": torch.tensor([1.5]), "far": torch.ones(1, device="meta")}, torch.tensor(4))

    [(loss, count)], [(far, _)] = tally.values["loss"], tally.values["far"]
    assert (type(loss), loss, type(count), count) == (float, 1.5, int, 4)
    assert (far.device.type, far.shape) == ("meta", ())


def test_the_tensors_of_an_interval_are_read_together_or_among_plain_numbers():
    assert numbers("loss", [torch.tensor(1.5), torch.tensor(2.0)]) == [1.5, 2.0]
    assert numbers("loss", [torch.tensor(1.5), 2]) == [1.5, 2.0]
