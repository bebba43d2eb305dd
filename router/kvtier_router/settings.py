"""A router's settings."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, Field, PlainSerializer

from kvtier.addresses import split_address
from kvtier.settings import Port, ServerSettings, UserPath


def _addresses(value: object) -> list[str]:
    parts = [str(part).strip() for part in (value if isinstance(value, list) else str(value).split(","))]
    for part in filter(None, parts):
        split_address(part)
    return list(dict.fromkeys(filter(None, parts)))


Addresses = Annotated[list[str], BeforeValidator(_addresses), PlainSerializer(",".join)]


class FrontendSettings(BaseModel):
    """What `kvtier up` passes on to its router."""

    grpc_port: Port = Field(50051, description="The port for gRPC clients; 0 picks a free one.")
    http_port: Port = Field(8080, description="The port for HTTP; 0 picks a free one.")
    tenants: UserPath | None = Field(None, description="The tenants file. Without one, no call needs an API key.")
    allow_open_access: bool = Field(False, description="Listen beyond loopback although there is no tenants file.")
    salt_secret_file: UserPath | None = Field(
        None, description="The secret behind every tenant's salt. Default: made once in the data folder."
    )


class RouterSettings(ServerSettings, FrontendSettings):
    worker_addresses: Addresses = Field([], description="Workers as HOST:PORT, with commas between.")
    worker_dns: Addresses = Field([], description="NAME:PORT, where every address of NAME is a worker.")
    min_workers: int = Field(1, ge=1, description="Workers that must serve before the router reports ready.")
