"""What a script's dry run has learnt of its length. engine/sessions/script_trial.py leaves the notes."""

from dataclasses import dataclass
from typing import Any

from scheduler_app.engine.events import Kind
from scheduler_app.models import JobRun
from scheduler_app.reports.money.projection import Measured, data_figures, downloaded_bytes, measure
from scheduler_app.spec.settings import Settings

STEPS_IF_UNKNOWN = 1000


@dataclass(frozen=True)
class Trial:
    measured: Measured | None  # None if no step was timed
    has_joined: bool
    has_ended: bool  # by itself, before it was cut off
    steps: int | None  # of the whole run on one worker
    by_epochs: bool  # so that more workers each take fewer

    @property
    def shares_steps(self) -> bool:
        """A script that does not say is taken to have epochs, as most do."""
        return self.by_epochs or not self.steps

    def as_a_job(self, wanted: Settings) -> Settings:
        """The run that was asked for, with the nodes that it can have and a length in steps."""
        nodes = wanted.nodes if self.has_joined else 1
        steps = self.steps or STEPS_IF_UNKNOWN
        if self.by_epochs:
            steps = -(-steps // nodes)
        return wanted.model_copy(
            update={"nodes": nodes, "min_nodes": min(nodes, wanted.min_nodes), "steps": steps}
        )


def trial_of(run: JobRun) -> Trial:
    """Of a dry run that has finished."""
    notes: dict[str, Any] = {}
    for event in run.events.filter(kind=Kind.NOTE).order_by("seq"):
        notes |= event.data | ({"ended_at": event.time} if "lone_steps" in event.data else {})
    if run.steps_done:
        has_ended = run.steps_done < run.settings["steps"]
        plan = notes.get("plan", {"steps": run.steps_done if has_ended else None, "by_epochs": False})
        return Trial(measure(run), True, has_ended, plan["steps"], plan["by_epochs"])
    if "lone_steps" in notes:
        return Trial(_measure_alone(run, notes["lone_steps"], notes["ended_at"]), False, False, None, False)
    return Trial(None, False, "cut_off_after" not in notes, None, False)


def _measure_alone(run: JobRun, steps: dict[str, Any], ended_at: float) -> Measured:
    worker = run.workers.latest("pk")
    started_at = worker.started_at.timestamp()
    data = data_figures(run, since=started_at)
    training = run.settings["steps"] * steps["step_seconds"]
    return Measured(
        parameters=steps["parameters"],
        model_bytes=4 * steps["parameters"],
        device=worker.environment["device_name"],
        peak_memory_bytes=steps["peak_memory"],
        step_seconds=steps["step_seconds"],
        pushed_bytes=0,
        pulled_bytes=0,
        transfer_seconds=0.0,
        merge_seconds=0.0,
        evaluation_seconds=0.0,
        start_seconds=max(0.0, ended_at - started_at - training - data.seconds),
        setup_bytes=downloaded_bytes(run),
        data_bytes=data.needed_bytes,
        data_seconds=data.seconds_for_all,
    )
