import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

Result = TypeVar("Result")


async def alongside(main: Coroutine[Any, Any, Result], *helpers: Coroutine[Any, Any, None]) -> Result:
    """Runs `helpers` for as long as `main` takes. The first error ends them all, and is raised bare."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(helper, name=_name(helper)) for helper in helpers]
            work = group.create_task(main, name=_name(main))
            await asyncio.wait([work])  # awaiting it directly would pass a cancellation on twice
            for task in tasks:
                task.cancel()
    except BaseExceptionGroup as errors:
        first: BaseException = errors
        while isinstance(first, BaseExceptionGroup):
            first = first.exceptions[0]
        raise first from first.__cause__
    return work.result()


async def uninterrupted(cleanup: Coroutine[Any, Any, None]) -> None:
    """Sees `cleanup` through. A cancellation meanwhile takes effect afterwards."""
    task = asyncio.create_task(cleanup, name=_name(cleanup))
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await task
        raise


def _name(coroutine: object) -> str:
    return getattr(coroutine, "__qualname__", "task")
