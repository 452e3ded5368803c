"""Finding a kept checkpoint by its round, and making it a run's latest."""

from functools import partial
from pathlib import Path
from typing import Any

from django.db import transaction

from scheduler_app.engine.events import Kind
from scheduler_app.errors import BadInput
from scheduler_app.models import JobRun, State
from scheduler_app.protocol.contract import LOGGED_SAMPLE

MOST_NAMED = 12


def round_from(given: Any) -> int | None:
    if given is None:
        return None
    if not ((text := str(given)).isascii() and text.isdigit() and len(text) < 19):
        raise BadInput(f"round cannot be {text:.40}: it takes a round's number.", "round")
    return int(text)


def checkpoints_of(run: JobRun, round: int) -> list[dict[str, Any]]:
    """Those that end with `round`, newest first. The one that a script had finished with comes before."""
    if found := [pointer for pointer in run.checkpoints if pointer["rounds"] == round + 1]:
        return sorted(found, key=lambda pointer: not _is_a_trainers_result(pointer))
    nearest = sorted(sorted(run.kept_rounds, key=lambda kept_round: abs(kept_round - round))[:MOST_NAMED])
    some = "The nearest are" if len(nearest) < len(run.kept_rounds) else "It has"
    has = f" {some} those of rounds {', '.join(map(str, nearest))}." if nearest else ""
    advice = "" if run.settings["keep_every"] else " To keep more, start a run with keep-every."
    raise BadInput(f"Run {run} has no checkpoint of round {round}.{has}{advice}", "round")


def _is_a_trainers_result(pointer: dict[str, Any]) -> bool:
    """Its best weights, say, which it has loaded at its end."""
    return bool(pointer.get("finished")) and not pointer["state"]


def as_it_was(run: JobRun, round: int | None) -> JobRun:
    """Changes `run`, without saving it, as if it had been stopped after `round`."""
    if round is None:
        return run
    pointer = min(checkpoints_of(run, round), key=run.checkpoints.index)
    if not (run.folder / pointer["file"]).exists():
        raise BadInput(f"The checkpoint of round {round} is gone from {run.folder}. Choose another.", "round")
    if run.state == State.FINISHED and pointer["rounds"] < run.rounds_saved:
        run.state = State.KILLED
    run.checkpoints = [pointer | {"went_back": True}, *run.checkpoints[run.checkpoints.index(pointer) + 1 :]]
    return run


def announce(run: JobRun, round: int) -> None:
    """In the transaction that saves the run. Its next attempt drops the later records and checkpoints."""
    steps = run.checkpoints[0]["steps"]
    text = f"Going back to the checkpoint of round {round}, at step {steps:,}. What came after it is dropped."
    run.append_event(Kind.NOTE, text=text, warning=False)
    transaction.on_commit(partial(_drop_samples, run.files_folder, steps))


def _drop_samples(folder: Path, steps: int) -> None:
    for path in folder.glob("samples/*/*"):
        logged = LOGGED_SAMPLE.fullmatch(path.relative_to(folder).as_posix())
        if logged and int(logged["step"]) > steps and path.is_file():
            path.unlink(missing_ok=True)
