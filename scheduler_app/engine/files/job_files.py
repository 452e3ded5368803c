"""Fetches what workers wrote, and gives it back to those that start again.

A worker keeps each file until we say that we have it (worker/node/outputs.py). So a fetch may be cut off
anywhere, and what is refused or past a limit is still on the node. A run that ends with such files is no
success.

Where two workers wrote the same name, the lower rank wins and the other sends nothing.
"""

import asyncio
import json
import math
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from scheduler_app.engine.files.delivery import Delivery
from scheduler_app.engine.files.file_store import FileStore
from scheduler_app.engine.files.masking import Masker
from scheduler_app.engine.ports import Assignment
from scheduler_app.engine.records.timeline import Timeline
from scheduler_app.engine.tasks import alongside, uninterrupted
from scheduler_app.engine.terms import most_file_bytes
from scheduler_app.errors import RunFailed
from scheduler_app.protocol import messages as m
from scheduler_app.protocol.contract import files_limit
from scheduler_app.protocol.files import is_weights
from scheduler_app.protocol.frames import CHUNK
from scheduler_app.units import counted

if TYPE_CHECKING:
    from scheduler_app.engine.sessions.session import WorkerSession

SILENT_SECONDS = 15.0  # after which the last files of a worker are given up
LOOK_SECONDS = 0.1
HOLDS_A_SECRET = "they hold a secret, and are not text. If it is no secret, pass it as --env NAME=VALUE"
Which = Literal["finished", "last", "all"]


class WorkerGone(Exception):
    pass


class RunFiles:
    def __init__(self, assignment: Assignment, timeline: Timeline) -> None:
        settings = assignment.settings
        self.run_folder, self.timeline = assignment.folder, timeline
        self.is_script, self.most_bytes = settings.is_script, most_file_bytes(settings)
        self.secrets = list(assignment.secrets.values())
        self.store = FileStore(assignment.folder, self.most_bytes, settings.nodes, is_script=self.is_script)
        self.collecting = asyncio.Lock()
        self.ended_ranks: set[int] = set()  # whose scripts have ended, and whose files are in
        self._left: dict[tuple[str, int], str] = {}  # what to say of it, by node and rank

    async def collect(self, sessions: Iterable["WorkerSession"]) -> None:
        """A job's files, of which a name goes to the lowest rank that has written it this time."""
        taken: set[str] = set()
        for session in sessions:
            taken |= await session.files.fetch("all", taken)

    async def collect_last(self, sessions: Iterable["WorkerSession"]) -> None:
        """They take turns by rank, but those that are silent are all given up at the same time."""
        in_order = sorted(sessions, key=lambda session: session.rank)
        await asyncio.gather(*(session.files.fetch_last() for session in in_order))

    def check_none_are_left(self) -> None:
        if self._left:
            advice = "Make room, or move what is not needed out of that folder. Then resume the run."
            raise RunFailed("system_error", " ".join([*self._left.values(), advice]))

    def report(self, node: str, rank: int, which: Which, sent: m.FilesSent, delivery: Delivery) -> None:
        for name in delivery.secret:
            self.timeline.warn(f"{name} is not brought back: it holds a secret, and is not text.")
        if unfinished := sorted(name for name, file in delivery.files.items() if file.is_unfinished):
            more = f" and {len(unfinished) - 1:,} more" * (len(unfinished) > 1)
            self.timeline.warn(
                f"Worker {rank} ended in the middle of saving {unfinished[0]}{more}. That replaces nothing, "
                "and is kept among the versions, as unfinished."
            )
        if self.store.has_dropped_versions:
            self.timeline.warn(
                "The other versions of the run's files are at their limit, so no more are kept."
            )
        refusals = [reason for reason in delivery.refused.values() if reason]
        if not any(map(is_weights, self.store.index.origins)):  # then the model itself is what is missing
            refusals += [HOLDS_A_SECRET for name in delivery.secret if is_weights(name)]
        limit = f"they are unreadable, or past the limit of {files_limit(self.most_bytes)}"
        why = refusals[0] if refusals else limit
        if not (count := sent.left + len(refusals)):
            self._left.pop((node, rank), None)
        elif which == "finished":
            self.timeline.warn(f"Some files of worker {rank} do not come back: {why}.")
        else:
            folder = Masker(self.secrets).whole(sent.folder)
            where = f"They stay in {folder} on {node}, for 30 days or for as long as it is rented."
            self._left[node, rank] = (
                f"{counted(count, 'file')} of worker {rank} did not come back: {why}. {where}"
            )
            self.timeline.warn(f"Some files of worker {rank} did not come back: {why}. {where}")


class WorkerFiles:
    """The part of a session that moves files."""

    def __init__(self, session: "WorkerSession", run_files: RunFiles) -> None:
        self.session, self.run_files, self.store = session, run_files, run_files.store
        run_files.ended_ranks.discard(session.rank)
        self.node = ""
        self.may_have_some = False  # its job has started, and may write files
        self.due_at = math.inf
        self.bytes_put_back = 0
        self._is_gone = asyncio.Event()
        self._answer: asyncio.Future[m.FilesSent] | None = None
        self._delivery: Delivery | None = None
        self._last_fetch: asyncio.Task[None] | None = None
        self._requests: asyncio.Queue[m.FilesLeft | m.NeedFiles] = asyncio.Queue(maxsize=3)

    def take(self, notice: m.FilesSent | m.FilesLeft | m.NeedFiles) -> None:
        if not isinstance(notice, m.FilesSent):
            with suppress(asyncio.QueueFull):
                self._requests.put_nowait(notice)
        elif self._delivery and self._answer and not self._answer.done():
            self._delivery.end(notice)
            self.session.link.on_file, self.due_at = None, math.inf
            self._answer.set_result(notice)

    def give_up(self) -> None:
        self._is_gone.set()

    async def fetch(self, which: Which, taken: set[str] | None = None) -> set[str]:
        """Returns the names that came, which are none if the worker is lost first."""
        with suppress(WorkerGone):
            return await alongside(self._fetch(which, taken), self._raise_when_gone())
        return set()

    async def fetch_last(self) -> None:
        """Pauses the job for good. It never raises, and does not wait for a node that has gone silent."""
        is_done = self.session.rank in self.run_files.ended_ranks or self._is_gone.is_set()
        if self.may_have_some and not (is_done or self._last_fetch):
            self._last_fetch = asyncio.create_task(self._fetch_last(), name="last-files")
        if self._last_fetch:
            await asyncio.shield(self._last_fetch)

    async def serve_its_start(self) -> None:
        """Fetches what the rank's last start has left on the node, and puts back what the node lacks."""
        request = await self._requests.get()
        if isinstance(request, m.FilesLeft):
            await self.fetch("last")
            request = await self._requests.get()
        async with self.run_files.collecting:
            listing = await asyncio.to_thread(self.store.listing, self.session.rank)
        text = json.dumps(listing).encode()
        self.session.outbox.put(m.File(len(text)), [text])
        request = await self._requests.get()
        for name in dict.fromkeys(request.names or []) if isinstance(request, m.NeedFiles) else ():
            if name in listing and not listing[name]["link"]:
                self.bytes_put_back += (size := int(listing[name]["size"]))
                self.session.outbox.put(m.File(size), self._contents(name, size))

    def _contents(self, name: str, size: int) -> Iterator[bytes]:
        """Exactly `size` bytes. If the file has changed meanwhile, the worker sees that from the hash."""
        chunks = self.session.contents(self.store.folder / name)
        for offset in range(0, size, CHUNK):
            count = min(CHUNK, size - offset)
            yield next(chunks, b"")[:count].ljust(count, b"\0")

    async def _fetch(self, which: Which, taken: set[str] | None) -> set[str]:
        run_files, rank, link = self.run_files, self.session.rank, self.session.link
        async with run_files.collecting:
            taken = self.store.names_of(self._outranking(which)) if taken is None else taken
            with tempfile.TemporaryDirectory(dir=run_files.run_folder, prefix=".file-") as scratch:
                delivery = Delivery(Path(scratch), run_files.secrets, run_files.most_bytes)
                asked_at = time.monotonic()
                sent = await self._ask(m.SendFiles(sorted(taken), which), delivery)
                await uninterrupted(asyncio.to_thread(self.store.keep, delivery, rank, taken))
            run_files.report(self.node, rank, which, sent, delivery)
            await self.session.note_files(until=asked_at - sent.held_for)
            await link.send(
                m.FilesKept([delivery.node_names[name] for name in (*delivery.refused, *delivery.secret)])
            )
        return set(delivery.files)

    def _outranking(self, which: Which) -> set[int]:
        """At a script's end, what a lost worker saved on its way must not win over the final files."""
        lower = set(range(self.session.rank))
        return lower & self.run_files.ended_ranks if which == "all" else lower

    async def _ask(self, request: m.SendFiles, delivery: Delivery) -> m.FilesSent:
        session = self.session

        async def take(part: m.FilePart, data: bytes) -> None:
            self.due_at = session.clock.now() + session.settings.setup_timeout
            session.note_progress()
            session.account.carried("files", len(data))
            await asyncio.to_thread(delivery.take, part, data)

        self._delivery, self._answer = delivery, asyncio.get_running_loop().create_future()
        session.link.on_file, self.due_at = take, session.clock.now() + session.settings.setup_timeout
        try:
            await session.link.send(request)
            return await self._answer
        finally:
            session.link.on_file = None

    async def _raise_when_gone(self) -> None:
        await self._is_gone.wait()
        raise WorkerGone

    async def _fetch_last(self) -> None:
        try:
            await alongside(self.fetch("last"), self._give_up_on_silence())
        except OSError as error:  # the run's own ending matters more
            text = f"The last files of worker {self.session.rank} stay on {self.node}: {error.strerror}."
            self.run_files.timeline.warn(text)
        self.give_up()

    async def _give_up_on_silence(self) -> None:
        link, clock = self.session.link, self.session.clock
        patience, heard_at = min(SILENT_SECONDS, self.session.assignment.link_timeout), clock.now()
        while clock.now() < min(heard_at + patience, self.due_at):
            bytes_read = link.bytes_read
            await asyncio.sleep(LOOK_SECONDS)
            heard_at = clock.now() if link.bytes_read > bytes_read else heard_at
        self.run_files.timeline.warn(
            f"Worker {self.session.rank} does not answer, so its last files stay on {self.node}. "
            "A resume there fetches them."
        )
        self.give_up()
