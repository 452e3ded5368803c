"""One worker's row, output and resource samples, gathered between two writes."""

import time
from collections import deque
from dataclasses import dataclass, replace
from typing import Any

from django.utils import timezone

from scheduler_app.engine.machines import Environment, Usage
from scheduler_app.engine.ports import Placement
from scheduler_app.models import JobRun, Node, Output, ResourceSample, State, Worker

KEPT_AT_EACH_END = 25 << 20
ROW_CHARACTERS = 1 << 16
GAP = "\n[Output past the limit of 50 MiB is left out here. The latest follows.]\n"


@dataclass(frozen=True)
class WorkerChanges:
    fields: dict[str, Any]
    head: str
    tail: str
    samples: list[tuple[float, dict[str, Any]]]


class StoredWorker:
    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.began = self._sampled_at = time.time()
        self.has_ended = False
        self._fields: dict[str, Any] = {"started_at": timezone.now()}
        self._samples: list[tuple[float, dict[str, Any]]] = []
        self._head: list[str] = []
        self._tail: deque[str] = deque()
        self._head_bytes = self._tail_bytes = self._peak_memory = 0
        self._stored = self._written = Stored()

    def placed(self, placement: Placement) -> None:
        self._fields |= {"node_name": placement.node, "gpus": placement.gpus}

    def progressed(self, state: str, message: str = "") -> None:
        if not self.has_ended:
            self._fields |= {"state": state, "message": message}

    def ready(self, pids: list[int], environment: Environment) -> None:
        self.progressed(State.RUNNING)
        self._fields |= {"pid": pids[0], "follower_pids": pids[1:], "environment": environment.model_dump()}

    def peaked(self, memory: int) -> None:
        if memory > self._peak_memory:
            self._fields["peak_memory"] = self._peak_memory = memory

    def ended(self, state: str, reason: str = "", message: str = "", exit_code: int | None = None) -> None:
        if not self.has_ended:
            self.progressed(state, message)
            self._fields |= {"reason": reason, "exit_code": exit_code, "ended_at": timezone.now()}
            self.has_ended = True

    def sampled(self, usage: Usage) -> None:
        self._fields["usage"] = usage.model_dump()
        # The history thins out as a run ages: about 2,000 samples for a day.
        now = time.time()
        if now - self._sampled_at >= max(0.25, (now - self.began) / 400):
            self._samples.append((now, self._fields["usage"]))
            self._sampled_at = now

    def printed(self, text: str) -> None:
        if self._head_bytes < KEPT_AT_EACH_END:
            self._head.append(text)
            self._head_bytes += len(text.encode())
            return
        self._tail.append(text)
        self._tail_bytes += len(text.encode())
        while self._tail_bytes > 2 * KEPT_AT_EACH_END:  # the database is behind, and would drop it anyway
            self._tail_bytes -= len(self._tail.popleft().encode())

    def take(self) -> WorkerChanges | None:
        if not (self._fields or self._head or self._tail):
            return None
        changes = WorkerChanges(self._fields, "".join(self._head), "".join(self._tail), self._samples)
        self._fields = {}
        self._samples = []
        self._head = []
        self._tail = deque()
        self._tail_bytes = 0
        return changes

    def write(self, run: JobRun, changes: WorkerChanges) -> None:
        """In the database thread, inside the run's transaction."""
        fields = dict(changes.fields)
        stored = self._stored
        if "node_name" in fields:
            fields["node"] = Node.objects.filter(name=fields["node_name"]).first()
        if stored.pk is None:
            stored = replace(stored, pk=run.workers.create(rank=self.rank, attempt=run.attempt, **fields).pk)
        elif fields:
            Worker.objects.filter(pk=stored.pk).update(**fields)
        if "environment" in fields and (self.rank == 0 or not run.environment):
            measured = {"max_batch": run.environment["max_batch"]} if run.environment.get("max_batch") else {}
            run.environment = fields["environment"] | measured
        ResourceSample.objects.bulk_create(
            ResourceSample(run=run, worker_id=stored.pk, time=at, usage=usage)
            for at, usage in changes.samples
        )
        _append(run, stored, changes.head)
        if changes.tail:
            stored = _keep_latest(stored, _append(run, stored, changes.tail))
        self._written = stored

    def committed(self) -> None:
        self._stored = self._written


@dataclass(frozen=True)
class Stored:
    """What the database holds of a worker. It changes only when a transaction commits."""

    pk: int | None = None
    tail: tuple[tuple[int, int], ...] = ()  # the id and size of each row of output past the head
    has_gap: bool = False


def _append(run: JobRun, stored: Stored, text: str) -> list[Output]:
    parts = (text[start : start + ROW_CHARACTERS] for start in range(0, len(text), ROW_CHARACTERS))
    return Output.objects.bulk_create(
        Output(run=run, worker_id=stored.pk, time=time.time(), text=part) for part in parts
    )


def _keep_latest(stored: Stored, added: list[Output]) -> Stored:
    tail = deque([*stored.tail, *((row.pk, len(row.text.encode())) for row in added)])
    excess = sum(size for _, size in tail) - KEPT_AT_EACH_END
    dropped = []
    while excess > 0:
        pk, size = tail.popleft()
        dropped.append(pk)
        excess -= size
    has_gap = stored.has_gap or bool(dropped)
    if has_gap and not stored.has_gap:
        Output.objects.filter(pk=dropped.pop(0)).update(text=GAP)
    Output.objects.filter(pk__in=dropped).delete()
    return replace(stored, tail=tuple(tail), has_gap=has_gap)
