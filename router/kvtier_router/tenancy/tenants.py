"""Who is calling, the salt that keeps their blocks apart from everyone else's, and the rules that apply to them."""

import asyncio
import functools
import hashlib
import itertools
import logging
import math
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

from grpc import StatusCode

from kvtier.core.errors import SetupError, one_line, quoted
from kvtier.core.keys import tenant_salt
from kvtier.runtime.notifier import Notifier
from kvtier.runtime.refusal import Refusal, invalid
from kvtier.v1.worker_pb2 import OwnerPolicy
from kvtier_router.tenancy.file_history import FileHistory
from kvtier_router.tenancy.switch import CacheSwitch
from kvtier_router.tenancy.tenants_file import (
    CacheOwner,
    ParsedFile,
    TenantEntry,
    TenantsFile,
    parse_tenants_file,
    read_content,
    version_of,
)

log = logging.getLogger(__name__)

RELOAD_EVERY_S = 0.5
_OPEN_TENANT = "(default)"  # no id has a bracket, so no tenant can be given the blocks of open access
_MAX_NAMED = 5

_Result = TypeVar("_Result")


@dataclass(frozen=True, slots=True)
class Tenant:
    id: str
    owner: str  # of its blocks: itself, or its group
    generation: str
    salt: bytes = field(repr=False)
    switch: CacheSwitch
    policy: OwnerPolicy = field(default_factory=OwnerPolicy)
    requests_per_minute: float = math.inf
    max_concurrent: float = math.inf
    special_tokens_in_chats: bool = False


class _Loaded(NamedTuple):
    parsed: ParsedFile
    by_id: dict[str, Tenant]
    by_digest: dict[str, Tenant]


class Tenants:
    """The tenants in force. With no file there is one, and no call needs a key. `switch` is the router's own."""

    def __init__(self, path: Path | None, salt_secret: bytes, switch: CacheSwitch | None = None) -> None:
        self.path = path
        self.history = FileHistory()
        self.parsed: ParsedFile | None = None  # the file in force, as are the next four
        self.file: TenantsFile | None = None
        self.version = ""
        self.retired: frozenset[tuple[str, str]] = frozenset()  # (owner, generation)
        self.switch = self._own_switch = switch or CacheSwitch()  # for the whole fleet
        self.problem = ""  # with the file that is on the disk now
        self.on_retired: Callable[[str, str], None] = lambda owner, generation: None
        self.reloaded = Notifier()
        self._secret = salt_secret
        self._open = Tenant(_OPEN_TENANT, _OPEN_TENANT, "", self.salt_of(_OPEN_TENANT, ""), self.switch)
        self._by_id = {_OPEN_TENANT: self._open}
        self._by_digest: dict[str, Tenant] = {}
        self._reloading = asyncio.Lock()
        self._thread = ThreadPoolExecutor(1, "tenants")  # its own, so that no other work can keep a removed key alive
        self._loaded: bytes | str = b""
        if path:
            self._loaded = read_content(path)
            self._adopt(self._read(self._loaded, path))

    @property
    def all(self) -> Collection[Tenant]:
        return self._by_id.values()

    def authenticate(self, api_key: str | None) -> Tenant:
        if not self.path:
            return self._open
        if not api_key:
            raise Refusal(StatusCode.UNAUTHENTICATED, "an API key is needed; send `authorization: Bearer KEY`")
        if tenant := self.holder(hashlib.sha256(api_key.encode(errors="replace")).hexdigest()):
            return tenant
        raise Refusal(StatusCode.UNAUTHENTICATED, "the API key is not one of any tenant")

    def holder(self, key_digest: str) -> Tenant | None:
        return self._by_digest.get(key_digest)

    def salt_of(self, owner: str, generation: str) -> bytes:
        return tenant_salt(self._secret, owner, generation)

    def find(self, name: str) -> Tenant:
        """For operators. The only tenant need not be named."""
        if not name and len(self._by_id) > 1:
            raise invalid(f"name a tenant; this router has {_some(self._by_id)}")
        if tenant := self._by_id.get(name or next(iter(self._by_id))):
            return tenant
        raise unknown_tenant(name, self._by_id)

    async def version_on_disk(self) -> str:
        """Empty if there is none."""
        content = await self._in_thread(_content, self.path) if self.path else ""
        return version_of(content) if isinstance(content, bytes) else ""

    async def follow(self) -> None:
        """Reload the file when it changes."""
        while True:
            await asyncio.sleep(RELOAD_EVERY_S)
            await self.reload()

    async def reload(self, expected_version: str = "") -> None:
        """Any version but the expected one must read the same twice, so that half a save is not taken for it."""
        if not self.path:
            return
        content = await self._in_thread(_content, self.path)
        if content == self._loaded and not self._reloading.locked():
            return
        if isinstance(content, str) or version_of(content) != expected_version:
            await asyncio.sleep(RELOAD_EVERY_S)
        async with self._reloading:
            if content == self._loaded or content != await self._in_thread(_content, self.path):
                return
            try:
                if isinstance(content, str):
                    raise SetupError(content)
                known = self.retired
                self._adopt(await self._in_thread(self._read, content, self.path))
                for owner, generation in sorted(self.retired - known):
                    self.on_retired(owner, generation)
                    await asyncio.sleep(0)  # a file may retire a thousand at once
                log.info("reloaded the tenants file, version %s", self.version)
            except SetupError as error:
                self.problem = one_line(error)
                log.error("keeping the last good tenants: %s", self.problem)
            self._loaded = content

    async def _in_thread(self, work: Callable[..., _Result], *arguments: object) -> _Result:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)

    def _read(self, content: bytes, path: Path) -> _Loaded:
        parsed = parse_tenants_file(content, path, self.parsed)
        file, unchanged = parsed.file, self._unchanged(parsed.file)
        switch_for = functools.cache(self.fleet_switch(file).within)
        by_id = {
            entry.id: unchanged.get(id(entry))
            or self._tenant(entry, file.rules_of(entry), switch_for(entry.cache_mode, entry.cache_percent))
            for entry in file.tenants
        }
        by_digest = {digest: by_id[entry.id] for entry in file.tenants for digest in entry.api_key_sha256}
        for owner, _ in sorted(self.retired.intersection((each.owner, each.generation) for each in by_id.values())):
            log.warning("the tenants file brings back a retired generation of %s; purge it again", owner)
        return _Loaded(parsed, by_id, by_digest)

    def _unchanged(self, file: TenantsFile) -> dict[int, Tenant]:
        """The tenants in force whose group and fleet switch are the same in `file`, by the identity of their entry."""
        if not (old := self.file) or self.fleet_switch(file) != self.switch:
            return {}
        groups = {group.id: group for group in old.groups}
        same = {None, *(new.id for new in file.groups if (group := groups.get(new.id)) is new or group == new)}
        return {id(entry): self._by_id[entry.id] for entry in old.tenants if entry.group in same}

    def _adopt(self, loaded: _Loaded) -> None:
        file = loaded.parsed.file
        self.retired = file.retired_generations()
        self.parsed, self.file, self.version, self.problem = loaded.parsed, file, loaded.parsed.version, ""
        self._by_id, self._by_digest = loaded.by_id, loaded.by_digest
        self.history.loaded(self.version)
        self.switch = self.fleet_switch(file)
        self.reloaded.notify()

    def fleet_switch(self, file: TenantsFile) -> CacheSwitch:
        return self._own_switch.within(file.cache_mode, file.cache_percent)

    def _tenant(self, entry: TenantEntry, rules: CacheOwner, switch: CacheSwitch) -> Tenant:
        owner, old = entry.owner, self._by_id.get(entry.id)
        same_cache = old is not None and (old.owner, old.generation) == (owner, rules.generation)
        return Tenant(
            id=entry.id,
            owner=owner,
            generation=rules.generation,
            salt=old.salt if old and same_cache else self.salt_of(owner, rules.generation),
            switch=switch,
            policy=_policy(rules.max_age_s, rules.memory_only, rules.retention_quota_tokens),
            requests_per_minute=entry.requests_per_minute or math.inf,
            max_concurrent=entry.max_concurrent or math.inf,
            special_tokens_in_chats=entry.special_tokens_in_chats,
        )


@functools.lru_cache(1024)
def _policy(max_age_s: float | None, memory_only: bool, quota_tokens: int | None) -> OwnerPolicy:
    """Tenants with the same rules share one message, which nobody may change."""
    return OwnerPolicy(max_age_s=max_age_s, memory_only=memory_only, retention_quota_tokens=quota_tokens)


def unknown_tenant(name: str, known: Collection[str]) -> Refusal:
    return Refusal(StatusCode.NOT_FOUND, f"the tenant {quoted(name)} is unknown; this router has {_some(known)}")


def _some(names: Collection[str]) -> str:
    shown = ", ".join(map(quoted, itertools.islice(names, _MAX_NAMED)))
    return f"{shown} and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else shown


def _content(path: Path) -> bytes | str:
    """The file's bytes, or a message that says why it cannot be read."""
    try:
        return read_content(path)
    except SetupError as error:
        return str(error)
