"""The list of experiments, and the runs of one set."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from django.db.models import Count, Sum

from scheduler_app.models import ENDED, Board, Experiment, JobRun, MetricSummary
from scheduler_app.reports.costs import experiment_cost
from scheduler_app.reports.formats import age, moment, number, one_line, pairs, usd
from scheduler_app.reports.results import result_text
from scheduler_app.reports.tables.listing import STATISTICS, Listing, find_experiments, find_runs, over_runs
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


def experiments_table(listing: Listing, *, long: bool = False, users: bool = False) -> Table:
    """`long` adds PARAMS and RESULT, and hangs each set's runs under it."""
    experiments, paging = find_experiments(listing)
    costs = _costs([each for each in experiments if each.settings["backend"] == "vast"])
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
    runs = defaultdict(list)
    for run in JobRun.objects.filter(experiment__in=experiments, number__lte=HUNG_RUNS if long else 1):
        runs[run.experiment_id].append(run)
    sets = [experiment for experiment in experiments if experiment.is_set]
    ended = _ended_runs(sets)
    of_runs = _figures(metric, listing, "run", [run for each in runs.values() for run in each])
    of_sets = _figures(metric, listing, "run__experiment", sets)

    def cells(named: dict[str, Cell]) -> list[Cell]:
        return [named.get(column.name, BLANK) for column in columns]

    rows = []
    for experiment in experiments:
        own = [_run_cells(run) | of_runs.get(run.pk, {}) for run in runs[experiment.pk]]
        if not experiment.is_set:
            rows += [Row(cells(each | _experiment_cells(experiment))) for each in own]
            continue
        summary = _set_cells(experiment, ended.get(experiment.pk, 0)) | of_sets.get(experiment.pk, {})
        summary |= costs.get(experiment.pk, {})
        rows.append(Row(cells(_experiment_cells(experiment) | summary)))
        if long and (rest := experiment.run_count - len(own)):
            own.append({"ID": Cell(f"{rest:,} more", id=str(experiment))})
        rows += hung([cells(each) for each in own]) if long else []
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
        *(COST if experiment.settings["backend"] == "vast" else []),
        *_metric_columns(metric),
    ]
    figures = _figures(metric, listing, "run", runs)
    named = (_run_cells(run) | {"EXP ID": id_cell(run.label)} | figures.get(run.pk, {}) for run in runs)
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
        "Rounds": cells["PROGRESS"],
        **({"Attempts": value_cell(run.attempt, str)} if run.attempt > 1 else {}),
        **({"Cost": cells["COST"]} if run.cost_usd else {}),
        "Params": text_cell(cells["PARAMS"].text),
        "Result": text_cell(result_text(run)),
    }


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
    return {"PROGRESS": Cell(f"{ended:,}/{experiment.run_count:,} runs", ended), "PARAMS": Cell(swept, sweep)}


def _some(values: list[Any]) -> str:
    return f"[{', '.join(map(number, values if len(values) <= 4 else [*values[:2], '…', values[-1]]))}]"


def _run_cells(run: JobRun) -> dict[str, Cell]:
    return {
        "ID": id_cell(run.label),
        "STATE": state_cell(run.state),
        "AGE": value_cell(run.started_at, age),
        "TYPE": text_cell("Experiment"),
        "PROGRESS": Cell(f"{run.rounds_done:,}/{run.settings['rounds']:,}", run.rounds_done),
        "PARAMS": value_cell(run.params, pairs),
        "RESULT": value_cell(run.result, pairs),
        "COST": value_cell(run.cost_usd, usd) if run.cost_usd else BLANK,
    }


def _costs(renting: list[Experiment]) -> dict[int, dict[str, Cell]]:
    sums = JobRun.objects.filter(experiment__in=renting).order_by().values_list("experiment")
    return {pk: {"COST": value_cell(total, usd)} for pk, total in sums.annotate(Sum("cost_usd"))}


def _ended_runs(sets: list[Experiment]) -> dict[int, int]:
    runs = JobRun.objects.filter(experiment__in=sets, state__in=ENDED).order_by().values_list("experiment")
    return dict(runs.annotate(Count("pk")))


def _metric_columns(metric: str) -> list[Column]:
    return [Column(each.upper(), f"{each}:{metric}", numeric=True) for each in STATISTICS] if metric else []


def _figures(
    metric: str, listing: Listing, of: str, owners: Sequence[JobRun | Experiment]
) -> dict[int, dict[str, Cell]]:
    """The metric's cells for each run, or for each set."""
    if not metric:
        return {}
    summaries = MetricSummary.objects.filter(name=metric, **{f"{of}__in": owners}).values_list(of)
    descending = listing.sort != f"last:{listing.sort.partition(':')[2]}"
    rows = summaries.annotate(**{f"any_{each}": over_runs(each, descending) for each in STATISTICS})
    figures = {owner.pk: [None] * len(STATISTICS) for owner in owners} | {pk: values for pk, *values in rows}
    return {
        pk: {name.upper(): value_cell(value, number) for name, value in zip(STATISTICS, values, strict=True)}
        for pk, values in figures.items()
    }
