"""Gives a chat's images their tokens. Only a worker has the model's processor, so the router asks one, once."""

import asyncio

import grpc
import xxhash
from grpc import StatusCode

from kvtier.core.errors import one_line, quoted
from kvtier.core.keys import TOKEN_BYTES, Key
from kvtier.fairness.tenant_cache import CachePartition
from kvtier.runtime.grpc_server import DRAINING
from kvtier.runtime.refusal import Refusal, invalid
from kvtier.v1 import worker_pb2 as pb
from kvtier_router.fleet.connection import Connection
from kvtier_router.fleet.snapshot import WorkerGroup
from kvtier_router.images.expansion import Expansion, KnownExpansions, PromptImages
from kvtier_router.images.inline import markers_in
from kvtier_router.request import Chat, ContextOverflow, Image, Request
from kvtier_router.tenancy.limits import RETRY_S
from kvtier_router.tenancy.tenants import Tenant
from kvtier_router.text.pools import THREADS

MAX_LOST_READERS = 2  # an image may be what kills them
_EXPAND_S = 300.0
_WATCH_S = 0.5
_NEVER_SENT = "failed to connect"


class ImagesNotRead(Refusal):
    """No worker has answered, and `lost_workers` died or hung while they had the images."""

    def __init__(self, cause: str, lost_workers: int) -> None:
        super().__init__(StatusCode.UNAVAILABLE, f"no worker can read the images ({cause}); try again", RETRY_S)
        self.lost_workers = lost_workers


def check_takes_images(request: Request, group: WorkerGroup) -> None:
    assert isinstance(request.prompt, Chat)
    name, limit = quoted(group.model.name), group.tokenizer.max_images
    if not limit:
        raise invalid(f"the model {name} takes no images; they need a vision model on a worker with --engine vllm")
    if (count := len(markers_in(request.prompt.messages))) > limit:
        raise invalid(f"the chat has {count} images; the model {name} takes {limit} (vLLM's --limit-mm-per-prompt)")


async def expand_images(
    tenant: Tenant,
    request: Request,
    group: WorkerGroup,
    root: Key,
    partition: CachePartition,
    packed: bytes,
    limit: int,
) -> PromptImages:
    """`packed` has the template's placeholders. Images with more than `limit` tokens are a `ContextOverflow`."""
    chat = request.prompt
    assert isinstance(chat, Chat)

    def look_up() -> tuple[list[Image], KnownExpansions, Expansion | None]:
        images = [request.images[marker] for marker in group.tokenizer.image_markers(chat)]
        known = KnownExpansions(group.tokenizer.cache, partition, images)
        return images, known, known.find(packed)

    images, known, expansion = await THREADS.run(tenant.id, look_up)
    if not expansion:
        question = pb.ExpandImagesRequest(
            fingerprint=group.model.fingerprint,
            token_ids=packed,
            images=[pb.Image(digest=image.digest, data=image.data) for image in images],
            root=root,
            owner=tenant.owner,
            tenant=tenant.id,
            keep=partition.is_writable,
            max_tokens=limit,
            max_age_s=tenant.policy.max_age_s,
        )
        answer = await _ask(_in_order(group, tenant.salt + request.conversation.encode(errors="replace")), question)
        if answer.at_least_tokens:
            raise ContextOverflow(group.model.context_tokens, answer.at_least_tokens, exact=False)
        places = [(each.offset, each.length) for each in answer.images]
        expansion = Expansion.between(packed, answer.token_ids, places, answer.processed_image_bytes)
        await THREADS.run(tenant.id, lambda: known.add(packed, expansion))
    return PromptImages.of(images, packed, expansion)


def _in_order(group: WorkerGroup, conversation: bytes) -> list[Connection]:
    """A conversation keeps asking one worker, which has processed its earlier images."""
    seed, ready = xxhash.xxh3_64_intdigest(conversation), set(group.ready)

    def rank(worker: Connection) -> tuple[bool, int]:
        is_ready = bool(worker.session and worker.session.view in ready)
        return not is_ready, xxhash.xxh3_64_intdigest(worker.address.encode(), seed)

    return sorted(group.connections, key=rank)


async def _ask(workers: list[Connection], question: pb.ExpandImagesRequest) -> pb.ExpandImagesResponse:
    lost, cause = 0, "none is serving"
    for worker in workers:
        if not (session := worker.session):
            continue
        try:
            if answer := await _call(worker, question):
                return _checked(answer, question)
            is_refusal = False
        except grpc.aio.AioRpcError as error:
            code, details = error.code(), one_line(error.details())
            if code == StatusCode.INVALID_ARGUMENT:
                raise invalid(details) from None
            if code == StatusCode.RESOURCE_EXHAUSTED:
                raise Refusal(code, details, RETRY_S) from None
            if code == StatusCode.DEADLINE_EXCEEDED:
                raise Refusal(code, f"the images were not read within {_EXPAND_S:g} s; send fewer at once") from None
            is_draining = DRAINING in tuple(error.trailing_metadata() or ())
            is_refusal = is_draining or code == StatusCode.FAILED_PRECONDITION or _NEVER_SENT in details
        cause = f"the worker {worker.label} went away"
        lost += not (is_refusal or session.view.draining)
        if lost >= MAX_LOST_READERS:
            break
    raise ImagesNotRead(cause, lost)


async def _call(worker: Connection, question: pb.ExpandImagesRequest) -> pb.ExpandImagesResponse | None:
    """None if the worker has gone silent meanwhile."""
    session, call = worker.session, asyncio.create_task(worker.call("ExpandImages", question, _EXPAND_S))
    try:
        while worker.session is session and not call.done():
            await asyncio.wait([call], timeout=_WATCH_S)
        return call.result() if call.done() else None
    finally:
        call.cancel()


def _checked(answer: pb.ExpandImagesResponse, question: pb.ExpandImagesRequest) -> pb.ExpandImagesResponse:
    end = 0
    for image in answer.images:  # neighbours may share a token, as Gemma's do the line breaks between them
        end = image.offset + image.length if image.offset >= end - 1 else len(answer.token_ids) + 1
    fits = len(answer.images) == len(question.images) and end * TOKEN_BYTES <= len(answer.token_ids)
    if not (answer.at_least_tokens or fits):
        raise invalid("the model's processor does not place these images in the chat's order")
    return answer
