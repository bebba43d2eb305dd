"""Compares this router's index with each worker's digest of its blocks.

Digests come in order with the block events of the Watch stream, so the comparison is exact under any load.
"""

import asyncio
import time
from collections.abc import Callable, Iterable

from kvtier.v1 import admin_pb2 as pb
from kvtier_router.admin.workers import wait_until, why_out
from kvtier_router.fleet.connection import Connection

VERIFY_S = 25.0


async def verdicts(router_id: str, workers: Iterable[Connection]) -> list[pb.Verdict]:
    return list(await asyncio.gather(*(_verdict(router_id, worker) for worker in workers)))


async def _verdict(router_id: str, worker: Connection) -> pb.Verdict:
    verdict = pb.Verdict(router=router_id, worker=worker.label)
    session, agreements, repairs = worker.session, worker.agreements, worker.repairs
    if not session:
        verdict.problem = why_out(worker)
        return verdict
    deadline = time.monotonic() + VERIFY_S

    async def wait_for(condition: Callable[[], bool]) -> bool:
        await wait_until(worker, lambda: worker.session is not session or condition(), deadline - time.monotonic())
        return worker.session is session and condition()

    worker.allow_repair()
    if not await wait_for(lambda: (worker.agreements, worker.repairs) != (agreements, repairs)):
        verdict.problem = f"it sent no digest within {VERIFY_S:g} s" if worker.session else why_out(worker)
    elif worker.repairs == repairs:
        verdict.equal = True
        verdict.indexed_blocks = verdict.worker_blocks = len(session.view.mirror)
    else:
        verdict.indexed_blocks = worker.drifted_blocks
        if await wait_for(lambda: not worker.repairing):
            verdict.worker_blocks = len(session.view.mirror)
        else:
            verdict.problem = "the index differed, and is not rebuilt yet"
    return verdict
