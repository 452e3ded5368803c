"""Gets a run's `data` onto the node, and into a worker's folder.

The node asks for each piece that it lacks, a few ahead of those that it has written. So neither side holds
more than those few in memory, and a broken link loses no more than them.

In place of a piece, the coordinator may name another machine that has the data or is getting it. The node
then takes all that it can from there, and asks again for whatever is left.
"""

from __future__ import annotations

import os
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO

from scheduler_app.protocol import depot_messages as d
from scheduler_app.protocol import messages as m
from scheduler_app.protocol.data_store import Copy, WrongPiece, borrow, copies, try_lock
from scheduler_app.protocol.manifest import PIECE, walk
from scheduler_app.protocol.outside import place_of
from scheduler_app.worker.depot.visit import Failed, Visit
from scheduler_app.worker.folders import in_use
from scheduler_app.worker.node.environment import BuildFailed
from scheduler_app.worker.node.receiving import NextFrame, announced_data, receive_file

AHEAD = 4 * PIECE
SPARE_BYTES = 256 << 20  # left free for the job's own files
_locks: list[IO[str]] = []  # until this process ends


class Datasets:
    def __init__(
        self,
        home: Path,
        send: Callable[[m.FromWorker], None],
        next_frame: NextFrame,
    ) -> None:
        self.home = home
        self.store = home / "data"
        self.send = send
        self.next_frame = next_frame

    def provide(self, data: list[m.Data], folder: Path, scratch: Path) -> None:
        """Returns once each appears in `folder` under its name."""
        for source, content in zip(data, self.fetch(data, scratch), strict=True):
            _link(content, *place_of(folder, source["name"]))

    def fetch(self, data: list[m.Data], scratch: Path) -> list[Path]:
        """Where each lies, once it is whole. `scratch` is for a key."""
        wanted = {
            source["digest"]: Copy(self.store, source["digest"]) for source in data if not source["path"]
        }
        names = {source["digest"]: source["name"] for source in data}
        if wanted:
            _locks.extend(copy.use() for copy in wanted.values())
            in_use(*(copy.folder for copy in wanted.values()))
            with self._turn(sorted(wanted)):
                lacking = {digest: self._lacking(copy) for digest, copy in wanted.items()}
                self._make_room(sum(wanted[digest].manifest.room_for(lacking[digest]) for digest in wanted))
                for digest, copy in wanted.items():
                    self._complete(copy, lacking[digest], names[digest], scratch)
                    self.send(m.DataLeft(digest, 0))
        return [Path(source["path"] or wanted[source["digest"]].content) for source in data]

    @contextmanager
    def _turn(self, digests: list[str]) -> Iterator[None]:
        """One worker of a node fetches for all. Their wait may be hours, and is no stall."""
        locks = [(self.store / f"{digest}.turn").open("w") for digest in digests]
        try:
            for lock in locks:
                while not try_lock(lock):
                    self._still_working()
                    time.sleep(0.1)
            yield
        finally:
            for lock in locks:
                lock.close()

    def _lacking(self, copy: Copy) -> list[int]:
        if not copy.is_begun:
            self.send(m.NeedData(copy.folder.name, None, 0))
            copy.begin(self._receive())
            if not copy.is_begun:
                raise BuildFailed("The data's list of files is damaged on the coordinator. Submit it again.")
        return copy.verify(self._still_working)

    def _make_room(self, size: int) -> None:
        """Removes the data that has lain unused for longest, but none if that would not do."""
        free = shutil.disk_usage(self.store).free
        needed = size + SPARE_BYTES
        if not size or free >= needed:
            return
        unused = [copy for copy in copies(self.store) if not copy.is_in_use()]
        at_most = free + sum(copy.size_on_disk() for copy in unused)
        if at_most >= needed:
            for copy in unused:
                copy.remove()
                at_most = shutil.disk_usage(self.store).free
                if at_most >= needed:
                    return
        raise BuildFailed(
            f"The node has no room for the data: it needs {needed / 1e9:,.2f} GB more in "
            f"{self.store}, and {at_most / 1e9:,.2f} GB can be had. Make room there, or rent a larger disk."
        )

    def _complete(self, copy: Copy, lacking: list[int], name: str, scratch: Path) -> None:
        if copy.is_sealed:
            return
        for _ in borrow(copy, lacking):
            self._still_working()
        while location := self._get_from_coordinator(copy, name):
            self._get_from_node(copy, location, scratch)
        copy.seal()

    def _get_from_coordinator(self, copy: Copy, name: str) -> d.Location | None:
        """Returns where the rest is to be had, if there is any."""
        location = None
        pieces = copy.manifest.pieces
        unasked = deque(copy.lacking())
        asked: deque[int] = deque()
        left = sum(pieces[index].size for index in unasked)
        ahead = 0
        while unasked or asked:
            while unasked and ahead < AHEAD and len(asked) < m.MAX_PIECES_AHEAD:
                index = unasked.popleft()
                asked.append(index)
                self.send(m.NeedData(copy.folder.name, index, left))
                left -= pieces[index].size
                ahead += pieces[index].size
            index = asked.popleft()
            ahead -= pieces[index].size
            _, answer = self.next_frame()
            if isinstance(elsewhere := m.read_trusted(answer), d.DataElsewhere):
                location = elsewhere.location
                unasked.clear()
                continue
            try:
                copy.write(index, b"".join(announced_data(answer, self.next_frame)))
            except WrongPiece:
                raise BuildFailed(m.DATA_CHANGED.format(name=name), job_at_fault=True) from None
        return location

    def _get_from_node(self, copy: Copy, location: d.Location, scratch: Path) -> None:
        digest = copy.folder.name
        sizes = {index: copy.manifest.pieces[index].size for index in copy.lacking()}
        left = sum(sizes.values())
        try:
            with closing(Visit(location["door"], location["patience"], self.home, scratch)) as visit:
                chunks = ((f"{location['parcel']}.{index}", size) for index, size in sizes.items())
                for index, content in zip(sizes, visit.get(chunks), strict=True):
                    copy.write(index, content)
                    if left := left - len(content):
                        self.send(m.DataLeft(digest, left))
        except WrongPiece:
            self.send(m.DataLeft(digest, left, "it gave wrong bytes"))
        except Failed as failure:
            self.send(m.DataLeft(digest, left, str(failure)))

    def _receive(self) -> bytes:
        return b"".join(receive_file(self.next_frame))

    def _still_working(self) -> None:
        self.send(m.Progressing())


def _link(source: Path, folder: Path, name: str) -> None:
    """A walk from above does not enter a link to a folder, so within another folder each file is linked."""
    target = folder / name
    if target.is_dir():
        shutil.rmtree(target)
    else:
        target.unlink(missing_ok=True)
    names = [f"/{inner}" for inner, _ in walk(str(source))] if "/" in name and source.is_dir() else [""]
    for parent in {f"{target}{inner}".rpartition("/")[0] for inner in names}:
        Path(parent).mkdir(parents=True, exist_ok=True)
    for inner in names:
        os.symlink(f"{source}{inner}", f"{target}{inner}")  # noqa: PTH211 (twice as fast)
