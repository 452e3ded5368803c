"""What engine/depots does when the node that merges is lost, around the real journal and outboxes.

Bytes take the same wires as ever. A base that was packed in a depot is lost with it, unless it has arrived.
"""

from dataclasses import dataclass

from scheduler_app.merging.journal import Journal
from scheduler_app.protocol import messages as m

NOTICED_AFTER = (0.01, 0.3, 2)  # seconds
LOOK_SECONDS = 0.2


def at_once(coroutine):
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError("it has to wait")


async def chunks(data):
    yield data


class Place:
    is_lost = False


@dataclass
class KeptUpdate:
    session: object
    data: bytes
    fragments: list[int]
    buffers: list[int]
    place: Place | None  # that has taken it


class Depots:
    def __init__(self, coordinator):
        self.coordinator = coordinator
        self.world = coordinator.world
        self.place = Place()
        self._journal = None
        self._donor = None

    def follow_new_merger(self):
        self._journal = Journal(self.coordinator.merger.versions.fragments)

    def note_update(self, session, data, fragments, buffers):
        place = None if self.place.is_lost else self.place
        self._journal.note_update(
            session.rank, fragments, KeptUpdate(session, data, fragments, buffers, place)
        )

    def entry_for(self, order):
        return self._journal.entry_for(order)

    def merge(self, entry):
        """Returns the order as it was carried out, or None if it could not be."""
        order = self._merge_in(self.coordinator.merger, entry)
        self._journal.add(entry)
        return order

    def lose(self):
        self.place.is_lost = True
        self.coordinator.merger.versions.is_away = True
        self.world.agenda.after(self.world.pick(NOTICED_AFTER), self.coordinator, self._find_donor)

    def _find_donor(self):
        if not self.place.is_lost:
            return
        self.world.agenda.after(LOOK_SECONDS, self.coordinator, self._find_donor)
        if self._donor and not self._donor.is_over:
            return
        able = [
            session
            for session in self.coordinator.live
            if session.is_attached and self._journal.reaches(session.outbox.confirmed_intervals)
        ]
        if not able:
            self.world.go_on_from_checkpoint()
            return
        # The product takes the one that is furthest. Any other must do too, and has more to make up.
        self._donor = self.world.pick(able)
        self._donor.outbox.put_first(m.SendBase())

    def take_over(self, donor, data):
        self._donor = None
        held, merger = donor.outbox.confirmed_intervals, self.coordinator.merger
        if not self._journal.reaches(held):
            return
        self.place = Place()
        successor = self.world.arithmetic.merger(self.world.plan, merger.tensors, data, is_untrained=True)
        for entry in self._journal.lacking(held):
            self.world.seen.add("merged again")
            if not self._merge_in(successor, entry):
                self.world.go_on_from_checkpoint()
                return
        vars(merger).update(vars(successor), versions=merger.versions)
        merger.versions.note_new_merger()
        self.world.seen.add("merging taken over")
        self.world.referee.follow_takeover(self.coordinator)
        for session in self.coordinator.live:
            session.outbox.note_merge([], merged_theirs=False)

    def _merge_in(self, merger, entry):
        names = {}
        for rank, update in entry.updates.items():
            is_kept = not (update.session.is_over or update.session.node.is_over)
            if update.place is not self.place and is_kept:
                at_once(merger.take_update(rank, chunks(update.data), update.fragments, update.buffers))
                update.place = self.place
            if update.place is self.place:
                names[rank] = rank
        if len(names) < len(entry.updates):
            self.world.seen.add("merged without the lost")
        order = entry.order.among(names)
        if order:
            at_once(merger.merge(order))
        return order
