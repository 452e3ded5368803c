import time
from argparse import ArgumentParser
from typing import Any

from rich.live import Live

from scheduler_app import actions
from scheduler_app.management.base import RoundhouseCommand
from scheduler_app.management.caller import Needs
from scheduler_app.management.terminal.screen import Line, segments
from scheduler_app.management.terminal.tables import table_lines
from scheduler_app.models import ENDED, JobRun
from scheduler_app.models.connections import skipped_if_cut_off
from scheduler_app.reports.tables import gpus_table, monitor_table

REFRESH_SECONDS = 1.0
LEGEND = "CPU is in cores and MEM in GiB, as used/available |requested. Ctrl-C leaves."


class Command(RoundhouseCommand):
    help = "Show what live workers use. In a terminal it keeps itself up to date; a pipe gets it once."
    needs = Needs.VIEWER

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("id", metavar="ID", nargs="?", help="An experiment or a run; all by default")
        parser.add_argument("--gpu", action="store_true", help="A row for each GPU")
        parser.add_argument("--once", action="store_true", help="Print it once, also in a terminal")

    def handle(self, id: str | None, gpu: bool, once: bool, **options: Any) -> None:
        runs = None if id is None else JobRun.named(id)

        def lines() -> list[Line]:
            actions.release_abandoned()
            return list(table_lines((gpus_table if gpu else monitor_table)(runs), self.screen.width))

        if self.screen.width and not once:
            legend = "MEM is in GiB. Ctrl-C leaves." if gpu else LEGEND
            with Live(console=self.screen.console, auto_refresh=False, transient=True) as live:
                while True:
                    with skipped_if_cut_off():
                        if runs is not None and not runs.exclude(state__in=ENDED).exists():
                            break
                        live.update(segments([*lines(), [], [(legend, "dim")]]), refresh=True)
                    time.sleep(REFRESH_SECONDS)
        self.screen.show(lines())
