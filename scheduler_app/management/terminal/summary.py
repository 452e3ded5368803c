"""How a run or a set stands or ended, and what to type next."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from django.db.models import QuerySet

from scheduler_app.actions.extending import can_be_extended
from scheduler_app.backends.cloud.budget import advised_total
from scheduler_app.management.overview import typed
from scheduler_app.management.terminal.screen import Line, state_style
from scheduler_app.management.terminal.tables import table_lines
from scheduler_app.models import Experiment, JobRun, Reason, State
from scheduler_app.reports.formats import duration, gist, one_line, percent, plain, size, state_text, usd
from scheduler_app.reports.money.waits import keeping_advice
from scheduler_app.reports.run.breakdown import breakdown
from scheduler_app.reports.run.losses import losses_of
from scheduler_app.reports.run.results import model_caveat, result_text
from scheduler_app.reports.run.tiles import tiles
from scheduler_app.reports.tables import Listing, set_table, summary_table
from scheduler_app.reports.tables.ranking import Ranking

MOST_ROWS = 20
MOST_FAILURES = 3


def ending_lines(runs: QuerySet[JobRun], width: int | None) -> Iterator[Line]:
    """What closes a live log."""
    first, *others = runs.all()[:2]
    yield []
    if others:
        yield from _set_lines(Experiment.objects.get(pk=first.experiment_id), width)
    else:
        yield from summary_lines(first, width, MOST_ROWS)


def summary_lines(run: JobRun, width: int | None, most: int | None = None) -> Iterator[Line]:
    if run.rounds.exists() and not run.experiment.dry_run_of:
        yield from table_lines(summary_table(run, most), width)
        yield []
        yield from _flowed([f"{tile.label}: {tile.text}" for tile in tiles(run)], "   ", width)
        yield from breakdown_lines(run, width)
        yield []
    reason = f" ({run.reason})" if run.reason else ""
    outcome = [result_text(run), usd(run.cost_usd) if run.cost_usd else ""]
    yield [
        (f"{state_text(run.state)}{reason}", state_style(run.state)),
        ("  ".join([f" run {run}", *filter(None, outcome)]), ""),
    ]
    if caveat := model_caveat(run):
        yield from _flowed(caveat.split(), " ", width)
    if losses := losses_of(run):
        yield from _flowed(str(losses).split(), " ", width)
    yield from message_lines(run)


def breakdown_lines(run: JobRun, width: int | None) -> Iterator[Line]:
    if not (found := breakdown(run)):
        return
    shares = [f"{percent(part.share)} {part.label}" for part in found.shares if part.share >= 0.005]
    yield from _flowed([f"Time: {shares[0]}", *shares[1:]], ", ", width)
    if carried := [f"{size(amount)} {payload}" for payload, amount in found.bytes.items()]:
        yield from _flowed([f"Bytes: {carried[0]}", *carried[1:]], ", ", width)
    rate = found.samples_per_second
    speed = [f"{rate:,.{0 if rate >= 100 else 2}f} samples/s"] if rate else []
    speed += [] if found.seconds_left is None else [f"{duration(found.seconds_left)} left"]
    speed += [f"slowest is {found.slowest}"] if found.slowest else []
    if speed:
        yield from _flowed([f"Speed: {speed[0]}", *speed[1:]], ", ", width)
    yield from _flowed(f"Advice: {found.advice}".split(), " ", width)


def message_lines(run: JobRun) -> Iterator[Line]:
    for line in plain(run.message).splitlines():
        yield [(_unlike_a_round(line, "Message: "), "red" if run.state == State.FAILED else "")]


def next_lines(runs: QuerySet[JobRun], *, exported: bool) -> Iterator[Line]:
    first, *others = runs.all()[:2]
    steps = _steps_for_set(runs, first.experiment) if others else _steps_for_run(first, exported)
    room = max(len(purpose) for purpose, _ in steps) + 2
    yield []
    for purpose, command in steps:
        yield [(f"{purpose}:".ljust(room), "dim"), (typed(command), "")]
    failed = runs.filter(reason=Reason.JOB_ERROR).first()
    if advice := failed and keeping_advice(failed):
        yield [(advice.replace("keep-machines", "--keep-machines"), "yellow")]


def _steps_for_run(run: JobRun, exported: bool) -> list[tuple[str, str]]:
    label = run.label if run.experiment.is_set else str(run.experiment_id)
    steps = []
    kind = run.job.outline.kind
    anew = {
        "job": "train JOB SETTINGS{}",
        "script": "run SCRIPT SETTINGS{}",
        "command": "run SETTINGS{} -- COMMAND",
    }[kind]
    from_its_weights = anew.format(f" --init-from {label}")
    # A resume runs the same code with the same settings, which would fail in the same way.
    if run.reason in (Reason.JOB_ERROR, Reason.DIVERGED):
        steps.append(("Read the whole log", f"logs {label}"))
        steps.append((f"Try a mended {kind}", from_its_weights if run.rounds_done else anew.format("")))
    elif run.state != State.FINISHED:
        steps.append(("Continue", f"resume {label}{_budget_flag([run])}"))
    if run.rounds_done and run.checkpoints and not exported:
        steps.append(("Save the model", f"export {label} model.safetensors"))
    if run.checkpoints and run.checkpoints[0]["best"]:
        steps.append(("Save the best model", f"export {label} best.safetensors --best"))
    if run.is_script and any(path.is_file() for path in run.files_folder.rglob("*")):
        steps.append(("Get its files", f"export {label} --files DIR"))
    if run.state == State.FINISHED and not run.is_script:
        steps.append(("Train for longer", f"resume {label} --{run.extent.unit}s {run.extent.total * 2}"))
    elif run.state == State.FINISHED and can_be_extended(run):
        steps.append(("Train for longer", f"resume {label} -- ARGS"))
    elif run.state == State.FINISHED:
        onward = ("Train on from it", from_its_weights)
        steps.append(onward if run.rounds_done else ("Read its output", f"logs {label}"))
    if run.rounds_done:
        steps.append(("See every round", f"report {label} --format html"))
    return steps


def _budget_flag(runs: Iterable[JobRun]) -> str:
    total = advised_total(runs)
    return f" --budget {total}" if total else ""


def _steps_for_set(runs: QuerySet[JobRun], experiment: Experiment) -> list[tuple[str, str]]:
    steps = []
    if runs.exclude(state=State.FINISHED).exclude(reason__in=(Reason.JOB_ERROR, Reason.DIVERGED)).exists():
        steps.append(("Continue", f"resume {experiment}{_budget_flag(runs.filter(reason=Reason.BUDGET))}"))
    best = Ranking.of(experiment).best
    if best and best.run.checkpoints:
        flag = " --best" if best.run.checkpoints[0]["best"] else ""
        steps.append(("Save the best model", f"export {best.run} model.safetensors{flag}"))
    if (first := runs[0]).is_script:
        steps.append(("Get a run's files", f"export {best.run if best else first} --files DIR"))
    return [*steps, ("Compare them", f"compare {experiment}"), ("List the runs", f"status {experiment}")]


def _set_lines(experiment: Experiment, width: int | None) -> Iterator[Line]:
    table = set_table(experiment, Listing(per_page=MOST_ROWS * 5))
    yield from table_lines(table, width)
    if rest := experiment.run_count - len(table.rows):
        yield [(f"and {rest:,} more", "dim")]
    failures = defaultdict(list)
    for run in experiment.runs.filter(state=State.FAILED):
        failures[run.reason, gist(run.message).replace(run.label, "")].append(run)
    for first, *alike in list(failures.values())[:MOST_FAILURES]:
        yield []
        yield [
            (f"{state_text(first.state)} ({first.reason})", "red"),
            (f" run {first}" + (f" and {len(alike):,} more" if alike else ""), ""),
        ]
        yield from message_lines(first)
    yield from best_lines(experiment)


def best_lines(experiment: Experiment) -> Iterator[Line]:
    if outcome := (ranking := Ranking.of(experiment)).outcome:
        yield []
        yield [(one_line(f"Best by {ranking}:") + " ", "bold"), (one_line(outcome), "")]


def _flowed(items: list[str], separator: str, width: int | None) -> Iterator[Line]:
    """Breaks lines between items only."""
    line = items[0]
    for item in items[1:]:
        if width and len(line + separator + item) >= width:
            yield [((line + separator).rstrip(), "")]
            line = _unlike_a_round(item, "… ")
        else:
            line += separator + item
    yield [(line, "")]


def _unlike_a_round(line: str, lead: str) -> str:
    """Scripts pick the rounds out of a summary by their leading digit, so no other line may have one."""
    return lead + line if line.lstrip()[:1].isdigit() else line
