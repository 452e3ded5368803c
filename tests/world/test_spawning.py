"""Programs that start their own ranks."""

import pytest

from tests.training import warnings

SPAWNING = """
    import os, tempfile, torch, torch.distributed as dist

    def train(rank, place):
        dist.init_process_group("gloo", f"file://{place}", rank=rank, world_size=2)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        model(torch.ones(1)).backward()
        torch.optim.SGD(model.parameters(), 1.0).step()
        dist.barrier()
        os._exit(0)

    if __name__ == "__main__":
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.start_processes(train, [f"{folder}/store"], nprocs=2, start_method="fork")
"""


@pytest.mark.parametrize(("nodes", "state"), [(1, "FINISHED"), (2, "FAILED")])
def test_spawned_ranks_are_not_taken_for_the_runs(script, nodes, state):
    run = script(SPAWNING, nodes=nodes, max_restarts=0)

    assert run.state == state
    assert any("spawns ranks of its own" in warning for warning in warnings(run))
    assert ("took a step before the script joined" in run.message) == (nodes > 1)
