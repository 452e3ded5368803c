"""Changes a run that has not ended. Its coordinator finds the new settings with its next write."""

from collections.abc import Callable, Mapping
from typing import Any

from django.db import transaction
from django.db.models import QuerySet

from scheduler_app.actions import renting
from scheduler_app.actions.control import announce_rate_jump, changed_settings, release_abandoned
from scheduler_app.backends import seating
from scheduler_app.backends.cloud.budget import check_not_spent, machines_for
from scheduler_app.backends.cloud.provider import RENTING_BACKEND
from scheduler_app.engine.events import Kind
from scheduler_app.errors import BadInput
from scheduler_app.models import ENDED, LIVE, Experiment, JobRun
from scheduler_app.models.locks import lock
from scheduler_app.spec.plan import SWEEPABLE
from scheduler_app.spec.settings import Settings, with_plain_names
from scheduler_app.units import counted

CHANGEABLE_WHILE_LIVE = ("nodes", "lr", "rounds", "steps", "budget")


def steer(
    runs: QuerySet[JobRun],
    changes: Mapping[str, Any],
    *,
    shown_hourly: float | None = None,
    check_growth: Callable[[], None] = lambda: None,
) -> list[JobRun]:
    """Changes those of `runs` that have not ended, all or none. `shown_hourly` is for the experiment.

    `check_growth` may refuse a change that takes more machines, time or money.
    """
    changes = {name: value for name, value in with_plain_names(changes).items() if value is not None}
    if (field := min(changes.keys() - CHANGEABLE_WHILE_LIVE, default=None)) or not changes:
        raise BadInput(f"A live run can change only {', '.join(CHANGEABLE_WHILE_LIVE)}. Give one.", field)
    release_abandoned()
    runs = runs.exclude(state__in=ENDED)
    renting_runs = runs.filter(settings__backend=RENTING_BACKEND)
    planned = {
        run: changed_settings(run, {"budget": run.experiment.settings["budget"]} | changes)
        for run in renting_runs.select_related("experiment")
    }
    rents_more = any(machines_for(settings) > machines_for(run.spec) for run, settings in planned.items())
    if rents_more:
        check_growth()
    # This comes ahead of the transaction, which must not wait for the provider.
    if rents_more and (shown_hourly is not None or renting.has_key()):
        renting.check_change(planned, shown_hourly)
    with transaction.atomic():
        if not (held := lock(runs)):
            raise BadInput("It has ended. To change it, use `resume`.")
        [experiment] = lock(Experiment.objects.filter(pk=held[0].experiment_id))
        for run in held:
            settings = changed_settings(run, {"budget": experiment.settings["budget"]} | changes)
            if _grows(run, experiment, settings, changes):
                check_growth()
            _check(run, settings, changes)
            check_not_spent(experiment, settings)
            _apply(run, settings, changes)
        experiment.settings |= {name: held[0].settings[name] for name in changes}
        if rents_more:  # without a price that was shown, only the budget and max-price bind
            experiment.shown_hourly = shown_hourly
        experiment.save(update_fields=["settings", "shown_hourly"])
    return held


def _grows(run: JobRun, experiment: Experiment, settings: Settings, changes: Mapping[str, Any]) -> bool:
    before = run.settings | {"budget": experiment.settings["budget"]}
    return any(getattr(settings, name) > (before[name] or 0) for name in changes.keys() - {"lr"})


def _check(run: JobRun, settings: Settings, changes: Mapping[str, Any]) -> None:
    done, _, unit = run.extent
    if f"{unit}s" in changes and (settings.steps or settings.rounds) <= done:
        raise BadInput(
            f"Run {run} has done {counted(done, unit)}. Give a higher total, or stop it.", f"{unit}s"
        )
    if "lr" in changes:
        unused = "it is a script" if run.is_script else run.job.outline.unused_settings.get("lr")
        if unused:
            raise BadInput(f"lr cannot change in run {run}: {unused}.", "lr")
    if "budget" in changes and settings.backend != RENTING_BACKEND:
        raise BadInput(f"Run {run} rents nothing, so it has no budget.", "budget")
    seating.check_possible(settings)


def _apply(run: JobRun, settings: Settings, changes: Mapping[str, Any]) -> None:
    before = run.settings
    after = settings.model_dump()
    announce_rate_jump(run, settings, done=run.extent.done)
    run.settings = after
    run.params |= {name: after[name] for name in changes.keys() & run.params.keys() & set(SWEEPABLE)}
    if run.state in LIVE:
        seating.seat_more(run, range(before["nodes"], settings.nodes))
    text = ", ".join(f"{name} from {before[name]:,.12g} to {after[name]:,.12g}" for name in changes)
    marks = {"changes": {name: after[name] for name in changes}, "after_rounds": run.rounds_done}
    run.append_event(Kind.NOTE, text=f"Changed {text}.", warning=False, **marks)
