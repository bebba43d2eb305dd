"""From a router's settings and the OTEL_* variables to its telemetry."""

import contextlib
import logging
import os
from collections.abc import Iterator

from kvtier.core.errors import SetupError, one_line
from kvtier.runtime.datadir import read_secret
from kvtier.runtime.logs import LogFormat
from kvtier_router.telemetry.recorder import Telemetry
from kvtier_router.telemetry.settings import TelemetrySettings

log = logging.getLogger(__name__)

_TRACES_PATH = "/v1/traces"


@contextlib.contextmanager
def running_telemetry(settings: TelemetrySettings, log_format: LogFormat, *, exposed: bool) -> Iterator[Telemetry]:
    """`exposed` is whether there are tenants, and they can reach the router from other machines."""
    token = read_secret(settings.metrics_token_file) if settings.metrics_token_file else ""
    if exposed and not (token or settings.public_metrics):
        log.warning(
            "/metrics names no tenants or routes, for any tenant could read it; "
            "give --metrics-token-file FILE, or --public-metrics if that is intended"
        )
        settings = settings.model_copy(update={"metrics_max_tenants": 0})
    if not settings.request_log and log_format == "json":
        settings = settings.model_copy(update={"request_log": "all"})
    if not (settings.otlp_endpoint or _variables_ask_for_traces()):
        yield Telemetry(settings, None, token)
        return

    from kvtier_router.telemetry.traces import Traces

    url = settings.otlp_endpoint and settings.otlp_endpoint.rstrip("/").removesuffix(_TRACES_PATH) + _TRACES_PATH
    try:
        traces = Traces(url)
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
