"""The admin service's two credentials. Their files are reloaded, so they can be rotated without a restart."""

import asyncio
import enum
import hashlib
import hmac
import logging
from collections.abc import Mapping
from pathlib import Path

from grpc import StatusCode

from kvtier.core.errors import SetupError, one_line
from kvtier.runtime.datadir import read_secret
from kvtier.runtime.refusal import Refusal
from kvtier_router.tenancy.tenants import Tenants

log = logging.getLogger(__name__)

RELOAD_EVERY_S = 0.5


class Role(enum.StrEnum):
    ADMIN = "admin"
    READ_ONLY = "read-only"


class AdminTokens:
    """The admin token and the read-only token. Neither may equal the other, a tenant's key, or one of `others`.

    A token whose file goes bad stops working, because the file may have been changed to lock its holder out.
    """

    def __init__(self, paths: Mapping[Role, Path], others: Mapping[str, str], tenants: Tenants) -> None:
        self._paths = paths
        self._others = {_digest(secret): name for name, secret in others.items()}
        self._tenants = tenants
        self._digests, self._problems = self._read()
        if self._problems:
            raise SetupError(self._problems[0])

    def role(self, credential: str | None) -> Role:
        if credential:
            digest = _digest(credential)
            roles = [role for role, known in self._digests.items() if hmac.compare_digest(digest, known)]
            if roles and not self._tenants.holder(digest):  # it may have become a tenant's key since the last reload
                return roles[0]
        if not self._paths:
            message = "this router has no admin token; start it with --admin-token-file"
        elif credential:
            message = "this is not an admin token of this router; a tenant's API key is none"
        else:
            message = "an admin token is needed; send `authorization: Bearer TOKEN`"
        raise Refusal(StatusCode.UNAUTHENTICATED, message)

    def is_secret(self, digest: str) -> bool:
        return digest in self._others or digest in self._digests.values()

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(RELOAD_EVERY_S)
            digests, problems = await asyncio.to_thread(self._read)
            for role, digest in digests.items():
                if digest != self._digests.get(role):
                    log.info("reloaded the %s token", role)
            for problem in set(problems) - set(self._problems):
                log.error("an admin token is out of use: %s", one_line(problem))
            self._digests, self._problems = digests, problems

    def _read(self) -> tuple[dict[Role, str], list[str]]:
        found: dict[Role, str] = {}
        problems = []
        for role, path in self._paths.items():
            try:
                found[role] = _digest(read_secret(path))
            except SetupError as error:
                problems.append(str(error))
        usable = {}
        for role, digest in found.items():
            duplicates = [f"the {other} token" for other in found if other != role and found[other] == digest]
            if same := next(iter(duplicates), None) or self._other_use(digest):
                problems.append(
                    f"the {role} token in {self._paths[role]} is the same as {same}; "
                    "make another with `openssl rand -hex 32`"
                )
            else:
                usable[role] = digest
        return usable, problems

    def _other_use(self, digest: str) -> str | None:
        tenant = self._tenants.holder(digest)
        return f"a key of the tenant {tenant.id}" if tenant else self._others.get(digest)


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
