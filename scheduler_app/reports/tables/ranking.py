"""Which runs of a set did best."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

from django.db.models import Q

from scheduler_app.errors import suggestion
from scheduler_app.models import Experiment, JobRun, MetricSummary, State
from scheduler_app.reports.formats import number, pairs
from scheduler_app.reports.run.headline_metric import LOSS, headline_metric
from scheduler_app.reports.run.metric_directions import suggests_higher
from scheduler_app.reports.tables.listing import CUT_SHORT, metric_names
from scheduler_app.units import counted


class Scored(NamedTuple):
    run: JobRun
    value: float


@dataclass(frozen=True)
class Ranking:
    experiment: Experiment
    metric: str
    statistic: str  # last, lowest or highest
    descending: bool

    @classmethod
    def of(cls, experiment: Experiment, metric: str = "", better: str = "") -> Self:
        """By `metric`, or else by the one that `best` names, or the one whose name suggests it.

        `better` is "higher" or "lower", and overrules `best` and what the metric's name suggests.
        """
        return cls.among(metric_names(experiment), experiment, metric, better)

    @classmethod
    def among(cls, names: list[str], experiment: Experiment, metric: str = "", better: str = "") -> Self:
        """For a caller that has read the names of the experiment's metrics."""
        watched, highest = _watched(experiment, names)
        metric = metric or watched or headline_metric(names) or LOSS
        is_watched = metric == watched
        is_higher_by_default = highest if is_watched else suggests_higher(metric)
        descending = better == "higher" if better else is_higher_by_default
        if is_watched and descending == highest:  # that model was kept, so its figure counts and not the last
            return cls(experiment, metric, "highest" if highest else "lowest", highest)
        return cls(experiment, metric, "last", descending)

    @property
    def better(self) -> str:
        return "higher" if self.descending else "lower"

    def __str__(self) -> str:
        final = " final" if self.statistic == "last" else ""
        return f"{'highest' if self.descending else 'lowest'}{final} {self.metric}"

    def order(self, scores: Mapping[int, float | None], states: Mapping[int, str]) -> list[tuple[int, float]]:
        """The runs that count with their scores, the best first. All three go by the run's key."""
        only_final = self.statistic == "last" and State.FINISHED in states.values()
        kept = {
            key: score
            for key, score in sorted(scores.items())
            if score is not None and not (only_final and states.get(key) in CUT_SHORT)
        }
        keys = sorted(kept, key=lambda key: kept[key], reverse=self.descending)
        return [(key, kept[key]) for key in keys]

    def top(self, count: int) -> list[Scored]:
        summaries = MetricSummary.objects.filter(run__experiment=self.experiment, name=self.metric)
        scores = dict(summaries.values_list("run_id", self.statistic))
        states = dict(self.experiment.runs.values_list("pk", "state"))
        best = dict(self.order(scores, states)[:count])
        runs = JobRun.objects.in_bulk(best)
        return [Scored(runs[key], score) for key, score in best.items() if key in runs]

    def document(self, run: JobRun, value: float) -> dict[str, Any]:
        """Of the best run, for the API and the webhook."""
        rule = {"metric": self.metric, "statistic": self.statistic, "better": self.better}
        return {"run": run.label, "value": value} | rule

    @cached_property
    def best(self) -> Scored | None:
        return next(iter(self.top(1)), None)

    @property
    def best_round(self) -> int | None:
        """The round in which the best run had the value that it is ranked by."""
        if self.best is None:
            return None
        run, value = self.best
        points = run.metrics.filter(name=self.metric).order_by("round")
        rounds = points.values_list("round", flat=True)
        if self.statistic == "last":
            return rounds.last()
        return rounds.filter(Q(value=value) | Q(**{self.statistic: value})).first()

    @cached_property
    def left_out(self) -> str:
        """A sentence if runs that have a value do not count."""
        runs = self.experiment.runs
        if self.statistic != "last" or not runs.filter(state=State.FINISHED).exists():
            return ""
        count = runs.filter(state__in=CUT_SHORT, summaries__name=self.metric).count()
        verb = "is" if count == 1 else "are"
        return f"{counted(count, 'run')} that stopped or failed {verb} left out." if count else ""

    @cached_property
    def outcome(self) -> str:
        """What follows "Best by …" in a terminal and in messages. Empty if there is nothing to say."""
        if self.best:
            run, value = self.best
            text = f"run {run}, {number(value)} (round {self.best_round}), with {pairs(run.params)}"
            return f"{text}. {self.left_out}" if self.left_out else text
        names = metric_names(self.experiment)
        if self.experiment.settings["best"] and names and self.metric not in names:
            return f"none, since no run has that metric.{suggestion(self.metric, names)}"
        return ""


def _watched(experiment: Experiment, stored: list[str]) -> tuple[str, bool]:
    """The stored name of the metric that `best` names, and whether higher is better."""
    name, _, direction = (experiment.settings["best"] or "").rpartition(":")
    if not name:
        return "", False
    spellings = [f"eval/{name}", name]
    if experiment.settings["args"] is not None:  # a script need not log it as an evaluation
        spellings.insert(1, f"train/{name}")
    unlogged = name if name.startswith(("eval/", "train/")) else spellings[0]
    return next((spelling for spelling in spellings if spelling in stored), unlogged), direction == "max"
