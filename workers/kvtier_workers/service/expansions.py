"""`ExpandImages`: routers ask which tokens a prompt's images take. The engine has the processor that knows."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Callable

from grpc import StatusCode

from kvtier.core.keys import KEY_BYTES, TOKEN_BYTES, Key
from kvtier.core.units import MIB
from kvtier.runtime.refusal import Refusal, invalid
from kvtier.v1 import worker_pb2 as pb
from kvtier_workers import messages as m
from kvtier_workers.service.intake import Intake, images_of
from kvtier_workers.service.requests import Requests

_TENANT_BYTES = 512 * MIB  # of the calls that wait
_ALL_BYTES = 1024 * MIB  # beyond it, only a tenant with no call gets in
_CALL_BYTES = 256 * 1024  # what a call counts beside its message


class Expansions:
    def __init__(
        self, send: Callable[[m.ToEngine], None], model: pb.ModelInfo, requests: Requests, intake: Intake
    ) -> None:
        self._send = send
        self._model = model
        self._requests = requests
        self._intake = intake
        self._ids = (f"expand-{number}" for number in itertools.count())
        self._waiting: dict[str, asyncio.Future[m.Expanded | None]] = {}
        self._held_bytes: Counter[str] = Counter()
        requests.on_close.add(self._close)

    async def expand(self, request: pb.ExpandImagesRequest) -> pb.ExpandImagesResponse:
        self._check(request)
        size_bytes, request_id = request.ByteSize() + _CALL_BYTES, next(self._ids)
        held_bytes = self._held_bytes[request.tenant]
        if held_bytes and (held_bytes + size_bytes > _TENANT_BYTES or self._held_bytes.total() > _ALL_BYTES):
            raise Refusal(StatusCode.RESOURCE_EXHAUSTED, "too many of this tenant's images wait to be read; try later")
        self._held_bytes[request.tenant] += size_bytes
        self._waiting[request_id] = asyncio.get_running_loop().create_future()
        scope = m.ImageScope(Key(request.root), request.owner, request.tenant, request.keep)
        try:
            self._send(m.Expand(request_id, request.token_ids, images_of(request.images), scope, request.max_tokens))
            answer = await self._waiting[request_id]
        except asyncio.CancelledError:
            self._send(m.Cancel(request_id))
            raise
        finally:
            del self._waiting[request_id]
            self._held_bytes -= Counter({request.tenant: size_bytes})
        if not answer:
            raise self._intake.stopping()
        if answer.problem:
            raise invalid(answer.problem)
        places = [pb.Image(offset=offset, length=length) for offset, length in answer.places]
        return pb.ExpandImagesResponse(
            token_ids=answer.packed_tokens, images=places, at_least_tokens=answer.at_least_tokens
        )

    def hear(self, answer: m.Expanded) -> None:
        if (waiting := self._waiting.get(answer.request_id)) and not waiting.done():
            waiting.set_result(answer)

    def _check(self, request: pb.ExpandImagesRequest) -> None:
        if self._requests.closed:
            raise self._intake.stopping()
        if request.fingerprint != self._model.fingerprint:
            raise Refusal(StatusCode.FAILED_PRECONDITION, "the worker serves another model than the one asked for")
        if not request.images or len(request.root) != KEY_BYTES or len(request.token_ids) % TOKEN_BYTES:
            raise invalid(f"give images, a root of {KEY_BYTES} bytes, and token_ids of {TOKEN_BYTES} bytes each")
        if problem := self._intake.images_problem(request.images):
            raise invalid(problem)

    def _close(self) -> None:
        for waiting in self._waiting.values():
            if not waiting.done():
                waiting.set_result(None)
