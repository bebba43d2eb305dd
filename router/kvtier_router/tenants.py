"""Who is calling, the salt that keeps their blocks apart from everyone else's, and the rules that apply to them."""

import asyncio
import hashlib
import logging
import math
from dataclasses import dataclass, field
from pathlib import Path

from grpc import StatusCode

from kvtier.errors import SetupError, one_line
from kvtier.keys import tenant_salt
from kvtier.v1.worker_pb2 import OwnerPolicy
from kvtier_router.refusal import Refusal
from kvtier_router.switch import Switch
from kvtier_router.tenants_file import CacheOwner, TenantEntry, TenantsFile, read_tenants_file

log = logging.getLogger(__name__)

RELOAD_EVERY_S = 0.5
# No id has a bracket or a slash, so no tenant can be given the blocks of open access or of a group.
_OPEN_TENANT = "(default)"
_GROUP_PREFIX = "group/"


@dataclass(frozen=True, slots=True)
class Tenant:
    id: str
    owner: str  # of its blocks: itself, or its group
    generation: str
    salt: bytes = field(repr=False)
    switch: Switch
    policy: OwnerPolicy = field(default_factory=OwnerPolicy)
    requests_per_minute: float = math.inf
    max_concurrent: float = math.inf


class Tenants:
    """With no file there is one tenant, and no call needs a key. `switch` is the router's own, for all tenants."""

    def __init__(self, path: Path | None, salt_secret: bytes, switch: Switch | None = None) -> None:
        self._path = path
        self._secret = salt_secret
        self._switch = switch or Switch()
        self._open = Tenant(_OPEN_TENANT, _OPEN_TENANT, "", tenant_salt(salt_secret, _OPEN_TENANT, ""), self._switch)
        self._loaded = _content(path) if path else None
        self._by_digest = self._read(path) if path else {}

    def authenticate(self, api_key: str | None) -> Tenant:
        if not self._path:
            return self._open
        if not api_key:
            raise Refusal(StatusCode.UNAUTHENTICATED, "an API key is needed; send `authorization: Bearer KEY`")
        if tenant := self._by_digest.get(hashlib.sha256(api_key.encode(errors="replace")).hexdigest()):
            return tenant
        raise Refusal(StatusCode.UNAUTHENTICATED, "the API key is not one of any tenant")

    async def follow(self) -> None:
        """Reload the file when it changes. It must read the same twice, so that half a save is not taken for it."""
        before = self._loaded
        while True:
            await asyncio.sleep(RELOAD_EVERY_S)
            if not self._path:
                continue
            content = await asyncio.to_thread(_content, self._path)
            if content == before != self._loaded:
                self._loaded = content
                try:
                    self._by_digest = await asyncio.to_thread(self._read, self._path)
                    log.info("reloaded the tenants file")
                except SetupError as error:
                    log.error("keeping the last good tenants: %s", one_line(error))
            before = content

    def _read(self, path: Path) -> dict[str, Tenant]:
        file = read_tenants_file(path)
        groups = {group.id: group for group in file.groups}
        tenants = [
            (entry, self._tenant(file, entry, groups[entry.group] if entry.group else entry)) for entry in file.tenants
        ]
        return {digest: tenant for entry, tenant in tenants for digest in entry.api_key_sha256}

    def _tenant(self, file: TenantsFile, entry: TenantEntry, rules: CacheOwner) -> Tenant:
        owner = _GROUP_PREFIX + rules.id if entry.group else rules.id
        return Tenant(
            id=entry.id,
            owner=owner,
            generation=rules.generation,
            salt=tenant_salt(self._secret, owner, rules.generation),
            switch=Switch(
                max(self._switch.mode, file.cache_mode, entry.cache_mode),
                min(self._switch.percent, file.cache_percent, entry.cache_percent),
            ),
            policy=OwnerPolicy(
                max_age_s=rules.max_age_s,
                memory_only=rules.memory_only,
                retention_quota_tokens=rules.retention_quota_tokens,
            ),
            requests_per_minute=entry.requests_per_minute or math.inf,
            max_concurrent=entry.max_concurrent or math.inf,
        )


def _content(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None
