"""What becomes of a script's run when a worker is lost, and how another comes in. It is a part of in_step.py.

A script starts only at a restore point. So a lost worker's replacement waits for the next, and the others go
on without its rows. Worker 0 cannot be done without, since it writes the files and makes the decisions. If
the run is past its last restore point when that one is lost, or too few are left, all start over from there.

A program that has opened a world of ranks (collectives.py) can take in no latecomer. So once a replacement is
ready, all start over together: from a fresh restore point, or from the program's own files. A program that
can do neither goes on without the lost worker, and starts from its top only if too few are left.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from scheduler_app.engine.core import commands
from scheduler_app.engine.core.collectives import Collectives
from scheduler_app.engine.core.failures import LINK_FAILURES, WorkerFailure
from scheduler_app.engine.core.keeping import Keeping
from scheduler_app.engine.core.restarts import (
    TRIES_OF_A_FAULT,
    check_enough_remain,
    check_viable,
    plan_restart,
)
from scheduler_app.engine.core.roster import ABSENT, AT_WORK, Phase, Worker
from scheduler_app.engine.core.script_endings import ScriptEndings
from scheduler_app.engine.core.situation import Policy, Situation
from scheduler_app.errors import RunFailed
from scheduler_app.protocol.contract import CANNOT_GO_ON
from scheduler_app.protocol.messages import Keep, Restarts

LONG_LIFE = 600.0  # seconds after which a script that never joins is forgiven its earlier failures
MACHINE_FAILURES = (*LINK_FAILURES, "unfit")
SAY_RESUMES = (
    "The program could only start from its top. If it goes on from a checkpoint of its own, set resumes."
)
NOT_AGAIN = "Training was over, and `export` has the model. A resume would train it all again."


@dataclass
class Scripts:
    """What the pacing has learnt of the workers' scripts, since they last started over."""

    restarts: Restarts = "in place"
    advice: str = ""  # for a loop that cannot go on after a restart
    has_merged: bool = False
    has_attached: bool = False  # to worker 0's, as an earlier coordinator left it
    taken_over: dict[int, int] = field(default_factory=dict)  # their steps, until their meeting is merged
    alone_since: float | None = None  # the only worker runs its script, and has not joined


def quorum(run: Situation) -> int:
    """For the last intervals one worker will do."""
    return 1 if run.is_all_planned else run.policy.min_nodes


class Replacements:
    def __init__(
        self,
        run: Situation,
        scripts: Scripts,
        keeping: Keeping,
        endings: ScriptEndings,
        world: Collectives,
        take_back: Callable[[Worker], None],
    ) -> None:
        self.run = run
        self.scripts = scripts
        self.keeping = keeping
        self.endings = endings
        self.world = world
        self.take_back = take_back

    # Newcomers.

    def note_restore_point(self) -> None:
        if self.keeping.is_awaited and self._is_worth_restarting():
            self.start_over(lender=None)

    def note_merge(self) -> None:
        if self.scripts.advice:  # nobody can come in any more
            for worker in self.run.remaining:
                if worker.phase not in AT_WORK:
                    self.endings.do_without(worker)

    def see_to_newcomers(self) -> None:
        run, keeping = self.run, self.keeping
        is_known = run.has_model or not run.policy.resumes
        has_nothing_to_lose = is_known and not (self.scripts.has_merged or self.scripts.has_attached)
        if 0 in self.world.newcomers or (self.world.newcomers and has_nothing_to_lose) or self._is_split():
            self.start_over(lender=None)
        elif run.is_all_planned or (
            run.has_started and (self.scripts.restarts == "from its top" or self.scripts.advice)
        ):
            for rank in list(self.world.newcomers):
                self.world.forget(rank)
                self.endings.do_without(run.workers[rank])
        elif not (self.world.newcomers and self._is_worth_restarting()):
            keeping.is_awaited = False
        elif self.scripts.restarts == "from its files":
            self.start_over(lender=None)
        elif keeping.is_possible and not keeping.is_awaited:
            keeping.is_awaited = True
            run.command(commands.Send(keeping.keeper or 0, Keep()))

    def _is_split(self) -> bool:
        """An earlier coordinator has started only part of the world, which cannot train without the rest."""
        waiting = {worker.rank for worker in self.run.workers_in(Phase.IDLE)} - self.scripts.taken_over.keys()
        members = [worker for worker in self.run.remaining if self.world.has_member(worker.rank)]
        are_too_few = bool(self.world.newcomers) and len(members) < self.run.policy.min_nodes
        if are_too_few and not self.run.has_started:
            return True
        return bool(self.scripts.taken_over) and any(self.world.has_member(rank) for rank in waiting)

    def _is_worth_restarting(self) -> bool:
        run = self.run
        return bool(run.workers_in(Phase.TRAINING)) and not (
            run.is_all_planned or run.workers_in(Phase.FINISHING)
        )

    # Losing workers.

    def lose(self, worker: Worker, failure: WorkerFailure, *, after_sleep: bool = False) -> None:
        run = self.run
        if self.scripts.alone_since is not None and run.now - self.scripts.alone_since > LONG_LIFE:
            worker.failures = 0
        self.scripts.alone_since = None
        if worker.phase is Phase.ENDED:
            return
        was_in_world = self.world.has_member(worker.rank)
        self.world.forget(worker.rank)
        was_here = worker.phase not in ABSENT
        is_complete = run.is_all_planned and not run.open
        # Once the model is complete, nothing is gained by running the same faulty ending again.
        is_faulty_ending = failure.signature and is_complete and was_here
        # Under torchrun one rank's exception ends them all, and nothing here could take the rank's place.
        has_never_trained = was_in_world and not (run.furthest_step or run.policy.resumes)
        is_beyond_repair = failure.signature and (
            has_never_trained or (was_here and self.scripts.restarts == "from its top")
        )
        if is_faulty_ending or is_beyond_repair or failure.signature == CANNOT_GO_ON:
            raise RunFailed("job_error", str(failure))
        self.take_back(worker)
        self.scripts.taken_over.pop(worker.rank, None)
        if worker.rank == 0 and was_here and failure.reason in MACHINE_FAILURES and run.ledger.step:
            self.keeping.is_at_restore_point = False  # its last files have not come back

        if is_complete and worker.rank:
            self.endings.do_without(worker)
        elif self.scripts.advice and run.ledger.step:
            self._lose_for_good(worker, failure, needed=1 if is_complete else run.policy.min_nodes)
        elif self._can_do_without(worker):
            self.endings.do_without(worker)
            run.command(commands.Note(f"Worker {worker.rank} is not replaced. {SAY_RESUMES}"))
        elif is_complete and was_here and self.scripts.restarts == "from its top":
            raise RunFailed("nodes_lost", f"Worker {worker.rank} was lost: {failure.headline}. {NOT_AGAIN}")
        else:
            plan_restart(run, worker, failure, after_sleep=after_sleep)
            run.policy = replace(run.policy, min_nodes=quorum(self.run))
            check_viable(run)
            self._replace(worker, failure, was_in_world=was_in_world)

    def _can_do_without(self, worker: Worker) -> bool:
        """Rather than start the program from its top."""
        run = self.run
        others = [
            other for other in run.workers_in(*AT_WORK, Phase.ENDING, Phase.ENDED) if other is not worker
        ]
        return (
            self.scripts.restarts == "from its top"
            and run.ledger.step > 0
            and len(others) >= quorum(self.run)
        )

    def _lose_for_good(self, worker: Worker, failure: WorkerFailure, *, needed: int) -> None:
        self.endings.do_without(worker)
        if len(self.run.remaining) >= needed:
            self.run.command(commands.Note(f"Worker {worker.rank} is not replaced. {self.scripts.advice}"))
        elif failure.signature:
            raise RunFailed("job_error", str(failure))
        else:
            raise RunFailed(
                "job_error",
                f"Worker {worker.rank} was lost: {failure.headline}. {self.scripts.advice} The run keeps its "
                "checkpoint, and `resume --job` goes on with the mended script.",
            )

    def _replace(self, worker: Worker, failure: WorkerFailure, *, was_in_world: bool) -> None:
        """Has all start over, unless the others can go on until its replacement comes in."""
        run = self.run
        if worker.rank == 0 and failure.signature and worker.repeats >= TRIES_OF_A_FAULT:
            raise RunFailed("job_error", str(failure))
        if worker.phase is Phase.GIVEN_UP:
            run.command(commands.ReleaseWorker(worker.rank))
        is_needed = worker.rank == 0 and worker.phase is not Phase.GIVEN_UP
        present = run.workers_in(*AT_WORK, Phase.IDLE)
        if is_needed and present and failure.reason in MACHINE_FAILURES:
            self.start_over(lender=present[-1].rank)
            return
        has_any_ended = bool(run.workers_in(Phase.ENDING, Phase.ENDED))
        is_short = len(run.workers_in(*AT_WORK)) < quorum(self.run) and not has_any_ended
        is_last_merge_open = run.is_all_planned and bool(run.open)
        # A trainer is told of its restore point as it starts, and a program brings weights of its own.
        needs_new_start = self.world.is_open or (self.scripts.restarts != "in place" and run.has_started)
        can_come_in = self.keeping.is_at_restore_point and not (is_last_merge_open or needs_new_start)
        has_nothing_to_lose = was_in_world and not self.scripts.has_merged and not self.scripts.has_attached
        if has_nothing_to_lose or (
            (is_needed or is_short) and not can_come_in and (was_in_world or not self.world.is_open)
        ):
            self.start_over(lender=None)

    def start_over(self, lender: int | None) -> None:
        self.run.is_starting_over = True
        self.run.command(commands.StartOver(lender))


def started_over(run: Situation, policy: Policy, lender: int | None) -> Situation:
    """What follows a StartOver. It remembers the failures, or one could repeat for ever."""
    successor = Situation(policy)
    successor.furthest_step = run.furthest_step
    traded = {0: lender, lender: 0} if lender else {}
    for rank, worker in run.workers.items():
        heir = successor.workers[traded.get(rank, rank)]
        heir.failure, heir.failures, heir.repeats = worker.failure, worker.failures, worker.repeats
        # One that was released only because the training was over is needed again.
        if worker.phase is Phase.GIVEN_UP and worker.failure and worker.failures >= policy.max_restarts:
            heir.phase = Phase.GIVEN_UP
    check_enough_remain(successor)
    return successor
