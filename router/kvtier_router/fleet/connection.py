"""The router's connection to one worker, which follows its Watch stream.

A broken stream, silence or a new incarnation ends the session. Drift, which is a gap in the numbering or a digest that
differs, is repaired within the session by a new snapshot.
"""

import asyncio
import contextlib
import logging
import time
import weakref
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

import grpc
from google.protobuf.message import Message

from kvtier.core.errors import one_line
from kvtier.core.keys import Key, Scope
from kvtier.core.watch_digest import DIGEST_MODULUS
from kvtier.runtime.notifier import Notifier
from kvtier.runtime.time_slicer import TimeSlicer
from kvtier.v1 import worker_pb2 as pb
from kvtier.v1.worker_pb2_grpc import WorkerStub
from kvtier.worker_auth.access import WorkerAccess
from kvtier_router.fleet.purge_sync import FleetPurges, PurgeSync
from kvtier_router.fleet.view import WorkerView
from kvtier_router.fleet.watch_input import (
    BadStream,
    apply_events,
    apply_report,
    check_hello,
    layer_groups,
    peer_address,
)
from kvtier_router.fleet.worker_calls import WorkerCall, WorkerCalls
from kvtier_router.index.index import Index, WorkerIndex
from kvtier_router.text.tokenizing import ModelTokenizer

log = logging.getLogger(__name__)

_SLICERS: weakref.WeakKeyDictionary[Index, TimeSlicer] = weakref.WeakKeyDictionary()  # one for all that feed an index

SILENCE_S = 10.0
SNAPSHOT_S = 600.0
REPAIR_EVERY_S = 15.0  # at most
_RETRY_S = 0.2
_FAILING_RETRIES = 10  # are skipped while the channel cannot connect; then a call finds out why
_HAND_OVER_S = 2.0
_REPLY_S = 5.0
_MAX_QUESTIONS = 256  # being answered at once


@dataclass(frozen=True, slots=True)
class ServedModel:
    """A base model or an adapter on a worker. Workers are siblings only if all of these fields are equal."""

    name: str
    fingerprint: bytes
    block_size: int
    context_tokens: int
    vocab_size: int
    tokenizer_digest: bytes
    adapter_digest: bytes = b""
    lookahead_tokens: int = 0

    def root(self, tenant_salt: bytes, cache_salt: str) -> Key:
        return Scope(self.fingerprint, self.block_size, tenant_salt, cache_salt, self.adapter_digest).root()


@dataclass(frozen=True, slots=True)
class WorkerSession:
    """A worker that is ready for requests, from the end of a snapshot until its stream breaks."""

    models: dict[str, ServedModel]  # the base model and its adapters, by name
    tokenizer: ModelTokenizer
    view: WorkerView
    generate: Callable[[pb.WorkerGenerateRequest], WorkerCall]
    connection: "Connection | None" = None

    @property
    def base_model(self) -> ServedModel:
        return next(model for model in self.models.values() if not model.adapter_digest)


# (digest, fetch) -> the tokenizer, fetched only if no other worker has supplied it.
GetTokenizer = Callable[[bytes, Callable[[], Awaitable[pb.GetTokenizerResponse]]], Awaitable[ModelTokenizer]]
# Another router's question -> this one's reply.
QuestionHandler = Callable[[bytes], Awaitable[bytes]]


class Connection:
    def __init__(
        self, address: str, access: WorkerAccess, own_prefix: str, get_tokenizer: GetTokenizer, index: Index
    ) -> None:
        self._index = index
        self._slicer = _SLICERS.setdefault(index, TimeSlicer())
        self.address = address
        self.name = ""  # from the worker's latest hello
        self._own_prefix = own_prefix
        self._router_id = own_prefix.partition("-")[0]
        self._get_tokenizer = get_tokenizer
        self._access = access
        self._channel = access.channel(address)
        self._stub = WorkerStub(self._channel)
        self._calls = WorkerCalls(self._stub)
        self.session: WorkerSession | None = None
        self.problem = "not reached yet"
        self.siblings: Callable[[WorkerSession], list[WorkerSession]] = lambda _: []  # who receives its handover
        self.answer: QuestionHandler | None = None  # without one, other routers do not learn of this one
        self.purges = FleetPurges()
        self.changed = Notifier()  # after each response of the stream, and when the session ends
        self.on_session: Callable[[], None] = lambda: None
        self.agreements = 0  # times that the worker's digest matched the index
        self.repairs = 0
        self.repairing = False
        self.drifted_blocks = 0  # in the index before the last repair
        self._next_repair_at = 0.0
        self._incarnation = ""
        self._mirror = index.mirror()  # the last session's, which must be closed
        self._purge_sync: PurgeSync | None = None
        self._handover: asyncio.Task[None] | None = None
        self._replying: set[asyncio.Task[None]] = set()
        self._task = asyncio.create_task(self._follow())

    @property
    def label(self) -> str:
        return self.name or self.address

    async def call(self, method: str, request: Message, timeout_s: float) -> Any:
        """A unary call of the Worker service. It fails only with AioRpcError."""
        try:
            return await getattr(self._stub, method)(request, timeout=timeout_s)
        except (asyncio.CancelledError, grpc.aio.UsageError):  # gRPC raises these for a closed channel
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            nothing = grpc.aio.Metadata()
            raise grpc.aio.AioRpcError(grpc.StatusCode.UNAVAILABLE, nothing, nothing, "it left the fleet") from None

    def allow_repair(self) -> None:
        """The next drift is repaired at once, however recent the last repair."""
        self._next_repair_at = 0.0

    async def close(self, grace_s: float | None = None) -> None:
        for task in filter(None, (self._task, self._handover, *self._replying)):
            task.cancel()
        self._end_purge_sync()
        self._mirror.close()
        self._calls.close_when_idle()
        await self._channel.close(grace_s)

    async def _follow(self) -> None:
        while True:
            call = self._stub.Watch(pb.WatchRequest(router_id=self._router_id if self.answer else ""))
            try:
                await self._watch(call)
                continue
            except grpc.aio.AioRpcError as error:
                details = one_line(error.details())
                if error.code() != grpc.StatusCode.UNAVAILABLE:
                    self._end_session(details)
                elif self.session or not (problem := self._access.handshake_problem(error.details() or "")):
                    self._end_session("unreachable or stopping", quiet=True)
                else:
                    self._end_session(problem)
            except TimeoutError:
                self._end_session(f"silent for {SILENCE_S:.0f} s")
            except Exception as error:  # whatever one worker sends, the router goes on
                self._end_session(one_line(error))
            finally:
                call.cancel()
            await self._pause()

    async def _pause(self) -> None:
        """gRPC reconnects by itself, and a look at its state costs far less than a call to a dead worker."""
        for _ in range(_FAILING_RETRIES):
            await asyncio.sleep(_RETRY_S)
            if self._channel.get_state(try_to_connect=True) != grpc.ChannelConnectivity.TRANSIENT_FAILURE:
                return

    def _end_session(self, problem: str, *, quiet: bool = False) -> None:
        if self.session or (problem != self.problem and not quiet):
            log.warning("the worker at %s is out: %s", self.address, problem)
        self.session = None
        self.problem = problem
        self._end_purge_sync()
        self._mirror.close()
        self.changed.notify()

    def _end_purge_sync(self) -> None:
        if self._purge_sync:
            self._purge_sync.close()
            self._purge_sync = None

    async def _watch(self, call: Any) -> None:
        """Returns when the index needs a repair. The session goes on, and the next call replaces its blocks."""
        first = await _read(call)
        if not first.HasField("hello"):
            raise BadStream("its Watch stream did not start with a hello")
        if self.session and first.hello.incarnation != self._incarnation:
            self._end_session("it has restarted")
        self._incarnation = first.hello.incarnation
        session = self.session or await self._open_session(first.hello)
        view, sequence, drift = session.view, first.hello.sequence, ""
        self._mirror = view.mirror
        view.mirror.incarnation = first.hello.incarnation
        response = await self._take_snapshot(call)
        self.repairing = False
        while True:
            if response.HasField("update"):
                update = response.update
                if update.sequence != sequence + 1:
                    drift = f"update {update.sequence} came in place of {sequence + 1}"
                sequence = update.sequence
                await self._take_update(session, update)
                if update.HasField("digest") and not drift:
                    if update.digest == await self._digest(view.mirror):
                        self.agreements += 1
                    else:
                        drift = "its digest differs"
                if drift and time.monotonic() >= self._next_repair_at:
                    self.repairs += 1
                    self.repairing, self.drifted_blocks = True, len(view.mirror)
                    self._next_repair_at = time.monotonic() + REPAIR_EVERY_S
                    log.warning("the index of the worker at %s is being rebuilt: %s", self.address, drift)
                    self.changed.notify()
                    return
            elif response.HasField("question") and self.answer and len(self._replying) < _MAX_QUESTIONS:
                task = asyncio.create_task(self._reply(response.question, self.answer))
                self._replying.add(task)
                task.add_done_callback(self._replying.discard)
            self.changed.notify()
            response = await _read(call)

    async def _reply(self, question: pb.Question, answer: QuestionHandler) -> None:
        reply = await answer(question.question)
        with contextlib.suppress(grpc.aio.AioRpcError):
            request = pb.ReplyRequest(question_id=question.id, router_id=self._router_id, reply=reply)
            await self.call("Reply", request, _REPLY_S)

    async def _take_snapshot(self, call: Any) -> pb.WatchResponse:
        """The old blocks serve until the new ones are all in. Returns the response that follows the snapshot."""
        deadline_at = time.monotonic() + SNAPSHOT_S
        with contextlib.closing(self._index.mirror()) as fresh:
            while (response := await _read(call)).HasField("snapshot"):
                if time.monotonic() > deadline_at:
                    raise BadStream(f"its snapshot did not end within {SNAPSHOT_S:.0f} s")
                await self._slicer.run(apply_events(fresh, [response.snapshot]))
            self._mirror.take_over(fresh)
        return response

    async def _take_update(self, session: WorkerSession, update: pb.Update) -> None:
        view, was_draining = session.view, session.view.draining
        await self._slicer.run(apply_events(view.mirror, update.events))
        apply_report(view, update)
        if self._purge_sync:
            self._purge_sync.announced(update.purge_position)
        if not self.session:
            self.session, self.name = session, view.name
            self.on_session()
            for sibling in self.siblings(session) if view.peer_address else ():
                sibling.view.failing_peers.forget(view.peer_address)
            log.info("the worker %s at %s is in, with %d blocks", view.name, self.address, len(view.mirror))
        if view.draining and not was_draining and (not self._handover or self._handover.done()):
            self._handover = asyncio.create_task(self._hand_over(session))

    async def _digest(self, mirror: WorkerIndex) -> int:
        parts: list[int] = []
        await self._slicer.run(map(parts.append, mirror.digests()))
        return sum(parts) % DIGEST_MODULUS

    async def _hand_over(self, session: WorkerSession) -> None:
        """Name the peers for a draining worker's handover. An empty list is sent too, so that it need not wait."""
        peers = session.view.handover_peers([other.view for other in self.siblings(session)], time.monotonic())
        with contextlib.suppress(grpc.aio.AioRpcError):
            await self.call("HandOver", pb.HandOverRequest(peers=peers), _HAND_OVER_S)

    async def _open_session(self, hello: pb.Hello) -> WorkerSession:
        check_hello(hello)
        info, peer, groups = hello.model, peer_address(hello, self.address), layer_groups(hello)
        model = ServedModel(
            info.name,
            info.fingerprint,
            info.block_size,
            info.context_tokens,
            info.vocab_size,
            info.tokenizer_digest,
            lookahead_tokens=info.lookahead_tokens,
        )
        tokenizer = await self._get_tokenizer(
            info.tokenizer_digest,
            lambda: self._stub.GetTokenizer(pb.GetTokenizerRequest(), timeout=3 * SILENCE_S),
        )
        self._purge_sync = sync = PurgeSync(self.purges, self.address, self.call)
        await sync.begin()
        name, mirror = one_line(hello.worker), self._index.mirror()
        view = WorkerView(name, hello.device_tokens, hello.max_running, self._own_prefix, mirror, peer, groups)
        view.block_format = hello.block_format
        view.purges = sync.link
        models = {name: replace(model, name=name, adapter_digest=digest) for name, digest in info.adapters.items()}
        return WorkerSession(models | {model.name: model}, tokenizer, view, self._calls.start, self)


async def _read(call: Any) -> pb.WatchResponse:
    async with asyncio.timeout(SILENCE_S):
        response = await call.read()
    if not isinstance(response, pb.WatchResponse):
        raise BadStream("its Watch stream ended")
    return response
