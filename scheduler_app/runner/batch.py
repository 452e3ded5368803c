"""What a run reported between two writes, and how it is stored."""

import math
import uuid
from dataclasses import dataclass, field
from typing import Any

from django.db.models import Max, Min, Q
from django.db.models.functions import Coalesce

from scheduler_app.engine.events import Kind
from scheduler_app.models import Event, Experiment, JobRun, Metric, MetricSummary, Node, Round
from scheduler_app.models.locks import lock
from scheduler_app.reports.figures import sketches, step_store
from scheduler_app.reports.run.headline_metric import LOSS
from scheduler_app.runner.worker_records import StoredWorker, WorkerChanges

Row = dict[str, Any]
SKETCHES_AT_ONCE = 10  # all of a run's metrics fall due together; the others wait for their next value


@dataclass
class Batch:
    rewind: tuple[int, int, int] | None = None  # comes before the batch's rounds
    events: list[Row] = field(default_factory=list)
    rounds: list[Row] = field(default_factory=list)
    metrics: list[Row] = field(default_factory=list)
    curves: list[step_store.Report] = field(default_factory=list)
    workers: list[tuple[StoredWorker, WorkerChanges]] = field(default_factory=list)
    run: Row = field(default_factory=dict)  # fields of the run itself
    key: uuid.UUID = field(default_factory=uuid.uuid4, compare=False)

    def write(self, run: JobRun) -> None:
        """Needs a transaction that holds the run's row."""
        if names := {changes.fields.get("node_name") for _, changes in self.workers} - {None}:
            # A node must not be deleted as a worker is pointed at it. The experiment is earlier in the order.
            lock(Experiment.objects.filter(pk=run.experiment_id))
            lock(Node.objects.filter(name__in=names))
        if self.rewind:
            _rewind(run, *self.rewind)
        for worker, changes in self.workers:
            worker.write(run, changes)
        Event.objects.bulk_create(
            Event(run_id=run.pk, seq=seq, **row)
            for seq, row in enumerate(self.events, start=run.last_seq + 1)
        )
        Round.objects.bulk_create(Round(run_id=run.pk, **row) for row in self.rounds)
        if self.metrics:
            _add_metrics(run, self.metrics)
        if self.curves:
            step_store.append(run, self.curves)

        state_before, saved_before = run.state, run.rounds_saved
        run.last_seq = run.last_seq + len(self.events)
        run.last_batch = self.key
        for name, value in self.run.items():
            setattr(run, name, value)
        if run.rounds_saved > saved_before:
            run.crashes = 0
        run.save(update_fields=["last_seq", "last_batch", "environment", "crashes", *self.run])
        if run.state != state_before:
            run.experiment.follow_runs()

    def committed(self) -> None:
        for worker, _ in self.workers:
            worker.committed()


def _add_metrics(run: JobRun, rows: list[Row]) -> None:
    metrics = [_metric(run, row) for row in rows]
    Metric.objects.bulk_create(
        metrics,
        update_conflicts=True,
        unique_fields=["run", "name", "round"],
        update_fields=["samples", "time", "value", "last", "lowest", "highest"],
    )
    if run.is_script:  # its updates lack what it logged after a round's last step
        for metric in (metric for metric in metrics if metric.name == LOSS):
            run.rounds.filter(number=metric.round).update(loss=metric.last)
    known = {summary.name: summary for summary in run.summaries.all()}
    for metric in metrics:
        if metric.name not in known:
            known[metric.name] = MetricSummary(run_id=run.pk, name=metric.name)
        summary = known[metric.name]
        summary.last = metric.last
        seen = [summary.lowest, summary.highest, metric.lowest, metric.highest]
        extremes = [value for value in seen if value is not None]
        summary.lowest = min(extremes, default=None)
        summary.highest = max(extremes, default=None)
    latest = {row["name"]: row["round"] for row in rows}
    changed = [known[name] for name in latest]
    due = [summary for summary in changed if sketches.is_due(summary, latest[summary.name])]
    for summary in due[:SKETCHES_AT_ONCE]:
        sketches.add_sketches(summary, latest[summary.name])
    for summary in changed:
        summary.pk = None
    MetricSummary.objects.bulk_create(
        changed,
        update_conflicts=True,
        unique_fields=["run", "name"],
        update_fields=["last", "lowest", "highest", "sketched"],
    )


def _metric(run: JobRun, row: Row) -> Metric:
    value = row["value"]
    figures = {name: _finite(row.get(name, value)) for name in ("last", "lowest", "highest")}
    return Metric(run_id=run.pk, **row | figures | {"value": None if math.isnan(value) else value})


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _rewind(run: JobRun, rounds: int, evaluated: int, steps: int) -> None:
    step_store.rewind(run, steps)
    run.rounds.filter(number__gte=rounds).delete()
    redone = Q(round__gte=rounds) | Q(round__gte=evaluated, kind=Kind.EVALUATE)
    run.events.filter(redone).exclude(kind=Kind.REWIND).update(superseded=True)
    removed, _ = run.metrics.filter(
        Q(round__gte=rounds) | Q(round__gte=evaluated, name__startswith="eval/")
    ).delete()
    if not removed:
        return
    for summary in run.summaries.all():
        history = run.metrics.filter(name=summary.name)
        latest = history.order_by("round").last()
        sketches.drop_sketches(summary, latest.round if latest else 0)
        if latest is None:
            summary.delete()
            continue
        figures = history.annotate(low=Coalesce("lowest", "value"), high=Coalesce("highest", "value"))
        finite = figures.filter(low__gt=-math.inf, high__lt=math.inf)
        summary.lowest, summary.highest = finite.aggregate(Min("low"), Max("high")).values()
        summary.last = _finite(latest.value) if latest.lowest is None else latest.last
        summary.save()
