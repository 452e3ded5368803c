"""One rank of torch.distributed, at its fastest: a single all-reduce in place. It survives no failure."""

import sys

import torch
from torch import distributed
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from benchmarks.peers import record_round
from benchmarks.peers.local_steps import LocalSteps


def main(rank: int, workers: int, workload: str, records: str) -> None:
    local = LocalSteps(rank, workload)
    distributed.init_process_group("gloo", f"file://{records}.meeting", rank=rank, world_size=workers)
    shared = torch.cat([parameters_to_vector(local.model.parameters()).detach(), torch.zeros(1)])
    vector_to_parameters(shared[:-1], local.model.parameters())  # they are views of it from here on
    while True:
        shared[-1] = local.train()
        distributed.all_reduce(shared.div_(workers))
        if rank == 0:
            record_round(records, float(shared[-1]))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
