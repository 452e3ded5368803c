from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from scheduler_app.actions.going_back import round_from
from scheduler_app.errors import BadInput
from scheduler_app.management.base import RoundhouseCommand
from scheduler_app.management.caller import Needs
from scheduler_app.management.targets import save_model
from scheduler_app.models import JobRun
from scheduler_app.units import counted


class Command(RoundhouseCommand):
    help = "Save a run's model as safetensors, from its latest checkpoint. The run may still be training."
    needs = Needs.VIEWER
    writes = ("file", "files")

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

    def handle(self, id: str, file: str | None, best: bool, files: Path | None, **options: Any) -> None:
        run = JobRun.find(id)
        extras, round = options["extras"], round_from(options["round"])
        if file is None and (best or extras or round is not None or not files):
            raise BadInput(f"Name the file to write: export {id} model.safetensors")
        if files and self.caller.is_file(files):
            raise BadInput(f"--files takes a folder, and {files} is a file.")
        if file is not None:
            target = self.caller.writable(file)
            self.screen.say(
                save_model(run, target, best=best, extras=extras, round=round, caller=self.caller)
            )
        if files:
            self.copy_files(run, files)

    def copy_files(self, run: JobRun, folder: Path) -> None:
        count = sum(path.is_file() for path in run.files_folder.rglob("*"))
        if not count:
            self.screen.say(
                f"Run {run} has brought back no files. A job writes them to its output_dir argument."
            )
            return
        self.caller.copy_folder(run.files_folder, folder)
        self.screen.say(f"Copied {counted(count, 'file')} to {folder}.")
