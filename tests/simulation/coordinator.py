"""What the engine's drivers and aggregator do around the real state, for one attempt."""

import math

from scheduler_app.engine.core import commands, events
from scheduler_app.engine.core.data_plans import Leases, Shares
from scheduler_app.engine.core.hurrying import Hurrying
from scheduler_app.engine.core.in_step import InStep
from scheduler_app.engine.core.progress import Progress
from scheduler_app.engine.core.state import RunState
from scheduler_app.engine.storage.restore_points import from_last_restore_point
from scheduler_app.protocol import messages as m
from tests.simulation.depot import LOOK_SECONDS, Depots
from tests.simulation.node import JobNode, ScriptNode
from tests.simulation.session import Session


class Coordinator:
    def __init__(self, world, run, *, takes_over):
        self.world = world
        self.agenda = world.agenda
        self.run = run
        self.takes_over = takes_over
        self.data = Shares(run) if world.plan.is_script else Leases(run)
        self.pacing = (InStep if world.plan.is_script else Hurrying)(run, self.data)
        self.state = RunState(run, self.pacing, self.data)
        self.is_over = False
        self.has_torch = False
        self.has_engine = False
        self.sessions = {}
        self.with_mail = {}  # sessions, in order
        self.merger = None
        self.depots = Depots(self)
        self.changed_tensors = None
        self.offered = None  # a checkpoint, which a crash would lose
        self.script_state = None  # at the present weights
        self._merge_under_way = None
        self._is_between_rounds = True
        self._wake_at = math.inf

    @property
    def live(self):
        return [session for session in self.sessions.values() if session.is_live]

    def begin(self):
        self.tell(events.TimePassed())
        self.agenda.after(0.1, self, self._import_torch)

    def end(self, *, leaves_nodes):
        self.is_over = True
        for session in self.sessions.values():
            if not session.is_over:
                session.end(leaves_node=leaves_nodes)
        if not leaves_nodes:
            if self._merge_under_way and not self.depots.place.is_lost:  # it is never interrupted
                self._change_weights()
                self._end_merge(*self._merge_under_way)
            self.save()

    def tell(self, event):
        if self.is_over:
            return
        self.world.log("state takes", event)
        for command in self.state.handle(event, self.agenda.now):
            self.world.log("         ->", command)
            if not self.is_over:
                self._perform(command)
        if self.run.wake_at < self._wake_at:
            self._wake_at = self.run.wake_at
            self.agenda.at(self._wake_at, self, self._wake)

    def catch_up(self):
        """After each action, as the driver's tasks do that wait for a condition."""
        if self.has_torch and not self.has_engine:
            self._load_when_possible()
        while self.with_mail:
            self.with_mail.popitem()[0].send_mail()

    def _wake(self):
        self._wake_at = math.inf
        self.tell(events.TimePassed())

    def _perform(self, command):
        sessions = self.sessions
        match command:
            case commands.Send(rank, m.Collected() as answer):
                sessions[rank].down.write(answer.frame())
            case commands.Send(rank, message):
                self.world.referee.note_sending(self.run, message)
                sessions[rank].state.send(message)
            case commands.Merge():
                self._begin_merge(command)
            case commands.StartWorker(rank):
                self._start_worker(rank)
            case commands.DropWorker(rank, failure):
                self.world.referee.note_loss(sessions[rank], failure)
                sessions[rank].end()
            case commands.RetireWorkers(ranks):
                self.world.seen.add("retired")
                for rank in ranks & sessions.keys():
                    sessions[rank].end()
            case commands.ReleaseWorker(rank) if rank in sessions:
                sessions[rank].end()
            case commands.PlaceMerger():
                self.agenda.after(self.world.pick((0.01, 1)), self, self.tell, events.MergerPlaced())
            case commands.FetchModel(rank):
                self._fetch_model(sessions[rank])
            case commands.Reshape():
                assert not (self._merge_under_way or self.run.open), "the model is reshaped under a merge"
                self.agenda.after(0.2, self, self._reshape)
            case commands.StartEvaluation():
                self._evaluate(command)
            case commands.KeepEvaluation() if self.run.may_save:
                self._offer()
            case commands.SendRestore(rank, step):
                self._send_restore(sessions[rank], step)
            case commands.SendFinal(rank, step):
                self.save()
                sessions[rank].state.send_final(step)
            case commands.StartOver(lender):
                self.world.start_over(lender)
            case commands.Finish(message):
                self.world.finish(message)

    # Starting.

    def _start_worker(self, rank):
        earlier = self.sessions.get(rank)
        assert not earlier or earlier.is_over, "a rank has two workers"
        session = self.sessions[rank] = Session(self, rank)
        may_be_there = earlier.may_be_left if earlier else self.takes_over
        takes_over = may_be_there and not (self.world.plan.is_script and earlier)
        takes_over = takes_over and (self.run.policy.resumes or self.run.has_model)
        seconds = self.world.pick((1, 1, 1.5, 9))
        self.agenda.after(seconds, session, self._place, session, may_be_there, takes_over)

    def _place(self, session, attaches, takes_over):
        world = self.world
        if self.agenda.now < world.link_back_at[session.rank]:
            self.agenda.at(
                world.link_back_at[session.rank], session, self._place, session, attaches, takes_over
            )
            return
        node = world.nodes.get(session.rank)
        is_there = node and not node.is_over
        if is_there and not node.is_training and attaches:
            world.seen.add("attached outside training")
            session.connect(node)
            node.attach(session.up)
        elif is_there and node.is_training and takes_over:
            world.seen.add("taken over")
            session.connect(node)
            node.rejoin(session.up)
        else:
            if node:
                node.is_over = True
            node = world.nodes[session.rank] = (ScriptNode if world.plan.is_script else JobNode)(
                world, session.rank
            )
            session.connect(node)
            node.start(session.up)

    def _import_torch(self):
        self.has_torch = True

    def _load_when_possible(self):
        """A script's checkpoint depends on whether worker 0 is still there."""
        world = self.world
        if world.plan.is_script and world.checkpoints:
            first = self.sessions.get(0)
            is_settled = first and first.state.settles_the_start(is_over=first.is_over)
            if self.pacing.keeping.keeper == 0 and not is_settled:
                return
            if first and first.state.goes_on and not first.is_over:
                self.tell(events.ScriptAttached())
            else:
                world.checkpoints = from_last_restore_point(world.checkpoints)
            if not world.checkpoints:
                self.tell(events.NoCheckpoint())
        if world.checkpoints:
            newest = world.checkpoints[0]
            self.script_state = newest["state"]
            self._load(newest["tensors"], newest["weights"], newest["progress"])
            world.referee.go_back_to(newest["rows"], self.merger, newest["progress"].steps)
            self.tell(events.ModelLoaded(newest["progress"], self.merger.versions.fragments))
        self.has_engine = True
        for session in self.sessions.values():
            if session.node:
                self.agenda.after(0, session, session.take_bytes, b"")

    def _fetch_model(self, session):
        def read(reply, data):
            assert not self.run.progress.steps, "the simulated programs have no checkpoints of their own"
            self._load(session.state.ready.tensors, data, Progress())
            self.world.referee.go_back_to([0] * self.merger.versions.fragments, self.merger, 0)
            self._offer()
            self.tell(events.ModelLoaded(Progress(), self.merger.versions.fragments))

        session.replies[m.Weights] = read
        session.outbox.put(m.SendWeights(frozen=False))

    def _load(self, tensors, data, progress):
        self.merger = self.world.arithmetic.merger(
            self.world.plan, tensors, data, is_untrained=not progress.rounds
        )
        self.depots.follow_new_merger()

    def _send_restore(self, session, step):
        state = None if session.state.goes_on else self.script_state
        if step and self.live != [session]:
            self.world.seen.add("latecomer")
        sizes, data = ([len(state)], [state]) if state else ([], [])
        session.state.send_restore(step, "", sizes, data, prefix="")

    # Merging.

    def _begin_merge(self, command):
        assert not self._merge_under_way, "two merges at once"
        contributors = [self.sessions[rank] for rank in command.weights]
        self.world.referee.check_merge(self, command, contributors)
        self._merge_under_way = (command, contributors)
        self._entry = self.depots.entry_for(command)
        self.agenda.after(self.world.pick((0, 0, 0.3)), self, self._lock_weights, command, contributors)

    def _lock_weights(self, command, contributors):
        """A merge may have had to wait for a checkpoint."""
        self._change_weights()
        self.merger.begin_merge(command.interval)
        self.agenda.after(self.world.pick((0.001, 0.01, 0.2)), self, self._end_merge, command, contributors)

    def _end_merge(self, command, contributors):
        if self.depots.place.is_lost:
            self.agenda.after(LOOK_SECONDS, self, self._end_merge, command, contributors)
            return
        self._merge_under_way = None
        if not (order := self.depots.merge(self._entry)):
            if not self.is_over:
                self.world.go_on_from_checkpoint()
            return
        self.world.referee.check_merged(self, order)
        if command.interval.ends_round:
            self._is_between_rounds = True
            self._offer()
        for session in self.sessions.values():
            session.outbox.note_merge(command.interval.fragments, merged_theirs=session in contributors)
        self.tell(events.Merged())

    def _reshape(self):
        if self.depots.place.is_lost:
            self.agenda.after(LOOK_SECONDS, self, self._reshape)
            return
        self.world.seen.add("reshaped")
        self._change_weights()
        steps = self.run.ledger.step
        self.world.referee.check_steps(self.merger.steps_in_model(), steps, "when the model changes")
        self._load(
            self.changed_tensors, self.merger.reshaped_bytes(self.changed_tensors, steps), self.run.progress
        )
        self.world.referee.follow_reshaping(self.merger)
        self._is_between_rounds = True
        self._offer()
        for session in self.live:
            session.tell(*session.state.follow_new_model())
        self.tell(events.Reshaped(self.merger.versions.fragments))

    def _evaluate(self, command):
        assert not self._merge_under_way, "an evaluation of weights that are changing"
        assert not (command.exact and self.run.open), "the exact weights may change during an evaluation"
        session = self.sessions[command.rank]
        session.state.evaluate(exact=command.exact)
        session.replies[m.Evaluation] = lambda reply, _: self.tell(
            events.Evaluated(session.rank, reply.metrics)
        )
        self.world.seen.add("evaluated" if command.exact else "evaluated in training")

    # Checkpoints, as engine/storage/checkpoints.py keeps them.

    def keep_state(self, step, state):
        self.world.referee.check_steps(self.merger.steps_in_model(), step, "at a restore point")
        self.script_state = state
        self._offer()

    def save(self):
        if self.offered:
            self.world.checkpoints.insert(0, self.offered)
            self.offered = None

    def _offer(self):
        if self._is_between_rounds:
            self.world.referee.check_checkpoint(self.run.progress, self.merger)
            self.offered = {
                "progress": self.run.progress,
                "rounds": self.run.progress.rounds,
                "tensors": self.merger.tensors,
                "weights": b"".join(self.merger.exact_bytes()),
                "rows": list(self.world.referee.rows),
                "state": self.script_state,
                "awaits_files": False,
            }

    def _change_weights(self):
        if self.world.random.random() < 0.7:
            self.save()
        self.offered = self.script_state = None
        self._is_between_rounds = False
