"""Sends a starting worker the parts of the job's snapshot that its node lacks (protocol/snapshot.py)."""

import asyncio
import json
import zipfile
import zlib
from collections.abc import AsyncIterator, Iterator

from scheduler_app.engine.policy import reads_in_place
from scheduler_app.engine.ports import Assignment
from scheduler_app.protocol import messages as m
from scheduler_app.protocol.frames import CHUNK, ProtocolError
from scheduler_app.protocol.snapshot import Record, read_ranges, records_of
from scheduler_app.spec.contents import Reason, fix_for

Request = m.NeedRecords | m.NeedRanges | m.NeedLeftBehind
MOST_REQUESTS = 5  # two tries at the snapshot, and what stayed behind
SAMPLE_BYTES = 16 << 10


class SnapshotFeed:
    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self._requests = 0

    async def answers(self, request: Request) -> AsyncIterator[bytes]:
        """Each goes as one File."""
        self._requests += 1
        if self._requests > MOST_REQUESTS:
            raise ProtocolError("too many requests for the job's files")
        answers = map(self._compressed, self._contents(request))
        while answer := await asyncio.to_thread(next, answers, b""):
            yield answer

    def _contents(self, request: Request) -> Iterator[bytes]:
        snapshot = self.assignment.bundle
        size = snapshot.stat().st_size
        if isinstance(request, m.NeedLeftBehind):
            yield json.dumps(self._left_behind()).encode()
        elif isinstance(request, m.NeedRecords):
            try:
                records = records_of(snapshot)
            except zipfile.BadZipFile:  # The node finds that its hash is wrong, and says so.
                records = [Record("", 0, size)]
            yield json.dumps(records).encode()
        else:
            is_past_the_end = any(offset + length > size for offset, length in request.ranges)
            if is_past_the_end or sum(length for _, length in request.ranges) > size:
                raise ProtocolError("a request for more than the job's files")
            yield from read_ranges(snapshot, request.ranges, CHUNK)

    def _left_behind(self) -> list[m.LeftBehind]:
        outline = self.assignment.outline
        return [
            m.LeftBehind(
                path=left.path,
                holds=left.holds,
                is_listed=left.why not in (Reason.HIDDEN, Reason.ENVIRONMENT),
                why=left.why,
                fix=fix_for(left, outline.layout),
            )
            for left in outline.contents.left_behind
        ]

    def _compressed(self, content: bytes) -> bytes:
        """Trying to shrink weights or pictures would be slower than most links."""
        sample = content[:SAMPLE_BYTES]
        shrinks = not reads_in_place(self.assignment.settings) and len(zlib.compress(sample, 1)) < 0.8 * len(
            sample
        )
        return zlib.compress(content, 1 if shrinks else 0)
