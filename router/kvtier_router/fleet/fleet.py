"""The workers that a router knows, from a list or from DNS, and which of them serve which model."""

import asyncio
import secrets
import time
import weakref
from collections.abc import Awaitable, Callable

from grpc import StatusCode

from kvtier.core.errors import quoted
from kvtier.runtime.notifier import Notifier
from kvtier.runtime.refusal import Refusal, invalid
from kvtier.v1 import worker_pb2 as pb
from kvtier.worker_auth.access import WorkerAccess
from kvtier_router.fleet.connection import Connection, QuestionHandler, WorkerSession
from kvtier_router.fleet.discovery import WorkerName
from kvtier_router.fleet.purge_sync import FleetPurges
from kvtier_router.fleet.snapshot import FleetSnapshot, WorkerGroup
from kvtier_router.index.index import Index
from kvtier_router.text.tokenizing import ModelTokenizer

RESOLVE_EVERY_S = 2.0
_LEAVING_S = 60.0  # for the streams of a worker that has left DNS
DEPARTED_S = 600.0  # for this long, such a worker may only be restarting


def new_router_id() -> str:
    return secrets.token_hex(4)


class Fleet:
    """The connections to all workers. One whose engine has finished no step for `stall_s` is stalled.

    `request_prefix` starts this process's request ids. It starts with the router's id and a hyphen.
    """

    def __init__(
        self,
        addresses: list[str],
        dns_names: list[str],
        access: WorkerAccess,
        stall_s: float = 30.0,
        request_prefix: str = "",
    ) -> None:
        self.request_prefix = request_prefix or f"{new_router_id()}-"
        self.router_id = self.request_prefix.partition("-")[0]
        self.answer: QuestionHandler | None = None  # for other routers; set it before `run`
        self.joined = Notifier()  # a worker has come into service
        self.index = Index()
        self.purges = FleetPurges()
        self._addresses = addresses
        self._dns_names = [WorkerName(name) for name in dns_names]
        self._access = access
        self._connections: dict[str, Connection] = {}
        self._departed: dict[str, float] = {}  # the names of workers that have left DNS, and when
        self._tokenizers: weakref.WeakValueDictionary[bytes, ModelTokenizer] = weakref.WeakValueDictionary()
        self._fetching = asyncio.Lock()
        self._stall_s = stall_s
        self._snapshot: tuple[FleetSnapshot, object] = (
            FleetSnapshot({}, stall_s, None, 0.0),
            None,
        )  # and the state that it shows

    @property
    def connections(self) -> list[Connection]:
        return list(self._connections.values())

    @property
    def tokenizers(self) -> list[ModelTokenizer]:
        return list(self._tokenizers.values())

    def departed(self) -> dict[str, float]:
        """Seconds since each worker that recently left DNS did so. It may come back with its disk tier."""
        now, present = time.monotonic(), {connection.name for connection in self.connections}
        self._departed = {
            name: at for name, at in self._departed.items() if now - at < DEPARTED_S and name not in present
        }
        return {name: now - at for name, at in self._departed.items()}

    @property
    def sessions(self) -> list[WorkerSession]:
        return list(self.snapshot().sessions.values())

    @property
    def serving(self) -> int:
        """Workers that take requests, and whose engines run."""
        snapshot = self.snapshot()
        return sum(not (view.draining or view in snapshot.stalled) for view in snapshot.addresses)

    @property
    def draining(self) -> int:
        return sum(session.view.draining for session in self.sessions)

    def snapshot(self) -> FleetSnapshot:
        """The same object until a worker comes, goes, drains or stalls. Threads may call this."""
        sessions = {address: session for address, c in self._connections.copy().items() if (session := c.session)}
        views = [session.view for session in sessions.values()]
        state = views, [(view, view.draining) for view in views if view.draining or view.stalled_s > self._stall_s]
        (snapshot, shown), now = self._snapshot, time.monotonic()
        if state != shown or now >= snapshot.expires_at:
            snapshot = FleetSnapshot(sessions, self._stall_s, snapshot, now)
            self._snapshot = snapshot, state
        return snapshot

    def siblings(self, session: WorkerSession) -> list[WorkerSession]:
        """The other workers of its base model that take requests."""
        base = session.base_model
        others = (other for other in self.sessions if other.view is not session.view and not other.view.draining)
        return [other for other in others if other.models.get(base.name) == base]

    def find(self, name: str) -> list[WorkerGroup]:
        """The groups of the model with that name, or else of the only base model. A group may have no worker now."""
        snapshot = self.snapshot()
        if not snapshot.groups:
            raise Refusal(StatusCode.UNAVAILABLE, f"no worker is serving ({self.problems()})")
        if not name:
            name, *others = snapshot.names(adapters=False)
            if others:
                raise invalid(f"name a model; this router serves {_names(snapshot)}")
        if name not in snapshot.groups:
            raise Refusal(
                StatusCode.NOT_FOUND, f"the model {quoted(name)} is unknown; this router serves {_names(snapshot)}"
            )
        return snapshot.groups[name]

    def repairs(self) -> dict[str, int]:
        return {address: connection.repairs for address, connection in self._connections.items()}

    def problems(self) -> str:
        """Why workers take no requests."""
        connections = self._connections.copy().values()
        problems = {
            "draining" if c.session else c.problem for c in connections if not c.session or c.session.view.draining
        }
        return "; ".join(sorted(problems)[:3]) or "none found"

    async def run(self) -> None:
        """Follow the workers until cancelled."""
        try:
            async with asyncio.TaskGroup() as leaving:
                while True:
                    for name in self._dns_names:
                        await name.look_up(self.snapshot().sessions)
                    found = {address for name in self._dns_names for address in name.addresses}
                    wanted = [*self._addresses, *sorted(found)]
                    for address in self._connections.keys() - wanted:
                        connection = self._connections.pop(address)
                        leaving.create_task(connection.close(_LEAVING_S))
                        if connection.name:
                            self._departed[connection.name] = time.monotonic()
                    self.departed()  # which forgets the old ones
                    self.purges.list_workers(wanted)
                    for address in wanted:
                        if address not in self._connections:
                            connection = Connection(
                                address, self._access, self.request_prefix, self._tokenizer, self.index
                            )
                            connection.siblings, connection.answer = self.siblings, self.answer
                            connection.on_session, connection.purges = self.joined.notify, self.purges
                            self._connections[address] = connection
                    await asyncio.sleep(RESOLVE_EVERY_S)
        finally:
            await asyncio.gather(*(connection.close() for connection in self._connections.values()))

    async def _tokenizer(
        self, digest: bytes, fetch: Callable[[], Awaitable[pb.GetTokenizerResponse]]
    ) -> ModelTokenizer:
        if known := self._tokenizers.get(digest):  # without waiting for a worker that is slow to give another
            return known
        async with self._fetching:
            if (tokenizer := self._tokenizers.get(digest)) is None:
                files = await fetch()
                tokenizer = self._tokenizers[digest] = await asyncio.to_thread(ModelTokenizer.of, files)
            return tokenizer


def _names(snapshot: FleetSnapshot) -> str:
    return ", ".join(map(quoted, snapshot.names()[:20]))
