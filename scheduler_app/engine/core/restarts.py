"""When a lost worker is started again, and when the run has too few left to go on."""

from scheduler_app.engine.core.commands import Note
from scheduler_app.engine.core.failures import LINK_FAILURES, WorkerFailure
from scheduler_app.engine.core.roster import Phase, Worker
from scheduler_app.engine.core.situation import Situation
from scheduler_app.errors import RunFailed

BACK_OFF = (0.5, 2.0, 8.0, 30.0)
RETRY_SECONDS = 2.0  # for a machine that is away
LONGEST_RETRY = 300.0
TRIES_OF_A_FAULT = 3  # before an exception in a run that has trained is called the job's
DIVERGED = (
    "Training diverged: no update was finite, even with bad batches set aside. The last good model is kept. "
    "Try a lower lr, and check the data for NaN."
)


def plan_restart(run: Situation, worker: Worker, failure: WorkerFailure, *, after_sleep: bool) -> None:
    """Leaves the worker WAITING, or GIVEN_UP."""
    is_repeat = worker.failure and worker.failure.signature == failure.signature
    worker.repeats = worker.repeats + 1 if is_repeat else 1
    worker.failure = failure
    worker.phase = Phase.WAITING
    if run.model_source == worker.rank:
        run.model_source = None

    # Restarts are not used up by our own sleep, nor on a machine that is away and may come back.
    is_away = failure.reason == "unreachable" and (run.has_started or run.policy.resumes)
    if is_away or (after_sleep and failure.reason in LINK_FAILURES):
        worker.absences += 1
        worker.start_at = run.now + _retry_delay(run, worker.absences)
    elif worker.failures < run.policy.max_restarts:
        worker.start_at = run.now + BACK_OFF[min(worker.failures, len(BACK_OFF) - 1)]
        worker.failures += 1
    else:
        worker.phase = Phase.GIVEN_UP
        failures = worker.failures + 1
        run.command(
            Note(f"Worker {worker.rank} is given up after {failures} failures in a row (max-restarts).")
        )


def check_viable(run: Situation) -> None:
    """Raises RunFailed, with the likeliest cause."""
    remaining = run.remaining
    tries = TRIES_OF_A_FAULT if run.progress.rounds or run.policy.resumes else 1
    faults = [worker.failure for worker in remaining if worker.failure and worker.repeats >= tries]
    signatures = {fault.signature for fault in faults}
    is_same_everywhere = len(faults) == len(remaining) and len(signatures) == 1
    if is_same_everywhere and faults[0].signature:
        raise _as_run_failure(faults[0])
    check_enough_remain(run)


def check_enough_remain(run: Situation) -> None:
    remaining = run.remaining
    if len(remaining) >= run.policy.min_nodes:
        return
    final = [worker.failure for worker in run.workers_in(Phase.GIVEN_UP) if worker.failure]
    if final and all(failure.signature for failure in final):
        raise _as_run_failure(final[0])
    if final and all(failure.reason == "not_finite" for failure in final):
        raise RunFailed("diverged", DIVERGED)
    causes = [
        f"\n  worker {rank}: {worker.failure.headline}"
        for rank, worker in run.workers.items()
        if worker.failure
    ]
    raise RunFailed(
        "nodes_lost",
        f"Workers with restarts left: {len(remaining)}, below min-nodes ({run.policy.min_nodes}). "
        f"Mend the cause, then resume the run.{''.join(causes[:8])}",
    )


def _retry_delay(run: Situation, absences: int) -> float:
    if len(run.live) < run.policy.min_nodes:
        # One that the run waits for is tried every few seconds at first, and then every minute.
        return max(RETRY_SECONDS, min(absences / 10, 60))
    return min(RETRY_SECONDS ** min(absences, 9), LONGEST_RETRY)


def _as_run_failure(fault: WorkerFailure) -> RunFailed:
    return RunFailed("system_error" if fault.reason == "too_large" else "job_error", str(fault))
