"""Filtering, sorting and paging of experiments and runs, in a constant number of queries."""

import json
from collections.abc import Mapping
from typing import Any, Self

from django.db.models import F, FilteredRelation, Max, Min, Q, QuerySet
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from scheduler_app.engine.machines import Name
from scheduler_app.errors import BadInput, reworded, suggestion
from scheduler_app.models import ENDED, Experiment, JobRun, MetricSummary, State
from scheduler_app.models.runs import ID
from scheduler_app.reports.tables.table import Paging

EVERY_ROW = 10**6  # as `per_page`
STATISTICS = ("last", "lowest", "highest")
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
    text: Name = ""  # every word is in the id, name, project, job, parameters or message
    ended: bool = True  # whether ended ones are shown; a `state` overrules it
    metric: Name = ""  # adds columns for its last, lowest and highest value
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
            name, advice = str(fault["loc"][0]), reworded(fault["msg"])
            raise BadInput(
                f"{name.replace('_', '-')} cannot be {fault['input']!r:.80}: {advice}.", name
            ) from None

    @property
    def is_filtered(self) -> bool:
        return bool(self.project or self.state or self.user or self.text)

    def shown_metric(self) -> str:
        """The stored name of the metric that is shown or sorted by, or ""."""
        return _stored_name(self.metric or self.sort.partition(":")[2])


def metric_names(experiment: Experiment | None = None) -> list[str]:
    summaries = MetricSummary.objects.filter(**({"run__experiment": experiment} if experiment else {}))
    return list(summaries.order_by("name").values_list("name", flat=True).distinct())


def find_experiments(listing: Listing) -> tuple[list[Experiment], Paging]:
    found = _in_state(Experiment.objects.all(), listing)
    if listing.state == State.FAILED:  # a failed run does not fail its set, but is looked for here
        found = Experiment.objects.filter(
            pk__in=JobRun.objects.filter(state=State.FAILED).values("experiment")
        )
    if listing.project:
        found = found.filter(project__name=listing.project)
    if listing.user:
        found = found.filter(owner__username=listing.user)
    for word in listing.text.split()[:20]:
        named = Q(name__icontains=word) | Q(project__name__icontains=word) | Q(job__name__icontains=word)
        if match := ID.fullmatch(word):
            named |= Q(pk=match[1], run_count__gte=match[2] or 1) if int(match[2] or 1) else Q()
        found = found.filter(named | Q(pk__in=JobRun.objects.filter(_mentions(word)).values("experiment")))
    ids, paging = _page(found, listing, EXPERIMENT_ORDERS, "runs__summaries", newest_first=True)
    experiments = Experiment.objects.select_related("project", "owner").in_bulk(ids)
    return [experiments[pk] for pk in ids if pk in experiments], paging


def find_runs(experiment: Experiment, listing: Listing) -> tuple[list[JobRun], Paging]:
    found = _in_state(experiment.runs.all(), listing)
    for word in listing.text.split()[:20]:
        match = ID.fullmatch(word)
        is_named = Q(experiment=match[1], number=match[2]) if match and match[2] else Q()
        found = found.filter(_mentions(word) | is_named)
    ids, paging = _page(found, listing, RUN_ORDERS, "summaries", newest_first=False)
    runs = JobRun.objects.in_bulk(ids)
    return [runs[pk] for pk in ids if pk in runs], paging


def _in_state(found: QuerySet[Any], listing: Listing) -> QuerySet[Any]:
    if listing.state:
        return found.filter(state=listing.state)
    return found if listing.ended else found.exclude(state__in=ENDED)


def _mentions(word: str) -> Q:
    name, equals, value = word.partition("=")
    if not equals:
        return Q(params__icontains=json.dumps(word)[1:-1]) | Q(message__icontains=word)
    # Parameters are shown as lr=0.1 and stored as {"lr": 0.1}.
    spellings = (f'"{name}": {value},', f'"{name}": {value}}}', f'"{name}": {json.dumps(value)}')
    return Q(*(("params__icontains", each) for each in spellings), _connector=Q.OR) | Q(
        message__icontains=word
    )


def _page(
    found: QuerySet[Any], listing: Listing, orders: dict[str, str], summaries: str, *, newest_first: bool
) -> tuple[list[int], Paging]:
    unsorted, descending = found, listing.sort.startswith("-")
    key, _, metric = listing.sort.removeprefix("-").partition(":")
    order = []
    if key in STATISTICS and metric:
        summary = FilteredRelation(summaries, condition=Q(**{f"{summaries}__name": _stored_name(metric)}))
        found = (
            found.annotate(summary=summary)
            .values("pk")
            .annotate(figure=over_runs(key, descending, "summary__"))
        )
        order = [_ordered("figure", descending)]
    elif key in orders and not metric:
        order = [_ordered(orders[key].removeprefix("-"), descending != orders[key].startswith("-"))]
    elif listing.sort:
        choices = ", ".join([*orders, *(f"{each}:METRIC" for each in STATISTICS)])
        raise BadInput(f"Cannot sort by {listing.sort}. Choose from {choices}.", "sort")
    ids = found.order_by(*order, "-pk" if newest_first else "number").values_list("pk", flat=True)
    # A search reads every row, so it does so only once.
    total = len(ids) if listing.text else unsorted.count()
    paging = Paging(listing.page, listing.per_page, total)
    paging = Paging(min(paging.number, paging.pages), paging.size, total)
    return list(ids[(paging.number - 1) * paging.size : paging.number * paging.size]), paging


def over_runs(statistic: str, descending: bool, path: str = "") -> Max | Min:
    """A set's lowest and highest are those of all its runs. Its last is that of the run that sorts first."""
    highest = statistic == "highest" or (statistic == "last" and descending)
    return (Max if highest else Min)(path + statistic)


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
