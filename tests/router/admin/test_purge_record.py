"""A purge, and the tenants' rules, outlast the call that made them."""

import asyncio

import pytest
from grpc import StatusCode

from kvtier.core.errors import SetupError
from kvtier.v1.inference_pb2 import CACHE_MODE_OFF, CACHE_MODE_ON
from tests.e2e.running import write_tenants
from tests.router.asking import ask
from tests.waiting import until


def purged_tenants(worker):
    return [sorted(record.target.tenants) for record in worker.replica.log.since(0).records]


async def test_a_router_keeps_a_purge_that_no_worker_has_heard_of_through_its_restart(admin_rig):
    receipt = await (await admin_rig.router()).admin.Purge(tenant="default")
    assert not receipt.confirmed and "repeat it if this router stops" in receipt.summary
    await admin_rig.router(worker := await admin_rig.worker("late"))
    assert purged_tenants(worker) == [["(default)"]]


async def test_a_router_does_not_start_on_a_damaged_record(admin_rig):
    (admin_rig.folder / "router-purges.json").write_text('{"records": [')
    with pytest.raises(SetupError, match=r"router-purges\.json.*purge --all"):
        await admin_rig.router()


@pytest.mark.parametrize(("scope", "mode"), [({"all": True}, CACHE_MODE_OFF), ({"tenant": "b"}, CACHE_MODE_ON)])
async def test_a_request_that_is_purged_through_another_router_fails_over_without_the_cache(admin_rig, scope, mode):
    tenants = write_tenants(admin_rig.folder / "tenants.json", "a", "b")
    workers = [await admin_rig.worker(name) for name in ("w0", "w1")]
    router, other = [await admin_rig.router(*workers, tenants=tenants) for _ in range(2)]
    go_on = asyncio.Event()
    for worker in workers:
        worker.fault = lambda request, sent: (
            None if request.answered_tokens else [None, go_on, (StatusCode.UNAVAILABLE,)][sent]
        )
    answer = asyncio.create_task(ask(router.pipeline))
    await until(lambda: any(worker.running for worker in workers))
    assert (await other.admin.Purge(**scope)).confirmed
    go_on.set()
    await answer
    assert [request.cache_mode for worker in workers for request in worker.requests if request.answered_tokens] == [
        mode
    ]


async def test_an_owner_that_left_the_file_while_no_router_ran_is_purged_but_not_for_another_file(admin_rig):
    worker, folder = await admin_rig.worker("w"), admin_rig.folder
    await admin_rig.router(worker, tenants=write_tenants(folder / "other.json", "x"))
    await until(lambda: (folder / "owners.json").exists())
    await admin_rig.router(worker, tenants=write_tenants(folder / "tenants.json", "a", "b"))
    await until(lambda: '"b"' in (folder / "owners.json").read_text())
    await admin_rig.router(worker, tenants=write_tenants(folder / "tenants.json", "a"))
    await until(lambda: purged_tenants(worker))
    assert purged_tenants(worker)[0] == ["b"]
    await until(lambda: {"tenants": "b"} in [entry["scope"] for entry in admin_rig.audit()])
