import asyncio
import hashlib
import json
import shutil
import socket

import pytest
from grpc import StatusCode

from kvtier.core.keys import pack_tokens
from kvtier.runtime.refusal import Refusal
from kvtier.v1 import admin_pb2 as pb
from kvtier.v1 import worker_pb2 as worker_pb
from kvtier.v1.worker_pb2 import WorkerPinRequest
from tests.e2e.running import write_tenants
from tests.router.admin_rig import HANG, problems
from tests.router.asking import ask
from tests.waiting import until

TOKENS = list(range(22))
PROMPT = pb.Prompt(tenant="a", tokens={"ids": TOKENS})


def digest(key):
    return hashlib.sha256(key.encode()).hexdigest()


def retired(worker):
    lists = worker.purges("retired")
    return {(item.owner, item.generation) for item in lists[-1].generations} if lists else None


@pytest.fixture
def tenants(tmp_path):
    own = {"a": {"generation": "g1", "requests_per_minute": 1}, "member": {"group": "g"}}
    return write_tenants(tmp_path / "tenants.json", "a", "b", "member", groups=["g"], **own)


@pytest.fixture
async def workers(admin_rig):
    return [await admin_rig.worker(name) for name in ("w0", "w1")]


@pytest.fixture
async def routers(admin_rig, workers, tenants):
    return [await admin_rig.router(*workers, tenants=tenants) for _ in range(2)]


@pytest.fixture
def admin(routers):
    return routers[0].admin


async def stop(worker, routers):
    await worker.server.stop(None)
    await until(lambda: all(s.view.name != worker.worker for router in routers for s in router.fleet.sessions))


async def test_status_lists_every_router_and_worker_whoever_hangs_or_is_out(admin_rig, tenants, monkeypatch):
    monkeypatch.setattr("kvtier_router.admin.reports.ANSWER_S", 1)
    first, second, hung, out = workers = [await admin_rig.worker(f"w{n}") for n in range(4)]
    router = await admin_rig.router(*workers, tenants=tenants)
    other, silent = await admin_rig.router(second, cache_percent=30), await admin_rig.router(first)
    silent.fall_silent()
    hung.faults["AskRouters"] = HANG
    await stop(out, [router])
    version = router.tenants.version
    tenants.write_text("tenants: [")
    await until(lambda: router.tenants.problem)
    status = await router.admin.Status()
    seen = {item.id: item for item in status.routers}
    assert list(seen) == [router.id, *sorted([other.id, silent.id])]
    assert seen[router.id].tenants_version == version and "line 1" in seen[router.id].tenants_problem
    assert (seen[other.id].tenants_version, seen[other.id].cache_percent, seen[other.id].serving_workers) == ("", 30, 1)
    assert "did not answer" in seen[silent.id].problem
    assert [(item.name, item.state, item.model, bool(item.problem)) for item in status.workers] == [
        *((f"w{n}", "serving", "tiny", False) for n in range(3)),
        ("w3", "out", "", True),
    ]


async def test_explain_goes_to_the_router_that_the_id_names(routers, workers, admin, monkeypatch):
    workers[0].faults["AskRouters"] = HANG
    request_id = (await ask(routers[1].pipeline))[0].choice.cache.request_id
    for spelling in (request_id, f" chatcmpl-{request_id}\n", f"msg_{request_id}", f"{request_id}.2"):
        assert (await admin.Explain(request_id=spelling)).report.request_id == request_id
    workers[0].faults.clear()
    assert "NOT_FOUND: the router 00000000 has stopped" in await admin.refusal("Explain", request_id="00000000-1")
    for router in routers:
        assert f"NOT_FOUND: the router {router.id} does not" in await admin.refusal(
            "Explain", request_id=f"{router.id}-9"
        )
    routers[1].fall_silent()
    monkeypatch.setattr("kvtier_router.admin.reports.ANSWER_S", 0.1)
    assert "UNAVAILABLE" in await admin.refusal("Explain", request_id=request_id)


async def test_verify_finds_and_repairs_a_wrong_index_in_any_router(routers, workers, admin):
    await admin.Warm(prompt=PROMPT, worker="w1")
    connection = routers[1].fleet.connections[1]
    mirror = connection.session.view.mirror
    await until(lambda: len(mirror) == 5)
    connection._next_repair_at = float("inf")  # as after a recent repair
    mirror.apply(b"x" * 32, 1)
    await stop(workers[0], routers)
    verdicts = {(item.router, item.worker): item for item in (await admin.Verify()).verdicts}
    counts = [(v.equal, v.indexed_blocks, v.worker_blocks) for v in (verdicts[router.id, "w1"] for router in routers)]
    assert counts == [(True, 5, 5), (False, 6, 5)]
    assert all("it is out" in verdicts[router.id, "w0"].problem for router in routers)
    assert [item.equal for item in (await admin.Verify(worker=workers[1].address)).verdicts] == [True, True]


async def test_a_purge_names_each_worker_and_router_that_did_not_confirm(admin_rig, monkeypatch):
    for name in ("PURGE_S", "FORGET_S"):
        monkeypatch.setattr(f"kvtier_router.admin.purging.{name}", 1)
    good, hung, failing, out, foreign = [await admin_rig.worker(n) for n in ("good", "hung", "failing", "out", "far")]
    router = await admin_rig.router(good, hung, failing, out)
    fine, silent, wider = [await admin_rig.router(*some) for some in ([failing], [good], [good, foreign])]
    hung.faults["Purge"], failing.faults["Purge"] = HANG, StatusCode.INTERNAL
    silent.fall_silent()
    await stop(out, [router])
    receipt = await router.admin.Purge(all=True)
    assert not receipt.confirmed and "workers did not confirm: failing, hung, out." in receipt.summary
    assert "The purge is on record" in receipt.summary
    assert problems(receipt.workers) == {
        "hung": "it did not answer within 1 s",
        "failing": "as planted",
        "out": "it is out: unreachable or stopping",
    }
    assert {item.name for item in receipt.routers} - problems(receipt.routers).keys() == {router.id, fine.id}
    assert "(far)" in problems(receipt.routers)[wider.id]
    assert (len(good.purges("all")), len(hung.purges("all")), receipt.workers[1].blocks) == (1, 1, {"host": 1})


async def test_a_purge_does_not_overlook_a_worker_that_has_just_left_dns(admin_rig, monkeypatch):
    first = await admin_rig.worker("first")
    second = await admin_rig.worker("second", f"127.0.0.2:{first.port}")
    ips = ["127.0.0.1", "127.0.0.2"]
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, port, **__: [(2, 1, 6, "", (ip, port)) for ip in ips])
    monkeypatch.setattr("kvtier_router.fleet.fleet.RESOLVE_EVERY_S", 0.02)
    router = await admin_rig.router(first, second, dns=[f"workers.test:{first.port}"])
    ips.pop()
    await until(lambda: len(router.fleet.connections) == 1)
    assert "left DNS" in problems((await router.admin.Purge(all=True)).workers)["second"]
    monkeypatch.setattr("kvtier_router.fleet.fleet.DEPARTED_S", 0)
    assert (await router.admin.Purge(all=True)).confirmed


async def test_without_any_worker_nothing_is_confirmed(admin_rig):
    receipt = await (await admin_rig.router()).admin.Purge(all=True)
    assert (list(problems(receipt.workers)), list(problems(receipt.routers))) == (["(all)"], ["(other routers)"])


async def test_a_purge_clears_the_owners_text_from_every_router(routers, admin):
    def held(router):
        return [set(cache._tenants) for cache in (router.fleet.tokenizers[0].cache, keys(router))]

    def keys(router):
        return router.pipeline.dispatcher._keys._runs

    for router in routers:
        for name in "ab":
            await router.admin.Warm(prompt=pb.Prompt(tenant=name, text="word " * 60))
        assert held(router) == [{"a", "b"}] * 2
    await admin.Purge(tenant="a")
    assert [held(router) for router in routers] == [[{"b"}] * 2] * 2
    await admin.Purge(prefix=pb.Prompt(tenant="b", text="word " * 60))
    assert [held(router) for router in routers] == [[set()] * 2] * 2


async def test_a_prefix_is_purged_for_every_group_of_its_model(admin_rig, tenants):
    old, new = await admin_rig.worker("old"), await admin_rig.worker("new", fingerprint=b"2", block_size=8)
    admin = (await admin_rig.router(old, new, tenants=tenants)).admin
    for name in ("old", "new"):
        await admin.Warm(prompt=PROMPT, worker=name)
    assert (await admin.Purge(prefix=PROMPT, from_token=13)).confirmed
    assert set(old.purges("key")) == set(new.purges("key")) == {old.keys[3], new.keys[1]}
    assert {call.key_owner for call in old.calls if getattr(call, "key", b"")} == {"a"}
    assert sum(item.chosen for item in (await admin.Lookup(prompt=PROMPT)).candidates) == 1


async def test_a_purge_names_its_blocks_parent_and_never_begins_in_a_partial_block(workers, admin):
    await admin.Warm(prompt=PROMPT, worker="w0")
    keys = workers[0].keys
    for from_token in (0, 5, len(TOKENS) - 1):
        await admin.Purge(prefix=PROMPT, from_token=from_token)
    assert workers[0].purges("key") == [keys[0], keys[1], keys[-1]]
    assert workers[0].purges("parent") == [b"", keys[0], keys[-2]]


async def test_a_purged_tenant_gets_a_new_generation_that_a_returning_worker_learns_of(routers, workers, admin):
    salt = routers[0].tenants.find("a").salt
    await stop(workers[1], routers)
    receipt = await admin.Purge(tenant="a")
    assert (list(problems(receipt.workers)), problems(receipt.routers)) == (["w1"], {})
    assert {router.tenants.version for router in routers} == {receipt.tenants.version}
    assert routers[0].tenants.find("a").salt == routers[1].tenants.find("a").salt != salt
    assert retired(workers[0]) == {("a", "g1")} and workers[0].purges("owner")[0].owner == "a"
    assert "whole group 'g'" in (await admin.Purge(tenant="member")).summary
    await workers[1].start(workers[1].address)
    await until(lambda: retired(workers[1]) == {("a", "g1"), ("group/g", "")})


async def test_a_worker_that_fails_to_drop_retired_blocks_is_told_again(routers, workers, admin, monkeypatch):
    monkeypatch.setattr("kvtier_router.admin.rules.RETRY_S", 0.01)
    workers[0].faults["Purge"] = StatusCode.INTERNAL
    await admin.Purge(tenant="a")
    workers[0].calls.clear()
    await until(lambda: len(workers[0].purges("retired")) > 4)


async def test_a_retired_generation_comes_back_only_with_a_file_that_does_not_list_it(
    routers, workers, admin, tenants, caplog
):
    original = tenants.read_text()
    await admin.EditTenant(action="ACTION_REMOVE", id="b")
    assert retired(workers[0]) == {("b", "")}
    tenants.write_text(json.dumps(json.loads(original) | {"retired": [{"owner": "b"}]}))
    await until(lambda: "gives 'b' no generation, which `retired` lists" in routers[0].tenants.problem)
    tenants.write_text(original)
    await until(lambda: retired(workers[0]) == set() and "brings back a retired generation of b" in caplog.text)


async def test_tenant_edits_are_in_force_on_every_router_when_they_return(routers, workers, admin):
    def opens(key):
        try:
            return {router.tenants.authenticate(key).id for router in routers}
        except Refusal:
            return {router.tenants.holder(digest(key)) for router in routers}

    assert (await admin.EditTenant(action="ACTION_ADD", id="new", api_key_sha256=digest("1").upper())).confirmed
    salt = routers[1].tenants.authenticate("1").salt
    await admin.EditTenant(action="ACTION_ROTATE", id="new", api_key_sha256=digest("2"), keep_old_keys=True)
    assert [opens(key) for key in "123"] == [{"new"}, {"new"}, {None}]
    await admin.EditTenant(action="ACTION_ROTATE", id="new", api_key_sha256=digest("3"))
    assert [opens(key) for key in "123"] == [{None}, {None}, {"new"}]
    assert routers[1].tenants.find("new").salt == salt
    assert not (await admin.EditTenant(action="ACTION_REMOVE", id="member")).workers
    assert len((await admin.EditTenant(action="ACTION_REMOVE", id="new")).workers) == 2
    assert opens("3") == {None} and {item.owner for item in workers[0].purges("owner")} == {"new"}
    await admin.EditTenant(action="ACTION_ADD", id="new", api_key_sha256=digest("3"))
    assert routers[1].tenants.find("new").salt != salt
    listed = (await routers[1].admin.ListTenants()).tenants
    assert [(item.id, item.keys[0], item.requests_per_minute) for item in listed[::2]] == [
        ("a", digest("key-a")[:8], 1),
        ("new", digest("3")[:8], 0),
    ]


async def test_edits_through_two_routers_at_once_are_all_kept_and_confirmed(routers):
    adds = [
        routers[n % 2].admin.EditTenant(action="ACTION_ADD", id=f"t{n}", api_key_sha256=digest(f"{n}"))
        for n in range(8)
    ]
    assert [problems(receipt.routers) for receipt in await asyncio.gather(*adds)] == [{}] * 8
    assert [len(router.tenants.file.tenants) for router in routers] == [11, 11]


async def test_a_router_with_its_own_copy_of_the_file_is_named(admin_rig, workers, tenants):
    router = await admin_rig.router(*workers, tenants=tenants, cache_percent=50)
    other = await admin_rig.router(*workers, tenants=shutil.copy(tenants, admin_rig.folder / "copy"))
    receipt = await router.admin.SwitchCache(tenant="b", mode="CACHE_MODE_READ_ONLY", percent=80)
    assert list(problems(receipt.routers)) == [other.id] and "copy the new file" in receipt.routers[1].problem
    assert "for 80% of traffic. The fleet's switch or this router's flags make it read_only for 50%" in receipt.summary


async def test_a_file_that_may_not_be_written_is_returned_and_takes_effect_once_installed(admin_rig, workers, tenants):
    router, before = await admin_rig.router(*workers, tenants=tenants, edit_tenants=False), tenants.read_text()
    removal = await router.admin.EditTenant(action="ACTION_REMOVE", id="a", in_place=True)
    assert not workers[0].purges("owner")
    purge = await router.admin.Purge(tenant="a")
    for receipt in (removal, purge):
        assert not (receipt.confirmed or receipt.tenants.written) and "not in force until" in receipt.summary
    assert tenants.read_text() == before and workers[0].purges("owner") and not retired(workers[0])
    tenants.write_text(purge.tenants.content)
    await until(lambda: retired(workers[0]) == {("a", "g1")})
    assert router.tenants.version == purge.tenants.version


async def test_without_a_tenants_file_only_blocks_can_be_purged(admin_rig, workers):
    admin = (await admin_rig.router(*workers)).admin
    receipt = await admin.Purge(tenant="")
    assert receipt.confirmed and "the only tenant" in receipt.summary
    assert workers[1].purges("owner")[0].owner == (await admin.ListTenants()).tenants[0].id == "(default)"
    assert "FAILED_PRECONDITION" in (why := await admin.refusal("SwitchCache", percent=0)) and "--cache-percent" in why
    assert "--tenants FILE" in await admin.refusal("EditTenant", action="ACTION_REMOVE", id="a")
    assert (await admin.Purge(tenant="default")).confirmed and (await admin.Unpin(tenant="default")).confirmed
    assert "NOT_FOUND" in await admin.refusal("Purge", tenant="a")


async def test_warming_is_free_of_limits_and_traffic_and_obeys_the_switch(routers, workers, admin):
    body = json.dumps({"model": "gpt", "prompt": TOKENS, "max_tokens": 99, "stream": True, "cache_salt": "own"})
    for _ in range(3):
        prompt = pb.Prompt(tenant="a", model="tiny", openai_body=body, cache_salt="other")
        assert (await admin.Warm(prompt=prompt, worker=workers[1].address)).worker == "w1"
    sent = workers[1].requests[-1]
    assert (sent.token_ids, sent.max_tokens, sent.cache_salt) == (pack_tokens(TOKENS), 1, "own")
    assert not (await admin.Status()).routers[0].traffic.requests
    await until(lambda: len(routers[0].fleet.sessions[1].view.mirror))
    await admin.SwitchCache(mode="CACHE_MODE_READ_ONLY")
    assert "the cache is read_only for the tenant 'a'" in await admin.refusal("Warm", prompt=prompt)
    moved = await admin.Warm(prompt=prompt, prefetch_tier="device", worker="w1")
    assert (moved.added_tokens, workers[1].last(worker_pb.PrefetchRequest).request.token_ids) == (4, sent.token_ids)
    await admin.SwitchCache(mode="CACHE_MODE_ON", percent=0)
    assert "FAILED_PRECONDITION: the cache is off" in await admin.refusal("Pin", prompt=PROMPT, ttl_s=1)
    assert (await admin.Lookup(prompt=prompt)).candidates[0].match.host == 20


async def test_a_pin_computes_what_nobody_holds_and_says_if_it_did_not_fit(workers, admin):
    receipt = await admin.Pin(prompt=PROMPT, ttl_s=2_592_000)
    assert receipt.confirmed and "Computed and pinned 5 blocks (20 tokens) of 'a' for 2,592,000 s" in receipt.summary
    (holder,) = [worker for worker in workers if worker.requests]
    assert holder.last(WorkerPinRequest) == WorkerPinRequest(owner="a", keys=b"".join(holder.keys), ttl_s=2_592_000)
    holder.faults["Pin"] = worker_pb.BlockCounts(blocks={"host": 1, "disk": 1})
    assert "only 2 of the 5" in problems((await admin.Pin(prompt=PROMPT, ttl_s=1)).workers)[holder.worker]
    assert len(holder.requests) == 1
    for scope, keys in [({"prompt": PROMPT}, b"".join(holder.keys)), ({"tenant": "a"}, b"")]:
        assert (await admin.Unpin(**scope)).confirmed
        assert [worker.last(WorkerPinRequest) for worker in workers] == [WorkerPinRequest(owner="a", keys=keys)] * 2


async def test_a_drain_says_what_still_runs_and_when_no_worker_is_left(routers, workers, admin):
    workers[0].faults["SetDraining"] = worker_pb.SetDrainingResponse(requests=2, handed_blocks=7)
    receipt = await admin.Drain(worker="w0")
    assert receipt.confirmed and receipt.summary.endswith("2 requests still running, 7 blocks handed over.")
    assert "not idle" in (await admin.Drain(worker="w0", wait_s=0.1)).workers[0].problem
    assert "it is draining" in await admin.refusal("Warm", prompt=PROMPT, worker="w0")
    assert "the last serving worker" in (await admin.Drain(worker="w1")).summary
    assert [item.state for item in (await admin.Status()).workers] == ["draining"] * 2
    workers[0].faults["SetDraining"] = StatusCode.FAILED_PRECONDITION
    assert [(await admin.Drain(worker=name, undrain=True)).confirmed for name in ("w0", "w1")] == [False, True]
    assert routers[0].fleet.serving == 1


async def test_bad_calls_get_a_status_and_a_cause(routers, workers, admin, tenants):
    short, before = pb.Prompt(tenant="a", text="abc"), tenants.read_text()
    add = {"action": "ACTION_ADD", "id": "new", "api_key_sha256": digest("new")}
    for method, fields, expected in [
        ("Explain", {"request_id": "\x1b[2J"}, r"INVALID_ARGUMENT: '\x1b[2J' is not a request id"),
        ("Lookup", {"prompt": {"text": "x"}}, "INVALID_ARGUMENT: name a tenant; this router has 'a', 'b'"),
        ("Lookup", {"prompt": {"tenant": "東京", "text": "x"}}, "NOT_FOUND: the tenant '東京' is unknown"),
        ("Lookup", {"prompt": {"tenant": "a"}}, "INVALID_ARGUMENT: there is no prompt"),
        ("Lookup", {"prompt": {"tenant": "a", "model": "m", "text": "x"}}, "NOT_FOUND: the model 'm' is unknown"),
        ("Lookup", {"prompt": {"tenant": "a", "tokens": {"ids": [-1]}}}, "INVALID_ARGUMENT: token id -1"),
        ("Lookup", {"prompt": {"tenant": "a", "anthropic_body": "[]"}}, "INVALID_ARGUMENT: the body is not"),
        ("Verify", {"worker": "w9"}, "NOT_FOUND: the worker 'w9' is unknown; this router knows w0, w1"),
        ("Warm", {"prompt": PROMPT, "worker": "w9"}, "NOT_FOUND: the worker 'w9'"),
        ("Warm", {"prompt": PROMPT, "prefetch_tier": "disk"}, "INVALID_ARGUMENT: cannot prefetch into 'disk'"),
        ("Pin", {"prompt": PROMPT}, "INVALID_ARGUMENT: the pin would last 0 s"),
        ("Pin", {"prompt": short, "ttl_s": 1}, "INVALID_ARGUMENT: the prompt has 3 tokens"),
        ("Unpin", {}, "INVALID_ARGUMENT: say what to unpin"),
        ("Purge", {"all": False}, "INVALID_ARGUMENT: say what to purge"),
        ("Purge", {"tenant": ""}, "NOT_FOUND: the tenant '' is unknown"),
        ("Purge", {"all": True, "from_token": 1}, "INVALID_ARGUMENT: from_token goes only with a prefix"),
        ("Purge", {"prefix": short}, "INVALID_ARGUMENT: the prompt has 3 tokens, and a purge needs a full block of 4"),
        ("Purge", {"prefix": short, "from_token": 3}, "INVALID_ARGUMENT: from_token is 3, but the prompt has 3"),
        ("Purge", {"prefix": PROMPT, "from_token": 22}, "INVALID_ARGUMENT: from_token is 22"),
        ("Drain", {}, "NOT_FOUND: the worker '' is unknown"),
        ("Drain", {"worker": "w0", "wait_s": float("nan")}, "INVALID_ARGUMENT: the wait is nan s"),
        ("EditTenant", add | {"action": 0}, "INVALID_ARGUMENT: the action must be"),
        ("EditTenant", add | {"id": "a\nb: c"}, "INVALID_ARGUMENT: the tenant's id:"),
        ("EditTenant", add | {"api_key_sha256": "sk"}, "INVALID_ARGUMENT: api_key_sha256: this is not 64 hex"),
        (
            "EditTenant",
            add | {"api_key_sha256": digest(routers[0].secret("admin-token"))},
            "INVALID_ARGUMENT: that key",
        ),
        ("SwitchCache", {}, "INVALID_ARGUMENT: give a mode"),
        ("SwitchCache", {"mode": 9}, "INVALID_ARGUMENT: the mode 9"),
        ("SwitchCache", {"percent": 101}, "INVALID_ARGUMENT: the percentage is 101"),
    ]:
        assert (await admin.refusal(method, **fields)).startswith(expected)
    assert tenants.read_text() == before
    assert not [scope for scope in ("all", "key", "owner") for worker in workers if worker.purges(scope)]
