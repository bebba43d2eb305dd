"""Checks a router's request, and turns it into the engine's."""

import math
import time
from collections.abc import Callable, Sequence

from grpc import StatusCode
from msgspec.structs import replace

from kvtier.core.blocks import Owner, Peer, Policy
from kvtier.core.keys import KEY_BYTES, TOKEN_BYTES, Scope, unpack_tokens
from kvtier.core.modes import CacheMode, retention_problem
from kvtier.core.sampling import Sampling, prompt_problem
from kvtier.format.record import MAX_OWNER_BYTES
from kvtier.runtime.grpc_server import DRAINING
from kvtier.runtime.refusal import Refusal
from kvtier.runtime.wire_sampling import with_options
from kvtier.v1 import worker_pb2 as pb
from kvtier.v1.inference_pb2 import CACHE_MODE_OFF
from kvtier_workers import messages as m
from kvtier_workers.service.drain import Drain
from kvtier_workers.service.requests import Requests, full_message

_MAX_REQUEST_ID_CHARS = 128
MAX_ADDRESS_CHARS = 300  # more than any true one has


class Intake:
    def __init__(
        self,
        hello: pb.Hello,
        requests: Requests,
        drain: Drain,
        max_requests: int,
        age_clock: Callable[[], float] = time.time,
        bars: Callable[[Owner, int | None, float], bool] = lambda *_: False,
        max_images: int = 0,
    ) -> None:
        self._max_images = max_images
        self._bars = bars
        self._age_clock = age_clock
        self._hello = hello
        self._requests = requests
        self._drain = drain
        self._max_requests = max_requests

    def to_generate(self, request: pb.WorkerGenerateRequest) -> m.Submit:
        return self._take(request, _sampling(request))

    def to_load(self, request: pb.WorkerGenerateRequest, request_id: str) -> m.Submit:
        """Only the prompt and its owner count."""
        request.request_id, request.grammar = request_id, ""
        return self._take(request, Sampling(max_tokens=1))

    def stopping(self) -> Refusal:
        if self._drain.begun:
            return Refusal(StatusCode.UNAVAILABLE, "the worker is draining", metadata=(DRAINING,))
        return Refusal(StatusCode.UNAVAILABLE, "the worker is stopping")

    def cut_short(self, aborted: m.Aborted | None) -> Refusal:
        """For a request that the engine gave up, or that has lost its engine."""
        if not aborted:
            return self.stopping()
        if aborted.cause.overloaded:
            return Refusal(StatusCode.RESOURCE_EXHAUSTED, aborted.cause.reason)
        code = StatusCode.INVALID_ARGUMENT if aborted.cause.bad_request else StatusCode.INTERNAL
        return Refusal(code, aborted.cause.reason)

    def images_problem(self, images: Sequence[pb.Image]) -> str | None:
        if len(images) > self._max_images:
            return f"the prompt has {len(images)} images; this worker takes {self._max_images}"
        if any(len(image.digest) != KEY_BYTES for image in images):
            return f"an image's digest must have {KEY_BYTES} bytes"
        return None

    def _take(self, request: pb.WorkerGenerateRequest, sampling: Sampling) -> m.Submit:
        if self._requests.closed or self._drain.begun:
            raise self.stopping()
        if refusal := self._refusal(request, sampling):
            raise Refusal(*refusal)
        seen = request.purges_seen if request.HasField("purges_seen") else None
        if self._bars(Owner(request.owner, request.generation), seen, time.monotonic()):
            request.cache_mode = CACHE_MODE_OFF
        submit = _submit(request, sampling, self._hello.model, self._age_clock)
        if request.images:
            submit = replace(
                submit,
                images=images_of(request.images),
                unexpanded_tokens=request.unexpanded_token_ids,
                processed_image_bytes=request.processed_image_bytes,
            )
            if not self._requests.has_room_for_images(submit):
                raise too_many_images()
        if not self._requests.make_room(submit.cache.caller, self._max_requests, self._hello.max_running):
            raise Refusal(StatusCode.RESOURCE_EXHAUSTED, full_message(self._max_requests))
        return submit

    def _refusal(self, request: pb.WorkerGenerateRequest, sampling: Sampling) -> tuple[StatusCode, str] | None:
        model = self._hello.model
        if request.fingerprint != model.fingerprint or request.adapter_digest not in (b"", *model.adapters.values()):
            return StatusCode.FAILED_PRECONDITION, "the worker serves another model than the one asked for"
        if request.request_id in self._requests:
            return StatusCode.ALREADY_EXISTS, "a request with this id is running"
        problem = (
            sampling.problem(request.answered_tokens)
            or sampling.fit_problem(model.vocab_size, len(request.token_ids) // TOKEN_BYTES)
            or retention_problem([item.ttl_s for item in request.retention])
            or self._form_problem(request)
        )
        return (StatusCode.INVALID_ARGUMENT, problem) if problem else None

    def _form_problem(self, request: pb.WorkerGenerateRequest) -> str | None:
        if not 0 < len(request.request_id) <= _MAX_REQUEST_ID_CHARS:
            return f"request_id must have 1 to {_MAX_REQUEST_ID_CHARS} characters"
        if problem := policy_problem(request.policy):
            return problem
        if not request.tenant_salt:
            return "tenant_salt is missing"
        if len(request.owner.encode()) + len(request.generation.encode()) > MAX_OWNER_BYTES:
            return f"owner and generation must have at most {MAX_OWNER_BYTES} bytes together"
        if len(request.token_ids) % TOKEN_BYTES:
            return f"token_ids has {len(request.token_ids)} bytes, which is no multiple of {TOKEN_BYTES}"
        tokens = unpack_tokens(request.token_ids)
        if request.answered_tokens and request.answered_tokens >= len(tokens):
            return f"answered_tokens is {request.answered_tokens}, which leaves no prompt in {len(tokens)} tokens"
        if request.images:
            if problem := self.images_problem(request.images):
                return problem
            if len(request.unexpanded_token_ids) % TOKEN_BYTES:
                return f"unexpanded_token_ids must have a multiple of {TOKEN_BYTES} bytes"
            if any(image.offset + image.length > len(tokens) for image in request.images):
                return "an image's place is beyond the end of token_ids"
        if len(tokens) > (pool_tokens := self._hello.device_tokens):
            return f"the prompt has {len(tokens)} tokens; the device pool holds {pool_tokens} (see --device-cache)"
        return prompt_problem(tokens, self._hello.model.vocab_size, self._hello.model.context_tokens)


def too_many_images() -> Refusal:
    message = "the worker's room for image files is full, and this tenant has its share of it; send fewer at once"
    return Refusal(StatusCode.RESOURCE_EXHAUSTED, message)


def images_of(images: Sequence[pb.Image]) -> tuple[m.Image, ...]:
    return tuple(m.Image(image.digest, image.data, image.offset, image.length) for image in images)


def policy_problem(rules: pb.OwnerPolicy) -> str | None:
    if rules.HasField("max_age_s") and not rules.max_age_s > 0:
        return f"max_age_s is {rules.max_age_s}; it must be above 0"
    return None


def policy_of(rules: pb.OwnerPolicy, block_size: int) -> Policy:
    return Policy(
        rules.max_age_s if rules.HasField("max_age_s") else math.inf,
        rules.memory_only,
        rules.retention_quota_tokens // block_size if rules.HasField("retention_quota_tokens") else None,
    )


def _submit(
    request: pb.WorkerGenerateRequest, sampling: Sampling, model: pb.ModelInfo, age_clock: Callable[[], float]
) -> m.Submit:
    scope = Scope(model.fingerprint, model.block_size, request.tenant_salt, request.cache_salt, request.adapter_digest)
    policy, prompt_tokens = policy_of(request.policy, model.block_size), len(request.token_ids) // TOKEN_BYTES
    mode = CacheMode.from_wire(request.cache_mode)
    writes = mode == CacheMode.ON and not request.memory_only
    peer = Peer(request.peer.address[:MAX_ADDRESS_CHARS], request.peer.blocks, writes, request.peer.partial_tokens)
    cache = m.CacheParams(
        root=scope.root(),
        owner=Owner(request.owner, request.generation),
        arrived_wall_at=age_clock(),
        arrived_at=time.monotonic(),
        mode=mode,
        policy=policy,
        retention=tuple(
            (min(item.tokens or prompt_tokens, prompt_tokens) // model.block_size, item.ttl_s)
            for item in request.retention
        ),
        peer=peer if request.HasField("peer") else None,
        tenant_id=request.tenant,
        shared_blocks=request.shared_blocks,
        memory_only=request.memory_only,
    )
    extras = (request.adapter_digest, request.grammar, request.answered_tokens)
    return m.Submit(request.request_id, request.token_ids, sampling, cache, *extras)


def _sampling(request: pb.WorkerGenerateRequest) -> Sampling:
    sampling = Sampling(
        max_tokens=request.max_tokens,
        temperature=request.temperature,
        top_p=request.top_p,
        top_k=request.top_k,
        seed=request.seed,
        ignore_eos=request.ignore_eos,
        logprobs=request.logprobs if request.HasField("logprobs") else None,
        prompt_logprobs=request.prompt_logprobs,
    )
    return with_options(sampling, request.sampling) if request.HasField("sampling") else sampling
