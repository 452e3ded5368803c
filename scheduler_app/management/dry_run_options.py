"""The table of other machines that ends a dry run, and the commands for its best rows."""

import shlex
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from scheduler_app.backends.cloud.budget import described, dollars
from scheduler_app.backends.cloud.provider import Offer
from scheduler_app.backends.cloud.speed_up import BASIS
from scheduler_app.management.flags import as_flags
from scheduler_app.management.overview import typed
from scheduler_app.management.terminal.screen import Screen
from scheduler_app.management.terminal.tables import table_lines
from scheduler_app.reports.formats import duration, one_line
from scheduler_app.reports.money.rental_options import (
    Option,
    best_within,
    one_machine_for,
    one_machine_is_better,
)
from scheduler_app.reports.money.script_trial import STEPS_IF_UNKNOWN, Trial
from scheduler_app.reports.tables import Cell, Column, Row, Table
from scheduler_app.reports.tables.table import text_cell
from scheduler_app.spec.settings import plain_name

IN_OTHER_COLUMNS = ("gpu_type", "gpu_memory", "nodes")


def report_options(
    options: list[Option],
    rented: list[Offer],
    budget: float,
    screen: Screen,
    command: Callable[[Option], str],
    trial: Trial | None,
) -> dict[str, Any]:
    """`rented` are the machines that the run would take as it was asked for. `budget` is that of one run."""
    best = dict(zip(("cheapest", "fastest"), best_within(options, budget) or (), strict=False))
    if single := _in_place_of(rented, options, budget):
        best["better buy"] = single
    columns = [
        Column("GPU"),
        *(Column(name, numeric=True) for name in ("WORKERS", "ROUND", "SPEED-UP", "TIME", "COST", "TRAFFIC")),
    ]
    columns += [Column("SPEED"), Column("NOTE"), Column("SETTINGS", wide=True)]

    def row(option: Option) -> Row:
        marks = ", ".join(_marks(option, best))
        rest = {name: value for name, value in option.settings.items() if name not in IN_OTHER_COLUMNS}
        texts = [
            _machine_of(option),
            str(option.nodes),
            f"{option.round_steps:,}",
            f"{option.speed_up:.1f}",
            duration(option.seconds),
            f"${dollars(option.cost_usd)}",
            f"${dollars(option.traffic_usd)}",
            "measured" if option.is_measured else "scaled",
            "over budget" if option.least_budget > budget else marks,
            ", ".join(filter(None, [_script_length(option, trial), shlex.join(as_flags(rest))])),
        ]
        return Row([text_cell(text) if text else Cell("") for text in texts])

    table = Table(columns, list(map(row, options)))
    screen.show([[], [(_title_for(trial), "bold")], *table_lines(table, screen.width)])
    screen.say(
        "ROUND is in steps, and SPEED-UP is what a step is worth in steps of one worker. "
        f"{BASIS} Boot, setup, data and the coordinator's link count as measured. Links between machines are "
        "estimated from their offers. COST includes TRAFFIC. "
        "A scaled speed comes from vast.ai's score, and holds only if the job keeps its GPU busy. "
        "The budget must also cover what is held back for teardown.",
        "dim",
    )
    screen.show([[]])
    if not best:
        least = min(option.least_budget for option in options)
        screen.say(f"None fits the budget. The cheapest needs ${dollars(least)} for a run.", "yellow")
    elif one_machine_is_better(options, budget):
        screen.say(
            "One machine is the better buy: several cost more, and finish little or no sooner.", "bold"
        )
    elif single:
        screen.say(
            f"One machine is a better buy than {described(rented)}, which cost more and finish little or no "
            "sooner.",
            "bold",
        )
    for option in (option for option in options if _marks(option, best)):
        name = " and ".join(_marks(option, best))
        screen.say(f"The {name}, {duration(option.seconds)} for ${dollars(option.cost_usd)}:", "bold")
        screen.write(f"  {one_line(command(option))}\n")
        if length := _script_length(option, trial):
            screen.say(f"For that loss, change the script's own arguments to {length}.")
    documents = [
        asdict(option) | {"command": command(option), "script_length": _script_length(option, trial)}
        for option in options
    ]
    return {"options": documents} | {
        name.replace(" ", "_"): documents[options.index(option)] for name, option in best.items()
    }


def _marks(option: Option, best: dict[str, Option]) -> list[str]:
    return [name for name in best if best[name] is option]


def _in_place_of(rented: list[Offer], options: list[Option], budget: float) -> Option | None:
    """One machine that is a better buy than the table's row for those."""
    asked = [row for row in options if (row.gpu_name, row.machines) == (rented[0].gpu_name, len(rented))]
    return one_machine_for(asked[0], options, budget) if asked and len(rented) > 1 else None


def _machine_of(option: Option) -> str:
    gpus = option.nodes * option.gpus // option.machines
    return option.gpu_name if gpus == 1 else f"{gpus} × {option.gpu_name}"


def command_for(source: Path, flags: dict[str, Any], option: Option, *, of_script: bool = False) -> str:
    replaced = {*option.settings, *(["rounds"] if "steps" in option.settings else [])}
    kept = {name: value for name, value in flags.items() if name not in replaced}
    kept["sweep"] = {
        name: values for name, values in flags.get("sweep", {}).items() if plain_name(name) not in replaced
    }
    command, args = kept.pop("command", None), kept.pop("args", None)
    words = [
        "run" if of_script else "train",
        *([] if command else [str(source)]),
        *as_flags(kept | option.settings),
    ]
    if theirs := command or args:
        words += ["--", *theirs]
    return typed(shlex.join(words))


def _title_for(trial: Trial | None) -> str:
    if trial and not trial.steps:
        return f"Only the loss of {STEPS_IF_UNKNOWN:,} steps on one worker, on other machines"
    if trial:
        return "The loss that the script reaches on one worker, on other machines"
    return "The same loss on other machines"


def _script_length(option: Option, trial: Trial | None) -> str:
    """What a script's own arguments must change, since no setting gives its length."""
    if not trial or option.nodes == 1:
        return ""
    share = option.steps / (trial.steps or STEPS_IF_UNKNOWN)
    return f"{share * option.nodes:.2f} × its epochs" if trial.shares_steps else f"{share:.2f} × its steps"
