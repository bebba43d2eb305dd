"""Keeps the routers on one version of the tenants file: before an edit, so that it undoes no other, and after it."""

import time

from grpc import StatusCode

from kvtier.runtime.refusal import Refusal
from kvtier.v1 import admin_pb2 as pb
from kvtier.v1.relay_pb2 import ReturnedFile, RouterQuestion, RouterReply
from kvtier_router.admin.reports import ANSWER_S
from kvtier_router.admin.routers import RouterRelay
from kvtier_router.tenancy.file_history import PendingChange
from kvtier_router.tenancy.tenants import Tenants

RELOAD_S = 10.0
_SUPERSEDED_S = 30.0


class FileAgreement:
    """A router that does not answer holds up no edit, because a key must be revocable while one is down."""

    def __init__(self, tenants: Tenants, routers: RouterRelay) -> None:
        self._tenants = tenants
        self._history = tenants.history
        self._routers = routers

    async def check(self) -> None:
        """Refuse if this router's file may lack a change: one that is pending, or one that another router has."""
        _refuse_if_pending(self._history.pending_version)
        others = await self._other_statuses()
        self._check_pending(others)
        if any(status.tenants_version and status.tenants_version not in self._history for status in others):
            replies, known = await self._reload(await self._tenants.version_on_disk())  # it may be this very file
            for status in (reply.status for reply in replies.values()):
                if (version := status.tenants_version) and version not in known and version not in self._history:
                    raise Refusal(
                        StatusCode.ABORTED,
                        f"the router {status.id} on {status.host} has version {version} of the tenants file, and this "
                        f"one has {self._tenants.version}, so this change could undo another. Give all routers the "
                        "same file, or wait until they have it; --force edits this router's all the same",
                    )

    async def announce(self, change: pb.TenantsChange, *, force: bool) -> None:
        """Have all routers refuse edits until `change` is installed. Call it before its text is returned.

        A router notes its own change before it asks for the others', so of two at once, at most one gets through.
        """
        if not force:
            _refuse_if_pending(self._history.pending_version)
            own = self._history.change = PendingChange(change.base_version, change.version)
            try:
                self._check_pending(await self._other_statuses())
            except BaseException:
                if self._history.change is own:
                    self._history.change = None
                raise
        returned = ReturnedFile(base_version=change.base_version, version=change.version)
        await self._routers.ask(RouterQuestion(returned_file=returned), ANSWER_S)

    async def put_in_force(self, version: str) -> list[pb.Confirmation]:
        replies, accepted = await self._reload(version)
        return [pb.Confirmation(name=name, problem=_not_in_force(reply, accepted)) for name, reply in replies.items()]

    async def _other_statuses(self) -> list[pb.RouterStatus]:
        _, *replies = (await self._routers.ask(RouterQuestion(status=pb.StatusRequest()), ANSWER_S)).values()
        return [reply.status for reply in replies]

    def _check_pending(self, others: list[pb.RouterStatus]) -> None:
        for status in others:
            if status.pending_tenants_version != self._tenants.version:
                _refuse_if_pending(status.pending_tenants_version)

    async def _reload(self, version: str) -> tuple[dict[str, RouterReply], set[str]]:
        """Also returns `version` and the later edits of this router's file, which include it."""
        accepted, deadline = {version}, time.monotonic() + _SUPERSEDED_S
        while True:
            replies = await self._routers.ask(RouterQuestion(reload=version), RELOAD_S)
            if all(reply.problem or reply.status.tenants_version in accepted for reply in replies.values()):
                break
            if (latest := await self._tenants.version_on_disk()) in ("", version) or time.monotonic() > deadline:
                break
            accepted.add(version := latest)
        return replies, accepted


def _refuse_if_pending(version: str) -> None:
    if version:
        raise Refusal(
            StatusCode.ABORTED,
            f"an earlier change returned version {version} of the tenants file, which is not in force yet, and this "
            "change would undo it. Install that file, and wait until `kvtier admin status` shows its version. If it "
            "will never be installed, give --force",
        )


def _not_in_force(reply: RouterReply, versions: set[str]) -> str:
    status = reply.status
    if reply.problem or status.tenants_version in versions:
        return reply.problem
    if not status.tenants_version:
        return f"on {status.host}, it has no tenants file"
    cause = status.tenants_problem or "copy the new file to it"
    return f"on {status.host}, its tenants file is version {status.tenants_version}; {cause}"
