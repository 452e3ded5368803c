# /// script
# [tool.roundhouse]
# include = ["data/mnist/*"]
# rounds = 20
# lr = 0.05
# ///
"""Read handwritten digits with a small network.

5,000 digits travel with this file. For the full set, put MNIST's four IDX files in a folder on each
node and add `--param data=/that/folder`.
"""

import gzip
import struct
from functools import cache
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset


def make_model(hidden: int = 128) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, hidden), nn.ReLU(), nn.Linear(hidden, 10))


def make_data(data: str = "data/mnist") -> TensorDataset:
    return TensorDataset(*load_digits(data, "train"))


def make_optimizer(model: nn.Module, lr: float, momentum: float = 0.9) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=lr, momentum=momentum)


def evaluate(model: nn.Module, device: torch.device, data: str) -> dict[str, torch.Tensor]:
    images, labels = (tensor.to(device) for tensor in load_digits(data, "t10k"))
    scores = model(images)
    return {
        "accuracy": (scores.argmax(1) == labels).float().mean(),
        "loss": nn.functional.cross_entropy(scores, labels),
    }


@cache
def load_digits(folder: str, part: str) -> tuple[torch.Tensor, torch.Tensor]:
    images = read_idx(Path(folder, f"{part}-images-idx3-ubyte").expanduser())
    labels = read_idx(Path(folder, f"{part}-labels-idx1-ubyte").expanduser())
    return images / 255, labels.long()


def read_idx(path: Path) -> torch.Tensor:
    raw = path.read_bytes() if path.exists() else gzip.decompress(path.with_suffix(".gz").read_bytes())
    shape = struct.unpack_from(f">{raw[3]}I", raw, offset=4)
    return torch.frombuffer(bytearray(raw), dtype=torch.uint8, offset=4 + 4 * len(shape)).view(shape)
