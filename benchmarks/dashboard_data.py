"""Made-up records for the dashboard's benchmark, of the shapes that real runs store."""

import itertools
import json
import math
import random
import time

from django.db import connection, transaction
from django.utils import timezone

from scheduler_app.models import Event, Experiment, JobRun, MetricSummary, Round, Worker
from scheduler_app.runner.batch import Batch
from tests.reports.figures.stored import add_series
from tests.reports.stored import START, store, store_run

SPIKE = 40.0
SET_SIZE = 50
LIVE_WORKERS = 16
METRICS = ("train/loss", "train/lr", "eval/loss", "eval/accuracy")


@transaction.atomic
def many_runs(count):
    """Half stand alone and half are in sets, which come last and so fill the first page. Returns a set."""
    chance = random.Random(count)

    def fields():
        params = {
            "hidden": chance.choice([64, 128, 256]),
            "lr": chance.choice([0.01, 0.05]),
            "data": "data/mnist",
        }
        return {
            "params": params,
            "result": {"accuracy": chance.random(), "loss": chance.random()},
            "rounds_done": 10,
        }

    first = store(**fields())
    shared = {"project": first.project, "job": first.job, "settings": first.settings, "state": "FINISHED"}
    sets = max(1, count // 2 // SET_SIZE)
    alone = Experiment.objects.bulk_create(
        Experiment(name=f"job {number}", **shared) for number in range(count - sets * SET_SIZE - 1)
    )
    JobRun.objects.bulk_create(
        JobRun(experiment=experiment, number=1, settings=experiment.settings, state="FINISHED", **fields())
        for experiment in alone
    )
    for _ in range(sets):
        last = store(*(fields() for _ in range(SET_SIZE)), settings={"sweep": {"hidden": [64, 128, 256]}})
    MetricSummary.objects.bulk_create(
        MetricSummary(run_id=run, name=name, last=chance.random(), lowest=0, highest=chance.random())
        for run in JobRun.objects.filter(experiment__gte=first).values_list("pk", flat=True)
        for name in METRICS
    )
    return last


@transaction.atomic
def long_run(rounds, *, workers, metrics, points=None):
    run = _with_workers(workers, rounds, "FINISHED")
    columns = ("kind", "time", "round", "rank", "duration", "bytes")
    events = (event for number in range(rounds) for event in _events(number, workers, START + number))
    rows = [
        (run.pk, seq, *(event.get(column) for column in columns), json.dumps(event.get("data", {})))
        for seq, event in enumerate(events, start=1)
    ]
    names = ", ".join(
        map(connection.ops.quote_name, ("run_id", "seq", *columns, "data", "error", "superseded"))
    )
    with connection.cursor() as cursor:
        cursor.executemany(
            f"INSERT INTO {Event._meta.db_table} ({names}) VALUES ({'%s, ' * 9}'', false)", rows
        )
    Round.objects.bulk_create(
        Round(run=run, **_round(number, workers, START + number)) for number in range(rounds)
    )

    chance, points = random.Random(0), points or rounds
    for name in [*METRICS, *(f"train/term{number}" for number in range(metrics))][:metrics]:
        values = [math.exp(-3 * number / points) + chance.random() / 10 for number in range(points)]
        values[points * 2 // 3] = SPIKE
        add_series(run, name, values)
    run.last_seq, run.rounds_done = len(rows), rounds
    run.save()
    return run


def live_run():
    return _with_workers(LIVE_WORKERS, 10**6, "RUNNING")


def write_live(run, count, rate):
    """Events happen evenly, and are stored every 100 ms by the runner's own code."""
    events = (event for number in itertools.count() for event in _events(number, LIVE_WORKERS, 0))
    began = time.time()
    while run.last_seq < count:
        time.sleep(0.1)
        due = range(run.last_seq, min(count, int((time.time() - began) * rate)))
        batch = Batch(events=[next(events) | {"time": began + seq / rate} for seq in due])
        for ended in (event for event in batch.events if event["kind"] == "round_end"):
            number, when = ended["round"], ended["time"]
            batch.rounds.append(_round(number, LIVE_WORKERS, when))
            point = {"round": number, "samples": number, "time": when, "value": 1 / (number + 1)}
            batch.metrics += [point | {"name": name} for name in METRICS]
            batch.run["rounds_done"] = number + 1
        with transaction.atomic():
            batch.write(run)


def _with_workers(workers, rounds, state):
    settings = {"nodes": workers, "rounds": rounds}
    run = store_run(settings=settings, state=state, attempt=1, started_at=timezone.now())
    Worker.objects.bulk_create(Worker(run=run, rank=rank, state=state) for rank in range(workers))
    return run


def _events(number, workers, at):
    def event(kind, after, **fields):
        return {"kind": kind, "time": at + after, "round": number, **fields}

    yield event("round_start", 0, data={"workers": workers})
    trained = {"steps": 50, "samples": 1600, "loss": 0.41237, "output": "step 50 of 50"}
    for kind, after, fields in (
        ("push", 0.05, {"duration": 0.05, "bytes": 407080}),
        ("train", 0.9, {"duration": 0.85, "data": trained}),
        ("pull", 0.95, {"duration": 0.05, "bytes": 407080}),
    ):
        yield from (event(kind, after, rank=rank, **fields) for rank in range(workers))
    yield event(
        "aggregate", 0.99, duration=0.04, data={"workers": workers, "weight_norm": 11.2, "delta_norm": 0.3}
    )
    yield event(
        "round_end", 0.99, duration=0.99, data={"workers": workers, "survivors": workers, "loss": 0.4}
    )


def _round(number, workers, at):
    counts = {"number": number, "workers": workers, "survivors": workers, "samples": 1600, "steps": 50}
    sizes = {
        "pushed_bytes": 407080,
        "pulled_bytes": 407080,
        "weight_norm": 11.2,
        "delta_norm": 0.3,
        "loss": 0.4,
    }
    spent = {"train_seconds": 0.85, "transfer_seconds": 0.1, "merge_seconds": 0.04, "recover_seconds": 0}
    return counts | sizes | spent | {"started_at": at, "seconds": 0.99, "slowest_rank": number % workers}
