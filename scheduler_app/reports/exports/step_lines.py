"""A run's curves by step as numbers, for the API and for CSV."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from scheduler_app.models import JobRun
from scheduler_app.reports.figures import step_store
from scheduler_app.reports.figures.series import series_of
from scheduler_app.reports.run.axes import Axes
from scheduler_app.reports.tables.table import csv_lines, csv_points


@dataclass(frozen=True)
class StepLine:
    rank: int | None  # None is for the whole run
    steps: list[int]
    values: list[float]


def line_names(run: JobRun) -> list[str]:
    by_round = run.metrics.order_by().values_list("name", flat=True).distinct()
    return sorted({*step_store.names(run), *by_round})


def lines_of(axes: Axes, name: str) -> list[StepLine]:
    """Each worker's, if they have their own, and last the run's."""
    lines = []
    for rank, spans in step_store.by_rank(step_store.read(axes.run, name)).items():
        steps, values = step_store.outline(spans)
        lines.append(StepLine(rank, steps.tolist(), values.tolist()))
    if series := series_of(axes, name, whole=True):
        lines.append(StepLine(None, series.steps.astype(int).tolist(), series.values.tolist()))
    return lines


def steps_csv(runs: Sequence[JobRun]) -> Iterator[str]:
    yield from csv_lines([("run", "name", "worker", "step", "value")])
    for run in runs:
        axes = Axes(run)
        for name in line_names(run):
            for line in lines_of(axes, name):
                worker = "all" if line.rank is None else line.rank
                yield csv_points((run.label, name, worker), line.steps, line.values)
