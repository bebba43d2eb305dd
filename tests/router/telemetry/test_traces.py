import http.server
import subprocess
import sys
import threading

import pytest
from grpc import StatusCode
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from pydantic import ValidationError

from kvtier.core.errors import SetupError
from kvtier.v1 import inference_pb2 as pb
from kvtier_router.telemetry import traces
from kvtier_router.telemetry.settings import TelemetrySettings
from tests.router.observed import observed

TRACE, PARENT = "ab" * 16, "cd" * 8
TRACEPARENT = f"00-{TRACE}-{PARENT}-01"


class Collector(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.awake.wait()
        self.server.received.append((self.path, body))
        self.send_response(200)
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def collector(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(traces, "_FLUSH_S", 30)  # a busy machine must not cut the last spans off
    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as server:
        server.received, server.url = [], f"http://127.0.0.1:{server.server_port}"
        server.awake = threading.Event()
        server.awake.set()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.awake.set()
        server.shutdown()


def spans(collector):
    assert {path for path, _ in collector.received} <= {"/v1/traces"}
    exports = [ExportTraceServiceRequest.FromString(body) for _, body in collector.received]
    return [span for export in exports for part in export.resource_spans for span in part.scope_spans[0].spans]


def attributes(span):
    return {item.key: getattr(item.value, item.value.WhichOneof("value")) for item in span.attributes}


@pytest.mark.parametrize("api", ["grpc", "/v1/completions"])
async def test_a_request_continues_its_callers_trace_with_a_span_for_each_stage(tmp_path, collector, api):
    async with observed(tmp_path, otlp_endpoint=collector.url) as router:
        router.worker.report = pb.CacheReport(
            cached_tokens=4, by_tier={"host": 4}, queue_ms=0.01, load_ms=0.02, prefill_ms=0.03
        )
        asked = {
            "prompt": "a secret prompt",
            "max_tokens": 2,
            "seed": 0,
            "route": "search",
            "cache_salt": "a secret salt",
        }
        if api == "grpc":
            metadata = [("authorization", "Bearer key-acme"), ("traceparent", TRACEPARENT)]
            [_ async for _ in router.stub.Generate(pb.GenerateRequest(**asked), metadata=metadata)]
        else:
            await router.post({"Traceparent": TRACEPARENT}, **asked)
    *stages, whole = spans(collector)
    assert (whole.name, whole.trace_id.hex(), whole.parent_span_id.hex()) == ("kvtier.generate", TRACE, PARENT)
    facts = {"request_id": f"{router.fleet.request_prefix}1", "api": api, "route": "search", "host_tokens": 4}
    assert attributes(whole).items() >= {f"kvtier.{name}": value for name, value in facts.items()}.items()
    assert [stage.name for stage in stages] == ["kvtier.queue", "kvtier.load", "kvtier.prefill", "kvtier.decode"]
    assert {stage.parent_span_id for stage in stages} == {whole.span_id}
    times = [time for stage in stages for time in (stage.start_time_unix_nano, stage.end_time_unix_nano)]
    assert times == sorted(times) and whole.start_time_unix_nano <= times[0] and times[-1] == whole.end_time_unix_nano
    assert times[3] - times[2] == pytest.approx(20_000, abs=100)
    sent = b"".join(body for _, body in collector.received)
    assert b"kvtier-router" in sent and b"secret" not in sent and b"key-acme" not in sent


async def test_the_standard_variables_turn_traces_on_and_the_log_has_the_trace(
    tmp_path, collector, monkeypatch, caplog
):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    monkeypatch.setenv("OTEL_SERVICE_NAME", "my-router")
    caplog.set_level("INFO", "kvtier_router")
    async with observed(tmp_path, "json") as router:
        router.worker.fault = lambda request, sent: (StatusCode.INTERNAL, "not finite")
        await router.post({"traceparent": "nonsense"})
        await router.post({"traceparent": f"00-{TRACE}-{PARENT}-00", "tracestate": "a caller's text"})  # not sampled
    (span,) = spans(collector)
    assert (span.status.code, span.parent_span_id) == (span.status.STATUS_CODE_ERROR, b"")
    assert b"my-router" in collector.received[0][1] and "caller" not in caplog.text
    assert [r.facts["trace_id"] for r in caplog.records if hasattr(r, "facts")] == [span.trace_id.hex(), TRACE]


@pytest.mark.parametrize(
    ("name", "value"),
    [("OTEL_SDK_DISABLED", "true"), ("OTEL_TRACES_EXPORTER", "none"), ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")],
)
async def test_variables_can_turn_traces_off(tmp_path, collector, monkeypatch, name, value):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    monkeypatch.setenv(name, value)
    async with observed(tmp_path) as router:
        assert (await router.post()).status == 200
    assert not collector.received


async def test_a_bad_variable_is_one_clear_error(tmp_path, collector, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "-1")
    with pytest.raises(SetupError, match="OTEL_"):
        async with observed(tmp_path, otlp_endpoint=collector.url):
            pass


async def test_a_collector_that_hangs_holds_up_neither_requests_nor_the_stop(tmp_path, collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "3600")
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "64")
    monkeypatch.setattr(traces, "_FLUSH_S", 0.05)
    collector.awake.clear()
    async with observed(tmp_path, otlp_endpoint=collector.url) as router:
        assert {(await router.post()).status for _ in range(50)} == {200}
    (flush,) = [thread for thread in threading.enumerate() if thread.name == "flush-traces"]
    assert flush.daemon and not collector.received
    collector.awake.set()
    flush.join()
    assert 0 < len(spans(collector)) <= 2 * 64  # the batch under way, and the queue


@pytest.mark.parametrize("url", ["collector:4318", "grpc://collector", "http://", "http://a:port", "http://a/?b"])
def test_an_endpoint_must_be_an_http_url(url):
    with pytest.raises(ValidationError, match="http or https URL"):
        TelemetrySettings(otlp_endpoint=url)


def test_a_router_imports_opentelemetry_only_for_traces():
    check = "import sys, kvtier_router.router; sys.exit('opentelemetry' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], timeout=120).returncode == 0
