"""Which requests may have their images processed, and which wait."""

import asyncio
import random

import pytest

from kvtier.core.units import GIB
from kvtier_workers.vllm.worker.image_memory import ImageMemory, ImagesTooLargeError, image_memory_bytes

LIMIT = 100


class Requests:
    def __init__(self):
        self.memory, self.tasks, self.running = ImageMemory(LIMIT), {}, {}

    async def add(self, name, size_bytes):
        """Its tenant is the name's first letter."""
        self.tasks[name] = asyncio.create_task(self._run(name, size_bytes))
        await asyncio.sleep(0)

    async def end(self, *names):
        for task in (tasks := [self.tasks.pop(name) for name in names]):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.sleep(0)

    async def _run(self, name, size_bytes):
        async with self.memory.lease(name[0], size_bytes):
            self.running[name] = size_bytes
            try:
                await asyncio.Event().wait()
            finally:
                del self.running[name]


@pytest.fixture
async def requests():
    yield (made := Requests())
    await made.end(*made.tasks)


async def test_a_flood_waits_in_order_and_another_tenant_starts_at_once_with_the_largest_request(requests):
    for number in range(50):
        await requests.add(f"a{number}", 25)
    await requests.add("b", LIMIT)
    assert list(requests.running) == ["a0", "a1", "a2", "a3", "b"]
    await requests.end("b", "a1", "a4")
    assert list(requests.running) == ["a0", "a2", "a3", "a5"]


async def test_small_requests_cannot_keep_passing_a_large_one(requests):
    for name in ("a0", "a1", "b0"):
        await requests.add(name, 45)
    await requests.add("c", LIMIT)
    await requests.add("b1", 1)
    await requests.add("d", 1)
    assert list(requests.running) == ["a0", "a1", "b0"]
    await requests.end("a0")
    assert list(requests.running) == ["a1", "b0", "c", "d"]


async def test_a_request_that_could_never_fit_is_refused_at_once():
    with pytest.raises(ImagesTooLargeError, match=r"take 3 GiB once processed, and this worker's limit is 2 GiB"):
        async with ImageMemory(2 * GIB).lease("a", 3 * GIB):
            pass


async def test_whatever_comes_and_leaves_the_bound_holds_and_no_room_is_lost(requests):
    rng = random.Random(0)
    for number in range(600):
        await requests.add(f"{rng.choice('aaabcde')}{number}", rng.choice([1, 10, 40, LIMIT]))
        if len(requests.tasks) > 12:  # together, so that some leave just as they are granted
            await requests.end(*rng.sample(list(requests.tasks), rng.randint(1, 6)))
        assert 0 < sum(requests.running.values()) <= 2 * LIMIT
    await requests.end(*requests.tasks)
    for name in "xy":
        await requests.add(name, LIMIT)
    assert list(requests.running) == ["x", "y"]


def test_the_limit_follows_the_machines_memory_within_bounds():
    assert [image_memory_bytes(size * GIB) // GIB for size in (4, 64, 2048)] == [1, 4, 8]
