import csv
import zlib
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class Batch:
    labels: torch.Tensor
    words: torch.Tensor
    offsets: torch.Tensor


def read_reviews(path):
    rows = csv.reader(Path(path).read_text().splitlines())
    return [([zlib.crc32(word.encode()) % 64 for word in text.split()], int(label)) for text, label in rows]


def collate_fn(batch):
    texts, labels = zip(*batch, strict=True)
    offsets = torch.tensor([0, *map(len, texts[:-1])]).cumsum(0)
    return Batch(torch.tensor(labels), torch.tensor([word for text in texts for word in text]), offsets)
