import os
import shutil
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from django.conf import settings as django_settings
from django.contrib.auth.models import User
from safetensors import SafetensorError, safe_open

from scheduler_app.actions import renting, store
from scheduler_app.actions.exports import export_model
from scheduler_app.backends import seating
from scheduler_app.backends.cloud.provider import RENTING_BACKEND
from scheduler_app.backends.ray.address import checked_address
from scheduler_app.engine.events import Kind
from scheduler_app.errors import BadInput, NodeError
from scheduler_app.models import Coordinator, Experiment, Job, JobRun, Project
from scheduler_app.models.runs import ID
from scheduler_app.spec.plan import dry_run_of, make_plan
from scheduler_app.spec.settings import Settings
from scheduler_app.spec.stored import to_stored

RUNS_AT_ONCE = 250
NO_SCHEDULER = "Waiting for a scheduler. Start one with `serve`."


def submit(
    job: Job,
    given: Mapping[str, Any],
    *,
    user: User | None = None,
    coordinator: Coordinator | None = None,
    dry_run: bool = False,
    shown_hourly: float | None = None,
    together: Callable[[Experiment], None] = lambda experiment: None,
) -> Experiment:
    """Stores an experiment, or raises BadInput having stored nothing.

    `user` is whoever asked over the web; without one the request may name files on this machine.
    With a `coordinator` the runs are that process's own; otherwise they are queued for a scheduler.
    A `dry_run` is refused for whatever the real one would be.
    `shown_hourly` is the price of renting that the user saw, if any, and binds all that is rented for it.
    `together` runs inside the transaction that stores it.
    """
    plan = make_plan(job.outline, given)
    settings = plan.settings
    if dry_run and settings.is_script:
        raise BadInput(
            "A dry run cannot shorten a script. Try it with its own flags for a few steps instead."
        )
    if coordinator or user:  # of a detached run, only the scheduler that takes it can tell
        secrets_for(settings, queued=coordinator is None)
    largest = max((run.settings for run in plan.runs), key=lambda each: each.nodes)
    seating.check_possible(largest)
    if coordinator or user:
        renting.check_possible(job, [run.settings for run in plan.runs], shown_hourly)
        _check_cluster(settings)
    warnings = plan.warnings + renting.warnings_for(job, plan.runs[0].settings, is_local_user=user is None)
    name, stands_for = settings.name or job.name, {}
    if dry_run:
        stands_for = {"settings": to_stored(plan.runs[0].settings.model_dump()), "runs": len(plan.runs)}
        name, plan = f"{name} (dry run)", dry_run_of(plan)

    with _storing(settings.init_from, files=user is None) as init_digest:
        if not Job.objects.filter(pk=job.pk).exists():
            raise BadInput("The job was removed meanwhile. Submit it again.", "job")
        experiment = Experiment.objects.create(
            project=Project.objects.get_or_create(name=settings.project)[0],
            job=job,
            name=name,
            owner=user,
            settings=plan.settings.model_dump(),
            dry_run_of=stands_for,
            init_digest=init_digest,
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
        for text in warnings:
            experiment.runs.get(number=1).append_event(Kind.NOTE, text=text, warning=True)
        together(experiment)
    return experiment


def warnings_of(experiment: Experiment) -> list[str]:
    """What `submit` warned of. The log of the first run begins with it."""
    notes = experiment.runs.get(number=1).events.filter(kind=Kind.NOTE).order_by("seq")
    return [data["text"] for data in notes.values_list("data", flat=True) if data.get("warning")]


def first_message(coordinator: Coordinator | None) -> str:
    return "" if coordinator or Coordinator.scheduler_is_up() else NO_SCHEDULER


def secrets_for(settings: Settings, *, queued: bool) -> dict[str, str]:
    """The values of the secrets that `env` names, from this process's environment."""
    for name in settings.secret_names:
        if queued and name not in django_settings.ROUNDHOUSE_ALLOWED_ENV:
            raise BadInput(f"The server may not pass {name}. Add it to its ROUNDHOUSE_ALLOWED_ENV.", "env")
        if name not in os.environ:
            where = "the server's environment" if queued else "this shell"
            raise BadInput(f"env names {name}, which is not set. Export it in {where}.", "env")
    return {name: os.environ[name] for name in settings.secret_names}


def _check_cluster(settings: Settings) -> None:
    if settings.backend == "ray":
        try:
            checked_address()
        except NodeError as error:
            raise BadInput(str(error), "backend") from None


@contextmanager
def _storing(source: str | None, *, files: bool) -> Iterator[str]:
    """A transaction that holds the store, with the starting weights in it. Gives their digest, or ""."""
    if not source:
        with store.locked():
            yield ""
        return
    with store.draft() as draft:
        if ID.fullmatch(source):
            try:
                export_model(JobRun.find(source), draft)
            except BadInput as error:
                raise BadInput(f"init-from: {error}", "init_from") from None
        elif not files:
            raise BadInput("Over the web, init-from takes the id of a run, such as 7.2.", "init_from")
        else:
            _copy_weights(source, draft)
        with store.keeping(draft) as digest:
            yield digest


def _copy_weights(source: str, target: Path) -> None:
    """Reads the header first, so that a wrong file is refused at once, whatever its size."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise BadInput(f"{source} is not a file. Name a .safetensors file.", "init_from")
        with path.open("rb"):  # safetensors would not say why it cannot be read
            safe_open(path, framework="numpy")
        shutil.copyfile(path, target)
    except OSError as error:
        raise BadInput(f"init-from cannot read {source}: {error.strerror or error}.", "init_from") from None
    except SafetensorError:
        advice = "Save the weights with safetensors.torch.save_model."
        raise BadInput(f"{source} is not a safetensors file. {advice}", "init_from") from None
