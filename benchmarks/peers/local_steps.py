"""What one of a peer's workers does in a round."""

import json
from itertools import islice

import torch

from benchmarks.workloads.mlp import make_data, make_model


class LocalSteps:
    def __init__(self, rank: int, workload: str) -> None:
        spec = json.loads(workload)
        torch.set_num_threads(1)
        torch.manual_seed(0)
        self.model = make_model(spec["hidden"], spec["layers"])
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=spec["lr"])
        self.batches = make_data(rank, spec["batch_size"])
        self.steps = spec["local_steps"]

    def train(self) -> float:
        """Returns the mean loss."""
        losses = []
        for inputs, targets in islice(self.batches, self.steps):
            self.optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(self.model(inputs), targets)
            loss.backward()
            self.optimizer.step()
            losses.append(loss.detach())
        return float(torch.stack(losses).mean())
