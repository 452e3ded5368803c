import asyncio

from scheduler_app.backends.ssh.stream import SshStream


class HomeLine:
    """The coordinator's uplink, which all its SSH streams share. Logins between nodes do not pass it."""

    def __init__(self, monkeypatch, bytes_a_second=float("inf")):
        self.bytes_up = 0
        self._free_at = 0.0
        write = SshStream.write

        async def write_slowly(stream, data):
            now = asyncio.get_running_loop().time()
            self.bytes_up += len(data)
            self._free_at = max(self._free_at, now) + len(data) / bytes_a_second
            await asyncio.sleep(self._free_at - now)
            await write(stream, data)

        monkeypatch.setattr(SshStream, "write", write_slowly)
