import sys
from argparse import ArgumentParser
from typing import Any

from scheduler_app import actions
from scheduler_app.actions.control import check_whole
from scheduler_app.errors import BadInput, RoundhouseError
from scheduler_app.history.schedules import dependents
from scheduler_app.management.base import RoundhouseCommand
from scheduler_app.management.caller import Needs
from scheduler_app.models import Experiment
from scheduler_app.reports.formats import one_line
from scheduler_app.units import counted


class Command(RoundhouseCommand):
    help = "Delete an experiment for good, with its records, checkpoints and files."
    needs = Needs.OWNER

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("id", metavar="ID", help="An experiment, such as 7")
        parser.add_argument("-y", "--yes", action="store_true", help="Do not ask first")

    def handle(self, id: str, yes: bool, **options: Any) -> None:
        experiment = Experiment.find(id)
        check_whole(experiment, id)
        what = (
            f"experiment {experiment} ({one_line(experiment.name)}, {counted(experiment.run_count, 'run')})"
        )
        for sentence in dependents(experiment):
            print(sentence, file=sys.stderr)
        if not yes:
            question = f"Delete {what} and its checkpoints?"
            if not sys.stdin.isatty():
                raise BadInput(f"{question} There is no terminal to answer from, so add --yes.")
            if not self.agrees(question):
                raise RoundhouseError("Nothing was deleted.")
        actions.delete(experiment)
        self.screen.say(f"Deleted {what}.")
        self.release_unneeded()
