"""What telemetry records about a request. It has none of the prompt or the answer, and no error's text."""

import enum
from dataclasses import dataclass, field

from grpc import StatusCode

from kvtier.v1 import inference_pb2 as pb
from kvtier_router.fleet.view import WorkerView
from kvtier_router.telemetry.exposition import Histogram
from kvtier_router.telemetry.labels import Labels

_RECOUNT_TOKENS = 16
_MAX_S = 1e9


class RequestStatus(enum.StrEnum):
    OK = enum.auto()
    CANCELLED = enum.auto()
    INVALID = enum.auto()
    UNAUTHENTICATED = enum.auto()
    LIMITED = enum.auto()
    UNAVAILABLE = enum.auto()
    ERROR = enum.auto()

    @property
    def failed(self) -> bool:
        return self not in (RequestStatus.OK, RequestStatus.CANCELLED)


_STATUSES = {
    StatusCode.CANCELLED: RequestStatus.CANCELLED,
    StatusCode.INVALID_ARGUMENT: RequestStatus.INVALID,
    StatusCode.NOT_FOUND: RequestStatus.INVALID,
    StatusCode.UNAUTHENTICATED: RequestStatus.UNAUTHENTICATED,
    StatusCode.RESOURCE_EXHAUSTED: RequestStatus.LIMITED,
    StatusCode.UNAVAILABLE: RequestStatus.UNAVAILABLE,
}


@dataclass(frozen=True, slots=True)
class FirstToken:
    at: float
    report: pb.CacheReport
    prompt_tokens: int
    reusable_tokens: int
    predicted_tokens: int
    saved_s: float  # this and the next are estimates, from the worker's speeds
    computed_s: float
    block_size: int = 1

    @property
    def surplus_tokens(self) -> int:
        """Over the prediction, in whole blocks: the router does not know where in a block a hit will end."""
        size = self.block_size
        return (self.report.cached_tokens // size - self.predicted_tokens // size) * size

    @property
    def lost_tokens(self) -> int:
        return max(self.reusable_tokens - self.report.cached_tokens, 0)

    def worker_stages_s(self) -> dict[str, float]:
        """The stages in order. An impossible time counts as 0, or one bad report would spoil a counter for good."""
        times_ms = {"queue": self.report.queue_ms, "load": self.report.load_ms, "prefill": self.report.prefill_ms}
        return {stage: ms / 1000 if 0 <= ms <= _MAX_S else 0.0 for stage, ms in times_ms.items()}


@dataclass(slots=True)
class RequestRecord:
    """One request's labels, status and monotonic times. It counts as cancelled until another status is set."""

    request_id: str
    arrived_at: float
    api: str = ""
    traceparent: str = ""
    tracestate: str = ""
    labels: Labels = field(default_factory=Labels)  # only the tenant, until the model is known to be served
    status: RequestStatus = RequestStatus.CANCELLED
    first: FirstToken | None = None
    tokens: int = 0
    inter_token: Histogram = field(default_factory=Histogram)
    decode_share_s: float = 0.0  # each gap, divided among the requests that the worker had
    _last_token_at: float = 0.0
    _batch_size: int = 1

    def token(self, now: float, worker: WorkerView) -> None:
        if self.tokens:
            self.inter_token.add(gap_s := now - self._last_token_at)
            self.decode_share_s += gap_s / self._batch_size
        if not self.tokens % _RECOUNT_TOKENS:
            self._batch_size = len(worker.load()) or 1
        self.tokens += 1
        self._last_token_at = now

    def fail(self, code: StatusCode) -> None:
        self.status = _STATUSES.get(code, RequestStatus.ERROR)

    def facts(self) -> dict[str, str | int | float]:
        """For a log line or a span. What is unknown or empty is left out."""
        texts = {"request_id": self.request_id, "api": self.api, "status": self.status.value, **self.labels._asdict()}
        facts: dict[str, str | int | float] = {name: text for name, text in texts.items() if text}
        if first := self.first:
            report, tiers = first.report, first.report.by_tier
            facts |= {
                "worker": report.worker,
                "prompt_tokens": first.prompt_tokens,
                "cached_tokens": report.cached_tokens,
                "device_tokens": tiers.device,
                "host_tokens": tiers.host,
                "disk_tokens": tiers.disk,
                "peer_tokens": tiers.peer,
                "predicted_tokens": first.predicted_tokens,
                "written_tokens": report.written_tokens,
                "generated_tokens": self.tokens,
                "queue_ms": report.queue_ms,
                "load_ms": report.load_ms,
                "prefill_ms": report.prefill_ms,
                "ttft_ms": report.ttft_ms,
            }
            if report.miss_reason:
                facts["miss_reason"] = report.miss_reason
        return facts
