"""Keeps its own account of a simulated run, and says what must hold.

- Every step counts once in every fragment: after each merge, at each look of a script's, and at the end.
- Every row is accounted for. A job's is trained once, or free. A script's is trained, or counted as missed.
- A merge has its quorum, of finite updates that were made for it.
- No worker is lost, and no run fails, but by a fault that explains it.

That each run ends is checked by simulation.py.
"""

from functools import reduce

from scheduler_app.engine.core.roster import ABSENT, Phase
from scheduler_app.protocol.messages import Train
from tests.simulation.node import ROWS_PER_STEP

# For each reason to lose a worker, the faults that can bring it about.
CAUSES = {
    "died": {"kill"},
    "stalled": {"stall"},
    "disconnected": {"cut", "outage"},
    "not_finite": {"diverge"},
    "stale": {"crash", "cut", "outage", "split", "depot lost"},
}


def bits(ranges):
    """Rows as the bits of one number."""
    found = 0
    for start, stop in ranges:
        these = (1 << stop) - (1 << start)
        assert not found & these, f"a row is twice in {ranges}"
        found |= these
    return found


class Referee:
    def __init__(self, world):
        self.world = world
        self.plan = world.plan
        self.tolerance = world.arithmetic.tolerance(world.plan)
        self.rows = []  # of a job, that are in each fragment
        self.merged_through = -1
        self.looks_of_worker_0 = set()
        self._steps_before = []  # in each fragment, before the merge under way
        self._round_steps = 0
        self._ranks_before = []
        self._ranks_at = {}  # in the merged model, by step
        self._may_lack_rows = False

    @property
    def trained_rows(self):
        return reduce(int.__and__, self.rows)

    def go_back_to(self, rows, merger, step):
        self.rows = list(rows)
        self.merged_through = -1
        self._note_ranks(merger, step)
        self._steps_in_merger = merger.steps_in_model()

    def follow_reshaping(self, merger):
        self._steps_in_merger = merger.steps_in_model()
        self.rows = [self.trained_rows] * merger.versions.fragments

    def follow_takeover(self, coordinator):
        """A merge that was made again may lack a lost worker, so workers may have seen either."""
        merger = coordinator.merger
        for steps, steps_before in zip(merger.steps_in_model(), self._steps_in_merger, strict=True):
            assert abs(steps - steps_before) < self.tolerance, (
                "a new Merger has other steps than the lost one"
            )
        if self.world.arithmetic.tells_ranks_apart:
            self._ranks_before = merger.ranks_in_model()

    def _note_ranks(self, merger, step):
        if self.world.arithmetic.tells_ranks_apart:
            self._ranks_at[step] = sum(merger.ranks_in_model()) / merger.versions.fragments

    def check_steps(self, weights, step, when):
        """`weights` are counted in steps."""
        assert max(weights) < step + self.tolerance, f"a step counts twice {when}: {weights} at step {step}"
        if not min(weights) > step - self.tolerance:
            assert self._may_lack_steps(), f"a step was dropped {when}: {weights} at step {step}"
            self.world.seen.add("steps lost with their worker")

    def _may_lack_steps(self):
        """Those that no survivor has taken too."""
        has_lost_a_worker = self.world.seen & {"lost", "retired", "diverge"}
        if self.plan.is_script:
            return has_lost_a_worker and len(set(self.plan.totals)) > 1
        return has_lost_a_worker

    def check_look(self, node, when):
        if node.rank == 0:
            self.looks_of_worker_0.add(node.step)
        if node.has_diverged:
            return
        self.check_steps(node.weights.steps_in_model(), node.step, f"for worker {node.rank} {when}")
        if self.world.arithmetic.tells_ranks_apart and "merged without the lost" not in self.world.seen:
            ranks = sum(node.weights.ranks_in_model()) / node.weights.fragments
            assert abs(ranks - self._ranks_at[node.step]) < self.tolerance, f"a model is not the merge {when}"

    def check_collective(self, node, answer):
        """It has the part of each worker that is there, from the same step."""
        self.world.seen.add("collective")
        for rank, part in enumerate(answer.parts):
            if part is None:
                has_left = self.plan.totals[rank] < node.step or "lost" in self.world.seen
                assert has_left, "a collective was answered without a rank that is there"
                self.world.seen.add("stood in")
            else:
                assert part == ("" if rank == node.rank else f"{rank} {node.step}"), (
                    "collectives are mixed up"
                )

    def note_loss(self, session, failure):
        world = self.world
        world.seen.add("lost")
        assert world.seen & CAUSES.get(failure.reason, set()), f"no fault explains the loss: {failure}"
        is_spared = self.plan.is_script and failure.reason == "disconnected" and "cut" not in world.seen
        assert not is_spared, "an outage on the coordinator's side has restarted a script"

    def note_sending(self, run, message):
        if isinstance(message, Train):
            ahead = sum(opened.interval.number < message.number for opened in run.open)
            assert ahead < run.schedule.lookahead, "staleness is not bounded"
            if message.step < run.ledger.step and not self.plan.is_script:
                self.world.seen.add("replayed")

    def note_update(self, session, train, finite):
        if finite:
            session.rows_by_interval[train.number] = (
                0 if self.plan.is_script else session.node.rows_by_train[train.id]
            )

    def check_merge(self, coordinator, merge, contributors):
        run, interval = coordinator.run, merge.interval
        if run.workers[0].phase is Phase.GIVEN_UP:
            self.world.seen.add("trained without worker 0")
        assert interval.number > self.merged_through, "a merge is out of order"
        self.merged_through = interval.number
        if not self.plan.is_script:  # a script's worker may rightly have no steps in a meeting
            assert len(contributors) >= run.policy.min_nodes, "a merge lacks its quorum"
        for session in contributors:
            rows = session.rows_by_interval.pop(interval.number, None)
            assert rows is not None and not session.is_over, "no finite update was made for this merge"
            for fragment in interval.fragments:
                self.rows[fragment] |= rows
        for worker in run.workers.values():
            assert worker.phase in (*ABSENT, Phase.ENDED) or not coordinator.sessions[worker.rank].is_over, (
                "a lost worker is counted on"
            )
        if not self.plan.is_script:
            self._check_leases(coordinator, interval)
        self._steps_before = coordinator.merger.steps_in_model()
        self._round_steps = run.schedule.local_steps
        if self.world.arithmetic.tells_ranks_apart:
            self._ranks_before = coordinator.merger.ranks_in_model()
        # A new coordinator learns the size of a batch only from the next step's figures.
        if any(not run.workers[session.rank].work.tallied.steps for session in contributors):
            self._may_lack_rows |= "taken over" in self.world.seen

    def _check_leases(self, coordinator, interval):
        run, leases = coordinator.run, coordinator.data
        untrained = [
            *leases.free,
            *(held for worker in run.workers.values() for held in worker.work.untrained),
        ]
        trained = (1 << leases.dealt) - 1 & ~bits(untrained)
        assert not trained & ~self.trained_rows, "rows are lost"
        assert trained.bit_count() == run.progress.samples, "trained rows are dealt again"
        if interval.ends_round:
            in_checkpoint = (1 << run.progress.dealt) - 1 & ~bits(run.progress.returned)
            assert in_checkpoint == trained, "a checkpoint would lose rows"

    def check_merged(self, coordinator, merge):
        """What a fragment lacks must be what the ledger still owes it."""
        ledger = coordinator.run.ledger
        self._steps_in_merger = coordinator.merger.steps_in_model()
        for steps, behind in zip(coordinator.merger.steps_in_model(), ledger.behind, strict=True):
            owed = ledger.step - behind
            assert steps < owed + self.tolerance, f"a step counts twice: {steps} for {owed}"
            assert steps > owed - self.tolerance, f"a step was dropped: {steps} for {owed}"
        if not coordinator.run.policy.length.round_seconds:
            self._check_momentum(coordinator, merge)
        if self.world.arithmetic.tells_ranks_apart:
            self._check_whose_steps(coordinator.merger, merge)
        if len(merge.interval.fragments) == len(ledger.behind):
            self._note_ranks(coordinator.merger, ledger.step)

    def _check_whose_steps(self, merger, merge):
        """An update holds only its own worker's steps, and all steps in a merge weigh the same."""
        for fragment, blend in merge.blends.items():
            trained = {rank: merger.trained_in(rank, fragment) for rank in merge.weights}
            if not (
                self.plan.is_script and "taken over" in self.world.seen
            ):  # it then has the lost merges too
                for rank, (steps, ranks) in trained.items():
                    assert abs(ranks - rank * steps) < self.tolerance, (
                        "an update holds another worker's steps"
                    )
            if blend.factors:
                mean_rank = sum(ranks for _, ranks in trained.values()) / sum(
                    steps for steps, _ in trained.values()
                )
                steps = merger.steps_in_model()[fragment] - self._steps_before[fragment]
                ranks = merger.ranks_in_model()[fragment] - self._ranks_before[fragment]
                assert abs(ranks - mean_rank * steps) < self.tolerance, (
                    "a worker's steps are left out of a merge"
                )

    def _check_momentum(self, coordinator, merge):
        steps_after = coordinator.merger.steps_in_model()
        for fragment, blend in merge.blends.items():
            steps = steps_after[fragment] - self._steps_before[fragment]
            momentum_steps = blend.share_of_round * self._round_steps
            assert momentum_steps < steps + 2 * self.tolerance, (
                "a merge gets more momentum than its steps stand for"
            )

    def check_checkpoint(self, progress, merger):
        weights = merger.steps_in_model()
        behind = progress.behind if len(progress.behind) == len(weights) else [0] * len(weights)
        for steps, owed in zip(weights, behind, strict=True):
            assert steps > progress.steps - owed - self.tolerance, "a checkpoint is ahead of its weights"
            assert steps < progress.steps + self.tolerance, "a checkpoint is behind its weights"

    def check_failure(self, failure):
        is_explained = failure.reason in ("nodes_lost", "diverged") and self.world.seen & {"lost", "diverge"}
        assert is_explained, f"no fault explains: {failure}"

    def check_finish(self, coordinator, message):
        progress = coordinator.run.progress
        self.check_steps(coordinator.merger.steps_in_model(), progress.steps, "in the final model")
        if self.plan.is_script:
            self._check_scripts_end(coordinator, progress)
            return
        length = coordinator.run.policy.length
        done = progress.steps if length.steps else progress.rounds
        # A change that comes once the last interval is planned is too late.
        is_exact = not (message or "steer" in self.world.seen)
        assert done == length.total or not is_exact, "the length is wrong"
        assert progress.evaluated == progress.rounds, "the last model was not evaluated"

    def _check_scripts_end(self, coordinator, progress):
        totals = self.plan.totals
        if self.world.nodes[0].has_ended:
            assert totals[0] <= progress.steps <= max(totals), "the length is wrong"
            looks = {step for step in self.plan.looks[0] if step <= totals[0]}
            may_lack_looks = "trained without worker 0" in self.world.seen
            assert self.looks_of_worker_0 >= looks or may_lack_looks, "worker 0 has missed a save"
        if len(set(totals)) == 1:
            missed = progress.missed_steps * ROWS_PER_STEP
            rows = ROWS_PER_STEP * sum(totals)
            may_be_fewer = self._may_lack_rows and progress.samples + missed < rows
            assert progress.samples + missed == rows or may_be_fewer, (
                f"{progress.samples} rows trained and {missed} missed, of {rows}"
            )
            if missed:
                self.world.seen.add("missed")
