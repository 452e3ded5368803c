"""A job's evaluations: which worker makes each, and when a lack of gain ends the run.

While nobody trains, an evaluation is *exact*, and the next round waits for it. With overlap a worker
evaluates the base that it holds, and the others train on.
"""

from scheduler_app.engine.core.commands import KeepEvaluation, StartEvaluation
from scheduler_app.engine.core.failures import WorkerFailure
from scheduler_app.engine.core.restarts import TRIES_OF_A_FAULT
from scheduler_app.engine.core.roster import Phase
from scheduler_app.engine.core.situation import Situation
from scheduler_app.errors import RunFailed


class Evaluations:
    def __init__(self, run: Situation) -> None:
        self.run = run
        self.is_due = False
        self.closing_message = ""
        self._failures = 0

    def load(self) -> None:
        """A checkpoint may have been saved before its round's evaluation."""
        progress = self.run.progress
        self.is_due = progress.evaluated < progress.rounds and self.run.schedule.evaluation_is_due()
        self._check_patience()

    @property
    def holds_up_training(self) -> bool:
        return not self.run.open and (self.is_due or self.run.evaluation is not None)

    def start_if_due(self) -> None:
        run = self.run
        if not self.is_due or run.evaluation or run.is_round_open:
            return
        is_exact = not run.open
        able = run.live if is_exact else run.workers_in(Phase.TRAINING)
        if not able:
            return
        worker = min(able, key=lambda candidate: (candidate.phase is Phase.JOINING, candidate.failures))
        if not is_exact:
            worker.phase = Phase.LAGGING
        self.is_due = False
        run.evaluation = StartEvaluation(worker.rank, run.progress, is_exact)
        run.command(run.evaluation)

    def take_result(self, rank: int, result: dict[str, float]) -> None:
        run = self.run
        if not run.evaluation or run.evaluation.rank != rank:
            return
        evaluated = run.evaluation.progress
        best_before = run.progress.best
        run.progress = run.progress.with_result(
            result, evaluated.rounds, run.policy.length.total, run.policy.best
        )
        run.evaluation = None
        self._failures = 0
        run.command(KeepEvaluation(evaluated, result, is_best=run.progress.best != best_before))
        self._check_patience()

    def note_loss(self, rank: int, failure: WorkerFailure) -> None:
        run = self.run
        if not run.evaluation or run.evaluation.rank != rank:
            return
        run.evaluation = None
        self.is_due = True
        # With overlap a merged update forgives the worker in between, so this is counted for the run.
        if failure.signature and run.open:
            self._failures += 1
        if self._failures >= TRIES_OF_A_FAULT:
            raise RunFailed("job_error", str(failure))

    def _check_patience(self) -> None:
        run = self.run
        patience = run.policy.patience
        waited = run.progress.waited(run.policy.length.total)
        if patience and waited >= patience and not run.schedule.is_over:
            self.closing_message = f"Finished early: {patience} evaluations without gain (patience)."
            run.schedule.end_early()
