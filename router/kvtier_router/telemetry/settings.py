"""The settings of a router's metrics, request log and traces."""

from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, Field

from kvtier.config.settings import UserPath

RequestLog = Literal["all", "failed", "off"]


def _url(text: str) -> str:
    """The error does not quote it, for it may hold a password."""
    try:
        parts = urlsplit(text)
        good = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        good = False
    if not good or not text.isprintable() or set(text) & set(" ?#"):
        raise ValueError("it must be an http or https URL, such as http://collector:4318")
    return text


class TelemetrySettings(BaseModel):
    metrics_token_file: UserPath | None = Field(
        None, description="The bearer token for /metrics. Default with tenants: made once in the data folder."
    )
    public_metrics: bool = Field(False, description="Let anyone read /metrics, although it names tenants and routes.")
    metrics_max_tenants: int = Field(200, ge=0, description="Tenants that /metrics names; the rest count as (other).")
    metrics_max_routes: int = Field(1000, ge=0, description="Pairs of a route and a prompt version in /metrics.")
    metrics_tenant_routes: int = Field(100, ge=0, description="How many of those one tenant may have.")
    request_log: RequestLog | None = Field(
        None, description="Log a line for these requests: all, failed or off. Default: all with JSON logs, else off."
    )
    otlp_endpoint: Annotated[str, AfterValidator(_url)] | None = Field(
        None, description="Send traces to this OTLP/HTTP collector. Default: as the OTEL_* variables say, or none."
    )
