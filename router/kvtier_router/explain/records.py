"""Compact records of how the latest requests were routed. An explanation is made only when someone asks."""

import itertools
from collections import deque
from collections.abc import Iterator

import msgspec
from msgspec import Struct

from kvtier.v1 import admin_pb2 as admin
from kvtier.v1 import inference_pb2 as inference
from kvtier_router.explain.candidates import Candidate
from kvtier_router.explain.chat_parts import without_text
from kvtier_router.explain.reasons import Diagnosis, MissCause

MAX_RECORDS = 50_000
_BATCH = 1024

_decode = msgspec.msgpack.Decoder(list[Candidate]).decode


class RoutingRecord(Struct, gc=False):
    model: str
    routed_at: float  # by the wall clock
    progress: str = "waits for a worker"  # empty once it has a token
    diagnosis: Diagnosis | None = None
    keeps_text: bool = False  # whether it may keep the name of a tool in which the prompt diverged
    opening: int = 0  # a digest of the prompt's start, kept only with `keeps_text`
    salt_digest: int = 0
    tenant: str = ""
    owner: str = ""
    prompt_tokens: int = 0
    reusable_tokens: int = 0
    workers: int = 0
    candidates: bytes = msgspec.msgpack.encode([])
    report: inference.CacheReport | bytes = b""  # serialized only at the end, since the pipeline adds to it

    def set_candidates(self, candidates: list[Candidate]) -> None:
        self.candidates = msgspec.msgpack.encode(candidates)

    def close(self) -> None:
        if not isinstance(self.report, bytes):
            self.report = self.report.SerializeToString()
        if not self.keeps_text:
            self.drop_text()

    def drop_text(self) -> None:
        self.keeps_text, self.opening, self.salt_digest = False, 0, 0
        if isinstance(self.report, bytes) and b"tools[" in self.report:
            report = inference.CacheReport.FromString(self.report)
            report.divergence.parts[:] = list(map(without_text, report.divergence.parts))
            self.report = report.SerializeToString()

    def explanation(self, request_id: str, earlier: Iterator["RoutingRecord"]) -> admin.Explanation:
        report = inference.CacheReport.FromString(self.report) if isinstance(self.report, bytes) else self.report
        other_salt = not report.cached_tokens and self._changed_salt(earlier)
        explanation = admin.Explanation(
            report=report,
            tenant=self.tenant,
            model=self.model,
            routed_at_s=self.routed_at,
            prompt_tokens=self.prompt_tokens,
            reusable_tokens=self.reusable_tokens,
            summary=self._summary(report, Diagnosis(MissCause.OTHER_SALT) if other_salt else self.diagnosis),
            candidates=[candidate.message() for candidate in _decode(self.candidates)],
            workers_considered=self.workers,
        )
        explanation.report.request_id = request_id
        if other_salt:
            explanation.report.miss_reason = MissCause.OTHER_SALT.reason
            explanation.report.ClearField("divergence")
        return explanation

    def _changed_salt(self, earlier: Iterator["RoutingRecord"]) -> bool:
        """It is worked out only when an operator asks, so neither a caller's report nor its timing can show it."""
        if not (self.opening and self.diagnosis and self.diagnosis.cause in (MissCause.NEW, MissCause.REJOINED)):
            return False
        salts = {each.salt_digest for each in earlier if each.opening == self.opening and each.owner == self.owner}
        return bool(salts) and self.salt_digest not in salts

    def _summary(self, report: inference.CacheReport, diagnosis: Diagnosis | None) -> str:
        if self.progress:
            return f"The request {self.progress}."
        if diagnosis:
            return diagnosis.summary(report, self.reusable_tokens)
        return f"All {self.reusable_tokens:,} reusable tokens were cached."


class RecentRequests:
    """Records by request id. They are kept in batches, since one dict under steady turnover doubles in size."""

    def __init__(self) -> None:
        self._batches: deque[dict[str, RoutingRecord]] = deque([{}])  # oldest first
        self._count = 0

    def add(self, request_id: str, record: RoutingRecord) -> None:
        if len(self._batches[-1]) >= _BATCH:
            self._batches.append({})
        self._batches[-1][request_id] = record
        if self._count < MAX_RECORDS:
            self._count += 1
            return
        oldest = self._batches[0]
        del oldest[next(iter(oldest))]
        if not oldest:
            self._batches.popleft()

    def drop_text(self, owner: str | None) -> None:
        for record in self._oldest_first():
            if record.keeps_text and owner in (None, record.owner):
                record.drop_text()

    def find(self, request_id: str) -> admin.Explanation | None:
        """A worker's id for a later attempt finds the request too."""
        request_id = request_id.partition(".")[0]
        if not (record := next((batch[request_id] for batch in self._batches if request_id in batch), None)):
            return None
        return record.explanation(
            request_id, itertools.takewhile(lambda each: each is not record, self._oldest_first())
        )

    def _oldest_first(self) -> Iterator[RoutingRecord]:
        return itertools.chain.from_iterable(batch.values() for batch in self._batches)
