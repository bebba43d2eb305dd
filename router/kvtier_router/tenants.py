"""Who is calling, and the salt that keeps their blocks apart from everyone else's."""

import hashlib
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from grpc import StatusCode
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError

from kvtier.errors import SetupError, quoted
from kvtier.keys import tenant_salt
from kvtier.yamlfile import first_problem, read_mapping
from kvtier_router.refusal import Refusal

# No tenants file can name this one, so adding a file later hands its blocks to nobody.
_OPEN_TENANT = "(default)"
_MAX_NAME_BYTES = 128


def _name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.@:+-]*", text) or len(text.encode()) > _MAX_NAME_BYTES:
        raise ValueError(f"{quoted(text)} must be letters, digits and . _ - @ : +, in 1 to {_MAX_NAME_BYTES} bytes")
    return text


def _digest(text: str) -> str:
    digest = text.strip().lower()
    if not re.fullmatch("[0-9a-f]{64}", digest):  # the value stays out of the message: it may be the key itself
        raise ValueError(
            f"this is not 64 hex digits (it has {len(digest)} characters); make it with `printf %s KEY | sha256sum`"
        )
    if digest == hashlib.sha256().hexdigest():
        raise ValueError("this is the digest of an empty key")
    return digest


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


_Name = Annotated[str, AfterValidator(_name)]


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid")

    id: _Name
    api_key_sha256: Annotated[list[Annotated[str, AfterValidator(_digest)]], BeforeValidator(_listed)]
    generation: _Name = ""


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    tenants: list[_Entry]


@dataclass(frozen=True, slots=True)
class Tenant:
    id: str
    generation: str
    salt: bytes = field(repr=False)


class Tenants:
    """With no file there is one tenant, and no call needs a key."""

    def __init__(self, path: Path | None, salt_secret: bytes) -> None:
        self._open = None if path else Tenant(_OPEN_TENANT, "", tenant_salt(salt_secret, _OPEN_TENANT, ""))
        self._by_digest = _read(path, salt_secret) if path else {}

    def authenticate(self, api_key: str | None) -> Tenant:
        if self._open:
            return self._open
        if not api_key:
            raise Refusal(StatusCode.UNAUTHENTICATED, "an API key is needed; send `authorization: Bearer KEY`")
        if tenant := self._by_digest.get(hashlib.sha256(api_key.encode()).hexdigest()):
            return tenant
        raise Refusal(StatusCode.UNAUTHENTICATED, "the API key is not one of any tenant")


def _read(path: Path, salt_secret: bytes) -> dict[str, Tenant]:
    try:
        entries = _File.model_validate(read_mapping(path, "tenants file")).tenants
    except ValidationError as error:
        location, reason = first_problem(error)
        where = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
        raise SetupError(f"the tenants file {path}, at {where}: {reason}") from None
    if not entries:
        raise SetupError(f"the tenants file {path} lists no tenant")
    by_digest: dict[str, Tenant] = {}
    ids = set()
    for entry in entries:
        if entry.id in ids:
            raise SetupError(f"the tenants file {path} lists the id {quoted(entry.id)} twice")
        ids.add(entry.id)
        tenant = Tenant(entry.id, entry.generation, tenant_salt(salt_secret, entry.id, entry.generation))
        for digest in entry.api_key_sha256:
            if (other := by_digest.setdefault(digest, tenant)) is not tenant:
                raise SetupError(f"the tenants file {path} gives one key to {quoted(other.id)} and {quoted(entry.id)}")
    return by_digest
