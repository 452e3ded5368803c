"""Files that a command is asked to write."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from scheduler_app import actions
from scheduler_app.errors import BadInput, RoundhouseError
from scheduler_app.models import JobRun
from scheduler_app.reports.formats import size
from scheduler_app.reports.results import best_model_text, model_caveat, model_round

INPUT_SUFFIXES = (".py", ".yaml", ".yml", ".zip")


def writable(name: str) -> Path:
    """Refuses a file that could not be written, before any work goes into it. Leaves nothing behind."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    try:
        if path.is_dir() or name.endswith("/"):
            raise BadInput(f"{name or '.'} is a folder. Name a file in it.")
        if not path.parent.is_dir():
            raise BadInput(f"Cannot write {name}: there is no folder {path.parent}. Make it first.")
        if path.suffix.lower() in INPUT_SUFFIXES and path.exists():
            raise BadInput(
                f"{name} looks like a job or its settings, and would be overwritten. Choose another name."
            )
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise BadInput(f"Cannot write {name}: it is read-only, or no ordinary file. Choose another name.")
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise BadInput(f"Cannot write {name}: {error.strerror}. Choose another place.") from None
    return path


def save_model(run: JobRun, target: Path, *, best: bool = False) -> str:
    """Returns what to tell the user."""
    with writing(target):
        remarks = actions.export_model(run, target, best=best)
    if best and (score := best_model_text(run)):
        remarks.insert(0, f"The best model has {score}.")
    elif not best and (round := model_round(run)) is not None:
        remarks.insert(0, model_caveat(run) or f"The latest checkpoint is from round {round}.")
    if target.suffix != ".safetensors":
        remarks.append("Whatever its name, read it with safetensors.torch.load_file and not torch.load.")
    return "\n".join([f"Saved {target} ({size(target.stat().st_size)}).", *remarks])


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RoundhouseError(f"Cannot write {path}: {error.strerror or error}.") from None
