"""The job inside the stored data folders. It has every kind of tensor that a checkpoint holds."""

import torch
from torch import nn


def make_model(hidden=6):
    frozen = nn.Linear(4, hidden).requires_grad_(False)
    # Compared by hash, so no later torch's random numbers may enter.
    frozen.weight.copy_(torch.arange(4 * hidden).view(hidden, 4).remainder(7) / 4 - 0.75)
    frozen.bias.zero_()
    return nn.Sequential(frozen, nn.BatchNorm1d(hidden), nn.Tanh(), nn.Linear(hidden, 3))


def make_data():
    inputs = torch.arange(400.0).view(100, 4).square().remainder(17) / 17
    return torch.utils.data.TensorDataset(inputs, inputs[:, :3].argmax(1))


def evaluate(model, output_dir):
    inputs, targets = make_data().tensors
    loss = nn.functional.cross_entropy(model(inputs), targets).item()
    print("evaluated")
    (output_dir / "loss.txt").write_text(str(loss))
    return {"loss": loss}
