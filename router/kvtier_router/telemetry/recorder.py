"""Where each request's record goes when the request ends."""

import contextlib
import logging
import re
import time
from collections.abc import Callable, Iterator

from kvtier.runtime.logs import REQUEST_ID
from kvtier.v1 import admin_pb2
from kvtier_router.telemetry.exposition import Family
from kvtier_router.telemetry.labels import LabelLimits
from kvtier_router.telemetry.record import Record
from kvtier_router.telemetry.request_metrics import RequestMetrics, Tally
from kvtier_router.telemetry.settings import RequestLog, TelemetrySettings

log = logging.getLogger(__name__)

_IN_FLIGHT = Family("kvtier_requests_in_flight", "Requests that this router has now.")
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")


class Telemetry:
    """`trace` makes a record's spans and returns the trace's id. A scraper must show `token`, if there is one."""

    def __init__(
        self,
        settings: TelemetrySettings | None = None,
        trace: Callable[[Record, float], str] | None = None,
        token: str = "",
    ) -> None:
        settings = settings or TelemetrySettings.model_validate({})
        limits = LabelLimits(settings.metrics_max_tenants, settings.metrics_max_routes, settings.metrics_tenant_routes)
        self.token = token
        self._metrics = RequestMetrics(limits)
        self._request_log: RequestLog = settings.request_log or "off"
        self._trace = trace
        self._in_flight = 0
        self._in_flight_elsewhere: dict[int, int] = {}  # by the number of the router's process

    @property
    def in_flight(self) -> int:
        return self._in_flight + sum(self._in_flight_elsewhere.values())

    @contextlib.contextmanager
    def recording(self, record: Record) -> Iterator[Record]:
        """Around all of a request. What is logged meanwhile carries its id."""
        self._in_flight += 1
        REQUEST_ID.set(record.request_id)
        try:
            yield record
        finally:
            self._in_flight -= 1
            self._finish(record, time.monotonic())
            REQUEST_ID.set("")

    def traffic(self) -> admin_pb2.Traffic:
        return self._metrics.traffic(self.in_flight)

    def lines(self, now: float) -> Iterator[str]:
        yield _IN_FLIGHT.head() + _IN_FLIGHT.line("", self.in_flight)
        yield from self._metrics.lines(now)

    def take(self, now: float) -> Tally:
        """What has been counted since the last time, for another process to `absorb`."""
        return self._metrics.take(now)

    def absorb(self, tally: Tally, process: int, in_flight: int) -> None:
        self._metrics.absorb(tally, time.monotonic())
        self._in_flight_elsewhere[process] = in_flight

    def _finish(self, record: Record, now: float) -> None:
        self._metrics.add(record, now)
        trace_id = self._trace(record, now) if self._trace else ""
        if self._request_log == "all" or (self._request_log == "failed" and record.status.failed):
            facts = record.facts() | {"total_ms": round((now - record.arrived_at) * 1000, 3)}
            if trace_id := trace_id or _callers_trace_id(record):
                facts["trace_id"] = trace_id
            log.info("request", extra={"facts": facts})


def _callers_trace_id(record: Record) -> str:
    return match[1] if (match := _TRACEPARENT.match(record.traceparent)) else ""
