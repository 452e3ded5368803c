import shlex
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from django.conf import settings

from scheduler_app.errors import BadInput
from scheduler_app.management.base import RoundhouseCommand
from scheduler_app.management.overview import typed


class Command(RoundhouseCommand):
    help = "Write a starter job that trains as it is, for you to change."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "path",
            metavar="PATH",
            nargs="?",
            type=Path,
            default=Path("job.py"),
            help="A .py file, or a folder for job.py",
        )

    def handle(self, path: Path, **options: Any) -> None:
        path = path if path.suffix == ".py" else path / "job.py"
        starter = (settings.BASE_DIR / "templates" / "starter_job.py.txt").read_text()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("x") as file:
                file.write(starter)
        except FileExistsError as error:
            raise BadInput(f"{error.filename} exists already. Choose another name: init my_job.py") from None
        except OSError as error:
            raise BadInput(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
        self.screen.say(f"Wrote {path}. Train it: {typed(f'train {shlex.quote(str(path))}')}")
