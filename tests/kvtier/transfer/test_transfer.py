"""Real stores and transports on loopback, with a relay between them where a fault is wanted."""

import asyncio
import contextlib
import functools
import socket
import ssl

import pytest
from msgspec.structs import replace

from kvtier.core.errors import SetupError
from kvtier.core.groups import STATE
from kvtier.core.incidents import Incident
from kvtier.runtime.addresses import free_port, join_address, split_address
from kvtier.runtime.tls import Identity
from kvtier.store.peers import messages as peer_messages
from kvtier.store.peers import server
from kvtier.transfer import frames
from kvtier.transfer.channel import Channel
from kvtier.transfer.endpoint import Endpoint
from kvtier.transfer.handshake import Handshake, block_format
from kvtier.transfer.transport import Transport
from kvtier_tools.bench.peer.node import LOOPBACK, PeerNode
from kvtier_workers.service.tiers import tiers
from tests.certificates import issue
from tests.chains import chain
from tests.waiting import until

BLOCK_BYTES = 50_000
BLOCKS = chain("a", 70)
TOKEN = "a-worker-token"


def handshake(token=TOKEN, namespace=b"n", block_bytes=BLOCK_BYTES, identity=None):
    return Handshake(token, namespace, block_bytes, identity)


@pytest.fixture
async def node():
    nodes = []

    def start(slots=100, port=0, **options):
        nodes.append(PeerNode(handshake(**options), slots, port))
        return nodes[-1]

    yield start
    for started in nodes:
        await until(lambda started=started: not started.tiers.store.busy)
        assert started.tiers.host.available == len(started.slots)
        await started.close()


@pytest.fixture
async def source(node):
    await (started := node()).offer(BLOCKS)
    return started


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(tiers, "Endpoint", functools.partial(Endpoint, timeout_s=1.0))


class Relay:
    """Passes bytes on and keeps a copy. At byte `at` of the answers it does `fault`: flip, close or stall."""

    def __init__(self, target, fault=None, at=0):
        self._target, self._fault, self._at = target, fault, at
        self.connections, self.seen, self._writers = 0, bytearray(), []

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._connect, LOOPBACK, 0)
        self.address = join_address(*self._server.sockets[0].getsockname())
        return self

    async def __aexit__(self, *_):
        for closable in (self._server, *self._writers):
            closable.close()

    async def _connect(self, reader, writer):
        self.connections += 1
        answers, questions = await asyncio.open_connection(*split_address(self._target))
        self._writers += [writer, questions]
        await asyncio.gather(self._pump(reader, questions, None), self._pump(answers, writer, self._fault))

    async def _pump(self, reader, writer, fault):
        left = self._at
        with contextlib.suppress(ConnectionError):
            while data := bytearray(await reader.read(1 << 16)):
                self.seen += data
                if fault and 0 <= left < len(data):
                    if fault != "flip":
                        writer.write(data[:left])
                        return writer.write_eof() if fault == "close" else None  # a reset would lose earlier bytes
                    data[left] ^= 1
                left -= len(data)
                writer.write(data)
        return writer.close()


@pytest.fixture
def unnoticed_relays(monkeypatch):
    """A relay stands for the network itself, so it changes no address."""
    monkeypatch.setattr(Channel, "addresses", lambda _: ((LOOPBACK, 1), (LOOPBACK, 1)))


def count(node, kind=Incident.PEER_FAILED):
    return node.tiers.incidents.counts[kind]


@pytest.mark.parametrize("slots", [1, 100])
@pytest.mark.usefixtures("unnoticed_relays")
async def test_blocks_arrive_intact_over_one_connection_that_never_carries_the_token(source, node, slots):
    receiver = node(slots)
    async with Relay(source.address) as relay:
        assert await receiver.fetch(BLOCKS, relay.address) == len(BLOCKS)
        assert await receiver.fetch(chain("unknown", 3), relay.address) == 0
    assert relay.connections == 1 and TOKEN.encode() not in relay.seen and not count(receiver)
    assert BLOCKS[0].key in relay.seen  # a direct connection does not pay for TLS


async def test_what_relays_a_connection_from_another_address_sees_no_key_or_block(source, node):
    async with Relay(source.address) as relay:
        assert await node().fetch(BLOCKS, relay.address) == len(BLOCKS)
        assert await node(token="another").fetch(BLOCKS, relay.address) == 0
    assert BLOCKS[0].key not in relay.seen


@pytest.mark.parametrize(("peer_host", "is_direct"), [("localhost", False), ("127.0.0.3", False), (LOOPBACK, True)])
async def test_a_translated_address_is_direct_only_if_peer_host_is_the_ip_that_was_reached(peer_host, is_direct):
    def admit(listener):
        with contextlib.closing(channel := Channel(listener.accept()[0], 30)):
            channel.addresses = lambda: (("127.0.0.2", listener.getsockname()[1]), None)
            handshake().admit(channel, peer_host)

    with (
        socket.create_server((LOOPBACK, 0)) as listener,
        contextlib.closing(caller := Channel(socket.create_connection(listener.getsockname()), 30)),
    ):
        await asyncio.gather(asyncio.to_thread(admit, listener), asyncio.to_thread(handshake().greet, caller))
        assert isinstance(caller._socket, ssl.SSLSocket) != is_direct


async def test_a_proof_that_a_stranger_was_given_is_refused_by_the_real_worker(source, node):
    def pass_on(listener):
        with (
            contextlib.closing(caller := Channel(listener.accept()[0], 30)),
            contextlib.closing(real := Channel(socket.create_connection(split_address(source.address)), 30)),
        ):
            real.send(replace(caller.receive(frames.Hello), reached=source.address))
            caller.send(real.receive(frames.Challenge))
            real.send(caller.receive(frames.Proof))
            return real.receive(frames.Welcome | frames.End)

    with socket.create_server((LOOPBACK, 0)) as listener:
        fetching = node().fetch(BLOCKS[:3], join_address(*listener.getsockname()))
        fetched, answer = await asyncio.gather(fetching, asyncio.to_thread(pass_on, listener))
    assert fetched == 0 and isinstance(answer, frames.End)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"token": "another"}, "tokens differ"),
        ({"namespace": b"other"}, "differ in weights"),
        ({"block_bytes": BLOCK_BYTES // 2}, "block size"),
    ],
)
async def test_a_stranger_or_a_worker_of_another_model_is_refused(source, node, caplog, options, cause):
    receiver = node(**options)
    assert await receiver.fetch(BLOCKS, source.address) == 0
    await until(lambda: count(source, Incident.PEER_REFUSED))
    assert count(receiver) and caplog.text.count(cause) == 2


async def test_a_listener_that_cannot_prove_the_token_is_not_believed(node, caplog):
    def pretend(listener):
        with contextlib.closing(channel := Channel(listener.accept()[0], 30)):
            channel.receive(frames.Hello)
            channel.send(frames.Challenge(bytes(frames.NONCE_BYTES)))
            channel.send(frames.Welcome(channel.receive(frames.Proof).mac))

    with socket.create_server((LOOPBACK, 0)) as listener:
        fetching = node().fetch(BLOCKS[:3], join_address(*listener.getsockname()))
        assert await asyncio.gather(fetching, asyncio.to_thread(pretend, listener)) == [0, None]
    assert "tokens differ" in caplog.text


@pytest.mark.parametrize(("fault", "cause"), [("flip", "checksum"), ("close", "closed"), ("stall", "in time")])
@pytest.mark.usefixtures("unnoticed_relays")
async def test_a_fault_within_a_block_keeps_those_before_it(source, impatient, node, caplog, fault, cause):
    receiver = node()
    async with Relay(source.address, fault, at=int(3.5 * BLOCK_BYTES)) as relay:
        assert await receiver.fetch(BLOCKS, relay.address, check=False) == 3
    assert await receiver.fetch(BLOCKS, source.address) == len(BLOCKS)
    assert count(receiver) and cause in caplog.text


async def test_a_true_block_under_the_wrong_key_is_refused(source, node, monkeypatch, caplog):
    handle = server.PeerBlockServer.handle

    def lend_others(self, message):
        if isinstance(message, peer_messages.PeerRead):
            message = peer_messages.PeerRead(message.read_id, message.keys[::-1])
        handle(self, message)

    monkeypatch.setattr(server.PeerBlockServer, "handle", lend_others)
    assert await node().fetch(BLOCKS[:4], source.address, check=False) == 0
    assert "another chain" in caplog.text


async def test_a_source_whose_store_lends_nothing_gives_up(impatient, source, node, monkeypatch):
    monkeypatch.setattr(server.PeerBlockServer, "advance", lambda _: None)
    assert await (receiver := node()).fetch(BLOCKS, source.address) == 0
    assert count(receiver)


@pytest.mark.parametrize("address", ["no port", None])
async def test_a_bad_or_dead_address_is_a_counted_miss(node, address):
    with socket.socket() as unheard:
        unheard.bind((LOOPBACK, 0))
        assert await (receiver := node()).fetch(BLOCKS[:2], address or join_address(*unheard.getsockname())) == 0
    assert count(receiver) == 1


async def test_a_peer_that_has_restarted_is_reached_without_a_failure(node):
    port, receiver = free_port(LOOPBACK), node()
    for name in "ab":
        await (source := node(port=port)).offer(chain(name, 3))
        assert await receiver.fetch(chain(name, 3), source.address) == 3
        await until(lambda: not receiver.tiers.store.busy)  # the frame that ends the transfer follows its last block
        source.tiers.leave_peers()
    assert not count(receiver)


async def test_with_tls_both_sides_need_a_certificate_from_the_authority(node, tmp_path, caplog):
    ours, theirs = (issue(tmp_path / name, "worker.test") for name in "ab")
    await (source := node(identity=Identity(**ours))).offer(BLOCKS)
    async with Relay(source.address) as relay:
        assert await node(identity=Identity(**ours)).fetch(BLOCKS, relay.address) == len(BLOCKS)
    assert BLOCKS[0].key not in relay.seen
    for identity in (None, Identity(**theirs), Identity(**theirs | {"ca": ours["ca"]})):
        assert await node(identity=identity).fetch(BLOCKS, source.address) == 0
    await (plain := node()).offer(BLOCKS)
    assert await node(identity=Identity(**ours)).fetch(BLOCKS, plain.address) == 0
    await until(lambda: count(source, Incident.PEER_REFUSED) >= 3)
    assert "--worker-tls" in caplog.text


async def test_peers_that_keep_running_take_up_a_new_authority(node, tmp_path, monkeypatch):
    monkeypatch.setattr("kvtier.runtime.tls.CHECK_EVERY_S", 0)
    files = issue(tmp_path / "tls", "worker.test")
    source, early = (node(identity=Identity(**files)) for _ in range(2))
    issue(tmp_path / "tls", "worker.test")
    late = node(identity=Identity(**files))
    await source.offer(BLOCKS)
    await late.offer(others := chain("b", 3))
    assert await late.fetch(BLOCKS, source.address) == len(BLOCKS)
    assert await early.fetch(others, late.address) == len(others)


async def test_oversized_malformed_silent_and_surplus_callers_are_turned_away():
    heard = []
    transport = Transport(Endpoint(memoryview(b""), handshake(), heard.append, 1.0), LOOPBACK, 0, max_connections=3)
    with contextlib.closing(transport), contextlib.ExitStack() as stack:
        callers = [stack.enter_context(socket.create_connection((LOOPBACK, transport.port))) for _ in range(4)]
        await until(lambda: heard)
        callers[0].sendall(b"\xff\xff\xff\x7f")
        callers[1].sendall(b"\x01\0\0\0\xc1")
        await until(lambda: len(heard) == 4)
        with pytest.raises(SetupError, match="--peer-port"):
            Transport(Endpoint(memoryview(b""), handshake(), heard.append), LOOPBACK, transport.port)
    problems = " ".join(refusal.problem for refusal in heard)
    assert all(cause in problems for cause in ("too many", "another protocol", "malformed", "in time"))


async def test_a_hand_over_is_pulled_from_the_giver(source, node):
    receiver = node()
    (handovers,) = await source.tiers.choose_handovers(1, 50)
    assert await asyncio.to_thread(source.tiers.transport.hand_over, receiver.address, handovers, 30) == 50
    source.tiers.leave_peers()
    assert await receiver.fetch(BLOCKS[:50], source.address) == 50


def test_the_block_format_changes_with_all_that_two_workers_must_agree_in(monkeypatch):
    same = {"namespace": b"n", "block_bytes": 64, "groups": (), "has_tls": False}
    changes = [{}, {"namespace": b"m"}, {"block_bytes": 32}, {"groups": (STATE,)}, {"has_tls": True}]
    formats = {block_format(**same | change) for change in changes}
    monkeypatch.setattr(frames, "VERSION", frames.VERSION + 1)
    assert len(formats | {block_format(**same)}) == len(changes) + 1
