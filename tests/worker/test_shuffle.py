import pytest
import torch

from scheduler_app.worker.jobs.shuffle import SORTED_UP_TO, Shuffle


@pytest.mark.parametrize("size", [1, 2, 3, 1000, SORTED_UP_TO + 1])
def test_every_epoch_is_a_permutation(size):
    indices = Shuffle(size, seed=3).indices(0, 2 * size)

    assert sorted(indices[:size]) == sorted(indices[size:]) == list(range(size))


@pytest.mark.parametrize("size", [10_000, 10**10])
def test_neighbours_land_far_apart_and_any_stretch_can_be_read_alone(size):
    indices = Shuffle(size, seed=0).indices(0, 5000)

    assert Shuffle(size, seed=0).indices(1234, 1300) == indices[1234:1300]
    values = torch.tensor(indices, dtype=torch.float64) / size
    correlations = torch.corrcoef(torch.stack([values[1:], values[:-1], torch.arange(4999.0)]))[0, 1:]
    assert correlations.abs().max() < 0.05
    assert values.mean().item() == pytest.approx(0.5, abs=0.02)
