"""Turns what the engine does into the events and round records that people see."""

import math
import statistics
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from scheduler_app.engine.core.commands import Merge
from scheduler_app.engine.events import Kind, RoundRecord
from scheduler_app.engine.ports import Recorder
from scheduler_app.protocol.contract import MAX_METRIC_NAMES
from scheduler_app.protocol.messages import Train, Update
from scheduler_app.spec.settings import Settings

MAX_WARNINGS = 100


@dataclass
class Parts:
    """One worker's pushes, training or pulls in one round. With overlap there is a part for each fragment."""

    round: int
    spans: list[tuple[float, float]] = field(default_factory=list)
    bytes: int = 0
    updates: list[Update] = field(default_factory=list)


class Timeline:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._parts: dict[tuple[int, Kind], Parts] = {}
        self._warned: set[str] = set()
        self._metric_names: dict[str, set[str]] = defaultdict(set)
        self._newest_interval = -1
        self._steerable: dict[str, float | None] = {}  # as that interval has them
        # The rest is of the current round.
        self._bytes: Counter[Kind] = Counter()
        self._seconds: dict[int, dict[Kind, float]] = defaultdict(lambda: defaultdict(float))
        self._began = self._merge_seconds = self._recover_seconds = 0.0
        self._short_since: float | None = None

    def note(self, text: str, *, warning: bool) -> None:
        self.recorder.event(Kind.NOTE, text=text, warning=warning)

    def warn(self, text: str, *, warning: bool = True) -> None:
        """Each text is said once."""
        if text not in self._warned and len(self._warned) < MAX_WARNINGS:
            self._warned.add(text)
            self.note(text, warning=warning)

    def add(
        self, kind: Kind, rank: int, round: int, began: float, size: int = 0, update: Update | None = None
    ) -> None:
        """A part that ends now. It is recorded by `flush`, or when another round's comes."""
        if (parts := self._parts.get((rank, kind))) and parts.round != round:
            self.flush(kind, rank)
        parts = self._parts.setdefault((rank, kind), Parts(round))
        now = time.time()
        # Parts that queue behind each other share the link, and count once.
        began = min(now, max(began, parts.spans[-1][1]) if parts.spans else began)
        parts.spans.append((began, now))
        parts.bytes += size
        parts.updates += [update] if update else []
        self._bytes[kind] += size
        self._seconds[rank][kind] += now - began

    def flush(self, kind: Kind, rank: int, **more: Any) -> None:
        if not (parts := self._parts.pop((rank, kind), None)):
            return
        began, ended = parts.spans[0][0], parts.spans[-1][1]
        if len(parts.spans) > 1:
            more["spans"] = [[round(moment - began, 4) for moment in span] for span in parts.spans]
        if kind == Kind.TRAIN:
            more |= {
                name: sum(getattr(update, name) for update in parts.updates)
                for name in ("steps", "seconds", "samples")
            }
            more["loss"] = _mean_metrics(parts.updates).get("loss")
        else:
            more["bytes"] = parts.bytes
        self.recorder.event(kind, time=ended, round=parts.round, rank=rank, duration=ended - began, **more)

    def flush_worker(self, rank: int) -> None:
        for kind in (Kind.PUSH, Kind.TRAIN, Kind.PULL):
            self.flush(kind, rank)

    def show_running(self, shortage: str) -> None:
        now = time.time()
        if self._short_since:
            self._recover_seconds += now - self._short_since
            self._began += now - self._short_since
        self._short_since = now if shortage else None
        self.recorder.state("RUNNING", shortage)

    def open_round(self, number: int, workers: int) -> None:
        self._began = time.time()
        self.recorder.event(Kind.ROUND_START, round=number, workers=workers)

    def asked(self, train: Train, settings: Settings) -> None:
        """Notes the step at which a change takes effect, which is well after it was asked for."""
        if train.number <= self._newest_interval:
            return
        now = {"lr": train.lr, "nodes": train.nodes, "rounds": settings.rounds, "steps": settings.steps}
        applied = [name for name, before in self._steerable.items() if now[name] != before]
        self._newest_interval, self._steerable = train.number, now
        if applied:
            text = f"The change of {' and '.join(applied)} is in effect after step {train.step:,}."
            place: dict[str, Any] = {"after_rounds": train.round, "after_steps": train.step}
            self.recorder.event(Kind.NOTE, text=text, warning=False, applied=applied, **place)

    def merged(self, seconds: float) -> None:
        self._merge_seconds += seconds

    def close_round(
        self, merge: Merge, samples: int, weight_squares: list[float], delta_squares: list[float]
    ) -> None:
        number, seconds = merge.interval.round, max(0.0, time.time() - self._began)
        updates = [update for done in merge.updates.values() for update in done]
        metrics = self.named("train", _mean_metrics(updates))
        loss, survivors = metrics.get("train/loss", math.nan), len(merge.updates)
        weight_norm, delta_norm = math.sqrt(sum(weight_squares)), math.sqrt(sum(delta_squares))
        event = self.recorder.event
        event(
            Kind.AGGREGATE,
            round=number,
            duration=self._merge_seconds,
            workers=survivors,
            weight_norm=weight_norm,
            delta_norm=delta_norm,
        )
        event(
            Kind.ROUND_END,
            round=number,
            duration=seconds,
            workers=merge.workers,
            survivors=survivors,
            loss=metrics.get("train/loss"),  # a script need not log one
        )
        self.recorder.metrics(number, samples, metrics)

        spent = {rank: self._seconds[rank] for rank in merge.updates or merge.weights}
        self.recorder.round(
            RoundRecord(
                number=number,
                workers=merge.workers,
                survivors=survivors,
                samples=sum(update.samples for update in updates),
                steps=sum(update.steps for update in updates),
                started_at=self._began,
                seconds=seconds,
                pushed_bytes=self._bytes[Kind.PUSH],
                pulled_bytes=self._bytes[Kind.PULL],
                weight_norm=weight_norm,
                delta_norm=delta_norm,
                loss=loss if math.isfinite(loss) else None,
                train_seconds=statistics.fmean(worker[Kind.TRAIN] for worker in spent.values()),
                transfer_seconds=statistics.fmean(
                    worker[Kind.PUSH] + worker[Kind.PULL] for worker in spent.values()
                ),
                merge_seconds=self._merge_seconds,
                recover_seconds=self._recover_seconds,
                slowest_rank=max(spent, key=lambda rank: sum(spent[rank].values())),
            )
        )
        self._bytes.clear()
        self._seconds.clear()
        self._merge_seconds = self._recover_seconds = 0.0

    def named(self, group: str, values: dict[str, float]) -> dict[str, float]:
        """Nodes are strangers, so a group has a limit of names. Those that it has are kept up beyond it."""
        known = self._metric_names[group]
        fresh = [name for name in values if name not in known]
        room = MAX_METRIC_NAMES - len(known)
        known.update(fresh[:room])
        if len(fresh) > room:
            self.warn(
                f"The run has over {MAX_METRIC_NAMES:,} {group}/ metrics, and further names get no curve. "
                "Use the same names every time."
            )
        return {f"{group}/{name}": value for name, value in values.items() if name in known}


def _mean_metrics(updates: list[Update]) -> dict[str, float]:
    """Weighted by samples, or else by steps, over the updates that have each name."""
    reports: dict[str, list[tuple[float, int]]] = defaultdict(list)
    for update in updates:
        for name, value in update.metrics.items():
            if update.samples or (update.steps and not math.isnan(value)):
                reports[name].append((value, update.samples or update.steps))
    totals = {name: sum(samples for _, samples in pairs) for name, pairs in reports.items()}
    return {
        name: sum(value * (samples / totals[name]) for value, samples in reports[name]) for name in reports
    }
