"""Real workers that die, freeze or lose their Watch under load. The router runs in the test, where its index shows."""

import asyncio
import contextlib
import functools
import secrets

import psutil
import pytest

from kvtier import AsyncClient, RequestError
from kvtier.core.keys import split_keys
from kvtier.runtime.datadir import read_secret
from kvtier.v1 import worker_pb2 as pb
from kvtier.v1.worker_pb2_grpc import WorkerStub
from kvtier.worker_auth.access import WorkerAccess
from kvtier_router.fleet.fleet import Fleet
from kvtier_router.pipeline import Pipeline
from kvtier_router.text.grammars import json_grammar
from tests import tiny
from tests.e2e.running import cluster_of, metrics, part, server
from tests.mirrors import holds
from tests.router.asking import ids, loads, rest, stream
from tests.waiting import until

SCHEMA = {"type": "array", "items": {"enum": ["red", "green", "猫"]}, "minItems": 25, "maxItems": 25}
KINDS = [
    {"sampling": {"ignore_eos": True, "logprobs": 2}},
    {"sampling": {"ignore_eos": True, "temperature": 1.0, "top_p": 0.9, "seed": 7}},
    {"sampling": {"temperature": 1.0, "seed": 8}, "grammar": json_grammar(SCHEMA)},
]
PROMPTS = [tiny.random_tokens(40, seed) for seed in range(6)]


@pytest.fixture(scope="module")
def cluster(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with cluster_of(tiny_model, folder, workers=2, device_cache="2048tokens") as cluster:
        cluster.folder, cluster.token = folder, read_secret(folder / "secrets/worker-token")
        cluster.undisturbed = asyncio.run(_undisturbed(cluster))
        yield cluster
    assert not [line for line in cluster.log if "Traceback" in line]


async def _undisturbed(cluster):
    async with Router(cluster).running() as router:
        return await router.load()


class Router:
    def __init__(self, cluster, access=None, stall_s=30):
        self.cluster = cluster
        self.fleet = Fleet(cluster.worker_addresses, [], access or WorkerAccess(cluster.token), stall_s)
        self.pipeline = Pipeline(self.fleet, wait_s=60)
        self.failovers = self.pipeline.dispatcher.failovers

    @contextlib.asynccontextmanager
    async def running(self):
        task = asyncio.create_task(self.fleet.run())
        try:
            await until(lambda: self.fleet.serving == 2)
            yield self
        finally:
            task.cancel()
            await asyncio.wait([task])

    async def load(self, fault=lambda worker: None):
        """Two answers of each kind, at once. The fault hits the worker of the first with a grammar, in its middle."""
        tenant = secrets.token_hex(4)

        async def answer(number):
            deltas = stream(self.pipeline, PROMPTS[number], 200, tenant=tenant, **KINDS[number % 3])
            start = [await anext(deltas) for _ in range(10)]
            if number == 2:
                fault(self.cluster.workers[int(start[0].choice.cache.worker[-1])])
            return start + await rest(deltas)

        return await asyncio.gather(*map(answer, range(len(PROMPTS))))

    def check(self, answers):
        for got, expected in zip(answers, self.cluster.undisturbed, strict=True):
            assert [(d.token_id, d.text, d.finish_reason) for d in got] == [
                (d.token_id, d.text, d.finish_reason) for d in expected
            ]
            if expected[0].logprobs:
                scores = [[delta.logprobs.logprob for delta in deltas] for deltas in (got, expected)]
                assert scores[0] == pytest.approx(scores[1], abs=1e-3)

    async def settled(self):
        """Waits until the index equals the workers' contents, and nobody counts a request."""
        async with asyncio.timeout(60):
            while True:
                held, sessions = await contents(self.cluster), self.fleet.sessions
                if loads(self.fleet) == [0, 0] and held and all(map(holds, (s.view.mirror for s in sessions), held)):
                    return
                await asyncio.sleep(0.1)


async def contents(cluster):
    """Each worker's blocks, from a new snapshot; or None if one reports a request."""
    held = []
    for address in cluster.worker_addresses:
        held.append({})
        async with WorkerAccess(cluster.token).channel(address) as channel:
            async for response in WorkerStub(channel).Watch(pb.WatchRequest(), wait_for_ready=True):
                held[-1] |= dict.fromkeys(split_keys(response.snapshot.keys), response.snapshot.tiers)
                if response.update.load.requests:
                    return None
                if response.HasField("update"):
                    break
    return held


async def test_killing_a_worker_fails_no_request(cluster):
    async with Router(cluster).running() as router, AsyncClient(cluster.grpc_address) as client:
        killed = []

        def kill(worker):
            killed.append(cluster.workers.index(worker))
            psutil.Process(worker.pid).kill()

        options = {"max_tokens": 200, "ignore_eos": True}
        own = asyncio.gather(*(client.generate(PROMPTS[number], **options) for number in (0, 3)))
        router.check(await router.load(kill))
        assert [answer.token_ids for answer in await own] == [ids(cluster.undisturbed[number]) for number in (0, 3)]
        assert router.failovers["died"]
        await asyncio.to_thread(cluster.restart_worker, *killed)
        await asyncio.to_thread(cluster.wait_ready)
        await router.settled()


async def test_a_worker_that_is_stopped_under_load_fails_no_request_and_leaves_its_blocks_to_its_sibling(cluster):
    document, options = tiny.random_tokens(65, 20), {"max_tokens": 200, "ignore_eos": True}
    async with AsyncClient(cluster.grpc_address) as client:
        cold = await client.generate(document, max_tokens=1)
        index = int(cold.cache.worker[-1])
        streams = [client.stream(PROMPTS[number], cache_salt=str(number), **options) for number in (0, 3)]
        starts = await asyncio.gather(*map(anext, streams))
        cluster.workers[index].terminate()
        while not cluster.workers[index].failure():
            await client.generate(PROMPTS[1], max_tokens=2)
        for number, start, chunks in zip((0, 3), starts, streams, strict=True):
            tokens = [token for chunk in (start, *await rest(chunks)) for token in chunk.token_ids]
            assert tokens == ids(cluster.undisturbed[number])
        warm = await client.generate(document, max_tokens=1)
        assert warm.cache.worker != cold.cache.worker and (warm.cache.cached_tokens, warm.token_ids) == (
            64,
            cold.token_ids,
        )
    await asyncio.to_thread(cluster.restart_worker, index)
    await asyncio.to_thread(cluster.wait_ready)


@pytest.mark.parametrize("cause", ["silent", "stalled"])
async def test_freezing_a_worker_or_its_engine_fails_no_request(cluster, monkeypatch, cause):
    monkeypatch.setattr("kvtier_router.fleet.connection.SILENCE_S", 3)
    monkeypatch.setattr("kvtier_router.dispatch.watchdog.GRACE_S", 0.5)
    parts = {w: psutil.Process(w.pid) if cause == "silent" else part(w.pid, "engine.process") for w in cluster.workers}
    async with Router(cluster, stall_s=2).running() as router:
        try:
            router.check(await router.load(lambda worker: parts[worker].suspend()))
            assert router.failovers[cause]
            await asyncio.sleep(1)  # for a report from the worker without its streams
            assert len(router.fleet.find("")[0].ready) == 1
        finally:
            for process in parts.values():
                process.resume()
        await router.settled()
        await until(lambda: len(router.fleet.find("")[0].ready) == 2)


async def test_breaking_every_watch_again_and_again_fails_no_request(cluster):
    watches, deadline = [], {"timeout": 0.7}

    class BriefWatches(WorkerAccess):
        def channel(self, address):
            channel = super().channel(address)
            channel.unary_stream = functools.partial(unary_stream, channel.unary_stream)
            return channel

    def unary_stream(original, method, *arguments, **options):
        call = original(method, *arguments, **options)
        return (lambda *a, **o: watches.append(1) or call(*a, **o | deadline)) if method.endswith("Watch") else call

    async with Router(cluster, BriefWatches(cluster.token)).running() as router:
        watches.clear()
        while len(watches) < 6:
            router.check(await router.load())
        deadline.clear()
        await router.settled()


async def test_a_killed_router_leaves_no_load_and_its_successor_knows_every_block(cluster, tmp_path):
    @contextlib.asynccontextmanager
    async def router_process():
        flags = ["--data-dir", cluster.folder, "--grpc-port=0", "--http-port=0"]
        with server(tmp_path / "log", "router", "--worker-addresses", ",".join(cluster.worker_addresses), *flags) as it:
            ready = await asyncio.to_thread(it.wait_for_line, r"(?s)gRPC on (\S+), HTTP on (\S+).* is in.* is in")
            async with AsyncClient(ready[1]) as client:
                yield it.process, client, ready[2]

    documents = [tiny.random_tokens(65, seed) for seed in (10, 11)]
    async with Router(cluster).running() as other:
        async with router_process() as (process, client, _):
            cut = client.stream(PROMPTS[0], max_tokens=400, ignore_eos=True)
            await anext(cut)
            process.kill()
            answers = asyncio.create_task(other.load())
            with pytest.raises(RequestError, match="UNAVAILABLE"):
                await rest(cut)
            other.check(await answers)
        async with AsyncClient(cluster.grpc_address) as client:
            cold = [(await client.generate(document, max_tokens=1)).cache.worker for document in documents]
        await other.settled()
        async with router_process() as (_, client, http_address):
            blocks = {session.view.name: len(session.view.mirror) for session in other.fleet.sessions}
            assert metrics(http_address, "kvtier_worker_indexed_blocks", "worker") == blocks
            assert metrics(http_address, "kvtier_worker_requests", "worker") == dict.fromkeys(blocks, 0)
            for document, worker in reversed(list(zip(documents, cold, strict=True))):
                warm = (await client.generate(document, max_tokens=1)).cache
                assert (warm.worker, warm.cached_tokens) == (worker, 64)
    async with Router(cluster).running() as fresh:
        await fresh.settled()
