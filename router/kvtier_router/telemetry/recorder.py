"""Sends each finished request's record to the metrics, the log and the traces, as the settings ask."""

import contextlib
import logging
import os
import re
import secrets
import time
from collections.abc import Callable, Iterator

from kvtier.core.errors import SetupError, one_line
from kvtier.runtime.datadir import read_secret
from kvtier.runtime.logs import REQUEST_ID, LogFormat
from kvtier.v1 import admin_pb2
from kvtier_router.telemetry.exposition import Family
from kvtier_router.telemetry.labels import LabelLimits
from kvtier_router.telemetry.record import RequestRecord
from kvtier_router.telemetry.request_metrics import MetricsDelta, RequestMetrics
from kvtier_router.telemetry.settings import RequestLog, TelemetrySettings

log = logging.getLogger(__name__)

_TRACES_PATH = "/v1/traces"
_IN_FLIGHT = Family("kvtier_requests_in_flight", "Requests that this router has now.")
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")


class Telemetry:
    """One process's telemetry. `trace` exports a record and returns its trace id. A scraper must show any `token`."""

    def __init__(
        self,
        settings: TelemetrySettings | None = None,
        trace: Callable[[RequestRecord, float], str] | None = None,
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
    def recording(self, record: RequestRecord) -> Iterator[RequestRecord]:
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

    def take(self, now: float) -> MetricsDelta:
        """What has been counted since the last time, for another process to `merge`."""
        return self._metrics.take(now)

    def merge(self, delta: MetricsDelta, process: int, in_flight: int) -> None:
        self._metrics.merge(delta, time.monotonic())
        self._in_flight_elsewhere[process] = in_flight

    def _finish(self, record: RequestRecord, now: float) -> None:
        self._metrics.add(record, now)
        trace_id = self._trace(record, now) if self._trace else ""
        if self._request_log == "all" or (self._request_log == "failed" and record.status.failed):
            facts = record.facts() | {"total_ms": round((now - record.arrived_at) * 1000, 3)}
            if trace_id := trace_id or _callers_trace_id(record):
                facts["trace_id"] = trace_id
            log.info("request", extra={"facts": facts})


def _callers_trace_id(record: RequestRecord) -> str:
    return match[1] if (match := _TRACEPARENT.match(record.traceparent)) else ""


@contextlib.contextmanager
def running_telemetry(settings: TelemetrySettings, log_format: LogFormat, *, exposed: bool) -> Iterator[Telemetry]:
    """`exposed` is whether there are tenants, who must not read about each other."""
    token = read_secret(settings.metrics_token_file) if settings.metrics_token_file else ""
    if exposed and not (token or settings.public_metrics):
        token = secrets.token_hex(32)  # that nobody knows
    if not settings.request_log and log_format == "json":
        settings = settings.model_copy(update={"request_log": "all"})
    if not (settings.otlp_endpoint or _variables_ask_for_traces()):
        yield Telemetry(settings, None, token)
        return

    from kvtier_router.telemetry.traces import TraceExporter

    url = settings.otlp_endpoint and settings.otlp_endpoint.rstrip("/").removesuffix(_TRACES_PATH) + _TRACES_PATH
    try:
        traces = TraceExporter(url)
    except (ValueError, OSError) as error:
        raise SetupError(f"cannot set up traces; check the OTEL_* variables: {one_line(error)}") from None
    with contextlib.closing(traces):
        yield Telemetry(settings, traces.add, token)


def _variables_ask_for_traces() -> bool:
    """A platform may set them for every process, so what we cannot do is no reason to stop."""
    exporters = (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").lower()
    if not _otlp_variable("ENDPOINT") or "otlp" not in exporters:
        return False
    if _otlp_variable("PROTOCOL").lower() == "grpc":
        log.warning("traces are off: the OTEL_* variables ask for gRPC; give --otlp-endpoint for OTLP over HTTP")
        return False
    return True


def _otlp_variable(name: str) -> str:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")
