"""Hands a merge from a worker's first process to the others, when the script looks at the model in those too.

No collective can do that, since a script may look in any of its processes, or in only one. So the first
announces its look and leaves the weights in a file. Another that looks waits briefly for the announcement.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from scheduler_app.protocol.tensors import HOST
from scheduler_app.worker.model.group import Group
from scheduler_app.worker.model.model_state import ModelState

PATIENCE = 10.0  # seconds by which the first process may be later than another, at the same step


class Handover:
    def __init__(self, beside: Path, state: ModelState, group: Group) -> None:
        self.folder = beside.with_name("looks")
        self.state = state
        self.group = group
        self._step = -1  # of the last handover

    @contextmanager
    def of_merge(self, step: int) -> Iterator[None]:
        """Encloses what brings the merge into the first process."""
        if self.group.size == 1 or step == self._step:
            yield
            return
        self._step = step
        announced = self.folder / f"{step}.look"
        weights = self.folder / f"{step}.weights"
        if not self.group.leads:
            yield
            self._take(announced, weights)
            return
        self.folder.mkdir(exist_ok=True)
        for old in self.folder.iterdir():  # all have taken a step together since
            old.unlink()
        announced.touch()
        yield
        tensors = self.state.tensors().items()
        shared = {
            name: tensor.data
            for name, tensor in tensors
            if tensor.requires_grad or not isinstance(tensor, torch.nn.Parameter)
        }
        draft = weights.with_suffix(".part")
        torch.save(shared, draft)
        draft.rename(weights)

    def _take(self, announced: Path, weights: Path) -> None:
        deadline = time.monotonic() + PATIENCE
        while not weights.exists():
            if not announced.exists() and time.monotonic() > deadline:
                return
            time.sleep(0.005)
        tensors = self.state.tensors()
        for name, value in torch.load(weights, HOST, weights_only=True).items():
            self.state.write(name, tensors[name], value)
