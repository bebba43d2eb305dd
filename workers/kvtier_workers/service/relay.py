"""Carries one router's question to the others over their Watch streams, and their replies back. It reads neither."""

import asyncio
import contextlib
import secrets
from dataclasses import dataclass, field

from grpc import StatusCode

from kvtier.core.units import MIB
from kvtier.runtime.refusal import Refusal, invalid
from kvtier.v1 import worker_pb2 as pb
from kvtier_workers.service.watch import Publisher

_MAX_OPEN = 64
_MAX_QUESTION_BYTES = MIB
_MAX_REPLIES_BYTES = 3 * MIB  # to one question; a gRPC client takes 4 MiB
_MAX_TIMEOUT_S = 300.0


@dataclass(slots=True)
class _Asking:
    awaited: set[str]
    replies: dict[str, bytes] = field(default_factory=dict)
    answered: asyncio.Event = field(default_factory=asyncio.Event)


class QuestionRelay:
    def __init__(self, publisher: Publisher) -> None:
        self._publisher = publisher
        self._open: dict[str, _Asking] = {}

    async def ask(self, request: pb.AskRoutersRequest) -> pb.AskRoutersResponse:
        if not 0 < request.timeout_s <= _MAX_TIMEOUT_S:
            raise invalid(f"timeout_s is {request.timeout_s}; it must be above 0 and at most {_MAX_TIMEOUT_S:g}")
        if len(request.question) > _MAX_QUESTION_BYTES:
            raise invalid(f"the question has {len(request.question)} bytes; the limit is {_MAX_QUESTION_BYTES}")
        if len(self._open) >= _MAX_OPEN:
            raise Refusal(StatusCode.RESOURCE_EXHAUSTED, f"{_MAX_OPEN} questions are open, the limit; try later")
        routers = self._publisher.routers - {request.from_router}
        if request.to_router:
            routers &= {request.to_router}
        question = pb.Question(id=secrets.token_hex(8), question=request.question)
        asking = self._open[question.id] = _Asking(routers)
        try:
            if routers:
                self._publisher.pass_on(question, routers)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(asking.answered.wait(), request.timeout_s)
        finally:
            del self._open[question.id]
        return pb.AskRoutersResponse(replies=asking.replies, silent=sorted(asking.awaited))

    async def reply(self, request: pb.ReplyRequest) -> pb.ReplyResponse:
        """One that is late, repeated or unasked for is dropped."""
        asking = self._open.get(request.question_id)
        if asking and request.router_id in asking.awaited:
            if sum(map(len, asking.replies.values())) + len(request.reply) > _MAX_REPLIES_BYTES:
                text = f"the replies to one question may have {_MAX_REPLIES_BYTES} bytes together"
                raise Refusal(StatusCode.RESOURCE_EXHAUSTED, text)
            asking.awaited.remove(request.router_id)
            asking.replies[request.router_id] = request.reply
            if not asking.awaited:
                asking.answered.set()
        return pb.ReplyResponse()
