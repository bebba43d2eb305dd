"""Bounded waits for things that happen in other processes and tasks."""

import asyncio
import time


def wait_for(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not true after {timeout_s} s"
        time.sleep(0.02)
    return result


async def until(condition, timeout_s=30):
    async with asyncio.timeout(timeout_s):
        while not (result := condition()):
            await asyncio.sleep(0.005)
    return result
