"""The list of experiments, and the runs of one set."""

from collections import defaultdict
from dataclasses import replace
from typing import Any
from urllib.parse import urlencode

from django.db.models import Count, F, QuerySet, Sum, Window
from django.db.models.functions import RowNumber

from scheduler_app.backends.cloud.budget import unconfirmed_usd
from scheduler_app.backends.cloud.provider import RENTING_BACKEND
from scheduler_app.models import ENDED, LIVE, Board, Experiment, JobRun, Rental, State
from scheduler_app.models.runs import Extent
from scheduler_app.reports.formats import age, moment, number, one_line, pairs
from scheduler_app.reports.money.costs import assumed_usd, experiment_cost
from scheduler_app.reports.run.results import (
    RUNS_PER_QUERY,
    logged_results,
    result_pairs,
    result_rounds,
    result_text,
)
from scheduler_app.reports.run.safekeeping import safekeeping_facts
from scheduler_app.reports.run.settings import arguments_of
from scheduler_app.reports.tables.listing import (
    EVERY_ROW,
    STATISTICS,
    Listing,
    find_experiments,
    find_runs,
    with_figures,
)
from scheduler_app.reports.tables.renting import cost_cell
from scheduler_app.reports.tables.table import (
    BLANK,
    Cell,
    Column,
    Row,
    Table,
    hung,
    id_cell,
    state_cell,
    text_cell,
    value_cell,
)

HUNG_RUNS = 8  # of each set; its own table has them all
OUTCOME = [Column("PARAMS", wide=True), Column("RESULT", wide=True)]
COST = [Column("COST", numeric=True)]
NO_MATCH = "Nothing matches these filters."


def experiments_table(
    listing: Listing, *, long: bool = False, users: bool = False, whole: bool = False
) -> Table:
    """`long` adds PARAMS and RESULT. With it, or with a filter on runs, a set's first runs hang under it.

    `whole` is for a file: it hangs all of them, and each repeats its experiment's name, project and user.
    """
    experiments, paging = find_experiments(listing)
    costs = _costs(
        [experiment for experiment in experiments if experiment.settings["backend"] == RENTING_BACKEND]
    )
    metric = listing.shown_metric()
    columns = [
        Column("ID", "id"),
        *([Column("USER", "user", minor=True)] if users else []),
        Column("PROJECT", "project", wide=True, minor=True),
        Column("STATE", "state"),
        Column("AGE", "age", numeric=True, minor=True),
        Column("TYPE", "type", minor=True),
        Column("NAME", "name", wide=True),
        Column("PROGRESS", numeric=True),
        *(COST if costs else []),
        *(OUTCOME if long else []),
        *_metric_columns(metric),
    ]
    sets = [experiment for experiment in experiments if experiment.is_set]
    runs, counts = _listed_runs(experiments, listing, most=EVERY_ROW if whole else HUNG_RUNS, long=long)
    of_runs: dict[int, list[dict[str, Cell]]] = defaultdict(list)
    for run, named in zip(runs, _cells_of(runs, listing, metric), strict=True):
        of_runs[run.experiment_id].append(named)
    ended = _ended_runs(sets)
    of_sets = _figures(
        Experiment.objects.filter(pk__in=[experiment.pk for experiment in sets]), listing, metric
    )

    def cells(named: dict[str, Cell]) -> list[Cell]:
        return [named.get(column.name, BLANK) for column in columns]

    rows = []
    for experiment in experiments:
        own = of_runs[experiment.pk]
        common = _experiment_cells(experiment)
        if not experiment.is_set:
            for named in own:
                params = _with_arguments(named["PARAMS"], arguments_of(experiment))
                rows.append(Row(cells(named | common | {"PARAMS": params})))
            continue
        summary = _set_cells(experiment, ended.get(experiment.pk, 0)) | of_sets.get(experiment.pk, {})
        rows.append(Row(cells(common | summary | costs.get(experiment.pk, {}))))
        if rest := counts.get(experiment.pk, 0) - len(own):
            query = urlencode(listing.for_a_set())
            own.append({"ID": Cell(f"{rest:,} more", id=str(experiment), query=query)})
        rows += hung([cells(common | values if whole else values) for values in own])
    empty = "No experiments yet." if listing.ended else "Nothing is running or waiting."
    return Table(columns, rows, NO_MATCH if listing.is_filtered else empty, paging)


def set_table(experiment: Experiment, listing: Listing) -> Table:
    runs, paging = find_runs(experiment, listing)
    metric = listing.shown_metric()
    columns = [
        Column("EXP ID", "id"),
        Column("STATE", "state"),
        Column("AGE", "age", numeric=True, minor=True),
        *OUTCOME,
        Column("PROGRESS", "progress", numeric=True),
        *(COST if experiment.settings["backend"] == RENTING_BACKEND else []),
        *_metric_columns(metric),
    ]
    named = (cells | {"EXP ID": cells["ID"]} for cells in _cells_of(runs, listing, metric))
    rows = [Row([cells.get(column.name, BLANK) for column in columns]) for cells in named]
    return Table(columns, rows, NO_MATCH, paging)


def set_heading(experiment: Experiment) -> dict[str, Cell]:
    """What stands above an experiment's table."""
    cells = _experiment_cells(experiment)
    return {
        "ID": cells["ID"],
        "Name": cells["NAME"],
        "Type": cells["TYPE"],
        "State": cells["STATE"],
        "Project": cells["PROJECT"],
        **_arguments_field(experiment),
        "Started": value_cell(experiment.started_at, moment),
        "Finished": value_cell(experiment.ended_at, moment),
        **({"Budget": text_cell(str(cost))} if (cost := experiment_cost(experiment)) else {}),
        "TensorBoard": text_cell(f"SERVING {url}" if (url := Board.url_of(experiment)) else "OFFLINE"),
    }


def run_heading(run: JobRun) -> dict[str, Cell]:
    cells = _run_cells(run)
    state = cells["STATE"]
    return set_heading(run.experiment) | {
        "ID": cells["ID"],
        "Type": cells["TYPE"],
        "State": replace(state, text=f"{state.text} ({run.reason})") if run.reason else state,
        "Started": value_cell(run.started_at, moment),
        "Finished": value_cell(run.ended_at, moment),
        f"{run.extent.unit.capitalize()}s": cells["PROGRESS"],
        **{title: text_cell(fact) for title, fact in safekeeping_facts(run).items()},
        **({"Attempts": value_cell(run.attempt, str)} if run.attempt > 1 else {}),
        **({"Cost": cells["COST"]} if run.cost_usd else {}),
        **_arguments_field(run),
        "Params": text_cell(cells["PARAMS"].text),
        "Result": text_cell(result_text(run)),
    }


def _arguments_field(subject: Experiment | JobRun) -> dict[str, Cell]:
    title = "Command" if subject.job.outline.is_command else "Arguments"
    return {title: text_cell(arguments)} if (arguments := arguments_of(subject)) else {}


def _experiment_cells(experiment: Experiment) -> dict[str, Cell]:
    return {
        "ID": id_cell(str(experiment)),
        "USER": text_cell(experiment.owner.get_username() if experiment.owner else None),
        "PROJECT": text_cell(experiment.project.name),
        "STATE": state_cell(experiment.state),
        "AGE": value_cell(experiment.created_at, age),
        "TYPE": text_cell("Set" if experiment.is_set else "Experiment"),
        "NAME": replace(text_cell(experiment.name), id=str(experiment)),
    }


def _set_cells(experiment: Experiment, ended: int) -> dict[str, Cell]:
    sweep = experiment.settings.get("sweep", {})
    swept = ", ".join(f"{one_line(name)}={_some(values)}" for name, values in sorted(sweep.items()))
    progress = _progress(Extent(ended, experiment.run_count, "run"))
    params = _with_arguments(Cell(swept, sweep), arguments_of(experiment))
    return {"PROGRESS": replace(progress, text=f"{progress.text} runs"), "PARAMS": params}


def _progress(extent: Extent) -> Cell:
    return Cell(
        extent.fraction, extent.done, extra={"{} TOTAL": extent.total or None, "{} UNIT": f"{extent.unit}s"}
    )


def _some(values: list[Any]) -> str:
    return f"[{', '.join(map(number, values if len(values) <= 4 else [*values[:2], '…', values[-1]]))}]"


def _listed_runs(
    experiments: list[Experiment], listing: Listing, *, most: int, long: bool
) -> tuple[list[JobRun], dict[int, int]]:
    """The first runs to show of each experiment, and how many there are to show."""
    if not listing.selects_runs:
        shown = [experiment for experiment in experiments if long or not experiment.is_set]
        runs = JobRun.objects.filter(experiment__in=shown, number__lte=most)
        return list(runs), {experiment.pk: experiment.run_count for experiment in shown}
    places = listing.matching(JobRun.objects.filter(experiment__in=experiments)).annotate(
        place=Window(RowNumber(), partition_by="experiment", order_by="number"),
        count=Window(Count("pk"), partition_by="experiment"),
    )
    firsts = list(places.filter(place__lte=most).values_list("pk", "experiment", "count"))
    found = JobRun.objects.in_bulk([pk for pk, _, _ in firsts])
    return [found[pk] for pk, _, _ in firsts if pk in found], {of: count for _, of, count in firsts}


def _cells_of(runs: list[JobRun], listing: Listing, metric: str) -> list[dict[str, Cell]]:
    rounds = result_rounds(runs)
    logged = logged_results(runs)
    figures: dict[int, dict[str, Cell]] = {}
    for first in range(0, len(runs), RUNS_PER_QUERY):
        keys = [run.pk for run in runs[first : first + RUNS_PER_QUERY]]
        figures |= _figures(JobRun.objects.filter(pk__in=keys), listing, metric)
    return [
        _run_cells(run)
        | {"RESULT": _result_cell(run, logged.get(run.pk, run.result), rounds.get(run.pk))}
        | figures.get(run.pk, {})
        for run in runs
    ]


def _result_cell(run: JobRun, result: dict[str, Any], round: int | None) -> Cell:
    """A finished run's result is from its last round. Any other leads with its round."""
    lead = "" if round is None or run.state == State.FINISHED else f"round {round}: "
    text = lead + result_pairs(result, run.settings["best"])
    return Cell(text, result, extra={"{}": pairs(result), "{} ROUND": round})


def _run_cells(run: JobRun) -> dict[str, Cell]:
    return {
        "ID": id_cell(run.label),
        "STATE": state_cell(run.state),
        "AGE": value_cell(run.started_at, age),
        "TYPE": text_cell("Experiment"),
        "PROGRESS": BLANK if run.is_unjoined else _progress(run.extent),
        "PARAMS": value_cell(run.params, pairs),
        "COST": _run_cost(run),
    }


def _with_arguments(params: Cell, arguments: str) -> Cell:
    if not arguments:
        return params
    text = f"{params.text}; {one_line(arguments)}" if params.value else one_line(arguments)
    return replace(params, text=text)


def _run_cost(run: JobRun) -> Cell:
    assumed = (
        assumed_usd(run=run) if run.state in LIVE and run.settings["backend"] == RENTING_BACKEND else 0.0
    )
    return cost_cell(run.cost_usd, assumed) if run.cost_usd or assumed else BLANK


def _costs(renting: list[Experiment]) -> dict[int, dict[str, Cell]]:
    sums = JobRun.objects.filter(experiment__in=renting).order_by().values_list("experiment")
    assumed: dict[int | None, float] = defaultdict(float)
    for rental in Rental.objects.open().filter(experiment__in=renting):
        assumed[rental.experiment_id] += unconfirmed_usd(rental)
    return {pk: {"COST": cost_cell(total, assumed[pk])} for pk, total in sums.annotate(Sum("cost_usd"))}


def _ended_runs(sets: list[Experiment]) -> dict[int, int]:
    runs = JobRun.objects.filter(experiment__in=sets, state__in=ENDED).order_by().values_list("experiment")
    return dict(runs.annotate(Count("pk")))


def _metric_columns(metric: str) -> list[Column]:
    if not metric:
        return []
    return [Column(statistic.upper(), f"{statistic}:{metric}", numeric=True) for statistic in STATISTICS]


def _figures(owners: QuerySet[Any], listing: Listing, metric: str) -> dict[int, dict[str, Cell]]:
    """The metric's cells for each run, or for each set."""
    if not metric:
        return {}
    rows = with_figures(owners.order_by(), metric, listing).values_list("pk", *map(F, STATISTICS))
    return {
        pk: {
            name.upper(): Cell(number(value), value, extra={"METRIC": metric})
            for name, value in zip(STATISTICS, values, strict=True)
        }
        for pk, *values in rows
    }
