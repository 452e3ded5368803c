from argparse import SUPPRESS, ArgumentParser
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from roundhouse.client import Unreachable
from scheduler_app import actions
from scheduler_app.actions import renting
from scheduler_app.actions.submission import warnings_of
from scheduler_app.backends.cloud.provider import RENTING_BACKEND
from scheduler_app.errors import BadInput
from scheduler_app.management.flags import add_setting_flags, given_settings
from scheduler_app.management.overview import typed
from scheduler_app.management.terminal.tasks import showing_tasks
from scheduler_app.management.training import TrainingCommand
from scheduler_app.models import Experiment
from scheduler_app.reports.formats import one_line
from scheduler_app.spec.scripts import settings_for
from scheduler_app.spec.sources import requested

if TYPE_CHECKING:
    from roundhouse.client.connection import Connection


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
        self.add_training_arguments(parser)
        parser.add_argument(
            "--dry-run", action="store_true", help="Try a few steps on one worker, and project time and cost"
        )
        add_setting_flags(parser, settings_for(script=False))

    def add_training_arguments(self, parser: ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument("--submitted", dest="id", help=SUPPRESS)

    def flags(self, options: dict[str, Any]) -> dict[str, Any]:
        return given_settings(options)

    def take_options(self, options: dict[str, Any]) -> None:
        for flag in ("output", "detach", "check"):
            if options["dry_run"] and options[flag]:
                raise BadInput(f"--{flag} needs a real run. Leave out --{flag} or --dry-run.")
        super().take_options(options)

    @contextmanager
    def prepare(self, connection: "Connection", options: dict[str, Any]) -> Iterator[list[str]]:
        """The job is on this machine, so it is submitted from here. The server does the rest."""
        from roundhouse.client.submission import submit

        self.take_options(options)
        with showing_tasks(self.aside) as on_task:
            how = {"dry_run": options["dry_run"], "on_task": on_task}
            id = submit(connection, options["source"], self.flags(options), **how)["id"]
        try:
            yield [f"--submitted={id}"]
        except Unreachable as error:
            raise Unreachable(f"{error} To follow this one: {typed(f'logs {id} -f')}") from None
        except KeyboardInterrupt:  # It may have come before the server's part was ready for it.
            connection.json("POST", f"experiments/{id}/stop", repeatable=False)
            raise

    def handle(self, **options: Any) -> None:
        self.asked = source, flags = options["source"], self.flags(options)
        with self.coordinating(options) as coordinator:
            if self.caller.is_remote:
                experiment = Experiment.find(options["id"])
            else:
                with showing_tasks(self.aside) as on_task:
                    how = {"coordinator": coordinator, "dry_run": options["dry_run"], "on_task": on_task}
                    experiment = submit(source, flags, **how)
            if self.detached:  # A run that is followed has these in its log.
                for warning in warnings_of(experiment):
                    self.aside.say(f"Warning: {warning}", "yellow")
            elif experiment.is_set and experiment.spec.backend == RENTING_BACKEND:
                self.quote_set(experiment)
            self.train_to_end(self.follower(experiment.runs.all()), coordinator)

    def quote_set(self, experiment: Experiment) -> None:
        """Prints the whole set's price, since each run's log gives only its own share."""
        with suppress(BadInput):  # The runs will meet the same obstacle, and report it.
            runs = [run.spec for run in experiment.runs.all()]
            _, quote = renting.search(*runs, job=experiment.job, kept=renting.kept_for(experiment.owner))
            self.log.say(one_line(f"The set rents up to {quote}"), "bold")


def submit(source: Path, flags: dict[str, Any], **how: Any) -> Experiment:
    with requested(source, flags) as request:
        packing: dict[str, Any] = {"data": request.data, "include": request.include, "entry": request.entry}
        with actions.tentative_snapshot(request.path, request.args, **packing) as job:
            return actions.submit(job, request.settings(job.outline), **how)
