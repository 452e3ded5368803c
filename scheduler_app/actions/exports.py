from pathlib import Path

from scheduler_app.actions.going_back import checkpoints_of
from scheduler_app.errors import BadInput
from scheduler_app.models import JobRun


def export_model(
    run: JobRun, target: Path, *, best: bool = False, extras: bool = False, round: int | None = None
) -> list[str]:
    """Writes the run's latest or best model, or that of `round`. Returns what the user should know of it."""
    if best and round is not None:
        raise BadInput("The best model has a round of its own. Give best or round, not both.", "round")
    run.refresh_from_db(fields=["checkpoints"])
    if run.is_unjoined and not run.checkpoints:
        advice = f"What it saved itself is among its files: `export {run} --files DIR`."
        raise BadInput(f"Run {run} has no model, since its script has merged no round. {advice}")
    if not run.checkpoints:
        raise BadInput(f"Run {run} has no model{'' if run.ended else ' yet'}: nothing was checkpointed.")
    if best and run.is_script:
        raise BadInput(f"A script keeps its own best model, among its files: `export {run} --files DIR`.")
    if best and not run.checkpoints[0]["best"]:
        raise BadInput(f"Run {run} has kept no best model. That needs a setting such as best=accuracy:max.")

    from scheduler_app.engine.export import export  # imports torch

    while True:
        pointers = run.checkpoints
        wanted = pointers if round is None else checkpoints_of(run, round)
        try:
            return export(run.folder, wanted, target, best=best, extras=extras)
        except BadInput:
            run.refresh_from_db(fields=["checkpoints"])
            if run.checkpoints == pointers:  # otherwise a live run pruned them meanwhile
                raise
