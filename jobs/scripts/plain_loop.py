"""An ordinary training loop that joins a run. It learns which of two spirals a point is on."""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import roundhouse

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--lr", type=float, default=0.01)
args = parser.parse_args()


def spirals(count: int) -> TensorDataset:
    labels, turns = torch.randint(2, (count,)), torch.rand(count) * 6 + 0.5
    angles = turns + labels * torch.pi
    return TensorDataset(torch.stack([angles.cos(), angles.sin()], 1) * turns[:, None] / 3, labels)


device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
loader, held_out = DataLoader(spirals(4096), batch_size=64, shuffle=True), spirals(1024)
model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)).to(device)
optimizer = torch.optim.Adam(model.parameters(), args.lr)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.998)

run = roundhouse.join(model, optimizer, scheduler)
loader = run.shard(loader)
for _ in run.epochs(args.epochs):
    for points, labels in loader:
        loss = nn.functional.cross_entropy(model(points.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        run.log(loss=loss)

points, labels = held_out.tensors
accuracy = (model(points.to(device)).argmax(1).cpu() == labels).float().mean()
run.log(eval=True, accuracy=accuracy)
print(f"accuracy {accuracy:.3f}")
torch.save(model.state_dict(), "spirals.pt")
