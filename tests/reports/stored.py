"""Records with chosen figures, for reports whose arithmetic must come out exactly."""

from scheduler_app.models import Experiment, Job, JobRun, Project, Round
from scheduler_app.spec.settings import Settings

START = 1_700_000_000.0  # in the past, so that no test changes its meaning on some day
HOSTILE = "\x1b]0;title\x07\x1b[31m[bold]x[/bold][/nope]\x9b2J\u202e"
HARMLESS = "[bold]x[/bold][/nope]"


def store(*runs, name="job", project="default", owner=None, settings=None, **fields):
    """An experiment with a run for each mapping of fields, or with one run of `fields`."""
    spec = Settings(**settings or {}).model_dump()
    experiment = Experiment.objects.create(
        project=Project.objects.get_or_create(name=project)[0],
        job=Job.objects.get_or_create(name="tiny", digest="0" * 64, entry="tiny.py")[0],
        name=name,
        owner=owner,
        settings=spec,
        run_count=len(runs) or 1,
    )
    JobRun.objects.bulk_create(
        JobRun(experiment=experiment, number=number, settings=spec, **{"state": "FINISHED"} | fields | own)
        for number, own in enumerate(runs or [{}], start=1)
    )
    experiment.follow_runs()
    return experiment


def store_run(**options):
    return store(**options).runs.get()


def add_round(run, **figures):
    usual = {
        "number": run.rounds_done,
        "workers": 2,
        "survivors": 2,
        "samples": 100,
        "steps": 100,
        "started_at": START + run.rounds_done,
        "seconds": 1.0,
        "pushed_bytes": 1024,
        "pulled_bytes": 512,
        "weight_norm": 8.75,
        "delta_norm": 0.089,
        "loss": 2.21,
        "train_seconds": 0.9,
        "transfer_seconds": 0.05,
        "merge_seconds": 0.02,
        "recover_seconds": 0.0,
        "slowest_rank": 0,
    }
    Round.objects.create(run=run, **usual | figures)
    run.rounds_done += 1
    run.save()


def add_event(run, kind, at, data=None, **fields):
    run.last_seq += 1
    run.save()
    return run.events.create(seq=run.last_seq, kind=kind, time=START + at, data=data or {}, **fields)


def add_round_events(run, number, at, seconds, *, error="", **fields):
    """A round of two workers, of which the second dies half way if there is an `error`."""

    def add(kind, share, length=None, data=None, **own):
        duration = None if length is None else length * seconds
        add_event(run, kind, at + share * seconds, data, round=number, duration=duration, **fields, **own)

    survivors = [0] if error else [0, 1]
    add("round_start", 0, data={"workers": 2})
    for rank in (0, 1):
        add("push", 0.001, 0.001, rank=rank, bytes=2048)
    if error:
        add("train", 0.5, 0.499, rank=1, error=error)
    for rank in survivors:
        add("train", 0.998, 0.997, {"steps": 50, "loss": 0.5}, rank=rank)
        add("pull", 0.999, 0.001, rank=rank, bytes=2048)
    add("aggregate", 1, 0.001, {"workers": len(survivors), "weight_norm": 1.0, "delta_norm": 0.1})
    add("round_end", 1, 1, {"workers": 2, "survivors": len(survivors), "loss": 0.5})


def texts(table):
    names = [column.name for column in table.columns]
    return [dict(zip(names, (cell.text for cell in row.cells), strict=True)) for row in table.rows]
