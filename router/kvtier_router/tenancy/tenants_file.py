"""The tenants file: its shape and its checks. This is a released format (docs/operating/tenants.md)."""

import functools
import gzip
import hashlib
import io
import re
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    model_validator,
)

from kvtier.config.yamlfile import as_mapping, first_problem, yaml_errors
from kvtier.core.errors import SetupError, quoted
from kvtier.core.modes import CacheMode
from kvtier.core.text import decode, read_bytes
from kvtier.core.units import MIB
from kvtier_router.tenancy.yaml_document import YamlDocument

MAX_RETIRED = 1000
_MAX_NAME_BYTES = 128
_MAX_INFLATED_BYTES = 64 * MIB
GZIP_START = b"\x1f\x8b"
# No id has a slash, so no tenant can be given the blocks of a group.
_GROUP_PREFIX = "group/"
Mode = Annotated[CacheMode, PlainValidator(CacheMode.parse), PlainSerializer(str)]
Percent = Annotated[float, Field(ge=0, le=100), BeforeValidator(lambda value: str(value).rstrip("% "))]


def checked_name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.@:+-]*", text) or len(text.encode()) > _MAX_NAME_BYTES:
        raise ValueError(f"{quoted(text)} must be letters, digits and . _ - @ : +, in 1 to {_MAX_NAME_BYTES} bytes")
    return text


def checked_digest(text: str) -> str:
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


def _owner(text: str) -> str:
    checked_name(text.removeprefix(_GROUP_PREFIX))
    return text


_Name = Annotated[str, AfterValidator(checked_name)]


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
    api_key_sha256: Annotated[list[Annotated[str, AfterValidator(checked_digest)]], BeforeValidator(_listed)]
    group: _Name | None = None
    requests_per_minute: float | None = Field(None, gt=0)
    max_concurrent: int | None = Field(None, ge=1)
    special_tokens_in_chats: bool = False

    @property
    def owner(self) -> str:
        """Of its blocks: itself, or its group."""
        return _GROUP_PREFIX + self.group if self.group else self.id

    @model_validator(mode="after")
    def _rules_are_the_groups(self) -> Self:
        if self.group and (own := sorted(self.model_fields_set & CacheOwner.model_fields.keys() - {"id"})):
            raise ValueError(
                f"{quoted(self.id)} shares the cache of {quoted(self.group)}, so set {own[0]} on that group"
            )
        return self


class _Retirement(_Strict):
    owner: Annotated[str, AfterValidator(_owner)]
    generation: _Name = ""


class TenantsFile(_Switch):
    tenants: list[TenantEntry]
    groups: list[CacheOwner] = []
    retired: list[_Retirement] = []  # oldest first

    def rules_of(self, entry: TenantEntry) -> CacheOwner:
        return self._groups[entry.group] if entry.group else entry

    def retired_generations(self) -> frozenset[tuple[str, str]]:
        return frozenset((item.owner, item.generation) for item in self.retired)

    @functools.cached_property
    def _groups(self) -> dict[str, CacheOwner]:
        return {group.id: group for group in self.groups}

    def problem(self) -> str | None:
        if not self.tenants:
            return "lists no tenant"
        for entries in (self.tenants, self.groups):
            if twice := [name for name, count in Counter(entry.id for entry in entries).items() if count > 1]:
                return f"lists the id {quoted(twice[0])} twice"
        if len(self.retired) > MAX_RETIRED:
            return f"lists {len(self.retired)} retired generations; keep the last {MAX_RETIRED}"
        retired = self.retired_generations()
        holders: dict[str, str] = {}
        for tenant in self.tenants:
            if tenant.group and tenant.group not in self._groups:
                return f"puts {quoted(tenant.id)} in the group {quoted(tenant.group)}, which `groups` does not list"
            if (tenant.owner, generation := self.rules_of(tenant).generation) in retired:
                has = f"the generation {quoted(generation)}" if generation else "no generation"
                return f"gives {quoted(tenant.owner)} {has}, which `retired` lists; give it a new, random `generation`"
            for digest in tenant.api_key_sha256:
                if (holder := holders.setdefault(digest, tenant.id)) != tenant.id:
                    return f"gives one key to {quoted(holder)} and {quoted(tenant.id)}"
        return None


@dataclass(frozen=True, slots=True, repr=False)
class ParsedFile:
    """One version of the tenants file. It shares its unchanged entries with the version before."""

    file: TenantsFile
    version: str
    document: YamlDocument


def version_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def read_content(path: Path) -> bytes:
    return inflated(read_bytes(path, "tenants file"), path)


def inflated(stored: bytes, path: Path) -> bytes:
    """The file's content. It may be stored with gzip, to fit in a Kubernetes Secret."""
    if not stored.startswith(GZIP_START):
        return stored
    try:
        content = gzip.GzipFile(fileobj=io.BytesIO(stored)).read(_MAX_INFLATED_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise SetupError(f"the tenants file {path} is a damaged gzip file: {error}") from None
    if len(content) > _MAX_INFLATED_BYTES:
        raise SetupError(f"the tenants file {path} inflates to over {_MAX_INFLATED_BYTES // MIB} MiB, the limit")
    return content


def parse_tenants_file(content: bytes, path: Path, earlier: ParsedFile | None = None) -> ParsedFile:
    """With an `earlier` version, only what has changed since is parsed."""
    if earlier and earlier.version == version_of(content):
        return earlier
    source = f"the tenants file {path}"
    text = decode(content, source)
    with yaml_errors(text, source):
        document = YamlDocument.parse(text, earlier.document if earlier else None)
    data = as_mapping(document.data, source)
    try:
        file = TenantsFile.model_validate(data | _checked_before(document, earlier) if earlier else data)
    except ValidationError as error:
        location, reason = first_problem(error)
        where = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
        raise SetupError(f"{source}, at {where}: {reason}") from None
    if problem := file.problem():
        raise SetupError(f"{source} {problem}")
    return ParsedFile(file, version_of(content), document)


def _checked_before(document: YamlDocument, earlier: ParsedFile) -> dict[str, list[Any]]:
    """The document's lists, with the earlier version's entry in place of each item that it shares with that."""
    lists = {}
    for key in document.lists.keys() & earlier.document.lists.keys():
        entries = dict(zip(map(id, earlier.document.data[key]), getattr(earlier.file, key), strict=True))
        lists[key] = [entries.get(id(item), item) for item in document.data[key]]
    return lists
