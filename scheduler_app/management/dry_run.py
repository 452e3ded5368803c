"""The report that ends `train --dry-run`."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from scheduler_app.actions import renting
from scheduler_app.backends.cloud.budget import dollars
from scheduler_app.backends.cloud.provider import RENTING_BACKEND, Offer
from scheduler_app.errors import BadInput
from scheduler_app.management.terminal.screen import Screen
from scheduler_app.management.terminal.tables import field_lines
from scheduler_app.models import JobRun
from scheduler_app.reports.breakdown import LABELS
from scheduler_app.reports.dry_run import measure, project, recommend
from scheduler_app.reports.formats import duration, one_line, percent, size
from scheduler_app.reports.tables import Cell
from scheduler_app.spec.settings import Settings
from scheduler_app.spec.stored import from_stored
from scheduler_app.units import counted


def report_dry_run(run: JobRun, screen: Screen) -> dict[str, Any]:
    """Shows the figures of a dry run that has finished, and returns them for `--json`."""
    stands_for = run.experiment.dry_run_of
    wanted, runs = Settings.model_validate(from_stored(stands_for["settings"])), stands_for["runs"]
    measured, machines = measure(run), _machines(wanted, screen)
    best, worst = (project(measured, wanted, machines, one_link=shared) for shared in (False, True))

    def span(name: str, write: Callable[[Any], str]) -> str:
        return " to ".join(dict.fromkeys(write(getattr(each, name)) for each in (best, worst)))

    found = {
        "Model": f"{counted(measured.parameters, 'trainable parameter')}, {size(measured.model_bytes)}",
        "Peak memory": f"{size(measured.peak_memory_bytes)} for a process on {one_line(measured.device)}",
        "Step time": duration(measured.step_seconds),
        "Bytes per round": f"{size(measured.pushed_bytes)} to each worker and {size(measured.pulled_bytes)} "
        f"back (compress {wanted.compress})",
    }
    expected = {
        "Round": span("round_seconds", duration),
        "Transfer share": span("transfer_share", percent),
        "Time": ", ".join(f"{span('spent', partial(_share, key))} {LABELS[key]}" for key in best.spent),
        "Whole run": span("seconds", duration),
    }
    if machines:
        expected["Cost"] = span("cost_usd", lambda cost: f"${dollars(cost)}")
    length = counted(wanted.steps, "step") if wanted.steps else counted(wanted.rounds, "round")
    plan = f"{length} on {counted(wanted.nodes, 'worker')}"
    for title, fields in (("Measured", found), (f"Projected for {plan}", expected)):
        screen.show([[], [(title, "bold")], *field_lines({key: Cell(text) for key, text in fields.items()})])
    if wanted.nodes > 1:
        screen.say("The higher figures hold if the coordinator's link is the limit.", "dim")
    changes, seconds = recommend(measured, wanted) or ({}, worst.seconds)
    if changes:
        flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in changes.items() if value)
        flags += " in place of rounds and local-steps" * ("steps" in changes)
        screen.say(f"With {flags}, the same training would take at most {duration(seconds)}.", "yellow")
    if runs > 1:
        screen.say(f"That is the first of the set's {runs:,} runs.")
    if wanted.budget and (least := (best.cost_usd or 0) * runs) > wanted.budget:
        screen.say(f"The budget is too low: it would take about ${dollars(least)}.", "yellow")
    figures = {"measured": asdict(measured), "best": asdict(best), "worst": asdict(worst)}
    return figures | {"recommended": changes, "runs": runs}


def _share(key: str, spent: dict[str, float]) -> str:
    return percent(spent[key] / sum(spent.values()))


def _machines(wanted: Settings, screen: Screen) -> list[Offer]:
    try:
        return renting.search(wanted)[1].chosen if wanted.backend == RENTING_BACKEND else []
    except BadInput as error:
        screen.say(f"The cost cannot be projected. {error}", "yellow")
        return []
