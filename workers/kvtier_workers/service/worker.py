"""A worker's life: start its parts, serve, and on SIGTERM drain and flush every block to disk."""

import asyncio
import contextlib
import logging
import secrets
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from kvtier.core.errors import SetupError
from kvtier.core.keys import digest_fields
from kvtier.runtime.addresses import bind_address, free_port, join_address
from kvtier.runtime.datadir import locked, read_secret
from kvtier.runtime.grpc_server import run_until_signal
from kvtier.runtime.host_memory import create_host_file, discard_host_file
from kvtier.runtime.logs import start_logging
from kvtier.runtime.resources import raise_file_limit
from kvtier.transfer.handshake import Handshake, block_format
from kvtier.v1 import worker_pb2 as pb
from kvtier.worker_auth.server import WorkerServer
from kvtier_workers import messages as m
from kvtier_workers.model_support import find_supported_model
from kvtier_workers.service.drain import Drain
from kvtier_workers.service.drain_file import DrainFile
from kvtier_workers.service.engines import EngineHandle, StartEngine, start_own_engine
from kvtier_workers.service.expansions import Expansions
from kvtier_workers.service.intake import Intake
from kvtier_workers.service.liveness import EngineLiveness
from kvtier_workers.service.placement import Placement
from kvtier_workers.service.purges import Purges
from kvtier_workers.service.requests import Requests
from kvtier_workers.service.servicer import Parts, Servicer
from kvtier_workers.service.tiers.budgets import Budgets
from kvtier_workers.service.tiers.purge_files import PurgeFiles
from kvtier_workers.service.tiers.setup import TierSetup
from kvtier_workers.service.tiers.stopping import bounded_flush
from kvtier_workers.service.tiers.tiers import Peering, Tiers
from kvtier_workers.service.watch import Publisher
from kvtier_workers.settings import WorkerSettings
from kvtier_workers.templates import Templates, given_templates

log = logging.getLogger(__name__)

_TICK_S = 0.1
_HEARTBEAT_TICKS = 10  # every router pays for every worker's heartbeats
_GOODBYE_S = 1.0  # for the last messages of calls that have ended
_ABOUT_REQUESTS = (m.Token, m.Aborted, m.Progress)

_T = TypeVar("_T")


class EngineLostError(SetupError):
    def __init__(self, how: str) -> None:
        super().__init__(f"the engine process {how}, so the worker has stopped")
        self.how = how


def run_worker(settings: WorkerSettings) -> None:
    with open_worker(settings, start_own_engine) as worker:
        start_logging(worker.name, settings.log_format)
        run_until_signal(worker.run(find_supported_model(settings.model, settings.revision)))


@contextlib.contextmanager
def open_worker(settings: WorkerSettings, start_engine: StartEngine) -> Iterator["Worker"]:
    """A worker that has its data folder and its port, and is ready to run."""
    raise_file_limit()
    ip = bind_address(settings.bind)
    port = free_port(ip, settings.grpc_port, "--grpc-port")
    if settings.peer_fetch and settings.peer_port and free_port(ip, settings.peer_port, "--peer-port") == port:
        raise SetupError(f"--grpc-port and --peer-port are both {port}; they must differ")
    if settings.health_port and free_port(ip, settings.health_port, "--health-port") in (port, settings.peer_port):
        raise SetupError(f"--health-port is {settings.health_port}; it must differ from --grpc-port and --peer-port")
    with locked(settings.data_dir) as lock_fd:
        yield Worker(settings, start_engine, ip, port, lock_fd)


class Worker:
    def __init__(self, settings: WorkerSettings, start_engine: StartEngine, ip: str, port: int, lock_fd: int) -> None:
        self.name = settings.name or f"{socket.gethostname()}:{port}"
        self.port = port
        self.in_lock_step = False
        self._ip = ip
        self._settings = settings
        self._start_engine = start_engine
        self._token = read_secret(settings.worker_token_path())
        settings.disk_secrets()  # a bad key file is refused before the model is loaded
        self._identity = settings.worker_identity()
        self._given_templates = given_templates(settings.chat_template, settings.response_template)
        self._lock_fd = lock_fd
        self._host_fd: int
        self._server: WorkerServer
        self._engine: EngineHandle
        self._tiers: Tiers
        self._requests: Requests
        self._expansions: Expansions
        self._liveness: EngineLiveness
        self._drain: Drain
        self._purge_files: PurgeFiles
        self._purges: Purges
        self._publisher: Publisher | None = None

    async def run(self, model_folder: Path) -> None:
        """Serve until cancelled, or until the engine dies."""
        ip, port = self._ip, self.port
        async with contextlib.AsyncExitStack() as parts:
            await self._start(model_folder, ip, parts)
            relay = asyncio.create_task(self._relay_engine())
            ticker = asyncio.create_task(self._tick(relay))
            tidier = asyncio.create_task(self._purges.tidy())
            parts.callback(ticker.cancel)
            parts.callback(tidier.cancel)
            await self._server.listen(ip, port)
            await self._server.set_serving(True)
            if self._settings.health_port:
                await self._server.answer_probes(ip, self._settings.health_port)
            log.info("serving on %s", join_address(ip, port))
            try:
                done, _ = await asyncio.wait([relay, ticker, tidier], return_when=asyncio.FIRST_COMPLETED)
            finally:
                await self._stop(relay)
            done.pop().result()
            raise EngineLostError(await self._engine.end(1))

    def successor(self) -> "Worker":
        """A worker with the same folder and port, once `run` has raised `EngineLostError`. Linux only."""
        discard_host_file(self._host_fd)
        return Worker(self._settings, self._start_engine, self._ip, self.port, self._lock_fd)

    async def _start(self, model_folder: Path, ip: str, parts: contextlib.AsyncExitStack) -> None:
        settings = self._settings
        self._host_fd = host_fd = create_host_file()
        self._engine = await self._start_engine(self.name, host_fd)
        parts.push_async_callback(self._engine.end)
        send = self._engine.link.send
        send(m.Start(settings.model_dump_json(exclude_unset=True), str(model_folder), host_fd))
        model = await self._expect(m.Loaded)
        self.in_lock_step = model.in_lock_step
        budgets = Budgets.allocate(settings, model.cache, host_fd)
        send(m.Attach(budgets.host_slots))
        ready = await self._expect(m.Ready)
        budgets = budgets.fitted_to(host_fd)
        await self._start_tiers(model.cache, budgets, host_fd, ip, parts)
        self._requests = Requests(send, ready.speeds, self._tiers.incidents)
        self._liveness = EngineLiveness(send, time.monotonic())
        self._offer_service(model, budgets)
        log.info("%s in %s", settings.served_model_name or settings.model, model.cache.description)
        log.info("%s", budgets)

    async def _start_tiers(
        self, model: m.CacheSpec, budgets: Budgets, host_fd: int, ip: str, parts: contextlib.AsyncExitStack
    ) -> None:
        settings = self._settings
        handshake = Handshake(self._token, model.namespace, model.block_bytes, self._identity)
        peering = Peering(handshake, ip, settings.peer_port, settings.peer_host or "") if settings.peer_fetch else None
        setup = TierSetup(self.name, settings, model, budgets, host_fd, self._lock_fd)
        running = setup.running(self._engine.link.send, self._publish, peering)
        self._tiers, self._purge_files = await parts.enter_async_context(running)

    async def _expect(self, kind: type[_T]) -> _T:
        match await self._engine.link.receive():
            case [m.Failed(reason)]:
                raise SetupError(reason)
            case [message, *rest] if isinstance(message, kind):
                self._unread = rest  # an engine that is ready may speak at once
                return message
        raise SetupError(f"the engine process {await self._engine.end(5)} while starting")

    def _offer_service(self, model: m.Loaded, budgets: Budgets) -> None:
        settings = self._settings
        own = Templates(model.chat_template, model.tool_chat_template, model.response_template)
        templates = own.replaced_by(self._given_templates)
        tokenizer = pb.GetTokenizerResponse(
            tokenizer_json=model.tokenizer_json,
            chat_template=templates.chat,
            special_tokens=model.special_tokens,
            tool_chat_template=templates.tool_chat,
            response_template=templates.response,
            sampling_defaults=model.sampling_defaults,
            max_images=model.images.max_count,
            image_placeholder=model.images.placeholder,
        )
        info = pb.ModelInfo(
            name=settings.served_model_name or settings.model,
            fingerprint=model.cache.fingerprint,
            block_size=budgets.block_size,
            context_tokens=model.cache.context_tokens,
            vocab_size=model.vocab_size,
            adapters=model.adapters,
            lookahead_tokens=model.cache.lookahead_tokens,
            tokenizer_digest=digest_fields(tokenizer=tokenizer.SerializeToString(deterministic=True)),
        )
        hello = pb.Hello(
            worker=self.name,
            incarnation=secrets.token_hex(8),
            model=info,
            device_tokens=budgets.device_tokens,
            max_running=settings.max_running,
            peer_host=settings.peer_host,
            peer_port=self._tiers.transport.port if self._tiers.transport else 0,
            block_format=block_format(
                model.cache.namespace, model.cache.block_bytes, model.cache.groups, has_tls=bool(self._identity)
            ),
            groups=[pb.LayerGroup(kind=group.kind, last_blocks=group.last_blocks) for group in model.cache.groups],
        )
        self._publisher = Publisher(self._tiers.catalog, hello, self._requests.load, self._tiers.incidents, self._stats)
        max_requests = settings.max_running + settings.max_waiting
        handover = (budgets.blocks_in(settings.handover_size), settings.handover_timeout_s)
        self._drain = Drain(self._requests, self._publisher, self._tiers, DrainFile(settings.data_dir), *handover)
        self._purges = Purges(self._tiers, self._purge_files, self._publisher)
        intake = Intake(
            hello,
            self._requests,
            self._drain,
            max_requests,
            self._tiers.clock.now,
            self._purges.replica.bars,
            model.images.max_count,
        )
        placement = Placement(self._tiers, self._requests, intake, model.cache.lookahead_tokens)
        self._expansions = Expansions(self._engine.link.send, info, self._requests, intake)
        parts = Parts(self._requests, intake, self._publisher, self._drain, self._purges, placement, self._expansions)
        self._server = WorkerServer(Servicer(hello, tokenizer, parts), self._token, self._identity)

    async def _relay_engine(self) -> None:
        while messages := self._unread or await self._engine.link.receive():
            self._unread = []
            self._liveness.hear(time.monotonic())
            for message in messages:
                if isinstance(message, _ABOUT_REQUESTS):
                    self._requests.handle(message)
                elif isinstance(message, m.Expanded):
                    self._expansions.hear(message)
                elif not isinstance(message, m.Ping):
                    self._tiers.hear(message, self._engine.link.send)
            self._tiers.advance()

    def _stats(self) -> pb.Update:
        stats = self._tiers.stats()
        if self._identity:
            stats.certificates_expire_at.update(self._identity.current().expires_at)
        return stats

    def _publish(self) -> None:
        """While requests only decode, their blocks wait for the next tick: each update costs every router time."""
        if self._publisher and (self._requests.load_changed or not self._requests):
            self._publisher.publish()

    async def _tick(self, relay: asyncio.Task[None]) -> None:
        assert self._publisher
        while True:
            for tick in range(_HEARTBEAT_TICKS):
                await asyncio.sleep(_TICK_S)
                self._tiers.advance()
                self._purges.replica.tick(time.monotonic())
                if not relay.done():
                    self._check_engine()
                self._publisher.publish(even_if_unchanged=self._requests.load_changed or not tick)

    def _check_engine(self) -> None:
        now, limit_s = time.monotonic(), self._settings.engine_timeout_s
        self._requests.stalled_s = self._liveness.check(now, len(self._requests))
        if self._requests.stalled_s > limit_s:
            log.error("the engine has finished no step for %g s; killing it", limit_s)
            self._liveness.hear(now)
            self._engine.kill()

    async def _stop(self, relay: asyncio.Task[None]) -> None:
        assert self._publisher
        if relay.done():
            self._requests.close()
        else:
            relay.add_done_callback(lambda _: self._requests.close())
            await self._server.set_serving(False)
            await self._drain.run()
        self._tiers.leave_peers()
        self._publisher.close()
        await self._server.stop(_GOODBYE_S)
        async with bounded_flush():
            if not relay.done():
                persisting = asyncio.create_task(self._tiers.persist())
                try:
                    await asyncio.wait([persisting, relay], return_when=asyncio.FIRST_COMPLETED)
                finally:
                    persisting.cancel()
                if persisting.done():
                    persisting.result()
            self._engine.link.send(m.Stop())
            await asyncio.wait([relay])
            await self._tiers.flush()
