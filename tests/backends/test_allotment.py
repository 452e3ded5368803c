import pytest

from scheduler_app.backends import allotment
from scheduler_app.spec.settings import Settings


@pytest.mark.parametrize(
    ("given", "workers", "threads"),
    [
        ({}, 1, None),
        ({}, 3, 5),
        ({}, 32, 1),
        ({"procs": 2}, 1, 8),
        ({"procs": 2}, 2, 4),
        ({"cpus": 2.5}, 1, 3),
        ({"cpus": 4, "procs": 2}, 8, 2),
    ],
)
def test_sixteen_cores_are_shared_among_workers_and_their_processes(given, workers, threads):
    assert allotment.threads(Settings.parse(given), cores=16, workers=workers) == threads


@pytest.mark.parametrize(("gpus", "slot", "taken"), [(None, 1, "b"), (None, 4, ""), (0, 0, ""), (2, 1, "cd")])
def test_each_slot_takes_gpus_of_its_own(gpus, slot, taken):
    assert allotment.gpus(Settings.parse({"gpus": gpus}), list("abcd"), slot) == list(taken)
