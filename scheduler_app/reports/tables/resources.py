"""What live workers are using now."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from django.db.models import QuerySet

from scheduler_app.models import LIVE, JobRun, State, Worker
from scheduler_app.reports.formats import UNKNOWN, gib, number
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
)
from scheduler_app.units import GIB

MONITOR_COLUMNS = [
    Column("ID"),
    Column("PROJECT", wide=True, minor=True),
    Column("STATE"),
    *(Column(name, numeric=True) for name in ("CPU", "MEM", "GPU", "GPU MEM")),
]
GPU_COLUMNS = [
    Column("ID"),
    Column("NAME", wide=True),
    *(Column(name, numeric=True) for name in ("UTIL", "MEM", "POWER", "TEMP")),
    Column("BUS ID"),
]


def monitor_table(runs: QuerySet[JobRun] | None = None) -> Table:
    """A row for each live run of `runs` (all, by default), with its workers under it."""
    rows = []
    for run, workers in _live(runs).items():
        project = text_cell(run.experiment.project.name)
        rows.append(Row([id_cell(run.label), project, state_cell(run.state), *_usage(run, workers)]))
        rows += hung(
            [
                [_worker_id(run, worker), BLANK, state_cell(worker.state), *_usage(run, [worker])]
                for worker in workers
            ]
        )
    return Table(MONITOR_COLUMNS, rows, _not_running(runs))


def gpus_table(runs: QuerySet[JobRun] | None = None) -> Table:
    live = _live(runs)
    rows = [
        Row([_worker_id(run, worker), *_gpu_cells(gpu)])
        for run, workers in live.items()
        for worker in workers
        for gpu in worker.usage.get("gpus", [])
    ]
    if not live:
        empty = _not_running(runs)
    elif any(worker.gpus for workers in live.values() for worker in workers):
        empty = "No GPU figures yet: nvidia-smi has not answered."
    elif any(run.state != State.RUNNING and run.settings["gpus"] != 0 for run in live):
        empty = "No GPU figures yet: the workers are starting."
    else:
        empty = f"Run {next(iter(live))} uses no GPU." if len(live) == 1 else "These runs use no GPU."
    return Table(GPU_COLUMNS, rows, empty)


def _live(runs: QuerySet[JobRun] | None) -> dict[JobRun, list[Worker]]:
    live = (JobRun.objects.all() if runs is None else runs).filter(state__in=LIVE)
    workers = defaultdict(list)
    for worker in Worker.objects.filter(run__in=live, state__in=LIVE):
        workers[worker.run_id].append(worker)
    return {run: workers[run.pk] for run in live.select_related("experiment__project")}


def _not_running(runs: QuerySet[JobRun] | None) -> str:
    named = [] if runs is None else list(runs[:2])
    return (
        f"Run {named[0]} is not running: it is {named[0].state}."
        if len(named) == 1
        else "Nothing is running."
    )


def _worker_id(run: JobRun, worker: Worker) -> Cell:
    return id_cell(f"{run.label}.{worker.rank}", run.label)


def _usage(run: JobRun, workers: list[Worker]) -> list[Cell]:
    usages = [worker.usage for worker in workers]
    # Workers on one node each report the whole of it.
    nodes = {worker.node_name or worker.pk: worker.usage for worker in workers if worker.usage}.values()
    gpus = [gpu for usage in usages for gpu in usage.get("gpus", [])]
    cpus, mem = ((run.settings[name] or 0) * len(workers) or None for name in ("cpus", "mem"))
    percent = total(gpus, "utilization")
    given = sum(len(worker.gpus) for worker in workers)
    busy = percent and percent / 100
    return [
        _of_request(total(usages, "cpu"), total(nodes, "cpus"), cpus, cores),
        _of_request(total(usages, "rss"), total(nodes, "memory_total"), mem and mem * GIB, gib),
        Cell(f"{cores(busy)}/{given}" if given else UNKNOWN, busy, extra={"{} TOTAL": given}),
        ratio(total(gpus, "memory_used"), total(gpus, "memory_total"), gib),
    ]


def _of_request(
    used: float | None, available: float | None, requested: float | None, write: Callable[[Any], str]
) -> Cell:
    text = f"{write(used)}/{write(available)} |{write(requested)}"
    extra = {"{} TOTAL": available, "{} REQUESTED": requested}
    return Cell(UNKNOWN if used is available is requested is None else text, used, extra=extra)


def _gpu_cells(gpu: dict[str, Any]) -> list[Cell]:
    utilization = gpu.get("utilization")
    temperature = gpu.get("temperature")
    return [
        text_cell(gpu["name"]),
        Cell(UNKNOWN if utilization is None else f"{utilization:.0f}%", utilization),
        ratio(gpu.get("memory_used"), gpu.get("memory_total"), gib),
        ratio(gpu.get("power"), gpu.get("power_limit"), lambda watts: number(watts and round(watts)), "W"),
        Cell(UNKNOWN if temperature is None else f"{temperature:.0f}°C", temperature),
        text_cell(gpu.get("bus_id")),
    ]


def total(samples: Iterable[dict[str, Any]], key: str) -> float | None:
    known = [sample[key] for sample in samples if sample.get(key) is not None]
    return sum(known) if known else None


def cores(count: float | None) -> str:
    return UNKNOWN if count is None else f"{count:.1f}"


def ratio(used: float | None, whole: float | None, write: Callable[[Any], str], unit: str = "") -> Cell:
    text = UNKNOWN if used is whole is None else f"{write(used)}/{write(whole)}{unit}"
    return Cell(text, used, extra={"{} TOTAL": whole})
