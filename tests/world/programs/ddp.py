import sys
from pathlib import Path

import torch
import torch.distributed as dist
from common import DEVICE, ON_GPU, RANK, ROWS, errors, make_model, make_optimizer, note, save
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("nccl" if ON_GPU else "gloo")
model = DistributedDataParallel(make_model().to(DEVICE))
optimizer = make_optimizer(model)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
loader = DataLoader(range(ROWS), 2, sampler=DistributedSampler(range(ROWS)))
things = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
if "resume" in sys.argv and Path("last.pt").exists():
    for name, state in torch.load("last.pt").items():
        things[name].load_state_dict(state)
for epoch in range(scheduler.last_epoch, 3):
    loader.sampler.set_epoch(epoch)
    for index, rows in enumerate(loader):
        note(epoch * len(loader) + index, rows, optimizer)
        optimizer.zero_grad()
        errors(model, rows).mean().backward()
        optimizer.step()
    scheduler.step()
    if RANK == 0:
        torch.save({name: thing.state_dict() for name, thing in things.items()}, "last.pt")
    dist.barrier()
with torch.no_grad():
    loss = errors(model.module, torch.arange(RANK, ROWS, dist.get_world_size())).sum()
dist.all_reduce(loss)
save(model.module, loss=loss.item() / ROWS)
dist.destroy_process_group()
