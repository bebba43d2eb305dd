import asyncio
import hashlib
import json
import logging

import pytest

from kvtier.core.errors import SetupError
from kvtier.v1 import admin_pb2 as pb
from kvtier_router.admin.access import load_access
from kvtier_router.settings import RouterSettings
from tests.e2e.running import write_tenants
from tests.router.admin_rig import HANG
from tests.waiting import until

METHODS = [method.name for method in pb.DESCRIPTOR.services_by_name["Admin"].methods]
READS, CHANGES = METHODS[:5], METHODS[5:]
LONG = "tenant-with-a-long-key"


@pytest.mark.parametrize("open_access", [False, True])
async def test_only_admin_tokens_open_the_service_and_the_read_only_one_changes_nothing(admin_rig, open_access):
    tenants = None if open_access else write_tenants(admin_rig.folder / "tenants", "a")
    router = await admin_rig.router(await admin_rig.worker("w"), tenants=tenants)
    strangers = [None, "key-a", router.secret("worker-token"), router.secret("admin-token")[:-1]]
    for token in strangers:
        for method in METHODS:
            assert (await router.with_token(token).refusal(method)).startswith("UNAUTHENTICATED")
    reader = router.with_token(router.secret("admin-read-token"))
    for method in CHANGES:
        assert (await reader.refusal(method)).startswith("PERMISSION_DENIED")
    assert (await reader.Status()).workers and (await reader.ListTenants()).tenants
    expected = [("none", "UNAUTHENTICATED")] * len(strangers) * len(CHANGES)
    expected += [("read-only", "PERMISSION_DENIED")] * len(CHANGES)
    assert [(line["token"], line["code"]) for line in admin_rig.audit()] == expected


async def test_a_token_rotates_and_one_that_goes_bad_stops_working(admin_rig, caplog):
    caplog.set_level(logging.INFO)
    router = await admin_rig.router(tenants=write_tenants(admin_rig.folder / "tenants", LONG))
    old, reader, file = router.admin, router.secret("admin-read-token"), admin_rig.folder / "secrets/admin-token"
    file.write_text("a-new-token-of-some-length\r\n")
    await until(lambda: "reloaded the admin token" in caplog.text)
    new = router.admin
    assert (await new.Status()).routers and "UNAUTHENTICATED" in await old.refusal("Status")
    for text, logged in [(f"key-{LONG}", "a key of the tenant"), (reader, "same as the read-only"), ("x", "at least")]:
        file.write_text(text)
        await until(lambda logged=logged: logged in caplog.text)
        for admin in (new, router.with_token(text)):
            assert "UNAUTHENTICATED" in await admin.refusal("Purge", all=True)
    assert reader not in caplog.text


@pytest.mark.parametrize(
    ("twin", "cause"),
    [
        ("admin_read_token_file", "same as the read-only token"),
        ("worker_token_file", "same as the worker token"),
        ("salt_secret_file", "same as the salt secret"),
        ("tenants", f"same as a key of the tenant {LONG}"),
    ],
)
def test_a_router_does_not_start_if_the_admin_token_is_another_secret(tmp_path, twin, cause):
    (token := tmp_path / "token").write_text(f"key-{LONG}")
    other = write_tenants(tmp_path / "tenants", LONG) if twin == "tenants" else token
    with pytest.raises(SetupError, match=cause):
        load_access(RouterSettings(data_dir=tmp_path, admin_token_file=token, **{twin: other}), "127.0.0.1")


async def test_a_router_with_its_secrets_needs_no_data_folder(admin_rig, caplog):
    caplog.set_level(logging.INFO)
    files = {f"{name}_file": admin_rig.folder / name for name in ("salt_secret", "worker_token", "admin_token")}
    for name, path in files.items():
        path.write_text(f"the secret {name}")
    settings = files | {"data_dir": files["salt_secret_file"] / "cannot be made"}
    warnings = load_access(RouterSettings(**settings), "127.0.0.1").warnings
    assert [text.partition(":")[0] for text in warnings] == [
        "there is no read-only token",
        "changes are audited only in this log",
    ]
    worker = await admin_rig.worker("w")
    receipt = (
        await (await admin_rig.router(worker, **settings)).with_token("the secret admin_token_file").Purge(all=True)
    )
    audited = [record.facts for record in caplog.records if record.msg == "audit"]
    assert [(facts["id"], facts["outcome"]) for facts in audited] == [
        (receipt.id, "started"),
        (receipt.id, "confirmed"),
    ]

    closed = await admin_rig.router(worker, **settings | {"admin_token_file": None})
    assert "start it with --admin-token-file" in await closed.with_token("the secret admin_token_file").refusal(
        "Status"
    )
    with pytest.raises(SetupError, match="cannot write to the audit log"):
        load_access(RouterSettings(**settings, audit_log=settings["data_dir"] / "log"), "127.0.0.1")


async def test_the_audit_log_has_each_change_and_no_prompt_or_key(admin_rig, caplog):
    caplog.set_level(logging.INFO)
    router = await admin_rig.router(await admin_rig.worker("w"), tenants=write_tenants(admin_rig.folder / "t", "a"))
    prompt = pb.Prompt(tenant="a", text="a private prompt", cache_salt="a private salt")
    receipt = await router.admin.Purge(prefix=prompt, from_token=4)
    await router.admin.refusal("Warm", prompt=pb.Prompt(openai_body=json.dumps({"private": 1})))
    await router.admin.refusal("Pin", prompt=prompt, ttl_s=float("nan"))
    await router.admin.refusal("EditTenant", action="ACTION_ADD", id="b", api_key_sha256="a private key")
    digest = hashlib.sha256(b"key-b").hexdigest()
    await router.admin.EditTenant(action="ACTION_ADD", id="b", api_key_sha256=digest)
    lines = admin_rig.audit()
    assert [line["outcome"] for line in lines[::2]] == ["started"] * 5
    assert [line["outcome"] for line in lines[1::2]] == ["confirmed", "refused", "refused", "refused", "confirmed"]
    assert lines[1].pop("caller").startswith("127.0.0.1:") and lines[1].pop("time").endswith("+00:00")
    assert lines[1] == {
        "id": receipt.id,
        "router": router.id,
        "verb": "purge",
        "scope": {"tenant": "a", "prefix": "text", "from_token": 4},
        "token": "admin",
        "outcome": "confirmed",
    }
    assert (lines[-1]["scope"], lines[-1]["tenants_version"]) == ({"action": "add", "id": "b"}, router.tenants.version)
    written = json.dumps(lines, allow_nan=False) + repr([vars(record) for record in caplog.records])
    assert not [text for text in ("private", digest, router.secret("admin-token")) if text in written]


async def test_a_change_that_cannot_be_recorded_is_not_made(admin_rig):
    worker = await admin_rig.worker("w")
    router = await admin_rig.router(worker)
    (admin_rig.folder / "audit.log").unlink()
    (admin_rig.folder / "audit.log").mkdir()
    assert "UNAVAILABLE: nothing was changed: the audit log" in await router.admin.refusal("Purge", all=True)
    assert not worker.purges("all") and (await router.admin.Status()).workers


async def test_a_change_ends_and_is_recorded_although_its_caller_has_left(admin_rig, monkeypatch):
    monkeypatch.setattr("kvtier_router.admin.purging.PURGE_S", 1)
    monkeypatch.setattr("kvtier_router.admin.service.MAX_CALLS", 1)
    worker = await admin_rig.worker("w")
    router, worker.faults["Purge"] = await admin_rig.router(worker), HANG
    call = router.admin.Purge(all=True)
    await until(lambda: worker.purges("all"))
    call.cancel()
    await asyncio.sleep(0)
    assert "RESOURCE_EXHAUSTED" in await router.admin.refusal("Purge", all=True)
    await until(lambda: admin_rig.audit()[-1].get("unconfirmed") == ["w"])
