"""The end of a script's run, which its workers bring about.

    TRAINING -> FINISHING -> ENDING -> ENDED

A worker whose loop is over is FINISHING. Once all are, and the last merge is done, each gets the final
weights and is ENDING while it runs the rest of its script. The run is over when every script has ended.
"""

from scheduler_app.engine.core.commands import Finish, Note, ReleaseWorker, SendFinal, SendRestore
from scheduler_app.engine.core.roster import ABSENT, Phase, Worker
from scheduler_app.engine.core.situation import Situation

WITHOUT_RANK_0 = (
    "Finished without worker 0, so whatever only rank 0 saves is missing. `export` has the model."
)


class ScriptEndings:
    def __init__(self, run: Situation) -> None:
        self.run = run
        self.is_attached_past_training = False  # an earlier coordinator has sent the final weights
        self._last_steps: dict[int, int] = {}  # of the loops that are over, by rank

    @property
    def are_all_finishing(self) -> bool:
        return bool(self.run.workers_in(Phase.FINISHING)) and not self.run.workers_in(Phase.TRAINING)

    @property
    def last_step(self) -> int:
        """Of the longest loop among those that wait for the final weights."""
        return max(self._last_steps[worker.rank] for worker in self.run.workers_in(Phase.FINISHING))

    def end_loop(self, worker: Worker, step: int) -> None:
        if worker.phase is not Phase.TRAINING:
            return
        worker.phase = Phase.FINISHING
        lengths = set(self._last_steps.values())
        if len(lengths) == 1 and step not in lengths:
            text = (
                f"Worker {worker.rank} took {step:,} steps, and another {min(lengths):,}. For equal "
                "loops, write `for batch in run.shard(loader)` or `for step in range(run.step, total)`."
            )
            self.run.command(Note(text))
        self._last_steps[worker.rank] = step

    def hand_out_final_weights(self) -> None:
        run = self.run
        for worker in run.workers.values():
            if worker.rank == 0 and worker.phase is Phase.IDLE:  # its ending is run again
                run.command(SendRestore(0, run.ledger.step))
                worker.phase = Phase.FINISHING
            if worker.phase is Phase.FINISHING:
                worker.phase = Phase.ENDING
                run.command(SendFinal(worker.rank, run.ledger.step))
            elif self.is_attached_past_training and worker.phase in ABSENT and not worker.failure:
                continue  # it may only be slower to attach, and have files too
            elif worker.rank and worker.phase in (Phase.WAITING, Phase.STARTING, Phase.IDLE):
                self.do_without(worker)

    def end_script(self, worker: Worker) -> None:
        worker.phase = Phase.ENDED
        if not self._have_all_ended():
            self.run.command(ReleaseWorker(worker.rank))

    def finish_if_all_ended(self, notes: list[str]) -> None:
        if self._have_all_ended():
            without_rank_0 = "" if self.run.workers[0].phase is Phase.ENDED else WITHOUT_RANK_0
            self.run.command(Finish(" ".join(filter(None, [without_rank_0, *notes]))))

    def do_without(self, worker: Worker) -> None:
        worker.phase = Phase.GIVEN_UP
        self.run.command(ReleaseWorker(worker.rank))

    def _have_all_ended(self) -> bool:
        return all(worker.phase is Phase.ENDED for worker in self.run.remaining)
