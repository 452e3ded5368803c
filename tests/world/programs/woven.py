import os

import torch
from common import DEVICE, ROWS, errors, make_model, make_optimizer, note, save
from lightning.fabric import Fabric
from torch.utils.data import DataLoader

fabric = Fabric(accelerator=DEVICE, strategy="ddp", devices=int(os.environ["LOCAL_WORLD_SIZE"]))
fabric.launch()
plain = make_model()
model, optimizer = fabric.setup(plain, make_optimizer(plain))
loader, scored = fabric.setup_dataloaders(
    DataLoader(range(ROWS), 2, shuffle=True), DataLoader(range(ROWS), 6)
)
for epoch in range(2):
    for index, rows in enumerate(loader):
        note(epoch * len(loader) + index, rows, optimizer)
        optimizer.zero_grad()
        fabric.backward(errors(model, rows).mean())
        optimizer.step()
fabric.save("last.ckpt", {"model": model})
fabric.load("last.ckpt", {"model": model})
with torch.no_grad():
    loss = fabric.all_reduce(torch.cat([errors(model, rows) for rows in scored]).mean())
save(plain, loss=loss.item())
