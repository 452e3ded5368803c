"""The coordinator's side of far_end.py, and a machine to run that on."""

import os
import sys
import zlib
from functools import partial

from benchmarks.support.timing import require
from benchmarks.support.workloads import ROOT
from scheduler_app.backends.ssh.line import SshLine
from scheduler_app.backends.ssh.machine import SshMachine
from scheduler_app.backends.ssh.route import resolve
from scheduler_app.engine.ports import Stream
from scheduler_app.protocol import frames

FAR_END = "benchmarks.support.far_end"
FINDS_FAR_END = {"PYTHONPATH": str(ROOT)}


class Pins(dict[str, str]):
    async def pinned(self, name: str) -> str | None:
        return self.get(name)

    async def pin(self, name: str, key: str) -> str:
        return self.setdefault(name, key)


def machine_at(line: str) -> SshMachine:
    return SshMachine("far", partial(resolve, SshLine.parse(line)), Pins(), python=sys.executable)


class Transfers:
    """Each returns once its bytes are known to have arrived unchanged."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self._checksum = 0
        self._frame = frames.HEADER.pack(frames.DATA, frames.CHUNK) + os.urandom(frames.CHUNK)

    async def upload(self, mebibytes: int) -> None:
        for _ in range(mebibytes):
            self._checksum = zlib.crc32(memoryview(self._frame)[frames.HEADER.size :], self._checksum)
            await self.stream.write(self._frame)
        await self.download(0)

    async def download(self, mebibytes: int, *, then_exit: bool = False) -> None:
        request = b"%d" % (-mebibytes if then_exit else mebibytes)
        await self.stream.write(frames.HEADER.pack(frames.MESSAGE, len(request)) + request)
        left = mebibytes * frames.CHUNK
        while left:
            data = await self._read(left)
            self._checksum = zlib.crc32(data, self._checksum)
            left -= len(data)
        theirs = b""
        while len(theirs) < 4:
            theirs += await self._read(4 - len(theirs))
        require(int.from_bytes(theirs, "little") == self._checksum, "The bytes have changed on their way.")

    async def _read(self, limit: int) -> bytes:
        if not (data := await self.stream.read(limit)):
            raise EOFError
        return data
