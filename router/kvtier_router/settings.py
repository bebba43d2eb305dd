"""A router's settings."""

import re
import sys
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, PlainValidator

from kvtier.config.settings import Port, ServerSettings, UserPath
from kvtier.config.sizes import Size
from kvtier.core.errors import quoted
from kvtier.core.modes import CacheMode
from kvtier.core.units import GIB, MIB
from kvtier.runtime.addresses import split_address
from kvtier.runtime.tls import Identity, load_identity
from kvtier_router.telemetry.settings import TelemetrySettings
from kvtier_router.tenancy.tenants_file import Mode, Percent

_HOST_NAME = re.compile(r"\*|(\*\.)?[\w-]+(\.[\w-]+)*\.?", re.ASCII)


def _addresses(value: object) -> list[str]:
    parts = [str(part).strip() for part in (value if isinstance(value, list) else str(value).split(","))]
    for part in filter(None, parts):
        split_address(part)
    return list(dict.fromkeys(filter(None, parts)))


Addresses = Annotated[list[str], BeforeValidator(_addresses), PlainSerializer(",".join)]


def _byte_size(value: object) -> Size:
    size = Size.parse(str(value))
    if size.in_tokens or not 1024 <= size.amount <= GIB:
        raise ValueError(f"{quoted(str(value))} must be from 1KiB to 1GiB")
    return size


def _memory_size(value: object) -> Size:
    size = Size.parse(str(value))
    if size.in_tokens or size.amount < MIB:
        raise ValueError(f"{quoted(str(value))} must be at least 1MiB")
    return size


def _host_names(value: object) -> list[str]:
    parts = [str(part).strip().lower() for part in (value if isinstance(value, list) else str(value).split(","))]
    for part in filter(None, parts):
        if not _HOST_NAME.fullmatch(part):
            raise ValueError(f"{quoted(part)} must be a name without a scheme or a port, such as llm.example.com")
    return [part.rstrip(".") for part in parts if part]


def _processes(count: int) -> int:
    if count > 1 and sys.platform != "linux":
        raise ValueError("more than one needs Linux, whose kernel spreads a port's connections; start more routers")
    return count


class FrontendSettings(TelemetrySettings):
    """What `kvtier up` passes on to its router."""

    grpc_port: Port = Field(50051, description="The port for gRPC clients; 0 picks a free one.")
    http_port: Port = Field(8080, description="The port for HTTP; 0 picks a free one.")
    processes: Annotated[int, AfterValidator(_processes)] = Field(
        1, ge=1, le=64, description="The router's processes. They share its ports and limits, and each can use a core."
    )
    tenants: UserPath | None = Field(None, description="The tenants file. Without one, no call needs an API key.")
    allow_open_access: bool = Field(False, description="Listen beyond loopback although there is no tenants file.")
    allowed_hosts: Annotated[list[str], BeforeValidator(_host_names), PlainSerializer(",".join)] = Field(
        [], description="More names for Host and Origin, if there is no tenants file: llm.example.com,*.example.org."
    )
    salt_secret_file: UserPath | None = Field(
        None, description="The secret behind every tenant's salt. Default: made once in the data folder."
    )
    edit_tenants: bool = Field(True, description="Let `kvtier admin` write the tenants file.")
    admin_token_file: UserPath | None = Field(
        None, description="The credential for `kvtier admin`. Default: made once in the data folder."
    )
    admin_read_token_file: UserPath | None = Field(
        None, description="One that can change nothing. Default: made once in the data folder."
    )
    audit_log: UserPath | None = Field(
        None, description="The file that records admin changes. Default: audit.log in the data folder."
    )
    tls_cert: UserPath | None = Field(None, description="A PEM certificate. With it, gRPC and HTTP speak TLS only.")
    tls_key: UserPath | None = Field(None, description="The key of that certificate.")
    worker_tls_name: str | None = Field(None, description="The name in workers' certificates. Default: their host.")
    cache_mode: Mode = Field(CacheMode.ON, description="on, read_only or off, for every request to this router.")
    cache_percent: Percent = Field(100, description="The share of traffic that uses the cache, for a rollout.")
    max_requests: int = Field(4096, ge=1, description="Requests at once. Beyond it, the busiest tenant is refused.")
    max_request_memory: Annotated[Size, PlainValidator(_memory_size), PlainSerializer(str)] | None = Field(
        None, description="The same limit for the memory of those requests. Default: 384MiB for each process."
    )
    max_body_size: Annotated[Size, PlainValidator(_byte_size), PlainSerializer(str)] = Field(
        Size(32 * MIB), description="The largest request, over HTTP or gRPC."
    )
    stall_timeout_s: float = Field(30, gt=0, le=86_400, description="Drop a client that takes no output for so long.")
    idle_timeout_s: float = Field(75, ge=1, le=86_400, description="Close a connection that has no request so long.")
    drain_s: float = Field(30, ge=0, le=86_400, description="How long a stopping router goes on with its answers.")
    worker_stall_s: float = Field(
        30, gt=0, description="Move requests off a worker whose engine finishes no step for so long."
    )
    worker_wait_s: float = Field(5, ge=0, le=3600, description="How long a request waits if its model has no worker.")

    @property
    def request_memory_bytes(self) -> int:
        given = self.max_request_memory
        return given.amount if given else max(self.processes * 384 * MIB, 8 * self.max_body_size.amount)

    def identity(self) -> Identity | None:
        return load_identity("--tls", cert=self.tls_cert, key=self.tls_key)


class RouterSettings(ServerSettings, FrontendSettings):
    worker_addresses: Addresses = Field([], description="Workers as HOST:PORT, with commas between.")
    worker_dns: Addresses = Field([], description="NAME:PORT, where every address of NAME is a worker.")
    wait_for_unlisted: bool = Field(
        True,
        description="After the whole fleet restarts, use no cache until its former workers tell their purges.",
    )
    min_workers: int = Field(1, ge=1, description="Workers that must serve before the router reports ready.")
