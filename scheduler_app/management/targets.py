"""Saving a model for the user."""

from pathlib import Path

from scheduler_app import actions
from scheduler_app.management.caller import Caller
from scheduler_app.models import JobRun
from scheduler_app.reports.formats import size
from scheduler_app.reports.run.results import best_model_text, model_caveat, model_round


def save_model(
    run: JobRun,
    target: Path,
    *,
    best: bool = False,
    extras: bool = False,
    round: int | None = None,
    caller: Caller | None = None,
) -> str:
    """Returns what to tell the user."""
    with (caller or Caller()).writing(target) as path:
        remarks = actions.export_model(run, path, best=best, extras=extras, round=round)
        saved = size(path.stat().st_size)
    if round is not None:
        remarks.insert(0, f"This is the checkpoint of round {round}.")
    elif best and (score := best_model_text(run)):
        remarks.insert(0, f"The best model has {score}.")
    elif not best and (latest := model_round(run)) is not None:
        remarks.insert(0, model_caveat(run) or f"The latest checkpoint is from round {latest}.")
    if target.suffix != ".safetensors":
        remarks.append("Whatever its name, read it with safetensors.torch.load_file and not torch.load.")
    return "\n".join([f"Saved {target} ({saved}).", *remarks])
