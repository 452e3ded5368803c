"""Stopping, resuming and deleting runs, and taking them from owners that are gone."""

import shlex
import shutil
from collections.abc import Mapping
from typing import Any

from asgiref.sync import async_to_sync
from django.db import transaction
from django.db.models import QuerySet

from scheduler_app.actions import extending, going_back, renting, secrets, store
from scheduler_app.actions.submission import first_message
from scheduler_app.backends import seating
from scheduler_app.backends.cloud.budget import check_not_spent
from scheduler_app.backends.cloud.provider import RENTING_BACKEND
from scheduler_app.backends.orphans import end_orphans, nodes_with_orphans
from scheduler_app.engine.events import Kind
from scheduler_app.errors import Advice, BadInput
from scheduler_app.models import ENDED, LIVE, Coordinator, Experiment, Job, JobRun, Node, Reason, State
from scheduler_app.models.locks import lock, lock_key
from scheduler_app.spec.methods import resolved
from scheduler_app.spec.plan import SWEEPABLE, make_plan
from scheduler_app.spec.settings import Settings, with_plain_names
from scheduler_app.units import counted

CHANGEABLE_ON_RESUME = ("rounds", "steps", "nodes", "lr", "params", "args", "budget", "max_price")
FIXED_FOR_A_SCRIPT = ("rounds", "steps")
STOPPED = "Stopped on request."
MAX_CRASHES = 3


def stop(runs: QuerySet[JobRun], why: str = STOPPED) -> int:
    """Waiting runs end at once; live ones checkpoint first. Returns how many had not ended."""
    release_abandoned()
    with transaction.atomic():
        unfinished = lock(runs.exclude(state__in=ENDED))
        for run in unfinished:
            if run.state in LIVE:
                run.stop_requested = True
                run.save(update_fields=["stop_requested"])
                if why != STOPPED:
                    run.append_event(Kind.NOTE, text=why, warning=True, stops_attempt=run.attempt)
            else:
                run.let_go(State.KILLED, why)
    for run in unfinished:
        if run.ended and run.attempt:
            _end_orphans(run.label, nodes_with_orphans(run), keeps_state=True)
    return len(unfinished)


def end_as_stopped(run: JobRun) -> None:
    """Its message is the cause that `stop` noted, if any."""
    note = run.events.filter(kind=Kind.NOTE, data__stops_attempt=run.attempt).first()
    run.let_go(State.KILLED, note.data["text"] if note else STOPPED)


def _end_orphans(label: str, nodes: list[Node], *, keeps_state: bool) -> None:
    if nodes:
        async_to_sync(end_orphans)(label, nodes, keeps_state=keeps_state, keeps_files=keeps_state)


def resume(
    runs: QuerySet[JobRun],
    changes: Mapping[str, Any],
    *,
    job: Job | None = None,
    coordinator: Coordinator | None = None,
    shown_hourly: float | None = None,
) -> list[JobRun]:
    """Queues those of `runs` that have rounds left, or gives them to `coordinator`.

    `changes` may also have a `round`, whose checkpoint the run then goes back to.
    `job` is mended code, whose model a worker compares with the checkpoint's before it trains.
    `shown_hourly` is for all of the experiment's machines, and replaces the price that was shown before.
    """
    changes = {name: value for name, value in with_plain_names(changes).items() if value is not None}
    if (round := going_back.round_from(changes.pop("round", None))) is not None and runs.count() > 1:
        raise BadInput(f"Only one run at a time goes back to a round. Name it, such as {runs[0]}.", "round")
    if fixed := sorted(changes.keys() - CHANGEABLE_ON_RESUME):
        raise BadInput(f"A resume cannot change {fixed[0]}. Start a new run with init-from.", fixed[0])
    if (first := runs.first()) and first.experiment.dry_run_of:
        advice = Advice("Start it again without --dry-run", "Press Run again")
        raise BadInput(f"Run {first} is a dry run, which cannot be continued. {advice}.", advice=advice)
    release_abandoned()
    if shown_hourly is not None or coordinator or renting.has_key():
        _check_renting(runs, changes, round, job, coordinator, shown_hourly)
    with transaction.atomic():
        resumed: list[JobRun] = []
        refusals: list[BadInput] = []
        if not (held := lock(runs)):
            raise BadInput("The experiment was deleted meanwhile.")
        [experiment] = lock(Experiment.objects.filter(pk=held[0].experiment_id))
        shared = {"budget": experiment.settings["budget"]}  # another run's resume may have changed it
        for run in held:
            going_back.as_it_was(run, round)
            run.mended_job = job or run.mended_job
            settings = changed_settings(run, shared | changes)
            params = run.params
            if job or changes.keys() & {"lr", "params", "args"}:
                settings, params = _replanned(run, settings, changes)
            if refusal := _why_not_resume(run, settings, coordinator, job):
                refusals.append(refusal)
                continue
            check_not_spent(experiment, settings)
            secrets.secrets_for(settings, queued=coordinator is None, sent=secrets.sent_with(experiment))
            seating.check_possible(settings)
            announce_rate_jump(run, settings, done=_saved(run))
            if round is not None:
                going_back.announce(run, round)
            _announce_mending(run, settings, job)
            if run.is_script:
                extending.prepare(run, settings)
            run.params = params
            run.settings = settings.model_dump()
            run.queued = coordinator is None
            run.let_go(State.PENDING, first_message(coordinator))
            run.owner = coordinator
            run.save(update_fields=["owner"])
            resumed.append(run)
        if not resumed:
            raise refusals[0]
        experiment.settings |= {name: resumed[0].settings[name] for name in changes.keys() - {"lr", "params"}}
        experiment.shown_hourly = shown_hourly if experiment.settings["backend"] == RENTING_BACKEND else None
        experiment.save(update_fields=["settings", "shown_hourly"])
    return resumed


def _check_renting(
    runs: QuerySet[JobRun],
    changes: dict[str, Any],
    round: int | None,
    job: Job | None,
    coordinator: Coordinator | None,
    shown_hourly: float | None,
) -> None:
    """It comes ahead of the resume's transaction, which must not wait for the provider."""
    going_on = {}
    for run in runs.filter(settings__backend=RENTING_BACKEND).select_related("experiment"):
        going_back.as_it_was(run, round)
        settings = changed_settings(run, {"budget": run.experiment.settings["budget"]} | changes)
        if not _why_not_resume(run, settings, coordinator, job):
            going_on[run] = settings
    if going_on:
        renting.check_change(going_on, shown_hourly, job=job)


def check_whole(experiment: Experiment, label: str) -> None:
    """Whoever asks to delete 7.2 must not lose 7.1 with it."""
    if "." in label and experiment.is_set:
        raise BadInput(f"{label} is one run of a set, and a set is deleted whole: delete {experiment}.")


def delete(experiment: Experiment) -> None:
    """Also removes its job and starting weights, unless another experiment has them."""
    digests = (experiment.job.digest, experiment.init_digest)
    secrets_file = secrets.file_of(experiment)
    release_abandoned()
    with store.locked():
        runs = lock(experiment.runs.all())
        if any(run.state in LIVE for run in runs):
            raise BadInput(f"Experiment {experiment} is still running. Stop it first.")
        cut_short = (run for run in runs if run.attempt and run.state != State.FINISHED)
        orphans = {run.label: nodes_with_orphans(run) for run in cut_short}
        lock(Experiment.objects.filter(pk=experiment.pk))
        lock(experiment.rentals.all())  # these and its history outlive it, and cease to point to it
        lock_key("history")
        experiment.delete()
        Job.objects.filter(pk=experiment.job_id, experiments=None, mended_runs=None).delete()
    secrets_file.unlink(missing_ok=True)
    for label, nodes in orphans.items():
        _end_orphans(label, nodes, keeps_state=False)
    for run in runs:
        shutil.rmtree(run.folder, ignore_errors=True)
    for digest in digests:
        store.drop_if_unused(digest)


def release_abandoned() -> None:
    """Every face calls this before it shows a state, so a run without an owner never shows as live."""
    for coordinator in Coordinator.objects.all():
        if coordinator.is_gone():
            _remove(coordinator)


@transaction.atomic
def _remove(seemingly_gone: Coordinator) -> None:
    """It may wake and claim a run meanwhile. A claim renews its lease, so that is checked again, last."""
    runs = lock(seemingly_gone.runs.all())
    lock(Experiment.objects.filter(pk__in={run.experiment_id for run in runs}))
    for coordinator in lock(Coordinator.objects.filter(pk=seemingly_gone.pk)):
        if coordinator.is_gone():
            _release_runs_of(coordinator)
            coordinator.delete()


def _release_runs_of(gone: Coordinator) -> None:
    """A run is blamed for the death only if it had the scheduler to itself, which runner.claims arranges."""
    runs = lock(gone.runs.all())
    for run in runs:
        run.crashes += run.queued
        if run.crashes >= MAX_CRASHES and len(runs) == 1 and not run.stop_requested:
            message = (
                f"Its scheduler died {run.crashes} times in a row before the run saved another round, the "
                "last time with no other run. That is often for lack of memory. Give the scheduler more, or "
                "train a smaller model, then resume the run."
            )
            run.let_go(State.FAILED, message, Reason.SYSTEM_ERROR)
        else:
            hand_back(run, f"Its coordinator ({gone}) is gone.")


def hand_back(run: JobRun, why: str) -> None:
    if run.stop_requested:
        end_as_stopped(run)
    elif run.queued:
        run.let_go(State.PENDING, f"{why} A scheduler will continue it.")
    else:
        run.let_go(State.FAILED, f"{why} Resume it to go on.", Reason.INTERRUPTED)


def _why_not_resume(
    run: JobRun, settings: Settings, coordinator: Coordinator | None, job: Job | None
) -> BadInput | None:
    if run.owner and not run.owner.lease_expired:
        return BadInput(f"Run {run} is {run.state} in {run.owner}. Stop it first.")
    if run.state == State.PENDING and not run.owner and not coordinator:
        return BadInput(f"Run {run} is already waiting in the queue.")
    finished = run.state == State.FINISHED
    if run.is_script:
        return extending.why_not_extend(run, settings, is_mended=bool(job)) if finished else None
    _, planned, unit = run.extent
    total = settings.steps or settings.rounds
    done = planned if finished and not run.spec.patience else _saved(run)
    higher = 2 * max(done, planned)
    example = Advice(f"such as --{unit}s {higher}", f"such as {higher} {unit}s")
    if total < done or (finished and total == done):
        text = f"Run {run} has done {counted(done, unit)}. To extend it give a higher total, {example}."
        return BadInput(text, advice=example)
    # Patience starts again only when the total changes, so with the same one it would finish at once.
    if finished and total == planned:
        return BadInput(
            f"Run {run} finished early, after {done} of {planned} {unit}s. To give it another chance, "
            f"give any total above {done} other than {planned}, {example}.",
            advice=example,
        )
    return None


def changed_settings(run: JobRun, changes: dict[str, Any]) -> Settings:
    if run.is_script and (name := min(changes.keys() & FIXED_FOR_A_SCRIPT, default=None)):
        advice = Advice(f"as in `resume {run} -- --epochs 20`", "in args")
        text = f"{name} cannot change for a script, which plans its own length. Give it that, {advice}."
        raise BadInput(text, name, advice=advice)
    if "args" in changes and not run.is_script:
        raise BadInput("Only a script takes args. Give a job's values with param.", "args")
    own, other = ("steps", "rounds") if run.extent.unit == "step" else ("rounds", "steps")
    if other in changes:
        raise BadInput(f"Run {run} is counted in {own}. Give its new total with --{own}.", other)
    settings = Settings.parse(run.settings | changes | {"min_nodes": 1})
    if run.is_script and settings.nodes != run.spec.nodes:
        extending.check_nodes_may_change(run)
    if settings.nodes < (least := run.spec.min_nodes):
        raise BadInput(
            f"Run {run} needs {least} workers (min-nodes). For fewer, train anew with --init-from {run}.",
            "nodes",
        )
    return resolved(settings.model_copy(update={"min_nodes": least}))


def _replanned(
    run: JobRun, settings: Settings, changes: Mapping[str, Any]
) -> tuple[Settings, dict[str, Any]]:
    """Checks the run's values against its code, which may be new. Also returns the values to list it by."""
    if run.job.outline.kind != (kind := run.experiment.job.outline.kind):
        raise BadInput(f"Run {run} is of a {kind}. Give one.", "job")
    if "lr" in changes and (
        why := "it is a script" if run.is_script else run.job.outline.unused_settings.get("lr")
    ):
        raise BadInput(f"lr cannot change in run {run}: {why}.", "lr")
    given = settings.model_dump() | {"params": run.spec.params | settings.params}
    [planned] = make_plan(run.job.outline.model_copy(update={"settings": {}}), given).runs
    swept = {name: getattr(settings, name) for name in run.params if name in SWEEPABLE}
    return planned.settings, swept | planned.params


def _announce_mending(run: JobRun, settings: Settings, job: Job | None) -> None:
    before, after = (spec.params | {"lr": spec.lr} for spec in (run.spec, settings))
    changes = {name: value for name, value in after.items() if before.get(name) != value}
    changes |= {"args": shlex.join(settings.args or [])} if settings.args != run.spec.args else {}
    changes |= {"code": str(job)} if job else {}
    if changes:
        listed = ", ".join(f"{name} {value}" for name, value in changes.items())
        text = f"Attempt {run.attempt + 1} has {listed}."
        run.append_event(Kind.NOTE, text=text, warning=False, changes=changes, after_rounds=run.rounds_saved)


def _saved(run: JobRun) -> int:
    return run.checkpoints[0][f"{run.extent.unit}s"] if run.checkpoints else 0


def announce_rate_jump(run: JobRun, settings: Settings, *, done: int) -> None:
    (_, before, unit), after = run.extent, settings.steps or settings.rounds
    if after != before and done and "lr_scale" in run.job.outline.functions:
        text = (
            f"The learning rate jumps: with {after} {unit}s instead of {before}, "
            f"lr_scale's progress goes from {done / before:.2f} to {done / after:.2f}."
        )
        run.append_event(Kind.NOTE, text=text, warning=True)
