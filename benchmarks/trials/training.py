"""Trains trials side by side, in overlapped rounds: fragments in turn, quantized, and a little late."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from benchmarks.trials.models import Model, Weights

BATCH, BLOCK, SEEDS = 8, 256, 3
Rule = Callable[[int], tuple[float, float]]  # the outer rate and momentum at a step


def plain_average(step: int) -> tuple[float, float]:
    return 1.0, 0.0


@dataclass(frozen=True)
class Rounds:
    steps: int
    fragments: int = 16
    late: int = 2  # intervals until a merge is back
    bits: int = 4


@dataclass(frozen=True)
class Trial:
    lr: float
    steps: int
    seed: int = 0
    rounds: Rounds | None = None  # without them the workers average their gradients at every step
    rule: Rule = plain_average


class Replicas:
    """The weights and optimizers of every worker of every trial."""

    def __init__(self, model: Model, trials: list[Trial], workers: int, device: str) -> None:
        self.model, self.workers = model, workers
        starts = []
        for seed in range(SEEDS):
            torch.manual_seed(seed)
            first = model.first_weights()
            starts.append(torch.cat([weight.flatten() for weight in first.values()]))
        self.shapes = {name: weight.shape for name, weight in first.items()}
        self.count = len(starts[0])
        padded = torch.nn.functional.pad(torch.stack(starts), (0, -self.count % (16 * BLOCK))).to(device)
        self.seeds = torch.tensor([trial.seed for trial in trials], device=device)
        self.weights = padded[self.seeds, None].repeat(1, workers, 1)
        self.first, self.second = torch.zeros_like(self.weights), torch.zeros_like(self.weights)
        self.running = torch.ones(len(trials), workers, model.statistics, device=device)
        columns = [(trial.lr, trial.steps, trial.rounds is None) for trial in trials]
        self.lr, self.steps, self.is_synchronous = torch.tensor(columns, device=device).T[..., None, None]
        self.taken = torch.zeros((), device=device)

    def named(self, rows: Tensor) -> Weights:
        parts = rows[:, : self.count].split([shape.numel() for shape in self.shapes.values()], 1)
        return {
            name: part.unflatten(1, self.shapes[name]) for name, part in zip(self.shapes, parts, strict=True)
        }

    def step(self) -> None:
        """Trials with one seed get the same batches."""
        drawn = self.model.draw(SEEDS * self.workers * BATCH)
        batches = (
            part.unflatten(0, (SEEDS, self.workers, BATCH))[self.seeds].flatten(0, 1) for part in drawn
        )
        rows = self.weights.flatten(0, 1).detach().requires_grad_()
        losses, statistics = torch.vmap(self.model.loss)(self.named(rows), *batches)
        gradients = torch.autograd.grad(losses.sum(), rows)[0].view_as(self.weights)
        self.running.lerp_(statistics.view_as(self.running), 0.1)
        gradients = torch.where(self.is_synchronous > 0, gradients.mean(1, keepdim=True), gradients)
        if self.model.clips:
            gradients /= gradients.norm(dim=2, keepdim=True).clamp(min=1)
        lr = self.lr * self.model.schedule(self.taken / self.steps) * (self.taken < self.steps)
        self.taken += 1
        if self.model.optimizer == "sgd":
            self.weights.addcmul_(self.first.mul_(0.9).add_(gradients), -lr)
            return
        self.first.lerp_(gradients, 0.1)
        self.second.mul_(0.95).addcmul_(gradients, gradients, value=0.05)
        spread = (self.second / (1 - 0.95**self.taken)).sqrt_().add_(1e-8)
        self.weights.mul_(1 - 0.01 * lr).addcmul_(self.first / spread, -lr / (1 - 0.9**self.taken))

    def losses(self) -> list[float]:
        rows = self.named(self.weights[:, 0])
        score = torch.vmap(self.model.loss, (0, None, None, 0), chunk_size=1)
        return score(rows, *self.model.held_out(), self.running.mean(1))[0].tolist()


class Merging:
    """Of the trials that have the same rounds. `weights` is a view of theirs."""

    def __init__(self, trials: list[Trial], rounds: Rounds, weights: Tensor) -> None:
        self.rounds, self.steps = rounds, trials[0].steps
        self.interval = rounds.steps // rounds.fragments
        self.weights = weights.unflatten(2, (rounds.fragments, -1))
        self.merged = self.weights[:, :1].clone()
        self.base, self.velocity = self.merged.clone(), torch.zeros_like(self.merged)
        self.residual = torch.zeros_like(self.weights)
        ends = [*range(self.interval, self.steps, self.interval), self.steps]
        rules = torch.tensor([[trial.rule(end) for trial in trials] for end in ends], device=weights.device)
        self.rules = dict(zip(ends, rules.mT[..., None, None], strict=True))
        self.merged_at = [0] * rounds.fragments
        self.shifts: dict[int, tuple[int, Tensor]] = {}  # by the step at which each is back

    def after(self, step: int) -> None:
        if step in self.shifts:
            fragment, shift = self.shifts.pop(step)
            self.weights[:, :, fragment] += shift
        if step == self.steps:
            for fragment, shift in self.shifts.values():
                self.weights[:, :, fragment] += shift
            for fragment in range(self.rounds.fragments):
                self._merge(fragment, step)
            self.weights.copy_(self.merged)
        elif step in self.rules:
            fragment = (step // self.interval - 1) % self.rounds.fragments
            self.shifts[step + self.rounds.late * self.interval] = fragment, self._merge(fragment, step)

    def _merge(self, fragment: int, step: int) -> Tensor:
        parts = (self.weights, self.merged, self.base, self.velocity, self.residual)
        weights, merged, base, velocity, residual = (part[:, :, fragment] for part in parts)
        rate, momentum = self.rules[step]
        share = min(1, (step - self.merged_at[fragment]) / self.rounds.steps)
        self.merged_at[fragment] = step
        residual += base - weights
        sent = self._quantized(residual)
        residual -= sent
        change = sent.mean(1, keepdim=True)
        ahead = change + momentum * share * velocity
        velocity.mul_(1 - share).add_(ahead)
        merged -= rate * (change + momentum * ahead)
        base += self._quantized(merged - base)
        return base - weights

    def _quantized(self, values: Tensor) -> Tensor:
        blocks = values.unflatten(2, (-1, BLOCK))
        scales = (blocks.abs().amax(3, keepdim=True) / (2 ** (self.rounds.bits - 1) - 1)).clamp(min=1e-30)
        return ((blocks / scales).round() * scales).flatten(2)


def train(model: Model, trials: list[Trial], workers: int, device: str) -> Replicas:
    """Trials with the same rounds and steps should stand together."""
    replicas = Replicas(model, trials, workers, device)
    mergings, first = [], 0
    for (rounds, _), alike in groupby(trials, lambda trial: (trial.rounds, trial.steps)):
        group = list(alike)
        if rounds:
            mergings.append(Merging(group, rounds, replicas.weights[first : first + len(group)]))
        first += len(group)
    step = _captured(replicas.step) if device == "cuda" else replicas.step
    for number in range(1, max(trial.steps for trial in trials) + 1):
        step()
        for merging in mergings:
            if number <= merging.steps:
                merging.after(number)
    return replicas


def _captured(step: Callable[[], None]) -> Callable[[], None]:
    """Launching the kernels one by one would take longer than they run. A capture needs a real step first."""
    graph, calls = torch.cuda.CUDAGraph(), 0

    def take() -> None:
        nonlocal calls
        calls += 1
        if calls > 1:
            graph.replay()
            return
        step()
        with torch.cuda.graph(graph):
            step()

    return take
