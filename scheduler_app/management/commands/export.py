from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from scheduler_app.actions.going_back import round_from
from scheduler_app.errors import BadInput
from scheduler_app.management.base import RoundhouseCommand
from scheduler_app.management.caller import Needs
from scheduler_app.management.targets import save_model
from scheduler_app.models import JobRun
from scheduler_app.reports.run.files import files_in, folder_of
from scheduler_app.units import counted


class Command(RoundhouseCommand):
    help = "Save a run's model as safetensors, from its latest checkpoint. The run may still be training."
    needs = Needs.VIEWER
    writes = ("file", "files", "versions")

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("id", metavar="ID", help="A run, such as 7.2, or an experiment with one run")
        parser.add_argument("file", metavar="FILE", nargs="?", help="Such as model.safetensors")
        parser.add_argument(
            "--best", action="store_true", help="The best model by the `best` setting, not the latest"
        )
        parser.add_argument(
            "--round", metavar="N", help="The checkpoint of that round, as `keep-every` kept it"
        )
        parser.add_argument(
            "--extras", action="store_true", help="The trained tensors outside the model, in place of its own"
        )
        parser.add_argument(
            "--files", metavar="DIR", type=Path, help="Also copy what the job wrote to its output_dir"
        )
        parser.add_argument(
            "--versions",
            metavar="DIR",
            type=Path,
            help="Also copy its files from before restarts, and unfinished ones",
        )

    def handle(self, id: str, file: str | None, best: bool, files: Path | None, **options: Any) -> None:
        run = JobRun.find(id)
        extras = options["extras"]
        round = round_from(options["round"])
        versions = options["versions"]
        if file is None and (best or extras or round is not None or not (files or versions)):
            raise BadInput(f"Name the file to write: export {id} model.safetensors")
        for flag, folder in (("--files", files), ("--versions", versions)):
            if folder and self.caller.is_file(folder):
                raise BadInput(f"{flag} takes a folder, and {folder} is a file.")
        if file is not None:
            target = self.caller.writable(file)
            self.screen.say(
                save_model(run, target, best=best, extras=extras, round=round, caller=self.caller)
            )
        if files:
            where = "A script writes them under its working folder, and a job to its output_dir argument."
            none = f"Run {run} has brought back no files. {where}"
            self.copy(run.files_folder, files, none)
        set_aside = folder_of(run, versions=True)
        if versions:
            self.copy(set_aside, versions, f"Run {run} has no other versions of its files.")
        elif files and (count := len(files_in(set_aside))):
            self.screen.say(
                f"It also has {counted(count, 'version')} from before a restart, or unfinished: "
                f"export {run} --versions DIR"
            )

    def copy(self, source: Path, target: Path, if_empty: str) -> None:
        if count := len(files_in(source)):
            self.caller.copy_folder(source, target)
        self.screen.say(f"Copied {counted(count, 'file')} to {target}." if count else if_empty)
