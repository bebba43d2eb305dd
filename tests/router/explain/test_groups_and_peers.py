import contextlib
import time

import pytest

from kvtier.core.blocks import RemovalCause
from kvtier.core.groups import STATE, Group
from kvtier.v1 import worker_pb2 as pb
from kvtier_router.admin.reports import _worker_status
from kvtier_router.request import Retention
from kvtier_router.telemetry.fleet_metrics import fleet_lines
from tests.router.explain.test_miss_reasons import changed, place, text
from tests.router.explain_rig import BLOCK, Rig

SHARED = text(0, 10 * BLOCK)
BUSY = pb.Load(
    speeds=pb.Speeds(prefill_token_s=1e-3, step_s=1),
    requests=[pb.RequestLoad(request_id=f"other-{number}", prefill_to=9000) for number in range(8)],
)


@pytest.fixture
async def rig():
    async with contextlib.AsyncExitStack() as stack:
        yield Rig(stack)


@pytest.fixture(params=[(STATE, STATE), (Group("window", 3),)], ids=["states", "a window"])
def groups(request):
    return request.param


@pytest.fixture
async def worker(rig, groups):
    return await rig.worker(groups=groups)


@pytest.fixture
async def router(rig, worker):
    return rig.router(worker)


async def test_a_prefixs_second_use_lacks_a_snapshot_and_its_third_hits(router):
    reports = [await router.ask(SHARED + text(seed)) for seed in (1, 2, 3)]
    assert [report.cached_tokens for report in reports] == [0, 0, len(SHARED)]
    assert reports[1].miss_reason == "no_snapshot" != reports[2].miss_reason
    explanation = router.explainer.find(reports[1].request_id)
    assert "the KV of the next 160 tokens was cached" in explanation.summary and "cache_control" in explanation.summary
    assert [(each.match.host, each.unusable_tokens) for each in explanation.candidates] == [(0, 160)]


async def test_a_breakpoint_makes_the_second_use_hit(router):
    await router.ask(SHARED + text(1), retention=[Retention(300, len(SHARED))])
    assert (await router.ask(SHARED + text(2))).cached_tokens == len(SHARED)


async def test_a_conversation_that_grows_is_new_to_any_router_and_a_repeat_has_no_reason(rig, router, worker):
    assert await router.reasons(text(1), text(1), text(1) + text(2)) == ["new_prefix", "", "new_prefix"]
    assert await rig.router(worker).reasons(text(1) + text(2) + text(3)) == ["new_prefix"]


async def test_a_prompt_that_keeps_changing_in_one_place_diverges_there_once_it_has_a_snapshot(router):
    reports = [await router.ask(f"{SHARED}{number}{text(1)}") for number in range(3)]
    assert [place(report)[:2] for report in reports[1:]] == [("no_snapshot", 0), ("diverged", len(SHARED))]


@pytest.mark.parametrize("on_the_way", [False, True])
@pytest.mark.parametrize(
    ("cause", "reason"), [(RemovalCause.EVICTED, "no_snapshot"), (RemovalCause.EXPIRED, "expired")]
)
async def test_a_snapshot_that_has_left_says_why(router, worker, cause, reason, on_the_way):
    await router.ask(text(1), tokens=41)

    async def drop(_=None):
        worker.drop(cause, worker.leaves[-1:])
        await router.catch_up()

    if on_the_way:
        worker.before = drop
    else:
        await drop()
    report = await router.ask(text(1) + "a" * 40 + text(2))
    assert (report.cached_tokens, report.miss_reason) == (0, reason)
    assert ("evicted" in router.explainer.find(report.request_id).summary) == (cause == RemovalCause.EVICTED)


async def test_a_tail_that_was_evicted_with_its_snapshot_is_reported_as_evicted(router, worker):
    await router.ask(text(1))
    worker.drop(RemovalCause.EVICTED, worker.chain[6:] + worker.leaves)
    assert await router.reasons(text(1)) == ["evicted"]


async def test_only_a_busy_worker_that_could_resume_counts_as_passed_over_for_load(rig, worker, groups):
    other = await rig.worker("other", groups=groups)
    await rig.router(worker).ask(SHARED + text(1))
    await rig.router(worker).ask(text(9))
    worker.load, router = BUSY, rig.router(worker, other)
    reports = [await router.ask(prompt) for prompt in (text(9), SHARED + text(2), SHARED + text(3))]
    assert [report.miss_reason for report in reports[:2]] == ["routed_for_load", "no_snapshot"]
    assert (reports[2].worker, reports[2].cached_tokens) == ("other", len(SHARED))


async def test_reasons_hold_for_hits_that_end_inside_a_block(rig):
    worker = await rig.worker()
    router = rig.router(worker)
    await router.ask(text(1, 300))
    worker.tail_tokens = 5
    assert place(await router.ask(changed(text(1, 300), 101))) == ("diverged", 96, 112, [])
    assert await router.reasons(text(1, 300) + text(2), text(1, 300), text(1, 10)) == ["new_prefix", "", ""]


async def test_hints_that_bring_nothing_stop_and_are_shown_and_tried_again(rig):
    holder, idle = await rig.worker("holder", peer_port=7000), await rig.worker("idle", peer_port=7001)
    prompts = [text(seed) for seed in range(6)]
    await rig.router(holder).reasons(*prompts)
    holder.load, router = BUSY, rig.router(holder, idle)
    reports = [await router.ask(prompt) for prompt in prompts[:4]]
    assert [request.peer.address for request in idle.requests] == [*["127.0.0.1:7000"] * 3, ""]
    assert [request.expected_cached_tokens for request in idle.requests] == [192, 192, 192, 0]
    assert "fetches from it keep failing" in router.explainer.find(reports[3].request_id).summary
    statuses = [_worker_status(connection, router.fleet.snapshot()) for connection in router.fleet.connections]
    assert [list(status.failing_peers) for status in statuses] == [[], ["holder"]]
    page = "".join(fleet_lines(router.fleet, router.pipeline.dispatcher, time.monotonic()))
    assert 'kvtier_worker_failing_peers{worker="idle"} 1' in page

    router.view(holder).chosen_at = time.monotonic() + 6  # the pause is over
    await router.ask(prompts[4])
    assert idle.requests[-1].peer.address == "127.0.0.1:7000"
    await router.ask(prompts[5])
    assert not idle.requests[-1].HasField("peer")
