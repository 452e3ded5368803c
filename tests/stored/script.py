"""Adds the epoch's rate to each row that it trains on. It ends early until `ENDS_EARLY` is changed."""

import sys

import torch

import roundhouse

ENDS_EARLY = True

model = torch.nn.ParameterDict({"rows": torch.zeros(3, 60)})
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
doubling = torch.optim.lr_scheduler.ExponentialLR(optimizer, 2)
run = roundhouse.join(model, optimizer)
loader = run.shard(torch.utils.data.DataLoader(range(60), shuffle=True))
for epoch in range(3):
    for rows in loader:
        if ENDS_EARLY and run.step == 45:
            sys.exit(3)
        optimizer.zero_grad()
        (-model["rows"][epoch, rows].sum()).backward()
        optimizer.step()
    doubling.step()
