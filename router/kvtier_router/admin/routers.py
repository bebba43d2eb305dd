"""Questions to other routers. Routers do not know each other, so their shared workers relay the questions."""

import asyncio
import logging
import secrets
from collections import OrderedDict
from collections.abc import Awaitable, Callable

import grpc
from google.protobuf.message import DecodeError

from kvtier.v1 import worker_pb2 as worker_pb
from kvtier.v1.relay_pb2 import RouterQuestion, RouterReply
from kvtier_router.fleet.connection import Connection
from kvtier_router.fleet.fleet import Fleet

log = logging.getLogger(__name__)

OTHER_ROUTERS = "(other routers)"
_RELAY_S = 1.0  # that a worker may add to the routers' timeout
_MAX_CACHED_ANSWERS = 256


class RouterRelay:
    """Asks one router or all, and replies to their questions. `answer` gives this router's own reply."""

    def __init__(self, fleet: Fleet, answer: Callable[[RouterQuestion], Awaitable[RouterReply]]) -> None:
        self._fleet = fleet
        self._answer = answer
        self._answers: OrderedDict[str, asyncio.Task[RouterReply]] = OrderedDict()

    async def ask(
        self, question: RouterQuestion, timeout_s: float, *, max_workers: int | None = None
    ) -> dict[str, RouterReply]:
        """Replies by router id, this router's first.

        A silent router's reply has a `problem`. If no worker could relay, so has a reply under `OTHER_ROUTERS`.
        """
        own, others = await asyncio.gather(self._answer(question), self._relay(question, "", timeout_s, max_workers))
        return {self._fleet.router_id: own} | dict(sorted(others.items()))

    async def ask_one(self, router_id: str, question: RouterQuestion, timeout_s: float) -> RouterReply | None:
        """None if no worker knows that router."""
        if router_id == self._fleet.router_id:
            return await self._answer(question)
        replies = await self._relay(question, router_id, timeout_s, None)
        return replies.get(router_id) or replies.get(OTHER_ROUTERS)

    async def reply_to(self, relayed: bytes) -> bytes:
        """A question arrives once through each shared worker, and is answered only once."""
        try:
            question = RouterQuestion.FromString(relayed)
        except DecodeError:
            return RouterReply(problem="it could not read the question").SerializeToString()
        if not (answer := self._answers.get(question.id)):
            answer = self._answers[question.id] = asyncio.create_task(self._answer_safely(question))
            if len(self._answers) > _MAX_CACHED_ANSWERS:
                self._answers.popitem(last=False)
        return (await asyncio.shield(answer)).SerializeToString()

    async def _answer_safely(self, question: RouterQuestion) -> RouterReply:
        try:
            return await self._answer(question)
        except Exception:
            log.exception("could not answer another router")
            return RouterReply(problem="it failed; see its log")

    async def _relay(
        self, question: RouterQuestion, to_router: str, timeout_s: float, max_workers: int | None
    ) -> dict[str, RouterReply]:
        question.id = secrets.token_hex(8)
        request = worker_pb.AskRoutersRequest(
            from_router=self._fleet.router_id,
            to_router=to_router,
            question=question.SerializeToString(),
            timeout_s=timeout_s,
        )
        workers = [worker for worker in self._fleet.connections if worker.session]
        if max_workers and len(workers) > max_workers:
            workers = [workers[number * len(workers) // max_workers] for number in range(max_workers)]
        calls = [asyncio.create_task(_ask_through(worker, request)) for worker in workers]
        replies: dict[str, RouterReply] = {}
        relayed = False
        try:
            for call in asyncio.as_completed(calls):
                if (response := await call) is None:
                    continue
                relayed = True
                for router_id in response.silent:
                    replies.setdefault(router_id, RouterReply(problem=f"it did not answer within {timeout_s:g} s"))
                replies |= {router_id: _parse_reply(reply) for router_id, reply in response.replies.items()}
                if to_router in response.replies:
                    break
        finally:
            for call in calls:
                call.cancel()
        return (
            replies if relayed else {OTHER_ROUTERS: RouterReply(problem="no worker could pass a question on to them")}
        )


async def _ask_through(worker: Connection, request: worker_pb.AskRoutersRequest) -> worker_pb.AskRoutersResponse | None:
    try:
        response: worker_pb.AskRoutersResponse = await worker.call("AskRouters", request, request.timeout_s + _RELAY_S)
    except grpc.aio.AioRpcError:
        return None
    return response


def _parse_reply(reply: bytes) -> RouterReply:
    try:
        return RouterReply.FromString(reply)
    except DecodeError:
        return RouterReply(problem="its reply could not be read")
