"""Runs in the shape of Ray Train's `TrainRunsResponse`, for tools that already read that."""

from collections import defaultdict
from datetime import datetime
from typing import Any

from django.db.models import Max

from scheduler_app.backends.ssh.line import SshLine
from scheduler_app.models import ENDED, JobRun, Reason, State, Worker
from scheduler_app.reports.run.processes import Process, processes_of
from scheduler_app.units import GIB

MAX_DETAIL = 50_000
MB = 1 << 20


def train_runs(*, offset: int = 0, limit: int = 100) -> dict[str, Any]:
    newest_first = JobRun.objects.order_by("-pk").select_related("experiment")
    runs = list(newest_first[offset : offset + limit])
    starts = Worker.objects.filter(run__in=runs).values("run", "rank").annotate(latest=Max("pk"))
    workers = defaultdict(list)
    for worker in Worker.objects.filter(pk__in=starts.values("latest")).select_related("node"):
        workers[worker.run_id].append(worker)
    return {"train_runs": [_run(run, workers[run.pk]) for run in runs]}


def _run(run: JobRun, workers: list[Worker]) -> dict[str, Any]:
    described = [_worker(run, process) for process in processes_of(run, workers)]
    return {
        "name": run.experiment.name,
        "id": run.label,
        "job_id": str(run.experiment_id),
        "controller_actor_id": f"{run.label}/{run.attempt}",
        "workers": described,
        "datasets": [],
        "run_status": _status(run),
        "status_detail": run.message[-MAX_DETAIL:],  # a traceback ends with what matters
        "start_time_ms": _milliseconds(run.started_at or run.experiment.created_at),
        "end_time_ms": _milliseconds(run.ended_at) if run.ended_at else None,
        "resources": [worker["resources"] for worker in described],
        "job_details": None,
    }


def _status(run: JobRun) -> str:
    if not run.ended:
        return "RUNNING"
    if run.state == State.FINISHED:
        return "FINISHED"
    return "ERRORED" if run.reason in (Reason.JOB_ERROR, Reason.DIVERGED) else "ABORTED"


def _worker(run: JobRun, process: Process) -> dict[str, Any]:
    """What Ray calls a worker is one process."""
    worker = process.worker
    pid = process.pid or 0
    count = run.spec.processes
    alive = not run.ended and worker.state not in ENDED
    usage = worker.usage | process.usage if alive and process.usage else {}
    cpus, mem = ((run.settings[name] or 0) / count for name in ("cpus", "mem"))
    asked = {"CPU": cpus, "GPU": len(process.gpus), "memory": mem * GIB}
    return {
        "actor_id": f"{run.label}.{worker.rank}" + (f"/{process.world_rank % count}" if count > 1 else ""),
        "world_rank": process.world_rank,
        "local_rank": process.local_rank,
        "node_rank": process.node_rank,
        "node_id": worker.node_name,
        "node_ip": _address(worker),
        "pid": pid,
        "gpu_ids": process.gpu_indices,
        "status": "ALIVE" if alive else "DEAD",
        "resources": {name: float(amount) for name, amount in asked.items() if amount},
        "processStats": _process_stats(usage),
        "gpus": [
            _gpu(gpu, pid) for gpu in worker.usage.get("gpus", []) if alive and gpu["uuid"] in process.gpus
        ],
    }


def _address(worker: Worker) -> str:
    if not worker.node:
        return ""
    return SshLine.parse(worker.node.ssh).host if worker.node.ssh else "127.0.0.1"


def _process_stats(usage: dict[str, Any]) -> dict[str, Any] | None:
    if usage.get("rss") is None:
        return None
    total = usage.get("memory_total")
    free = usage.get("memory_free")
    return {
        "cpuPercent": (usage.get("cpu") or 0.0) * 100,
        "mem": [total, free, round(100 * (1 - free / total))] if total and free is not None else None,
        "memoryInfo": {"rss": usage["rss"], "vms": usage.get("vms") or 0, "pfaults": None, "pageins": None},
    }


def _gpu(gpu: dict[str, Any], pid: int) -> dict[str, Any]:
    """Ray's schema has no place for an unknown amount of memory, so that is 0."""
    return {
        "uuid": gpu["uuid"],
        "index": gpu["index"],
        "name": gpu["name"],
        "utilizationGpu": gpu.get("utilization"),
        "memoryUsed": (gpu.get("memory_used") or 0) / MB,
        "memoryTotal": (gpu.get("memory_total") or 0) / MB,
        "processInfo": {"pid": pid, "gpuMemoryUsage": (gpu.get("process_memory") or 0) // MB},
    }


def _milliseconds(when: datetime) -> int:
    return round(when.timestamp() * 1000)
