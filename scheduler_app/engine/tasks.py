"""Tasks that have an owner, so that none outlives its work and no exception is lost."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

from scheduler_app.errors import RoundhouseError

Result = TypeVar("Result")
logger = logging.getLogger(__name__)


class Tasks(Generic[Result]):
    """Tasks that run until `finish` is called or one of them fails.

    Unlike a TaskGroup, it raises bare errors.
    """

    def __init__(self) -> None:
        self._outcome: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._running: dict[asyncio.Task[Any], bool] = {}

    @property
    def are_over(self) -> bool:
        return self._outcome.done()

    @property
    def were_cancelled(self) -> bool:
        return self._outcome.cancelled()

    def start(
        self, work: Coroutine[Any, Any, Any], *, is_main: bool = False, uninterruptible: bool = False
    ) -> None:
        """The result of a main task is the outcome. An uninterruptible one is waited for at the end."""
        task = asyncio.create_task(work, name=_name(work))
        self._running[task] = uninterruptible
        task.add_done_callback(lambda _: self._ended(task, is_main))

    def finish(self, result: Result) -> None:
        if not self.are_over:
            self._outcome.set_result(result)

    def fail(self, error: BaseException) -> None:
        if self.are_over:
            is_expected = isinstance(error, RoundhouseError)
            level = logging.DEBUG if is_expected else logging.WARNING
            logger.log(level, "Another error came while tasks were ending.", exc_info=error)
        else:
            self._outcome.set_exception(error)

    async def outcome(self) -> Result:
        try:
            return await self.decided()
        finally:
            await uninterrupted(self.end_all())

    async def decided(
        self, before_cancelling: Callable[[], Coroutine[Any, Any, None]] | None = None
    ) -> Result:
        """The outcome, with the tasks still running. The caller must then see to `end_all`."""
        try:
            return await asyncio.shield(self._outcome)
        except asyncio.CancelledError:
            try:
                if before_cancelling and not self.are_over:
                    await before_cancelling()
            finally:
                self._outcome.cancel()
            raise

    async def end_all(self) -> None:
        while self._running:
            for task, is_uninterruptible in self._running.items():
                if not is_uninterruptible:
                    task.cancel()
            await asyncio.wait(self._running)

    def _ended(self, task: asyncio.Task[Any], is_main: bool) -> None:
        del self._running[task]
        if task.cancelled():
            return
        if error := task.exception():
            self.fail(error)
        elif is_main:
            self.finish(task.result())


class Changes:
    """For waiting on a condition, where whoever may have made it true says so."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def note(self) -> None:
        self._event.set()

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._event.clear()
            await self._event.wait()


async def alongside(main: Coroutine[Any, Any, Result], *helpers: Coroutine[Any, Any, None]) -> Result:
    """Runs `helpers` for as long as `main` takes. The first error ends them all."""
    tasks = Tasks[Result]()
    for helper in helpers:
        tasks.start(helper)
    tasks.start(main, is_main=True)
    return await tasks.outcome()


async def uninterrupted(work: Coroutine[Any, Any, object]) -> None:
    """Sees `work` through. A cancellation meanwhile takes effect afterwards."""
    task = asyncio.create_task(work, name=_name(work))
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await task
        raise


def _name(coroutine: object) -> str:
    return getattr(coroutine, "__qualname__", "task")
