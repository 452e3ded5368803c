"""Small models as plain functions of their weights, so that `torch.vmap` can run many copies."""

import math
import sysconfig
from abc import ABC, abstractmethod
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as f

from benchmarks.support.workloads import ROOT
from jobs import char_gpt, mnist

Weights = dict[str, Tensor]
LETTERS, CONTEXT, WIDTH, HEADS, LAYERS, RANK = 128, 16, 32, 2, 2, 8


class Model(ABC):
    optimizer = "adam"
    clips = True
    statistics = 0  # running ones, as BatchNorm has

    @abstractmethod
    def first_weights(self) -> Weights: ...

    @abstractmethod
    def draw(self, rows: int) -> tuple[Tensor, Tensor]:
        """Random inputs and their targets."""

    @abstractmethod
    def held_out(self) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def scores(self, weights: Weights, inputs: Tensor, running: Tensor | None) -> tuple[Tensor, Tensor]:
        """Also returns the batch's statistics. It uses those, unless `running` ones are given."""

    def loss(
        self, weights: Weights, inputs: Tensor, targets: Tensor, running: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        scores, statistics = self.scores(weights, inputs, running)
        return -scores.log_softmax(-1).gather(-1, targets[..., None]).mean(), statistics

    def schedule(self, progress: Tensor) -> Tensor:
        """As jobs/char_gpt.py has it."""
        falling = 0.55 + 0.45 * torch.cos(math.pi * (progress - 0.05) / 0.95)
        return torch.where(progress < 0.05, progress / 0.05, falling)


def uniform(inputs: int, outputs: int) -> Tensor:
    return (2 * torch.rand(inputs, outputs) - 1) / inputs**0.5


def python_source() -> Tensor:
    """About 4 MB, shuffled by lines of 2 kB so that its last tenth is like the rest."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray(b"".join(map(Path.read_bytes, files))), dtype=torch.uint8)
    lines = text[: len(text) // 2048 * 2048].view(-1, 2048)
    return lines[torch.randperm(len(lines), generator=torch.Generator().manual_seed(0))].flatten()


def help_pages() -> Tensor:
    return torch.cat(char_gpt.load_text(""))


class OnText(Model):
    def __init__(self, text: Tensor, device: str) -> None:
        text = text % LETTERS
        split = len(text) * 9 // 10
        self.windows = text[:split].to(device).long().unfold(0, CONTEXT + 1, 1)
        self.scored = text[split:].to(device).long().unfold(0, CONTEXT + 1, CONTEXT)[:2048]
        self.letters = torch.eye(LETTERS, device=device)

    def draw(self, rows: int) -> tuple[Tensor, Tensor]:
        drawn = self.windows[torch.randint(len(self.windows), (rows,), device=self.windows.device)]
        return self.letters[drawn[:, :-1]], drawn[:, 1:]

    def held_out(self) -> tuple[Tensor, Tensor]:
        return self.letters[self.scored[:, :-1]], self.scored[:, 1:]


class Transformer(OnText):
    """That of jobs/char_gpt.py, at a quarter of its size."""

    def __init__(self, text: Tensor, device: str) -> None:
        super().__init__(text, device)
        self.future = torch.full((CONTEXT, CONTEXT), -torch.inf, device=device).triu(1)

    def first_weights(self) -> Weights:
        weights = {"tokens": 0.02 * torch.randn(LETTERS, WIDTH), "places": 0.02 * torch.randn(CONTEXT, WIDTH)}
        sizes = {"in": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
        for layer in range(LAYERS):
            for name, (inputs, outputs) in sizes.items():
                weights[f"{layer}.{name}"] = uniform(inputs * WIDTH, outputs * WIDTH)
                weights[f"{layer}.{name}.bias"] = torch.zeros(outputs * WIDTH)
            weights |= {f"{layer}.first": torch.ones(WIDTH), f"{layer}.second": torch.ones(WIDTH)}
        return weights | {"last": torch.ones(WIDTH)}

    def scores(self, weights: Weights, inputs: Tensor, running: Tensor | None) -> tuple[Tensor, Tensor]:
        def normed(values: Tensor, name: str) -> Tensor:
            return f.layer_norm(values, (WIDTH,)) * weights[name]

        def through(values: Tensor, name: str) -> Tensor:
            return values @ weights[name] + weights[f"{name}.bias"]

        hidden = inputs @ weights["tokens"] + weights["places"]
        for layer in range(LAYERS):
            heads = through(normed(hidden, f"{layer}.first"), f"{layer}.in").unflatten(-1, (3, HEADS, -1))
            queries, keys, values = heads.permute(2, 0, 3, 1, 4)
            attention = (queries @ keys.mT / queries.shape[-1] ** 0.5 + self.future).softmax(-1)
            hidden = hidden + through((attention @ values).transpose(1, 2).flatten(2), f"{layer}.out")
            wide = f.gelu(through(normed(hidden, f"{layer}.second"), f"{layer}.up"))
            hidden = hidden + through(wide, f"{layer}.down")
        return normed(hidden, "last") @ weights["tokens"].T, hidden.new_zeros(0)


class Adapted(Transformer):
    """LoRA on each of a trained transformer's matrices."""

    def __init__(self, text: Tensor, device: str, trained: Weights) -> None:
        super().__init__(text, device)
        self.trained = trained
        self.adapted = [name for name, weight in trained.items() if "." in name and weight.ndim == 2]

    def first_weights(self) -> Weights:
        weights = {}
        for name in self.adapted:
            inputs, outputs = self.trained[name].shape
            weights |= {f"{name}.a": uniform(inputs, RANK), f"{name}.b": torch.zeros(RANK, outputs)}
        return weights

    def scores(self, weights: Weights, inputs: Tensor, running: Tensor | None) -> tuple[Tensor, Tensor]:
        changed = {
            name: self.trained[name] + weights[f"{name}.a"] @ weights[f"{name}.b"] for name in self.adapted
        }
        return super().scores(self.trained | changed, inputs, running)


class Recurrent(OnText):
    """An LSTM. No rule was fitted to it."""

    def first_weights(self) -> Weights:
        gates = {"from": uniform(WIDTH, 8 * WIDTH), "again": uniform(2 * WIDTH, 8 * WIDTH)}
        gates["bias"] = torch.zeros(8 * WIDTH)
        return {"tokens": torch.randn(LETTERS, WIDTH), **gates, "head": uniform(2 * WIDTH, LETTERS)}

    def scores(self, weights: Weights, inputs: Tensor, running: Tensor | None) -> tuple[Tensor, Tensor]:
        hidden = cell = inputs.new_zeros(len(inputs), 2 * WIDTH)
        states = []
        for drive in (inputs @ weights["tokens"] @ weights["from"] + weights["bias"]).unbind(1):
            gates, news = (drive + hidden @ weights["again"]).split([6 * WIDTH, 2 * WIDTH], -1)
            keeps, takes, shows = gates.sigmoid().chunk(3, -1)
            cell = keeps * cell + takes * news.tanh()
            hidden = shows * cell.tanh()
            states.append(hidden)
        return torch.stack(states, 1) @ weights["head"], hidden.new_zeros(0)


class Convolutional(Model):
    """Three layers with BatchNorm, and SGD. The digits are distorted, or it would learn them by heart."""

    optimizer = "sgd"
    clips = False
    channels = (1, 8, 16, 32)
    statistics = 2 * sum(channels[1:])

    def __init__(self, device: str) -> None:
        folder = str(ROOT / "jobs" / "data" / "mnist")
        self.images, self.labels = (tensor.to(device) for tensor in mnist.load_digits(folder, "train"))
        self.upright = torch.eye(2, 3, device=device)
        line = torch.linspace(-1, 1, 28, device=device)
        self.places = f.pad(torch.cartesian_prod(line, line).flip(1), (0, 1), value=1)
        images, labels = (tensor.to(device) for tensor in mnist.load_digits(folder, "t10k"))
        torch.manual_seed(0)
        self.scored = self._distorted(images.repeat(2, 1, 1)), labels.repeat(2)

    def first_weights(self) -> Weights:
        weights = {}
        for layer, (inputs, outputs) in enumerate(zip(self.channels, self.channels[1:], strict=False)):
            weights[f"{layer}"] = uniform(9 * inputs, outputs)
            weights |= {f"{layer}.scale": torch.ones(outputs), f"{layer}.bias": torch.zeros(outputs)}
        return weights | {"head": uniform(16 * self.channels[-1], 10), "head.bias": torch.zeros(10)}

    def draw(self, rows: int) -> tuple[Tensor, Tensor]:
        drawn = torch.randint(len(self.images), (rows,), device=self.images.device)
        return self._distorted(self.images[drawn]), self.labels[drawn]

    def held_out(self) -> tuple[Tensor, Tensor]:
        return self.scored

    def scores(self, weights: Weights, inputs: Tensor, running: Tensor | None) -> tuple[Tensor, Tensor]:
        hidden, found = inputs[..., None], []
        known = [] if running is None else running.split([size for size in self.channels[1:] for _ in "mv"])
        for layer in range(3):
            padded = f.pad(hidden, (0, 0, 1, 1, 1, 1))
            side = hidden.shape[1]
            patches = [padded[:, y : y + side : 2, x : x + side : 2] for y in range(3) for x in range(3)]
            hidden = torch.cat(patches, -1) @ weights[f"{layer}"]
            found += [hidden.mean((0, 1, 2)), hidden.var((0, 1, 2))]
            mean, variance = (known or found)[2 * layer : 2 * layer + 2]
            scale = weights[f"{layer}.scale"] / (variance + 1e-5).sqrt()
            hidden = ((hidden - mean) * scale + weights[f"{layer}.bias"]).relu()
        return hidden.flatten(1) @ weights["head"] + weights["head.bias"], torch.cat(found).detach()

    def schedule(self, progress: Tensor) -> Tensor:
        return 1 - progress

    def _distorted(self, images: Tensor) -> Tensor:
        warps = self.upright + 0.18 * torch.randn(len(images), 2, 3, device=images.device)
        grid = (self.places @ warps.mT).view(-1, 28, 28, 2)
        warped = f.grid_sample(images[:, None], grid, align_corners=True)[:, 0]
        return warped + 0.2 * torch.randn_like(warped)
