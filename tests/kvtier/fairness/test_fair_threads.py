import asyncio
import threading

import pytest

from kvtier.fairness.fair_threads import FairThreads


async def queued(threads, tenant, work):
    task = asyncio.create_task(threads.run(tenant, work))
    await asyncio.sleep(0)
    return task


async def test_a_tenant_whose_work_never_ends_leaves_threads_for_others():
    threads, gate = FairThreads("test", 3, per_tenant=2), threading.Event()
    stuck = [await queued(threads, "noisy", gate.wait) for _ in range(10)]
    assert await threads.run("quiet", lambda: 7) == 7
    gate.set()
    assert await asyncio.gather(*stuck) == [True] * 10


async def test_a_newcomer_passes_a_backlog_and_each_tenant_keeps_its_order():
    threads, gate, order = FairThreads("test", 1, per_tenant=1), threading.Event(), []
    tasks = [await queued(threads, "noisy", gate.wait)]
    for tenant, name in [("noisy", "n1"), ("noisy", "n2"), ("quiet", "q")]:
        tasks.append(await queued(threads, tenant, lambda name=name: order.append(name)))
    gate.set()
    await asyncio.gather(*tasks)
    assert order == ["q", "n1", "n2"]


async def test_work_whose_caller_has_left_never_begins_and_an_error_frees_its_thread():
    threads, gate, done = FairThreads("test", 1, per_tenant=1), threading.Event(), []
    first = await queued(threads, "a", gate.wait)
    left = [await queued(threads, tenant, lambda: done.append(1)) for tenant in "ab"]
    for task in left:
        task.cancel()
    await asyncio.wait(left)
    gate.set()
    await first
    with pytest.raises(ZeroDivisionError):
        await threads.run("a", lambda: 1 // 0)
    await threads.run("b", lambda: done.append(2))
    assert done == [2]
