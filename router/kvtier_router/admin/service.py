"""The `Admin` gRPC service: it checks each call's token, audits changes, and passes the call to its verb."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar
from urllib.parse import unquote

from google.protobuf.message import Message
from grpc import StatusCode

from kvtier.runtime.grpc_server import Context, bearer
from kvtier.runtime.refusal import Refusal, invalid
from kvtier.v1 import admin_pb2 as pb
from kvtier.v1.admin_pb2_grpc import AdminServicer
from kvtier_router.admin import reports
from kvtier_router.admin.access import Access
from kvtier_router.admin.audit import AuditEntry, AuditLog, outcome_of, scope_of
from kvtier_router.admin.draining import drain
from kvtier_router.admin.local_router import LocalRouter
from kvtier_router.admin.prompts import PromptReader, find_tenant
from kvtier_router.admin.purge_file import PURGES_FILE, PurgeFile
from kvtier_router.admin.purging import FleetPurger
from kvtier_router.admin.routers import RouterRelay
from kvtier_router.admin.rules import follow_removals, follow_rules
from kvtier_router.admin.tenants.verbs import TenantVerbs
from kvtier_router.admin.tokens import AdminTokens, Role
from kvtier_router.admin.warming import Warmer, pin, unpin_prompt, unpin_tenant
from kvtier_router.fleet.fleet import Fleet
from kvtier_router.pipeline import Pipeline

log = logging.getLogger(__name__)

MAX_CALLS = 64  # changes at once, and as many other calls

_Result = TypeVar("_Result", pb.Receipt, pb.WarmResponse)


class _CallGuard:
    """Authorizes calls, limits how many run at once, and writes each change to the audit log."""

    def __init__(self, router_id: str, tokens: AdminTokens, audit: AuditLog) -> None:
        self._router_id = router_id
        self._tokens = tokens
        self._audit = audit
        self._reads = 0
        self._changes: set[asyncio.Task[object]] = set()

    @contextlib.asynccontextmanager
    async def reading(self, context: Context) -> AsyncIterator[None]:
        try:
            self._tokens.role(bearer(context))
            _check_limit(self._reads)
            self._reads += 1
            try:
                yield
            finally:
                self._reads -= 1
        except Refusal as refusal:
            await context.abort(refusal.code, refusal.message)

    async def change(
        self, verb: str, request: Message, context: Context, act: Callable[[], Awaitable[_Result]]
    ) -> _Result:
        """A change finishes even if its caller leaves, so that it is never half done or unrecorded."""
        entry = {
            "id": secrets.token_hex(8),
            "router": self._router_id,
            "verb": verb,
            "scope": scope_of(request),
            "caller": unquote(context.peer()).removeprefix("ipv4:").removeprefix("ipv6:"),
            "token": "none",
        }
        try:
            role = self._tokens.role(bearer(context))
            entry["token"] = role.value
            if role != Role.ADMIN:
                raise Refusal(
                    StatusCode.PERMISSION_DENIED, "the read-only token can change nothing; use the admin token"
                )
            _check_limit(len(self._changes))
        except Refusal as refusal:
            await self._audit.record_denial({**entry, "outcome": "denied", "code": refusal.code.name})
            await context.abort(refusal.code, refusal.message)
        task = asyncio.create_task(self._run_audited(entry, act))
        self._changes.add(task)
        task.add_done_callback(self._changes.discard)
        if isinstance(result := await asyncio.shield(task), Refusal):
            await context.abort(result.code, result.message)
        return result

    async def _run_audited(self, entry: AuditEntry, act: Callable[[], Awaitable[_Result]]) -> _Result | Refusal:
        try:
            await self._audit.record({**entry, "outcome": "started"})
        except OSError as error:
            reason = error.strerror or "it takes too long"
            return Refusal(StatusCode.UNAVAILABLE, f"nothing was changed: the audit log cannot be written ({reason})")
        result: _Result | Refusal
        outcome: AuditEntry
        try:
            result = await act()
        except Refusal as refusal:  # only the code is recorded: the message may quote the prompt
            result, outcome = refusal, {"outcome": "refused", "code": refusal.code.name}
        except Exception:
            log.exception("the change %s failed", entry["id"])
            result = Refusal(StatusCode.INTERNAL, f"the change {entry['id']} failed, maybe half done; see the log")
            outcome = {"outcome": "failed"}
        else:
            outcome = outcome_of(result)
        with contextlib.suppress(OSError):  # the normal log has it, and the caller must learn what was done
            await self._audit.record({**entry, **outcome})
        if isinstance(result, pb.Receipt):
            result.id, result.at_s = str(entry["id"]), time.time()
        return result


def _check_limit(running: int) -> None:
    if running >= MAX_CALLS:
        raise Refusal(StatusCode.RESOURCE_EXHAUSTED, f"{MAX_CALLS} such admin calls are running, the limit; try later")


class AdminService(AdminServicer):
    """The servicer. Make it before the fleet runs, so that workers learn that this router takes questions.

    `this` answers those questions. By default it covers only this process.
    """

    def __init__(
        self,
        access: Access,
        fleet: Fleet,
        pipeline: Pipeline,
        this: LocalRouter | None = None,
        *,
        edit_tenants: bool = True,
    ) -> None:
        self._fleet = fleet
        self._tenants = tenants = access.tenants
        self._tokens = access.admin_tokens
        self._guard = _CallGuard(fleet.router_id, self._tokens, access.audit)
        this = this or LocalRouter(fleet, tenants, pipeline)
        self._routers = RouterRelay(fleet, this.answer)
        self._prompts = PromptReader(fleet, tenants)
        self._warmer = Warmer(fleet, pipeline.dispatcher)
        self._data_dir, self._audit = access.data_dir, access.audit
        self._purge_file = PurgeFile(access.data_dir / PURGES_FILE, fleet.purges)
        self._purger = FleetPurger(fleet, self._routers, self._purge_file)
        self._tenant_verbs = TenantVerbs(tenants, self._tokens, self._routers, self._purger, may_write=edit_tenants)
        fleet.answer = self._routers.reply_to

    async def run(self) -> None:
        """Until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._tokens.follow())
            tasks.create_task(self._purge_file.keep())
            if self._tenants.path:
                tasks.create_task(follow_rules(self._fleet, self._tenants))
                tasks.create_task(
                    follow_removals(self._fleet, self._tenants, self._data_dir / "owners.json", self._audit)
                )

    async def Status(self, request: pb.StatusRequest, context: Context) -> pb.StatusResponse:
        async with self._guard.reading(context):
            return await reports.status(self._fleet, self._routers)

    async def Explain(self, request: pb.ExplainRequest, context: Context) -> pb.Explanation:
        async with self._guard.reading(context):
            return await reports.explain(self._routers, request)

    async def Lookup(self, request: pb.LookupRequest, context: Context) -> pb.LookupResponse:
        async with self._guard.reading(context):
            return self._warmer.lookup(await self._prompts.read(request.prompt))

    async def Verify(self, request: pb.VerifyRequest, context: Context) -> pb.VerifyResponse:
        async with self._guard.reading(context):
            return await reports.verify(self._fleet, self._routers, request)

    async def ListTenants(self, request: pb.ListTenantsRequest, context: Context) -> pb.ListTenantsResponse:
        async with self._guard.reading(context):
            return reports.tenant_list(self._tenants)

    async def Warm(self, request: pb.WarmRequest, context: Context) -> pb.WarmResponse:
        async def act() -> pb.WarmResponse:
            prompt = await self._prompts.read(request.prompt)
            return await self._warmer.warm(prompt, request.prefetch_tier, request.worker)

        return await self._guard.change("warm", request, context, act)

    async def Pin(self, request: pb.PinRequest, context: Context) -> pb.Receipt:
        async def act() -> pb.Receipt:
            return await pin(self._fleet, self._warmer, await self._prompts.read(request.prompt), request.ttl_s)

        return await self._guard.change("pin", request, context, act)

    async def Unpin(self, request: pb.UnpinRequest, context: Context) -> pb.Receipt:
        async def act() -> pb.Receipt:
            if request.HasField("prompt"):
                return await unpin_prompt(self._fleet, await self._prompts.read(request.prompt))
            if request.HasField("tenant"):
                return await unpin_tenant(self._fleet, find_tenant(self._tenants, request.tenant))
            raise invalid("say what to unpin: a prompt or a tenant")

        return await self._guard.change("unpin", request, context, act)

    async def Purge(self, request: pb.PurgeRequest, context: Context) -> pb.Receipt:
        async def act() -> pb.Receipt:
            if request.HasField("prefix"):
                return await self._purger.prefix(await self._prompts.read(request.prefix), request.from_token)
            if request.from_token:
                raise invalid("from_token goes only with a prefix")
            if request.HasField("tenant"):
                return await self._tenant_verbs.purge(request.tenant, in_place=request.in_place)
            if request.all:
                return await self._purger.everything()
            raise invalid("say what to purge: a tenant, a prefix or all")

        return await self._guard.change("purge", request, context, act)

    async def Drain(self, request: pb.DrainRequest, context: Context) -> pb.Receipt:
        verb = "undrain" if request.undrain else "drain"
        return await self._guard.change(verb, request, context, lambda: drain(self._fleet, request))

    async def EditTenant(self, request: pb.EditTenantRequest, context: Context) -> pb.Receipt:
        return await self._guard.change("edit_tenant", request, context, lambda: self._tenant_verbs.edit(request))

    async def SwitchCache(self, request: pb.SwitchCacheRequest, context: Context) -> pb.Receipt:
        return await self._guard.change("switch_cache", request, context, lambda: self._tenant_verbs.switch(request))
