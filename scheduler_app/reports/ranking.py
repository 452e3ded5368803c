"""Which runs of a set did best."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from django.db.models import QuerySet

from scheduler_app.models import Experiment, JobRun, MetricSummary, State
from scheduler_app.reports.directions import suggests_higher
from scheduler_app.reports.tables import metric_names
from scheduler_app.reports.tables.listing import CUT_SHORT
from scheduler_app.spec.settings import watched_by


@dataclass(frozen=True)
class Ranking:
    experiment: Experiment
    metric: str
    statistic: str  # last, lowest or highest
    descending: bool

    @classmethod
    def of(cls, experiment: Experiment, metric: str = "", better: str = "") -> Self:
        """By `metric`, or else by the one that `best` names, the first evaluation or the loss.

        `better` is "higher" or "lower", and overrules `best` and what the metric's name suggests.
        """
        figures = [
            name.removeprefix("eval/") for name in metric_names(experiment) if name.startswith("eval/")
        ]
        watched, highest = watched_by(experiment.settings["best"], figures)
        metric = metric or (f"eval/{watched or figures[0]}" if watched or figures else "train/loss")
        is_watched = metric == f"eval/{watched}"
        descending = better == "higher" if better else highest if is_watched else suggests_higher(metric)
        if is_watched and descending == highest:  # that model was kept, so its figure counts and not the last
            return cls(experiment, metric, "highest" if highest else "lowest", highest)
        return cls(experiment, metric, "last", descending)

    @property
    def better(self) -> str:
        return "higher" if self.descending else "lower"

    def __str__(self) -> str:
        final = " final" if self.statistic == "last" else ""
        return f"{'highest' if self.descending else 'lowest'}{final} {self.metric}"

    def top(self, count: int) -> list[tuple[JobRun, float]]:
        summaries: QuerySet[MetricSummary] = MetricSummary.objects.filter(
            run__experiment=self.experiment, name=self.metric, **{f"{self.statistic}__isnull": False}
        )
        if self.statistic == "last" and self.experiment.runs.filter(state=State.FINISHED).exists():
            summaries = summaries.exclude(run__state__in=CUT_SHORT)
        order = f"-{self.statistic}" if self.descending else self.statistic
        scores = dict(summaries.order_by(order, "run_id").values_list("run_id", self.statistic)[:count])
        runs = JobRun.objects.in_bulk(scores)
        return [(runs[pk], score) for pk, score in scores.items() if pk in runs]

    @cached_property
    def best(self) -> tuple[JobRun, float] | None:
        return next(iter(self.top(1)), None)

    @property
    def best_round(self) -> int | None:
        """The round in which the best run had the value that it is ranked by."""
        if self.best is None:
            return None
        run, value = self.best
        rounds = run.metrics.filter(name=self.metric).order_by("round").values_list("round", flat=True)
        return rounds.last() if self.statistic == "last" else rounds.filter(value=value).first()
