"""The results of our own runs."""

import math
import shlex
from collections.abc import Iterator
from statistics import fmean, median
from typing import Any

from django.db import transaction
from django.db.models import Exists, Min, OuterRef, QuerySet
from django.utils import timezone

from scheduler_app.backends.cloud.provider import RENTING_BACKEND
from scheduler_app.history.metrics import Measurement, evaluation_direction
from scheduler_app.history.recording import Entry, key_of, record
from scheduler_app.models import JobRun, State
from scheduler_app.models.history import Batch, Better, Case
from scheduler_app.models.locks import lock
from scheduler_app.reports.formats import one_line
from scheduler_app.spec.scripts import INAPPLICABLE
from scheduler_app.units import counted

MIB = 1 << 20
TIMING_ERROR = 0.01  # Any timing may be off by this many seconds.
# A median's standard error is this many median distances, divided by the root of the count.
MEDIAN_ERROR = 1.86

_BATCH = ("batch_size", "accumulate", "precision")
_ROUND = ("local_steps", "round_seconds", "strategy", "compress", "overlap")
_OUTER = ("outer_lr", "outer_momentum", "outer_warmup", "outer_rise", "outer_fall")
_SPEED = (*_BATCH, *_ROUND, "loader_workers", "compile", "backend", "cpus", "concurrency")
AFFECTING = {
    "speed": _SPEED,
    "memory": (*_BATCH, "compress", "loader_workers", "compile"),
    "max_batch": ("accumulate", "precision", "compile", "mem"),
    "cost": (*_SPEED, "rounds", "steps", "patience", "interruptible", "disk"),
    "eval": (*_BATCH, *_ROUND, *_OUTER, "rounds", "steps", "lr", "seed", "patience", "init_from", "data"),
}


def unrecorded() -> QuerySet[JobRun]:
    """The runs whose latest finish has no case yet. An extended run finishes again, in a later attempt."""
    cases = Case.objects.filter(run=OuterRef("pk"), attempt=OuterRef("attempt"))
    return JobRun.objects.filter(~Exists(cases), state=State.FINISHED, experiment__dry_run_of={})


def record_finished(runs: QuerySet[JobRun]) -> None:
    """Any process may call it at any time: a finish is recorded once, by whoever comes first."""
    for pk in list(runs.order_by("ended_at", "pk").values_list("pk", flat=True)):
        if run := unrecorded().select_related("experiment__job", "experiment__project").filter(pk=pk).first():
            measurements = list(measure(run))  # This reads many rows, so it runs before any lock is taken.
            with transaction.atomic():
                lock(JobRun.objects.filter(pk=pk))
                if unrecorded().filter(pk=pk, attempt=run.attempt).exists():
                    _record(run, measurements)


def _record(run: JobRun, measurements: list[Measurement]) -> None:
    experiment, job = run.experiment, run.job
    batch, _ = Batch.objects.get_or_create(
        key=key_of("experiment", experiment.pk),
        defaults={"experiment": experiment, "title": f"{one_line(experiment.name)} {experiment}"},
    )
    environment = {
        "commit": job.commit,
        "code": job.digest[:8],
        **{name: run.environment.get(name) for name in ("torch", "cuda", "cudnn", "python", "threads")},
        "image": run.spec.image if run.spec.backend == RENTING_BACKEND else None,
        "profile": run.spec.profile and "on",
        "find-max-batch": run.spec.find_max_batch and "on",
    }
    case = Case(
        key=key_of("run", run.pk, run.attempt),
        batch=batch,
        run=run,
        attempt=run.attempt,
        name=run.label,
        branch=job.branch,
        environment={name: one_line(str(value)) for name, value in environment.items() if value},
        measured_at=run.ended_at or timezone.now(),
    )
    # A job.py has no name but its folder's, so the one that it was given counts.
    subject = {
        "project": experiment.project.name,
        "job": experiment.name if job.entry == "job.py" else job.name,
        **_hardware(run),
    }
    record(batch, [Entry(case, subject, measurements)])


def _hardware(run: JobRun) -> dict[str, str]:
    """Describes the hardware by the last worker of each rank."""
    workers = run.workers.exclude(environment={}).filter(rank__lt=run.spec.nodes)
    environments = dict(workers.values_list("rank", "environment")).values()
    workers_on_gpus = sum(environment.get("device", "cpu") != "cpu" for environment in environments)
    gpus = workers_on_gpus * (run.spec.gpus or 1)
    devices = sorted({one_line(environment.get("device_name", "")) for environment in environments})
    machine = counted(run.spec.nodes, "node") + (f", {counted(gpus, 'GPU')}" if gpus else "")
    machine += f", {run.spec.processes} processes each" if run.spec.processes > 1 else ""
    return {"machine_type": machine, "device_type": " + ".join(devices)[:255]}


def measure(run: JobRun) -> Iterator[Measurement]:
    yield from _speed(run)
    yield from _resources(run)
    if (largest := run.environment.get("max_batch")) is not None:
        yield Measurement(
            "max_batch",
            largest or None,
            "count",
            Better.HIGHER,
            failure="" if largest else "Not even one sample fits.",
            settings=_settings(run, "max_batch"),
        )
    if run.cost_usd:
        yield Measurement("cost", run.cost_usd, "USD", Better.LOWER, settings=_settings(run, "cost"))
    for name, value in run.result.items():
        finite = not isinstance(value, str)  # NaN and the infinities are stored as text.
        yield Measurement(
            f"eval/{name}",
            value if finite else None,
            "",
            evaluation_direction(name, run.spec.best),
            failure="" if finite else f"evaluate returned {value}.",
            settings=_settings(run, "eval"),
        )


def _speed(run: JobRun) -> Iterator[Measurement]:
    """Takes the median round, so that a lost worker or one slow round is no regression."""
    timed = run.rounds.filter(seconds__gt=0).values_list("survivors", "samples", "seconds", named=True)
    rounds = list(timed)
    # The profiler traces the second round, which slows it.
    warm = rounds[2:] if run.spec.profile else rounds[1:]
    rounds = warm or rounds[-1:]
    rounds = [round for round in rounds if round.survivors >= run.spec.nodes] or rounds
    speeds = [round.samples / round.seconds for round in rounds]
    if not speeds or not (speed := median(speeds)):
        return
    scatter = MEDIAN_ERROR * median(abs(other - speed) for other in speeds) / speed / math.sqrt(len(speeds))
    uncertainty = max(scatter, TIMING_ERROR / sum(round.seconds for round in rounds))
    settings = _settings(run, "speed")
    yield Measurement("speed", speed, "samples/s", Better.HIGHER, uncertainty=uncertainty, settings=settings)


def _resources(run: JobRun) -> Iterator[Measurement]:
    """Only samples taken during training count: one from start-up would be a peak that no run can match."""
    began = run.rounds.aggregate(first=Min("started_at"))["first"]
    samples = run.samples.filter(time__gte=began).values_list("usage", flat=True) if began else None
    seen: dict[str, list[float]] = {"rss": [], "cpu": [], "gpu_memory": [], "gpu": []}
    for usage in samples.iterator() if samples is not None else ():
        gpu = (usage.get("gpus") or [{}])[0]
        held = gpu.get("process_memory") or gpu.get("memory_used")
        values = (usage.get("rss") or None, usage.get("cpu"), held, gpu.get("utilization"))
        for kept, value in zip(seen.values(), values, strict=True):
            if value is not None:
                kept.append(value)

    # The profiler and the search for the largest batch take memory of their own.
    settings = _settings(run, "memory")
    disturbed = run.spec.profile or run.spec.find_max_batch
    peaks = {"memory": "gpu_memory", "host_memory": "rss"} if seen["gpu_memory"] else {"memory": "rss"}
    if run.environment.get("device") == "cuda" and not seen["gpu_memory"]:
        peaks = {"host_memory": "rss"}
    for metric, source in peaks.items():
        if seen[source]:
            doubt = 0.1 if disturbed else 0.1 / len(seen[source])  # A few samples may well miss the peak.
            peak = max(seen[source]) / MIB
            yield Measurement(metric, peak, "MiB", Better.LOWER, uncertainty=doubt, settings=settings)
    for metric, source, scale in (("cpu_use", "cpu", 100), ("gpu_use", "gpu", 1)):
        if seen[source]:
            use = scale * fmean(seen[source])
            yield Measurement(
                metric, use, "%", Better.HIGHER, checked=False, settings=_settings(run, "speed")
            )


def _settings(run: JobRun, metric: str) -> dict[str, Any]:
    """The job's parameters, and those settings that affect the metric and have an effect in this run."""
    spec, experiment = run.spec, run.experiment
    values = dict(spec) | {
        "concurrency": min(spec.concurrency, experiment.run_count),
        "init_from": experiment.init_digest[:12],
        "data": ",".join(sorted(entry["digest"][:12] for entry in experiment.data)),
    }
    idle = {"local_steps"} if spec.round_seconds else set()
    idle |= set(INAPPLICABLE) if spec.is_script else set()
    idle |= {"rounds"} if spec.steps else set()
    idle |= {"overlap"} if spec.overlap == "off" else set()  # so that older runs stay in the series
    idle |= set(_OUTER) if spec.strategy == "average" else set()
    idle |= {name for name in ("concurrency", "accumulate") if values[name] == 1}
    chosen = {name: values[name] for name in AFFECTING[metric] if name not in idle}
    own = {parameter.name for parameter in run.job.outline.parameters} | set(spec.params)
    params = {name: value for name, value in run.params.items() if name in own}
    params |= {"args": shlex.join(spec.args)} if spec.args else {}
    return {name: value for name, value in chosen.items() if value or name in ("lr", "seed")} | params
