"""The verbs that change the tenants file, and put the change in force on every router."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from grpc import StatusCode

from kvtier.core.errors import quoted
from kvtier.core.modes import CacheMode
from kvtier.runtime.refusal import Refusal, invalid
from kvtier.v1 import admin_pb2 as pb
from kvtier_router.admin.prompts import find_tenant
from kvtier_router.admin.purging import FleetPurger, Retired
from kvtier_router.admin.routers import RouterRelay
from kvtier_router.admin.tenants import edits
from kvtier_router.admin.tenants.agreement import FileAgreement
from kvtier_router.admin.tenants.rewriting import Edit, EditResult, edit_tenants_file
from kvtier_router.admin.tokens import AdminTokens
from kvtier_router.admin.workers import receipt
from kvtier_router.tenancy.tenants import Tenants
from kvtier_router.tenancy.tenants_file import TenantEntry, checked_digest, checked_name

_EDIT_S = 120.0
_Action = pb.EditTenantRequest


class TenantVerbs:
    """Adds, rotates, removes and purges tenants, and sets the cache switch."""

    def __init__(
        self, tenants: Tenants, tokens: AdminTokens, routers: RouterRelay, purger: FleetPurger, *, may_write: bool
    ) -> None:
        self._tenants = tenants
        self._tokens = tokens
        self._agreement = FileAgreement(tenants, routers)
        self._purger = purger
        self._may_write = may_write
        self._editing = asyncio.Lock()
        self._thread = ThreadPoolExecutor(1, "tenants-edit")  # its own, so that no other work can delay a revocation

    async def edit(self, request: pb.EditTenantRequest) -> pb.Receipt:
        name, instead = _checked(checked_name, request.id, "the tenant's id"), "start every router with --tenants FILE"
        write = partial(self._write, instead=instead, force=request.force, in_place=request.in_place)
        if request.action == _Action.ACTION_REMOVE:
            return await self._remove(name, await write(partial(edits.remove, name=name)))
        if request.action not in (_Action.ACTION_ADD, _Action.ACTION_ROTATE):
            raise invalid("the action must be to add, to rotate or to remove")
        digest = _checked(checked_digest, request.api_key_sha256, "api_key_sha256")
        if self._tokens.is_secret(digest):
            raise invalid("that key is one of the router's own secrets; make another")
        if request.action == _Action.ACTION_ADD:
            edit = partial(edits.add, name=name, digest=digest, group=request.group)
            summary = f"The tenant {quoted(name)} is added"
            summary += f", and shares the cache of the group {quoted(request.group)}." if request.group else "."
        else:
            edit = partial(edits.rotate, name=name, digest=digest, keep_old=request.keep_old_keys)
            summary = f"The tenant {quoted(name)} has a new key, and keeps its cache. Its earlier keys "
            summary += "work until the next rotation." if request.keep_old_keys else "no longer work."
        return await self._receipt(summary, await write(edit))

    async def switch(self, request: pb.SwitchCacheRequest) -> pb.Receipt:
        if request.mode not in (0, *CacheMode):
            raise invalid(f"the mode {request.mode} is not on, read_only or off")
        mode = CacheMode(request.mode) if request.mode else None
        percent = request.percent if request.HasField("percent") else None
        if mode is None and percent is None:
            raise invalid("give a mode, a percentage or both")
        if percent is not None and not 0 <= percent <= 100:
            raise invalid(f"the percentage is {percent:g}; it must be from 0 to 100")
        edited = await self._write(
            partial(edits.switch, name=request.tenant, mode=mode, percent=percent),
            "restart the routers with --cache-mode or --cache-percent, or with --tenants FILE",
            force=request.force,
        )
        own = edits.entry_of(edited.after, request.tenant) if request.tenant else edited.after
        whose = f"the tenant {quoted(request.tenant)}" if request.tenant else "the fleet"
        summary = f"The cache of {whose} is {_describe_switch(own.cache_mode, own.cache_percent)}."
        applied = self._tenants.fleet_switch(edited.after).within(own.cache_mode, own.cache_percent)
        if (applied.mode, applied.percent) != (own.cache_mode, own.cache_percent):
            stricter = "The fleet's switch or this router's flags" if request.tenant else "This router's flags"
            summary += f" {stricter} make it {_describe_switch(applied.mode, applied.percent)} all the same."
        return await self._receipt(summary, edited)

    async def purge(self, name: str, *, in_place: bool = False) -> pb.Receipt:
        if not self._tenants.path:
            summary = "Purged the blocks of the only tenant."
            return await self._purger.owner(summary, find_tenant(self._tenants, name).owner)
        try:
            edited = await self._write(partial(edits.renew, name=name), in_place=in_place)
        except Refusal as refusal:  # such as a full disk, which must not keep blocks from being purged
            file = self._tenants.file
            assert file
            entry = edits.entry_of(file, name)
            summary = f"{_purged(entry)} It keeps its generation, because the tenants file was not changed"
            cause = refusal.message.partition(". ")[0]
            return await self._purger.owner(f"{summary}: {cause}.", entry.owner, file.rules_of(entry).generation)
        summary = _purged(entry := edits.entry_of(edited.before, name))
        summary += " It has a new generation." if edited.change.written else " The new file gives it a new generation."
        return await self._purge(summary, entry, edited)

    async def _remove(self, name: str, edited: EditResult) -> pb.Receipt:
        entry, summary = edits.entry_of(edited.before, name), f"The tenant {quoted(name)} is removed"
        if entry.group:
            return await self._receipt(f"{summary}. The blocks of its group {quoted(entry.group)} stay.", edited)
        summary += ", and its blocks are purged."
        if not edited.change.written:
            return await self._receipt(summary, edited)
        return await self._purge(summary, entry, edited)

    async def _purge(self, summary: str, entry: TenantEntry, edited: EditResult) -> pb.Receipt:
        old = entry.owner, edited.before.rules_of(entry).generation

        async def retire() -> tuple[list[pb.Confirmation], Retired]:
            routers = await self._agreement.put_in_force(edited.change.version)
            in_force = self._tenants.retired  # a later purge may have added to it
            return routers, in_force if old in in_force else edited.after.retired_generations()

        return await self._purger.owner(summary, *old, edited.change, retire if edited.change.written else None)

    async def _write(self, edit: Edit, instead: str = "", *, force: bool = False, in_place: bool = False) -> EditResult:
        if not (path := self._tenants.path):
            raise Refusal(StatusCode.FAILED_PRECONDITION, f"this router has no tenants file to change; {instead}")
        try:
            async with asyncio.timeout(_EDIT_S), self._editing:
                await self._tenants.reload()  # waits for a save that is under way
                if not force:
                    await self._agreement.check()
                work = partial(edit_tenants_file, path, edit, may_write=self._may_write, earlier=self._tenants.parsed)
                edited = await asyncio.get_running_loop().run_in_executor(self._thread, work)
                if in_place:
                    edited.change.content = ""
                elif not edited.change.written:
                    await self._agreement.announce(edited.change, force=force)
                return edited
        except TimeoutError:
            message = f"editing the tenants file took over {_EDIT_S:g} s; list the tenants to see if it was done"
            raise Refusal(StatusCode.DEADLINE_EXCEEDED, message) from None

    async def _receipt(self, summary: str, edited: EditResult) -> pb.Receipt:
        if not edited.change.written:
            return receipt(f"In the new tenants file: {summary[0].lower()}{summary[1:]}", change=edited.change)
        return receipt(summary, routers=await self._agreement.put_in_force(edited.change.version), change=edited.change)


def _purged(entry: TenantEntry) -> str:
    if entry.group:
        return f"Purged the blocks of the whole group {quoted(entry.group)}, which {quoted(entry.id)} is in."
    return f"Purged the blocks of the tenant {quoted(entry.id)}."


def _describe_switch(mode: CacheMode, percent: float) -> str:
    return str(mode) if percent >= 100 or mode == CacheMode.OFF else f"{mode} for {percent:g}% of traffic"


def _checked(check: Callable[[str], str], text: str, what: str) -> str:
    try:
        return check(text)
    except ValueError as error:
        raise invalid(f"{what}: {error}") from None
