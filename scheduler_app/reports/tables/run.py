"""The tables of one run: its workers, their processes, and its rounds."""

from collections.abc import Iterable, Sequence

from scheduler_app.models import LIVE, JobRun, Round, Worker
from scheduler_app.reports.formats import UNKNOWN, duration, gib, gist, moment, number, size
from scheduler_app.reports.run.processes import Process, processes_of
from scheduler_app.reports.tables.resources import cores
from scheduler_app.reports.tables.table import (
    BLANK,
    Cell,
    Column,
    Row,
    Table,
    id_cell,
    state_cell,
    text_cell,
    value_cell,
)

WORKER_COLUMNS = [
    *map(Column, ("JOB ID", "STATE", "STARTED", "FINISHED", "REASON")),
    Column("MESSAGE", wide=True),
    *(Column(name, numeric=True) for name in ("EXIT CODE", "GPU", "CPU", "MEM")),
]
PROCESS_COLUMNS = [
    *map(Column, ("JOB ID", "STATE", "NODE")),
    *(
        Column(name, numeric=True)
        for name in ("WORLD RANK", "LOCAL RANK", "NODE RANK", "PID", "GPU ID", "CPU", "MEM")
    ),
]
SUMMARY_COLUMNS = [
    Column("Round"),
    *(
        Column(name, numeric=True)
        for name in ("Workers", "Time", "Pushed", "Pulled", "|W|", "Δ norm", "Loss")
    ),
]


def workers_table(run: JobRun) -> Table:
    rows = [Row(_worker_cells(run, worker)) for worker in run.workers.all()]
    return Table(
        WORKER_COLUMNS, rows, "No worker was started." if run.ended else "No worker has started yet."
    )


def _worker_cells(run: JobRun, worker: Worker) -> list[Cell]:
    gpus = run.settings["gpus"]
    return [
        id_cell(f"{run.label}.{worker.rank}", run.label),
        state_cell(worker.state),
        value_cell(worker.started_at, moment),
        value_cell(worker.ended_at, moment),
        text_cell(worker.reason),
        Cell(gist(worker.message) or UNKNOWN, worker.message),
        value_cell(worker.exit_code, number),
        value_cell(len(worker.gpus) if gpus is None else gpus, number),
        value_cell(run.settings["cpus"], number),
        value_cell(run.settings["mem"], number),
    ]


def processes_table(run: JobRun) -> Table:
    """Has rows only where a worker is several processes."""
    workers = run.workers.select_related("node") if run.spec.processes > 1 else []
    return Table(
        PROCESS_COLUMNS, [Row(_process_cells(run, process)) for process in processes_of(run, workers)]
    )


def _process_cells(run: JobRun, process: Process) -> list[Cell]:
    worker = process.worker
    usage = process.usage if worker.state in LIVE else {}
    return [
        id_cell(f"{run.label}.{worker.rank}", run.label),
        state_cell(worker.state),
        text_cell(worker.node_name),
        *(value_cell(rank, str) for rank in (process.world_rank, process.local_rank, process.node_rank)),
        Cell(str(process.pid or UNKNOWN), process.pid),
        text_cell(",".join(map(str, process.gpu_indices))),
        value_cell(usage.get("cpu"), cores),
        value_cell(usage.get("rss"), gib),
    ]


def summary_table(run: JobRun, most: int | None = None) -> Table:
    """A row per round, or for `most` of them evenly spread, and then the total of all."""
    rounds = list(run.rounds.all())
    rows = [Row(_round_cells(round)) for round in _spread(rounds, most)]
    total = [
        Cell("total", "total"),
        BLANK,
        value_cell(sum(round.seconds for round in rounds), duration),
        value_cell(sum(round.pushed_bytes for round in rounds), size),
        value_cell(sum(round.pulled_bytes for round in rounds), size),
        *[BLANK] * 3,
    ]
    return Table(SUMMARY_COLUMNS, [*rows, Row(total)] if rows else [], "No round has been merged.")


def _spread(rounds: Sequence[Round], most: int | None) -> Iterable[Round]:
    if most is None or len(rounds) <= most:
        return rounds
    return (rounds[index * (len(rounds) - 1) // (most - 1)] for index in range(most))


def _round_cells(merged: Round) -> list[Cell]:
    lost = "FAILED" if merged.survivors < merged.workers else None
    return [
        value_cell(merged.number, str),
        Cell(
            f"{merged.survivors}/{merged.workers}",
            merged.survivors,
            state=lost,
            extra={"{} total": merged.workers},
        ),
        value_cell(merged.seconds, duration),
        value_cell(merged.pushed_bytes, size),
        value_cell(merged.pulled_bytes, size),
        value_cell(merged.weight_norm, number),
        value_cell(merged.delta_norm, number),
        value_cell(merged.loss, number),
    ]
