"""One caller against the others, at the ports of a real router."""

import asyncio
import gzip
import resource

import grpc
import pytest
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub

from kvtier.core.errors import SetupError
from kvtier.core.units import MIB
from kvtier.runtime.addresses import free_port, join_address
from kvtier.runtime.grpc_server import GrpcServer
from kvtier.v1 import inference_pb2 as pb
from kvtier_router.frontends.connections import Connections
from kvtier_router.frontends.rpc.keyless import KeylessCalls
from kvtier_router.frontends.rpc.sweeper import ConnectionSweeper
from tests.e2e import running
from tests.e2e.test_tls import issue
from tests.router.listeners.rig import GENERATE, Door, closed, outcome, status
from tests.router.processes.rig import Forked
from tests.router.processes.test_processes import grpc_health, hold_answers
from tests.waiting import until

INFERENCE = "kvtier.v1.Inference"
HEALTH = "/grpc.health.v1.Health/Check"
HTTP2_HELLO = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0"


async def test_keys_limits_and_items_are_checked_before_a_request_is_read_or_built(admin_rig):
    door = await Door.start(admin_rig, rules={"acme": {"requests_per_minute": 1e-320}})
    for method in (GENERATE, "/kvtier.v1.Admin/Purge", "/kvtier.v1.Admin/Status"):
        assert (await outcome(door.open_call("wrong", method))).startswith("UNAUTHENTICATED")
    assert [(entry["verb"], entry["outcome"]) for entry in admin_rig.audit()] == [("purge", "denied")]

    assert (await door.quiet.post("acme")).status == 200
    assert "requests a minute" in await outcome(door.open_call("key-acme"))
    for path in ("/v1/completions", "/v1/messages", "/tokenize", "/v1/messages/count_tokens"):
        assert await status(await door.begin_post("key-acme", 1000, path=path)) == 429

    retention = pb.GenerateRequest(retention=[{}]).SerializeToString() * 4_000_000
    assert "INVALID_ARGUMENT: the request, with its retention, has more than" in await door.send(retention, "key-beta")
    assert "at most 4096 bytes" in await door.send(retention, "", HEALTH)
    assert "not a valid GenerateRequest" in await door.send(b"\x12\x05a", "key-beta")
    long_head = b"GET / HTTP/1.1\r\n" + b"a: %b\r\n" % (b"a" * 8000) * 9
    assert await status(await door.connect(door.router.http_address, long_head)) == 431
    chunked = b"POST /tokenize HTTP/1.1\r\nHost: a\r\nx-api-key: key-beta\r\nTransfer-Encoding: chunked\r\n\r\n"
    crumbs = await door.connect(door.router.http_address, chunked + b"1\r\na\r\n" * 10_000)
    assert await asyncio.wait_for(crumbs.readuntil(b"chunks are too small"), 60)
    assert (await door.quiet.get("/metrics"))[0] == 401
    assert (await door.quiet.page()).total("kvtier_requests_total", status="limited", tenant="acme") == 3


async def test_a_tenant_that_fills_the_routers_memory_slots_or_requests_is_the_one_refused(admin_rig):
    door = await Door.start(admin_rig, "--max-request-memory=2MiB", "--max-requests=30")
    slow_calls = [door.open_call("key-acme") for _ in range(20)]
    slow_probes = [door.open_call("", HEALTH, await door.newcomer()) for _ in range(8)]
    uploads = [await door.begin_post("key-acme", 2 * MIB, bytes(MIB - 1000)) for _ in range(3)]
    assert await next(asyncio.as_completed(map(status, uploads))) == 429

    bomb = gzip.compress(b'{"prompt": "%b"}' % (b"a" * MIB))
    headers = {"x-api-key": "key-acme", "content-encoding": "gzip"}
    refused = await door.quiet.session.post("/v1/completions", data=bomb, headers=headers)
    assert refused.status == 429 and "2 MiB for requests are full" in await refused.text()

    more = [await door.begin_post("key-acme", 100) for _ in range(10)]
    assert await next(asyncio.as_completed(map(status, more))) == 429
    assert "the router has 30 requests" in await (await door.quiet.post("acme")).text()
    echo = await door.quiet.post("beta", prompt="a" * 500, echo=True, logprobs=20, n=128)
    assert echo.status == 400 and "needs more than the router's 2 MiB" in await echo.text()
    assert (await door.quiet.post("beta", prompt_cache_key="a", padding="a" * 500_000)).status == 200
    assert await door.serves_beta() and await grpc_health(door.quiet) == "SERVING"
    assert await door.quiet.admin.Status()
    assert "kept others waiting" in await next(asyncio.as_completed(map(outcome, slow_probes)))
    assert not any(call.done() for call in slow_calls)


async def test_a_texts_tokens_count_towards_the_routers_memory(admin_rig):
    worker = await admin_rig.worker("w", context_tokens=1 << 20, device_tokens=1 << 20)
    caller = await (await Forked.start(admin_rig, [worker], "--max-request-memory=1MiB", count=1)).caller()
    while (await caller.get("/readyz"))[0] != 200:
        await asyncio.sleep(0.05)
    response = await caller.session.post("/v1/completions", json={"prompt": "a " * 110_000})
    assert response.status == 400 and "needs more than the router's 1 MiB" in await response.text()


@pytest.mark.parametrize("tls", [False, True])
async def test_more_silent_connections_than_files_shut_nobody_out(admin_rig, monkeypatch, tls):
    monkeypatch.setattr(
        running, "KVTIER", ["sh", "-c", 'ulimit -Sn 64; ulimit -Hn 400; exec "$@"', "-", *running.KVTIER]
    )
    files = issue(admin_rig.folder / "tls", "127.0.0.1")
    flags = (f"--tls-cert={files['cert']}", f"--tls-key={files['key']}") if tls else ()
    door = await Door.start(admin_rig, *flags, authority=files["ca"] if tls else None)
    assert resource.prlimit(door.router.process.pid, resource.RLIMIT_NOFILE) == (400, 400)
    released = hold_answers(door.worker)
    answers = asyncio.gather(door.quiet.post("beta"), door.quiet.generate("beta"))
    await until(lambda: len(door.worker.running) == 2)

    for address in (door.router.http_address, door.router.grpc_address):
        silent = [await door.connect(address) for _ in range(410)]
        assert await closed(silent[0])
    released.set()
    response, (code, _) = await answers
    assert (response.status, code) == (200, "OK")
    async with asyncio.timeout(30):  # gRPC is at its cap until the next sweep
        while not await door.serves_beta(newcomer := await door.newcomer()):
            await asyncio.sleep(0.2)
    assert (await newcomer.get("/healthz"))[0] == 200
    assert await newcomer.admin.Status()


async def test_unfinished_heads_are_bounded_together_and_large_prompts_are_not_taken_for_them(admin_rig):
    door = await Door.start(admin_rig, "--idle-timeout-s=3600")
    released = hold_answers(door.worker)
    body = b'{"prompt": "a", "max_tokens": 3, "seed": 0, "padding": "%b"}' % (b"a" * 300_000)
    answers = [await door.begin_post("key-beta", len(body), body) for _ in range(10)]
    await until(lambda: len(door.worker.running) == 10)
    start = b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n"
    heads = []
    for _ in range(600):
        heads.append(await door.connect(door.router.http_address, start))
        await heads[-1].readuntil(b"ok\n")
        heads[-1].writer.write(b"GET / HTTP/1.1\r\n" + b"a: %b\r\n" % (b"a" * 8000) * 8)
    assert await next(asyncio.as_completed(map(closed, heads)))
    released.set()
    assert [await status(answer) for answer in answers] == [200] * 10


async def test_idle_connections_time_out_and_busy_ones_do_not(admin_rig):
    door = await Door.start(admin_rig, "--idle-timeout-s=1")
    released = hold_answers(door.worker)
    answers = asyncio.create_task(door.quiet.post("beta")), asyncio.create_task(door.quiet.generate("beta"))
    await until(lambda: len(door.worker.running) == 2)
    starts = b"", b"GET /healthz HTTP/1.1\r\nHo", b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n"
    idle = [await door.connect(door.router.http_address, start) for start in starts]
    assert all(await asyncio.gather(*map(closed, idle)))
    reader = await door.connect(door.router.grpc_address, HTTP2_HELLO)
    await asyncio.wait_for(reader.readuntil(b"idle"), 60)  # in a GOAWAY
    released.set()
    assert ((await answers[0]).status, (await answers[1])[0]) == (200, "OK")


async def test_a_router_without_tenants_refuses_a_foreign_page(admin_rig):
    router = await Forked.start(admin_rig, [], "--allowed-hosts=llm.example.com", count=1)
    caller = await router.caller()
    for headers in ({"Host": "evil.example"}, {"Origin": "https://evil.example"}):
        response = await caller.session.post("/v1/completions", data='{"prompt": "a"}', headers=headers)
        assert response.status == 403 and "--allowed-hosts" in (await response.json())["error"]["message"]
        assert (await caller.get("/metrics", headers=headers))[0] == 403
    assert (await caller.get("/metrics", headers={"Host": "llm.example.com"}))[0] == 200


@pytest.mark.parametrize("ip", ["127.0.0.1", "::1"])
async def test_the_sweeper_names_a_connection_as_grpc_does_and_reflection_needs_no_key(ip):
    peers = []

    class Noting(KeylessCalls):
        async def _answer(self, handler, context):
            peers.append(context.peer())
            await super()._answer(handler, context)

    server, connections = GrpcServer(INFERENCE, interceptors=[Noting()]), Connections(1)
    try:
        port = await server.start(ip, free_port(ip), None)
    except SetupError:
        pytest.skip("this machine has no IPv6")
    sweeping = asyncio.create_task(ConnectionSweeper(port, connections, Connections()).run())
    async with grpc.aio.insecure_channel(join_address(ip, port), [("grpc.enable_http_proxy", 0)]) as channel:
        asked = [ServerReflectionRequest(list_services=""), ServerReflectionRequest(file_containing_symbol=INFERENCE)]
        listed, file = [answer async for answer in ServerReflectionStub(channel).ServerReflectionInfo(iter(asked))]
        assert listed.list_services_response.service and file.file_descriptor_response.file_descriptor_proto
        await until(lambda: list(connections.open) == peers)
    sweeping.cancel()
    await server.stop(0)
