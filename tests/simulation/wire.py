"""One direction of a worker's stream, which can be cut at any byte and goes on from there."""

from scheduler_app.protocol.backlog import Backlog


class Wire:
    def __init__(self, world, delays, deliver):
        self.world = world
        self.delays = delays
        self.deliver = deliver
        self.backlog = Backlog()
        self.received = 0
        self.free_at = 0.0  # when all that was written will have arrived
        self.connection = Connection()

    def write(self, data):
        self.backlog.add(data)
        if not self.connection.is_over:
            self._send(data)

    def cut(self):
        """Some of what is on its way still arrives, and so has a heartbeat."""
        if self.connection.is_over:
            return
        self.connection.is_over = True
        random = self.world.random
        self.backlog.confirm(random.randint(self.backlog.start, self.received))
        on_its_way = b"".join(self.backlog.after(self.received))
        count = random.randint(0, len(on_its_way))
        if 0 < count < len(on_its_way):
            self.world.seen.add("cut midway")
        self._arrive(on_its_way[:count])

    def mend(self):
        self.connection = Connection()
        self.free_at = 0.0
        self.backlog.check(self.received)
        if rest := b"".join(self.backlog.after(self.received)):
            self._send(rest)

    def _send(self, data):
        agenda = self.world.agenda
        self.free_at = max(self.free_at, agenda.now) + self.world.pick(self.delays)
        agenda.at(self.free_at, self.connection, self._arrive, data)

    def _arrive(self, data):
        self.received += len(data)
        self.deliver(data)


class Connection:
    is_over = False
