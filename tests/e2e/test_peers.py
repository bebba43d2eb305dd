"""Real workers that fetch from each other, called directly and through a router."""

import contextlib
import itertools
import sys

import grpc
import psutil
import pytest

from kvtier import Client
from kvtier.core.keys import pack_tokens, split_keys
from kvtier.runtime.addresses import join_address
from kvtier.runtime.datadir import read_secret
from kvtier.runtime.grpc_server import DRAINING
from kvtier.v1 import admin_pb2 as admin
from kvtier.v1 import worker_pb2 as pb
from kvtier.v1.admin_pb2_grpc import AdminStub
from kvtier.v1.worker_pb2_grpc import WorkerStub
from tests import tiny
from tests.e2e.running import SMALL_FLAGS, cluster_of, kvtier, metrics, part, server, tiers, worker_channel
from tests.waiting import wait_for

PROMPT_BLOCKS = 13 + 1  # for 100 tokens and an answer of 5: full blocks, and the prompt's partial one
_IDS = itertools.count()
_STEADY_ROUTER = """
from kvtier.core.costs import Speeds
from kvtier_router.fleet import failing_peers
from kvtier_tools.__main__ import main
failing_peers.FIRST_PAUSE_S = failing_peers.MAX_PAUSE_S
Speeds.prefill_s = lambda _, start, end: (end - start) / 20
main()
"""


class Worker:
    def __init__(self, channel):
        self.stub = WorkerStub(channel)
        self._on_disk = set()
        self.watch = map(self._note, self.stub.Watch(pb.WatchRequest()))
        self.hello = next(self.watch).hello
        self.peer_address = join_address("127.0.0.1", self.hello.peer_port)

    def start(self, prompt, max_tokens=5, **fields):
        model = {"fingerprint": self.hello.model.fingerprint, "tenant_salt": b"salt", "owner": "acme"}
        sampling = {"max_tokens": max_tokens, "top_p": 1, "ignore_eos": True}
        request = pb.WorkerGenerateRequest(
            request_id=str(next(_IDS)), token_ids=pack_tokens(prompt), **model | sampling | fields
        )
        return self.stub.Generate(request, timeout=120)

    def ask(self, prompt, **fields):
        responses = list(self.start(prompt, **fields))
        return [response.token_id for response in responses], responses[0].cache

    def update(self, condition):
        return next(r.update for r in self.watch if r.HasField("update") and condition(r.update))

    def wait_for_disk(self, blocks):
        """Until so many have been written since the stream began."""
        while len(self._on_disk) < blocks:
            next(self.watch)

    def hand_over(self, *peers):
        self.stub.HandOver(pb.HandOverRequest(peers=peers))

    def _note(self, response):
        for event in response.update.events:
            self._on_disk.update(split_keys(event.keys) if event.tiers & 4 else ())
        return response


def test_a_prefix_comes_from_a_peer_and_a_worker_that_stops_hands_over_its_blocks(tiny_model, tmp_path):
    fetched, given = ([1 + (index * step) % 50 for index in range(100)] for step in (3, 7))
    with cluster_of(tiny_model, tmp_path, workers=2) as cluster, contextlib.ExitStack() as stack:
        cluster.router.terminate()
        cluster.router.wait(60)
        token_file = tmp_path / "secrets/worker-token"
        a, b = (Worker(stack.enter_context(worker_channel(x, token_file))) for x in cluster.worker_addresses)
        assert [a.peer_address, b.peer_address] == cluster.peer_addresses
        assert a.hello.block_format == b.hello.block_format != b""

        tokens, _ = a.ask(fetched)
        a.wait_for_disk(PROMPT_BLOCKS)
        again, cache = b.ask(fetched, peer=pb.PeerHint(address=a.peer_address, blocks=12, partial_tokens=4))
        assert again == tokens == tiny.plain_greedy(tiny_model, fetched, 5)
        assert cache.by_tier.peer == cache.cached_tokens == 99
        b.wait_for_disk(PROMPT_BLOCKS)
        _, cache = b.ask(fetched, cache_salt="other", peer=pb.PeerHint(address="nowhere", blocks=12))
        assert (cache.cached_tokens, cache.miss_reason) == (0, "load_failed")
        assert b.update(lambda update: update.incidents.get("peer_failed")).load.speeds.peer_token_s > 0

        with pytest.raises(grpc.RpcError, match="not draining"):
            a.hand_over(b.peer_address)
        tokens, _ = a.ask(given)
        a.wait_for_disk(2 * PROMPT_BLOCKS)  # its engine is about to hang, and saves nothing more
        engine = part(cluster.workers[0].pid, "engine.process")
        engine.suspend()
        stack.callback(lambda: psutil.pid_exists(engine.pid) and engine.resume())
        running = a.start(given)
        a.update(lambda update: update.load.requests)
        cluster.workers[0].terminate()
        a.update(lambda update: update.draining)
        a.hand_over(b.peer_address, b.peer_address)
        for call in (a.start(given), running):
            assert call.code() == grpc.StatusCode.UNAVAILABLE and DRAINING in call.trailing_metadata()
        engine.resume()
        wait_for(cluster.workers[0].failure)
        assert any("handed 14 blocks over" in line for line in cluster.log)
        again, cache = b.ask(given)
        assert (again, cache.by_tier.host) == (tokens, 99)


class Fleet:
    """A router and two workers. Peers are told to reach `walled` at an address where it does not listen.

    The router takes a prefill for slower than any fetch, whatever the workers measure, and no pause ends during a test.
    """

    def __init__(self, stack, model, folder):
        def start(name, *flags, command=None):
            shared = ["--data-dir", folder / name, "--worker-token-file", folder / "token", "--grpc-port=0"]
            return stack.enter_context(server(folder / f"{name}.log", *flags, *shared, command=command))

        self.model = model
        (folder / "token").write_text("a worker token of some length")
        flags = ["worker", "--model", model, "--handover-size=0", *SMALL_FLAGS, "--host-cache=4096tokens"]
        hosts = {"walled": "127.0.0.2", "open": "127.0.0.1"}
        workers = [start(name, *flags, "--name", name, "--peer-host", host) for name, host in hosts.items()]
        addresses = ",".join(worker.wait_for_line(r"serving on (\S+)")[1] for worker in workers)
        steady = [sys.executable, "-P", "-c", _STEADY_ROUTER]
        router = start("router", "router", "--worker-addresses", addresses, "--http-port=0", command=steady)
        self.address, self.http = router.wait_for_line(r"(?s)gRPC on (\S+), HTTP on ([\d.:]+).* is in.* is in").groups()
        self.token_file = folder / "router/secrets/admin-token"
        self.flags = ["--router", self.address, "--token-file", self.token_file]
        self._client = stack.enter_context(Client(self.address, timeout_s=120))
        self._admin = AdminStub(stack.enter_context(grpc.insecure_channel(self.address)))

    def admin(self, method, **fields):
        metadata = [("authorization", f"Bearer {read_secret(self.token_file)}")]
        return getattr(self._admin, method)(getattr(admin, f"{method}Request")(**fields), metadata=metadata)

    def only(self, name):
        for other in ("walled", "open"):
            self.admin("Drain", worker=other, undrain=other == name)
        wait_for(lambda: [w.name for w in self.admin("Status").workers if w.state == "serving"] == [name])

    def ask(self, prompt):
        return self._client.generate(prompt, max_tokens=3, temperature=0, ignore_eos=True)

    def wait_for_offer(self, prompt):
        """Until the worker that serves would fetch all of the prompt."""
        lookup = {"prompt": {"tokens": {"ids": prompt}}}
        whole = (len(prompt) - 1) // 8 * 8
        wait_for(lambda: any(each.match.peer == whole for each in self.admin("Lookup", **lookup).candidates))


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peers")
    with contextlib.ExitStack() as stack:
        yield Fleet(stack, tiny.save_model(folder / "model", "gemma3_text"), folder)


def test_a_router_stops_counting_on_a_peer_that_cannot_be_reached(fleet):
    prompts = [tiny.random_tokens(97, seed) for seed in range(4)]
    fleet.only("walled")
    for prompt in prompts[:4]:
        fleet.ask(prompt)
    fleet.only("open")
    fleet.wait_for_offer(prompts[3])
    reports = [fleet.ask(prompt).cache for prompt in prompts[:4]]
    assert [report.miss_reason for report in reports] == [*["load_failed"] * 3, "routed_for_load"]
    assert "fetches from it keep failing" in fleet.admin("Explain", request_id=reports[3].request_id).summary
    assert metrics(fleet.http, "kvtier_worker_failing_peers", "worker") == {"walled": 0, "open": 1}
    status = kvtier("admin", "status", *fleet.flags)
    assert (status.returncode, status.stdout.splitlines()[-1]) == (0, "Fetches by open keep failing from walled.")


def test_a_prefix_gets_its_window_at_its_second_use_wherever_that_runs_and_peers_fetch_it(fleet):
    first, second, third, fourth = (tiny.random_tokens(96, 10) + tiny.random_tokens(49, seed) for seed in range(11, 15))
    fleet.only("walled")
    assert fleet.ask(first).cache.miss_reason == "new_prefix"
    fleet.only("open")
    report = fleet.ask(second).cache
    assert (report.cached_tokens, report.miss_reason) == (0, "no_snapshot")
    explained = kvtier("admin", "explain", report.request_id, *fleet.flags).stdout
    assert "KV of the next 96 tokens" in explained
    assert fleet.ask(third).cache.cached_tokens == 96
    fleet.only("walled")
    fleet.wait_for_offer(fourth[:97])
    answer = fleet.ask(fourth)
    assert (answer.token_ids, answer.cache.cached_tokens) == (tiny.plain_greedy(fleet.model, fourth, 3), 96)
    assert tiers(answer)["peer"] == 24  # it had the KV, and lacked the window


def test_a_pin_computes_the_window_that_is_lacking_and_pins_it_with_the_kv(fleet):
    prefix = tiny.random_tokens(65, 20)
    asked, longer = {"prompt": {"tokens": {"ids": prefix}}}, prefix + tiny.random_tokens(60, 21)
    fleet.only("open")
    fleet.ask(longer)
    receipt = fleet.admin("Pin", **asked, ttl_s=600)
    assert receipt.summary.startswith("Computed and pinned 8 blocks (64 tokens)")
    assert [(each.problem, dict(each.blocks)) for each in receipt.workers] == [("", {"disk": 8})]
    wait_for(lambda: sum(worker.pinned_blocks for worker in fleet.admin("Status").workers) == 8 + 2 * 3)
    assert fleet.ask(prefix + tiny.random_tokens(20, 22)).cache.cached_tokens >= 64
    fleet.admin("Unpin", **asked)
    wait_for(lambda: not any(worker.pinned_blocks for worker in fleet.admin("Status").workers))
