"""The report that ends `train --dry-run` and `run --dry-run`."""

import shlex
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from scheduler_app.actions import renting
from scheduler_app.backends.cloud.budget import described, dollars
from scheduler_app.backends.cloud.provider import RENTING_BACKEND, Offer
from scheduler_app.backends.cloud.rentals import offer_of
from scheduler_app.backends.cloud.speed_up import BASIS
from scheduler_app.backends.cloud.torch_builds import torch_needs
from scheduler_app.errors import BadInput
from scheduler_app.management.dry_run_options import command_for, report_options
from scheduler_app.management.flags import as_flags
from scheduler_app.management.terminal.screen import Screen
from scheduler_app.management.terminal.tables import field_lines
from scheduler_app.models import JobRun
from scheduler_app.protocol.contract import HOW_TO_JOIN
from scheduler_app.reports.formats import duration, one_line, percent, size
from scheduler_app.reports.money.projection import (
    Measured,
    Projected,
    Recommendation,
    measure,
    project,
    recommend,
    rental_of,
    saved_by_downloading,
)
from scheduler_app.reports.money.rental_options import (
    Goal,
    Option,
    can_scale,
    rental_options,
    scaled,
)
from scheduler_app.reports.money.script_trial import STEPS_IF_UNKNOWN, Trial, trial_of
from scheduler_app.reports.run.breakdown import LABELS
from scheduler_app.reports.tables import Cell
from scheduler_app.spec.settings import Settings
from scheduler_app.spec.stored import from_stored
from scheduler_app.units import counted

NO_LENGTH = (
    "The run's length: the script does not tell it. Workers share its epochs, so on twice as many each takes "
    "half the steps, unless it counts steps itself."
)
NO_LENGTH_ALONE = "The run's length: a script that does not join cannot tell it."
NOT_REACHED = (
    "What comes after the first steps: its evaluations, saves and ending were not run. They are in no "
    "figure, and may need more memory."
)


def report_dry_run(run: JobRun, screen: Screen, source: Path, flags: dict[str, Any]) -> dict[str, Any]:
    """Shows the figures of a dry run that has finished, and returns them for `--json`.

    `source` and `flags` are what the command was given.
    """
    stands_for = run.experiment.dry_run_of
    wanted = Settings.model_validate(from_stored(stands_for["settings"]))
    runs = stands_for["runs"]
    if not run.is_script:
        return _report(run, measure(run), wanted, None, screen, partial(command_for, source, flags))
    trial = trial_of(run)
    figures: dict[str, Any] = {"measured": None, "runs": runs}
    if trial.measured:
        command = partial(command_for, source, flags, of_script=True)
        figures = _report(run, trial.measured, trial.as_a_job(wanted), trial, screen, command)
    unknown = _not_learnt(trial, wanted)
    if unknown:
        screen.show([[], [("What the dry run could not learn", "bold")]])
    for text in unknown:
        screen.say(text)
    return figures | {"steps_on_one_worker": trial.steps, "by_epochs": trial.by_epochs, "unknown": unknown}


def _not_learnt(trial: Trial, wanted: Settings) -> list[str]:
    if not trial.measured and trial.has_ended:
        texts = ["The time of a step: the script ran to its end before one was timed."]
    elif not trial.measured:
        texts = [
            "Its time and cost: the script was cut off before a torch.optim optimizer had taken enough "
            "steps. If it only starts slowly, raise stall-timeout."
        ]
    else:
        texts = [] if trial.steps else [NO_LENGTH if trial.has_joined else NO_LENGTH_ALONE]
        texts += [] if trial.has_ended else [NOT_REACHED]
    if wanted.nodes > 1 and not trial.has_joined and (trial.measured or trial.has_ended):
        texts.append(
            f"How it does on {wanted.nodes} workers: it did not join the run, and would fail there. "
            f"{HOW_TO_JOIN}"
        )
    return texts


def _plan_of(wanted: Settings, trial: Trial | None) -> str:
    workers = counted(wanted.nodes, "worker")
    if not wanted.steps:
        return f"{counted(wanted.rounds, 'round')} on {workers}"
    plan = f"{counted(wanted.steps, 'step')} on {workers}"
    if trial and not trial.steps:
        return f"{plan}, as the run's length is not known"
    if trial and trial.by_epochs and wanted.nodes > 1:
        return f"{plan}, which share the epochs of {counted(trial.steps or 0, 'step')}"
    return plan


def _report(
    run: JobRun,
    measured: Measured,
    wanted: Settings,
    trial: Trial | None,
    screen: Screen,
    command: Callable[[Option], str],
) -> dict[str, Any]:
    runs = run.experiment.dry_run_of["runs"]
    tried = _tried(run, wanted)
    machines = _machines(run, wanted, tried, screen)
    # The run may rent another GPU than the one that was tried.
    there = scaled(measured, tried, machines) if tried and machines else measured
    best, worst = (project(there, wanted, machines, one_link=shared) for shared in (False, True))

    def span(name: str, write: Callable[[Any], str]) -> str:
        return " to ".join(dict.fromkeys(write(getattr(case, name)) for case in (best, worst)))

    found = {
        "Model": f"{counted(measured.parameters, 'trainable parameter')}, {size(measured.model_bytes)}",
        "Peak memory": f"{size(measured.peak_memory_bytes)} for a process on {one_line(measured.device)}",
        "Step time": duration(step) if (step := measured.step_seconds) >= 0.01 else f"{step * 1000:.2g}ms",
        "Bytes per round": f"{size(measured.pushed_bytes)} to each worker and {size(measured.pulled_bytes)} "
        f"back (compress {wanted.compress})",
    }
    expected = {
        "Round": span("round_seconds", duration),
        "Transfer share": span("transfer_share", percent),
        "Time": ", ".join(f"{span('spent', partial(_share, key))} {LABELS[key]}" for key in best.spent),
        "Whole run": span("seconds", duration),
    }
    if wanted.nodes > 1:
        places = dict.fromkeys(
            "a node" if case.merges_on_node else "the coordinator" for case in (best, worst)
        )
        expected["Round"] += f", of {span('round_steps', '{:,.0f}'.format)} steps"
        expected["Merging"] = f"on {' or '.join(places)}"
        expected["Speed-up"] = f"a step is worth {span('speed_up', '{:.1f}'.format)} of one worker's"
    if trial and not trial.has_joined:  # no weights travel
        del found["Bytes per round"]
        expected = {"Whole run": expected["Whole run"]}
    if trial and not trial.steps:
        del expected["Whole run"]
        expected["Start"] = f"{duration(there.start_seconds)}, once"
        expected[f"Each {wanted.steps:,} steps"] = span("spent", lambda spent: duration(sum(spent.values())))
    if measured.data_seconds:
        found["Data"] = (
            f"{size(measured.data_bytes)}, which takes {duration(measured.data_seconds)} to a node"
        )
        expected["Sending data"] = f"{span('data_seconds', duration)} of that"
    elif measured.data_bytes:
        found["Data"] = (
            f"{size(measured.data_bytes)}. This node had it, so sending it to others is not counted"
        )
    if machines:
        expected["Machines"] = _describe(machines, tried)
        expected["Cost"] = span("cost_usd", lambda cost: f"${dollars(cost)}")
        expected["Traffic"] = span("traffic_usd", lambda cost: f"${dollars(cost)}") + " of that"
    if machines and trial and not trial.steps:
        expected["Cost"] += f" with the start, and {_cost_of_more(there, wanted, machines)}"
    plan = _plan_of(wanted, trial)
    for title, fields in (("Measured", found), (f"Projected for {plan}", expected)):
        screen.show([[], [(title, "bold")], *field_lines({key: Cell(text) for key, text in fields.items()})])
    if wanted.nodes > 1 and duration(best.seconds) != duration(worst.seconds):
        screen.say("The higher figures hold if the coordinator's link is the limit.", "dim")
    changes: dict[str, Any] = {}
    if advice := recommend(there, wanted, machines):
        changes = {name: value for name, value in advice.changes.items() if not (trial and name == "steps")}
        screen.say(
            f"With {_advice_on(changes, is_script=wanted.is_script)}, {_gain(advice, worst)}.", "yellow"
        )
    if saved := saved_by_downloading(measured, worst, machines):
        money = (
            f" and ${dollars(saved / 3600 * sum(machine.hourly for machine in machines))}" if machines else ""
        )
        screen.say(
            f"If the data is also on the web, downloading it in prepare() is cheaper: it would save up to "
            f"{duration(saved)}{money}.",
            "yellow",
        )
    if runs > 1:
        screen.say(f"That is the first of the set's {runs:,} runs.")
    if wanted.budget and (least := (best.cost_usd or 0) * runs) > wanted.budget:
        screen.say(f"The budget is too low: it would take about ${dollars(least)}.", "yellow")
    figures: dict[str, Any] = {"measured": asdict(measured), "best": asdict(best), "worst": asdict(worst)}
    goal = _goal_of(trial, worst)
    options = _options(run, measured, wanted, tried, screen, goal) if tried and machines else []
    if options:
        figures |= report_options(options, machines, (wanted.budget or 0) / runs, screen, command, trial)
    elif wanted.nodes > 1:
        screen.say(BASIS, "dim")
    if machines and wanted.gpus == 0:
        screen.say("Other machines are compared by their GPUs, so --gpus 0 gives no table of them.", "dim")
    return figures | {"recommended": changes, "runs": runs, "download_saves_seconds": saved}


def _cost_of_more(measured: Measured, wanted: Settings, machines: list[Offer]) -> str:
    twice = wanted.model_copy(update={"steps": 2 * (wanted.steps or 0)})
    costs = [project(measured, length, machines, one_link=True).cost_usd or 0 for length in (twice, wanted)]
    return f"up to ${dollars(costs[0] - costs[1])} for each further {wanted.steps:,}"


def _advice_on(changes: dict[str, Any], *, is_script: bool) -> str:
    flags = shlex.join(as_flags(changes))
    if "local_steps" not in changes:
        return flags
    return f"{flags} and no local-steps" if is_script else f"{flags} and neither rounds nor local-steps"


def _gain(advice: Recommendation, before: Projected) -> str:
    after = advice.projected
    text = f"the same steps would take at most {duration(after.seconds)}"
    if round(after.speed_up, 1) == round(before.speed_up, 1):
        return text
    return f"{text}, and each be worth {after.speed_up:.1f} of one worker's in place of {before.speed_up:.1f}"


def _goal_of(trial: Trial | None, as_asked: Projected) -> Goal:
    if trial:
        return Goal(trial.steps or STEPS_IF_UNKNOWN, can_spread=trial.has_joined)
    return Goal(as_asked.steps * as_asked.speed_up)


def _options(
    run: JobRun, measured: Measured, wanted: Settings, tried: Offer, screen: Screen, goal: Goal
) -> list[Option]:
    try:
        return rental_options(measured, wanted, tried, goal, torch_needs(run.job.outline, wanted))
    except BadInput as error:
        screen.say(f"Other machines cannot be compared. {error}", "yellow")
        return []


def _share(key: str, spent: dict[str, float]) -> str:
    return percent(spent[key] / sum(spent.values()))


def _tried(run: JobRun, wanted: Settings) -> Offer | None:
    """The rented machine whose GPU was measured."""
    rental = rental_of(run)
    return offer_of(rental) if rental and wanted.gpus != 0 else None


def _machines(run: JobRun, wanted: Settings, tried: Offer | None, screen: Screen) -> list[Offer]:
    """Those that the run would rent, unless their speed cannot be told."""
    if wanted.backend != RENTING_BACKEND:
        return []
    try:
        _, quote = renting.search(wanted, job=run.experiment.job)
        if tried and not can_scale(tried, quote.chosen):
            raise BadInput(f"It would rent a GPU with no score to compare with the {tried.gpu_name}'s.")
    except BadInput as error:
        screen.say(f"The cost cannot be projected. {error}", "yellow")
        return []
    return quote.chosen


def _describe(machines: list[Offer], tried: Offer | None) -> str:
    text = f"{described(machines)}, ${sum(machine.hourly for machine in machines):.2f} an hour"
    if tried and any(machine.gpu_name != tried.gpu_name for machine in machines):
        text += f". Times are scaled from the {tried.gpu_name} that was tried"
    return one_line(text)
