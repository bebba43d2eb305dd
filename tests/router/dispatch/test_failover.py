"""A real pipeline and fleet, before mock workers that fail on cue."""

import asyncio
import socket

import pytest
from aiohttp import test_utils, web
from grpc import StatusCode

from kvtier.core.keys import unpack_tokens
from kvtier.runtime.grpc_server import DRAINING
from kvtier.runtime.refusal import Refusal
from kvtier.v1 import worker_pb2 as pb
from kvtier.v1.worker_pb2_grpc import WorkerStub
from kvtier.worker_auth.access import WorkerAccess
from kvtier_router.fleet.worker_calls import WorkerCalls
from kvtier_router.frontends.http.monitoring import metrics_route, probe_routes
from kvtier_router.pipeline import Pipeline
from kvtier_router.request import Retention
from kvtier_router.routing.policy import choose
from tests.router.asking import PROMPT, ask, ids, loads, rest, stream
from tests.router.mock_worker import MockWorker, continuation, fleet_of, serving_fleet
from tests.waiting import until

ANSWER = continuation(PROMPT, 12)
DEATH = StatusCode.UNAVAILABLE, "the worker is stopping"
FULL = StatusCode.RESOURCE_EXHAUSTED, "the worker has 8 requests"
STALLED = pb.Load(stalled_s=31)


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr("kvtier_router.dispatch.watchdog.GRACE_S", 0.05)
    monkeypatch.setattr("kvtier_router.dispatch.watchdog._TICK_S", 0.01)


def mocks(count):
    return [MockWorker() for _ in range(count)]


def fail(workers, fault, after=0, times=1):
    """Of all attempts on these workers, the first so many meet the fault after so many tokens."""
    left = [fault] * times
    for worker in workers:
        worker.fault = lambda request, sent: left.pop() if sent == after and left else None
    return left


async def held(pipeline, workers, after=3, **options):
    """A request that is stuck after so many tokens: its task, its worker, and the event that frees it."""
    left = fail(workers, gate := asyncio.Event(), after)
    task = asyncio.create_task(ask(pipeline, **options))
    await until(lambda: not left)
    (worker,) = [worker for worker in workers if worker.running]
    return task, worker, gate


async def ticks():
    """Long enough for the watchdog to do what it must not."""
    await asyncio.sleep(0.2)


@pytest.mark.parametrize("after", [0, 1, 11])
async def test_an_answer_resumes_where_it_broke_off_under_its_first_report(after):
    workers = mocks(2)
    async with serving_fleet(*workers) as fleet:
        fail(workers, DEATH, after)
        pipeline = Pipeline(fleet)
        retention = [Retention(60), Retention(60, 8), Retention(60, 400)]
        deltas = await ask(pipeline, sampling={"seed": 5}, retention=retention)
        assert ids(deltas) == continuation(PROMPT, 12, seed=5)
        first, second = sorted((request for w in workers for request in w.requests), key=lambda r: r.request_id)
        assert [len(worker.requests) for worker in workers] == [1, 1]
        assert unpack_tokens(second.token_ids) == PROMPT + ids(deltas)[:after]
        assert (second.answered_tokens, second.max_tokens) == (after, 12 - after)
        assert [item.tokens for item in second.retention] == [20, 8, 20]
        reports = {(delta.choice.cache.request_id, delta.choice.prompt_tokens) for delta in deltas}
        assert reports == {(first.request_id, 20)}
        assert (pipeline.dispatcher.failovers, loads(fleet)) == ({"died": 1}, [0, 0])


async def test_a_stop_string_that_spans_the_break_is_found_and_never_sent():
    workers = mocks(2)
    async with serving_fleet(*workers) as fleet:
        pipeline = Pipeline(fleet)
        whole = "".join(delta.text for delta in await ask(pipeline))
        fail(workers, DEATH, 6)
        deltas = await ask(pipeline, stop=[whole[4:8]])
        assert ("".join(delta.text for delta in deltas), deltas[-1].matched_stop) == (whole[:4], whole[4:8])
        assert pipeline.dispatcher.failovers == {"died": 1}


async def test_an_answer_that_breaks_off_at_the_context_limit_gets_its_last_token():
    workers = [MockWorker(context_tokens=24) for _ in range(2)]
    async with serving_fleet(*workers) as fleet:
        fail(workers, DEATH, 4)
        assert ids(await ask(Pipeline(fleet), tokens=10**6)) == ANSWER[:5]
        assert sorted(request.answered_tokens for worker in workers for request in worker.requests) == [0, 4]


@pytest.mark.parametrize(("pools", "tokens"), [((22, 26, 31), 12), ((22, 26), 7), ((22,), None)])
async def test_an_answer_moves_to_a_pool_that_holds_as_much_of_it_as_any(pools, tokens):
    first, *others = [MockWorker(device_tokens=size) for size in (512, *pools)]
    async with serving_fleet(first, *others) as fleet:
        for worker in others:
            worker.fault = lambda request, sent: None if request.answered_tokens else FULL
        first.fault = lambda request, sent: DEATH if sent == 3 else None
        asked = ask(Pipeline(fleet, wait_s=0))
        if tokens:
            assert ids(await asked) == ANSWER[:tokens]
        else:
            with pytest.raises(Refusal, match=r"broke off after 3 tokens.*room for 23 tokens"):
                await asked


@pytest.mark.parametrize(
    ("refusal", "cause"),
    [
        (FULL, "full"),
        ((StatusCode.UNAVAILABLE, "", (DRAINING,)), "draining"),
        ((StatusCode.FAILED_PRECONDITION, "another model"), "refused"),
    ],
)
async def test_workers_that_refuse_are_passed_over_and_the_request_is_not_counted_as_poison(refusal, cause):
    workers = mocks(5)
    async with serving_fleet(*workers) as fleet:
        fail(workers, refusal, times=4)
        pipeline = Pipeline(fleet)
        assert ids(await ask(pipeline)) == ANSWER
        assert ([len(worker.requests) for worker in workers], pipeline.dispatcher.failovers) == ([1] * 5, {cause: 4})


@pytest.mark.parametrize(
    ("refusal", "asked"), [((StatusCode.INVALID_ARGUMENT, "no"), 1), ((StatusCode.INTERNAL, "nan"), 1), (FULL, 8)]
)
async def test_a_bad_request_is_not_retried_and_overload_is_reported_after_a_few_workers(refusal, asked):
    workers = mocks(10)
    async with serving_fleet(*workers) as fleet:
        fail(workers, refusal, times=100)
        with pytest.raises(Refusal) as error:
            await ask(Pipeline(fleet))
        assert (error.value.code, error.value.message) == refusal
        assert (sum(len(worker.requests) for worker in workers), sum(loads(fleet))) == (asked, 0)


async def test_a_request_that_never_reached_a_worker_is_not_counted_as_poison():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        channel = WorkerAccess("token").channel(f"127.0.0.1:{deaf.getsockname()[1]}")
        async with channel, serving_fleet(MockWorker()) as fleet:
            object.__setattr__(fleet.sessions[0], "generate", WorkerCalls(WorkerStub(channel)).start)
            with pytest.raises(Refusal, match="the worker 0 is unreachable"):
                await ask(Pipeline(fleet, wait_s=0.2))


async def test_an_answer_under_way_waits_for_a_seat():
    workers, faults = mocks(2), [FULL] * 5
    async with serving_fleet(*workers) as fleet:
        for worker in workers:
            worker.fault = lambda r, sent: faults and faults.pop() if r.answered_tokens else sent == 3 and DEATH
        assert (ids(await ask(Pipeline(fleet, wait_s=60))), faults) == (ANSWER, [])


async def test_a_request_that_kills_workers_is_given_up_and_its_retries_reach_none_for_a_while(monkeypatch):
    workers = mocks(5)
    async with serving_fleet(*workers) as fleet:
        fail(workers, DEATH, times=3)
        pipeline = Pipeline(fleet)
        for seed in (1, 2):
            with pytest.raises(Refusal, match="3 workers died or hung") as error:
                await ask(pipeline, sampling={"seed": seed})
            assert (error.value.code, sum(len(worker.requests) for worker in workers)) == (StatusCode.ABORTED, 3)
        assert ids(await ask(pipeline, tenant="b")) == ANSWER
        assert len(await ask(pipeline, PROMPT[1:])) == 12
        monkeypatch.setattr("kvtier_router.dispatch.poison_requests.REMEMBER_S", 0)
        pipeline = Pipeline(fleet)
        fail(workers, DEATH, times=3)
        with pytest.raises(Refusal, match="3 workers"):
            await ask(pipeline)
        assert ids(await ask(pipeline)) == ANSWER


async def test_losses_add_up_over_a_clients_retries_until_the_request_is_answered():
    worker = MockWorker()
    async with serving_fleet(worker) as fleet:
        pipeline = Pipeline(fleet, wait_s=0)
        for codes in (["UNAVAILABLE", "UNAVAILABLE", None], ["UNAVAILABLE", "UNAVAILABLE", "ABORTED"]):
            for code in codes:
                fail([worker], code and DEATH)
                (result,) = await asyncio.gather(ask(pipeline), return_exceptions=True)
                assert result.code.name == code if code else ids(result) == ANSWER


async def test_a_request_that_was_getting_tokens_is_not_remembered_as_a_killer():
    workers = mocks(4)
    async with serving_fleet(*workers) as fleet:
        fail(workers, DEATH, after=2, times=3)
        pipeline = Pipeline(fleet)
        with pytest.raises(Refusal, match="3 workers"):
            await ask(pipeline)
        assert ids(await ask(pipeline)) == ANSWER


@pytest.mark.parametrize("after", [0, 3])
@pytest.mark.parametrize("cause", ["silent", "stalled", "draining"])
async def test_a_stream_leaves_a_worker_that_hangs_and_new_requests_avoid_it(cause, after):
    workers = mocks(2)
    async with serving_fleet(*workers) as fleet:
        pipeline = Pipeline(fleet)
        task, worker, _ = await held(pipeline, workers, after)
        if cause == "stalled":
            worker.announce(load=STALLED)
        else:
            worker.announce(draining=cause == "draining")
            worker.break_watch()
        assert (ids(await task), pipeline.dispatcher.failovers) == (ANSWER, {cause: 1})
        assert worker.worker not in {(await ask(pipeline, [number]))[0].choice.cache.worker for number in range(4)}
        await until(lambda: not worker.running)
        assert not any(loads(fleet))


async def test_a_slow_step_on_the_only_worker_fails_nothing():
    async with serving_fleet(worker := MockWorker()) as fleet:
        pipeline = Pipeline(fleet, wait_s=0)
        task, _, gate = await held(pipeline, [worker])
        worker.announce(load=STALLED)
        await until(lambda: fleet.snapshot().stalled)
        await ticks()
        assert ids(await ask(pipeline)) == ANSWER
        gate.set()
        assert (ids(await task), pipeline.dispatcher.failovers) == (ANSWER, {})


async def test_a_stalled_worker_takes_its_stream_back_from_a_full_sibling():
    workers = mocks(2)
    async with serving_fleet(*workers) as fleet:
        pipeline = Pipeline(fleet, wait_s=0)
        task, slow, gate = await held(pipeline, workers)
        (full,) = set(workers) - {slow}
        slow.fault, full.fault = lambda *_: gate, lambda *_: FULL
        slow.announce(load=STALLED)
        await until(lambda: len(full.requests) > 3)
        gate.set()
        assert ids(await task) == ANSWER


async def test_a_request_that_stalls_every_worker_stays_on_the_third():
    workers, gate = mocks(5), asyncio.Event()
    async with serving_fleet(*workers) as fleet:
        for worker in workers:
            worker.fault = lambda *_, worker=worker: worker.announce(load=STALLED) or gate
        pipeline = Pipeline(fleet)
        task = asyncio.create_task(ask(pipeline))
        await until(lambda: len(fleet.snapshot().stalled) == 3)
        await ticks()
        gate.set()
        assert (ids(await task), pipeline.dispatcher.failovers) == (ANSWER, {"stalled": 2})


@pytest.mark.parametrize("after", [0, 3])
async def test_a_broken_watch_fails_no_request_and_each_counts_once_in_the_new_session(after):
    async with serving_fleet(worker := MockWorker()) as fleet:
        pipeline = Pipeline(fleet, wait_s=60)
        running, _, gate = await held(pipeline, [worker], after)
        old = fleet.sessions[0].view
        worker.break_watch()
        await until(lambda: not fleet.sessions)
        arriving = asyncio.create_task(ask(pipeline))
        with pytest.raises(Refusal, match="'other' is unknown"):
            await ask(pipeline, model="other")
        await ticks()
        worker.watchable = True
        assert ids(await arriving) == ANSWER
        reported = [{"request_id": worker.requests[0].request_id}, {"request_id": "another router's"}]
        worker.announce(load={"requests": reported}, incidents={"seen": 1})
        await until(lambda: fleet.sessions[0].view.incidents)
        assert (loads(fleet), old.load()) == ([2], [])
        gate.set()
        assert (ids(await running), loads(fleet), len(worker.requests)) == (ANSWER, [1], 2)


async def test_a_long_prompt_waits_for_the_only_pool_that_holds_it():
    large, small = MockWorker(), MockWorker(device_tokens=8)
    async with serving_fleet(large, small) as fleet:
        large.break_watch()
        await until(lambda: len(fleet.sessions) == 1)
        task = asyncio.create_task(ask(Pipeline(fleet, wait_s=60)))
        await ticks()
        large.watchable = True
        assert (ids(await task), small.requests) == (ANSWER, [])


async def test_the_wait_for_a_worker_is_bounded_and_only_for_one_that_was_there(monkeypatch):
    worker = await MockWorker().start()
    worker.watchable = False
    async with fleet_of(worker) as fleet:
        with pytest.raises(Refusal, match="no worker is serving"):
            await ask(Pipeline(fleet, wait_s=3600))
        worker.watchable = True
        await until(lambda: fleet.sessions)
        worker.break_watch()
        await until(lambda: not fleet.sessions)
        with pytest.raises(Refusal, match=r"no worker of the model 'tiny'.*Watch stream ended"):
            await ask(Pipeline(fleet, wait_s=0.05))
        worker.watchable = True
        await until(lambda: fleet.sessions)
        monkeypatch.setattr("kvtier_router.fleet.snapshot.REMEMBER_S", 0.01)
        worker.break_watch()
        await until(lambda: not fleet.snapshot().groups)


async def test_a_draining_worker_finishes_its_stream_takes_no_other_and_is_a_source():
    workers, offered = mocks(2), []
    async with serving_fleet(*workers) as fleet:
        pipeline = Pipeline(fleet, policy=lambda *given: offered.append(given[-1]) or choose(*given))
        task, worker, gate = await held(pipeline, workers)
        worker.announce(draining=True)
        await until(lambda: fleet.serving == 1)
        assert worker.worker not in {(await ask(pipeline, [number]))[0].choice.cache.worker for number in range(3)}
        assert [[view.name for view in sources] for sources in offered] == [[], *[[worker.worker]] * 3]
        await ticks()
        gate.set()
        assert (ids(await task), pipeline.dispatcher.failovers) == (ANSWER, {})


async def test_a_stream_that_a_rolling_update_cuts_again_and_again_is_not_counted_as_poison():
    workers, cut = mocks(5), asyncio.Event()
    async with serving_fleet(*workers) as fleet:
        pipeline = Pipeline(fleet)
        for worker in workers:
            worker.fault = lambda request, sent: len(workers) > 1 and sent == 2 and cut
        task = asyncio.create_task(ask(pipeline))
        for left in (4, 3, 2, 1):
            (worker,) = await until(lambda: [worker for worker in workers if worker.running])
            worker.announce(draining=True)
            await until(lambda left=left: fleet.serving == left)
            workers.remove(worker)
            await worker.server.stop(None)
        assert (ids(await task), pipeline.dispatcher.failovers) == (ANSWER, {"draining": 4})


async def test_metrics_show_failovers_load_and_blocks_and_readiness_leaves_out_a_draining_worker():
    workers = mocks(4)
    workers[0].snapshot = [b"a" * 32]
    async with serving_fleet(*workers) as fleet:
        pipeline, app = Pipeline(fleet), web.Application()
        app.add_routes([*probe_routes(fleet, 4), metrics_route(fleet, pipeline.dispatcher)])
        fail(workers, DEATH, times=3)
        await asyncio.gather(ask(pipeline, [1]), return_exceptions=True)
        task, worker, gate = await held(pipeline, workers)
        async with test_utils.TestClient(test_utils.TestServer(app)) as client:
            assert (await client.get("/readyz")).status == 200
            worker.announce(draining=True)
            await until(lambda: fleet.serving == 3)
            assert (await client.get("/readyz")).status == 503
            assert set((await (await client.get("/metrics")).text()).splitlines()) >= {
                'kvtier_failovers_total{cause="died"} 2.0',
                'kvtier_failovers_total{cause="silent"} 0.0',
                "kvtier_aborted_requests_total 1.0",
                f'kvtier_worker_requests{{worker="{worker.worker}"}} 1.0',
                'kvtier_worker_indexed_blocks{worker="0"} 1.0',
                f'kvtier_index_repairs_total{{address="127.0.0.1:{worker.port}"}} 0.0',
            }
        gate.set()
        await task


async def test_a_client_that_leaves_after_a_failover_ends_the_work():
    workers, gate = mocks(2), asyncio.Event()
    async with serving_fleet(*workers) as fleet:
        for worker in workers:
            worker.fault = lambda request, sent: gate if request.answered_tokens else sent == 3 and DEATH
        task = asyncio.create_task(rest(stream(Pipeline(fleet))))
        await until(lambda: all(worker.requests for worker in workers))
        task.cancel()
        await until(lambda: task.cancelled() and not any(worker.running for worker in workers))
        assert (loads(fleet), [len(worker.requests) for worker in workers]) == ([0, 0], [1, 1])


async def test_a_request_that_stalls_two_workers_in_turn_comes_to_rest():
    workers, gate = mocks(2), asyncio.Event()
    async with serving_fleet(*workers) as fleet:

        def stall(worker):
            """The other's long step has ended meanwhile."""
            for other in workers:
                other.announce(load=STALLED if other is worker else pb.Load())
            return gate

        for worker in workers:
            worker.fault = lambda *_, worker=worker: None if gate.is_set() else stall(worker)
        pipeline = Pipeline(fleet)
        task = asyncio.create_task(ask(pipeline))
        await until(lambda: pipeline.dispatcher.failovers["stalled"] >= 2)
        for _ in range(5):
            await ticks()
        gate.set()
        assert (ids(await task), pipeline.dispatcher.failovers) == (ANSWER, {"stalled": 2})
