"""Follows one request from its choice of worker to the miss reason in its report.

The worker's hit is compared with the one that the router expected, and with the longest match in the fleet:

    hit <  expected   the block vanished on the way, or the request that was to compute it came later
    hit <  longest    another worker held it
    hit == longest    no worker held it; the classifier said why at routing, before the request could change that
    hit >  longest    the index was behind

With groups of layers a match counts up to its last point to resume from. KV beyond that lacked a snapshot, unless the
block after that KV was removed, and has likely taken the snapshot with it.
"""

import time

from msgspec.structs import replace

from kvtier.core.keys import Key
from kvtier.core.modes import CacheMode
from kvtier.v1 import inference_pb2 as inference
from kvtier_router.explain import chat_parts
from kvtier_router.explain.candidates import candidates_of, shortlist
from kvtier_router.explain.classifier import FirstMiss, MissClassifier
from kvtier_router.explain.reasons import Diagnosis, MissCause, MissReason
from kvtier_router.explain.records import RoutingRecord
from kvtier_router.fleet.snapshot import FleetSnapshot, WorkerGroup
from kvtier_router.index.index import Index, Match
from kvtier_router.request import Chat
from kvtier_router.routing.request_state import WORKER_GONE, RequestState

_FROM_WORKER: dict[str, MissCause] = {
    MissReason.RECOMPUTE_FASTER: MissCause.RECOMPUTED,
    MissReason.LOAD_FAILED: MissCause.UNREADABLE,
}
_REMOVED = (MissReason.EVICTED, MissReason.EXPIRED, MissReason.PURGED, MissReason.LOAD_FAILED)


class MissTrace:
    def __init__(self, state: RequestState, record: RoutingRecord, index: Index, classifier: MissClassifier) -> None:
        self._state = state
        self._record = record
        self._index = index
        self._classifier = classifier
        self._routed_at = 0.0
        self._miss: FirstMiss | None = None  # where the longest KV in the fleet ends
        self._miss_diagnosis: Diagnosis | None = None  # None if that is the whole prompt
        self._resumable = 0  # blocks, on the worker that has most
        self._routing_diagnosis = Diagnosis(MissCause.STALE)  # for a hit that is shorter than that
        self._matches: list[Match] = []

    def routed(self, snapshot: FleetSnapshot, group: WorkerGroup, keys: list[Key]) -> None:
        """Call it for each attempt until one answers, before the attempt counts as load."""
        prepared, choice, record = self._state.prepared, self._state.choice, self._record
        reusable = prepared.reusable_blocks
        record.routed_at, record.progress = time.time(), "waits for its first token"
        record.tenant, record.owner, record.workers = prepared.tenant.id, prepared.tenant.owner, len(choice.options)
        record.prompt_tokens, record.reusable_tokens = prepared.prompt_tokens, reusable * prepared.model.block_size
        record.keeps_text = prepared.partition.is_writable and not prepared.tenant.policy.max_age_s
        record.set_candidates(candidates_of(choice, shortlist(choice.options)))
        if not (reusable and keys):
            return
        before, self._routed_at = self._miss, time.monotonic()
        miss = self._miss = self._find_first_miss(snapshot, group, keys, reusable)
        if miss.depth == reusable:
            self._miss_diagnosis = None
        elif not (before and before.prepared is prepared and before.depth == miss.depth):
            self._miss_diagnosis = self._classifier.classify(miss, self._routed_at)

    async def answered(self, report: inference.CacheReport, unusable_tokens: int) -> None:
        prepared, record, miss = self._state.prepared, self._record, self._miss
        report.request_id = self._state.request_id
        diagnosis = self._diagnose(report, unusable_tokens)
        if diagnosis and diagnosis.cause.reason == MissReason.DIVERGED:
            diagnosis = await self._locate(diagnosis, report)
        if diagnosis and diagnosis.cause == MissCause.NEW and prepared.cache_mode == CacheMode.READ_ONLY:
            diagnosis = Diagnosis(MissCause.READ_ONLY)
        if diagnosis:
            report.miss_reason = diagnosis.cause.reason
        else:
            report.ClearField("miss_reason")
        record.report, record.diagnosis, record.progress = report, diagnosis, ""
        if miss:
            if record.keeps_text:
                record.opening, record.salt_digest = miss.sketch().start(), hash(prepared.request.cache_salt)
            self._classifier.served(miss, self._miss_diagnosis is not None, time.monotonic())

    def _find_first_miss(
        self, snapshot: FleetSnapshot, group: WorkerGroup, keys: list[Key], reusable: int
    ) -> FirstMiss:
        state, estimator = self._state, self._state.choice.estimator
        assert estimator
        views, matches = list(estimator.workers), estimator.matches
        if len(siblings := group.views) > len(views):
            others = list(set(siblings).difference(views))
            views, matches = views + others, matches + self._index.match([v.mirror for v in others], keys[:reusable])
        self._matches, lengths = matches, [match.resumable for match in matches]
        depth = self._resumable = max(lengths)
        if depth * estimator.block_size > state.choice.cached_tokens:
            holder = views[number := lengths.index(depth)]
            cause = MissCause.ROUTED if number < len(estimator.workers) else MissCause.HOLDER_UNAVAILABLE
            if state.skipped.get(holder) in WORKER_GONE:
                cause = MissCause.WORKER_LOST
            elif (peer := holder.peer_address) and state.choice.worker.failing_peers.is_paused(peer, estimator.now):
                cause = MissCause.PEER_FAILING
            self._routing_diagnosis = Diagnosis(cause, worker=holder.name)
        if state.choice.worker.groups:
            depth = max(lengths := [match.blocks for match in matches])
        holders = [view for view, length in zip(views, lengths, strict=True) if length == depth]
        return FirstMiss(state.prepared, keys, depth, holders, snapshot.addresses)

    def _diagnose(self, report: inference.CacheReport, unusable_tokens: int) -> Diagnosis | None:
        prepared, miss, reusable_tokens = self._state.prepared, self._miss, self._record.reusable_tokens
        if not (reusable_tokens or report.cached_tokens):  # a hit may end inside a block
            return Diagnosis(MissCause.TOO_SHORT)
        if report.cached_tokens >= reusable_tokens:
            return None
        if not miss:
            return Diagnosis(MissCause.SCORED if self._state.scores_prompt else MissCause.OFF)
        if self._state.is_barred:
            is_withheld = self._state.choice.worker.purges.is_withholding
            return Diagnosis(MissCause.WITHHELD if is_withheld else MissCause.PURGED_MEANWHILE)
        if report.miss_reason:
            return Diagnosis(_FROM_WORKER.get(report.miss_reason, MissCause.STALE))
        size, choice, now = prepared.model.block_size, self._state.choice, time.monotonic()
        depth = report.cached_tokens // size
        kv_depth = min((report.cached_tokens + unusable_tokens) // size, len(miss.keys))
        if choice.cached_tokens <= report.cached_tokens:
            if depth < self._resumable:
                return self._routing_diagnosis
            kv_depth = max(kv_depth, miss.depth)
        diagnosis = self._why_kv_ends(miss, kv_depth, report.cached_tokens < choice.cached_tokens, now)
        if kv_depth <= depth or not choice.worker.groups or (diagnosis and diagnosis.cause.reason in _REMOVED):
            return diagnosis
        diagnosis = self._classifier.without_snapshot(miss.keys, depth, kv_depth, len(choice.worker.groups), now)
        return replace(diagnosis, unusable_tokens=kv_depth * size - report.cached_tokens)

    def _why_kv_ends(self, miss: FirstMiss, depth: int, is_short: bool, now: float) -> Diagnosis | None:
        """`is_short` says that the hit is shorter than the router expected."""
        if depth == miss.depth:
            return self._miss_diagnosis
        if depth == len(miss.keys):
            return None
        if is_short and any(depth < max(match.settled, match.stored) for match in self._matches):
            return self._classifier.vanished(miss.keys[depth], self._routed_at, now)
        return self._classifier.unannounced(miss.keys[depth], now)

    async def _locate(self, diagnosis: Diagnosis, report: inference.CacheReport) -> Diagnosis:
        prepared = self._state.prepared
        start = report.cached_tokens - report.cached_tokens % prepared.model.block_size
        end, parts = start + prepared.model.block_size, []
        if self._miss and isinstance(chat := prepared.request.prompt, Chat):
            tokens = range(start, end)
            if images := prepared.images:
                first = images.to_unexpanded(start)
                tokens = range(first, max(images.to_unexpanded(end), first + 1))
            overlap = await prepared.tokenizer.overlap(
                prepared.partition,
                chat,
                tokens,
                prepared.model.context_tokens,
                prepared.tenant.special_tokens_in_chats,
                prepared.tenant.id,
            )
            sketch, seen = self._miss.sketch(), self._classifier.digests_of(prepared)
            if overlap:
                if diagnosis.cause == MissCause.DIVERGED and chat_parts.only_new_turn(
                    chat, overlap, lambda position: sketch.part(chat, position) in seen
                ):
                    return Diagnosis(MissCause.NEW)
                parts = [chat_parts.name_of(chat, position) for position in overlap.positions]
        report.divergence.CopyFrom(inference.Divergence(from_token=start, to_token=end, parts=parts))
        return diagnosis
