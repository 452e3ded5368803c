"""A bar for the long work that comes before a run exists: hashing and uploading data."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress

from scheduler_app.management.terminal.screen import Screen
from scheduler_app.reports.formats import size
from scheduler_app.spec.survey import OnTask

NOTABLE_BYTES = 50 << 20


@contextmanager
def showing_tasks(screen: Screen) -> Iterator[OnTask]:
    """A pipe or a file gets one line for each task instead."""
    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(24),
        progress.TextColumn("{task.fields[amount]}"),
        progress.TimeRemainingColumn(),
        console=screen.console,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    tasks: dict[str, progress.TaskID] = {}

    def show(what: str, done: int, total: int) -> None:
        if what not in tasks:
            tasks[what] = bars.add_task(what, total=total, completed=done, amount="")
            if screen.width:
                bars.start()
            elif total >= NOTABLE_BYTES:
                screen.say(f"{what}: {size(total)}.")
        bars.update(tasks[what], completed=done, amount=f"{size(done)}/{size(total)}")

    try:
        yield show
    finally:
        bars.live.stop()
