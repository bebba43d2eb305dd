"""Prepares a request for one group of workers: its tokens, the root of its keys, and its retention."""

import math
import time

from kvtier.core.keys import TOKEN_BYTES, pack_tokens
from kvtier.core.modes import CacheMode
from kvtier.core.sampling import length_problem, prompt_problem
from kvtier.runtime.refusal import invalid
from kvtier.v1 import inference_pb2 as pb
from kvtier_router.fleet.snapshot import WorkerGroup
from kvtier_router.request import AfterTool, InMessage, Request
from kvtier_router.routing.request_state import PreparedRequest
from kvtier_router.tenancy.tenant_cache import partition_for
from kvtier_router.tenancy.tenants import Tenant


async def prepare(tenant: Tenant, request: Request, group: WorkerGroup, mode: CacheMode) -> PreparedRequest:
    model, tokenizer = group.model, group.tokenizer
    root = model.root(tenant.salt, request.cache_salt)
    # The router's own caches are shared exactly as far as blocks are, and follow the same rules.
    max_age_s = tenant.policy.max_age_s or math.inf
    partition = partition_for(max_age_s if mode == CacheMode.ON else 0, root, tenant.owner, time.monotonic())
    wanted = request.retention if mode == CacheMode.ON else []
    positions = [item.end for item in wanted if isinstance(item.end, InMessage | AfterTool)]
    if isinstance(request.prompt, list):
        if problem := prompt_problem(request.prompt, model.vocab_size, model.context_tokens):
            raise invalid(problem)
        packed, position_tokens = pack_tokens(request.prompt), []
    else:
        encoded = await tokenizer.encode(
            partition.scope,
            request.prompt,
            positions,
            model.context_tokens,
            partition.tenant,
            tenant.special_tokens_in_chats,
        )
        packed, position_tokens = encoded.packed, encoded.position_tokens
        if problem := length_problem(len(packed) // TOKEN_BYTES, model.context_tokens):
            raise invalid(problem)
    prompt_tokens = len(packed) // TOKEN_BYTES  # retention ends there, also if an answer is appended for another worker
    ends = {None: prompt_tokens} | dict(zip(positions, position_tokens, strict=True))
    lengths = [min(item.end, prompt_tokens) if isinstance(item.end, int) else ends[item.end] for item in wanted]
    retention = [pb.Retention(ttl_s=item.ttl_s, tokens=n) for item, n in zip(wanted, lengths, strict=True) if n]
    return PreparedRequest(tenant, request, model, tokenizer, mode, root, partition, packed, retention)
