"""A service that is already deployed. The load is one tenant of it, whose blocks are purged afterwards."""

import contextlib
import hashlib
import secrets
from collections.abc import Iterator

from kvtier.core.errors import SetupError, quoted
from kvtier.runtime.tls import read_authority
from kvtier.v1 import admin_pb2 as pb
from kvtier_tools.bench.report import progress
from kvtier_tools.cli.admin.client import AdminClient
from kvtier_tools.cli.admin.exits import AdminError, Exit
from kvtier_tools.scale.generator import Caller, LoadTarget
from kvtier_tools.scale.plan import Service

TENANT_PREFIX = "scale-test"
_CHANGE_S = 900.0
_OWN_KEY = f"add one with `kvtier admin tenants add {TENANT_PREFIX}`, and give its key in KVTIER_API_KEY"


class DeployedService:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._link = AdminClient(service.router, service.admin_token, tls=service.tls, tls_ca=service.tls_ca)
        self.unpurged: list[str] = []  # a line for each tenant that may still have blocks

    def statuses(self) -> list[pb.WorkerStatus]:
        """Of the workers that serve the model, or of all if it is an adapter or not named."""
        workers = [w for w in self._link.call("Status", pb.StatusRequest()).workers if w.state == "serving"]
        if not workers:
            raise SetupError(f"the router at {self._service.router} has no worker that serves")
        return [worker for worker in workers if worker.model == self._service.model] or workers

    @contextlib.contextmanager
    def tenant(self, callers: int) -> Iterator[LoadTarget]:
        """The callers are cache salts of the tenant, so that the test takes only one tenant's share of the cache."""
        service = self._service
        authority = read_authority("--tls-ca", service.tls_ca).decode(errors="replace") if service.tls_ca else None
        tenants = self._link.call("ListTenants", pb.ListTenantsRequest())
        if not tenants.tenants_version:
            raise SetupError(
                f"the router at {service.router} has no tenants file, so the test cannot purge its own blocks alone; "
                "start it with --tenants FILE"
            )
        with self._existing(service.api_key, tenants) if service.api_key else self._added() as key:
            salted = [Caller(key, secrets.token_hex(16)) for _ in range(callers)]
            yield LoadTarget([service.router], salted, service.model, service.tls, authority)

    @contextlib.contextmanager
    def _added(self) -> Iterator[str]:
        name, key = f"{TENANT_PREFIX}-{secrets.token_hex(4)}", secrets.token_hex(24)
        add = pb.EditTenantRequest(action="ACTION_ADD", id=name, api_key_sha256=_digest(key), in_place=True)
        progress(f"adding the tenant {name}")
        receipt, refused = None, False  # a call that is broken off may still have added it
        try:
            try:
                receipt = self._link.call("EditTenant", add, _CHANGE_S)
            except AdminError as error:
                refused = error.status == Exit.DENIED or str(error).startswith("ABORTED")
                raise
            if refused := not receipt.tenants.written:
                raise SetupError(f"the router cannot write its tenants file to add a tenant for the test; {_OWN_KEY}")
            if not receipt.confirmed:
                raise SetupError(f"not all routers have taken a new tenant ({_problems(receipt)}); {_OWN_KEY}")
            yield key
        finally:
            if not refused:
                remove = pb.EditTenantRequest(action="ACTION_REMOVE", id=name, in_place=True)
                self._purge(name, "EditTenant", remove, "tenants remove", surely_there=receipt is not None)

    @contextlib.contextmanager
    def _existing(self, key: str, tenants: pb.ListTenantsResponse) -> Iterator[str]:
        owners = [tenant for tenant in tenants.tenants if _digest(key).startswith(tuple(tenant.keys))]
        if len(owners) != 1:
            raise SetupError(f"the API key is not that of one tenant of this service; {_OWN_KEY}")
        (tenant,) = owners
        if not tenant.id.startswith(TENANT_PREFIX) or tenant.group:
            raise SetupError(
                f"the API key is that of {quoted(tenant.id)}, whose cache would be purged; the test takes only a "
                f"tenant whose id starts with {TENANT_PREFIX} and which is in no group: {_OWN_KEY}"
            )
        try:
            yield key
        finally:
            self._purge(tenant.id, "Purge", pb.PurgeRequest(tenant=tenant.id, in_place=True), "purge --tenant")

    def _purge(self, name: str, method: str, request: object, verb: str, *, surely_there: bool = True) -> None:
        try:
            receipt = self._link.call(method, request, _CHANGE_S)
            problem = "" if receipt.confirmed else _problems(receipt)
        except AdminError as error:
            if error.status == Exit.NOT_FOUND and not surely_there:
                return
            problem = str(error)
        if problem:
            self.unpurged.append(f"the purge of {name} is not confirmed ({problem}); run `kvtier admin {verb} {name}`")
        progress(self.unpurged[-1] if problem else f"purged the tenant {name}")


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


def _problems(receipt: pb.Receipt) -> str:
    problems = [f"{part.name}: {part.problem}" for part in (*receipt.routers, *receipt.workers) if part.problem]
    return "; ".join(problems[:3]) or receipt.summary
