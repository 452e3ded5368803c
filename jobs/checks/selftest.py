"""The job of `roundhouse selftest`: a small regression whose every step can be computed a second way.

Roundhouse trains it by the path under test. `evaluate` then repeats the training on the CPU in float64, with
gradients derived by hand and nothing of Roundhouse, and says how far apart the two came out.
"""

import itertools

import torch
from torch import compiler, nn

BATCH = 16


def _first_weights(features, hidden):
    random = torch.Generator().manual_seed(0)
    shapes = [(hidden, features), (features, hidden)]
    return [torch.randn(shape, generator=random) / shape[1] ** 0.5 for shape in shapes]


def _batches(rank, features):
    random = torch.Generator().manual_seed(1 + rank)
    while True:
        inputs = torch.randn(BATCH, features, generator=random)
        yield inputs, inputs.roll(1, dims=1).sin()


class Regression(nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.inner, self.outer = map(nn.Parameter, weights)

    def forward(self, inputs):
        return (inputs @ self.inner.T).tanh() @ self.outer.T, compiler.is_compiling()


def make_model(features=64, hidden=256):
    return Regression(_first_weights(features, hidden))


def make_data(rank, features=64):
    return _batches(rank, features)


def compute_loss(model, batch):
    """Beside the loss, it reports signs that the path which was asked for was really taken."""
    outputs, is_compiled = model(batch[0])
    loss = (outputs.float() - batch[1]).square().mean()
    return {"loss": loss, "bits": 8 * outputs.element_size(), "compiled": int(is_compiled)}


def _descend(weights, streams, steps, lr):
    """One worker's round. Its processes train as one process would on all of their batches."""
    inner, outer = weights
    for batches in itertools.islice(zip(*streams, strict=True), steps):
        inputs, targets = (torch.cat(each).double() for each in zip(*batches, strict=True))
        hidden = (inputs @ inner.T).tanh()
        at_outputs = 2 * (hidden @ outer.T - targets) / targets.numel()
        at_hidden = (at_outputs @ outer) * (1 - hidden**2)
        inner, outer = inner - lr * at_hidden.T @ inputs, outer - lr * at_outputs.T @ hidden
    return inner, outer


def evaluate(model, lr, features=64, hidden=256, workers=1, processes=1, merges=3, round_steps=8):
    """`error` is the distance from the reference, as a share of how far that has moved. No training is 1."""
    first = expected = [each.double() for each in _first_weights(features, hidden)]
    streams = [
        [_batches(worker * processes + index, features) for index in range(processes)]
        for worker in range(workers)
    ]
    for _ in range(merges):
        trained = [_descend(expected, own, round_steps, lr) for own in streams]
        expected = [sum(each) / workers for each in zip(*trained, strict=True)]
    found = [each.cpu().double() for each in (model.inner, model.outer)]
    errors = [(a - b).norm() / (b - c).norm() for a, b, c in zip(found, expected, first, strict=True)]
    return {"error": torch.stack(errors).max()}
