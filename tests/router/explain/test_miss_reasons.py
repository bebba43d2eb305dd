import asyncio
import contextlib
import random
import string

import pytest
from grpc import StatusCode

from kvtier.core.blocks import RemovalCause
from kvtier.core.modes import CacheMode
from kvtier.core.sampling import Sampling
from kvtier.runtime.refusal import Refusal
from kvtier.v1 import worker_pb2 as pb
from kvtier_router.explain import classifier, records
from kvtier_router.fleet.watch_input import apply_report
from kvtier_router.index import removals as history
from kvtier_router.request import Chat, Request
from kvtier_router.routing.preparing import prepare
from kvtier_router.routing.request_state import RequestState
from tests.router.explain_rig import BLOCK, Rig, tenant
from tests.waiting import until


def text(seed, chars=200):
    """A character is a token."""
    return "".join(random.Random(seed).choices(string.ascii_lowercase, k=chars))


def changed(prompt, at):
    return f"{prompt[:at]}#{prompt[at + 1 :]}"


def chat(system, *turns, tools=()):
    roles = ["system", *["user", "assistant"] * len(turns)]
    messages = [{"role": role, "content": content} for role, content in zip(roles, [system, *turns], strict=False)]
    functions = [{"name": name, "description": description} for name, description in tools]
    return Chat(messages, [{"type": "function", "function": function} for function in functions])


def place(report):
    span = report.divergence
    return report.miss_reason, span.from_token, span.to_token, list(span.parts)


@pytest.fixture
async def rig():
    async with contextlib.AsyncExitStack() as stack:
        yield Rig(stack)


@pytest.fixture
async def worker(rig):
    return await rig.worker()


@pytest.fixture
async def router(rig, worker):
    router = rig.router(worker)
    await router.catch_up()
    return router


async def test_unrelated_prompts_and_longer_ones_are_new_and_a_full_hit_has_no_reason(router):
    prompts = [text(1), text(2), text(1) + text(3), chat(text(4), text(5)), chat(text(6), text(7))]
    assert await router.reasons(*prompts) == ["new_prefix"] * 5
    assert not any([(await router.ask(prompt)).HasField("miss_reason") for prompt in prompts])
    assert await router.reasons(text(8, BLOCK), text(9, BLOCK + 1)) == ["too_short", "new_prefix"]


async def test_an_earlier_answer_is_not_a_prompt_to_diverge_from(router):
    await router.ask(text(1), tokens=41)
    assert await router.reasons(text(1) + text(2)) == ["new_prefix"]
    turns = [text(3, 50)]
    for turn in range(4):
        assert await router.reasons(chat(text(4), *turns), tokens=41) == ["new_prefix"]
        turns += ["a" * 10 * turn + " edited", text(10 + turn, 50)]


@pytest.mark.parametrize("at", [0, 5, BLOCK, 100, 130])
async def test_a_prompt_that_changes_in_one_place_diverges_there_each_time(router, at):
    await router.ask(text(1, 300))
    start = at // BLOCK * BLOCK
    for number in range(6):
        report = await router.ask(text(1, 300)[:at] + str(7**number) + text(1, 300)[at:])
        assert place(report) == ("diverged", start, start + BLOCK, [])


async def test_a_timestamp_in_the_first_block_is_named_also_in_a_burst(router):
    reports = await asyncio.gather(*(router.ask(chat(f"{n}:00 {text(1)}", text(n, 40))) for n in range(2, 7)))
    diverged = ("diverged", 0, BLOCK, ["messages[0] (system)"])
    assert sorted(map(place, reports)) == [*[diverged] * 4, ("new_prefix", 0, 0, [])]
    summary = router.explainer.find(max(reports, key=lambda r: r.divergence.to_token).request_id).summary
    assert "tokens 0 to 16, in messages[0] (system)" in summary and "timestamp" in summary


async def test_the_message_or_tool_that_changed_is_named(router):
    tools, turns = [(f"tool{n}", text(n, 80)) for n in range(5)], [text(n, 120) for n in range(10, 15)]
    await router.ask(chat(text(9), *turns, tools=tools))
    other_tools = [*tools[:2], ("tool2", changed(tools[2][1], 40)), *tools[3:]]
    variants = {
        "tools[2] (tool2)": chat(text(9), *turns, tools=other_tools),
        "messages[0] (system)": chat(changed(text(9), 100), *turns, tools=tools),
        "messages[2] (assistant)": chat(text(9), turns[0], changed(turns[1], 60), *turns[2:], tools=tools),
        "messages[5] (user)": chat(text(9), *turns[:4], changed(turns[4], 80), tools=tools),
    }
    for name, variant in variants.items():
        report = await router.ask(variant)
        assert (report.miss_reason, list(report.divergence.parts)) == ("diverged", [name])


@pytest.mark.parametrize("system_chars", [96, 101, 110])
async def test_new_questions_after_a_shared_system_prompt_are_new(router, system_chars):
    questions = [chat(text(0, system_chars), text(seed, 80)) for seed in range(1, 8)]
    assert await router.reasons(*questions) == ["new_prefix"] * 7


async def test_a_system_prompt_that_ends_in_a_timestamp_always_diverges(router):
    reports = [await router.ask(chat(f"{text(0, 100)} {n}", text(n, 80))) for n in range(1, 8)]
    assert {(r.miss_reason, r.divergence.parts[0]) for r in reports[1:]} == {("diverged", "messages[0] (system)")}


async def test_a_place_where_many_plain_prompts_part_for_good_is_the_end_of_a_shared_prefix(router):
    reasons = await router.reasons(*(text(0) + text(seed, 80) for seed in range(1, 7)))
    assert reasons == ["new_prefix", *["diverged"] * 3, *["new_prefix"] * 2]


@pytest.mark.parametrize(
    ("cause", "reason"),
    [
        (RemovalCause.EVICTED, "evicted"),
        (RemovalCause.EXPIRED, "expired"),
        (RemovalCause.PURGED, "purged"),
        (RemovalCause.FAILED, "load_failed"),
    ],
)
async def test_every_router_knows_why_a_block_left(rig, router, worker, cause, reason):
    other = rig.router(worker)
    await other.catch_up()
    await router.ask(text(1))
    for asked in (other, router):
        worker.drop(cause, worker.chain[4:])
        report = await asked.ask(text(1))
        assert (report.cached_tokens, report.miss_reason) == (4 * BLOCK, reason)


async def test_a_router_that_joins_later_knows_where_cached_prompts_go_on(rig, router, worker):
    await router.reasons(text(1), text(2))
    late = rig.router(worker)
    assert place(await late.ask(changed(text(1), 100))) == ("diverged", 96, 112, [])
    assert await late.reasons(text(2) + text(3)) == ["new_prefix"]


async def test_a_block_that_goes_while_the_request_travels_has_its_cause_or_none(router, worker):
    async def evict(_):
        worker.drop(RemovalCause.EVICTED)
        await router.catch_up()

    await router.ask(text(1))
    worker.before = evict
    assert await router.reasons(text(1)) == ["evicted"]
    worker.before = lambda _: asyncio.sleep(0, worker.held.clear())
    assert await router.reasons(text(2), text(2)) == ["new_prefix", "unknown"]


async def test_blocks_of_a_restarted_worker_failed_and_those_gone_while_it_was_away_are_unknown(router, worker):
    await router.ask(text(1))
    view = router.view(worker)
    worker.restart()
    await until(lambda: router.view(worker) not in (view, None))
    assert await router.reasons(text(1), text(2)) == ["load_failed", "new_prefix"]

    await router.catch_up()
    view = router.view(worker)
    worker.drop(RemovalCause.EVICTED, worker.chain)
    worker.catalog.take_adverts()
    worker.publisher.sequence += 1  # a gap, and so a new snapshot
    worker.publisher.publish(even_if_unchanged=True)
    await until(lambda: not view.mirror.tiers_of(worker.chain[0].key))
    assert await router.reasons(text(2)) == ["unknown"]


async def test_a_holder_that_is_busy_or_draining_is_named(rig):
    workers = [await rig.worker(name) for name in "xyz"]
    router = rig.router(*workers)
    holder = (await router.ask(text(1))).worker
    for worker in workers:
        queue = [pb.RequestLoad(request_id=str(n), prefill_to=9000) for n in range(8) if worker.worker == holder]
        worker.load = pb.Load(requests=queue, speeds=pb.Speeds(prefill_token_s=1e-3))
    report = await router.ask(text(1))
    explanation = router.explainer.find(report.request_id)
    assert report.miss_reason == "routed_for_load" and f"worker {holder} held more" in explanation.summary
    chosen, _, busy = explanation.candidates
    assert (chosen.worker, chosen.chosen, chosen.predicted_ttft_ms) == (report.worker, True, 200)
    assert (busy.worker, busy.chosen, busy.match.host, busy.requests) == (holder, False, 192, 8)
    assert busy.cost_ms > busy.predicted_ttft_ms > chosen.cost_ms

    holder = (await router.ask(text(2))).worker
    workers["xyz".index(holder)].publisher.draining = True
    report = await router.ask(text(2))
    assert report.miss_reason == "routed_for_load"
    assert "could not take" in router.explainer.find(report.request_id).summary


async def test_another_model_or_generation_is_a_change_of_namespace_at_any_depth(rig):
    router = rig.router(await rig.worker(adapters={"tuned": b"t"}))
    prompts = [text(1) + text(seed) for seed in (2, 3)]
    await router.reasons(*prompts)
    assert await router.reasons(*prompts, text(4), model="tuned") == ["namespace_changed"] * 2 + ["new_prefix"]
    assert await router.reasons(*prompts, who=tenant(generation="2")) == ["namespace_changed"] * 2


async def test_a_purge_that_changes_the_generation_is_a_purge_on_every_router(rig, router, worker):
    other = rig.router(worker)
    await other.catch_up()
    prompts = [text(1) + text(seed) for seed in (2, 3)]
    await router.reasons(*prompts)
    worker.drop(RemovalCause.PURGED)
    for asked, prompt in zip((other, router), prompts, strict=True):
        asked.explainer.purged("a", tenant().salt)
        assert await asked.reasons(prompt, prompt[::-1], who=tenant(generation="2")) == ["purged", "new_prefix"]


async def test_a_purge_forgets_what_came_from_prompts(router, worker):
    prompts = [chat("", "hi", tools=[("secret", f"{text(1, 60)}{n}{text(2)}")]) for n in range(2)]
    await router.reasons(prompts[0], f"1{text(3)}")
    report = await router.ask(prompts[1])
    assert "tools[0] (secret)" in router.explainer.find(report.request_id).summary
    worker.drop(RemovalCause.PURGED)
    router.pipeline.dispatcher.forget("a")
    assert "secret" not in str(explanation := router.explainer.find(report.request_id))
    assert list(explanation.report.divergence.parts) == ["tools[0]"]
    assert await router.reasons(f"2{text(3)}", prompts[0]) == ["new_prefix", "purged"]


@pytest.mark.parametrize("other", [{"salt": "other"}, {"salt": ""}, {"salt": "own", "who": tenant("stranger")}])
async def test_a_report_is_the_same_whatever_was_sent_under_another_salt_or_tenant(router, worker, other):
    def prompts(seed):
        chats = [chat(text(seed + 1), question) for question in ("one", "two")]
        return [text(seed), changed(text(seed), 0), changed(text(seed), 100), text(seed) + text(seed + 2), *chats]

    async def reports(seed):
        told = [await router.ask(prompts(seed)[0], salt="own", cache_mode=CacheMode.READ_ONLY)]
        told += [await router.ask(prompt, salt="own") for prompt in prompts(seed)]
        return [(report.miss_reason, report.cached_tokens, report.divergence) for report in told]

    alone = await reports(10)
    await router.reasons(*prompts(20), *prompts(30), **other)
    assert await reports(20) == alone
    worker.drop(RemovalCause.EVICTED)
    assert await reports(30) == alone


async def test_only_an_operator_learns_that_the_cache_salt_changed(router):
    async def told(prompt, **options):
        report = await router.ask(prompt, **options)
        return report.miss_reason, router.explainer.find(report.request_id).report.miss_reason

    first = await router.ask(text(1), salt="one")
    assert await told(text(1), salt="two") == ("new_prefix", "namespace_changed")
    assert router.explainer.find(first.request_id).report.miss_reason == "new_prefix"
    assert await told(text(1), salt="two", who=tenant("stranger")) == ("new_prefix", "new_prefix")
    router.pipeline.dispatcher.forget("a")
    assert await told(text(1), salt="three") == ("new_prefix", "new_prefix")


async def test_a_group_shares_its_past_and_other_tenants_have_no_part_in_it(router, worker):
    await router.reasons(text(1), text(2), who=tenant("left", "group"))
    worker.drop(RemovalCause.EVICTED, worker.chain)
    prompts = [changed(text(1), 0), text(2)]
    assert await router.reasons(*prompts, who=tenant("stranger")) == ["new_prefix"] * 2
    assert await router.reasons(*prompts, who=tenant("right", "group")) == ["diverged", "evicted"]


async def test_a_cache_that_is_off_or_read_only_is_the_reason_and_leaves_no_trace(router, worker):
    for mode in (CacheMode.OFF, CacheMode.READ_ONLY):
        assert await router.reasons(text(1), text(1), cache_mode=mode) == ["disabled"] * 2
    assert await router.reasons(changed(text(1), 0)) == ["new_prefix"]
    worker.drop(RemovalCause.EVICTED)
    assert await router.reasons(changed(text(1), 0), cache_mode=CacheMode.READ_ONLY) == ["evicted"]


async def test_a_short_maximum_age_leaves_no_sketches(router):
    assert await router.reasons(f"1{text(1)}", f"2{text(1)}", who=tenant(max_age_s=600)) == ["new_prefix"] * 2


async def test_a_refused_request_is_explained_and_leaves_its_retry_new(router, worker):
    asked = []
    worker.before = lambda request: asyncio.sleep(0, asked.append(request) or StatusCode.RESOURCE_EXHAUSTED)
    with pytest.raises(Refusal):
        await router.ask(text(1))
    explanation = router.explainer.find(asked[0].request_id)
    assert explanation.summary == "The request failed with RESOURCE_EXHAUSTED before its first token."
    assert (explanation.report.request_id, explanation.prompt_tokens) == (asked[0].request_id, 200)

    gate = asyncio.Event()
    worker.before = lambda request: _held(asked, request, gate)
    retry = asyncio.create_task(router.ask(text(1)))
    await until(lambda: len(asked) == 2)
    assert router.explainer.find(asked[1].request_id).summary == "The request waits for its first token."
    gate.set()
    assert (await retry).miss_reason == "new_prefix"
    assert router.explainer.find(asked[1].request_id).report == await retry


async def test_a_request_that_overtakes_the_one_that_was_to_compute_its_prefix_is_new(router, worker):
    asked, gate = [], asyncio.Event()
    worker.before = lambda request: asyncio.sleep(0) if asked else _held(asked, request, gate)
    slow = asyncio.create_task(router.ask(text(1) + text(2)))
    await until(lambda: asked)
    assert await router.reasons(text(1) + "?") == ["new_prefix"]
    gate.set()
    assert ((await slow).cached_tokens, (await slow).miss_reason) == (192, "new_prefix")


async def _held(asked, request, gate):
    asked.append(request)
    await gate.wait()


async def test_only_the_latest_requests_are_remembered(router, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORDS", 2)
    reports = [await router.ask(text(1)) for _ in range(3)]
    assert [bool(router.explainer.find(report.request_id)) for report in reports] == [False, True, True]


async def test_nothing_is_called_new_until_a_router_has_watched_a_used_fleet_for_a_while(router, worker, monkeypatch):
    view = router.view(worker)
    view.tiers = []
    apply_report(view, pb.Update(tiers=[pb.TierStats(tier="host", evicted_blocks=1)]))
    assert await router.reasons(text(1)) == ["unknown"]
    monkeypatch.setattr(classifier, "MIN_WINDOW_S", 0)
    assert await router.reasons(text(2)) == ["new_prefix"]


async def test_a_lookup_changes_nothing_and_a_named_worker_gets_the_request(rig):
    workers = [await rig.worker(name) for name in "xyz"]
    router = rig.router(*workers)
    await router.catch_up()
    dispatcher, (group,) = router.pipeline.dispatcher, router.fleet.find("")
    request = Request("tiny", text(1), Sampling(1), [], "")
    prepared = await prepare(tenant(), request, group, CacheMode.ON)
    for name, only in (("z", "z"), ("y", f"127.0.0.1:{workers[1].port}")):
        state = RequestState(name, request, "tiny", lambda _: asyncio.sleep(0, prepared), only_worker=only)
        async with contextlib.aclosing(dispatcher.stream(state)) as responses:
            assert (await anext(responses)).cache.worker == name
    workers[1].drop(RemovalCause.EVICTED, workers[1].chain[4:])
    workers[2].publisher.draining = True
    await router.catch_up()
    found = dispatcher.lookup(prepared, *router.fleet.find(""))
    assert [(c.worker, c.match.host, c.chosen) for c in found] == [("z", 192, False), ("y", 64, True), ("x", 0, False)]
    assert dispatcher.lookup(prepared, *router.fleet.find("")) == found


@pytest.mark.parametrize("buckets", [2, 1 << 19])
async def test_every_reason_agrees_with_a_perfect_memory_however_much_is_forgotten(rig, monkeypatch, buckets):
    monkeypatch.setattr(history, "BUCKETS", buckets)
    monkeypatch.setattr(history, "_BATCH_BYTES", 100)
    worker, rng, left, reasons = await rig.worker(), random.Random(buckets), {}, []
    routers = [rig.router(worker), rig.router(worker)]
    for router in routers:
        await router.catch_up()
    for _ in range(150):
        prompt = "".join(text(rng.randrange(4), 2 * BLOCK) for _ in range(rng.randrange(1, 5))) + "?"
        report = await rng.choice(routers).ask(prompt, tenant(rng.choice("ab")))
        if report.miss_reason not in ("", "unknown"):
            truth = left.get(worker.chain[report.cached_tokens // BLOCK].key)
            assert report.miss_reason in ([truth] if truth else ["new_prefix", "diverged"])
        reasons.append(report.miss_reason)
        if rng.random() < 0.4:
            cause, start = rng.choice([RemovalCause.EVICTED, RemovalCause.EXPIRED]), rng.randrange(len(worker.chain))
            gone = {worker.chain[start].key}
            for block in sorted(worker.held.values(), key=lambda block: block.depth):
                gone |= {block.key} if block.parent in gone else set()
            worker.drop(cause, [block for block in worker.held.values() if block.key in gone])
            left |= dict.fromkeys(gone, cause.name.lower())
    assert {"evicted", "expired", "new_prefix", "diverged"} <= set(reasons)
    assert ("unknown" in reasons) == (buckets == 2)
