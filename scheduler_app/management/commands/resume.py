from argparse import ArgumentParser
from typing import Any

from scheduler_app import actions
from scheduler_app.actions.control import CHANGEABLE_ON_RESUME
from scheduler_app.management.flags import add_setting_flags, given_settings
from scheduler_app.management.training import TrainingCommand
from scheduler_app.models import JobRun


class Command(TrainingCommand):
    help = "Continue from the last checkpoint, or extend a finished run. Length and budget are new totals."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "id", metavar="ID", help="An experiment, such as 7, or one of its runs, such as 7.2"
        )
        super().add_arguments(parser)
        add_setting_flags(parser, CHANGEABLE_ON_RESUME, defaults=None)

    def handle(self, id: str, **options: Any) -> None:
        with self.coordinating(options) as coordinator:
            actions.release_abandoned()
            follower = self.follower(JobRun.named(id))
            follower.skip_the_past()
            actions.resume(follower.runs, given_settings(options), coordinator=coordinator)
            self.log.say("It runs the code as it was submitted, without your edits since.", "dim")
            self.train_to_end(follower, coordinator)
