"""A worker's real engine, store and catalog, with the model, the copies, the disk and the network hostile fakes.

A token's "KV" is a hash of its whole prefix, and every step checks all the KV that it would attend to. Copies finish
late and out of order, spoil their target when they start, and read their source only when they finish.
"""

import random
from collections import Counter, defaultdict, deque

from kvtier.cache.eviction.lru import DEFAULT_EVICTION
from kvtier.cache.leaves import is_short_partial
from kvtier.cache.pool import Pool
from kvtier.core.blocks import Owner, Tier
from kvtier.core.costs import Meters
from kvtier.core.groups import is_partial, partial_tokens
from kvtier.core.incidents import Incidents
from kvtier.core.keys import Scope, block_keys, pack_tokens
from kvtier.core.sampling import Sampling
from kvtier.disk_process import messages as tiers
from kvtier.format.index_row import Stored
from kvtier.store.catalog import Catalog
from kvtier.store.disk.space import DiskSpace
from kvtier.store.disk.tier import DiskTier
from kvtier.store.local_tiers import LocalTiers
from kvtier.store.pinner import Pinner
from kvtier.store.purger import Purger
from kvtier.store.store import Store
from kvtier_workers import messages as m
from kvtier_workers.engine.core import Engine
from kvtier_workers.engine.groups.paging import PLAIN
from kvtier_workers.engine.scheduler import SchedulerLimits
from tests.mirrors import holds, mirror_of
from tests.workers.wire import Wire

BLOCK = 4
EOS = 99
NAMESPACE = b"n"


def root_of(tenant, salt):
    return Scope(b"model", BLOCK, tenant.encode(), str(salt)).root()


def keys_of(prompt, salt=0, tenant="t"):
    return block_keys(root_of(tenant, salt), pack_tokens(prompt), BLOCK)


def kv_of(salt, tokens):
    values = [salt]
    for token in tokens:
        values.append(hash((values[-1], token)))
    return values[1:]


def expected_answer(prompt, count, salt=0):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(kv_of(salt, tokens)[-1] % 3)
    return tokens[len(prompt) :]


class LateCopy:
    def __init__(self, source, sources, target, targets):
        self.moves = [(source, a, target, b) for a, b in zip(sources, targets, strict=True)]
        for slot in targets:
            target[slot] = ["in flight"] * BLOCK

    def finish(self):
        for source, a, target, b in self.moves:
            target[b] = list(source[a])
        self.moves = []

    def query(self):
        return not self.moves


class InstantCopy(LateCopy):
    def __init__(self, *ends):
        super().__init__(*ends)
        self.finish()


class Rig:
    def __init__(
        self,
        device=8,
        host=16,
        disk=0,
        *,
        staging=False,
        batch_tokens=8,
        running=8,
        context=1000,
        seed=0,
        eviction=DEFAULT_EVICTION,
        paging=PLAIN,
    ):
        self.rng = random.Random(seed)
        self.now = 0.0
        self.device_bytes, self.host_bytes = (defaultdict(lambda: [None] * BLOCK) for _ in range(2))
        self.copies, self.to_engine, self.to_service, self.to_disk = [], deque(), deque(), []
        self.stored, self.disk_blocks, self.disk_hangs, self.disk_failure_rate = {}, disk, False, 0.0
        self.catalog, self.index, self.staging = Catalog(), mirror_of([]), staging
        self.paging, limits = paging, SchedulerLimits(BLOCK, running, batch_tokens, paging=paging)
        self.meters = Meters(0.0)
        self.engine = Engine(limits, device, context, frozenset([EOS]), self if host else None, self.meters, eviction)
        self.host = Pool(
            Tier.HOST, host, (lambda _: None) if staging else self.catalog.apply, "lru" if staging else eviction
        )
        self.disk = DiskTier(
            self.host,
            DiskSpace(NAMESPACE, 1, self.to_disk.append, self.catalog.apply, eviction=eviction),
            self.to_disk.append,
        )
        self.incidents, self.wire = Incidents(), Wire(self)
        self.store = Store(
            LocalTiers(self.host, self.disk, staging=staging, groups=paging.groups),
            self.to_engine.append,
            device_blocks=device,
            to_peers=self.wire.send,
            incidents=self.incidents,
            send_command=self.to_engine.append,
        )
        self.purger, self.pinner = Purger(self.store), Pinner(self.store)
        self.errands, self.results, self.parents, self.read_only = [], {}, {}, set()
        self.requests, self.answers, self.reports, self.finished = {}, defaultdict(list), {}, {}
        self.batches, self.retained = [], {}
        self.open_disk()

    def to_device(self, host_slots, device_slots):
        self.copies.append(LateCopy(self.host_bytes, host_slots, self.device_bytes, device_slots))
        return self.copies[-1]

    def to_host(self, device_slots, host_slots):
        tails = {entry.slot: entry.block.key for entry in self.engine.pool.directory if is_partial(entry.block.key)}
        for slot in tails.keys() & device_slots:
            assert not any(self.device_bytes[slot][partial_tokens(tails[slot]) :]), "a tail would leak other KV"
        self.copies.append(LateCopy(self.device_bytes, device_slots, self.host_bytes, host_slots))
        return self.copies[-1]

    def submit(self, prompt, max_tokens=1, salt=0, tenant="t", generation="", **options):
        request_id = str(len(self.requests))
        self.requests[request_id] = (list(prompt), max_tokens, salt)
        root = root_of(tenant + generation, salt)
        own = {name: options.pop(name) for name in m.Submit.__struct_fields__ if name in options}
        cache = m.CacheParams(root, Owner(tenant, generation), self.now, self.now, **options)
        self.to_engine.append(m.Submit(request_id, pack_tokens(prompt), Sampling(max_tokens), cache, **own))
        return request_id

    def cancel(self, request_id):
        self.to_engine.append(m.Cancel(request_id))

    def ask(self, prompt, max_tokens=1, salt=0, **options):
        """Run one request to its end, and return its (device, host, disk) tokens."""
        request_id = self.submit(prompt, max_tokens, salt, **options)
        self.settle()
        assert self.answers[request_id] == expected_answer(prompt, max_tokens, salt)
        report = self.reports[request_id]
        return report.cached[Tier.DEVICE], report.cached[Tier.HOST], report.cached[Tier.DISK]

    def begin(self, steps):
        """Its steps are taken between those of the other parts. Its result goes into `results`."""
        self.errands.append(steps)
        self.step_errand(steps)
        return steps

    def do(self, steps):
        self.begin(steps)
        self.settle()
        return self.results.pop(steps)

    def step_errand(self, steps=None):
        if self.errands:
            try:
                next(steps := steps or self.rng.choice(self.errands))
            except StopIteration as end:
                self.errands.remove(steps)
                self.results[steps] = end.value

    def entries(self):
        return [*self.engine.pool.directory, *self.host.directory, *self.disk.directory]

    def step_engine(self):
        while self.to_engine:
            self.engine.handle(self.to_engine.popleft(), self.now)
        batch = self.engine.plan(self.now, self.now)
        if batch:
            self.run_batch(batch)
        self.to_service.extend(self.engine.take_messages())
        return bool(batch)

    def run_batch(self, batch):
        self.batches.append([(work.sequence.request_id, work.start, work.end) for work in batch])
        self.copy_pages(batch)
        sampled = [self._compute(work) for work in batch]
        started_at = self.now
        self.spend_step(batch)
        self.engine.complete(batch, [token for token in sampled if token], started_at, self.now)

    def copy_pages(self, batch):
        for source, target, tokens in [copy for work in batch for copy in work.copies]:
            self.device_bytes[target] = self.device_bytes[source][:tokens] + [0] * (BLOCK - tokens)

    def spend_step(self, batch):
        """Steps take no time here, so prefill is never measured and every load goes to its end."""

    def _compute(self, work):
        sequence = work.sequence
        values = kv_of(self.requests[sequence.request_id][2], sequence.tokens[: work.end])
        self.attend(values, work.start, self.pages_of(work))
        return m.SampledToken(values[-1] % 3) if work.samples else None

    def pages_of(self, work):
        """For each group, the slots that the step reads or writes, by depth."""
        table, last, pages = work.sequence.table, (work.end - 1) // BLOCK, []
        shared = {entry.slot for entry in self.engine.pool.directory}
        for group, slots in zip(
            (self.paging.spine, *self.paging.groups), (table.slots, *table.group_slots), strict=True
        ):
            depths = range(group.first_needed(work.start // BLOCK), last + 1)
            if group.kind == "state":
                depths = (max(work.start - 1, 0) // BLOCK, last) if work.start else (last,)
            pages.append({depth: slots[depth] for depth in depths})
            assert shared.isdisjoint(slots[depth] for depth in depths if depth >= work.start // BLOCK), "a shared page"
        return pages

    def attend(self, values, start, pages):
        for number, (group, slots) in enumerate(zip((self.paging.spine, *self.paging.groups), pages, strict=True)):
            own = [hash((number, value)) for value in values] if number else values
            if group.kind == "state":
                assert not start or self.device_bytes[slots[(start - 1) // BLOCK]][0] == own[start - 1], "wrong state"
                self.device_bytes[slots[max(slots)]] = [own[-1]] * BLOCK
                continue
            for position in range(min(slots) * BLOCK, len(values)):
                block = self.device_bytes[slots[position // BLOCK]]
                if position >= start:
                    block[position % BLOCK] = own[position]
                assert block[position % BLOCK] == own[position], "a step would have attended to wrong KV"

    def step_service(self):
        while self.to_service:
            match message := self.to_service.popleft():
                case m.Token():
                    self.answers[message.request_id].append(message.sampled.token_id)
                    self.reports.setdefault(message.request_id, message.report)
                    if message.finish_reason:
                        self.finished[message.request_id] = message.finish_reason
                case m.Changes():
                    for change in message.changes:
                        self.catalog.apply(change)
                        self.store.device_changed(change, self.now)
                        self.parents[change.block.key] = change.block.parent
                case m.Lookup(lookup_id, keys):
                    self.to_engine.append(m.Held(lookup_id, self.store.locate(keys), self.store.locate_leaves(keys)))
                case m.Progress():
                    pass
                case _:
                    self.store.handle(message, self.now)
        self.store.advance(self.now, self.now)
        self.step_errand()
        self.catalog.settle()
        mirror_of(self.catalog.take_adverts(), self.index)

    def step_copier(self):
        if self.copies:
            self.copies.pop(self.rng.randrange(len(self.copies))).finish()

    def step_disk(self):
        """Reads pass anything; each environment keeps the order of its writes and deletes."""
        if self.disk_hangs or not self.to_disk:
            return
        message = self.rng.choice(self.to_disk)
        reads = [x for x in self.to_disk if x.environment == message.environment and isinstance(x, tiers.Read)]
        if reads:
            message = self.rng.choice(reads)
        else:
            message = next(
                x for x in self.to_disk if x.environment == message.environment and not isinstance(x, tiers.Read)
            )
        self.to_disk.remove(message)
        works = self.rng.random() >= self.disk_failure_rate
        match message:
            case tiers.Read():
                _, data = self.stored[message.environment, message.key]
                self.host_bytes[message.slot] = list(data) if works else ["garbage"] * BLOCK
                self.disk.handle(tiers.ReadDone(message.slot, works))
            case tiers.Write():
                if works:
                    self.stored[message.environment, message.block.key] = (
                        message.block,
                        list(self.host_bytes[message.slot]),
                    )
                self.disk.handle(tiers.WriteDone(message.block.key, 1 if works else None, self.rng.random() < 0.5))
            case tiers.Sync():
                ok = message.environment not in self.read_only
                self.disk.handle(tiers.Synced(message.environment, message.sync_id, ok))
            case tiers.Delete() if message.environment not in self.read_only:
                del self.stored[message.environment, message.key]
                self.retained.pop(message.key, None)
            case tiers.Retain():
                self.retained[message.key] = message.ends_at, message.ttl_s
        assert len(self.stored) <= self.disk_blocks

    def open_disk(self):
        if self.disk_blocks:
            for (environment, _), (block, _) in self.stored.items():
                self.disk.handle(
                    tiers.Listing(environment, [Stored(block, NAMESPACE, 1, *self.retained.get(block.key, ()))])
                )
            self.disk.handle(tiers.Opened([self.disk_blocks // 2, self.disk_blocks - self.disk_blocks // 2]))
            while self.disk.settle():
                pass

    def crash_disk(self):
        self.disk.lost()
        self.to_disk.clear()
        self.open_disk()

    def turn(self):
        """One step of every part. Returns whether anything is left to do."""
        self.now += 0.001
        worked = self.step_engine()
        self.step_copier()
        self.step_disk()
        self.wire.step()
        self.step_service()
        waiting = self.to_engine or self.copies or (self.to_disk and not self.disk_hangs) or self.wire.works
        return worked or waiting or self.engine.transfers.copying or (self.errands and not self.disk_hangs)

    def settle(self):
        for _ in range(20_000):
            if not self.turn():
                return
        raise AssertionError("the worker never comes to rest")

    def assert_nothing_lost(self):
        assert not (self.engine.scheduler.running or self.engine.scheduler.waiting)
        assert not (self.engine.transfers.busy or self.store.busy or self.errands or self.store.fence.targets)
        for pool in (self.engine.pool, self.host):
            assert sorted(pool.free + [entry.slot for entry in pool.directory]) == list(range(pool.slot_count))
            assert pool.available == pool.slot_count
        directories = {
            Tier.DEVICE: self.engine.pool.directory,
            Tier.HOST: self.host.directory,
            Tier.DISK: self.disk.directory,
        }
        on_device = {entry.block.key for entry in self.engine.pool.directory}
        assert {entry.block.key for entry in self.store.device} == on_device
        spares = {entry.block.key for entry in self.host.directory if entry.spare}
        superseded = self.host.directory.leaves.superseded
        assert all(key in on_device or key in superseded or is_short_partial(key) for key in spares)
        held, reachable = defaultdict(int), {}
        for tier, directory in directories.items():
            usage = {tenant: own.usage for tenant, own in directory.order._tenants.items()}
            assert usage == Counter(entry.tenant for entry in directory)
            assert directory.order.leaving_size == sum(entry.leaving for entry in directory)
            assert not directory._needed
            for entry in directory:
                assert entry.holders == 0
                held[entry.block.depth, entry.block.key, entry.block.parent] |= tier
        for (_, key, parent), tier_bits in sorted(held.items()):
            if parent is None or parent in reachable:
                reachable[key] = tier_bits
        assert holds(self.index, reachable)
        assert set(self.stored) == {(entry.slot, entry.block.key) for entry in self.disk.directory}
