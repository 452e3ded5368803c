from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from scheduler_app import actions
from scheduler_app.management.flags import add_setting_flags, given_settings
from scheduler_app.management.training import TrainingCommand
from scheduler_app.models import Coordinator, Experiment
from scheduler_app.spec.plan import layered
from scheduler_app.spec.settings import Settings
from scheduler_app.spec.yaml_file import ExperimentFile, is_yaml


class Command(TrainingCommand):
    help = "Train a job here and now. Flags win over a YAML file, and that over the job's own header."
    usage = "JOB_OR_YAML [settings] [--output FILE] [--json] [--detach] [--check]"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "source",
            metavar="JOB_OR_YAML",
            type=Path,
            help="A job's file, folder or zip, an example's name, or a YAML file",
        )
        super().add_arguments(parser)
        add_setting_flags(parser, Settings.model_fields)

    def handle(self, source: Path, **options: Any) -> None:
        with self.coordinating(options) as coordinator:
            experiment = submit(source, given_settings(options), coordinator)
            self.see_through(self.follower(experiment.runs.all()), coordinator)


def submit(source: Path, flags: dict[str, Any], coordinator: Coordinator | None) -> Experiment:
    if not is_yaml(source):
        return actions.submit(actions.snapshot(source), flags, coordinator=coordinator)
    file = ExperimentFile(source)
    with file.naming_lines(except_for=flags):
        job = actions.snapshot(file.job(actions.examples()))
        return actions.submit(job, layered(file.settings(job.outline), flags), coordinator=coordinator)
