"""Routers and workers that are the real state machines, joined by a network that delays and drops whatever it can.

Each value of KV remembers the request that computed it, so the checks need no clock. A block is *purged* if a purge
that means it began after that request came to its router, and has got its receipt.
"""

import itertools
from collections import Counter, deque
from dataclasses import dataclass, field

from msgspec.structs import replace

from kvtier.core.blocks import Owner, Peer
from kvtier.core.groups import is_group_page
from kvtier.core.modes import CacheMode
from kvtier.core.purge_log import PurgeNews, PurgeRecord, SyncRequest
from kvtier.core.purge_target import union
from kvtier.store.peers.messages import PeerFetched
from kvtier.store.purge_replica import PurgeReplica
from kvtier_router.fleet.purge_keeper import PurgeKeeper
from kvtier_workers.engine.groups.paging import PLAIN
from tests.workers.rig import BLOCK, Rig, expected_answer, keys_of

TENANTS = {"a": 1, "b": 2}  # with the number on which their KV depends
_RENEW_S = 15


class Kv(int):
    request: "Request"


@dataclass(eq=False)
class Request:
    tenant: str
    prompt: list
    max_tokens: int
    router: "Router"
    arrived: int  # in the order of all events
    purge_position: int
    answer: list = field(default_factory=list)
    worker: "Worker | None" = None
    id: str | None = None  # at that worker, once it is there


@dataclass(eq=False)
class Purge:
    record: PurgeRecord
    began: int
    awaited: set  # the workers that were in service
    recorded: bool = False
    ended: int | None = None


@dataclass
class Volume:
    """What outlasts a kill."""

    blocks: dict = field(default_factory=dict)
    marks: list = field(default_factory=list)
    replica: object = None


class Worker(Rig):
    def __init__(self, fleet, address, volume):
        paging, pages = fleet.paging, 1 + len(fleet.paging.groups)
        shape = {"device": paging.pages(12), "host": 16 * pages, "disk": 40 * pages}
        super().__init__(**shape, batch_tokens=32, seed=fleet.rng.random(), paging=paging)
        self.fleet, self.address, self.volume, self.now = fleet, address, volume, fleet.now
        self.attempts, self.sweeps, self.wall_s = {}, {}, 0.0
        self.stored, self.disk.space.marks.all = volume.blocks, list(volume.marks)
        self.crash_disk()
        self.replica = PurgeReplica(volume.replica, self.store.fence, self._purge, fleet.new_id, self.now)
        self.replica.on_giving_up = lambda: fleet.counts.update(["gave up"])
        advance, plan, handle_peer = self.store.advance, self.engine.plan, self.store.handle_peer
        self.store.advance = lambda now, _: advance(now, now + self.wall_s)
        self.engine.plan = lambda now, _: plan(now, now + self.wall_s)
        self.store.handle_peer = lambda message, now: (self._check_lent(message), handle_peer(message, now))

    def save(self):
        self.volume.marks, self.volume.replica = self.disk.space.marks.all.copy(), self.replica.stored()

    def sync(self, request):
        return self.replica.sync(request, self.now, is_empty=not (self.entries() or self.stored))

    def take(self, request, mode, seen, peer):
        if self.replica.bars(Owner(request.tenant, ""), seen, self.now):
            mode = CacheMode.OFF
        tokens, rules = request.prompt + request.answer, self.fleet.rules[request.tenant]
        left = request.max_tokens - len(request.answer)
        request.id = self.submit(
            tokens, left, TENANTS[request.tenant], request.tenant, mode=mode, peer=peer, policy=rules
        )
        self.attempts[request.id] = request, next(self.fleet.events)
        submit = self.to_engine.pop()
        self.to_engine.append(replace(submit, cache=replace(submit.cache, arrived_wall_at=self.now + self.wall_s)))

    def has_applied(self, record):
        return record.id in self.replica.log and (
            record.id not in self.sweeps or self.sweeps[record.id] in self.results
        )

    def check_stored(self):
        """Once it has applied a purge, it holds none of its blocks. Unless the disk failed, neither do its files."""
        applied = [purge for purge in self.fleet.purges if purge.ended and self.has_applied(purge.record)]
        held = [(entry.block, self.device_bytes[entry.slot]) for entry in self.engine.pool.directory]
        held += [(entry.block, self.host_bytes[entry.slot]) for entry in self.host.directory]
        listed = {(entry.slot, entry.block.key) for entry in self.disk.directory}
        held += [item for name, item in self.stored.items() if name in listed]
        for block, values in held:
            assert not self.fleet.is_purged([block.key, block.parent], values, applied), "a purged block is stored"

    def _purge(self, records):
        self.errands.append(steps := self.purger.purge(union([record.target for record in records])))
        self.sweeps |= dict.fromkeys([record.id for record in records], steps)

    def _compute(self, work):
        request, began = self.attempts[work.sequence.request_id]
        keys = keys_of(list(work.sequence.tokens[: work.end]), TENANTS[request.tenant], request.tenant)
        self.fleet.parents.update(zip(keys, [None, *keys], strict=False))
        earlier = [purge for purge in self.fleet.purges if purge.ended and purge.ended < began]
        pages = [(number, *page) for number, slots in enumerate(self.pages_of(work)) for page in slots.items()]
        for number, depth, slot in pages:
            if depth < work.start // BLOCK and (values := self.device_bytes[slot])[-1].request is not request:
                assert not self.fleet.is_purged([keys[depth]], values, earlier), "a purged block is served"
                self.fleet.counts["served leaves" if number else "served"] += 1
        sampled = super()._compute(work)
        for number, depth, slot in pages:
            is_state = number and self.paging.groups[number - 1].kind == "state"
            first = (work.end - 1) // BLOCK * BLOCK if is_state else work.start
            for position in range(max(first, depth * BLOCK), (depth + 1) * BLOCK):
                if is_state or position < work.end:
                    values = self.device_bytes[slot]
                    values[position % BLOCK] = value = Kv(values[position % BLOCK])
                    value.request = request
        return sampled

    def _check_lent(self, message):
        if isinstance(message, PeerFetched) and message.blocks:
            transfer = next(
                queue[0] for queue in self.wire.queues.values() if queue[0].fetch.fetch_id == message.fetch_id
            )
            began = self.fleet.transfers.setdefault((self, message.fetch_id), next(self.fleet.events))
            earlier = [purge for purge in self.fleet.purges if purge.ended and purge.ended < began]
            block, values = message.blocks[0], self.host_bytes[transfer.fetch.slots[transfer.delivered - 1]]
            assert not self.fleet.is_purged([block.key, block.parent], values, earlier), "a purged block is lent"
            self.fleet.counts["lent leaves" if is_group_page(block.key) else "lent"] += 1


class Session:
    """A router's connection to a worker. Its messages arrive late, in order."""

    def __init__(self, router, worker):
        self.router, self.worker = router, worker
        self.link = router.keeper.open(worker.address)
        self.messages, self._is_syncing, self._synced_at = deque(), False, 0.0

    @property
    def is_due(self):
        behind = self.router.keeper.is_behind(self.link) or self.worker.replica.log.position > self.link.seen
        return not self._is_syncing and (behind or self.worker.now - self._synced_at > _RENEW_S)

    def step(self):
        if self.messages:
            self.messages.popleft()()
        elif self.is_due:
            asked, self._is_syncing = self.router.keeper.request(self.link), True
            self.messages.append(lambda: self._answer(asked))

    def _answer(self, asked):
        reply = self.worker.sync(asked[0])

        def hear():
            self.router.keeper.hear(self.worker.address, self.link, asked, reply)
            self._is_syncing, self._synced_at = False, self.worker.now

        self.messages.append(hear)


class Router:
    """It has no disk."""

    def __init__(self):
        self.keeper, self.sessions, self.purges = PurgeKeeper(), {}, []

    @property
    def serving(self):
        return [session for session in self.sessions.values() if session.link.told]


class SimulatedFleet:
    def __init__(self, rng, paging=PLAIN, workers=3, routers=2):
        self.paging = paging
        self.rng, self.now, self.events, self.counts = rng, 0.0, itertools.count(1), Counter()
        self.purges, self.requests, self.parents, self.transfers, self.rules = [], [], {}, {}, {}
        self.volumes = {f"w{number}": Volume() for number in range(workers)}
        self.listed, self.running, self.frozen = set(self.volumes), {}, {}
        self.routers = [Router() for _ in range(routers)]
        self._stems = [[rng.randrange(3) for _ in range(6 * BLOCK)] for _ in range(3)]

    def new_id(self):
        return f"{next(self.events):016x}"

    def is_purged(self, keys, values, purges):
        """Whether one of these purges means the page with these values. The last of its `keys` is of the spine."""
        request, chain = [value for value in values if isinstance(value, Kv)][-1].request, keys.copy()
        while chain[-1]:
            chain.append(self.parents[chain[-1]])
        owner = Owner(request.tenant, "")
        return any(request.arrived < purge.began and purge.record.target.has_chain(owner, chain) for purge in purges)

    def some_prompt(self):
        return [*self.rng.choice(self._stems)[: self.rng.randint(BLOCK, 6 * BLOCK)], self.rng.randrange(3)]

    def ask(self):
        router, tenant = self.rng.choice(self.routers), self.rng.choice(list(TENANTS))
        position = router.keeper.log.position
        self.requests.append(
            Request(tenant, self.some_prompt(), self.rng.randint(1, 16), router, next(self.events), position)
        )

    def begin_purge(self, router, target, wall_ns):
        record = PurgeRecord(router.keeper.log.new_id(wall_ns, self.rng.randbytes(8)), target)
        router.keeper.learn(PurgeNews((record,)))
        purge = Purge(record, next(self.events), {session.worker for session in router.serving})
        router.purges.append(purge)
        self.purges.append(purge)
        for session in router.serving:
            session.messages.append(lambda w=session.worker: w.sync(SyncRequest(news=PurgeNews((record,)))))

    def start(self, address, worker=None):
        self.running[address] = worker or Worker(self, address, self.volumes[address])
        self.running[address].now = self.now
        self.listed.add(address)
        for worker in self.running.values():
            worker.wire.peers = {"nobody": None} | self.running

    def cut_off(self, worker):
        for other in self.running.values():
            other.wire.time_out()
        del self.running[worker.address]
        for other in self.running.values():
            other.wire.peers = {"nobody": None} | self.running
        for router in self.routers:
            self.end_session(router, worker)

    def end_session(self, router, worker):
        if session := router.sessions.pop(worker.address, None):
            router.keeper.close(worker.address, session.link)
        for purge in router.purges:
            purge.awaited.discard(worker)
        for request in self.requests:
            if (request.router, request.worker) == (router, worker):
                self._fail_over(request)

    def restart(self, router):
        for session in list(router.sessions.values()):
            self.end_session(router, session.worker)
        self.requests = [request for request in self.requests if request.router is not router]
        self.routers[self.routers.index(router)] = Router()

    def pass_time(self, seconds):
        self.now += seconds
        for worker in self.running.values():
            worker.now = self.now
            worker.replica.tick(self.now)

    def step(self):
        self.pass_time(0.01)
        rng, router = self.rng, self.rng.choice(self.routers)
        if not self.running:
            return
        worker = rng.choice(list(self.running.values()))
        if rng.random() < 0.3:
            self._connect(router, worker)
        for session in router.sessions.values():
            if rng.random() < 0.6:
                session.step()
        for step in (worker.step_engine, worker.step_copier, worker.step_disk, worker.wire.step, worker.step_service):
            if rng.random() < 0.8:
                step()
        if rng.random() < 0.2:
            worker.save()
        for request in self.requests.copy():
            self._advance(request)
        for purge in router.purges.copy():
            self._confirm(router, purge)

    def _connect(self, router, worker):
        router.keeper.list_workers(self.listed)
        if worker.address not in router.sessions:
            router.sessions[worker.address] = Session(router, worker)

    def _confirm(self, router, purge):
        for worker in [worker for worker in purge.awaited if worker.has_applied(purge.record)]:
            worker.save()
            purge.awaited.remove(worker)
            purge.recorded = True
        if not purge.awaited:
            router.purges.remove(purge)
            if purge.recorded:  # the receipt waits for the other routers
                for other in self.routers:
                    other.keeper.learn(PurgeNews((purge.record,)))
                purge.ended = next(self.events)
                self.counts["receipts"] += 1

    def _advance(self, request):
        worker = request.worker
        if not worker and request.router.serving and self.rng.random() < 0.5:
            session = self.rng.choice(request.router.serving)
            barred = request.router.keeper.bars(session.link, Owner(request.tenant, ""), request.purge_position)
            self.counts["withheld"] += session.link.is_withholding
            peer = Peer(self.rng.choice([*sorted(self.running.keys() - {session.worker.address}), "nobody"]), 6)
            message = request, CacheMode.OFF if barred else CacheMode.ON, session.link.seen, peer
            request.worker = session.worker
            session.messages.append(lambda: session.worker.take(*message))
        elif worker and request.id in worker.finished:
            answer = request.answer + worker.answers[request.id]
            assert answer == expected_answer(request.prompt, request.max_tokens, TENANTS[request.tenant])
            self.requests.remove(request)
            self.counts["answers"] += 1

    def _fail_over(self, request):
        if request.id is not None:
            request.worker.cancel(request.id)
            request.answer += request.worker.answers[request.id][: request.max_tokens - len(request.answer) - 1]
            self.counts["failovers"] += 1
        request.worker = request.id = None
