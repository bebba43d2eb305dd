"""From a request to its tokens: group → block keys → index → cheapest worker, and again if that worker fails it."""

import asyncio
import itertools
import logging
import time
from collections import Counter
from collections.abc import AsyncGenerator, Sequence

from grpc import StatusCode
from msgspec import Struct

from kvtier.core.blocks import Owner
from kvtier.core.errors import quoted
from kvtier.core.keys import Key
from kvtier.core.modes import CacheMode
from kvtier.fairness.tenant_cache import Epochs
from kvtier.runtime.refusal import Refusal, invalid
from kvtier.v1 import admin_pb2 as admin
from kvtier.v1 import inference_pb2 as inference
from kvtier.v1 import worker_pb2 as pb
from kvtier_router.dispatch.attempt import Attempt
from kvtier_router.dispatch.poison_requests import REMEMBER_S, PoisonRequests
from kvtier_router.dispatch.watchdog import AttemptWatchdog, would_hang_the_last
from kvtier_router.explain.candidates import candidates_of, unavailable
from kvtier_router.explain.explainer import Explainer
from kvtier_router.explain.miss_trace import MissTrace
from kvtier_router.fleet.connection import ServedModel
from kvtier_router.fleet.fleet import Fleet
from kvtier_router.fleet.snapshot import FleetSnapshot, WorkerGroup, ranked
from kvtier_router.fleet.view import WorkerView
from kvtier_router.fleet.worker_calls import QueuedToken
from kvtier_router.routing.policy import Choice, Choose, choose
from kvtier_router.routing.request_state import (
    MAX_LOST_WORKERS,
    WORKER_GONE,
    FailoverCause,
    Failure,
    PreparedRequest,
    RequestState,
)
from kvtier_router.routing.tails import tail_key, with_peer_tail
from kvtier_router.text.key_cache import KeyCache

log = logging.getLogger(__name__)

_MAX_SKIPPED = 8  # workers asked in a row, so that an overloaded fleet is not also flooded with refusals
_MIN_PAUSE_S, _MAX_PAUSE_S = 0.02, 0.5
_SLICE_TOKENS = 32  # of a slow client's backlog are passed on at once; then other requests may run


class GeneratedToken(Struct, gc=False):
    token_id: int
    cache: inference.CacheReport  # of the worker that gave the first token
    more: bool  # the next one is here already
    finish_reason: inference.FinishReason = inference.FINISH_REASON_UNSPECIFIED
    logprobs: inference.TokenLogprobs | None = None
    prompt_logprobs: Sequence[inference.TokenLogprobs] = ()  # with the first token: for all of the prompt's but one


class Dispatcher:
    """Routes requests and fails them over. A request that no worker can take waits for up to `wait_s`."""

    def __init__(self, fleet: Fleet, wait_s: float, policy: Choose = choose) -> None:
        self._policy = policy
        self._fleet = fleet
        self._wait_s = wait_s
        self._keys = KeyCache()
        self._serial = itertools.count(1)
        self._watchdog = AttemptWatchdog(fleet, lambda name, now: self.poison_requests.add_loss(name, now))
        self.epochs = Epochs()
        self.explainer = Explainer(fleet.index, self._keys)
        self.poison_requests = PoisonRequests()
        self.failovers: Counter[FailoverCause] = Counter()
        self.aborted = 0

    def new_request_id(self) -> str:
        return f"{self._fleet.request_prefix}{next(self._serial)}"

    def forget(self, owner: str | None) -> None:
        """Drop what has been kept of the prompts of one owner, or of all. Requests under way then keep nothing."""
        self.epochs.end(owner)
        self._keys.forget(owner)
        self.explainer.forget(owner)

    def lookup(self, prepared: PreparedRequest, group: WorkerGroup) -> list[admin.Candidate]:
        """Every worker of the group, longest match first. It changes nothing."""
        size, workers = prepared.model.block_size, group.ready or group.stalled
        keys = prepared.block_keys()[: prepared.reusable_blocks]
        needed = min(prepared.prompt_tokens, group.device_tokens)
        workers = [view for view in workers if view.device_tokens >= needed]
        others = [view for view in group.views if view not in workers]
        matches = self._fleet.index.match([view.mirror for view in others], keys)
        candidates = [unavailable(view, match, size) for view, match in zip(others, matches, strict=True)]
        if workers:
            choice = self._choose(prepared, workers, keys, prepared.prompt_tokens, others)
            candidates = candidates_of(choice, sorted(choice.options)) + candidates
        return [candidate.message() for candidate in sorted(candidates, key=lambda item: -item.held_tokens)]

    async def stream(self, state: RequestState) -> AsyncGenerator[GeneratedToken, None]:
        """Close the generator at the last token, or before: that cancels the work and frees its load."""
        prepared_by_model: dict[ServedModel, PreparedRequest] = {}
        with self.explainer.tracing(state) as trace:
            while True:
                while not (attempt := await self._try_start(state, trace, prepared_by_model)):
                    await self._pause(state)
                self._watchdog.add(attempt)
                call, queued = attempt.call, attempt.call.tokens
                try:
                    while queued or not call.error:
                        if not queued:
                            await call.wait()
                            continue
                        arrived = queued.popleft()
                        if not attempt.answered:
                            await self._on_first_token(attempt, trace, arrived)
                        if isinstance(arrived, int):
                            token = GeneratedToken(arrived, state.report, bool(queued))
                        else:
                            logprobs = arrived.logprobs if arrived.HasField("logprobs") else None
                            reason = arrived.finish_reason
                            token = GeneratedToken(arrived.token_id, state.report, bool(queued), reason, logprobs)
                            if state.scores_prompt:
                                token.prompt_logprobs = arrived.prompt_logprobs
                        state.answer.append(token.token_id)
                        yield token
                        if token.more and not len(state.answer) % _SLICE_TOKENS:
                            await asyncio.sleep(0)
                    failure = attempt.failure(call.error)
                except (asyncio.CancelledError, GeneratorExit):
                    self._watchdog.suspect(attempt)
                    raise
                finally:
                    self._watchdog.remove(attempt)
                    attempt.end()
                self._record_failure(attempt, failure)

    async def _on_first_token(self, attempt: Attempt, trace: MissTrace, arrived: QueuedToken) -> None:
        response = pb.WorkerGenerateResponse() if isinstance(arrived, int) else arrived
        attempt.on_first_token(response)
        if not attempt.state.answer:
            attempt.state.report = response.cache
            await trace.answered(response.cache, response.unusable_tokens)

    async def _try_start(
        self, state: RequestState, trace: MissTrace, prepared_by_model: dict[ServedModel, PreparedRequest]
    ) -> Attempt | None:
        if len(state.skipped) >= _MAX_SKIPPED:
            return None
        snapshot = self._watchdog.snapshot()
        groups = ranked(state.groups(snapshot), state.request)
        if state.preferred_worker and not state.attempts:
            groups = sorted(groups, key=lambda group: state.preferred_worker not in group.ready)
        spared = []
        for group in groups:
            if not (group.ready or group.stalled):
                break
            if group.model not in prepared_by_model:
                prepared = prepared_by_model[group.model] = await state.prepare(group)
                if problem := state.request.sampling.fit_problem(group.model.vocab_size, prepared.prompt_tokens):
                    raise invalid(problem)
                earlier = self.poison_requests.lost_workers(prepared, time.monotonic())
                state.lost_workers = max(state.lost_workers, earlier)
                self._abort_if_poison(state)
                return await self._try_start(state, trace, prepared_by_model)  # the fleet may have changed meanwhile
            state.prepared = prepared_by_model[group.model]
            if would_hang_the_last(state, group, snapshot, state.lost_workers):
                spared.append(group)
            elif workers := state.eligible_workers(group, snapshot):
                return self._send(state, trace, snapshot, group, workers)
        if spared and len(spared) == sum(1 for group in groups if group.ready):  # else another is only full
            raise self._abort(state)
        return None

    def _send(
        self,
        state: RequestState,
        trace: MissTrace,
        snapshot: FleetSnapshot,
        group: WorkerGroup,
        workers: list[WorkerView],
    ) -> Attempt:
        prepared, packed, keys, sources = state.prepared, state.packed_tokens(), [], []
        block_size, lookahead = prepared.model.block_size, prepared.model.lookahead_tokens
        if prepared.cache_mode != CacheMode.OFF:
            keys = self._keys.block_keys(
                prepared.partition, prepared.root, packed, block_size, lookahead, prepared.placed_images
            )
        if len(siblings := group.views) > len(workers):
            others = {*workers, *(view for view, cause in state.skipped.items() if cause in WORKER_GONE)}
            sources = [view for view in siblings if view not in others]
        readable = [] if state.scores_prompt else keys
        reads = prepared.cache_mode != CacheMode.OFF and not state.scores_prompt
        extras = prepared.key_extras()
        tail = tail_key(prepared.root, keys, packed, block_size, extras) if reads else None
        choice = self._choose(prepared, workers, [*readable, tail] if tail else readable, state.tokens, sources)
        if choice.peer:
            choice = with_peer_tail(choice, [*workers, *sources], keys, packed, block_size, extras, lookahead)
        state.choice = choice
        owner = Owner(prepared.tenant.owner, prepared.tenant.generation)
        state.is_barred = self._fleet.purges.bars(choice.worker.purges, owner, state.purge_position)
        if not state.answer:
            trace.routed(snapshot, group, readable)
        state.attempts += 1  # a worker may still have an earlier one
        address = snapshot.addresses[choice.worker]
        if choice.worker in group.ready:  # it has recovered, so another hang is another loss
            state.hung.discard(address)
        request_id = state.request_id if state.attempts == 1 else f"{state.request_id}.{state.attempts}"
        call = snapshot.sessions[address].generate(state.worker_request(request_id, packed, choice))
        if state.failure:
            self.failovers[state.failure.cause] += 1
        writes = prepared.cache_mode == CacheMode.ON and not state.is_barred
        return Attempt(state, address, request_id, call, choice, keys if writes else [])

    def _choose(
        self,
        prepared: PreparedRequest,
        workers: list[WorkerView],
        keys: list[Key],
        tokens: int,
        sources: list[WorkerView],
    ) -> Choice:
        hint = prepared.request.routing_hint and f"{prepared.tenant.owner}/{prepared.request.routing_hint}"
        return self._policy(self._fleet.index, workers, keys, tokens, prepared.model.block_size, hint, sources)

    def _record_failure(self, attempt: Attempt, failure: Failure) -> None:
        state, hung = attempt.state, failure.cause in (FailoverCause.SILENT, FailoverCause.STALLED)
        lost = failure.cause == FailoverCause.DIED or (hung and attempt.address not in state.hung)
        state.failure = failure
        if attempt.answered or lost or hung:
            state.skipped, state.waited_s = {}, 0.0
        if hung:  # it is not skipped, since it may have to take the request back
            state.hung.add(attempt.address)
        else:
            state.skipped[attempt.view] = failure.cause
        if failure.cause == FailoverCause.DIED:
            state.dead.add(attempt.view)
        if lost:
            state.lost_workers += 1
            if not attempt.answered or failure.cause == FailoverCause.STALLED:  # else it is likelier a bystander
                self.poison_requests.record(state.prepared, state.lost_workers, time.monotonic())
            if state.lost_workers >= MAX_LOST_WORKERS:
                log.warning("gave up a request of the tenant %s: %s", state.prepared.tenant.id, failure.message)
            self._abort_if_poison(state)

    def _abort_if_poison(self, state: RequestState) -> None:
        if state.lost_workers >= MAX_LOST_WORKERS:
            raise self._abort(state)

    def _abort(self, state: RequestState) -> Refusal:
        self.aborted += 1
        return Refusal(
            StatusCode.ABORTED,
            f"{state.lost_workers} workers died or hung while they had this request, so it goes to no other; "
            f"change it, or send it again after {REMEMBER_S:.0f} s",
        )

    async def _pause(self, state: RequestState) -> None:
        """Wait before trying again, or refuse. Overload is refused at once, unless a worker had taken the request."""
        failure = state.failure
        full = failure and failure.cause == FailoverCause.FULL
        if state.waited_s >= self._wait_s or (full and not (state.answer or state.lost_workers)):
            if failure and full:
                raise Refusal(StatusCode.RESOURCE_EXHAUSTED, failure.message)
            raise Refusal(StatusCode.UNAVAILABLE, f"{self._why_no_worker(state)}; try again")
        pause_s = min(max(state.waited_s, _MIN_PAUSE_S), _MAX_PAUSE_S)
        state.waited_s += pause_s
        state.skipped = {}
        await asyncio.sleep(pause_s)

    def _why_no_worker(self, state: RequestState) -> str:
        cause = state.failure.message if state.failure else self._fleet.problems()
        if state.answer:
            return (
                f"the answer broke off after {len(state.answer)} tokens ({cause}), and no worker with the same "
                f"weights and room for {state.tokens} tokens can continue it"
            )
        if state.only_worker:
            return f"the worker {quoted(state.only_worker)} cannot take the request ({cause})"
        return f"no worker of the model {quoted(state.model_name)} can take the request ({cause})"
