"""Takes a trainer's bulk data to a depot and fetches it from there, once the coordinator has named one.

The trainer notices nothing. On the way up, the data that follows a message is held back and put into the
depot, and the coordinator gets a Posted in its place. On the way down, a Fetch stands for a message and its
data. Messages themselves only ever come from the coordinator, so a depot cannot give orders.
"""

from __future__ import annotations

import queue
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from scheduler_app.protocol import frames
from scheduler_app.protocol import messages as m
from scheduler_app.protocol.checksum import CHECKSUM_BYTES
from scheduler_app.protocol.frames import Bytes
from scheduler_app.worker.channel import Channel
from scheduler_app.worker.depot.door import INCOMING
from scheduler_app.worker.depot.lanes import Closed, Lanes
from scheduler_app.worker.node.story import body_of

Frame = tuple[int, Bytes]
TRIAL_PATIENCE = 1.0  # seconds of failures, which allows for a busy sshd


@dataclass
class Parcel:
    name: str
    size: int
    is_update: bool
    data: bytearray = field(default_factory=bytearray)
    depot: int | None = None  # that has it


class Courier:
    def __init__(
        self, coordinator: Channel, home: Path, folder: Path, in_background: Callable[..., None]
    ) -> None:
        self.coordinator = coordinator
        self.home = home
        self.folder = folder
        self.in_background = in_background
        self._route: m.Route | None = None
        self._lanes: dict[int, Lanes] = {}  # by depot
        self._rerouted = threading.Condition()
        self._resets = 0
        self._filling: Parcel | None = None
        self._kept: deque[Parcel] = deque()  # the last updates, which another depot may need
        self._updates: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._is_posting = False

    def reset(self) -> None:
        """Another coordinator has taken over."""
        with self._rerouted:
            self._resets += 1
            self._kept.clear()
            self._follow(None)

    # From the coordinator.

    def obey(self, message: m.ForCourier) -> None:
        match message:
            case m.Route():
                self._follow(message)
            case m.Repost():
                parcel = next((kept for kept in list(self._kept) if kept.name == message.parcel), None)
                if parcel:
                    self._post(parcel)
                else:
                    self.coordinator.send(m.Discarded(message.parcel))
            case m.TryDoor():
                self._aside(partial(self._try, message, self._lanes_to(message.door)))
            case m.CloseDoors():
                self._follow(None)
            case m.Echo():
                self._aside(partial(self.coordinator.send, m.Echoed(message.text)))

    def unpack(self, body: bytearray) -> Iterator[Frame]:
        """What the trainer is to get in place of that Fetch."""
        fetch = m.read_trusted(body)
        assert isinstance(fetch, m.Fetch)
        lanes = self._lanes.get(fetch.depot)
        chunks = None
        with suppress(Closed):
            chunks = lanes.get(fetch.parcel, fetch.size) if lanes else None
        message = m.message_of(fetch.message)
        self.coordinator.send(m.Fetched(fetch.parcel, has_come=chunks is not None))
        if chunks is not None:
            yield frames.MESSAGE, body_of(message)
            yield from ((frames.DATA, data) for _, data in frames.data_frames(chunks))
        elif isinstance(message, m.Base):
            yield frames.MESSAGE, body_of(message.as_lost())

    # From the trainer.

    def take(self, kind: int, body: Bytes) -> bool:
        """False for a frame that is the coordinator's as it is."""
        if kind == frames.DATA:
            return self._fill(body)
        route = self._route
        size = _posted_size(body) if route else 0
        if not size:
            return False
        assert route
        parcel = self._filling = Parcel(INCOMING + secrets.token_hex(12), size, m.is_a(m.Update, body))
        if parcel.is_update:
            self._keep(parcel, route.keeps)
        self.coordinator.forward(kind, body)
        self.coordinator.send(m.Posted(parcel.name, route.door["number"] if route.door else None))
        return True

    def _fill(self, data: Bytes) -> bool:
        parcel = self._filling
        if not parcel:
            return False
        parcel.data += data
        if len(parcel.data) >= parcel.size:
            self._filling = None
            self._post(parcel)
        return True

    def _keep(self, parcel: Parcel, most_bytes: int) -> None:
        with self._rerouted:
            self._kept.append(parcel)
            while sum(kept.size for kept in self._kept) > max(most_bytes, parcel.size):
                self._kept.popleft()

    def _post(self, parcel: Parcel) -> None:
        if parcel is self._filling:
            return
        put = partial(self._put, parcel, self._resets)
        if not parcel.is_update:
            self._aside(put)
            return
        self._updates.put(put)
        with self._rerouted:
            if not self._is_posting:
                self._is_posting = True
                self.in_background(self._keep_posting)

    def _keep_posting(self) -> None:
        while True:
            self._updates.get()()

    def _put(self, parcel: Parcel, resets: int) -> None:
        """To whichever depot is the one by then."""
        while True:
            with self._rerouted:
                self._rerouted.wait_for(lambda: self._resets != resets or self._routed_lanes())
                lanes = self._routed_lanes()
                if self._resets != resets or not lanes or parcel.depot == lanes.number:
                    return
            with suppress(Closed):
                lanes.put(parcel.name, parcel.data, can_wait=not parcel.is_update and bool(self._kept))
                parcel.depot = lanes.number
                if not parcel.is_update:
                    self.coordinator.send(m.Deposited(parcel.name))
                return

    # Doors.

    def _follow(self, route: m.Route | None) -> None:
        with self._rerouted:
            self._route = route
            way = route.door if route else None
            wanted = {way["number"]: self._lanes_to(way)} if way else {}
            for number, lanes in self._lanes.items():
                if number not in wanted:
                    lanes.close()
            self._lanes = wanted
            self._rerouted.notify_all()

    def _routed_lanes(self) -> Lanes | None:
        return self._lanes[self._route.door["number"]] if self._route and self._route.door else None

    def _lanes_to(self, way: m.Door) -> Lanes:
        number = way["number"]
        with self._rerouted:
            if number not in self._lanes:
                self._lanes[number] = Lanes(way, self.home, self.folder, partial(self._complain, number))
            return self._lanes[number]

    def _complain(self, depot: int, problem: str, seconds: float) -> None:
        route = self._route
        is_in_use = route and route.door and route.door["number"] == depot
        if seconds > (route.patience if route and is_in_use else TRIAL_PATIENCE):
            self.coordinator.send(m.CutOff(depot, problem))
            time.sleep(TRIAL_PATIENCE)

    def _try(self, trial: m.TryDoor, lanes: Lanes) -> None:
        name = INCOMING + secrets.token_hex(12)
        with suppress(Closed):
            lanes.put(name, bytes(trial.size))
            lanes.get(name, trial.size)
            self.coordinator.send(m.TriedDoor(lanes.number))

    def _aside(self, work: Callable[[], None]) -> None:
        threading.Thread(target=work, daemon=True).start()


def _posted_size(body: Bytes) -> int:
    """Of the data that follows that message, if it is for the depot."""
    if m.is_a(m.Update, body):
        return frames.parse_message(bytes(body))["size"] + CHECKSUM_BYTES
    if m.is_a(m.Kept, body):
        return sum(frames.parse_message(bytes(body))["sizes"])
    if m.is_a(m.Weights, body) and (fields := frames.parse_message(bytes(body)))["is_start"]:
        return fields["size"]
    return 0
