"""The progress bars under a live log."""

from datetime import timedelta

from rich.console import RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from scheduler_app.management.terminal.screen import state_style
from scheduler_app.models import JobRun, State
from scheduler_app.reports.formats import gist, number, symbol, usd
from scheduler_app.reports.run.breakdown import seconds_left
from scheduler_app.reports.run.data_sending import sending_of
from scheduler_app.reports.run.headline_metric import LOSS

MOST_BARS = 8


def bars(live: list[JobRun], ended: int, total: int, width: int) -> RenderableType:
    grid = Table.grid(
        *(Column(no_wrap=True) for _ in range(3)), Column(no_wrap=True, ratio=1), padding=(0, 1), expand=True
    )
    grid.width = width - 4  # Leave room for the echo of ^C, which would wrap the line and leave a bar behind.
    for run in live[:MOST_BARS]:
        if sending := sending_of(run):
            grid.add_row(
                Text(f"↑ {run}", "cyan"),
                ProgressBar(sending.total, sending.done, width=24),
                Text(sending.amount),
                Text(sending.outlook, "dim"),
            )
        grid.add_row(
            Text(f"{symbol(run.state)} {run}", state_style(run.state)),
            ProgressBar(run.extent.total or None, run.extent.done, width=24),
            Text("" if run.is_unjoined else str(run.extent)),
            Text(_outlook(run), "dim"),
        )
    if total > 1:
        grid.add_row(
            Text("all", "bold"), ProgressBar(total, ended, width=24), Text(f"{ended:,}/{total:,} runs")
        )
    return grid


def _outlook(run: JobRun) -> str:
    if run.stop_requested:
        return "stopping"
    if run.state != State.RUNNING or run.message:
        return gist(run.message) or run.state.lower()
    left = seconds_left(run)
    loss = run.summaries.filter(name=LOSS).values_list("last", flat=True).first()
    figures = [
        "" if left is None else f"{timedelta(seconds=round(left))} left",
        "" if loss is None else f"loss={number(loss)}",
        usd(run.cost_usd) if run.cost_usd else "",
    ]
    return "  ".join(filter(None, figures))
