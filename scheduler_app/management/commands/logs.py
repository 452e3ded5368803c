import re
from argparse import ArgumentParser
from typing import Any

from django.db.models import QuerySet

from scheduler_app import actions
from scheduler_app.errors import BadInput
from scheduler_app.management.base import RoundhouseCommand
from scheduler_app.management.caller import Needs
from scheduler_app.management.terminal.follower import Follower, all_ended
from scheduler_app.management.terminal.summary import ending_lines, message_lines, next_lines
from scheduler_app.management.terminal.tail import Wanted
from scheduler_app.models import JobRun, State, Worker

WORKER_ID = re.compile(r"(\d+\.\d+)\.(\d{1,9})", re.ASCII)


class Command(RoundhouseCommand):
    help = "Print a run's events and what its workers printed, in the order of time."
    needs = Needs.VIEWER

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("id", metavar="ID", help="An experiment (7), a run (7.2) or one worker (7.2.0)")
        parser.add_argument(
            "-f",
            "--follow",
            action="store_true",
            help="Keep printing until it ends; fast rounds are thinned out",
        )
        parser.add_argument("--rank", type=int, metavar="N", help="Only this worker")
        parser.add_argument("--no-events", action="store_true", help="Only what the workers printed")

    def handle(self, id: str, follow: bool, rank: int | None, no_events: bool, **options: Any) -> None:
        if worker := WORKER_ID.fullmatch(id.strip()):
            id = worker[1]
            rank = int(worker[2])
        actions.release_abandoned()
        runs = JobRun.named(id)
        if rank is not None:
            check_rank(runs, rank)
        whole = rank is None and not no_events
        follower = Follower(
            runs, self.screen, Wanted(events=not no_events, thinned=follow and whole, rank=rank)
        )
        if follow:
            follower.follow(lambda: all_ended(runs))
        else:
            follower.print_all()
            follower.explain_wait()
        if whole and follow:
            self.screen.show([*ending_lines(runs, self.screen.width), *next_lines(runs, exported=False)])
        elif whole:
            for run in runs.filter(state=State.FAILED, message__contains="\n"):
                self.screen.show([[], [(f"Run {run} failed:", "bold")], *message_lines(run)])


def check_rank(runs: QuerySet[JobRun], rank: int) -> None:
    planned = max(runs.values_list("settings__nodes", flat=True))
    if not 0 <= rank < planned and not Worker.objects.filter(run__in=runs, rank=rank).exists():
        raise BadInput(f"There is no worker {rank}: ranks go from 0 to {planned - 1}.")
