import asyncio
import time

NAP_SECONDS = 5.0


class AwakeClock:
    """Seconds during which this process ran. A laptop's sleep must not count against its workers."""

    def __init__(self) -> None:
        self._awake = 0.0
        self._read_at = (time.monotonic(), time.time())
        self.woke_at: float | None = None

    def now(self) -> float:
        (monotonic, wall), self._read_at = self._read_at, (time.monotonic(), time.time())
        passed = self._read_at[0] - monotonic
        # The monotonic clock runs on while a process is stopped, but not while the machine sleeps.
        if max(passed, self._read_at[1] - wall) > NAP_SECONDS:
            self.woke_at = self._awake
        else:
            self._awake += passed
        return self._awake

    async def keep_running(self) -> None:
        while True:
            self.now()
            await asyncio.sleep(0.5)
