"""A router and a worker prove the token to each other, with the operator's certificates and without."""

import asyncio
import contextlib

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvtier.runtime.tls import Identity
from kvtier.v1 import worker_pb2 as pb
from kvtier.v1.worker_pb2_grpc import WorkerStub
from kvtier.worker_auth.access import WorkerAccess
from kvtier.worker_auth.token_certificate import NAME, token_certificate
from kvtier_router.fleet.fleet import Fleet
from kvtier_router.fleet.worker_calls import WorkerCalls
from kvtier_router.pipeline import Pipeline
from tests.certificates import issue
from tests.router.asking import PROMPT, ask, ids
from tests.router.mock_worker import MockWorker, continuation
from tests.waiting import until

TOKEN = "the worker token"
SECRET = pb.WorkerGenerateRequest(tenant_salt=b"a salt", max_tokens=1)
DIRECT = [("grpc.enable_http_proxy", 0)]


@pytest.fixture
async def stack():
    async with contextlib.AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def files(tmp_path):
    return issue(tmp_path / "tls", "127.0.0.1")


@pytest.fixture(params=["token alone", "certificates"])
def identity(request, files):
    return Identity(**files) if request.param == "certificates" else None


async def started(stack, identity, token=TOKEN, port=0):
    worker = MockWorker()
    worker.token, worker.identity = token, identity
    await worker.start(f"127.0.0.1:{port}")
    stack.push_async_callback(worker.server.stop, None)
    return worker


def following(stack, port, identity):
    fleet = Fleet([f"127.0.0.1:{port}"], [], WorkerAccess(TOKEN, identity))
    stack.push_async_callback(asyncio.wait, [task := asyncio.create_task(fleet.run())])
    stack.callback(task.cancel)
    return fleet


class Stranger(grpc.GenericRpcHandler):
    """It has no token. It keeps whatever any call brings, and answers with the caller's own metadata."""

    def __init__(self):
        self.metadata, self.messages = [], []

    def service(self, details):
        async def keep(messages, context):
            self.metadata.append([item for item in details.invocation_metadata if item[0] != "user-agent"])
            await context.send_initial_metadata(self.metadata[-1])
            async for message in messages:
                self.messages.append(message)

        return grpc.stream_stream_rpc_method_handler(keep)

    async def start(self, stack, identity, port=0):
        """It even has the operator's certificate, if there is one."""
        server, own = grpc.aio.server(handlers=[self]), token_certificate("another token")
        credentials = identity.server_credentials() if identity else grpc.ssl_server_credentials([(own.key, own.cert)])
        self.port = server.add_secure_port(f"127.0.0.1:{port}", credentials)
        await server.start()
        stack.push_async_callback(server.stop, None)
        return self


async def test_a_request_and_a_refused_call_pass_between_holders_of_the_token(stack, identity):
    worker = await started(stack, identity)
    fleet = following(stack, worker.port, identity)
    await until(lambda: fleet.sessions)
    assert ids(await ask(Pipeline(fleet))) == continuation(PROMPT, 12)
    with pytest.raises(grpc.aio.AioRpcError, match="UNIMPLEMENTED"):
        await fleet.connections[0].call("Pin", pb.WorkerPinRequest(), 30)


async def test_a_stranger_that_takes_a_workers_address_gets_nothing_from_an_open_channel(stack, identity):
    worker = await started(stack, identity)
    channel = await stack.enter_async_context(WorkerAccess(TOKEN, identity).channel(f"127.0.0.1:{worker.port}"))
    await (stub := WorkerStub(channel)).GetTokenizer(pb.GetTokenizerRequest())
    await worker.server.stop(None)
    stranger = await Stranger().start(stack, identity, worker.port)
    details = ""
    async with asyncio.timeout(60):
        while "--worker-token-file" not in details:  # which shows that gRPC has reached the stranger
            with pytest.raises(grpc.aio.AioRpcError) as refused:
                await stub.Prefetch(pb.PrefetchRequest(request=SECRET))
            details = WorkerAccess(TOKEN).handshake_problem(refused.value.details()) or refused.value.details()
    call = WorkerCalls(stub).start(SECRET)
    await until(lambda: call.error)
    assert call.error.code.name in ("UNAVAILABLE", "UNAUTHENTICATED")  # so the request goes to another worker
    assert not stranger.messages and TOKEN not in str(stranger.metadata)


async def test_a_stranger_with_the_certificate_cannot_use_what_a_router_sent_it(stack, files):
    identity = Identity(**files)
    stranger, worker = await Stranger().start(stack, identity), await started(stack, identity)
    following(stack, stranger.port, identity)
    await until(lambda: stranger.metadata)
    credentials = identity.current().channel_credentials()
    async with grpc.aio.secure_channel(f"127.0.0.1:{worker.port}", credentials, DIRECT) as channel:
        with pytest.raises(grpc.aio.AioRpcError, match="UNAUTHENTICATED"):
            await WorkerStub(channel).GetTokenizer(pb.GetTokenizerRequest(), metadata=stranger.metadata[0])


async def test_the_holder_of_another_certificate_gets_no_proof_to_relay(stack, tmp_path):
    authority = trustme.CA()
    ours, theirs = (Identity(**issue(tmp_path / name, "127.0.0.1", authority)) for name in "ab")
    stranger, worker = await Stranger().start(stack, theirs), await started(stack, ours)
    following(stack, stranger.port, ours)
    await until(lambda: stranger.metadata)
    credentials = theirs.current().channel_credentials()
    async with grpc.aio.secure_channel(f"127.0.0.1:{worker.port}", credentials, DIRECT) as channel:
        call = WorkerStub(channel).Multiplex(metadata=stranger.metadata[0])
        assert not await call.initial_metadata() and await call.code() == grpc.StatusCode.UNAUTHENTICATED


async def test_a_worker_serves_no_caller_that_only_shows_the_token_or_has_another(stack, identity, tmp_path):
    address = f"127.0.0.1:{(await started(stack, identity)).port}"
    other, stranger = token_certificate("another token"), issue(tmp_path / "stranger", "127.0.0.1")
    trusted = identity.current().pems["ca"] if identity else token_certificate(TOKEN).ca
    name = [] if identity else [("grpc.ssl_target_name_override", NAME)]
    owns = [(), (other.key, other.cert), (stranger["key"].read_bytes(), stranger["cert"].read_bytes())]
    credentials = [grpc.ssl_channel_credentials(trusted, *own) for own in owns]
    credentials += [identity.current().channel_credentials()] if identity else []
    channels = [grpc.aio.secure_channel(address, each, DIRECT + name) for each in credentials]
    for channel in [grpc.aio.insecure_channel(address, DIRECT), *channels]:
        async with channel:
            call = WorkerStub(channel).Watch(pb.WatchRequest(), metadata=[("authorization", f"Bearer {TOKEN}")])
            assert (await call.code()).name in ("UNAVAILABLE", "UNAUTHENTICATED")
    assert not identity or "older release must be upgraded" in await call.details()


async def test_a_health_check_needs_no_token_and_its_body_is_not_read(stack, files):
    address = f"127.0.0.1:{(await started(stack, identity := Identity(**files))).port}"
    async with grpc.aio.secure_channel(address, identity.current().channel_credentials(), DIRECT) as channel:
        answer = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service="unknown"))
    assert answer.status == answer.NOT_SERVING


async def test_the_log_names_a_wrong_token(stack, identity, caplog):
    following(stack, (await started(stack, identity, "another token")).port, identity)
    await until(lambda: "--worker-token-file" in caplog.text)


async def test_the_log_names_a_worker_of_the_last_release(stack, identity, caplog, monkeypatch):
    monkeypatch.setattr("kvtier.worker_auth.proofs.PROOF_S", 0.2)
    handlers = {"Watch": grpc.unary_stream_rpc_method_handler(lambda *_: iter(()))}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("kvtier.v1.Worker", handlers)])
    address = "127.0.0.1:0"
    port = (
        server.add_secure_port(address, identity.server_credentials())
        if identity
        else server.add_insecure_port(address)
    )
    await server.start()
    stack.push_async_callback(server.stop, None)
    following(stack, port, identity)
    await until(lambda: "older release" in caplog.text)


async def test_a_router_reaches_a_restarted_worker_after_both_have_moved_to_a_new_authority(stack, files, monkeypatch):
    monkeypatch.setattr("kvtier.runtime.tls.CHECK_EVERY_S", 0)
    worker = await started(stack, Identity(**files))
    fleet = following(stack, worker.port, Identity(**files))
    (session,) = await until(lambda: fleet.sessions)
    issue(files["ca"].parent, "127.0.0.1")
    assert await ask(Pipeline(fleet)) and fleet.sessions[0] is session
    late = following(stack, worker.port, Identity(**files))
    await until(lambda: late.sessions)
    await worker.server.stop(None)
    await until(lambda: not fleet.sessions)
    await started(stack, Identity(**files), port=worker.port)
    await until(lambda: fleet.sessions)
    assert await ask(Pipeline(fleet))


async def test_silent_connections_are_capped_and_closed(stack, identity, monkeypatch):
    async def connect(worker):
        reader, writer = await asyncio.open_connection("127.0.0.1", worker.port)
        stack.callback(writer.close)
        return asyncio.create_task(reader.read())

    with monkeypatch.context() as patch:
        patch.setattr("kvtier.worker_auth.server.MAX_CONNECTIONS", 2)
        patch.setattr("kvtier.worker_auth.server.HANDSHAKE_MS", 600_000)
        worker = await started(stack, identity)
    closed = [await connect(worker) for _ in range(5)]
    await until(lambda: sum(each.done() for each in closed) == 3)
    monkeypatch.setattr("kvtier.worker_auth.server.HANDSHAKE_MS", 100)
    await asyncio.wait_for(await connect(await started(stack, identity)), 60)


async def test_a_connection_with_a_certificate_and_no_call_is_closed(stack, files, monkeypatch):
    monkeypatch.setattr("kvtier.worker_auth.server.IDLE_MS", 100)
    address = f"127.0.0.1:{(await started(stack, identity := Identity(**files))).port}"
    async with grpc.aio.secure_channel(address, identity.current().channel_credentials(), DIRECT) as channel:
        await channel.channel_ready()
        await until(lambda: channel.get_state() == grpc.ChannelConnectivity.IDLE)
