"""Where a run's weights are merged, and how much a loss of that place would cost."""

from datetime import UTC, datetime

from scheduler_app.models import LIVE, JobRun
from scheduler_app.reports.formats import age, one_line


def merging_node(run: JobRun) -> str:
    """Its name, or "" for the coordinator."""
    return one_line(run.account.get("merged_on", ""))


def safekeeping_facts(run: JobRun) -> dict[str, str]:
    facts = {}
    if run.rounds_done and run.settings["backend"] != "local":
        facts["Merged on"] = merging_node(run) or "the coordinator"
    if run.rounds_saved:
        facts["Checkpoint"] = _newest_checkpoint(run)
    return facts


def _newest_checkpoint(run: JobRun) -> str:
    """Earlier releases stored no time, and the first no step."""
    pointer = run.checkpoints[0]
    place = f"step {pointer['steps']:,}" if pointer.get("steps") else f"round {pointer['rounds'] - 1:,}"
    if run.state not in LIVE or "at" not in pointer:
        return place
    return f"{place}, {age(datetime.fromtimestamp(pointer['at'], UTC))} old"
