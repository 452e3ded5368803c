from argparse import ArgumentParser
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from scheduler_app import actions
from scheduler_app.management.base import RoundhouseCommand
from scheduler_app.management.caller import Needs
from scheduler_app.management.terminal.screen import Line, text_of
from scheduler_app.management.terminal.summary import summary_lines
from scheduler_app.models import JobRun
from scheduler_app.reports.figures.timeline import COLOURS
from scheduler_app.reports.text.event_log import log_lines
from scheduler_app.reports.text.gantt import DEAD, gantt

GANTT_WIDTH = 100  # This is the width where there is no terminal to fit.
BY_ENDING = {".html": "html", ".csv": "csv"}
STYLES = COLOURS | {"heading": "bold", DEAD: COLOURS["failed"]}


class Command(RoundhouseCommand):
    help = "A run's timeline: the event log, a Gantt chart, a summary by round, its curves, or one HTML file."
    needs = Needs.VIEWER
    writes = ("output", "default_output")

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("id", metavar="ID", help="A run, such as 7.2, or an experiment with one run")
        parser.add_argument(
            "--format",
            type=str.lower,
            choices=["log", "gantt", "summary", "html", "csv"],
            help="summary by default, html for FILE.html, and csv (the curves by step) for FILE.csv",
        )
        parser.add_argument(
            "--output", metavar="FILE", help="Write it here; from a terminal, html goes to run-ID.html"
        )
        parser.set_defaults(default_output="run.html")  # A server may add the id to a name that it writes.

    def handle(self, id: str, format: str | None, output: str | None, **options: Any) -> None:
        actions.release_abandoned()
        run = JobRun.find(id)
        format = format or BY_ENDING.get(Path(output or "").suffix.lower(), "summary")
        if format == "html" and output is None and self.screen.width:
            output = f"run-{run}.html"
        if output is None and format in BY_ENDING.values():
            self.screen.write(text_in(format, run))
        elif output is None:
            self.screen.show(lines(run, format, self.screen.width))
        else:
            target = self.caller.writable(output)
            text = text_in(format, run)
            with self.caller.writing(target) as path:
                path.write_text(text, encoding="utf-8")
            self.screen.say(f"Wrote {target}.")


def text_in(format: str, run: JobRun) -> str:
    # These are imported late, because the other formats start faster without them.
    if format == "html":
        from scheduler_app.reports.exports.html_report import render_html

        return render_html(run)
    if format == "csv":
        from scheduler_app.reports.exports.step_lines import steps_csv

        return "".join(steps_csv([run]))
    return "".join(text_of(lines(run, format, None)))


def lines(run: JobRun, format: str, width: int | None) -> Iterable[Line]:
    if format == "log":
        return ([(line, "")] for line in log_lines(run))
    if format == "gantt":
        return (
            [(text, STYLES.get(kind, "")) for text, kind in line] for line in gantt(run, width or GANTT_WIDTH)
        )
    return summary_lines(run, width)
