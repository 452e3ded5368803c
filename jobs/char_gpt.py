# /// script
# [tool.roundhouse]
# rounds = 40
# local-steps = 25
# batch-size = 8
# lr = 3e-3
# ///
"""Predict the next character of a text with a small transformer.

It learns Python's own help pages, unless `--param text=book.txt` names a file. Add that file to
`include` above so that it travels with the job, or give a path that exists on every node.
"""

import math
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

BYTE_VALUES = 256


class CharGPT(nn.Module):
    def __init__(self, width: int, layers: int, heads: int, context: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(BYTE_VALUES, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, heads, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, BYTE_VALUES, bias=False)
        self.head.weight = self.tokens.weight
        nn.init.normal_(self.tokens.weight, std=0.02)
        nn.init.normal_(self.positions.weight, std=0.02)

    def forward(self, text: Tensor) -> Tensor:
        length = text.shape[1]
        hidden = self.tokens(text) + self.positions.weight[:length]
        future = nn.Transformer.generate_square_subsequent_mask(length, device=text.device)
        for block in self.blocks:
            hidden = block(hidden, src_mask=future, is_causal=True)
        return self.head(self.norm(hidden))


def make_model(width: int = 64, layers: int = 2, heads: int = 4, context: int = 64) -> nn.Module:
    return CharGPT(width, layers, heads, context)


def make_data(context: int, text: str = "") -> TensorDataset:
    training, _ = load_text(text)
    return TensorDataset(training.unfold(0, context + 1, 1))


def compute_loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    windows = batch[0].long()
    return nn.functional.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


def make_optimizer(model: nn.Module, lr: float, weight_decay: float = 0.01) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=lr, betas=(0.9, 0.95), weight_decay=weight_decay)


def lr_scale(progress: float, warmup: float = 0.05) -> float:
    if progress < warmup:
        return progress / warmup
    return 0.55 + 0.45 * math.cos(math.pi * (progress - warmup) / (1 - warmup))


def before_step(model: nn.Module) -> None:
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)


def evaluate(model: nn.Module, device: torch.device, context: int, text: str) -> dict[str, Tensor]:
    _, held_out = load_text(text)
    windows = held_out.unfold(0, context + 1, context)[:512]
    loss = compute_loss(model, [windows.to(device)])
    return {"loss": loss, "perplexity": loss.exp()}


@cache
def load_text(path: str) -> tuple[Tensor, Tensor]:
    """The text's bytes: nine tenths to train on, and the last tenth held out."""
    raw = Path(path).expanduser().read_bytes() if path else "\n".join(topics.values()).encode()
    text = torch.frombuffer(bytearray(raw), dtype=torch.uint8)
    split = len(text) * 9 // 10
    return text[:split], text[split:]
