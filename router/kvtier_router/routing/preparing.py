"""Prepares a request for one group of workers: its tokens, the root of its keys, its retention and its grammar."""

import dataclasses
import math
import secrets
import time

import msgspec
import numpy as np

from kvtier.core.errors import quoted
from kvtier.core.keys import KEY_BYTES, TOKEN_BYTES, Key
from kvtier.core.modes import CacheMode
from kvtier.core.sampling import length_problem, prompt_problem
from kvtier.fairness.tenant_cache import CachePartition, Epoch, partition_for
from kvtier.runtime.refusal import invalid
from kvtier.v1 import inference_pb2 as pb
from kvtier_router.answers.plan import AnswerPlan
from kvtier_router.answers.planner import plan_fairly
from kvtier_router.fleet.snapshot import WorkerGroup
from kvtier_router.images.expansion import PromptImages
from kvtier_router.request import AfterTool, Chat, ContextOverflow, InMessage, Request
from kvtier_router.routing.expanding import check_takes_images, expand_images
from kvtier_router.routing.request_state import PreparedRequest
from kvtier_router.tenancy.pacing import take_turn
from kvtier_router.tenancy.tenants import Tenant
from kvtier_router.text.tokenizing import Encoded, ModelTokenizer

_MIN_COUNTED_TOKENS = 1 << 20


async def prepare(
    tenant: Tenant, request: Request, group: WorkerGroup, mode: CacheMode, epoch: Epoch | None = None
) -> PreparedRequest:
    """A request that may write to the cache gives the `epoch` in which it came."""
    await take_turn(tenant.id)  # this and the routing that follows run on the event loop
    model, tokenizer = group.model, group.tokenizer
    root = model.root(tenant.salt, request.cache_salt)
    partition = _partition(tenant, root, mode, epoch)
    wanted = request.retention if mode == CacheMode.ON else []
    positions = [item.end for item in wanted if isinstance(item.end, InMessage | AfterTool)]
    if isinstance(request.prompt, bytes):
        ids = np.frombuffer(request.prompt, "<u4")
        _check_length(len(ids), model.context_tokens)
        if ids.max() >= model.vocab_size:
            raise invalid(str(prompt_problem(ids.tolist(), model.vocab_size, model.context_tokens)))
        packed, position_tokens, images = request.prompt, [], None
    else:
        encoded, images = await _encode(tenant, request, group, root, mode, partition, positions, model.context_tokens)
        packed, position_tokens = encoded.packed, encoded.position_tokens
        _check_length(len(packed) // TOKEN_BYTES, model.context_tokens)
    prompt_tokens = len(packed) // TOKEN_BYTES  # retention ends there, also if an answer is appended for another worker
    ends = {None: prompt_tokens} | dict(zip(positions, position_tokens, strict=True))
    lengths = [min(item.end, prompt_tokens) if isinstance(item.end, int) else ends[item.end] for item in wanted]
    retention = [pb.Retention(ttl_s=item.ttl_s, tokens=n) for item, n in zip(wanted, lengths, strict=True) if n]
    plan = await plan_fairly(tenant.id, request, tokenizer, packed)
    request = _for_model(request, tokenizer, plan)
    return PreparedRequest(tenant, request, model, tokenizer, mode, root, partition, packed, retention, plan, images)


async def tokenize(tenant: Tenant, request: Request, group: WorkerGroup, mode: CacheMode, epoch: Epoch) -> bytes:
    """A prompt's packed tokens. It may be longer than the context, for clients count in order to find that out."""
    if isinstance(request.prompt, bytes):
        return request.prompt
    root = group.model.root(tenant.salt, request.cache_salt)
    limit = max(2 * group.model.context_tokens, _MIN_COUNTED_TOKENS)
    encoded, _ = await _encode(tenant, request, group, root, mode, _partition(tenant, root, mode, epoch), [], limit)
    return encoded.packed


def _partition(tenant: Tenant, root: Key, mode: CacheMode, epoch: Epoch | None) -> CachePartition:
    """The router's own caches are shared exactly as far as blocks are, and follow the same rules."""
    max_age_s = tenant.policy.max_age_s or math.inf
    return partition_for(max_age_s if mode == CacheMode.ON else 0, root, tenant.owner, time.monotonic(), epoch)


async def _encode(
    tenant: Tenant,
    request: Request,
    group: WorkerGroup,
    root: Key,
    mode: CacheMode,
    partition: CachePartition,
    positions: list[InMessage | AfterTool],
    limit: int,
) -> tuple[Encoded, PromptImages | None]:
    assert not isinstance(request.prompt, bytes)
    if request.images:
        check_takes_images(request, group)
    special_tokens = tenant.special_tokens_in_chats
    encoded = await group.tokenizer.encode(
        partition.scope, request.prompt, positions, limit, partition.tenant, special_tokens, tenant.id, partition.epoch
    )
    if not request.images:
        return encoded, None
    if mode == CacheMode.OFF:  # so that the worker finds no processed image either
        root = Key(secrets.token_bytes(KEY_BYTES))
    images = await expand_images(tenant, request, group, root, partition, encoded.packed, limit)
    position_tokens = list(map(images.to_expanded, encoded.position_tokens))
    return Encoded(images.expansion.apply(encoded.packed), position_tokens), images


def _check_length(prompt_tokens: int, context_tokens: int) -> None:
    if prompt_tokens > context_tokens:
        raise ContextOverflow(context_tokens, prompt_tokens)
    if problem := length_problem(prompt_tokens, context_tokens):
        raise invalid(problem)


def _for_model(request: Request, tokenizer: ModelTokenizer, plan: AnswerPlan | None) -> Request:
    """With the model's sampling defaults, the grammar, and the fields that this model cannot honour."""
    sampling, chat, ignored = request.sampling, request.prompt, list[str]()
    if defaults := {
        name: value for name, value in tokenizer.sampling_defaults.items() if name in request.left_to_model
    }:
        sampling = msgspec.structs.replace(sampling, **defaults | {"top_k": int(defaults.get("top_k", sampling.top_k))})
    if isinstance(chat, Chat) and (chat.effort or chat.template_kwargs):
        ignored += tokenizer.dialect(chat).ignored_fields(chat)
    if plan:
        ignored += [f"the schema of the tool {quoted(name)}" for name in plan.unenforced]
    grammar = plan.grammar if plan else request.grammar
    if not (defaults or ignored or grammar):
        return request
    return dataclasses.replace(
        request, sampling=sampling, grammar=grammar, ignored_fields=(*request.ignored_fields, *ignored)
    )
