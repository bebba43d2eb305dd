"""Seen from outside, a router of several processes is one router."""

import asyncio
import hashlib
import signal
import socket

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvtier.v1 import admin_pb2 as pb
from tests.certificates import issue
from tests.e2e.running import all_gone, kvtier, write_tenants
from tests.router.admin_rig import problems
from tests.router.processes.rig import Forked, process_of
from tests.waiting import until


def tenants(rig, **rules):
    return f"--tenants={write_tenants(rig.folder / 'tenants.json', 'acme', 'beta', **rules)}"


def hold_answers(worker):
    """After their first token, until the event is set."""
    released = asyncio.Event()
    worker.fault = lambda request, sent: sent == 1 and released
    return released


async def eventually(ask, expected):
    async with asyncio.timeout(60):
        while await ask() != expected:
            await asyncio.sleep(0.05)


async def grpc_health(caller):
    response = await health_pb2_grpc.HealthStub(caller.channel).Check(health_pb2.HealthCheckRequest())
    return health_pb2.HealthCheckResponse.ServingStatus.Name(response.status)


async def test_all_processes_serve_both_ports_under_tls_as_one_router_with_one_salt(admin_rig):
    worker, files = await admin_rig.worker("w"), issue(admin_rig.folder / "tls", "127.0.0.1")
    flags = tenants(admin_rig), f"--tls-cert={files['cert']}", f"--tls-key={files['key']}"
    router = await Forked.start(admin_rig, [worker], *flags, count=3, authority=files["ca"])
    callers, ids = await router.callers(), []
    for caller in callers:
        response, (code, request_id) = await caller.post(), await caller.generate()
        assert (response.status, code) == (200, "OK")
        ids += response.headers["x-request-id"], request_id
        await eventually(lambda caller=caller: grpc_health(caller), "SERVING")
    assert list(map(process_of, ids)) == [1, 1, 2, 2, 3, 3] and len(set(ids)) == 6
    assert len({request.tenant_salt for request in worker.requests}) == 1
    assert worker.publisher.routers == {request_id.partition("-")[0] for request_id in ids}
    assert len(worker.publisher.routers) == 1 and len(router.secondaries) == 2
    assert router.log.read_text().count("gRPC on") == 1

    flags = f"--router={router.grpc_address}", f"--data-dir={admin_rig.folder}", f"--tls-ca={files['ca']}"
    shown = await asyncio.to_thread(kvtier, "admin", "status", *flags)
    headings, row, blank = shown.stdout.splitlines()[:3]
    assert (shown.returncode, headings.split()[-1], row.split()[-1], blank) == (0, "processes", "3", "")


async def test_one_process_is_the_default_and_shares_no_port(admin_rig):
    router = await Forked.start(admin_rig, [], count=1)
    assert not router.secondaries
    for address in (router.grpc_address, router.http_address):
        with pytest.raises(OSError, match="in use"):
            socket.create_server(("127.0.0.1", int(address.partition(":")[2])), reuse_port=True)


@pytest.mark.parametrize("flag", ["--grpc-port", "--http-port"])
async def test_a_port_that_another_router_or_program_holds_is_refused_even_if_they_would_share(admin_rig, flag):
    router = await Forked.start(admin_rig, [])
    program = admin_rig.stack.enter_context(socket.create_server(("127.0.0.1", 0), reuse_port=True))
    theirs = router.grpc_address if flag == "--grpc-port" else router.http_address
    for port in (theirs.partition(":")[2], program.getsockname()[1]):
        flags = [f"--worker-addresses={admin_rig.dead_address()}", f"--data-dir={admin_rig.folder}", "--processes=2"]
        # This returns only once every process has closed the output.
        result = await asyncio.to_thread(kvtier, "router", *flags, "--grpc-port=0", "--http-port=0", f"{flag}={port}")
        message = f"error: port {port} on 127.0.0.1 is already in use; stop what holds it or choose another {flag}\n"
        assert (result.returncode, result.stderr) == (1, message)


@pytest.mark.parametrize("flag", ["--processes=0", "--processes=65", "--metrics-token-file=missing"])
async def test_a_bad_setting_is_named_once(admin_rig, flag):
    flags = f"--worker-addresses={admin_rig.dead_address()}", f"--data-dir={admin_rig.folder}", "--processes=3"
    result = await asyncio.to_thread(
        kvtier, "router", *flags, "--grpc-port=0", "--http-port=0", flag, cwd=admin_rig.folder
    )
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and line.startswith("error: ") and ("--processes" in line or "missing" in line)


@pytest.mark.parametrize("how", ["SIGTERM", "SIGTERM to all", "SIGINT to all", "SIGTERM to a secondary"])
async def test_a_stop_lets_the_requests_of_every_process_finish(admin_rig, how):
    worker = await admin_rig.worker("w")
    router = await Forked.start(admin_rig, [worker], tenants(admin_rig))
    callers, released = await router.callers(), hold_answers(worker)
    posts = asyncio.gather(*(caller.post() for caller in callers))
    calls = asyncio.gather(*(caller.generate() for caller in callers))
    await until(lambda: len(worker.running) == 4)
    if how.endswith("all"):
        router.signal_all(getattr(signal, how.split()[0]))
    else:
        (router.secondaries[0] if how.endswith("secondary") else router.process).terminate()
    await until(lambda: not accepts(router.http_address))
    released.set()
    assert [response.status for response in await posts] == [200, 200]
    assert [code for code, _ in await calls] == ["OK", "OK"]
    assert await router.exit_status() == 0
    assert not any(child.is_running() for child in router.secondaries)
    assert all(" INFO " in line for line in router.log.read_text().splitlines()), router.log.read_text()


def accepts(address):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", int(address.partition(":")[2])))


async def test_when_a_process_dies_the_others_finish_their_requests_and_the_router_fails(admin_rig):
    worker = await admin_rig.worker("w")
    router = await Forked.start(admin_rig, [worker], tenants(admin_rig), count=3)
    (first, _, third), released = await router.callers(), hold_answers(worker)
    posts = asyncio.gather(first.post(), third.post())
    await until(lambda: len(worker.running) == 2)
    (victim := router.secondaries[0]).kill()
    await until(lambda: not accepts(router.http_address))
    released.set()
    assert [response.status for response in await posts] == [200, 200]
    assert await router.exit_status() == 1
    last = router.log.read_text().splitlines()[-1]
    assert last == f"error: the router's process 2 (pid {victim.pid}) was killed by signal 9"
    assert not any(child.is_running() for child in router.secondaries)


async def test_no_process_outlives_a_killed_primary(admin_rig):
    router = await Forked.start(admin_rig, [], count=3)
    router.process.kill()
    assert len(router.secondaries) == 2 and await asyncio.to_thread(all_gone, router.secondaries)
    await until(lambda: not accepts(router.http_address) and not accepts(router.grpc_address))


async def test_limits_hold_for_all_processes_together_and_one_connection_gets_all_of_them(admin_rig):
    worker = await admin_rig.worker("w")
    rules = {"acme": {"max_concurrent": 2}, "rated": {"requests_per_minute": 0.001}}
    file = write_tenants(admin_rig.folder / "tenants.json", "acme", "beta", "rated", **rules)
    router = await Forked.start(admin_rig, [worker], f"--tenants={file}", "--max-requests=3")
    first, second = await router.callers()
    assert [(await caller.post("rated")).status for caller in (second, first, second)] == [200, 429, 429]

    for holder, other in ((first, second), (second, first)):
        released = hold_answers(worker)
        held = [asyncio.create_task(holder.generate()) for _ in range(2)]
        await until(lambda: len(worker.running) == 2)
        assert "its limit is 2" in await (await other.post()).text()
        held.append(asyncio.create_task(other.generate("beta")))
        await until(lambda: len(worker.running) == 3)
        held.append(asyncio.create_task(holder.generate("beta")))  # the router is full, but acme has more
        await until(lambda: len(worker.running) == 4)
        for caller in (holder, other):
            assert "the router has 3 requests" in await (await caller.post("beta")).text()
        released.set()
        assert [code for code, _ in await asyncio.gather(*held)] == ["OK"] * 4
        await until(lambda: not worker.running)


async def test_each_process_counts_the_others_requests_as_load(admin_rig):
    worker = await admin_rig.worker("w")
    first, second = await (await Forked.start(admin_rig, [worker], tenants(admin_rig))).callers()
    for caller in (first, second, second):
        worker.load.requests.add(request_id=(await caller.generate())[1])

    async def seen():
        return (await second.page()).total("kvtier_worker_requests")

    await eventually(seen, 2)  # the primary's own has ended, whatever the worker says


async def test_a_request_that_kills_workers_is_known_to_every_process(admin_rig):
    workers = [await admin_rig.worker(name) for name in "abcd"]
    for worker in workers:
        worker.fault = lambda request, sent: (grpc.StatusCode.UNAVAILABLE, "dying")
    router = await Forked.start(admin_rig, workers, tenants(admin_rig), "--min-workers=4")
    first, second = await router.callers()
    assert [(await caller.generate())[0] for caller in (second, first)] == ["ABORTED", "ABORTED"]
    assert sum(len(worker.requests) for worker in workers) == 3
    for caller in (first, second):
        page = await caller.page()
        assert (page.total("kvtier_aborted_requests_total"), page.total("kvtier_failovers_total")) == (2, 2)


async def test_every_process_gives_the_whole_routers_metrics_within_one_set_of_limits(admin_rig):
    worker, token = await admin_rig.worker("w"), admin_rig.folder / "token"
    token.write_text("s" * 16)
    flags = tenants(admin_rig), f"--metrics-token-file={token}", "--metrics-tenant-routes=2"
    callers = await (await Forked.start(admin_rig, [worker], *flags, count=3)).callers()
    shown, before = {"headers": {"authorization": f"Bearer {token.read_text()}"}}, {}
    for sent, (poster, scraper) in enumerate([(1, 0), (2, 1), (0, 2), (1, 1), (2, 0), (0, 1)], 1):
        await callers[poster].post(route=f"from-{poster}")
        await callers[poster].get("/healthz")  # so the request has been counted
        page = await callers[scraper].page(**shown)
        assert page.total("kvtier_requests_total", status="ok") == page.total("kvtier_ttft_seconds_count") == sent
        assert page.total("kvtier_generated_tokens_total") == 3 * sent
        counters = {(s.name, *s.labels.items()): s.value for s in page.samples if s.name.endswith("_total")}
        assert all(counters[series] >= value for series, value in before.items())
        before = counters
    assert page.by("kvtier_requests_total", "route", status="ok") == {"from-1": 2, "from-2": 2, "(other)": 2}
    assert page.total("kvtier_router_processes") == 3
    assert [(await caller.get("/metrics"))[0] for caller in callers] == [401] * 3

    released = hold_answers(worker)
    calls = asyncio.gather(*(caller.generate() for caller in callers))
    await until(lambda: len(worker.running) == 3)
    assert [(await caller.page(**shown)).total("kvtier_requests_in_flight") for caller in callers] == [3] * 3
    released.set()
    await calls


async def test_admin_verbs_cover_every_process_whichever_process_or_router_is_asked(admin_rig):
    worker, flag = await admin_rig.worker("w"), tenants(admin_rig)
    callers = await (await Forked.start(admin_rig, [worker], flag)).callers()
    other = await admin_rig.router(worker, tenants=admin_rig.folder / "tenants.json")
    ids = [(await caller.generate())[1] for caller in callers]
    router_id = ids[0].partition("-")[0]
    for admin in (callers[0].admin, callers[1].admin, other.admin):
        statuses = {status.id: status for status in (await admin.Status()).routers}
        assert {name: status.processes for name, status in statuses.items()} == {router_id: 2, other.id: 1}
        traffic = statuses[router_id].traffic
        assert (traffic.requests - traffic.failed, traffic.prompt_tokens, sum(traffic.ttft_counts)) == (2, 42, 2)
        assert [(await admin.Explain(request_id=name)).report.request_id for name in ids] == ids
        assert "does not know" in await admin.refusal("Explain", request_id=f"{router_id}-02999")
        assert {v.router: v.equal for v in (await admin.Verify()).verdicts} == {router_id: True, other.id: True}

    for admin in (callers[0].admin, callers[1].admin, other.admin):
        receipt = await admin.Purge(tenant="acme")
        assert receipt.confirmed and sorted(item.name for item in receipt.routers) == sorted(statuses)
        old_salt = worker.requests[-1].tenant_salt
        for caller in callers:
            await caller.post()
        assert worker.requests[-2].tenant_salt == worker.requests[-1].tenant_salt != old_salt


async def test_edits_through_all_processes_at_once_are_in_force_and_audited_with_no_worker(admin_rig):
    router = await Forked.start(admin_rig, [], tenants(admin_rig), "--worker-wait-s=0")
    callers, names = await router.callers(ready=False), [f"new{number}" for number in range(4)]
    assert [(await caller.get("/readyz"))[0] for caller in callers] == [503, 503]
    receipts = await asyncio.gather(
        *(
            callers[number % 2].admin.EditTenant(
                action=pb.EditTenantRequest.ACTION_ADD,
                id=name,
                api_key_sha256=hashlib.sha256(f"key-{name}".encode()).hexdigest(),
            )
            for number, name in enumerate(names)
        )
    )
    assert all(list(problems(receipt.routers)) == ["(other routers)"] for receipt in receipts)
    assert {
        (await caller.get("/v1/models", headers={"x-api-key": f"key-{name}"}))[0]
        for caller in callers
        for name in names
    } == {200}
    for caller in callers:
        assert {info.id for info in (await caller.admin.ListTenants()).tenants} == {"acme", "beta", *names}

    await callers[1].admin.SwitchCache(mode=3)
    (status,) = (await callers[0].admin.Status()).routers
    assert (status.cache_mode, status.serving_workers, status.processes) == ("off", 0, 2)
    denied = await callers[1].with_token("admin-read-token").refusal("Purge", all=True)
    assert denied.startswith("PERMISSION_DENIED")
    assert (await callers[1].with_token("worker-token").refusal("Status")).startswith("UNAUTHENTICATED")
    entries = admin_rig.audit()
    assert [entry["outcome"] for entry in entries].count("started") == 5 and entries[-1]["outcome"] == "denied"
    assert {entry["router"] for entry in entries} == {status.id}
    assert len({entry["caller"] for entry in entries}) == 2


async def test_a_process_that_hangs_is_named_and_fails_the_probes_until_it_recovers(admin_rig):
    worker = await admin_rig.worker("w")
    router = await Forked.start(admin_rig, [worker], tenants(admin_rig))
    first, second = await router.callers()
    await second.post()
    counted = (await second.page()).total("kvtier_requests_total")
    (frozen := router.secondaries[0]).suspend()
    try:
        (status,) = (await first.admin.Status()).routers
        assert status.problem.startswith("its process 2 did not answer")
        receipt = await first.admin.Purge(all=True)
        assert not receipt.confirmed and "its process 2" in problems(receipt.routers)[status.id]
        assert (await first.post()).status == 200
        await eventually(lambda: first.get("/healthz"), (503, "silent processes: 2\n"))
        assert (await first.get("/readyz"))[0] == 503
        assert (await first.page()).total("kvtier_requests_total") == counted + 1
        await eventually(lambda: grpc_health(first), "NOT_SERVING")
    finally:
        frozen.resume()
    await eventually(lambda: second.get("/readyz"), (200, "workers serving: 1; needed: 1\n"))
    assert (await first.get("/healthz"))[0] == 200
