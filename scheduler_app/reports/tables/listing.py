"""Filtering, sorting and paging of experiments and runs, in a constant number of queries."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from django.db.models import Case, Count, F, FilteredRelation, FloatField, Max, Min, Q, QuerySet, When
from django.db.models.lookups import GreaterThan
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from scheduler_app.errors import BadInput, reworded, suggestion
from scheduler_app.models import ENDED, Experiment, JobRun, MetricSummary, State
from scheduler_app.protocol.messages import Name
from scheduler_app.reports.run.metric_directions import suggests_higher
from scheduler_app.reports.tables.search import search
from scheduler_app.reports.tables.table import Paging

EVERY_ROW = 10**6  # as `per_page`
STATISTICS = ("last", "lowest", "highest")
CUT_SHORT = (State.FAILED, State.KILLED)  # their last values are not final
EXPERIMENT_ORDERS = {
    "id": "pk",
    "age": "-created_at",
    "user": "owner__username",
    "project": "project__name",
    "state": "state",
    "type": "run_count",
    "name": "name",
}
RUN_ORDERS = {"id": "number", "age": "-started_at", "state": "state", "progress": "rounds_done"}


class Listing(BaseModel):
    """Which rows a list shows, and in what order."""

    model_config = ConfigDict(frozen=True, str_strip_whitespace=True)

    project: Name = ""
    state: State | None = None
    user: Name = ""
    text: Name = ""  # words, each in the id, name, project, job, parameters, arguments or message
    ended: bool = True  # whether ended ones are shown; a `state` overrules it
    metric: Name = ""  # adds columns for its last, lowest and highest value
    better: Literal["", "higher", "lower"] = ""  # overrules the guess at which run of a set is best
    sort: Name = ""  # a column's `sort`, such as "age" or "-highest:eval/accuracy"
    page: int = Field(1, ge=1)
    per_page: int = Field(50, ge=1, le=EVERY_ROW)

    @field_validator("state", mode="before")
    @classmethod
    def _any_case(cls, state: Any) -> Any:
        return state.strip().upper() if isinstance(state, str) else state

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """From a query string or a command's options. Other keys and empty values are ignored."""
        chosen = {name: given.get(name) for name in cls.model_fields if given.get(name) not in (None, "")}
        try:
            return cls.model_validate(chosen)
        except ValidationError as error:
            fault = error.errors()[0]
            name = str(fault["loc"][0])
            advice = reworded(fault["msg"])
            raise BadInput(
                f"{name.replace('_', '-')} cannot be {fault['input']!r:.80}: {advice}.", name
            ) from None

    @property
    def is_filtered(self) -> bool:
        return bool(self.project or self.state or self.user or self.text)

    @property
    def selects_runs(self) -> bool:
        """Whether it may let only some runs of a set through."""
        return bool(self.state or self.text)

    def matching(self, runs: QuerySet[JobRun]) -> QuerySet[JobRun]:
        return search(runs.filter(state=self.state) if self.state else runs, self.text)

    def for_a_set(self) -> dict[str, Any]:
        """What a set's own table can take over from the list of experiments."""
        kept = {"state", "text", "metric", "better"}
        if self.sort.removeprefix("-").partition(":")[0] in (*RUN_ORDERS, *STATISTICS):
            kept.add("sort")
        return self.model_dump(include=kept, exclude_defaults=True)

    def shown_metric(self) -> str:
        """The stored name of the metric that is shown or sorted by, or ""."""
        return _stored_name(self.metric or self.sort.partition(":")[2])


def metric_names(experiment: Experiment | None = None) -> list[str]:
    summaries = MetricSummary.objects.filter(**({"run__experiment": experiment} if experiment else {}))
    return list(summaries.order_by("name").values_list("name", flat=True).distinct())


def find_experiments(listing: Listing) -> tuple[list[Experiment], Paging]:
    found = _unless_ended(Experiment.objects.all(), listing)
    if listing.selects_runs:
        found = found.filter(pk__in=listing.matching(JobRun.objects.all()).values("experiment"))
    if listing.project:
        found = found.filter(project__name=listing.project)
    if listing.user:
        found = found.filter(owner__username=listing.user)
    ids, paging = _page(found, listing, EXPERIMENT_ORDERS, newest_first=True)
    experiments = Experiment.objects.select_related("project", "owner").in_bulk(ids)
    return [experiments[pk] for pk in ids if pk in experiments], paging


def find_runs(experiment: Experiment, listing: Listing) -> tuple[list[JobRun], Paging]:
    found = listing.matching(_unless_ended(experiment.runs.all(), listing))
    ids, paging = _page(found, listing, RUN_ORDERS, newest_first=False)
    runs = JobRun.objects.in_bulk(ids)
    return [runs[pk] for pk in ids if pk in runs], paging


def with_figures(found: QuerySet[Any], metric: str, listing: Listing) -> QuerySet[Any]:
    """Gives each run or experiment the aliases of STATISTICS.

    A set's lowest and highest are those of all its runs that match, and its last is that of their best.
    """
    of_sets = found.model is Experiment
    if of_sets and listing.selects_runs:
        found = found.filter(runs__in=listing.matching(JobRun.objects.filter(experiment__in=found)))
    summaries = "runs__summaries" if of_sets else "summaries"
    summary = FilteredRelation(summaries, condition=Q(**{f"{summaries}__name": metric}))
    return (
        found.annotate(summary=summary)
        .values("pk")
        .alias(
            last=_best_last(metric, listing.better) if of_sets else Max("summary__last"),
            lowest=Min("summary__lowest"),
            highest=Max("summary__highest"),
        )
    )


def _best_last(metric: str, better: str) -> Case:
    """Goes by the same rules as `Ranking`, for many sets in one query."""
    usual = 1.0 if (better == "higher" if better else suggests_higher(metric)) else -1.0
    names = [] if better else [metric, metric.partition("/")[2]]
    by_setting = (
        When(settings__best=f"{name}:{direction}", then=sign)
        for name in names
        for direction, sign in (("max", 1.0), ("min", -1.0))
    )
    sign = Case(*by_setting, default=usual, output_field=FloatField())
    score = F("summary__last") * sign
    any_finished = GreaterThan(Count("runs", filter=Q(runs__state=State.FINISHED)), 0)
    not_cut_short = Q(runs__state__in=[state for state in State if state not in CUT_SHORT])
    return Case(
        When(any_finished, then=Max(score, filter=not_cut_short) * Max(sign)), default=Max(score) * Max(sign)
    )


def _unless_ended(found: QuerySet[Any], listing: Listing) -> QuerySet[Any]:
    return found if listing.ended or listing.state else found.exclude(state__in=ENDED)


def _page(
    found: QuerySet[Any], listing: Listing, orders: dict[str, str], *, newest_first: bool
) -> tuple[list[int], Paging]:
    unsorted = found
    descending = listing.sort.startswith("-")
    key, _, metric = listing.sort.removeprefix("-").partition(":")
    order = []
    if key in STATISTICS and metric:
        found = with_figures(found, _stored_name(metric), listing).annotate(figure=F(key))
        order = [_ordered("figure", descending)]
    elif key in orders and not metric:
        order = [_ordered(orders[key].removeprefix("-"), descending != orders[key].startswith("-"))]
    elif listing.sort:
        choices = ", ".join([*orders, *(f"{statistic}:METRIC" for statistic in STATISTICS)])
        raise BadInput(f"Cannot sort by {listing.sort}. Choose from {choices}.", "sort")
    ids = found.order_by(*order, "-pk" if newest_first else "number").values_list("pk", flat=True)
    # A search reads every row, so it does so only once.
    total = len(ids) if listing.text else unsorted.count()
    paging = Paging(listing.page, listing.per_page, total)
    paging = Paging(min(paging.number, paging.pages), paging.size, total)
    return list(ids[(paging.number - 1) * paging.size : paging.number * paging.size]), paging


def _ordered(field: str, descending: bool) -> Any:
    return F(field).desc(nulls_last=True) if descending else F(field).asc(nulls_last=True)


def _stored_name(metric: str) -> str:
    """`accuracy` stands for `eval/accuracy`, or else `train/accuracy`."""
    if not metric or metric.startswith(("eval/", "train/")):
        return metric
    for name in (f"eval/{metric}", f"train/{metric}"):
        if MetricSummary.objects.filter(name=name).exists():
            return name
    hint = suggestion(f"eval/{metric}", metric_names())
    raise BadInput(f"No run has a metric called {metric}.{hint}", "metric")
