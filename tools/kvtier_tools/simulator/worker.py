"""A worker's service process on simulated time: the real store, disk tier, catalog and load book."""

from collections.abc import Callable
from functools import partial

from kvtier.cache.pool import Pool
from kvtier.core.blocks import Tier
from kvtier.core.costs import Speeds
from kvtier.core.keys import Key
from kvtier.disk_process import messages as disk_messages
from kvtier.store.catalog import Catalog
from kvtier.store.disk.space import DiskSpace
from kvtier.store.disk.tier import DiskTier
from kvtier.store.local_tiers import LocalTiers
from kvtier.store.peers import messages as peer_messages
from kvtier.store.store import Store
from kvtier_router.fleet.view import Prefill
from kvtier_tools.simulator.clock import Alarm, Clock
from kvtier_tools.simulator.engine import EngineProcess, OnTokens
from kvtier_tools.simulator.hardware import INSTANT, Hardware
from kvtier_tools.simulator.links import Disk
from kvtier_tools.simulator.network import Network
from kvtier_tools.simulator.router import Update
from kvtier_tools.simulator.spec import FleetSpec
from kvtier_workers import messages as m
from kvtier_workers.service.load_book import LoadBook
from kvtier_workers.service.tiers.budgets import Budgets

_TICK_S = 0.1
_WATCH_LAG_S = 0.001


class Worker:
    """`on_answer` gets each request's first and last token."""

    def __init__(
        self,
        name: str,
        clock: Clock,
        network: Network,
        spec: FleetSpec,
        hardware: Hardware,
        on_tokens: OnTokens,
        on_answer: Callable[[m.Token], None],
    ) -> None:
        self.hardware = hardware
        self.subscribers: list[Callable[[Update], None]] = []
        self.sequence = 0
        self.ever_held: set[Key] = set()
        self._clock = clock
        self._on_answer = on_answer
        # Without queueing, no time passes to measure.
        self._known_speeds: Speeds | None = None if spec.queueing else hardware.speeds(spec.block_size)
        self._lag_s = _WATCH_LAG_S if spec.queueing else 0.0
        timing = hardware if spec.queueing else INSTANT
        self.process = EngineProcess(clock, spec, timing, self._from_engine, on_tokens)
        self._book = LoadBook(self.process.meters.speeds())
        self._one_router = spec.routers == 1
        self._progressed: set[str] = set()  # since the last update
        self._catalog = catalog = Catalog()
        block_bytes, staging = spec.page_bytes, not spec.host_tokens
        device, host_blocks, disk = map(spec.blocks, (spec.device_tokens, spec.host_tokens, spec.disk_tokens))
        slots = Budgets(spec.block_size, block_bytes, 0, device, host_blocks, disk, disk * block_bytes).host_slots
        host = (
            Pool(Tier.HOST, slots, lambda _: None) if staging else Pool(Tier.HOST, slots, catalog.apply, spec.eviction)
        )
        self.disk_process = Disk(clock, timing, block_bytes, self._from_disk)
        to_disk = self.disk_process.send
        self._disk = DiskTier(host, DiskSpace(b"", 1, to_disk, catalog.apply, eviction=spec.eviction), to_disk)
        if spec.disk_tokens:
            self._disk.handle(disk_messages.Opened([spec.blocks(spec.disk_tokens)]))
        to_peers = network.attach(name, self._from_peers)
        send = self.process.receive
        self.store = Store(
            LocalTiers(host, self._disk, staging=staging, groups=spec.paging.groups),
            send,
            device_blocks=device,
            to_peers=to_peers,
            send_command=send,
        )
        self._soon = Alarm(clock, self._advance)
        self._ticks = Alarm(clock, self._tick)

    @property
    def busy(self) -> bool:
        return self.store.busy or self.process.engine.transfers.busy

    def submit(self, submit: m.Submit) -> None:
        self._book.add(submit)
        self.process.receive(submit)
        self._ticks.no_later_than(self._clock.now + _TICK_S)

    def publish(self, *, even_if_unchanged: bool = False) -> None:
        events = [(b"".join(advert.keys), advert.tiers) for advert in self._catalog.take_adverts()]
        if events or even_if_unchanged:
            self.sequence += 1
            # A router knows its own requests. Repeating all of an overloaded worker's would take most of the run.
            report = self._book.report(self._progressed if self._one_router else None)
            load = [(request_id, Prefill(start, end)) for request_id, start, end in report]
            self._progressed = set()
            update = Update(self.sequence, events, load, self._known_speeds or self._book.speeds)
            for subscriber in self.subscribers:
                self._clock.after(self._lag_s, partial(subscriber, update))

    def _from_engine(self, messages: list[m.FromEngine]) -> None:
        for message in messages:
            if isinstance(message, m.Token):
                if message.finish_reason:
                    self._book.remove(message.request_id)
                if message.report or message.finish_reason:
                    self.publish()
                    self._on_answer(message)
                continue
            if isinstance(message, m.Changes):
                for change in message.changes:
                    self.ever_held.add(change.block.key)
                    self._catalog.apply(change)
                    self.store.device_changed(change, self._clock.now)
            elif isinstance(message, m.Lookup):
                tiers, leaves = self.store.locate(message.keys), self.store.locate_leaves(message.keys)
                self.process.receive(m.Held(message.lookup_id, tiers, leaves))
            elif isinstance(message, m.Progress):
                self._book.note(message)
                self._progressed.update(message.computed)
            else:
                assert not isinstance(message, m.Failed | m.Loaded | m.Ready | m.Aborted)
                self.store.handle(message, self._clock.now)
            self._soon.no_later_than(self._clock.now)
        if self._book.changed:
            self._ticks.no_later_than(self._clock.now + _TICK_S)

    def _from_disk(self, message: disk_messages.FromDisk) -> None:
        self._disk.handle(message)
        self._soon.no_later_than(self._clock.now)

    def _from_peers(self, message: peer_messages.FromPeers) -> None:
        self.store.handle_peer(message, self._clock.now)
        self._soon.no_later_than(self._clock.now)

    def _advance(self) -> None:
        now = self._clock.now
        self._disk.advance(now, now)
        self.store.advance(now, now)
        self._catalog.settle()
        self.publish()
        if self.store.is_expiring or not self._catalog.is_settled:
            self._soon.no_later_than(now)
        if self.store.busy:
            self._ticks.no_later_than(now + _TICK_S)

    def _tick(self) -> None:
        self._advance()
        self.publish(even_if_unchanged=self._book.changed)
