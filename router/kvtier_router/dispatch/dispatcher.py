"""From a request to its tokens: group → block keys → index → cheapest worker, and again if that worker fails it."""

import asyncio
import itertools
import logging
import time
from collections import Counter
from collections.abc import AsyncGenerator

from grpc import StatusCode
from msgspec import Struct

from kvtier.core.errors import quoted
from kvtier.core.keys import Key, block_keys, reusable_blocks
from kvtier.core.modes import CacheMode
from kvtier.runtime.refusal import Refusal
from kvtier.v1 import admin_pb2 as admin
from kvtier.v1 import inference_pb2 as inference
from kvtier.v1 import worker_pb2 as pb
from kvtier_router.dispatch.attempt import Attempt
from kvtier_router.dispatch.poison_requests import REMEMBER_S, PoisonRequests
from kvtier_router.dispatch.watchdog import AttemptWatchdog
from kvtier_router.explain.candidates import unavailable, weighed
from kvtier_router.explain.explainer import Explainer
from kvtier_router.explain.miss_trace import MissTrace
from kvtier_router.fleet.connection import ServedModel
from kvtier_router.fleet.fleet import Fleet
from kvtier_router.fleet.roster import Group, Roster, ranked
from kvtier_router.fleet.view import WorkerView
from kvtier_router.routing.policy import Choice, Choose, choose
from kvtier_router.routing.request_state import MAX_LOSSES, FailoverCause, Failure, PreparedRequest, RequestState
from kvtier_router.text.key_cache import KeyCache

log = logging.getLogger(__name__)

_MAX_PASSED = 8  # workers asked in a row, so that an overloaded fleet is not also flooded with refusals
_MIN_PAUSE_S, _MAX_PAUSE_S = 0.02, 0.5
_TURN_TOKENS = 32  # of a slow client's backlog; then other requests get a turn


class Token(Struct, gc=False):
    token_id: int
    cache: inference.CacheReport  # of the worker that gave the first token
    more: bool  # the next one is here already
    finish_reason: inference.FinishReason = inference.FINISH_REASON_UNSPECIFIED
    logprobs: inference.TokenLogprobs | None = None


class Dispatcher:
    """A request that no worker can take waits for up to `wait_s`."""

    def __init__(self, fleet: Fleet, wait_s: float, policy: Choose = choose) -> None:
        self._policy = policy
        self._fleet = fleet
        self._wait_s = wait_s
        self._keys = KeyCache()
        self._serial = itertools.count(1)
        self._watchdog = AttemptWatchdog(fleet)
        self.explainer = Explainer(fleet.index, self._keys)
        self.suspects = PoisonRequests()
        self.failovers: Counter[FailoverCause] = Counter()
        self.aborted = 0

    def new_request_id(self) -> str:
        return f"{self._fleet.request_prefix}{next(self._serial)}"

    def forget(self, owner: str | None) -> None:
        """Drop what has been kept of the prompts of one owner, or of all."""
        self._keys.forget(owner)
        self.explainer.forget(owner)

    def lookup(self, job: PreparedRequest, group: Group) -> list[admin.Candidate]:
        """Every worker of the group, longest match first. It changes nothing."""
        size, workers = job.model.block_size, group.ready or group.stalled
        keys = block_keys(job.root, job.packed_tokens, size)[: reusable_blocks(job.prompt_tokens, size)]
        needed = min(job.prompt_tokens, group.device_tokens)
        workers = [view for view in workers if view.device_tokens >= needed]
        others = [view for view in group.views if view not in workers]
        matches = self._fleet.index.match([view.mirror for view in others], keys)
        candidates = [unavailable(view, match, size) for view, match in zip(others, matches, strict=True)]
        if workers:
            choice = self._choose(job, workers, keys, job.prompt_tokens, others)
            candidates = weighed(choice, sorted(choice.options)) + candidates
        return [candidate.message() for candidate in sorted(candidates, key=lambda item: -item.held_tokens)]

    async def stream(self, course: RequestState) -> AsyncGenerator[Token, None]:
        """Close the generator at the last token, or before: that cancels the work and frees its load."""
        jobs: dict[ServedModel, PreparedRequest] = {}
        with self.explainer.following(course) as case:
            while True:
                while not (attempt := await self._place(course, case, jobs)):
                    await self._pause(course)
                self._watchdog.add(attempt)
                call, queued = attempt.call, attempt.call.tokens
                try:
                    while queued or not call.broken:
                        if not queued:
                            await call.wait()
                            continue
                        arrived = queued.popleft()
                        if not attempt.answered:
                            await self._note_first(attempt, case, arrived)
                        if isinstance(arrived, int):
                            token = Token(arrived, course.report, bool(queued))
                        else:
                            logprobs = arrived.logprobs if arrived.HasField("logprobs") else None
                            token = Token(
                                arrived.token_id, course.report, bool(queued), arrived.finish_reason, logprobs
                            )
                        course.answer.append(token.token_id)
                        yield token
                        if token.more and not len(course.answer) % _TURN_TOKENS:
                            await asyncio.sleep(0)
                    failure = attempt.failure(call.broken)
                finally:
                    self._watchdog.remove(attempt)
                    attempt.end()
                self._note(attempt, failure)

    async def _note_first(self, attempt: Attempt, case: MissTrace, arrived: int | pb.WorkerGenerateResponse) -> None:
        response = pb.WorkerGenerateResponse() if isinstance(arrived, int) else arrived
        attempt.note_first(response)
        if not attempt.course.answer:
            attempt.course.report = response.cache
            await case.answered(response.cache)

    async def _place(
        self, course: RequestState, case: MissTrace, jobs: dict[ServedModel, PreparedRequest]
    ) -> Attempt | None:
        if len(course.passed) >= _MAX_PASSED:
            return None
        roster = self._watchdog.roster()
        for group in ranked(course.groups(roster), course.request):
            if not (group.ready or group.stalled):
                break
            if group.model not in jobs:
                job = jobs[group.model] = await course.prepare(group)
                course.losses = max(course.losses, self.suspects.losses(job, time.monotonic()))
                self._check_losses(course)
                return await self._place(course, case, jobs)  # the fleet may have changed meanwhile
            course.job = jobs[group.model]
            if workers := course.able(group, roster):
                return self._send(course, case, roster, group, workers)
        return None

    def _send(
        self, course: RequestState, case: MissTrace, roster: Roster, group: Group, workers: list[WorkerView]
    ) -> Attempt:
        job, packed, keys, sources = course.job, course.packed_tokens(), [], []
        block_size = job.model.block_size
        if job.cache_mode != CacheMode.OFF:
            keys = self._keys.block_keys(job.owner, job.root, packed, block_size)
        if len(siblings := group.views) > len(workers):
            others = {
                *workers,
                *(
                    view
                    for view, cause in course.passed.items()
                    if cause in (FailoverCause.DIED, FailoverCause.REFUSED)
                ),
            }
            sources = [view for view in siblings if view not in others]
        choice = course.choice = self._choose(job, workers, keys, course.tokens, sources)
        if not course.answer:
            case.routed(roster, group, keys)
        course.attempts += 1  # a worker may still have an earlier one
        address = roster.addresses[choice.worker]
        if choice.worker in group.ready:  # it has recovered, so another hang is another loss
            course.hung.discard(address)
        request_id = course.request_id if course.attempts == 1 else f"{course.request_id}.{course.attempts}"
        call = roster.sessions[address].generate(course.worker_request(request_id, packed, choice))
        if course.failure:
            self.failovers[course.failure.cause] += 1
        return Attempt(course, address, request_id, call, choice, keys if job.cache_mode == CacheMode.ON else [])

    def _choose(
        self, job: PreparedRequest, workers: list[WorkerView], keys: list[Key], tokens: int, sources: list[WorkerView]
    ) -> Choice:
        hint = job.request.routing_hint and f"{job.tenant.owner}/{job.request.routing_hint}"
        return self._policy(self._fleet.index, workers, keys, tokens, job.model.block_size, hint, sources)

    def _note(self, attempt: Attempt, failure: Failure) -> None:
        course, hung = attempt.course, failure.cause in (FailoverCause.SILENT, FailoverCause.STALLED)
        lost = failure.cause == FailoverCause.DIED or (hung and attempt.address not in course.hung)
        course.failure = failure
        if attempt.answered or lost or hung:
            course.passed, course.waited_s = {}, 0.0
        if hung:  # it is not passed over, for it may have to take the request back
            course.hung.add(attempt.address)
        else:
            course.passed[attempt.view] = failure.cause
        if lost:
            course.losses += 1
            if not attempt.answered:  # one that was getting tokens is more likely a bystander
                self.suspects.blame(course.job, course.losses, time.monotonic())
            if course.losses >= MAX_LOSSES:
                log.warning("gave up a request of the tenant %s: %s", course.job.tenant.id, failure.message)
            self._check_losses(course)

    def _check_losses(self, course: RequestState) -> None:
        if course.losses >= MAX_LOSSES:
            self.aborted += 1
            raise Refusal(
                StatusCode.ABORTED,
                f"{course.losses} workers died or hung while they had this request, so it goes to no other; "
                f"change it, or send it again after {REMEMBER_S:.0f} s",
            )

    async def _pause(self, course: RequestState) -> None:
        """Overload is not waited out, except by a request that a worker had already taken."""
        failure = course.failure
        full = failure and failure.cause == FailoverCause.FULL
        if course.waited_s >= self._wait_s or (full and not (course.answer or course.losses)):
            if failure and full:
                raise Refusal(StatusCode.RESOURCE_EXHAUSTED, failure.message)
            raise Refusal(StatusCode.UNAVAILABLE, f"{self._why_none(course)}; try again")
        pause_s = min(max(course.waited_s, _MIN_PAUSE_S), _MAX_PAUSE_S)
        course.waited_s += pause_s
        course.passed = {}
        await asyncio.sleep(pause_s)

    def _why_none(self, course: RequestState) -> str:
        cause = course.failure.message if course.failure else self._fleet.problems()
        if course.answer:
            return (
                f"the answer broke off after {len(course.answer)} tokens ({cause}), and no worker with the same "
                f"weights and room for {course.tokens} tokens can continue it"
            )
        if course.only_worker:
            return f"the worker {quoted(course.only_worker)} cannot take the request ({cause})"
        return f"no worker of the model {quoted(course.model_name)} can take the request ({cause})"
