"""The process that keeps a depot open. It belongs to no worker, so it outlasts the one on its machine."""

from __future__ import annotations

import asyncio
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from scheduler_app.protocol import depot_messages as d
from scheduler_app.protocol import frames
from scheduler_app.protocol import messages as m
from scheduler_app.protocol.data_store import Copy
from scheduler_app.worker import folders, processes
from scheduler_app.worker.channel import Channel
from scheduler_app.worker.depot import door
from scheduler_app.worker.depot.keys import DoorKey
from scheduler_app.worker.depot.lanes import depot_folder
from scheduler_app.worker.depot.shelf import Shelf
from scheduler_app.worker.imports import import_quickly
from scheduler_app.worker.node import relay
from scheduler_app.worker.node.lifetime import Lifetime
from scheduler_app.worker.resources import memory

if TYPE_CHECKING:
    from scheduler_app.worker.depot.merging import Merging

HEARTBEAT_SECONDS = 0.5
KEY_SECONDS = 5.0
START = "import sys; sys.path[0] = sys.argv[1]; from scheduler_app.worker.node import depot; depot.started()"


def open_depot(opening: d.OpenDepot, stream: Channel, home: Path) -> None:
    """In a process of its own, whose Python may need torch. Returns when that has ended."""
    program = Path(__file__).parents[3]
    message = opening.frame()[frames.HEADER.size :].decode()
    arguments = [program, home, stream.reads, stream.writes, stream.received, message]
    command = [opening.python or sys.executable, "-c", START, *map(str, arguments)]
    subprocess.run(command, pass_fds=[stream.reads, stream.writes], start_new_session=True, check=False)


def enter_depot(entering: d.EnterDepot, stream: Channel, home: Path) -> None:
    with suppress(OSError):
        door.serve(depot_folder(home, entering.seat), stream.read, stream.write)


def started() -> NoReturn:
    home, reads, writes, received, message = sys.argv[2:]
    first = Channel(int(reads), int(writes))
    first.received = int(received)
    opening = m.read_trusted(message.encode())
    assert isinstance(opening, d.OpenDepot)
    Depot(relay.LastingChannel(first), Path(home), opening).run()


class Depot(Lifetime):
    def __init__(self, coordinator: relay.LastingChannel, home: Path, opening: d.OpenDepot) -> None:
        self.coordinator = coordinator
        self.home = home
        self.opening = opening
        self.shelf = Shelf(depot_folder(home, opening.seat))
        self.key: DoorKey | None = None
        self.loop = asyncio.new_event_loop()
        self._orders: asyncio.Queue[m.ToWorker] = asyncio.Queue()
        self._takes: dict[asyncio.Task[None], int] = {}  # that wait for a parcel, with its sender
        self._packing: dict[asyncio.Task[None], str] = {}  # with their parcels
        self._leaving = threading.Lock()  # taken once, and never given back
        self._changing_keys = threading.Lock()

    @cached_property
    def merging(self) -> Merging:
        import_quickly("scheduler_app.worker.depot.merging")
        from scheduler_app.worker.depot.merging import Merging

        return Merging(self.shelf)

    def run(self) -> NoReturn:
        processes.take_seat(self.home / "seats" / self.opening.seat)
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, lambda *_: self._leaving.locked() or self._leave())
        self.coordinator.patience = self.opening.lasts
        self._leave_after(self._work)

    def _work(self) -> None:
        shutil.rmtree(self.shelf.folder, ignore_errors=True)
        self.shelf.folder.mkdir(mode=0o700, parents=True)
        problem = self._open_door()
        opened = d.Opened(memory()[0], self.key.private if self.key else "", problem)
        self.coordinator.send(d.Answer(d.OPENING, asdict(opened)))
        for work in (self._listen, self._beat, partial(relay.listen, self.opening.seat, self._answer)):
            self._in_background(work)
        self.loop.run_until_complete(self._obey())

    def _open_door(self) -> str:
        """Returns why it could not."""
        try:
            key = DoorKey(self.shelf.folder)
            key.admit()
        except OSError as error:
            return str(error)
        self.key = key
        self._in_background(partial(self._keep_admitting, key))
        return ""

    def _keep_admitting(self, key: DoorKey) -> None:
        while True:
            time.sleep(KEY_SECONDS)
            with self._changing_keys, suppress(OSError):
                key.admit()

    def _answer(self, request: m.ToWorker, size: int, connection: relay.Connection) -> bool:
        if not isinstance(request, m.Attach | m.Dismiss) or request.run != self.opening.run:
            return False
        if isinstance(request, m.Dismiss):
            self._leave()
        self.coordinator.resume(connection, request.received)
        return True

    def _listen(self) -> None:
        while True:
            message = self.coordinator.receive()
            if isinstance(message, m.Ping):
                self.coordinator.confirm(message.received)
            else:
                self.loop.call_soon_threadsafe(self._orders.put_nowait, message)

    def _beat(self) -> None:
        while True:
            self.coordinator.send(m.Alive(self.coordinator.received))
            folders.in_use(self.shelf.folder)
            time.sleep(HEARTBEAT_SECONDS)

    # Orders.

    async def _obey(self) -> None:
        """In their order. Those that only read the weights go on beside the next, until those must change."""
        if self.opening.is_likely:
            _ = self.merging
        while True:
            match order := await self._orders.get():
                case d.Load():
                    await self._packed()
                    for task in self._takes:
                        task.cancel()
                    self._begin(self._reply(order, self.merging.load(order)), self._takes, order.sender)
                case d.Merge():
                    await self._packed()
                    await self._reply(order, self.merging.merge(order))
                case d.Take():
                    self._begin(self._reply(order, self.merging.take(order)), self._takes, order.sender)
                case d.Capture():
                    self._begin(self._reply(order, self.merging.capture(order)), self._packing, order.parcel)
                case d.Pack():
                    self._begin(self.merging.pack(order), self._packing, order.parcel)
                case d.Offer():
                    self._in_background(partial(self._keep_offering, order))
                case d.Forget():
                    await self._forget(order)
                case d.Request():
                    self.coordinator.send(d.Answer(order.id, {}))

    def _keep_offering(self, order: d.Offer) -> None:
        copy = Copy(self.home / "data", order.digest)
        with copy.use():
            self.shelf.offer(order.parcel, copy)
            threading.Event().wait()

    async def _packed(self) -> None:
        await asyncio.gather(*self._packing)

    async def _reply(self, order: d.Request, work: Coroutine[Any, Any, dict[str, Any]]) -> None:
        self.coordinator.send(d.Answer(order.id, await work))

    async def _forget(self, order: d.Forget) -> None:
        await asyncio.gather(*(task for task, parcel in self._packing.items() if parcel in order.parcels))
        for parcel in order.parcels:
            self.shelf.remove(parcel)
        for task, sender in self._takes.items():
            if sender in order.senders:
                task.cancel()
        for sender in order.senders:
            self.merging.forget_sender(sender)

    def _begin(self, work: Coroutine[Any, Any, None], among: dict[asyncio.Task[None], Any], of: Any) -> None:
        def end(task: asyncio.Task[None]) -> None:
            del among[task]
            if not task.cancelled() and task.exception():
                self._leave_after(task.result)

        task = self.loop.create_task(work)
        among[task] = of
        task.add_done_callback(end)

    # Ending.

    def _leave(self) -> NoReturn:
        self._leaving.acquire()
        try:
            if self.key:
                self._changing_keys.acquire()
                with suppress(OSError):
                    self.key.revoke()
            Path(self.opening.seat).unlink(missing_ok=True)  # its socket
            # Renamed first, or a door could put something into it meanwhile.
            folder = self.shelf.folder
            shutil.rmtree(folder.rename(folder.with_name(f"{folder.name}-{os.getpid()}")))
        finally:
            os._exit(0)
