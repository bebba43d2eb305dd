"""One request, from its choice of worker to the reason in its report.

cached here <  expected   the block vanished on the way, or the request that was to compute it came later
cached here <  longest    another worker held it
cached here == longest    no worker held it: the judge's finding, made before the request could change that
cached here >  longest    the index was behind
"""

import time

from kvtier.core.keys import Key, reusable_blocks
from kvtier.core.modes import CacheMode
from kvtier.v1 import inference_pb2 as inference
from kvtier_router.explain import chat_parts
from kvtier_router.explain.candidates import shortlist, weighed
from kvtier_router.explain.classifier import Gap, MissClassifier
from kvtier_router.explain.reasons import Finding, Reason, Why
from kvtier_router.explain.records import Record
from kvtier_router.fleet.roster import Group, Roster
from kvtier_router.index.index import Index, Match
from kvtier_router.request import Chat
from kvtier_router.routing.request_state import FailoverCause, RequestState

_GONE = (FailoverCause.DIED, FailoverCause.REFUSED)
_FROM_WORKER: dict[str, Why] = {Reason.RECOMPUTE_FASTER: Why.RECOMPUTED, Reason.LOAD_FAILED: Why.UNREADABLE}


class MissTrace:
    def __init__(self, course: RequestState, record: Record, index: Index, judge: MissClassifier) -> None:
        self._course = course
        self._record = record
        self._index = index
        self._judge = judge
        self._routed_s = 0.0
        self._gap: Gap | None = None  # where the longest match in the fleet ends
        self._at_gap: Finding | None = None  # unless that is the whole prompt
        self._before_gap = Finding(Why.STALE)
        self._matches: list[Match] = []

    def routed(self, roster: Roster, group: Group, keys: list[Key]) -> None:
        """For each attempt until one answers, before it counts as load."""
        job, choice, record = self._course.job, self._course.choice, self._record
        reusable = reusable_blocks(job.prompt_tokens, job.model.block_size)
        record.routed_at_s, record.state = time.time(), "waits for its first token"
        record.tenant, record.owner, record.prompt_tokens = job.tenant.id, job.tenant.owner, job.prompt_tokens
        record.reusable_tokens, record.workers = reusable * job.model.block_size, len(choice.options)
        record.keeps_text = bool(job.owner.scope) and not job.tenant.policy.max_age_s
        record.weighed(weighed(choice, shortlist(choice.options)))
        if not (keys and reusable):
            return
        before, self._routed_s = self._gap, time.monotonic()
        gap = self._gap = self._find_gap(roster, group, keys, reusable)
        if gap.depth == reusable:
            self._at_gap = None
        elif not (before and before.job is job and before.depth == gap.depth):
            self._at_gap = self._judge.gap(gap, self._routed_s)

    async def answered(self, report: inference.CacheReport) -> None:
        job, record, gap = self._course.job, self._record, self._gap
        report.request_id = self._course.request_id
        finding = self._finding(report)
        if finding and finding.why.reason == Reason.DIVERGED:
            finding = await self._locate(finding, report)
        if finding and finding.why == Why.NEW and job.cache_mode == CacheMode.READ_ONLY:
            finding = Finding(Why.READ_ONLY)
        if finding:
            report.miss_reason = finding.why.reason
        else:
            report.ClearField("miss_reason")
        record.report, record.finding, record.state = report, finding, ""
        if gap:
            self._judge.served(gap, self._at_gap is not None, time.monotonic())

    def _find_gap(self, roster: Roster, group: Group, keys: list[Key], reusable: int) -> Gap:
        course, estimator = self._course, self._course.choice.estimator
        assert estimator
        views, matches = list(estimator.workers), estimator.matches
        if len(siblings := group.views) > len(views):
            others = list(set(siblings).difference(views))
            views, matches = views + others, matches + self._index.match([v.mirror for v in others], keys[:reusable])
        self._matches, lengths = matches, [match.blocks for match in matches]
        depth = max(lengths)
        if depth * estimator.block_size > course.choice.cached_tokens:
            holder = views[number := lengths.index(depth)]
            why = Why.ROUTED if number < len(estimator.workers) else Why.HOLDER_UNAVAILABLE
            self._before_gap = Finding(Why.WORKER_LOST if course.passed.get(holder) in _GONE else why, 0.0, holder.name)
        holders = [view for view, length in zip(views, lengths, strict=True) if length == depth]
        return Gap(course.job, keys, depth, holders, roster.addresses)

    def _finding(self, report: inference.CacheReport) -> Finding | None:
        job, gap, reusable_tokens = self._course.job, self._gap, self._record.reusable_tokens
        if not reusable_tokens:
            return Finding(Why.TOO_SHORT)
        if report.cached_tokens >= reusable_tokens:
            return None
        if not gap:
            return Finding(Why.OFF)
        if report.miss_reason:
            return Finding(_FROM_WORKER.get(report.miss_reason, Why.STALE))
        depth, now = report.cached_tokens // job.model.block_size, time.monotonic()
        if report.cached_tokens < self._course.choice.cached_tokens:
            if any(depth < max(match.settled, match.stored) for match in self._matches):
                return self._judge.vanished(gap.keys[depth], self._routed_s, now)
            return self._judge.unannounced(gap.keys[depth], now)
        if depth < gap.depth:
            return self._before_gap
        return self._at_gap if depth == gap.depth else self._judge.unannounced(gap.keys[depth], now)

    async def _locate(self, finding: Finding, report: inference.CacheReport) -> Finding:
        job, start = self._course.job, report.cached_tokens
        end, parts = start + job.model.block_size, []
        if self._gap and isinstance(chat := job.request.prompt, Chat):
            overlap = await job.tokenizer.overlap(job.owner, chat, range(start, end), job.model.context_tokens)
            sketch, shelf = self._gap.sketch(), self._judge.shelf(job)
            if finding.why == Why.DIVERGED and chat_parts.only_new_turn(
                chat, overlap, lambda place: sketch.part(chat, place) in shelf
            ):
                return Finding(Why.NEW)
            parts = [chat_parts.name_of(chat, place) for place in overlap.places]
        report.divergence.CopyFrom(inference.Divergence(from_token=start, to_token=end, parts=parts))
        return finding
