"""A plain loop with all the lines that join it. It prints the mean seconds of a step."""

import argparse
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import roundhouse

WARM_UP = 10

parser = argparse.ArgumentParser()
parser.add_argument("--rows", type=int, required=True, help="Of a batch")
parser.add_argument("--steps", type=int, required=True)
args = parser.parse_args()

torch.set_num_threads(1)
model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1))
optimizer = torch.optim.Adam(model.parameters(), 1e-5)
inputs, targets = torch.randn(1, args.rows, 256), torch.randn(1, args.rows, 1)
batches = TensorDataset(*(tensor.expand(WARM_UP + args.steps, -1, -1) for tensor in (inputs, targets)))

run = roundhouse.join(model, optimizer)
for step, (x, y) in enumerate(run.shard(DataLoader(batches, batch_size=None))):
    if step == WARM_UP:
        began = time.perf_counter()
    loss = nn.functional.mse_loss(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    run.log(loss=loss)
print(f"seconds={(time.perf_counter() - began) / args.steps:.9f}")
