"""OpenTelemetry traces. Only a router that has a collector imports this.

A request's spans are made when it ends, from its record. A thread sends them, and drops them if it cannot.
"""

import importlib.metadata
import logging
import os
import threading
import time

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kvtier_router.telemetry.record import FirstToken, RequestRecord, RequestStatus

_FLUSH_S = 1.0
_QUIET_S = 60.0
# Spans are encoded under the GIL, so a large batch would hold up routing.
_BATCH_SPANS = 64


class TraceExporter:
    """Sends spans to an OTLP collector. Without `url`, the OTEL_* variables name it."""

    def __init__(self, url: str | None) -> None:
        resource = Resource.create({"service.version": importlib.metadata.version("kvtier")})
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "kvtier-router"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        batch = None if os.environ.get("OTEL_BSP_MAX_EXPORT_BATCH_SIZE") else _BATCH_SPANS
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url), max_export_batch_size=batch))
        self._tracer = self._provider.get_tracer("kvtier")
        self._propagator = TraceContextTextMapPropagator()
        logging.getLogger(OTLPSpanExporter.__module__).addFilter(_OnceAMinute())
        logging.getLogger(trace.TraceState.__module__).setLevel(logging.ERROR)  # it quotes a caller's bad tracestate

    def add(self, record: RequestRecord, now: float) -> str:
        """Returns the trace's id, or nothing if the trace is not sampled."""
        epoch_ns = time.time_ns() - _ns(now)
        carrier = {"traceparent": record.traceparent, "tracestate": record.tracestate}
        parent = self._propagator.extract(carrier) if record.traceparent else None
        span = self._tracer.start_span(
            "kvtier.generate", parent, trace.SpanKind.SERVER, start_time=epoch_ns + _ns(record.arrived_at)
        )
        if not span.is_recording():
            return ""
        span.set_attributes({f"kvtier.{name}": value for name, value in record.facts().items()})
        if record.status in (RequestStatus.UNAVAILABLE, RequestStatus.ERROR):  # not for the caller's own fault
            span.set_status(trace.StatusCode.ERROR)
        inside, named = trace.set_span_in_context(span), {"kvtier.request_id": record.request_id}
        for stage, start, end in _stages(record.first, record.arrived_at, now) if record.first else ():
            child = self._tracer.start_span(
                f"kvtier.{stage}", inside, attributes=named, start_time=epoch_ns + _ns(start)
            )
            child.end(epoch_ns + _ns(end))
        span.end(epoch_ns + _ns(now))
        return trace.format_trace_id(span.get_span_context().trace_id)

    def close(self) -> None:
        """The SDK would wait half a minute for a collector that is gone."""
        flush = threading.Thread(target=self._provider.shutdown, name="flush-traces", daemon=True)
        flush.start()
        flush.join(_FLUSH_S)


def _stages(first: FirstToken, arrived_at: float, now: float) -> list[tuple[str, float, float]]:
    """A worker reports only how long its stages took, so they are laid end to end before the first token."""
    stages, end = [("decode", first.at, now)], first.at
    for stage, seconds in reversed(first.worker_stages_s().items()):
        if seconds or stage != "load":
            stages.insert(0, (stage, start := max(end - seconds, arrived_at), end))
            end = start
    return stages


def _ns(seconds: float) -> int:
    return round(seconds * 1e9)


class _OnceAMinute(logging.Filter):
    """A filter for the exporter's log, which would otherwise have a line for every failed try."""

    _next_at = 0.0

    def filter(self, record: logging.LogRecord) -> bool:
        if due := time.monotonic() >= self._next_at:
            self._next_at = time.monotonic() + _QUIET_S
        return due
