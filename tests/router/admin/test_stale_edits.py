"""No change to the tenants undoes another, whichever router makes it."""

import asyncio
import errno
import hashlib
import shutil

import grpc
import pytest

from kvtier_router.tenancy.file_history import FileHistory, PendingChange
from tests.e2e.running import write_tenants
from tests.router.admin_rig import problems

ROTATE = {"action": "ACTION_ROTATE", "id": "a", "api_key_sha256": hashlib.sha256(b"new").hexdigest()}


def add(name):
    return {"action": "ACTION_ADD", "id": name, "api_key_sha256": hashlib.sha256(name.encode()).hexdigest()}


@pytest.fixture
async def worker(admin_rig):
    return await admin_rig.worker("w")


@pytest.fixture
def start(admin_rig, worker):
    """A router with a copy of its own, as each kubelet makes of a Secret."""
    original, numbers = write_tenants(admin_rig.folder / "tenants", "a"), iter(range(10))

    def router(edit_tenants=False):
        copy = shutil.copy(original, admin_rig.folder / f"copy{next(numbers)}")
        return admin_rig.router(worker, tenants=copy, edit_tenants=edit_tenants)

    return router


async def install(router, change):
    router.tenants.path.write_text(change.content)
    await router.tenants.reload(change.version)


async def test_an_edit_is_refused_until_the_last_one_is_in_force_at_its_router(start):
    first, second = await start(), await start()
    rotated = (await first.admin.EditTenant(**ROTATE)).tenants
    started_later = await start()
    for router in (first, second, started_later):
        why = await router.admin.refusal("EditTenant", **add("b"))
        assert why.startswith("ABORTED") and rotated.version in why
    assert "would undo it" in await second.admin.refusal("SwitchCache", percent=1)

    await install(second, rotated)
    for router in (first, started_later):
        assert "ABORTED" in await router.admin.refusal("EditTenant", **add("b"))
    added = (await second.admin.EditTenant(**add("b"))).tenants
    assert added.base_version == rotated.version and ROTATE["api_key_sha256"] in added.content

    await install(first, rotated)
    assert added.version in await first.admin.refusal("EditTenant", **add("c"))


async def test_a_pending_change_is_known_after_its_router_is_gone(start, monkeypatch):
    monkeypatch.setattr("kvtier_router.admin.tenants.agreement.ANSWER_S", 0.5)
    first, second = await start(), await start()
    version = (await first.admin.EditTenant(**ROTATE)).tenants.version
    first.fall_silent()
    assert second.tenants.history.pending_version == version
    assert version in await (await start()).admin.refusal("EditTenant", **add("b"))


async def test_of_edits_through_several_routers_at_once_at_most_one_is_returned(start):
    routers = [await start() for _ in range(3)]
    calls = [router.admin.EditTenant(**add(f"t{n}")) for n, router in enumerate(routers * 2)]
    results = await asyncio.gather(*calls, return_exceptions=True)
    returned = {result.tenants.version for result in results if not isinstance(result, grpc.aio.AioRpcError)}
    assert len(returned) <= 1
    assert {router.tenants.history.pending_version for router in routers} == (returned or {""})


async def test_force_gives_up_a_change_that_was_never_installed(start):
    first, second = await start(), await start()
    await first.admin.EditTenant(**ROTATE)
    added = (await second.admin.EditTenant(**add("b"), force=True)).tenants
    assert ROTATE["api_key_sha256"] not in added.content
    await install(first, added)
    assert (await first.admin.EditTenant(**add("c"))).tenants.base_version == added.version


async def test_an_edit_in_place_returns_no_text_and_holds_up_no_other(start):
    router = await start()
    assert not (await router.admin.EditTenant(**ROTATE, in_place=True)).tenants.content
    assert not (await router.admin.Purge(tenant="a", in_place=True)).tenants.content
    assert (await router.admin.EditTenant(**add("b"))).tenants.content


async def test_a_router_whose_own_copy_lacks_a_change_does_not_edit_it(start):
    first, second = await start(edit_tenants=True), await start(edit_tenants=True)
    for edit in (ROTATE, add("b")):
        assert list(problems((await first.admin.EditTenant(**edit)).routers)) == [second.id]
    before = second.tenants.path.read_text()
    assert f"ABORTED: the router {first.id}" in await second.admin.refusal("EditTenant", **add("c"))
    assert second.tenants.path.read_text() == before
    shutil.copy(first.tenants.path, second.tenants.path)
    assert (await second.admin.EditTenant(**add("c"))).tenants.written
    assert [entry.id for entry in second.tenants.file.tenants] == ["a", "b", "c"]


@pytest.mark.parametrize("obstacle", ["is not in force yet", "No space left"])
async def test_a_purge_goes_ahead_when_the_file_cannot_be_changed(start, worker, monkeypatch, obstacle):
    def full(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if obstacle == "No space left":
        router = await start(edit_tenants=True)
        monkeypatch.setattr("tempfile.mkstemp", full)
    else:
        await (router := await start()).admin.EditTenant(**ROTATE)
    receipt = await router.admin.Purge(tenant="a")
    assert receipt.confirmed and receipt.workers[0].blocks and not receipt.HasField("tenants")
    assert "keeps its generation" in receipt.summary and obstacle in receipt.summary


@pytest.mark.parametrize(
    ("base", "later", "pending"),
    [("1", "", "2"), ("1", "2", ""), ("1", "x", ""), ("1", "21", ""), ("0", "", "2"), ("0", "0", "2"), ("0", "02", "")],
)
def test_a_change_is_pending_until_it_or_another_replaces_its_base(base, later, pending):
    history = FileHistory()
    history.loaded("1")
    history.change = PendingChange(base, "2")
    for version in later:
        history.loaded(version)
    assert history.pending_version == pending
