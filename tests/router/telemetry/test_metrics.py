import asyncio
import itertools
import logging
import math
import time
from types import SimpleNamespace

import pytest
from grpc import StatusCode

from kvtier import RequestError
from kvtier.v1 import inference_pb2 as pb
from kvtier.v1 import worker_pb2
from kvtier_router.explain.reasons import MissReason
from kvtier_router.telemetry.labels import Labels
from kvtier_router.telemetry.record import RequestRecord
from kvtier_router.telemetry.recorder import Telemetry
from kvtier_router.telemetry.settings import TelemetrySettings
from tests.router.asking import ask
from tests.router.observed import PROMPT, observed
from tests.scraping import Page
from tests.waiting import until

PARTIAL_HIT = pb.CacheReport(
    cached_tokens=12,
    by_tier={"device": 4, "disk": 8},
    miss_reason="load_failed",
    queue_ms=2,
    load_ms=30,
    prefill_ms=400,
)


@pytest.fixture
async def router(tmp_path):
    async with observed(tmp_path) as router:
        yield router


async def test_a_request_is_counted_by_tier_reason_and_stage(router):
    router.worker.report = PARTIAL_HIT
    router.worker.announce(load={"speeds": {"prefill_token_s": 0.01, "attention_pair_s": 0.001}})
    await until(lambda: router.fleet.sessions[0].view.speeds.prefill_token_s)
    await router.generate(route="search", prompt_version="v2")
    page = await router.page()
    own = {"tenant": "acme", "model": "tiny", "route": "search", "prompt_version": "v2", "cache_mode": "on"}
    assert page.by("kvtier_requests_total", "status", **own) == {"ok": 1}
    assert page.by("kvtier_hit_requests_total", "tier", **own) == {"disk": 1}
    assert page.by("kvtier_cached_tokens_total", "tier", **own) == {"device": 4, "disk": 8}
    assert page.by("kvtier_miss_requests_total", "reason", **own) == {"load_failed": 1}
    assert page.by("kvtier_miss_tokens_total", "reason", **own) == {"load_failed": 8}
    assert page.by("kvtier_mispredicted_tokens_total", "got", **own) == {"more": 12}
    assert (page.total("kvtier_prompt_tokens_total"), page.total("kvtier_generated_tokens_total")) == (21, 3)
    assert page.total("kvtier_prefill_saved_seconds_total") == pytest.approx(0.12 + 0.072)
    assert page.total("kvtier_compute_seconds_total", stage="prefill") == pytest.approx(0.09 + 0.1485)
    assert page.total("kvtier_compute_seconds_total", stage="decode") == page.total("kvtier_inter_token_seconds_sum")
    assert page.total("kvtier_stage_seconds_total", stage="load") == page.total("kvtier_load_seconds_sum") == 0.03
    assert [page.total("kvtier_prefill_seconds_bucket", le=le) for le in ("0.25", "0.5", "+Inf")] == [0, 1, 1]
    counts = [page.total(f"kvtier_{name}_seconds_count", route="") for name in ("ttft", "request", "inter_token")]
    assert counts == [1, 1, 2]
    assert {sample.labels["reason"] for sample in page.find("kvtier_miss_requests_total")} == set(MissReason)

    traffic = router.pipeline.telemetry.traffic()
    assert (traffic.requests, traffic.failed, traffic.hit_requests, traffic.prompt_tokens) == (1, 0, 1, 21)
    assert (traffic.cached_tokens["disk"], dict(traffic.miss_reasons)) == (8, {"load_failed": 1})
    assert (sum(traffic.ttft_counts), traffic.ttft_bounds_s[-1]) == (1, math.inf)


async def test_a_hit_that_the_router_expected_and_did_not_get_is_counted(router):
    gate = asyncio.Event()
    router.worker.fault = lambda request, sent: gate
    both = asyncio.gather(router.generate(), router.generate())  # the second expects the first one's blocks
    await until(lambda: len(router.worker.requests) == 2)
    assert router.pipeline.telemetry.traffic().in_flight == 2
    gate.set()
    await both
    page = await router.page()
    assert page.total("kvtier_predicted_tokens_total") == 20
    assert page.by("kvtier_mispredicted_tokens_total", "got") == {"fewer": 20}


async def test_decoding_is_shared_among_a_workers_requests(router):
    router.worker.announce(load={"requests": [{"request_id": f"elsewhere-{n}"} for n in range(3)]})
    await until(lambda: router.fleet.sessions[0].view.load())
    await router.generate()
    page = await router.page()
    decode_s = page.total("kvtier_inter_token_seconds_sum")
    assert page.total("kvtier_compute_seconds_total", stage="decode") == pytest.approx(decode_s / 4)


async def test_labels_come_from_headers_or_the_body_and_stay_text(router):
    headers, odd = {"X-Kvtier-Route": "from-header", "X-Kvtier-Prompt-Version": "v1"}, 'a"} 1 \\n 搜索'
    await router.post(headers)
    await router.post(headers, route=odd)
    page = await router.page()
    assert page.by("kvtier_answered_requests_total", "route", prompt_version="v1") == {"from-header": 1, odd: 1}


@pytest.mark.parametrize("label", ["x" * 129, "two\nlines", "\x1b[2J"])
async def test_a_bad_label_is_refused_by_name(router, label):
    response = await router.post(prompt_version=label)
    assert response.status == 400 and "prompt_version is" in await response.text()
    with pytest.raises(RequestError, match=r"route is .* at most 128 printable"):
        await router.generate(route=label)


async def test_strangers_and_unknown_models_make_no_series_and_still_get_ids(router):
    before = len((await router.page()).samples)
    ids = [(await router.post(model="nope", route="r")).headers["x-request-id"]]
    ids.append((await router.post({"x-api-key": "wrong"}, route="r")).headers["x-request-id"])
    ids.append((await router.post({"content-encoding": "br"})).headers["x-request-id"])
    with pytest.raises(RequestError) as refused:
        await router.generate(tenant="stranger", route="r")
    assert [*ids, refused.value.request_id] == [f"{router.fleet.request_prefix}{n}" for n in (1, 2, 3, 4)]
    page = await router.page()
    assert len(page.samples) == before
    assert page.by("kvtier_requests_total", "status", tenant="") == {"invalid": 2, "unauthenticated": 2}
    assert router.pipeline.telemetry.traffic().failed == 4


async def test_the_trailer_of_an_answer_has_its_id(router):
    call = router.stub.Generate(
        pb.GenerateRequest(prompt="a", max_tokens=1, seed=0), metadata=[("authorization", "Bearer key-acme")]
    )
    (response,) = [response async for response in call]
    assert (await call.trailing_metadata())["x-request-id"] == response.cache.request_id


async def test_every_way_to_end_has_its_status(tmp_path):
    async with observed(tmp_path, rules={"beta": {"requests_per_minute": 1}}) as router:
        await router.generate(tenant="beta")
        assert (await router.post({"x-api-key": "key-beta"})).status == 429
        assert (await router.post(prompt=[10**6])).status == 400
        router.worker.fault = lambda request, sent: sent == 2 and (StatusCode.INTERNAL, "not finite")
        assert "not finite" in await (await router.post(stream=True)).text()
        router.worker.fault = lambda request, sent: sent == 1 and asyncio.Event()
        async with router.client() as client:
            await anext(chunks := client.stream(PROMPT, seed=0))
            await chunks.aclose()
        page = await router.page()
    assert page.by("kvtier_requests_total", "status", tenant="beta") == {"ok": 1, "limited": 1}
    assert page.by("kvtier_requests_total", "status", tenant="acme") == {"invalid": 1, "error": 1, "cancelled": 1}
    assert (page.total("kvtier_ttft_seconds_count"), page.total("kvtier_request_seconds_count")) == (3, 1)


async def test_a_rollouts_groups_are_counted_apart(tmp_path):
    async with observed(tmp_path, rules={"acme": {"cache_percent": 50}}) as router:
        answers = [await router.post(prompt_cache_key=str(number)) for number in range(12)]
        control = [(await answer.json())["kvtier"]["rollout_group"] for answer in answers].count("control")
        page = await router.page()
    assert 0 < control < 12
    for name in ("kvtier_answered_requests_total", "kvtier_ttft_seconds_count"):
        assert page.by(name, "rollout_group", cache_mode="off") == {"control": control}
        assert page.by(name, "rollout_group", cache_mode="on") == {"treatment": 12 - control}


async def test_labels_past_the_limit_lose_no_request(tmp_path):
    async with observed(tmp_path, metrics_tenant_routes=2) as router:
        for number in range(6):
            await router.post(prompt_version=str(number))
        page = await router.page()
    assert page.by("kvtier_answered_requests_total", "prompt_version") == {"0": 1, "1": 1, "(other)": 4}


async def test_the_routers_own_requests_are_not_counted(router):
    await ask(router.pipeline)
    assert router.pipeline.telemetry.traffic().requests == 0


async def test_a_nonsensical_report_spoils_no_counter(router):
    router.worker.report = pb.CacheReport(queue_ms=math.nan, load_ms=-5, prefill_ms=math.inf)
    await router.generate()
    assert all(0 <= sample.value < math.inf for sample in (await router.page()).samples)


async def test_workers_are_reported_with_their_tiers_and_states(router):
    disk = worker_pb2.TierStats(tier="disk", capacity_blocks=8, used_blocks=6, evicted_blocks=3, failed_share=0.25)
    disk.blocks_to_encrypt = 5
    router.worker.announce(tiers=[disk, {"tier": "peer", "read_bytes": 99}], draining=True)
    await until(lambda: not router.fleet.serving)
    page = await router.page()
    names = ("capacity_blocks", "used_blocks", "evicted_blocks_total", "failed_ratio", "blocks_to_encrypt")
    assert [page.total(f"kvtier_tier_{name}", worker="0", tier="disk") for name in names] == [8, 6, 3, 0.25, 5]
    assert page.by("kvtier_tier_read_bytes_total", "tier") == {"peer": 99}
    assert page.by("kvtier_worker_state", "state") == {"draining": 1}
    assert page.total("kvtier_worker_cache_withheld") == 0
    router.fleet.sessions[0].view.purges = SimpleNamespace(is_withholding=True)
    assert (await router.page()).by("kvtier_worker_cache_withheld", "worker") == {"0": 1}
    router.fleet.sessions[0].view.heard_at = time.monotonic() - 1000
    assert (await router.page()).total("kvtier_index_age_seconds") >= 1000
    router.worker.break_watch()
    await until(lambda: not router.fleet.sessions)
    assert (await router.page()).by("kvtier_worker_state", "address", state="out") == {
        f"127.0.0.1:{router.worker.port}": 1
    }


def test_requests_that_end_during_a_scrape_leave_its_page_whole():
    telemetry, serial = Telemetry(TelemetrySettings(metrics_max_routes=5)), itertools.count()

    def end_one(tenants):
        number = next(serial)
        with telemetry.recording(RequestRecord("id", 0.0, labels=Labels(str(number % tenants), "tiny", str(number)))):
            pass

    for _ in range(5):
        end_one(tenants=1)
    lines = []
    for line in telemetry.lines(time.monotonic()):
        lines.append(line)
        end_one(tenants=3)  # which also takes places from the first
    page = Page("".join(lines))
    routes = page.by("kvtier_requests_total", "route").keys()
    assert len(routes) == 5 and {sample.labels["route"] for sample in page.find("kvtier_stage_seconds_total")} == routes
    assert len({(sample.name, *sample.labels.items()) for sample in page.samples}) == len(page.samples)


async def test_a_token_guards_the_page(tmp_path):
    (tmp_path / "token").write_text((token := "t" * 32) + "\n")
    async with observed(tmp_path, exposed=True, metrics_token_file=tmp_path / "token") as router:
        await router.post()
        for wrong in ({}, {"authorization": "Bearer key-acme"}, {"authorization": "Bearer 钥匙"}):
            assert (await router.session.get("/metrics", headers=wrong)).status == 401
        assert (
            "acme" in await (await router.session.get("/metrics", headers={"authorization": f"Bearer {token}"})).text()
        )


@pytest.mark.parametrize("public", [False, True])
async def test_with_tenants_the_page_is_open_only_if_told_to_be(tmp_path, public):
    async with observed(tmp_path, exposed=True, public_metrics=public) as router:
        await router.post(route="payroll")
        response = await router.session.get("/metrics")
        assert (response.status, "payroll" in await response.text()) == ((200, True) if public else (401, False))


@pytest.mark.parametrize(
    ("log_format", "request_log", "statuses"),
    [("json", None, ["ok", "invalid"]), ("text", None, []), ("text", "failed", ["invalid"]), ("json", "off", [])],
)
async def test_which_requests_are_logged(tmp_path, caplog, log_format, request_log, statuses):
    caplog.set_level(logging.INFO, "kvtier_router")
    async with observed(tmp_path, log_format, request_log=request_log) as router:
        await router.post()
        await router.post(max_tokens=0)
    assert [record.facts["status"] for record in caplog.records if hasattr(record, "facts")] == statuses
