import tempfile
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from scheduler_app import actions
from scheduler_app.actions.control import CHANGEABLE_ON_RESUME
from scheduler_app.management.flags import add_setting_flags, given_settings
from scheduler_app.management.script_words import laid_over, split_at_dashes
from scheduler_app.management.training import TrainingCommand
from scheduler_app.models import Job, JobRun
from scheduler_app.spec.archive import MAX_BYTES
from scheduler_app.spec.bundle import Label
from scheduler_app.spec.data import located
from scheduler_app.spec.project import whole_entry
from scheduler_app.spec.settings import Settings
from scheduler_app.spec.sources import packed

if TYPE_CHECKING:
    from roundhouse.client.connection import Connection


class Command(TrainingCommand):
    help = "Continue from the last checkpoint, or extend a finished run. Length and budget are new totals."

    usage = "ID [changes] [--job PATH] [--round N] [--output FILE] [--json] [--detach] [--check] [-- ARGS]"
    unknown_flag_hint = "A script's own flags go after --."
    reads = ("job",)
    script_args: list[str] = []

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "id", metavar="ID", help="An experiment, such as 7, or one of its runs, such as 7.2"
        )
        parser.add_argument(
            "--round",
            metavar="N",
            help="Go back to the checkpoint of that round, and drop all that came after",
        )
        super().add_arguments(parser)
        parser.add_argument(
            "--job", metavar="PATH", type=Path, help="Go on with this mended job, script or folder"
        )
        for flag in ("--packed", "--label"):  # how that comes from a laptop
            parser.add_argument(flag, help=SUPPRESS)
        parser.add_argument(
            "--args",
            dest="all_args",
            metavar="TEXT",
            help="Replace all of a script's arguments. Options after -- replace only their namesakes",
        )
        add_setting_flags(parser, [name for name in CHANGEABLE_ON_RESUME if name != "args"], defaults=None)

    def parse(self, argv: list[str]) -> dict[str, Any]:
        ours, self.script_args = split_at_dashes(argv)
        return super().parse(ours)

    def _args(self, before: list[str] | None, options: dict[str, Any]) -> list[str] | None:
        if options["all_args"] is not None:
            before = Settings.parse({"args": options["all_args"]}).args
        return laid_over(before or [], self.script_args) if self.script_args else before

    @contextmanager
    def prepare(self, connection: "Connection", options: dict[str, Any]) -> Iterator[list[str]]:
        """Mended code is packed here, where its imports are."""
        with super().prepare(connection, options) as added, tempfile.TemporaryDirectory() as scratch:
            if options["job"]:
                document = connection.json("GET", f"experiments/{options['id']}")
                settings = document["settings"]
                entry = whole_entry(document["job"]["entry"])
                data = located(settings["data"], Path())
                target = Path(scratch, "job.zip")
                args = self._args(settings["args"], options)
                include = settings["include"]
                label = Label.of(packed(options["job"], args, target, data, include=include, entry=entry))
                options["job"], added = (
                    target,
                    [*added, f"--packed={target}", f"--label={label.model_dump_json()}"],
                )
            yield added

    @contextmanager
    def _mended(self, run: JobRun, options: dict[str, Any]) -> Iterator[Job | None]:
        if not options["job"]:
            yield None
        elif not self.caller.is_remote:
            entry = whole_entry(run.job.entry)
            data = located(run.spec.data, Path())
            args = self._args(run.spec.args, options)
            include = run.spec.include
            with actions.tentative_snapshot(
                options["job"], args, data=data, include=include, entry=entry
            ) as job:
                yield job
        else:
            label = Label.model_validate_json(options["label"])
            with (
                self.caller.reading(Path(options["packed"]), MAX_BYTES) as bundle,
                actions.tentative_snapshot(bundle, label=label) as job,
            ):
                yield job

    def handle(self, id: str, **options: Any) -> None:
        with self.coordinating(options) as coordinator:
            actions.release_abandoned()
            follower = self.follower(JobRun.named(id))
            follower.skip_the_past()
            changes = given_settings(options) | {"round": options["round"]}
            if self.script_args or options["all_args"] is not None:
                changes["args"] = self._args(follower.runs[0].spec.args, options)
            with self._mended(follower.runs[0], options) as job:
                actions.resume(follower.runs, changes, job=job, coordinator=coordinator)
            if not job:
                self.log.say(
                    "It runs the code as it was submitted. For your edits since, add --job PATH.", "dim"
                )
            self.train_to_end(follower, coordinator)
