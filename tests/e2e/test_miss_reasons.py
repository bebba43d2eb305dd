"""Each miss reason, provoked through real routers and workers."""

import contextlib
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest

from kvtier import Client
from kvtier.runtime.addresses import free_port
from kvtier.runtime.datadir import read_secret
from kvtier.v1 import admin_pb2
from kvtier.v1.admin_pb2_grpc import AdminStub
from tests import tiny
from tests.e2e.running import EVEN_ROUTER, cluster_of, kvtier, part, server, write_tenants
from tests.waiting import wait_for

RULES = {"plain": {}, "chatty": {}, "crowded": {}, "brief": {"max_age_s": 1}, "gone": {}}
RULEBOOK = "Answer in plain words, name your sources, and say so when you do not know. Never guess a date."


class Router:
    def __init__(self, address, folder):
        self.address, self._folder = address, folder

    def ask(self, tenant, prompt, **options):
        with Client(self.address, api_key=f"key-{tenant}", timeout_s=120) as client:
            return client.generate(prompt, **{"max_tokens": 1} | options).cache

    def reasons(self, tenant, *prompts, **options):
        return [self.ask(tenant, prompt, **options).miss_reason for prompt in prompts]

    def admin(self, method, **fields):
        metadata = [("authorization", f"Bearer {read_secret(self._folder / 'secrets/admin-token')}")]
        with grpc.insecure_channel(self.address) as channel:
            request = getattr(admin_pb2, f"{method}Request")(**fields)
            return getattr(AdminStub(channel), method)(request, metadata=metadata, timeout=120)

    def match(self, tenant, prompt):
        return self.admin("Lookup", prompt={"tenant": tenant, "tokens": {"ids": prompt}}).candidates[0].match

    def wait_until_idle(self):
        """A request counts as load until Watch says that it has ended, and could send the next one elsewhere."""
        prompt = {"tenant": "plain", "tokens": {"ids": [0]}}
        wait_for(lambda: not any(worker.requests for worker in self.admin("Lookup", prompt=prompt).candidates))

    def wait_until_it_finds(self, tenant, prompt, tokens):
        wait_for(lambda: (match := self.match(tenant, prompt)).device + match.host + match.disk == tokens)


@pytest.fixture(scope="module")
def cluster(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reasons")
    tenants = write_tenants(folder / "tenants.yaml", *RULES, **RULES)
    sizes = {"device_cache": "512tokens", "host_cache": "512tokens", "disk_cache": "0", "peer_fetch": False}
    with cluster_of(tiny_model, folder, workers=2, tenants=tenants, **sizes) as cluster:
        port, workers = free_port("127.0.0.1"), ",".join(cluster.worker_addresses)
        flags = ["--data-dir", folder, "--tenants", tenants, "--worker-addresses", workers, "--http-port", 0]
        with server(folder / "router.log", "router", *flags, "--grpc-port", port, command=EVEN_ROUTER) as second:
            second.wait_for_line(r"(?s)is in, with.*is in, with")
            cluster.routers = Router(cluster.grpc_address, folder), Router(f"127.0.0.1:{port}", folder)
            yield cluster
    assert "Traceback" not in "".join([*cluster.log, second.log.read_text()])


def test_new_short_disabled_and_salted_prompts(cluster):
    router, prompt = cluster.routers[0], tiny.random_tokens(65, 1)
    assert router.reasons("plain", prompt, prompt, prompt * 2, prompt[1:9], prompt[1:9]) == [
        "new_prefix",
        None,
        "new_prefix",
        "too_short",
        None,
    ]
    assert router.reasons("plain", prompt, cache_mode="off") == ["disabled"]
    assert router.reasons("plain", prompt, cache_salt="someone") == ["new_prefix"]
    assert router.reasons("chatty", prompt) == ["new_prefix"]


def test_a_timestamp_in_a_system_prompt_is_found_and_any_router_explains_it(cluster):
    first, second = cluster.routers
    chats = [
        [{"role": "system", "content": f"{hour}:00. {RULEBOOK}"}, {"role": "user", "content": f"Why {hour}?"}]
        for hour in (10, 11)
    ]
    assert first.reasons("chatty", chats[0]) == ["new_prefix"]
    first.wait_until_idle()
    report = first.ask("chatty", chats[1])
    assert (report.miss_reason, report.divergence.parts) == ("diverged", ["messages[0] (system)"])
    assert report.divergence.from_token <= len("_system\n1") < report.divergence.to_token
    explanation = second.admin("Explain", request_id=report.request_id)
    assert "messages[0] (system)" in explanation.summary and explanation.report.ttft_ms == report.ttft_ms
    assert [candidate.worker for candidate in explanation.candidates if candidate.chosen] == [report.worker]


def test_a_router_sees_a_change_in_a_prompt_that_the_other_served(cluster):
    first, second = cluster.routers
    first.ask("plain", prompt := list(RULEBOOK.encode()))
    second.wait_until_it_finds("plain", prompt, 88)
    report = second.ask("plain", [*prompt[:43], 0, *prompt[44:]])
    assert (report.miss_reason, report.divergence.from_token, report.divergence.to_token) == ("diverged", 40, 48)
    flags = ["generate", "--router", second.address, "--api-key", "key-plain", "--max-tokens", 1, "--prompt"]
    lines = [kvtier(*flags, text).stderr for text in (RULEBOOK, RULEBOOK.replace("sources", "friends"))]
    assert "; miss: diverged at tokens 32 to 40; request " in lines[1]


def test_a_router_knows_that_blocks_expired_which_the_other_cached(cluster):
    first, second = cluster.routers
    first.ask("brief", prompt := tiny.random_tokens(65, 2))
    time.sleep(RULES["brief"]["max_age_s"])
    second.wait_until_it_finds("brief", prompt, 0)
    assert second.reasons("brief", prompt) == ["expired"]


def test_a_purge_of_a_prefix_or_a_tenant_is_known_to_both_routers(cluster):
    first, second = cluster.routers
    prompts = [tiny.random_tokens(65, seed) for seed in (3, 4, 5)]
    first.reasons("gone", *prompts)
    assert first.admin("Purge", prefix={"tenant": "gone", "tokens": {"ids": prompts[0]}}, from_token=32).confirmed
    first.wait_until_it_finds("gone", prompts[0], 32)
    assert first.reasons("gone", prompts[0]) == ["purged"]
    assert first.admin("Purge", tenant="gone").confirmed
    assert [first.reasons("gone", prompts[1]), second.reasons("gone", prompts[2])] == [["purged"]] * 2
    assert second.reasons("gone", tiny.random_tokens(65, 6)) == ["new_prefix"]


def test_a_router_knows_that_blocks_were_evicted_which_the_other_cached(cluster):
    first, second = cluster.routers
    first.ask("crowded", prompt := tiny.random_tokens(129, 7))
    assert set(first.reasons("crowded", *(tiny.random_tokens(400, seed) for seed in range(10, 22)))) == {"new_prefix"}
    second.wait_until_it_finds("crowded", prompt, 0)
    assert second.reasons("crowded", prompt) == ["evicted"]


def test_a_request_that_passes_a_busy_holder_was_routed_for_load(cluster):
    def loads():
        return [worker.requests for worker in router.admin("Status").workers]

    router, prompt, asks = cluster.routers[0], tiny.random_tokens(33, 8), []
    holder = router.ask("plain", prompt).worker
    router.wait_until_it_finds("plain", prompt, 32)
    engines = [part(worker.pid, "engine.process") for worker in cluster.workers]
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(Client(router.address, api_key="key-plain", timeout_s=120))
        pool = stack.enter_context(ThreadPoolExecutor(200))
        with contextlib.ExitStack() as frozen:
            for engine in engines:
                engine.suspend()
                frozen.callback(engine.resume)
            while not all(loads()):
                asks.append(
                    pool.submit(client.generate, prompt + tiny.random_tokens(300, 100 + len(asks)), max_tokens=1)
                )
                wait_for(lambda: sum(loads()) == len(asks))
        routed = [ask.result().cache for ask in asks][-1]
    assert routed.miss_reason == "routed_for_load" and routed.worker != holder
    assert f"the worker {holder} held more" in router.admin("Explain", request_id=routed.request_id).summary


def test_blocks_that_died_with_their_worker_failed_to_load(cluster):
    router, prompt = cluster.routers[0], tiny.random_tokens(65, 9)
    holder = router.ask("plain", prompt).worker
    router.wait_until_it_finds("plain", prompt, 64)
    psutil.Process(cluster.workers[int(holder[-1])].pid).kill()
    assert router.reasons("plain", prompt) == ["load_failed"]


def test_a_disk_that_is_slower_than_the_model_is_passed_over(tiny_model, tmp_path):
    prompt, seeds = tiny.random_tokens(200, 0), itertools.count(1)
    with cluster_of(tiny_model, tmp_path, load_policy="auto") as cluster, contextlib.ExitStack() as frozen:
        router = Router(cluster.grpc_address, tmp_path)
        router.ask("", prompt)
        wait_for(lambda: router.ask("", tiny.random_tokens(200, next(seeds))) and router.match("", prompt).disk)
        (disk := part(cluster.workers[0].pid, "disk_process")).suspend()
        frozen.callback(disk.resume)
        assert router.reasons("", prompt) == ["recompute_faster"]
