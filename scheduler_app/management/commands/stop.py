import time
from argparse import ArgumentParser
from typing import Any

from scheduler_app import actions
from scheduler_app.errors import RoundhouseError
from scheduler_app.management.base import RoundhouseCommand
from scheduler_app.management.caller import Needs
from scheduler_app.management.overview import typed
from scheduler_app.models import ENDED, JobRun
from scheduler_app.models.connections import skipped_if_cut_off
from scheduler_app.units import counted

PATIENCE = 60.0


class Command(RoundhouseCommand):
    help = "Stop a run or a whole set, and wait until it has saved a checkpoint."
    needs = Needs.OWNER

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "id", metavar="ID", help="An experiment, such as 7, or one of its runs, such as 7.2"
        )
        parser.add_argument("--no-wait", action="store_true", help="Only ask it to stop")

    def handle(self, id: str, no_wait: bool, **options: Any) -> None:
        self.stop(id, no_wait)
        self.release_unneeded()

    def stop(self, id: str, no_wait: bool) -> None:
        runs = JobRun.named(id)
        stopped = actions.stop(runs)
        if not stopped:
            self.screen.say(f"{id} had already ended.")
            return
        if no_wait:
            self.screen.say(f"Asked {counted(stopped, 'run')} to stop.")
            return
        deadline = time.monotonic() + PATIENCE
        while True:
            with skipped_if_cut_off():
                actions.release_abandoned()
                if not runs.filter(stop_requested=True).exclude(state__in=ENDED).exists():
                    break
            if time.monotonic() > deadline:
                raise RoundhouseError(
                    f"{id} is still stopping after {PATIENCE:.0f} s. The request stands; see `status {id}`."
                )
            time.sleep(0.1)
        self.screen.say(f"Stopped {counted(stopped, 'run')}. To continue: {typed(f'resume {id}')}")
