import asyncio
import logging
from collections.abc import Awaitable, Iterable

logger = logging.getLogger(__name__)


async def finish_all(work: Iterable[Awaitable[object]]) -> None:
    """Lets every piece end even if another fails. Then raises the first error, and logs any others."""
    results = await asyncio.gather(*work, return_exceptions=True)
    errors = [result for result in results if isinstance(result, BaseException)]
    for error in errors[1:]:
        logger.warning("Another task failed too.", exc_info=error)
    if errors:
        raise errors[0]
