import hashlib
import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import IO, Any

from django.contrib.auth.models import User

from scheduler_app.actions import datasets, renting, secrets, store
from scheduler_app.actions.exports import export_model
from scheduler_app.backends import seating
from scheduler_app.backends.cloud.provider import RENTING_BACKEND
from scheduler_app.backends.ray.address import checked_address
from scheduler_app.engine.events import Kind
from scheduler_app.errors import BadInput, NodeError
from scheduler_app.models import Coordinator, Experiment, Job, JobRun, Project
from scheduler_app.models.runs import ID
from scheduler_app.spec.plan import dry_run_of, make_plan
from scheduler_app.spec.selftest import plan_of_checks
from scheduler_app.spec.settings import Settings
from scheduler_app.spec.sources import check_weights, opened_weights
from scheduler_app.spec.stored import to_stored
from scheduler_app.spec.survey import OnTask, unseen

RUNS_AT_ONCE = 250
NO_SCHEDULER = "Waiting for a scheduler. Start one with `serve`."


@dataclass(frozen=True)
class Sent:
    """What a submission brought from another machine, besides its job and settings."""

    key: str = ""  # The same submission with the same key starts one experiment.
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    weights: IO[bytes] | None = None  # the file that init-from names there


def submit(
    job: Job,
    given: Mapping[str, Any],
    *,
    user: User | None = None,
    coordinator: Coordinator | None = None,
    dry_run: bool = False,
    checks: Mapping[str, Mapping[str, Any]] = {},
    shown_hourly: float | None = None,
    sent: Sent = Sent(),
    on_task: OnTask = unseen,
    together: Callable[[Experiment], None] = lambda experiment: None,
) -> Experiment:
    """Stores an experiment, or raises BadInput having stored nothing.

    `user` is whoever asked over the web; without one the request may name files on this machine.
    With a `coordinator` the runs are that process's own; otherwise they are queued for a scheduler.
    A `dry_run` is refused for whatever the real one would be.
    `checks` make it a self-test, with one run for the settings of each. That is stored as a dry run is.
    `shown_hourly` is the price of renting that the user saw, if any, and binds all that is rented for it.
    `on_task` is told how far the hashing of `data` has come.
    `together` runs inside the transaction that stores it.
    """
    fingerprint = sent.key and _fingerprint(sent.key, user and user.pk, job.pk, given, dry_run)
    if earlier := _submitted_before(fingerprint):
        return earlier
    plan = make_plan(job.outline, datasets.named(job, given, files=user is None))
    plan = plan_of_checks(job.outline, checks) if checks else plan
    settings = plan.settings
    secrets.check(settings, sent.secrets)
    if coordinator or user:  # of a detached run, only the scheduler that takes it can tell
        secrets.secrets_for(settings, queued=coordinator is None, sent=sent.secrets)
    largest = max((run.settings for run in plan.runs), key=lambda planned: planned.nodes)
    seating.check_possible(largest)
    if coordinator or user:
        kept = [] if checks else renting.kept_for(user)
        renting.check_possible(job, [run.settings for run in plan.runs], shown_hourly, kept)
        _check_cluster(settings)
    warnings = plan.warnings + renting.warnings_for(job, plan.runs[0].settings, is_local_user=user is None)
    data = datasets.record(job, settings, on_task)
    name = settings.name or job.title
    stands_for: dict[str, Any] = {"checks": list(checks)} if checks else {}
    if dry_run:
        stands_for = {"settings": to_stored(plan.runs[0].settings.model_dump()), "runs": len(plan.runs)}
        name = f"{name} (dry run)"
        plan = dry_run_of(plan)

    with _storing(settings.init_from, sent.weights, files=user is None) as init_digest:
        if earlier := _submitted_before(fingerprint):  # by a try that was still under way
            return earlier
        if not Job.objects.filter(pk=job.pk).exists():
            raise BadInput("The job was removed meanwhile. Submit it again.", "job")
        experiment = Experiment.objects.create(
            project=Project.objects.get_or_create(name=settings.project)[0],
            job=job,
            name=name,
            owner=user,
            submitter=user.pk if user else None,
            fingerprint=fingerprint,
            settings=plan.settings.model_dump(),
            dry_run_of=stands_for,
            init_digest=init_digest,
            data=data,
            run_count=len(plan.runs),
            shown_hourly=shown_hourly if settings.backend == RENTING_BACKEND else None,
        )
        message = first_message(coordinator)
        runs = (
            JobRun(
                experiment=experiment,
                number=number,
                settings=run.settings.model_dump(),
                params=run.params,
                queued=coordinator is None,
                owner=coordinator,
                message=message,
            )
            for number, run in enumerate(plan.runs, start=1)
        )
        # PostgreSQL ends a transaction that falls silent, as this would while it prepared them all.
        while some := list(islice(runs, RUNS_AT_ONCE)):
            JobRun.objects.bulk_create(some)
        for text in warnings + _replay_warnings(job, settings):
            experiment.runs.get(number=1).append_event(Kind.NOTE, text=text, warning=True)
        together(experiment)
        secrets.keep(experiment, sent.secrets)
    return experiment


def warnings_of(experiment: Experiment) -> list[str]:
    """What `submit` warned of. The log of the first run begins with it."""
    notes = experiment.runs.get(number=1).events.filter(kind=Kind.NOTE).order_by("seq")
    return [data["text"] for data in notes.values_list("data", flat=True) if data.get("warning")]


def first_message(coordinator: Coordinator | None) -> str:
    return "" if coordinator or Coordinator.scheduler_is_up() else NO_SCHEDULER


def _fingerprint(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _submitted_before(fingerprint: str) -> Experiment | None:
    return Experiment.objects.filter(fingerprint=fingerprint).first() if fingerprint else None


def _replay_warnings(job: Job, settings: Settings) -> list[str]:
    source = (
        JobRun.find(settings.init_from)
        if ID.fullmatch(settings.init_from or "") and settings.init_from
        else None
    )
    if not (source and source.experiment.job.name == job.name and source.settings["seed"] == settings.seed):
        return []
    advice = "Set another seed, or use `resume` to go on from its place in the data."
    return [
        f"This run has the seed of run {source}, so it trains on the same samples in the same order. {advice}"
    ]


def _check_cluster(settings: Settings) -> None:
    if settings.backend == "ray":
        try:
            checked_address()
        except NodeError as error:
            raise BadInput(str(error), "backend") from None


@contextmanager
def _storing(source: str | None, sent: IO[bytes] | None, *, files: bool) -> Iterator[str]:
    """A transaction that holds the store, with the starting weights in it. Gives their digest, or ""."""
    if sent and (not source or ID.fullmatch(source)):
        raise BadInput(
            "Weights were sent, but init-from names no file. Give it the file's name.", "init_from"
        )
    if not source:
        with store.locked():
            yield ""
        return
    with store.draft() as draft:
        if ID.fullmatch(source):
            try:
                export_model(JobRun.find(source), draft)
            except BadInput as error:
                raise BadInput(f"init-from: {error}", "init_from", advice=error.advice) from None
        elif sent or files:
            with sent or opened_weights(source) as weights, draft.open("wb") as copy:
                shutil.copyfileobj(weights, copy)
            check_weights(draft, source)
        else:
            raise BadInput("Over the web, init-from takes the id of a run, such as 7.2.", "init_from")
        with store.keeping(draft) as digest:
            yield digest
