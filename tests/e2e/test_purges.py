"""Purges and tenants' rules against absent workers, failovers and restarts, with real processes."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import psutil
import pytest

from kvtier import Client
from kvtier.runtime.datadir import read_secret
from kvtier.v1 import admin_pb2 as pb
from tests import tiny
from tests.e2e.running import cluster_of, part, server, write_tenants
from tests.router.admin_rig import Admin
from tests.waiting import wait_for

NAMES = ["a", "aged", "private", "removed"]


class Router:
    """A new router, which has never had a data folder."""

    numbers = itertools.count()

    def __init__(self, fleet, stack, *workers):
        secrets, folder = fleet.folder / "secrets", fleet.folder / f"router-{next(self.numbers)}"
        flags = [f"--{name}-file={secrets / name}" for name in ("salt-secret", "worker-token", "admin-token")]
        flags += ["--data-dir", folder, "--tenants", fleet.tenants, "--grpc-port=0", "--http-port=0"]
        addresses = ",".join(fleet.cluster.worker_addresses[number] for number in workers)
        process = stack.enter_context(
            server(folder.with_suffix(".log"), "router", "--worker-addresses", addresses, *flags)
        )
        address = process.wait_for_line(r"gRPC on (\S+),")[1]
        self.admin = Admin(stack.enter_context(grpc.insecure_channel(address)), read_secret(secrets / "admin-token"))
        self.client = stack.enter_context(Client(address, api_key="key-a"))

    def wait_for_workers(self, count):
        wait_for(lambda: sum(worker.state == "serving" for worker in self.admin.Status().workers) == count, 180)

    def used(self, tier):
        tiers = [item for worker in self.admin.Status().workers for item in worker.tiers]
        return sum(item.used_blocks for item in tiers if item.tier == tier)

    def held(self, asked):
        matches = [item.match for item in self.admin.Lookup(prompt=asked).candidates]
        return sum(match.device + match.host + match.disk for match in matches)


@pytest.fixture(scope="module")
def fleet(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("purges")
    tenants = write_tenants(folder / "tenants.json", *NAMES)
    with cluster_of(tiny_model, folder, workers=2, tenants=tenants) as cluster:
        cluster.router.terminate()
        cluster.router.wait(60)
        yield SimpleNamespace(cluster=cluster, folder=folder, tenants=tenants)
        assert "Traceback" not in "\n".join(cluster.log)


@contextlib.contextmanager
def router_of(fleet, *workers):
    with contextlib.ExitStack() as stack:
        (router := Router(fleet, stack, *workers)).wait_for_workers(len(workers))
        yield router


def prompt(tenant, tokens):
    return pb.Prompt(tenant=tenant, tokens={"ids": tokens})


def stop(fleet, number):
    fleet.cluster.workers[number].terminate()
    fleet.cluster.workers[number].wait(60)


def test_an_idle_tenants_new_rules_and_its_removal_reach_the_workers(fleet):
    with router_of(fleet, 0, 1) as router:
        for tenant in NAMES:
            router.admin.Warm(prompt=prompt(tenant, tiny.random_tokens(41, 0)))
        wait_for(lambda: router.used("disk") == router.used("device") == 20)
        write_tenants(fleet.tenants, *NAMES[:3], aged={"max_age_s": 1}, private={"memory_only": True})
        wait_for(lambda: [router.used(tier) for tier in ("device", "host", "disk")] == [10, 10, 5])


def test_a_request_that_fails_over_does_not_cache_its_purged_prompt_again(fleet):
    asked, worker = prompt("a", tokens := tiny.random_tokens(201, 1)), fleet.cluster.workers[1]
    with router_of(fleet, 0, 1) as router, ThreadPoolExecutor() as threads:
        router.admin.Drain(worker="worker-0")
        part(worker.pid, "engine").suspend()
        answer = threads.submit(router.client.generate, tokens, max_tokens=1)
        wait_for(lambda: router.admin.Status().workers[1].requests)
        router.admin.Drain(worker="worker-0", undrain=True)
        before = (fleet.folder / "worker-0/purge-log.json").read_bytes()
        receipt = threads.submit(router.admin.Purge, prefix=asked)
        wait_for(lambda: (fleet.folder / "worker-0/purge-log.json").read_bytes() != before)
        wait_for(lambda: not (fleet.folder / "worker-0/purges.json").exists())
        for process in (part(worker.pid, "engine"), psutil.Process(worker.pid)):
            process.kill()
        report = answer.result().cache
        assert (report.worker, report.written_tokens, report.miss_reason) == ("worker-0", 0, "purged")
        assert "The purge is on record" in receipt.result().summary and not router.held(asked)
    fleet.cluster.restart_worker(1)


def test_a_worker_that_missed_a_purge_uses_no_cache_until_one_that_knows_of_it_returns(fleet):
    purged, kept = tiny.random_tokens(81, 2), tiny.random_tokens(81, 3)
    with router_of(fleet, 0, 1) as router:
        for tokens in (purged, kept):
            router.admin.Warm(prompt=prompt("a", tokens), worker="worker-1")
    stop(fleet, 1)
    with router_of(fleet, 0) as router:
        assert router.admin.Purge(prefix=prompt("a", purged)).confirmed
    stop(fleet, 0)

    fleet.cluster.restart_worker(1)
    with router_of(fleet, 1) as router:
        report = router.client.generate(purged, max_tokens=1).cache
        assert (report.cached_tokens, report.miss_reason) == (0, "disabled")
        assert "its former siblings, 1 in all" in router.admin.Status().workers[0].problem
        with pytest.raises(grpc.RpcError, match="may have missed a purge"):
            router.admin.Warm(prompt=prompt("a", kept))
    fleet.cluster.restart_worker(0)
    with router_of(fleet, 0, 1) as router:
        wait_for(lambda: not router.held(prompt("a", purged)))
        assert [router.client.generate(tokens, max_tokens=1).cache.cached_tokens for tokens in (purged, kept)] == [
            0,
            80,
        ]
