"""The part of a session that fetches what its worker wrote, and gives that back when it starts again."""

import asyncio
import json
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from pathlib import Path

from scheduler_app.engine.attempt import Attempt
from scheduler_app.engine.files.delivery import Delivery
from scheduler_app.engine.files.job_files import Which
from scheduler_app.engine.sessions.deadlines import Deadlines
from scheduler_app.engine.sessions.link import Link
from scheduler_app.engine.sessions.outbox import Outbox
from scheduler_app.engine.tasks import alongside, uninterrupted
from scheduler_app.protocol import messages as m
from scheduler_app.protocol.frames import CHUNK

SILENT_SECONDS = 15.0  # after which the last files of a worker are given up
LOOK_SECONDS = 0.1


class WorkerGone(Exception):
    pass


class WorkerFiles:
    link: Link

    def __init__(self, rank: int, attempt: Attempt, outbox: Outbox, deadlines: Deadlines) -> None:
        self.rank = rank
        self.attempt = attempt
        self.outbox = outbox
        self.deadlines = deadlines
        self.run_files = attempt.files
        self.store = attempt.files.store
        self.run_files.ended_ranks.discard(rank)
        self.node = ""
        self.may_have_some = False  # its job has started, and may write files
        # It is told up to when all that the worker had written has come back.
        self.on_fetched: Callable[[float], Awaitable[None]] | None = None
        self._is_starting = True
        self.bytes_put_back = 0
        self._is_gone = asyncio.Event()
        self._answer: asyncio.Future[m.FilesSent] | None = None
        self._delivery: Delivery | None = None
        self._last_fetch: asyncio.Task[None] | None = None
        self._requests: asyncio.Queue[m.FilesLeft | m.NeedFiles] = asyncio.Queue(maxsize=3)

    def use(self, link: Link, node: str) -> None:
        self.link = link
        self.node = node

    def note_ready(self, *, writes_files: bool) -> None:
        self._is_starting = False
        self.may_have_some = writes_files

    def _contents(self, path: Path) -> Iterator[bytes]:
        """Sending them counts as the worker's progress."""
        with path.open("rb") as file:
            while chunk := file.read(CHUNK):
                self.deadlines.progress_at = self.attempt.clock.now()
                yield chunk

    def take(self, notice: m.FilesSent | m.FilesLeft | m.NeedFiles) -> None:
        if not isinstance(notice, m.FilesSent):
            with suppress(asyncio.QueueFull):
                self._requests.put_nowait(notice)
        elif self._delivery and self._answer and not self._answer.done():
            self._delivery.end(notice)
            self.link.on_file = None
            self.deadlines.note_files_done()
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
        is_done = self.rank in self.run_files.ended_ranks or self._is_gone.is_set()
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
            # A program that resumes may read its checkpoint before it opens the world.
            is_whole = self.attempt.assignment.settings.resumes
            listing = await asyncio.to_thread(self.store.listing, self.rank, is_whole=is_whole)
        text = json.dumps(listing).encode()
        self.outbox.put(m.File(len(text)), [text])
        request = await self._requests.get()
        for name in dict.fromkeys(request.names or []) if isinstance(request, m.NeedFiles) else ():
            if name in listing and not listing[name]["link"]:
                size = int(listing[name]["size"])
                self.bytes_put_back += size
                self.outbox.put(m.File(size), self._exactly(name, size))

    def _exactly(self, name: str, size: int) -> Iterator[bytes]:
        """If the file has changed meanwhile, the worker sees that from the hash."""
        chunks = self._contents(self.store.folder / name)
        for offset in range(0, size, CHUNK):
            count = min(CHUNK, size - offset)
            yield next(chunks, b"")[:count].ljust(count, b"\0")

    async def _fetch(self, which: Which, taken: set[str] | None) -> set[str]:
        run_files, rank, link = self.run_files, self.rank, self.link
        async with run_files.collecting:
            taken = self.store.names_of(self._outranking(which)) if taken is None else taken
            with tempfile.TemporaryDirectory(dir=run_files.run_folder, prefix=".file-") as scratch:
                delivery = Delivery(Path(scratch), run_files.secrets, run_files.most_bytes)
                asked_at = time.monotonic()
                sent = await self._ask(m.SendFiles(sorted(taken), which), delivery)
                await uninterrupted(asyncio.to_thread(self.store.keep, delivery, rank, taken))
            run_files.report(self.node, rank, which, sent, delivery)
            if self.on_fetched:
                await self.on_fetched(asked_at - sent.held_for)
            await link.send(
                m.FilesKept([delivery.node_names[name] for name in (*delivery.refused, *delivery.secret)])
            )
        return set(delivery.files)

    def _outranking(self, which: Which) -> set[int]:
        """At a script's end, what a lost worker saved on its way must not win over the final files."""
        lower = set(range(self.rank))
        return lower & self.run_files.ended_ranks if which == "all" else lower

    async def _ask(self, request: m.SendFiles, delivery: Delivery) -> m.FilesSent:
        clock = self.attempt.clock

        async def take(part: m.FilePart, data: bytes) -> None:
            self.deadlines.expect_files(clock.now())
            if self._is_starting:  # later, files that keep coming would hide a stall
                self.deadlines.progress_at = clock.now()
            self.attempt.account.carried("files", len(data))
            await asyncio.to_thread(delivery.take, part, data)

        self._delivery = delivery
        self._answer = asyncio.get_running_loop().create_future()
        self.link.on_file = take
        self.deadlines.expect_files(clock.now())
        try:
            await self.link.send(request)
            return await self._answer
        finally:
            self.link.on_file = None

    async def _raise_when_gone(self) -> None:
        await self._is_gone.wait()
        raise WorkerGone

    async def _fetch_last(self) -> None:
        try:
            await alongside(self.fetch("last"), self._give_up_on_silence())
        except OSError as error:  # the run's own ending matters more
            text = f"The last files of worker {self.rank} stay on {self.node}: {error.strerror}."
            self.run_files.timeline.warn(text)
        self.give_up()

    async def _give_up_on_silence(self) -> None:
        link, clock = self.link, self.attempt.clock
        patience = min(SILENT_SECONDS, self.deadlines.timeouts.link)
        heard_at = clock.now()
        while clock.now() < min(heard_at + patience, self.deadlines.files_due_at):
            bytes_read = link.bytes_read
            await asyncio.sleep(LOOK_SECONDS)
            if link.bytes_read > bytes_read:
                heard_at = clock.now()
        self.run_files.timeline.warn(
            f"Worker {self.rank} does not answer, so its last files stay on {self.node}. "
            "A resume there fetches them."
        )
        self.give_up()
