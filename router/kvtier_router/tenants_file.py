"""The tenants file: its shape and its checks. This is a released format (docs/tenants.md)."""

import hashlib
import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from kvtier.errors import SetupError, quoted
from kvtier.modes import CacheMode
from kvtier.yamlfile import first_problem, read_mapping
from kvtier_router.settings import Mode, Percent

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


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class CacheOwner(_Strict):
    """A group, or a tenant outside any: it has a cache of its own, and these rules for it."""

    id: _Name
    generation: _Name = ""
    max_age_s: float | None = Field(None, gt=0)
    memory_only: bool = False
    retention_quota_tokens: int | None = Field(None, ge=0, le=1 << 60)


class _Switch(_Strict):
    cache_mode: Mode = CacheMode.ON
    cache_percent: Percent = 100


class TenantEntry(CacheOwner, _Switch):
    api_key_sha256: Annotated[list[Annotated[str, AfterValidator(_digest)]], BeforeValidator(_listed)]
    group: _Name | None = None
    requests_per_minute: float | None = Field(None, gt=0)
    max_concurrent: int | None = Field(None, ge=1)

    @model_validator(mode="after")
    def _rules_are_the_groups(self) -> Self:
        if self.group and (own := sorted(self.model_fields_set & CacheOwner.model_fields.keys() - {"id"})):
            raise ValueError(
                f"{quoted(self.id)} shares the cache of {quoted(self.group)}, so set {own[0]} on that group"
            )
        return self


class TenantsFile(_Switch):
    tenants: list[TenantEntry]
    groups: list[CacheOwner] = []

    def problem(self) -> str | None:
        if not self.tenants:
            return "lists no tenant"
        for entries in (self.tenants, self.groups):
            if twice := [name for name, count in Counter(entry.id for entry in entries).items() if count > 1]:
                return f"lists the id {quoted(twice[0])} twice"
        groups = {group.id for group in self.groups}
        holders: dict[str, str] = {}
        for tenant in self.tenants:
            if tenant.group and tenant.group not in groups:
                return f"puts {quoted(tenant.id)} in the group {quoted(tenant.group)}, which `groups` does not list"
            for digest in tenant.api_key_sha256:
                if (holder := holders.setdefault(digest, tenant.id)) != tenant.id:
                    return f"gives one key to {quoted(holder)} and {quoted(tenant.id)}"
        return None


def read_tenants_file(path: Path) -> TenantsFile:
    try:
        file = TenantsFile.model_validate(read_mapping(path, "tenants file"))
    except ValidationError as error:
        location, reason = first_problem(error)
        where = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
        raise SetupError(f"the tenants file {path}, at {where}: {reason}") from None
    if problem := file.problem():
        raise SetupError(f"the tenants file {path} {problem}")
    return file
