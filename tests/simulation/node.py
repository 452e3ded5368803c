"""A worker: the real channel, receiver and protocol, with generators in place of its threads.

Its training loop yields the seconds for which it is busy, or None to wait for a message.
"""

import math
from collections import deque
from dataclasses import replace

from scheduler_app.protocol import frames
from scheduler_app.protocol import messages as m
from scheduler_app.worker.channel import Channel, CutShort
from scheduler_app.worker.sync.job_protocol import Countdown, JobProtocol, News
from scheduler_app.worker.sync.protocol import WAIT, SendUpdate
from scheduler_app.worker.sync.receiver import Delivery, Receiver
from scheduler_app.worker.sync.script_protocol import ScriptProtocol

ROWS_PER_STEP = 2  # of a script


class Starved(Exception):
    """A thread would wait here. We read the message again once more of it has come."""


class MemoryChannel(Channel):
    def __init__(self):
        super().__init__(-1, -1)
        self.unread = b""
        self.position = 0
        self.wire = None  # while a coordinator listens

    def rewind(self):
        self.position = self._data_left = 0

    def consume(self):
        self.unread = self.unread[self.position :]
        self.position = 0

    def drop_partial_frame(self):
        """A supervisor passes on only whole ones."""
        end = 0
        while end + frames.HEADER.size <= len(self.unread):
            _, length = frames.HEADER.unpack_from(self.unread, end)
            if end + frames.HEADER.size + length > len(self.unread):
                break
            end += frames.HEADER.size + length
        self.unread = self.unread[:end]

    def write(self, *parts):
        if self.wire:
            self.wire.write(b"".join(parts))

    def _fill(self, target):
        end = self.position + len(target)
        if end > len(self.unread):
            raise Starved
        target[:] = self.unread[self.position : end]
        self.position = end


class Node:
    def __init__(self, world, rank):
        self.world = world
        self.plan = world.plan
        self.rank = rank
        self.is_over = False
        self.has_ended = False  # its script has
        self.step_seconds = world.pick((0.1, 0.1, 0.11, 0.5))
        self.stalls_for = 0.0
        self.diverges = False  # at its next step
        self.has_diverged = False
        self.last_update = None
        self.channel = MemoryChannel()
        self.protocol = self.make_protocol(world.arithmetic.weights(self.plan))
        self.packings = deque()  # where each Base on its way was packed, and its size
        self._receiver = Receiver()
        self._inbox = deque()
        self._is_of_this_coordinator = True  # the next message is
        self._is_base_void = False
        self._is_busy = False
        self._next_wire = None  # until it has said that it is ready again
        self._loop = self.loop()

    @property
    def weights(self):
        return self.protocol.weights

    @property
    def is_training(self):
        return True

    def ready(self, weights, dataset_size):
        return m.Ready([1], {}, list(weights.tensors), dataset_size, True, False)

    def start(self, wire):
        self.channel.wire = wire
        self._go_on()

    def rejoin(self, wire):
        """What worker/node/relay.py does for a new session."""
        self.channel.wire = None
        self._next_wire = wire
        self._is_of_this_coordinator = False
        self.packings.clear()
        self.channel.drop_partial_frame()
        self.take_bytes(m.Rejoin().frame())

    # What worker/sync/leader.py does.

    def take_bytes(self, data):
        self.channel.unread += data
        self._receive()
        if self._inbox and not self._is_busy:
            self._go_on()

    def _receive(self):
        channel = self.channel
        while channel.unread and not self._is_base_void:
            try:
                receipt, deliveries = self._read_message()
            except Starved:
                channel.rewind()
                return
            channel.consume()
            if receipt:
                channel.send(receipt)
            self._inbox += deliveries
            self._is_base_void = bool(deliveries) and deliveries[-1].voids_base

    def _read_message(self):
        try:
            return self.take_message(self.channel.receive())
        except CutShort as cut:
            self.world.seen.add("data cut short")
            return self.take_message(cut.message)

    def take_message(self, message):
        if isinstance(message, m.SendBase):
            data = self.weights.base_bytes()
            self.channel.send(m.Weights(sum(map(len, data)), is_start=True), data)
            return None, []
        if isinstance(message, m.Base) and self._is_of_this_coordinator:
            return self._take_base(message)
        self._is_of_this_coordinator |= isinstance(message, m.Rejoin)
        return self._receiver.take(message, self.channel, self.weights)

    def _take_base(self, message):
        """As worker/node/courier.py passes it on."""
        place, size = self.packings[0]
        if place.is_lost and size:
            self.channel.receive_into(memoryview(bytearray(size)))
            message = message.as_lost()
        taken = self._receiver.take(message, self.channel, self.weights)
        self.packings.popleft()
        return taken

    def _go_on(self):
        self._is_busy = True
        seconds = next(self._loop, None)
        self._is_busy = seconds is not None
        if self._is_busy:
            stall, self.stalls_for = self.stalls_for, 0.0
            self.world.agenda.after(seconds + stall, self, self._go_on)

    def see_through(self, waiting):
        if self._inbox:
            yield from self.take_news()
        while True:
            try:
                command = next(waiting)
            except StopIteration as end:
                return end.value
            if command is WAIT:
                yield None
                yield from self.take_news()
            else:
                self.perform(command)

    def take_news(self):
        while self._inbox:
            delivery = self._inbox.popleft()
            message = delivery.message
            self.world.log(f"worker {self.rank} takes", message)
            if isinstance(message, m.Evaluate):
                yield from self.evaluate(delivery.values)
            elif isinstance(message, m.SendWeights):
                data = self.weights.first_weights()
                self.channel.send(m.Weights(len(data)), [data])
            elif isinstance(message, m.Describe):
                self.protocol.weights = self.weights.described_as(message.tensors)
            for command in self.protocol.take(delivery):
                self.perform(command)
            if delivery.voids_base:
                self._is_base_void = False
                self._receive()

    def perform(self, command):
        if isinstance(command, SendUpdate):
            encoded = command.encode()
            self.last_update = (command.message(encoded), [bytes(part) for part in encoded.parts])
            self.channel.send(*self.last_update)
            return
        if isinstance(command, m.Ready) and self._next_wire:
            self.channel.wire, self._next_wire = self._next_wire, None
            self.last_update = None
        self.channel.send(command)

    def take_step(self, step):
        yield self.step_seconds
        self.weights.add(math.nan if self.diverges else 1, self.rank)
        self.has_diverged |= self.diverges
        self.diverges = False
        if step == self.plan.changes_at:
            self.weights.change_model(self.plan.new_fragments)

    def figures(self, steps, samples, *, complete=True):
        figures = {"steps": steps, "batches": steps, "samples": samples, "skipped": 0, "complete": complete}
        figures |= {"seconds": steps * self.step_seconds, "cursors": [(0, 0)], "peak_memory": 0}
        return lambda: figures | {"metrics": {"loss": 1}}


class JobNode(Node):
    """As worker/jobs/loop.py and hook.py train."""

    def make_protocol(self, weights):
        self.rows = 0  # as bits: those that it has trained on since it started from the base
        self.rows_by_train = {}
        return JobProtocol(weights, self.ready(weights, 1000))

    def loop(self):
        self.channel.send(self.protocol.ready)
        countdown, lease = Countdown(), deque()
        while True:
            start = yield from self.see_through(self.protocol.next_interval())
            countdown.begin(start, self.weights.fragments)
            if start.cursors is not None:
                lease.clear()
                self.rows = 0
            for first, stop in start.ranges:
                lease += range(first, stop)
            steps = 0
            while lease:
                yield from self.take_step(countdown.step)
                self.rows |= 1 << lease.popleft()
                steps += 1
                news = News()
                if self.weights.fragments > 1:
                    yield from self.take_news()
                    news = self.protocol.after_step()
                if countdown.count_step(news, steps * self.step_seconds):
                    if not countdown.is_complete:
                        self.world.seen.add("passed over" if news.was_passed_over else "hurried")
                    break
            figures = self.figures(steps, steps, complete=countdown.is_complete)
            yield from self.see_through(self.protocol.end_interval(figures))

    def perform(self, command):
        if isinstance(command, SendUpdate):
            self.rows_by_train[command.train.id] = self.rows
        super().perform(command)

    def evaluate(self, values):
        if self.weights.fragments == 1:  # it keeps those weights, as Replica.holding does
            self.weights.load(values)
        seconds = self.world.pick((0.001, 0.4))
        yield seconds
        self.channel.send(m.Evaluation({"score": self.world.random.random()}, seconds))


class ScriptNode(Node):
    """As worker/scripts/script_run.py and hook.py train."""

    def make_protocol(self, weights):
        self.step = None
        self.final_step = None
        self.keeper = None
        self.unreported_steps = 0
        self.is_ready = False
        self.collectives = []  # that it has made
        self.answer = None
        brings_weights = self.plan.restarts == "from its top"
        ready = replace(self.ready(weights, None), restarts=self.plan.restarts, brings_weights=brings_weights)
        return ScriptProtocol(weights, ready, self.rank)

    @property
    def is_past_training(self):
        return self.final_step is not None or any(isinstance(news.message, m.Final) for news in self._inbox)

    @property
    def is_training(self):
        return self.is_ready and not self.is_past_training

    # What its supervisor does, with worker/node/story.py.

    def attach(self, wire):
        self.channel.wire = wire
        self.channel.drop_partial_frame()
        self.last_update = None
        story = self.collectives[:-3:-1]
        if self.is_past_training:
            story += [m.PastTraining(), self.protocol.ready, *[m.Exited(0)] * self.has_ended]
        for message in story:
            self.channel.send(message)

    def rejoin(self, wire):
        self.next_coordinator = wire
        for collective in self.collectives[:-3:-1]:
            wire.write(collective.frame())
        super().rejoin(wire)

    def take_message(self, message):
        if not isinstance(message, m.Collected):
            return super().take_message(message)
        if message.number == self.collectives[-1].number:
            self.answer = message
        return None, [Delivery(m.Ping(0))]

    def make_collective(self, number):
        self.answer = None
        self.collectives.append(m.Collective(0, number, f"{self.rank} {self.step}"))
        (self.channel.wire or self.next_coordinator).write(self.collectives[-1].frame())

    # Its loop.

    def barrier(self):
        self.make_collective(len(self.collectives))
        waiting = self.protocol.serve_until(lambda: bool(self.answer), self.step, self.take_figures)
        yield from self.see_through(waiting)
        self.world.referee.check_collective(self, self.answer)

    def loop(self):
        for number in range(2 if self.plan.has_world else 0):
            self.make_collective(number)
            while not self.answer:
                yield None
                self._inbox.clear()
        self.is_ready = True
        self.channel.send(self.protocol.ready)
        restore = yield from self.see_through(self.protocol.await_restore())
        self.step = restore.step
        state = self.protocol.restored_state
        assert not self.step or state[0] == b"%d" % self.step, "a script starts from another step's state"
        yield from self.keep_pace()
        self.world.referee.check_look(self, "at its start")
        while self.step < self.plan.totals[self.rank] and self.final_step is None:
            yield from self.take_step(self.step)
            self.step += 1
            self.unreported_steps += 1
            yield from self.keep_pace()
            if self.keeper is not None:
                yield from self.keep_state(self.step)
            if self.step in self.plan.looks[self.rank]:
                yield from self.look()
            if self.step in self.plan.barriers:
                yield from self.barrier()
        yield from self.end()

    def keep_pace(self):
        while True:
            turn = yield from self.see_through(self.protocol.turn_at(self.step))
            self.final_step = turn.final_step
            self.note_keeper(turn.keeper)
            if not turn.is_due:
                return
            if self.protocol.current.end < self.step:
                self.world.seen.add("ahead")
            yield from self.see_through(self.protocol.answer(self.take_figures()))

    def take_figures(self):
        steps, self.unreported_steps = self.unreported_steps, 0
        return self.figures(steps, ROWS_PER_STEP * steps)

    def note_keeper(self, keeper):
        if keeper is not None:
            self.keeper = keeper

    def look(self):
        yield from self.see_through(self.protocol.meet(self.step, self.take_figures))
        yield from self.see_through(self.protocol.fetch_exact(self.step, self.take_figures))
        self.world.referee.check_look(self, "at a look")
        self.world.seen.add("looked")
        self.note_keeper(self.protocol.take_keeper())
        if self.keeper is not None:
            yield from self.keep_state(self.step)

    def keep_state(self, step):
        if self.keeper == self.rank and self.plan.restarts != "from its top":
            yield from self.see_through(self.protocol.meet(step, self.take_figures))
            self.protocol.take_keeper()
            state = b"%d" % step
            self.channel.send(m.Kept(step, (len(state), 0), self.world.pick((0, 0, 1))), [state])
        self.keeper = None

    def end(self):
        if self.plan.has_world:
            self.make_collective(m.LEAVING)
        if self.final_step is None:
            yield from self.see_through(self.protocol.finish(self.step))
            yield from self.keep_pace()
        self.step = self.final_step
        self.world.referee.check_look(self, "at its end")
        if self.rank == 0:
            self.keeper = 0
            yield from self.keep_state(self.final_step)
        yield self.world.pick((0.1, 0.1, 3))
        self.has_ended = True
        self.channel.send(m.Exited(0))
