"""Two vLLM workers behind a router, as their users and their operator see them."""

import contextlib
import ipaddress
import json
import signal
from pathlib import Path
from types import SimpleNamespace

import grpc
import psutil
import pytest

from kvtier import Client, RequestError
from kvtier.runtime.addresses import free_port
from kvtier.runtime.datadir import secret_file
from kvtier.v1 import worker_pb2 as pb
from tests import tiny
from tests.e2e.running import all_gone, kvtier, server, tiers, worker_channel, write_tenants
from tests.e2e.test_worker_verbs import Operated
from tests.waiting import wait_for
from tests.with_vllm.serving import BLOCK, family, named, vllm_worker, wait_for_start
from tests.workers import sampling_checks

SCHEMA = {
    "type": "object",
    "properties": {"kind": {"enum": ["cat", "dog"]}, "tame": {"type": "boolean"}},
    "required": ["kind", "tame"],
    "additionalProperties": False,
}
HIT = 6 * BLOCK

pytestmark = pytest.mark.timeout(1200)


def prompt(seed):
    return tiny.random_tokens(HIT + 9, seed)


class Fleet(SimpleNamespace):
    def ask(self, tokens, tenant="acme", **options):
        with Client(self.address, api_key=f"key-{tenant}") as client:
            return client.generate(tokens, **{"max_tokens": 8, "temperature": 0, "ignore_eos": True} | options)

    def admin(self, *arguments, status=0):
        result = kvtier("admin", *arguments, "--router", self.address, "--data-dir", self.folder / "router", input="")
        assert result.returncode == status, result.stdout + result.stderr
        return json.loads(result.stdout) if "--json" in arguments else result.stdout + result.stderr

    def wait_until_ready(self):
        def ready():
            result = kvtier("admin", "status", "--router", self.address, "--data-dir", self.folder / "router")
            return not result.returncode

        wait_for(ready, 120)

    def reset_vllm(self, name):
        worker = self.workers[name]
        times = worker.log.read_text().count("emptied vLLM") + 1
        worker.process.send_signal(signal.SIGUSR1)
        wait_for_start(worker, "emptied vLLM", times)

    @contextlib.contextmanager
    def direct(self, name):
        with worker_channel(f"127.0.0.1:{self.ports[name]}", secret_file(self.folder, "token")) as channel:
            yield Operated(channel)


@pytest.fixture(scope="module")
def fleet(served_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    rules = {"brief": {"max_age_s": 5}, "private": {"memory_only": True}}
    tenants = write_tenants(folder / "tenants.yaml", "acme", "other", "leaving", *rules, **rules)
    ports = {name: free_port("127.0.0.1") for name in ("a", "b", "grpc", "http")}
    with contextlib.ExitStack() as stack:
        workers = {
            name: stack.enter_context(vllm_worker(served_model, folder, name, f"--grpc-port={ports[name]}"))
            for name in "ab"
        }
        for worker in workers.values():
            wait_for_start(worker, "serving on")
        flags = [f"--worker-addresses=127.0.0.1:{ports['a']},127.0.0.1:{ports['b']}", "--min-workers=2"]
        flags += [f"--grpc-port={ports['grpc']}", f"--http-port={ports['http']}", f"--tenants={tenants}"]
        flags += [f"--data-dir={folder / 'router'}", f"--worker-token-file={secret_file(folder, 'token')}"]
        stack.enter_context(server(folder / "router.log", "router", *flags))
        running = Fleet(folder=folder, workers=workers, ports=ports, address=f"127.0.0.1:{ports['grpc']}")
        running.wait_until_ready()
        yield running


def test_the_holder_serves_a_prefix_from_every_tier_with_the_same_tokens_and_another_tenant_misses(fleet, served_model):
    cold = fleet.ask(prompt(1))
    holder, worker = cold.cache.worker, fleet.workers[cold.cache.worker]
    assert cold.token_ids == tiny.plain_greedy(served_model, prompt(1), 8)
    assert (tiers(cold), cold.cache.written_tokens, cold.cache.miss_reason) == ({}, HIT, "new_prefix")

    def again():
        answer = fleet.ask(prompt(1))
        assert (answer.cache.worker, answer.token_ids) == (holder, cold.token_ids)
        return tiers(answer)

    assert again() == {"device": HIT}
    fleet.reset_vllm(holder)
    assert again() == {"host": HIT}
    with fleet.direct(holder) as before:
        old = family(worker)
        shared = {Path(m.path) for child in old for m in child.memory_maps() if m.path.startswith("/dev/shm/psm_")}
        named(worker, "EngineCore")[0].kill()
        wait_for_start(worker, "serving on", times=2)
    assert all_gone(old)
    assert shared and not [path for path in shared if path.exists()]
    with fleet.direct(holder) as after:
        assert after.hello.incarnation != before.hello.incarnation
    fleet.wait_until_ready()
    assert again() == {"disk": HIT}
    assert tiers(fleet.ask(prompt(1), "other")) == tiers(fleet.ask(prompt(1), cache_salt="own")) == {}
    assert "equal" in fleet.admin("verify")
    pools = [m for m in psutil.Process(worker.process.pid).memory_maps(grouped=False) if "kvtier-host-pool" in m.path]
    assert len([pool for pool in pools if pool.rss]) == 1


def test_every_port_is_on_loopback(fleet):
    listeners = [
        one for child in family(fleet.workers["a"]) for one in child.net_connections() if one.status == "LISTEN"
    ]
    assert listeners and all(ipaddress.ip_address(one.laddr.ip).is_loopback for one in listeners)


def test_sampling_follows_its_seed_and_gives_logprobs(fleet, served_model):
    answers = [fleet.ask(prompt(2), temperature=1.5, seed=seed, top_k=50, logprobs=3) for seed in (-7, -7, 8)]
    assert answers[0].token_ids == answers[1].token_ids != answers[2].token_ids
    wanted = tiny.plain_logits(served_model, prompt(2))[-1].log_softmax(-1)
    first = answers[0].logprobs[0]
    assert first.logprob == pytest.approx(float(wanted[answers[0].token_ids[0]]), abs=1e-2)
    assert list(first.top) == wanted.topk(3).indices.tolist()


def test_an_answer_ends_at_the_context_and_a_prompt_that_fills_it_is_refused(fleet):
    answer = fleet.ask(tiny.random_tokens(tiny.CONTEXT_TOKENS - 3, seed=3), max_tokens=100)
    assert (len(answer.token_ids), answer.finish_reason) == (3, "length")
    with pytest.raises(RequestError, match=r"INVALID_ARGUMENT: .*512"):
        fleet.ask(tiny.random_tokens(tiny.CONTEXT_TOKENS, seed=3))


def test_structured_output_follows_its_schema(fleet):
    answer = fleet.ask("an animal:", json_schema=SCHEMA, max_tokens=200, ignore_eos=False)
    assert json.loads(answer.text).keys() == {"kind", "tame"} and answer.finish_reason == "stop"


def test_an_answer_that_broke_off_is_taken_over_and_a_bad_grammar_is_refused(fleet):
    grammar = {"grammar": 'start: /[a-f]{6}/ "!"', "ignore_eos": False}
    with fleet.direct("a") as a, fleet.direct("b") as b:
        for fields in ({}, grammar):
            whole, _ = a.ask(prompt(4), max_tokens=8, **fields)
            assert b.ask(prompt(4) + whole[:3], max_tokens=5, answered_tokens=3, **fields)[0] == whole[3:]
        with pytest.raises(grpc.RpcError, match="did not repeat the answer so far"):
            b.ask([*prompt(4), whole[0] ^ 1], answered_tokens=1, **grammar)
        with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
            b.ask(prompt(4), grammar="start: (((")


@pytest.mark.parametrize("check", sampling_checks.ALL)
def test_sampling_options_are_honoured_as_by_our_own_engine(fleet, served_model, check):
    with fleet.direct("a") as a:
        check(a, served_model)


def test_a_cancelled_request_leaves_no_load_and_holds_no_slot(fleet):
    with fleet.direct("a") as a:
        call = a.start([5] * 10, max_tokens=500)
        next(call)
        a.update(lambda update: update.load.requests)
        call.cancel()
        a.update(lambda update: not update.load.requests)
    fleet.reset_vllm("a")


def test_a_prefix_comes_from_a_peer(fleet):
    with fleet.direct("a") as a, fleet.direct("b") as b:
        tokens, _ = a.ask(prompt(5))
        fleet.reset_vllm("a")
        again, report = b.ask(prompt(5), peer=pb.PeerHint(address=a.peer_address, blocks=6))
        assert (again, report.by_tier.peer) == (tokens, HIT)
        _, report = b.ask(prompt(6), peer=pb.PeerHint(address=a.peer_address, blocks=6))  # the hint is wrong
        assert report.cached_tokens == 0


def test_a_purge_reaches_every_tier(fleet):
    text = "the quick brown fox jumps over the lazy dog " * 4
    for scope in (["--tenant", "leaving", "--prompt", text], ["--tenant", "leaving"], ["--all"]):
        fleet.ask(text, "leaving")
        assert tiers(fleet.ask(text, "leaving"))
        fleet.admin("purge", *scope, "--yes")
        assert tiers(fleet.ask(text, "leaving", cache_mode="read_only")) == {}
    assert "equal" in fleet.admin("verify")


def test_the_off_switch_a_maximum_age_and_memory_only_hold(fleet):
    fleet.ask(prompt(7))
    fleet.admin("cache", "off", "--tenant", "acme")
    assert [tiers(fleet.ask(prompt(seed))) for seed in (7, 8, 8)] == [{}, {}, {}]
    fleet.admin("cache", "on", "--tenant", "acme")
    assert [tiers(fleet.ask(prompt(seed))) for seed in (7, 8)] == [{"device": HIT}, {}]

    def held(tenant, text):
        return fleet.admin("lookup", "--tenant", tenant, "--prompt", text, "--json")

    text = "abcdefgh" * 20
    fleet.ask(text, "private")
    fleet.ask(text, "brief")
    assert tiers(fleet.ask(text, "brief"))
    wait_for(lambda: not held("brief", text)["cached_tokens"])
    assert tiers(fleet.ask(text, "brief")) == {}
    holder = fleet.ask(text, "private").cache.worker
    fleet.reset_vllm(holder)
    assert tiers(fleet.ask(text, "private")) == {"host": 4 * BLOCK}
    with fleet.direct(holder) as direct:
        assert "disk" not in {tier for tier, count in direct.purge(owner={"owner": "private"}).items() if count}


def test_warm_and_pin_work_and_a_prefetch_to_the_device_says_that_it_cannot(fleet, tmp_path):
    text = "warm me up " * 15
    (path := tmp_path / "prompts.jsonl").write_text(json.dumps({"prompt": text}))
    assert fleet.admin("warm", path, "--tenant", "acme", "--json")["warmed"][0]["added_tokens"] == 5 * BLOCK
    assert "Pinned" in fleet.admin("pin", "--tenant", "acme", "--prompt", text)
    fleet.admin("warm", path, "--tenant", "acme", "--prefetch")
    refusal = fleet.admin("warm", path, "--tenant", "acme", "--prefetch", "device", status=1)
    assert "vLLM fills its own pool only for a request" in " ".join(refusal.split())


def test_a_drained_worker_hands_its_blocks_over_and_a_stopped_one_leaves_no_process(fleet):
    cold = fleet.ask(prompt(9))
    holder = fleet.workers[cold.cache.worker]
    fleet.admin("drain", cold.cache.worker)
    warm = fleet.ask(prompt(9))
    assert (warm.token_ids, warm.cache.cached_tokens) == (cold.token_ids, HIT)
    assert warm.cache.worker != cold.cache.worker
    processes = family(holder)
    holder.process.terminate()
    assert holder.process.wait(120) == 0 and "every pending block is written" in holder.log.read_text()
    other = fleet.workers[warm.cache.worker]
    processes += family(other)
    other.process.kill()
    assert all_gone(processes)
