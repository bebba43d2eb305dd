"""What every admin call passes through: its token, and for a change the audit log."""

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
from kvtier.runtime.refusal import Refusal
from kvtier.v1 import admin_pb2 as pb
from kvtier_router.admin.audit import AuditLog, Entry, outcome_of, scope_of
from kvtier_router.admin.tokens import AdminTokens, Role

log = logging.getLogger(__name__)

MAX_CALLS = 64  # at once, of changes and of other calls each

_Result = TypeVar("_Result", pb.Receipt, pb.WarmResponse)


class Gate:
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
            _check_room(self._reads)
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
        """A change runs to its end also if the caller leaves, so that it is not left half done or unrecorded."""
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
            _check_room(len(self._changes))
        except Refusal as refusal:
            await self._audit.record_denial({**entry, "outcome": "denied", "code": refusal.code.name})
            await context.abort(refusal.code, refusal.message)
        task = asyncio.create_task(self._recorded(entry, act))
        self._changes.add(task)
        task.add_done_callback(self._changes.discard)
        if isinstance(result := await asyncio.shield(task), Refusal):
            await context.abort(result.code, result.message)
        return result

    async def _recorded(self, entry: Entry, act: Callable[[], Awaitable[_Result]]) -> _Result | Refusal:
        try:
            await self._audit.record({**entry, "outcome": "started"})
        except OSError as error:
            reason = error.strerror or "it takes too long"
            return Refusal(StatusCode.UNAVAILABLE, f"nothing was changed: the audit log cannot be written ({reason})")
        result: _Result | Refusal
        outcome: Entry
        try:
            result = await act()
        except Refusal as refusal:  # its message may quote the prompt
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


def _check_room(running: int) -> None:
    if running >= MAX_CALLS:
        raise Refusal(StatusCode.RESOURCE_EXHAUSTED, f"{MAX_CALLS} such admin calls are running, the limit; try later")
