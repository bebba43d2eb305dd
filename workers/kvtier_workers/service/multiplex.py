"""The worker's end of `Multiplex`: all of one router's requests on one call, and a step's tokens in one message."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial

from grpc import StatusCode

from kvtier.core.units import MIB
from kvtier.runtime.grpc_server import DRAINING, Context
from kvtier.runtime.refusal import Refusal, invalid
from kvtier.v1 import worker_pb2 as pb
from kvtier_workers import messages as m
from kvtier_workers.service.intake import Intake
from kvtier_workers.service.requests import Output, Requests

log = logging.getLogger(__name__)

_MAX_UNSENT = 16_384  # outputs; no message has more, and a router that lets so many wait can start no request
_PROMPT_LOGPROBS_BYTES = MIB  # a message ends once it has so many


class Multiplexer:
    """Whatever the engine gives while a message is being written goes into the next. Nothing waits for a timer."""

    def __init__(
        self, requests: Requests, intake: Intake, to_response: Callable[[m.Token], pb.WorkerGenerateResponse]
    ) -> None:
        self._requests = requests
        self._intake = intake
        self._to_response = to_response
        self._running: dict[int, str] = {}  # request ids by handle
        self._unsent: list[tuple[int, m.Token | Refusal]] = []
        self._has_work = asyncio.Event()
        self._has_room = asyncio.Event()

    async def serve(self, context: Context) -> None:
        """Until the router ends the call or the worker stops. Requests end with it."""
        reader = asyncio.create_task(self._read(context))
        reader.add_done_callback(lambda _: self._has_work.set())
        self._requests.on_close.add(self._has_work.set)
        try:
            while not reader.done():
                self._has_work.clear()
                if self._unsent:
                    await context.write(self._take_message())
                elif self._requests.closed:
                    raise self._intake.stopping()
                else:
                    await self._has_work.wait()
            reader.result()
        finally:
            reader.cancel()
            self._requests.on_close.discard(self._has_work.set)
            for handle in list(self._running):
                self._end(handle)

    async def _read(self, context: Context) -> None:
        while isinstance(message := await context.read(), pb.MultiplexRequest):
            for handle in message.cancels:
                self._end(handle)
            for start in message.starts:
                if start.handle in self._running:
                    raise invalid(f"the handle {start.handle} is in use")
                self._start(start.handle, start.request)
            while len(self._unsent) >= _MAX_UNSENT:
                self._has_room.clear()
                await self._has_room.wait()

    def _start(self, handle: int, request: pb.WorkerGenerateRequest) -> None:
        try:
            submit = self._intake.to_generate(request)
        except Refusal as refusal:
            self._queue(handle, refusal.with_traceback(None))  # whose frames would hold the prompt
        except Exception:  # it must not take the router's other requests with it
            log.exception("cannot take a request")
            self._queue(handle, Refusal(StatusCode.INTERNAL, "the worker failed; its log has the cause"))
        else:
            self._running[handle] = submit.request_id
            self._requests.start(submit, request.expected_cached_tokens, partial(self._hear, handle))

    def _hear(self, handle: int, output: Output) -> None:
        if isinstance(output, m.Token):
            self._queue(handle, output)
            if not output.finish_reason:
                return
        else:
            self._queue(handle, self._intake.cut_short(output))
        self._end(handle)

    def _queue(self, handle: int, output: m.Token | Refusal) -> None:
        if not self._unsent:
            self._has_work.set()
        self._unsent.append((handle, output))

    def _end(self, handle: int) -> None:
        if request_id := self._running.pop(handle, None):
            self._requests.end(request_id)

    def _take_message(self) -> pb.MultiplexResponse:
        message, room_bytes = pb.MultiplexResponse(), _PROMPT_LOGPROBS_BYTES
        handles: list[int] = []
        token_ids: list[int] = []
        for handle, output in self._unsent[:_MAX_UNSENT]:
            if room_bytes < 0:
                break
            if isinstance(output, Refusal):
                code, draining = output.code.value[0], DRAINING in output.metadata
                message.failures.add(handle=handle, code=code, details=str(output), draining=draining)
                continue
            if output.report or output.finish_reason or output.sampled.logprob is not None:
                message.details.add(index=len(handles), response=self._to_response(output))
                room_bytes -= len(output.prompt_logprobs)
            handles.append(handle)
            token_ids.append(output.sampled.token_id)
        del self._unsent[: len(handles) + len(message.failures)]
        self._has_room.set()
        message.handles.extend(handles)
        message.token_ids.extend(token_ids)
        return message
