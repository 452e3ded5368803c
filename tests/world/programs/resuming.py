"""Rank 0 saves, and every rank reads that."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from common import RANK, errors, make_model, make_optimizer, note

dist.init_process_group()
plain, start = make_model(), 0
if Path("last.pt").exists():
    weights, start = torch.load("last.pt")
    plain.load_state_dict(weights)
model = torch.nn.parallel.DistributedDataParallel(plain)
optimizer = make_optimizer(model)
note(start, torch.tensor([]), optimizer)
for step in range(start, int(sys.argv[1]) if sys.argv[1:] else 6):
    note(step, rows := torch.tensor([RANK]), optimizer)
    errors(model, rows).mean().backward()
    optimizer.step()
    if step % 2:
        if RANK == 0:
            torch.save((plain.state_dict(), step + 1), "last.pt")
        dist.barrier()
        assert torch.load("last.pt")[1] == step + 1
        dist.barrier()
