"""The `Admin` gRPC service: each call goes through the gate to its verb."""

import asyncio

from kvtier.runtime.grpc_server import Context
from kvtier.runtime.refusal import invalid
from kvtier.v1 import admin_pb2 as pb
from kvtier.v1.admin_pb2_grpc import AdminServicer
from kvtier_router.admin import reports
from kvtier_router.admin.access import Access
from kvtier_router.admin.draining import drain
from kvtier_router.admin.gate import Gate
from kvtier_router.admin.pinning import pin, unpin_prompt, unpin_tenant
from kvtier_router.admin.prompts import Prompts, find_tenant
from kvtier_router.admin.purging import Purging
from kvtier_router.admin.retiring import follow_retirements
from kvtier_router.admin.routers import Routers
from kvtier_router.admin.status import tenant_list
from kvtier_router.admin.tenants.verbs import TenantVerbs
from kvtier_router.admin.this_router import ThisRouter
from kvtier_router.admin.warming import Warming
from kvtier_router.fleet.fleet import Fleet
from kvtier_router.pipeline import Pipeline


class AdminService(AdminServicer):
    """Make it before the fleet runs, so that workers learn that this router takes questions.

    `this` answers them. By default it is this process alone.
    """

    def __init__(
        self,
        access: Access,
        fleet: Fleet,
        pipeline: Pipeline,
        this: ThisRouter | None = None,
        *,
        edit_tenants: bool = True,
    ) -> None:
        self._fleet = fleet
        self._tenants = tenants = access.tenants
        self._tokens = access.admin_tokens
        self._gate = Gate(fleet.router_id, self._tokens, access.audit)
        this = this or ThisRouter(fleet, tenants, pipeline)
        self._routers = Routers(fleet, this.answer)
        self._prompts = Prompts(fleet, tenants, pipeline)
        self._warming = Warming(fleet, pipeline.dispatcher)
        self._purging = Purging(fleet, self._routers)
        self._file = TenantVerbs(tenants, self._tokens, self._routers, self._purging, may_write=edit_tenants)
        fleet.answer = self._routers.reply_to

    async def run(self) -> None:
        """Until cancelled."""
        async with asyncio.TaskGroup() as chores:
            chores.create_task(self._tokens.follow())
            chores.create_task(follow_retirements(self._fleet, self._tenants))

    async def Status(self, request: pb.StatusRequest, context: Context) -> pb.StatusResponse:
        async with self._gate.reading(context):
            return await reports.status(self._fleet, self._routers)

    async def Explain(self, request: pb.ExplainRequest, context: Context) -> pb.Explanation:
        async with self._gate.reading(context):
            return await reports.explain(self._routers, request)

    async def Lookup(self, request: pb.LookupRequest, context: Context) -> pb.LookupResponse:
        async with self._gate.reading(context):
            return self._warming.lookup(await self._prompts.read(request.prompt))

    async def Verify(self, request: pb.VerifyRequest, context: Context) -> pb.VerifyResponse:
        async with self._gate.reading(context):
            return await reports.verify(self._fleet, self._routers, request)

    async def ListTenants(self, request: pb.ListTenantsRequest, context: Context) -> pb.ListTenantsResponse:
        async with self._gate.reading(context):
            return tenant_list(self._tenants)

    async def Warm(self, request: pb.WarmRequest, context: Context) -> pb.WarmResponse:
        async def act() -> pb.WarmResponse:
            asked = await self._prompts.read(request.prompt)
            return await self._warming.warm(asked, request.prefetch_tier, request.worker)

        return await self._gate.change("warm", request, context, act)

    async def Pin(self, request: pb.PinRequest, context: Context) -> pb.Receipt:
        async def act() -> pb.Receipt:
            return await pin(self._fleet, self._warming, await self._prompts.read(request.prompt), request.ttl_s)

        return await self._gate.change("pin", request, context, act)

    async def Unpin(self, request: pb.UnpinRequest, context: Context) -> pb.Receipt:
        async def act() -> pb.Receipt:
            if request.HasField("prompt"):
                return await unpin_prompt(self._fleet, await self._prompts.read(request.prompt))
            if request.HasField("tenant"):
                return await unpin_tenant(self._fleet, find_tenant(self._tenants, request.tenant))
            raise invalid("say what to unpin: a prompt or a tenant")

        return await self._gate.change("unpin", request, context, act)

    async def Purge(self, request: pb.PurgeRequest, context: Context) -> pb.Receipt:
        async def act() -> pb.Receipt:
            if request.HasField("prefix"):
                return await self._purging.prefix(await self._prompts.read(request.prefix), request.from_token)
            if request.from_token:
                raise invalid("from_token goes only with a prefix")
            if request.HasField("tenant"):
                return await self._file.purge(request.tenant)
            if request.all:
                return await self._purging.everything()
            raise invalid("say what to purge: a tenant, a prefix or all")

        return await self._gate.change("purge", request, context, act)

    async def Drain(self, request: pb.DrainRequest, context: Context) -> pb.Receipt:
        verb = "undrain" if request.undrain else "drain"
        return await self._gate.change(verb, request, context, lambda: drain(self._fleet, request))

    async def EditTenant(self, request: pb.EditTenantRequest, context: Context) -> pb.Receipt:
        return await self._gate.change("edit_tenant", request, context, lambda: self._file.edit(request))

    async def SwitchCache(self, request: pb.SwitchCacheRequest, context: Context) -> pb.Receipt:
        return await self._gate.change("switch_cache", request, context, lambda: self._file.switch(request))
