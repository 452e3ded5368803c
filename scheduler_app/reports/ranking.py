"""Which runs of a set did best."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from django.db.models import QuerySet

from scheduler_app.models import Experiment, JobRun, MetricSummary, State
from scheduler_app.reports.directions import LOWER_IS_BETTER
from scheduler_app.reports.tables import metric_names
from scheduler_app.spec.settings import watched_by


@dataclass(frozen=True)
class Ranking:
    experiment: Experiment
    metric: str
    statistic: str  # last, lowest or highest
    descending: bool

    @classmethod
    def of(cls, experiment: Experiment, metric: str = "") -> Self:
        """By `metric`, or else by the one that `best` names, the first evaluation or the loss."""
        figures = [
            name.removeprefix("eval/") for name in metric_names(experiment) if name.startswith("eval/")
        ]
        watched, highest = watched_by(experiment.settings["best"], figures)
        metric = metric or (f"eval/{watched or figures[0]}" if watched or figures else "train/loss")
        if metric == f"eval/{watched}":  # that model was kept, so its figure counts and not the last
            return cls(experiment, metric, "highest" if highest else "lowest", highest)
        return cls(experiment, metric, "last", not LOWER_IS_BETTER.search(metric))

    def __str__(self) -> str:
        final = " final" if self.statistic == "last" else ""
        return f"{'highest' if self.descending else 'lowest'}{final} {self.metric}"

    def top(self, count: int) -> list[tuple[JobRun, float]]:
        summaries: QuerySet[MetricSummary] = MetricSummary.objects.filter(
            run__experiment=self.experiment, name=self.metric, **{f"{self.statistic}__isnull": False}
        )
        if self.statistic == "last" and self.experiment.runs.filter(state=State.FINISHED).exists():
            summaries = summaries.exclude(run__state__in=(State.FAILED, State.KILLED))  # theirs is not final
        order = f"-{self.statistic}" if self.descending else self.statistic
        scores = dict(summaries.order_by(order, "run_id").values_list("run_id", self.statistic)[:count])
        runs = JobRun.objects.in_bulk(scores)
        return [(runs[pk], score) for pk, score in scores.items() if pk in runs]

    @cached_property
    def best(self) -> tuple[JobRun, float] | None:
        return next(iter(self.top(1)), None)
