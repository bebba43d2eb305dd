"""`ExpandImages`: routers ask which tokens a prompt's images take. The engine has the processor that knows."""

import asyncio
import itertools
import math
from collections.abc import Callable

from grpc import StatusCode

from kvtier.core.keys import KEY_BYTES, TOKEN_BYTES, Key
from kvtier.fairness.shares import ByteShares
from kvtier.runtime.refusal import Refusal, invalid
from kvtier.v1 import worker_pb2 as pb
from kvtier_workers import messages as m
from kvtier_workers.service.intake import Intake, images_of, too_many_images
from kvtier_workers.service.requests import IMAGE_FILE_BYTES, Requests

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
        self._shares = ByteShares(IMAGE_FILE_BYTES)
        requests.on_close.add(self._close)

    async def expand(self, request: pb.ExpandImagesRequest) -> pb.ExpandImagesResponse:
        self._check(request)
        size_bytes, request_id = request.ByteSize() + _CALL_BYTES, next(self._ids)
        if not self._shares.has_room(request.tenant, size_bytes):
            raise too_many_images()
        self._shares.add(request.tenant, size_bytes)
        self._waiting[request_id] = asyncio.get_running_loop().create_future()
        scope = m.ImageScope(
            Key(request.root), request.owner, request.tenant, request.keep, request.max_age_s or math.inf
        )
        try:
            self._send(m.Expand(request_id, request.token_ids, images_of(request.images), scope, request.max_tokens))
            answer = await self._waiting[request_id]
        except asyncio.CancelledError:
            self._send(m.Cancel(request_id))
            raise
        finally:
            del self._waiting[request_id]
            self._shares.add(request.tenant, -size_bytes)
        if not answer:
            raise self._intake.stopping()
        if answer.problem:
            raise invalid(answer.problem)
        places = [pb.Image(offset=offset, length=length) for offset, length in answer.places]
        return pb.ExpandImagesResponse(
            token_ids=answer.packed_tokens,
            images=places,
            at_least_tokens=answer.at_least_tokens,
            processed_image_bytes=answer.processed_image_bytes,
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
