"""This router's answers to admin questions, whichever router took the call."""

import importlib.metadata
import socket
import time

import msgspec

from kvtier.core.purge_log import PurgeNews, PurgeRecord
from kvtier.core.purge_target import union
from kvtier.v1 import admin_pb2 as pb
from kvtier.v1.relay_pb2 import RouterQuestion, RouterReply
from kvtier_router.admin.verifying import verdicts
from kvtier_router.admin.workers import workers_named
from kvtier_router.fleet.fleet import Fleet
from kvtier_router.pipeline import Pipeline
from kvtier_router.tenancy.file_history import PendingChange
from kvtier_router.tenancy.tenants import Tenants

_MAX_OWNERS = 64  # beyond that, clearing everything is quicker


class LocalRouter:
    """Answers a `RouterQuestion` from the state of this process."""

    def __init__(self, fleet: Fleet, tenants: Tenants, pipeline: Pipeline) -> None:
        self._fleet = fleet
        self._tenants = tenants
        self._pipeline = pipeline
        self._started_at = time.monotonic()
        self._version = importlib.metadata.version("kvtier")
        tenants.on_retired = self._forget
        fleet.purges.on_learned.append(self._learned)

    async def answer(self, question: RouterQuestion) -> RouterReply:
        match question.WhichOneof("kind"):
            case "status":
                return RouterReply(status=self._status())
            case "explain":
                return RouterReply(explanation=self._pipeline.dispatcher.explainer.find(question.explain.request_id))
            case "verify":
                name = question.verify.worker
                workers = workers_named(self._fleet, name) if name else self._fleet.connections
                return RouterReply(verdicts=await verdicts(self._fleet.router_id, workers))
            case "reload":
                await self._tenants.reload(question.reload)
                return RouterReply(status=self._status())
            case "returned_file":
                returned = question.returned_file
                self._tenants.history.change = PendingChange(returned.base_version, returned.version)
                return RouterReply()
            case "forget":
                self._fleet.purges.learn(msgspec.msgpack.decode(question.forget.records, type=PurgeNews))
                owner = question.forget.owner if question.forget.HasField("owner") else None
                if question.forget.prefix:
                    self._clear_caches(owner)
                else:
                    self._forget(owner, question.forget.generation)
                return RouterReply(workers=[session.view.name for session in self._fleet.sessions])
        return RouterReply(problem="its release does not know this question")

    def _learned(self, records: list[PurgeRecord]) -> None:
        """A purge may come from a worker, if this router was not asked or did not answer."""
        target = union([record.target for record in records])
        owners = target.tenants | target.key_tenants
        for owner in [None] if target.everything or len(owners) > _MAX_OWNERS else list(owners):
            self._clear_caches(owner)

    def _forget(self, owner: str | None, generation: str) -> None:
        """After a purge of all blocks of `owner`, or with None of everyone."""
        self._clear_caches(owner)
        self._pipeline.dispatcher.explainer.purged(owner, self._tenants.salt_of(owner, generation) if owner else b"")

    def _clear_caches(self, owner: str | None) -> None:
        """Grammars are compiled for each request, so no cache holds a schema."""
        self._pipeline.dispatcher.forget(owner)
        for tokenizer in self._fleet.tokenizers:
            tokenizer.forget(owner)

    def _status(self) -> pb.RouterStatus:
        tenants = self._tenants
        return pb.RouterStatus(
            id=self._fleet.router_id,
            host=socket.gethostname(),
            version=self._version,
            uptime_s=round(time.monotonic() - self._started_at, 3),
            tenants_version=tenants.version,
            tenants_problem=tenants.problem,
            pending_tenants_version=tenants.history.pending_version,
            cache_mode=str(tenants.switch.mode),
            cache_percent=tenants.switch.percent,
            serving_workers=self._fleet.serving,
            processes=1,
            traffic=self._pipeline.telemetry.traffic(),
        )
