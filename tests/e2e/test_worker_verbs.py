"""What operators do to real workers, called as a router would call them."""

import contextlib

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvtier.core.groups import partial_key
from kvtier.core.keys import Scope, block_keys, pack_tokens, split_keys
from kvtier.runtime.datadir import secret_file
from kvtier.runtime.grpc_server import DRAINING
from kvtier.v1 import worker_pb2 as pb
from tests import tiny
from tests.e2e.running import SMALL_FLAGS, all_gone, part, server, worker_channel
from tests.e2e.test_peers import PROMPT_BLOCKS, Worker
from tests.waiting import wait_for

PROMPTS = [[1 + (index * step) % 50 for index in range(100)] for step in (3, 7, 9, 11, 13)]


class Operated(Worker):
    def call(self, name, request):
        return getattr(self.stub, name)(request, timeout=120)

    def refusal(self, name, request):
        with pytest.raises(grpc.RpcError) as caught:
            self.call(name, request)
        return caught.value.code().name, caught.value.details()

    def keys(self, prompt):
        return block_keys(Scope(self.hello.model.fingerprint, 8, b"salt", "").root(), pack_tokens(prompt), 8)

    def cached(self, prompt, **fields):
        return self.ask(prompt, max_tokens=1, cache_mode="CACHE_MODE_READ_ONLY", **fields)[1].cached_tokens

    def purge(self, **scope):
        return dict(self.call("Purge", pb.WorkerPurgeRequest(**scope)).blocks)

    def pin(self, prompt, ttl_s):
        request = pb.WorkerPinRequest(owner="acme", keys=b"".join(self.keys(prompt)), ttl_s=ttl_s)
        return dict(self.call("Pin", request).blocks)

    def prefetch(self, prompt, tier):
        fields = {"fingerprint": self.hello.model.fingerprint, "tenant_salt": b"salt", "owner": "acme"}
        request = pb.WorkerGenerateRequest(token_ids=pack_tokens(prompt), **fields)
        return self.call("Prefetch", pb.PrefetchRequest(request=request, tier=tier))

    def drain(self, draining=True, wait_s=0):
        return self.call("SetDraining", pb.SetDrainingRequest(draining=draining, wait_s=wait_s))

    def stats(self):
        """From a new stream, so that they are those of now."""
        watch = self.stub.Watch(pb.WatchRequest(), timeout=120)
        update = next(response.update for response in watch if response.HasField("update"))
        watch.cancel()
        return {stats.tier: stats for stats in update.tiers}, update.pinned_blocks


@contextlib.contextmanager
def worker(model, folder, name="a"):
    """It ends by SIGKILL."""
    token_file = secret_file(folder, "worker-token")
    flags = [f"--model={model}", f"--data-dir={folder / name}", "--grpc-port=0", f"--worker-token-file={token_file}"]
    with server(folder / f"{name}.log", "worker", *flags, *SMALL_FLAGS) as running:
        address = running.wait_for_line(r"serving on (\S+)")[1]
        children = psutil.Process(running.process.pid).children()
        with worker_channel(address, token_file) as channel:
            operated = Operated(channel)
            operated.process, operated.health = running.process, health_pb2_grpc.HealthStub(channel)
            yield operated
    all_gone(children)


def test_purges_and_pins_outlast_a_kill_even_if_the_disk_could_not_confirm(tiny_model, tmp_path):
    cut, pinned, others, retired, unconfirmed = PROMPTS
    old = {"retired": {"generations": [{"owner": "old", "generation": ""}]}}
    with worker(tiny_model, tmp_path) as a:
        for prompt, owner in zip(PROMPTS, ["acme", "acme", "other", "old", "late"], strict=True):
            a.ask(prompt, max_tokens=1, owner=owner)
        wait_for(lambda: a.stats()[0]["disk"].used_blocks == 65)
        tiers, _ = a.stats()
        assert tiers["host"].used_blocks == 65 < tiers["disk"].capacity_blocks
        assert tiers["device"].evicted_blocks == 65 - tiers["device"].used_blocks > 0
        assert tiers["host"].written_bytes == tiers["device"].read_bytes > 0 == tiers["disk"].failed_share

        assert a.pin(pinned, 3600) == a.pin(cut, 3600) == {"disk": 12}
        assert a.purge(key=a.keys(cut)[4], key_owner="acme") == {"host": 9, "disk": 9}
        tail = partial_key(a.keys(cut)[-1], pack_tokens(cut[96:]))
        gone = a.update(lambda update: any(not event.tiers and event.cause == 5 for event in update.events))
        assert {key for event in gone.events for key in split_keys(event.keys)} == {*a.keys(cut)[4:], tail}
        assert a.purge(owner={"owner": "other"})["disk"] == a.purge(**old)["disk"] == 13
        assert a.purge(**old) == {}
        a.ask(retired, owner="old")
        assert [a.cached(cut), a.cached(others, owner="other"), a.cached(retired, owner="old")] == [32, 0, 0]
        for scope in ({}, {"all": False}, {"key": b"short"}):
            assert a.refusal("Purge", pb.WorkerPurgeRequest(**scope))[0] == "INVALID_ARGUMENT"
        assert a.refusal("Pin", pb.WorkerPinRequest(ttl_s=31 * 86_400))[0] == "INVALID_ARGUMENT"
        assert not (tmp_path / "a/purges.json").exists()

        disk = part(a.process.pid, "disk_process")
        disk.suspend()
        purging = a.stub.Purge.future(pb.WorkerPurgeRequest(owner={"owner": "late"}))
        wait_for(lambda: (tmp_path / "a/purges.json").exists() and a.stats()[0]["disk"].used_blocks == 17)
        assert a.cached(unconfirmed, owner="late") == 0 and not purging.done()
        a.process.kill()
        disk.kill()

    with worker(tiny_model, tmp_path) as a:
        tiers, pinned_blocks = a.stats()
        assert (tiers["disk"].used_blocks, pinned_blocks) == (17, 16)
        moved = a.prefetch(pinned, "host")
        assert (moved.found.disk, moved.moved_tokens) == (96, 96)
        moved = a.prefetch(pinned, "device")
        assert (moved.found.host, moved.moved_tokens) == (96, 96)
        tokens, cache = a.ask(pinned)
        assert (tokens, cache.by_tier.device) == (tiny.plain_greedy(tiny_model, pinned, 5), 96)
        assert [a.cached(cut), a.cached(unconfirmed, owner="late")] == [32, 0]
        assert a.pin(pinned, 0) == {"disk": 12} and a.stats()[1] == 4

        disk = part(a.process.pid, "disk_process")
        disk.suspend()
        purging = a.stub.Purge.future(pb.WorkerPurgeRequest(all=True))
        wait_for(lambda: not a.stats()[0]["device"].used_blocks)
        disk.kill()
        assert purging.code().name == "UNAVAILABLE" and "also after a restart" in purging.details()
        wait_for(lambda: not a.stats()[0]["disk"].failed_share)
        assert (a.cached(pinned), a.stats()[0]["disk"].used_blocks, a.purge(all=True)) == (0, 0, {})


def test_a_drained_worker_finishes_its_requests_hands_over_and_comes_back(tiny_model, tmp_path):
    first, second, third = PROMPTS[:3]
    with worker(tiny_model, tmp_path) as a, worker(tiny_model, tmp_path, "b") as b:
        a.ask(first)
        a.wait_for_disk(PROMPT_BLOCKS)
        engine = part(a.process.pid, "engine.process")
        engine.suspend()
        try:
            running = a.start(first)
            a.update(lambda update: update.load.requests)
            assert a.drain() == pb.SetDrainingResponse(requests=1, handing_over=True)
            a.hand_over(b.peer_address)
            assert DRAINING in a.start(second).trailing_metadata()
        finally:
            engine.resume()
        assert [response.token_id for response in running] == tiny.plain_greedy(tiny_model, first, 5)
        drained = a.drain(wait_s=60)
        assert (drained.requests, drained.handing_over) == (0, False) and drained.handed_blocks >= 12
        assert a.health.Check(health_pb2.HealthCheckRequest()).status == health_pb2.HealthCheckResponse.SERVING
        assert b.cached(first) == 99

        a.drain(False)
        b.ask(second)
        wait_for(lambda: b.stats()[0]["disk"].used_blocks >= 2 * PROMPT_BLOCKS)
        b.drain()
        b.hand_over(a.peer_address)
        assert b.drain(wait_s=60).handed_blocks >= 12 and a.cached(second) == 99
        b.drain(False)

        a.ask(third)
        assert a.pin(third, 60) == {"disk": 12}
        a.drain()
        a.hand_over(b.peer_address)
        assert a.drain(wait_s=60).handed_blocks >= 12 and b.cached(third) == 99
        assert b.stats()[1] == 12  # the pin came along
        a.process.terminate()
        assert a.process.wait(120) == 0
