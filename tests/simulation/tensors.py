"""The real Replica and Merger in place of numbers.py: slower, but with their arithmetic and compression."""

from dataclasses import replace
from types import SimpleNamespace

import torch
from torch import nn

from scheduler_app.merging.merger import Merger
from scheduler_app.merging.orders import Method
from scheduler_app.protocol.fragments import SMALLEST_FRAGMENT
from scheduler_app.protocol.layout import Layout, TensorSpec
from scheduler_app.protocol.tensors import HOST, bytes_of
from scheduler_app.worker.model.model_state import ModelState
from scheduler_app.worker.sync.replica import Replica

START = 16.0
MOST_FRAGMENTS = 3


def extremes(weights):
    return [float(value) - START for value in torch.aminmax(weights)]


class SimulatedReplica:
    """A Replica, and what the simulated loop does to its model."""

    def __init__(self, replica):
        self.replica = replica
        self.model = replica.state.model
        self.spoils_next_base = False

    def __getattr__(self, name):
        return getattr(self.replica, name)

    def add(self, steps, rank):
        self.model.weight.data += steps

    def steps_in_model(self):
        return extremes(self.model.weight.data)

    def first_weights(self):
        _, parts = self.replica.everything(frozen=False)
        return b"".join(parts)

    def change_model(self, fragments):
        self.model.register_buffer("added", torch.zeros(1))

    def described_as(self, tensors):
        return SimulatedReplica(self.replica.described_as(list(map(TensorSpec.from_json, tensors))))

    def receive_base(self, source, message):
        if self.spoils_next_base and message.form == "step":
            self.spoils_next_base = False
            message = replace(message, digest="spoiled")
        return self.replica.receive_base(source, message)


class SimulatedMerger(Merger):
    def steps_in_model(self):
        return [float(self.weights[fragment.flat].mean()) - START for fragment in self.layout.fragments]

    def begin_merge(self, interval):
        self.versions.begin_merge(interval)

    def reshaped_bytes(self, tensors, steps):
        return bytes(bytes_of(torch.full_like(self.weights, START + steps)))


class Tensors:
    tells_ranks_apart = False

    def __init__(self, folder):
        self.folder = folder

    def weights(self, plan):
        model = nn.Module()
        model.weight = nn.Parameter(torch.full((MOST_FRAGMENTS * SMALLEST_FRAGMENT,), START))
        state = ModelState(model)
        setup = SimpleNamespace(training={"compress": compression(plan)}, most_fragments=plan.fragments)
        return SimulatedReplica(Replica(state, state.describe(), HOST, setup))

    def merger(self, plan, tensors, data, *, is_untrained):
        layout = Layout(tensors, plan.fragments)
        weights = torch.frombuffer(bytearray(data), dtype=torch.float32)[: layout.count]
        buffers = [spec.empty().zero_() for spec in layout.buffers]
        start = SimpleNamespace(weights=weights, buffers=buffers, momentum=None)
        method = Method(compression(plan), "average", 1.0, 0.0, None, 0, 0.0)
        return SimulatedMerger(layout, start, method, self.folder, is_untrained=is_untrained)

    def tolerance(self, plan):
        return 0.15 if plan.is_lossy else 1e-4


def compression(plan):
    return "int8" if plan.is_lossy else "none"
