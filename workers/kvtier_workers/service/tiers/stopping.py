"""The bound on a stop's last writes, for a worker and for the tiers of a standalone vLLM alike."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

log = logging.getLogger(__name__)

FLUSH_S = 120.0


@contextlib.asynccontextmanager
async def bounded_flush() -> AsyncIterator[None]:
    """Around the wait for pending blocks. It logs how that ended."""
    try:
        async with asyncio.timeout(FLUSH_S):
            yield
        log.info("stopped; every pending block is written")
    except TimeoutError:
        log.error("stopped; gave up on pending blocks after %.0f s", FLUSH_S)
