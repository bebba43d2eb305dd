"""The state of one request across its attempts: its prompt, its answer so far, and the workers that failed it."""

import enum
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from kvtier.core.blocks import Peer
from kvtier.core.keys import TOKEN_BYTES, Key, block_keys, pack_tokens, reusable_blocks
from kvtier.core.media import image_extras
from kvtier.core.modes import CacheMode
from kvtier.fairness.tenant_cache import CachePartition
from kvtier.runtime.wire_sampling import options_of
from kvtier.v1 import inference_pb2 as inference
from kvtier.v1 import worker_pb2 as pb
from kvtier_router.answers.plan import AnswerPlan
from kvtier_router.fleet.connection import ServedModel
from kvtier_router.fleet.snapshot import FleetSnapshot, WorkerGroup
from kvtier_router.fleet.view import WorkerView
from kvtier_router.images.expansion import PromptImage, PromptImages
from kvtier_router.request import Request
from kvtier_router.routing.policy import Choice
from kvtier_router.tenancy.tenants import Tenant
from kvtier_router.text.tokenizing import ModelTokenizer

MAX_LOST_WORKERS = 3


class FailoverCause(enum.StrEnum):
    """Why a request left a worker."""

    DIED = enum.auto()
    SILENT = enum.auto()
    STALLED = enum.auto()
    DRAINING = enum.auto()
    FULL = enum.auto()
    REFUSED = enum.auto()


WORKER_GONE = (FailoverCause.DIED, FailoverCause.REFUSED)  # such a worker cannot serve its blocks to a peer either


@dataclass(frozen=True, slots=True)
class Failure:
    cause: FailoverCause
    message: str


@dataclass(frozen=True, slots=True, repr=False)
class PreparedRequest:
    """A request, ready for any worker of one group."""

    tenant: Tenant
    request: Request
    model: ServedModel
    tokenizer: ModelTokenizer
    cache_mode: CacheMode
    root: Key
    partition: CachePartition  # where the router caches its tokens and keys
    packed_tokens: bytes
    retention: list[inference.Retention]
    plan: AnswerPlan | None = None
    images: PromptImages | None = None

    @property
    def placed_images(self) -> Sequence[PromptImage]:
        return self.images.placed if self.images else ()

    @property
    def prompt_tokens(self) -> int:
        return len(self.packed_tokens) // TOKEN_BYTES

    @property
    def reusable_blocks(self) -> int:
        """With a draft that reads far ahead, the last full block may have no key."""
        return min(
            reusable_blocks(self.prompt_tokens, self.model.block_size),
            max(self.prompt_tokens - self.model.lookahead_tokens, 0) // self.model.block_size,
        )

    def key_extras(self) -> dict[int, bytes]:
        if not self.images:
            return {}
        return image_extras(self.root, self.images.placed, self.model.block_size, self.model.lookahead_tokens)

    def block_keys(self) -> list[Key]:
        """Made anew, without the router's cache."""
        size, ahead = self.model.block_size, self.model.lookahead_tokens
        return block_keys(self.root, self.packed_tokens, size, self.key_extras(), ahead)

    @property
    def max_tokens(self) -> int:
        return min(self.request.sampling.max_tokens, self.model.context_tokens)


@dataclass(slots=True, repr=False)
class RequestState:
    """A request in progress. `prepared` and `choice` are of its latest attempt. The first token fixes the weights."""

    request_id: str
    request: Request
    model_name: str
    prepare: Callable[[WorkerGroup], Awaitable[PreparedRequest]]
    only_worker: str = ""  # a name or an address, if no other worker may take it
    preferred_worker: WorkerView | None = None  # it gets the first attempt, if it is eligible
    prepared: PreparedRequest = field(init=False)
    choice: Choice = field(init=False)
    report: inference.CacheReport = field(init=False)  # from the first token on
    answer: list[int] = field(default_factory=list)
    purge_position: int = 0  # of the router's purge log when the request came
    is_barred: bool = False  # a purge keeps its latest attempt out of the cache
    attempts: int = 0
    failure: Failure | None = None  # the latest
    skipped: dict[WorkerView, FailoverCause] = field(default_factory=dict)  # not to be asked again before a pause
    waited_s: float = 0.0  # since a worker last had it
    lost_workers: int = 0  # workers that died or hung under it
    hung: set[str] = field(default_factory=set)  # the addresses of those that hung, so that each counts once
    dead: set[WorkerView] = field(default_factory=set)  # those that died, which the fleet may not show yet

    @property
    def scores_prompt(self) -> bool:
        """Whether the next attempt asks for the prompt's log-probabilities, and so can hit nothing."""
        return self.request.sampling.prompt_logprobs and not self.answer

    @property
    def tokens(self) -> int:
        return self.prepared.prompt_tokens + len(self.answer)

    def packed_tokens(self) -> bytes:
        return self.prepared.packed_tokens + pack_tokens(self.answer)

    def groups(self, snapshot: FleetSnapshot) -> list[WorkerGroup]:
        groups = snapshot.groups.get(self.model_name, [])
        if self.answer:
            return [group for group in groups if group.model == self.prepared.model]
        return groups

    def eligible_workers(self, group: WorkerGroup, snapshot: FleetSnapshot) -> list[WorkerView]:
        """The workers to choose from. A stalled one may only be slow, so it is better than none."""
        # If none has room for a prompt, the largest refuses it and names its limit.
        needed = self.tokens if self.answer else min(self.tokens, group.device_tokens)
        views: list[WorkerView] = []
        for kind in (group.ready, group.stalled):
            if self.only_worker:
                kind = [view for view in kind if self.only_worker in (view.name, snapshot.addresses[view])]
            views = views or [view for view in kind if view.device_tokens >= needed and view not in self.skipped]
        if self.preferred_worker and not self.attempts and self.preferred_worker in views:
            return [self.preferred_worker]
        if self.answer and views:  # an answer ends where the pool is full, so a move must not shorten it needlessly
            whole = min(self.prepared.prompt_tokens + self.prepared.max_tokens - 1, self.prepared.model.context_tokens)
            needed = min(whole, max(view.device_tokens for view in views))
            return [view for view in views if view.device_tokens >= needed]
        return views

    def worker_request(self, request_id: str, packed_tokens: bytes, choice: Choice) -> pb.WorkerGenerateRequest:
        prepared = self.prepared
        tenant, model, sampling = prepared.tenant, prepared.model, prepared.request.sampling
        if sampling.min_tokens > prepared.max_tokens:
            sampling = replace(sampling, min_tokens=prepared.max_tokens)
        request = pb.WorkerGenerateRequest(
            request_id=request_id,
            fingerprint=model.fingerprint,
            adapter_digest=model.adapter_digest,
            token_ids=packed_tokens,
            answered_tokens=len(self.answer),
            tenant_salt=tenant.salt,
            cache_salt=prepared.request.cache_salt,
            tenant=tenant.id,
            owner=tenant.owner,
            generation=tenant.generation,
            policy=tenant.policy,
            cache_mode="CACHE_MODE_OFF" if self.is_barred else f"CACHE_MODE_{prepared.cache_mode.name}",
            purges_seen=choice.worker.purges.seen,
            retention=prepared.retention,
            memory_only=prepared.request.memory_only,
            max_tokens=prepared.max_tokens - len(self.answer),
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=min(sampling.top_k, model.vocab_size),
            seed=sampling.seed,
            ignore_eos=sampling.ignore_eos,
            logprobs=sampling.logprobs,
            sampling=options_of(sampling),
            prompt_logprobs=self.scores_prompt,
            grammar=prepared.request.grammar,
            expected_cached_tokens=choice.cached_tokens,
            shared_blocks=choice.shared_blocks,
            peer=_hint(choice.peer) if choice.peer else None,
        )
        if prepared.images:
            request.unexpanded_token_ids = prepared.images.unexpanded
            request.processed_image_bytes = prepared.images.expansion.processed_bytes
            for image in prepared.images.placed:
                request.images.add(digest=image.digest, data=image.data, offset=image.offset, length=image.length)
        return request


def _hint(peer: Peer) -> pb.PeerHint:
    return pb.PeerHint(address=peer.address, blocks=peer.blocks, partial_tokens=peer.partial_tokens)
