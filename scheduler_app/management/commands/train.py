from argparse import ArgumentParser
from contextlib import suppress
from pathlib import Path
from typing import Any

from scheduler_app import actions
from scheduler_app.actions import renting
from scheduler_app.actions.jobs import script_examples
from scheduler_app.actions.submission import warnings_of
from scheduler_app.backends.cloud.provider import RENTING_BACKEND
from scheduler_app.errors import BadInput
from scheduler_app.management.flags import add_setting_flags, given_settings
from scheduler_app.management.training import TrainingCommand
from scheduler_app.models import Experiment
from scheduler_app.reports.formats import one_line
from scheduler_app.spec.plan import layered
from scheduler_app.spec.scripts import settings_for, with_placeholders
from scheduler_app.spec.yaml_file import ExperimentFile, is_yaml


class Command(TrainingCommand):
    help = "Train a job here and now. Flags win over a YAML file, and that over the job's own header."
    usage = "JOB_OR_YAML [settings] [--output FILE] [--json] [--detach] [--dry-run] [--check]"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "source",
            metavar="JOB_OR_YAML",
            type=Path,
            help="A job's file, folder or zip, an example's name, or a YAML file",
        )
        super().add_arguments(parser)
        parser.add_argument(
            "--dry-run", action="store_true", help="Try a few steps on one worker, and project time and cost"
        )
        add_setting_flags(parser, settings_for(script=False))

    def handle(self, source: Path, dry_run: bool, **options: Any) -> None:
        for flag in ("output", "detach", "check"):
            if dry_run and options[flag]:
                raise BadInput(f"--{flag} needs a real run. Leave out --{flag} or --dry-run.")
        self.start(source, given_settings(options), options, dry_run=dry_run)

    def start(
        self, source: Path, flags: dict[str, Any], options: dict[str, Any], *, dry_run: bool = False
    ) -> None:
        self.asked = source, flags
        with self.coordinating(options) as coordinator:
            experiment = submit(source, flags, coordinator=coordinator, dry_run=dry_run)
            if coordinator is None:  # A run that starts here has these in its log.
                for warning in warnings_of(experiment):
                    self.aside.say(f"Warning: {warning}", "yellow")
            if coordinator and experiment.is_set and experiment.spec.backend == RENTING_BACKEND:
                self.quote_set(experiment)
            self.train_to_end(self.follower(experiment.runs.all()), coordinator)

    def quote_set(self, experiment: Experiment) -> None:
        """Prints the whole set's price, since each run's log gives only its own share."""
        with suppress(BadInput):  # The runs will meet the same obstacle, and report it.
            _, quote = renting.search(*(run.spec for run in experiment.runs.all()), job=experiment.job)
            self.log.say(one_line(f"The set rents up to {quote}"), "bold")


def submit(source: Path, flags: dict[str, Any], **how: Any) -> Experiment:
    if not is_yaml(source):
        with actions.tentative_snapshot(source, flags.get("args")) as job:
            return actions.submit(job, flags, **how)
    file = ExperimentFile(source)
    with file.naming_lines(except_for=flags):
        args = flags.get("args", file.args())
        examples = actions.examples() if args is None else script_examples()
        with actions.tentative_snapshot(file.job(examples), args) as job:
            outline = job.outline if args is None else with_placeholders(job.outline, args)
            return actions.submit(job, layered(file.settings(outline), flags), **how)
