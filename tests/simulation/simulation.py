"""One seeded schedule: a run, and the faults that meet it."""

import random
from collections import defaultdict
from dataclasses import dataclass, replace

from scheduler_app.engine.core import events
from scheduler_app.engine.core.failures import WorkerFailure
from scheduler_app.engine.core.replacements import started_over
from scheduler_app.engine.core.schedule import Length
from scheduler_app.engine.core.situation import Policy, Situation
from scheduler_app.engine.storage.restore_points import from_last_restore_point
from scheduler_app.errors import RunFailed
from tests.simulation.agenda import Agenda
from tests.simulation.coordinator import Coordinator
from tests.simulation.numbers import Numbers
from tests.simulation.referee import Referee
from tests.simulation.session import TIMEOUTS

MOST_WORKERS = 3
MOST_ACTIONS = 20_000
FAULT_CHANCE = 0.03  # after each action, until the schedule's faults are used up
FAULTS = ("kill", "kill", "cut", "cut", "outage", "stall", "stop", "crash", "diverge", "spoil", "repeat")
FAULTS_OF_NODES = ("lose_depot", "lose_depot", "lose_merging_machine", "lose_merging_machine", "split")
ON_NODE_EVERY = 4  # seeds
STOP_SECONDS = 5.0


@dataclass(frozen=True)
class Plan:
    is_script: bool
    fragments: int
    is_lossy: bool
    changes_at: int | None  # the step at which the model changes
    new_fragments: int
    totals: list[int]  # of each script's loop
    looks: list[list[int]]  # the steps at which each saves its model
    has_world: bool  # of ranks, which make collectives
    barriers: list[int]  # the steps after which all make one
    restarts: str


class Simulation:
    def __init__(self, seed, arithmetic=None, show=None):
        self.random = random.Random(seed)
        self.arithmetic = arithmetic or Numbers()
        self.show = show
        self.agenda = Agenda()
        self.seen = set()
        self.ending = None
        self.is_over = False
        self.nodes = {}
        self.checkpoints = []  # the newest first
        self.link_back_at = defaultdict(float)  # by rank
        self.plan, self.policy = self._draw()
        self.referee = Referee(self)
        self.faults = [self.pick((*FAULTS, "steer")) for _ in range(self.random.randint(0, 3))]
        if seed % ON_NODE_EVERY == 0:
            self.policy = replace(self.policy, may_merge_on_node=True)
            self.faults[1:] += (self.pick(FAULTS_OF_NODES) for _ in range(2))

    def pick(self, choices):
        return choices[int(self.random.random() * len(choices))]

    def log(self, what, thing=""):
        if self.show:
            self.show(f"{self.agenda.now:7.3f} {what} {thing}")

    def _draw(self):
        pick, draw = self.pick, self.random.randint
        nodes = pick((1, 2, 2, MOST_WORKERS))
        is_script = pick((False, True))
        fragments = pick((1, 1, 2, 3))
        total = draw(0, 10)
        common_looks = [draw(1, 10)]
        has_world = is_script and nodes > 1 and pick((False, True))
        plan = Plan(
            has_world=has_world,
            barriers=[*common_looks, draw(1, 10)] if has_world else [],
            restarts=pick(("in place", "from a restore point", "from its top")) if has_world else "in place",
            is_script=is_script,
            fragments=fragments,
            is_lossy=pick((False, True)),
            changes_at=draw(0, 6) if pick((True, False, False, False)) else None,
            new_fragments=pick((2, 3)) if fragments > 1 else 1,
            totals=[total + pick((0, 0, 0, 0, 0, 3)) for _ in range(nodes)],
            looks=[pick(([], common_looks, common_looks, [draw(1, 10), draw(1, 10)])) for _ in range(nodes)],
        )
        if is_script:
            return plan, Policy(Length(1, 4, is_open=True), nodes, draw(1, nodes), pick((0, 9, 9, 9)), 5.0)
        steps = pick((None, None, 5))
        fits_link = bool(steps) and fragments > 1
        seconds = None if steps else pick((None, None, None, 0.3))
        length = Length(draw(1, 3), 3, steps, round_seconds=seconds, fits_link=fits_link)
        watched = {"best": "score:max", "patience": pick((None, 1))}
        return plan, Policy(length, nodes, draw(1, nodes), draw(0, 3), 5.0, **watched)

    def run(self):
        self.log("begins", (self.plan, self.policy))
        try:
            self._resume(takes_over=False)
            for _ in range(MOST_ACTIONS):
                assert self.agenda.entries, "the run waits for something that will never come"
                self.agenda.do_next()
                if self.faults and not self.is_over and self.random.random() < FAULT_CHANCE:
                    self.log("FAULT", self.faults[-1])
                    getattr(self, self.faults.pop())()
                if self.is_over:
                    return self
                self.coordinator.catch_up()
        except RunFailed as failure:
            self.referee.check_failure(failure)
            self.ending = failure.reason
            return self
        raise AssertionError("the run never ends")

    # Attempts.

    def finish(self, message):
        self.referee.check_finish(self.coordinator, message)
        self.coordinator.is_over = self.is_over = True
        self.ending = "finished"

    def start_over(self, lender):
        self.seen.add("started over" if lender is None else "traded")
        self.coordinator.end(leaves_nodes=False)
        self.checkpoints = from_last_restore_point(self.checkpoints)
        policy = replace(self.policy, resumes=bool(self.checkpoints))
        self._begin(started_over(self.coordinator.run, policy, lender), takes_over=False)

    def _resume(self, *, takes_over):
        self._begin(Situation(replace(self.policy, resumes=bool(self.checkpoints))), takes_over=takes_over)

    def _begin(self, run, *, takes_over):
        self.coordinator = Coordinator(self, run, takes_over=takes_over)
        self.coordinator.begin()

    # Faults.

    def _victim(self, fault):
        placed = [
            session for session in self.coordinator.sessions.values() if session.node and not session.is_over
        ]
        if not placed:
            return None
        self.seen.add(fault)
        return self.pick(placed)

    def kill(self):
        if session := self._victim("kill"):
            session.node.is_over = True
            session.up.cut()
            session.lose(WorkerFailure("died", "killed"))

    def cut(self):
        if session := self._victim("cut"):
            self._cut(session.rank, self.pick((0.1, 1, 3, 8)))

    def outage(self):
        """On the coordinator's side, and longer than it waits for one worker."""
        self.seen.add("outage")
        for rank in range(MOST_WORKERS):
            self._cut(rank, self.pick((6, 7)))

    def _cut(self, rank, seconds):
        self.link_back_at[rank] = max(self.link_back_at[rank], self.agenda.now + seconds)
        session = self.coordinator.sessions.get(rank)
        if session and not session.is_over:
            session.cut()

    def stall(self):
        if session := self._victim("stall"):
            seconds = session.node.stalls_for = self.pick((1, 3, 100))
            if seconds > TIMEOUTS.stall:
                self.agenda.after(TIMEOUTS.stall, session, session.lose, WorkerFailure("stalled", "stalled"))

    def diverge(self):
        if session := self._victim("diverge"):
            session.node.diverges = True

    def spoil(self):
        if session := self._victim("spoil"):
            session.node.weights.spoils_next_base = True

    def repeat(self):
        """An update comes once more."""
        session = self._victim("repeat")
        if session and session.node.last_update:
            session.node.channel.send(*session.node.last_update)

    def steer(self):
        if self.plan.is_script:
            return
        self.seen.add("steer")
        length = self.policy.length
        more = self.pick((-1, 0, 1))
        length = replace(
            length, rounds=max(1, length.rounds + more), steps=length.steps and length.steps + 2 * more
        )
        self._change_nodes()
        self.policy = replace(self.policy, length=length)
        self.coordinator.tell(events.Steered(length, self.policy.nodes, 0.1))

    def crash(self):
        self.seen.add("crash")
        self.go_on_from_checkpoint()

    def lose_depot(self):
        coordinator = self.coordinator
        if self.policy.may_merge_on_node and coordinator.merger and not coordinator.depots.place.is_lost:
            self.seen.add("depot lost")
            coordinator.depots.lose()

    def lose_merging_machine(self):
        """Its worker's loss may be noticed later than its depot's."""
        if session := self._victim("kill"):
            session.node.is_over = True
            session.up.cut()
            self.agenda.after(self.pick((0, 1, 3)), session, session.lose, WorkerFailure("died", "killed"))
            self.lose_depot()

    def split(self):
        """A worker cannot reach the depot, whose last checkpoint still comes home."""
        if self.policy.may_merge_on_node:
            self.seen.add("split")
            self.policy = replace(self.policy, may_merge_on_node=False)
            self.coordinator.save()
            self.go_on_from_checkpoint()

    def go_on_from_checkpoint(self):
        self.coordinator.end(leaves_nodes=True)
        self._resume(takes_over=True)

    def stop(self):
        """And resume. A script first gets some time for a restore point."""
        self.seen.add("stop")
        self.coordinator.tell(events.StateWanted())
        self.agenda.after(
            self.pick((0.2, 0.5, STOP_SECONDS)) * self.plan.is_script, self.coordinator, self._stop_now
        )

    def _stop_now(self):
        self.coordinator.end(leaves_nodes=False)
        if not self.plan.is_script:
            self._change_nodes()
        self._resume(takes_over=False)

    def _change_nodes(self):
        self.policy = replace(self.policy, nodes=self.random.randint(self.policy.min_nodes, MOST_WORKERS))
