"""The counters and histograms of requests. Each is counted when it ends, as docs/operating/monitoring.md says."""

import copy
from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct

from kvtier.v1 import admin_pb2
from kvtier_router.explain.reasons import MissReason
from kvtier_router.telemetry.exposition import BOUNDS_S, Family, Histogram, label_text
from kvtier_router.telemetry.labels import LabelLimits, Labels, LabelTable
from kvtier_router.telemetry.record import FirstToken, RequestRecord, RequestStatus

_TIERS = ("device", "host", "disk", "peer")
_STAGES = ("router", "queue", "load", "prefill", "decode")
_REASONS = tuple(MissReason)

_COUNTERS = (
    _REQUESTS := Family("kvtier_requests_total", "Requests that have ended.", "status", tuple(RequestStatus)),
    _ANSWERED := Family("kvtier_answered_requests_total", "Requests that got a token."),
    _HITS := Family("kvtier_hit_requests_total", "Requests with a hit, by the furthest tier used.", "tier", _TIERS),
    _PROMPT := Family("kvtier_prompt_tokens_total", "Prompt tokens of answered requests."),
    _CACHED := Family("kvtier_cached_tokens_total", "Prompt tokens that came from the cache.", "tier", _TIERS),
    _GENERATED := Family("kvtier_generated_tokens_total", "Tokens of answers."),
    _MISSES := Family("kvtier_miss_requests_total", "Requests with a miss reason.", "reason", _REASONS),
    _LOST := Family("kvtier_miss_tokens_total", "Reusable prompt tokens that were computed.", "reason", _REASONS),
    _PREDICTED := Family("kvtier_predicted_tokens_total", "Cached tokens that the router expected."),
    _MISPREDICTED := Family(
        "kvtier_mispredicted_tokens_total", "Cached tokens fewer or more than expected.", "got", ("fewer", "more")
    ),
    _SAVED := Family("kvtier_prefill_saved_seconds_total", "Estimated time to compute the cached tokens."),
    _COMPUTE := Family(
        "kvtier_compute_seconds_total", "Estimated time that workers computed.", "stage", ("prefill", "decode")
    ),
    _SPENT := Family("kvtier_stage_seconds_total", "Time of answered requests, by where it went.", "stage", _STAGES),
)
_TTFT = Family("kvtier_ttft_seconds", "From a request's arrival to its first token.")
_INTER_TOKEN = Family("kvtier_inter_token_seconds", "From one token to the next.")
_TOTAL = Family("kvtier_request_seconds", "From a successful request's arrival to its end.")
_WORKER_STAGES = {
    "queue": Family("kvtier_queue_seconds", "Waiting on the worker."),
    "load": Family("kvtier_load_seconds", "Loading blocks into the device, for requests that did."),
    "prefill": Family("kvtier_prefill_seconds", "Computing up to the first token."),
}
_HISTOGRAMS = (_TTFT, _INTER_TOKEN, _TOTAL, *_WORKER_STAGES.values())

_Counts = defaultdict[tuple[Family, str], float]
_Times = dict[Family, Histogram]


class MetricsDelta(Struct):
    """What a secondary has counted since its last report. Families go by their indices in the lists above."""

    unlabelled: dict[RequestStatus, int]
    counts: list[tuple[Labels, list[tuple[int, str, float]]]]
    times: list[tuple[Labels, list[Histogram]]]


class RequestMetrics:
    def __init__(self, limits: LabelLimits) -> None:
        self._limits = limits
        self._clear()

    def _clear(self) -> None:
        limits = self._limits
        self._counts: LabelTable[_Counts] = LabelTable(limits, lambda: defaultdict(float))
        self._times: LabelTable[_Times] = LabelTable(limits, lambda: {family: Histogram() for family in _HISTOGRAMS})
        self._unlabelled = dict.fromkeys(RequestStatus, 0)  # requests that ended before their model was known
        self._totals: _Counts = defaultdict(float)
        self._ttft = Histogram()

    def add(self, record: RequestRecord, now: float) -> None:
        if not (record.labels.model or record.status == RequestStatus.LIMITED):  # limits apply before the body is read
            self._unlabelled[record.status] += 1
            self._totals[_REQUESTS, record.status] += 1
            return
        labels, counts = self._counts.row(record.labels, now)
        for family, value, amount in _amounts(record, now):
            counts[family, value] += amount
            self._totals[family, value] += amount
        _, times = self._times.row(labels._replace(route="", prompt_version=""), now)
        if first := record.first:
            self._ttft.add(first.at - record.arrived_at)
            _add_times(times, record, first, now)

    def take(self, now: float) -> MetricsDelta:
        """All that has been counted. Counting starts again from zero."""
        delta = MetricsDelta(self._unlabelled, [], [])
        for labels, counts in self._counts.rows(now):
            amounts = [(_COUNTERS.index(family), value, amount) for (family, value), amount in counts.items()]
            delta.counts.append((labels, amounts))
        for labels, times in self._times.rows(now):
            delta.times.append((labels, [times[family] for family in _HISTOGRAMS]))
        self._clear()
        return delta

    def merge(self, delta: MetricsDelta, now: float) -> None:
        """As if its requests had ended here, now. So one table decides which labels have series, and when they go."""
        for status, count in delta.unlabelled.items():
            self._unlabelled[status] += count
            self._totals[_REQUESTS, status] += count
        for labels, amounts in delta.counts:
            _, counts = self._counts.row(labels, now)
            for index, value, amount in amounts:
                counts[_COUNTERS[index], value] += amount
                self._totals[_COUNTERS[index], value] += amount
        for labels, histograms in delta.times:
            _, times = self._times.row(labels, now)
            for family, histogram in zip(_HISTOGRAMS, histograms, strict=True):
                times[family].merge(histogram)
                if family is _TTFT:
                    self._ttft.merge(histogram)

    def traffic(self, in_flight: int) -> admin_pb2.Traffic:
        def totals(family: Family) -> dict[str, int]:
            return {value: int(self._totals[family, value]) for value in family.values}

        return admin_pb2.Traffic(
            requests=sum(totals(_REQUESTS).values()),
            failed=sum(count for status, count in totals(_REQUESTS).items() if RequestStatus(status).failed),
            hit_requests=sum(totals(_HITS).values()),
            prompt_tokens=totals(_PROMPT)[""],
            cached_tokens=totals(_CACHED),
            miss_reasons={reason: count for reason, count in totals(_MISSES).items() if count},
            ttft_bounds_s=BOUNDS_S,
            ttft_counts=self._ttft.counts,
            ttft_sum_s=self._ttft.sum_s,
            in_flight=in_flight,
        )

    def lines(self, now: float) -> Iterator[str]:
        """Requests may end between two items. Rows are copied first, so that a ratio's two sides agree."""
        rows = []
        for labels, counts in self._counts.rows(now):
            rows.append((_text(labels), copy.copy(counts)))
            yield ""
        for family in _COUNTERS:
            yield family.head()
            for value in family.values:
                own = label_text([(family.label, value)])
                if family is _REQUESTS:
                    yield family.line(own, self._unlabelled[RequestStatus(value)])
                for text, counts in rows:
                    yield family.line(f"{text},{own}" if own else text, counts.get((family, value), 0))
        times = [(_text(labels), row) for labels, row in self._times.rows(now)]
        for family in _HISTOGRAMS:
            yield family.head("histogram")
            for text, row in times:
                yield from family.histogram_lines(text, row[family])


def _text(labels: Labels) -> str:
    return label_text(zip(Labels._fields, labels, strict=True))


def _amounts(record: RequestRecord, now: float) -> Iterator[tuple[Family, str, float]]:
    yield _REQUESTS, record.status, 1
    if not (first := record.first):
        return
    report = first.report
    yield _ANSWERED, "", 1
    yield _PROMPT, "", first.prompt_tokens
    yield _GENERATED, "", record.tokens
    if used := [(tier, tokens) for tier in _TIERS if (tokens := getattr(report.by_tier, tier))]:
        yield _HITS, used[-1][0], 1
        yield from ((_CACHED, tier, tokens) for tier, tokens in used)
        yield _SAVED, "", first.saved_s
    if report.miss_reason:
        reason = report.miss_reason if report.miss_reason in _REASONS else MissReason.UNKNOWN
        yield _MISSES, reason, 1
        yield _LOST, reason, first.lost_tokens
    yield _PREDICTED, "", first.predicted_tokens
    if surplus := first.surplus_tokens:
        yield _MISPREDICTED, "more" if surplus > 0 else "fewer", abs(surplus)
    yield _COMPUTE, "prefill", first.computed_s
    yield _COMPUTE, "decode", record.decode_share_s
    stages_s = first.worker_stages_s()
    yield from ((_SPENT, stage, seconds) for stage, seconds in stages_s.items())
    yield _SPENT, "router", max(first.at - record.arrived_at - sum(stages_s.values()), 0)
    yield _SPENT, "decode", now - first.at


def _add_times(times: _Times, record: RequestRecord, first: FirstToken, now: float) -> None:
    times[_TTFT].add(first.at - record.arrived_at)
    times[_INTER_TOKEN].merge(record.inter_token)
    if record.status == RequestStatus.OK:
        times[_TOTAL].add(now - record.arrived_at)
    for stage, seconds in first.worker_stages_s().items():
        if seconds or stage != "load":
            times[_WORKER_STAGES[stage]].add(seconds)
