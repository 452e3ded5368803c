"""What a resume may do with a script: extend one that has finished, and change its number of workers."""

from scheduler_app.engine.storage.restore_points import (
    for_extension,
    from_last_restore_point,
    is_tied_to_its_nodes,
)
from scheduler_app.errors import Advice, BadInput
from scheduler_app.models import ENDED, JobRun, State
from scheduler_app.spec.settings import Settings


def can_be_extended(run: JobRun) -> bool:
    """A program that resumes needs nothing of ours."""
    return run.settings["resumes"] or for_extension(run.checkpoints) is not None


def why_not_extend(run: JobRun, settings: Settings, *, is_mended: bool) -> BadInput | None:
    if not can_be_extended(run):
        return _has_no_state(run)
    if is_mended or settings.args != run.spec.args or not settings.params.items() <= run.spec.params.items():
        return None
    advice = Advice(f"as in `resume {run} -- --epochs 20`", "in args")
    text = f"The script of run {run} has ended. To train on, give it a higher total, {advice}."
    return BadInput(text, "args", advice=advice)


def _has_no_state(run: JobRun) -> BadInput:
    if not run.rounds_done:
        return BadInput(
            f"The script of run {run} has ended, and would begin at its top again. Run it anew, and set "
            "resumes if it goes on from a checkpoint of its own."
        )
    by_command = f"run it again with --init-from {run}"
    for pointer in from_last_restore_point(run.checkpoints)[:1]:
        if pointer.get("state_place"):
            going_back = f"add --round {pointer['rounds'] - 1}, which goes back to step {pointer['steps']:,}"
            by_command = f"{going_back}, or {by_command}"
    advice = Advice(by_command, f"press Run again and set init-from to {run}")
    return BadInput(
        f"The script of run {run} has ended with no state to go on from. That takes a loop over run.epochs "
        f"or from run.step that runs to its end, a trainer, or resumes. To train on, {advice}.",
        advice=advice,
    )


def check_nodes_may_change(run: JobRun) -> None:
    if run.state not in ENDED:
        advice = Advice("Stop it, then resume it with --nodes", "Stop it, then resume it with other nodes")
        raise BadInput(
            f"A script plans its data by its nodes as it starts. {advice}.", "nodes", advice=advice
        )
    if is_tied_to_its_nodes(_going_on_from(run)):
        raise BadInput(
            f"nodes cannot change for run {run}: its restore point does not say where in the data its loop "
            f"was. Resume it as it is, or run it anew with --init-from {run}.",
            "nodes",
        )


def prepare(run: JobRun, settings: Settings) -> None:
    """Changes the checkpoints of a script that is about to go on, without saving it."""
    run.checkpoints = _going_on_from(run)
    if run.checkpoints and settings.nodes != run.spec.nodes:
        # So no script is taken over that a node still runs, with its share of the old number.
        newest, *older = run.checkpoints
        run.checkpoints = [newest | {"went_back": True}, *older]
    if settings.args != run.spec.args or settings.nodes != run.spec.nodes:
        run.steps_planned = 0  # until it says


def _going_on_from(run: JobRun) -> list[dict]:
    return (for_extension(run.checkpoints) if run.state == State.FINISHED else None) or run.checkpoints
