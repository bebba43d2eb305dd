"""The connector in vLLM's scheduler. It works only when vLLM calls it."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from kvtier.core.blocks import Change, Tier
from kvtier.core.costs import Meters, Speeds
from kvtier.core.groups import leaves_to_resume
from kvtier.core.modes import CacheMode
from kvtier.store import messages as tiers
from kvtier_workers import messages as m
from kvtier_workers.bridge.store_client import StoreClient
from kvtier_workers.vllm import messages as vm
from kvtier_workers.vllm.drafts import lookahead_tokens
from kvtier_workers.vllm.scheduler.device_cache import VllmCache
from kvtier_workers.vllm.scheduler.encoder_cache import EncoderCache
from kvtier_workers.vllm.scheduler.hits import device_tables
from kvtier_workers.vllm.scheduler.layout import GroupLayout
from kvtier_workers.vllm.scheduler.links import StoreLink
from kvtier_workers.vllm.scheduler.loads import Loads
from kvtier_workers.vllm.scheduler.lookups import ANSWER_S
from kvtier_workers.vllm.scheduler.rank_copier import RankCopier
from kvtier_workers.vllm.scheduler.request import Admission, Promise, RequestChain
from kvtier_workers.vllm.scheduler.saves import Saves
from kvtier_workers.vllm.scheduler.spills import Spills
from kvtier_workers.vllm.scheduler.step_meter import StepMeter, pair_cost
from kvtier_workers.vllm.scheduler.tickets import Tickets, WorkerTickets
from kvtier_workers.vllm.steps import ConnectorStep, StepResult

_CLEAR_S = 60.0
_TICKET_S = 10.0
_PROGRESS_EVERY_S = 0.5  # steps that give no token, as after a preemption, show the worker that vLLM lives


class SchedulerHalf:
    def __init__(self, config: Any, manager: Any, layout: GroupLayout, link: StoreLink, tickets: Tickets) -> None:
        self._manager = manager
        self._layout = layout
        self._block_size = size = layout.block_size
        self._lookahead = lookahead_tokens(config)
        self._link = link
        self._tickets = tickets
        self._worker = tickets if isinstance(tickets, WorkerTickets) else None
        self._inbox: deque[Any] = deque()
        self._outbox: list[object] = []
        self._changes: list[Change] = []
        self._chains: dict[str, RequestChain] = {}
        self._stopping = False
        self._progress_at = 0.0
        self._meters = Meters(pair_cost(config.model_config))
        self._device = VllmCache(manager.block_pool, layout, self._changes.append, exclusive=bool(self._worker))
        self._copier = RankCopier(config.parallel_config.world_size)
        self._store = store = StoreClient(
            self._device, self._copier, self._outbox.append, self._meters, size, lambda: link.up
        )
        store.load_policy.mode = link.load_policy
        self._transfers = store.transfers
        self._embeddings = EncoderCache(store.max_age_s)  # it stays empty without a worker
        self._loads = Loads(store, self._outbox.append)
        self._lookups = self._loads.lookups
        self._saves = Saves(manager, self._device, store)
        self._spills = Spills(self._device, self._transfers)
        self._step_meter = StepMeter(self._meters, store.load_policy, config.scheduler_config.max_num_batched_tokens)
        if not layout.is_plain:
            manager.reset_prefix_cache = partial(self._reset_device, manager.reset_prefix_cache)

    def add(self, request: Any) -> None:
        now = self._catch_up()
        if worker := self._worker:
            deadline = now + _TICKET_S  # its ticket was sent first, but may be held up behind a full socket
            self._wait(lambda now: 0.0 if worker.has_seen(request) else min(deadline - now, ANSWER_S), self._catch_up)
        chain = RequestChain(
            request, self._tickets.take(request), self._layout, self._device.drop_unlisted, self._lookahead
        )
        self._chains[request.request_id] = chain
        self._store.add(chain)
        self._follow_device()
        if self._worker and chain.params.mode == CacheMode.OFF:
            chain.leave_cache()
        if self._worker:
            self._embeddings.add(chain, now)
        if self._link.up:
            self._lookups.ask(chain, now)
        self._flush()

    def device_hit(self, request: Any, limit: int | None = None) -> tuple[Any, int, int, bool]:
        """vLLM's own hit, and what else our hit takes from the device. As `get_computed_blocks_for_connector`."""
        chain, size = self._current(request.request_id), self._block_size
        blocks, tokens, parts_at = self._manager.get_computed_blocks(request, *() if limit is None else (limit,))
        promise = self._search(chain, tokens, self._device if limit is None else None, limit)
        chain.admission.is_searched = True
        if not (promise and promise.on_device):
            return blocks, tokens, parts_at, False
        tables = device_tables(chain, promise, blocks.blocks, self._manager.block_pool)
        spine = (depth for part, depth in promise.pages[:1] if not part)
        local_blocks = next(spine, (promise.tokens - 1) // size)  # vLLM waits for a load only if it has tokens
        return self._manager.create_kv_cache_blocks(tables), local_blocks * size, parts_at, True

    def promise(self, request: Any, device_tokens: int) -> int | None:
        """How many tokens to load. None is "ask again"."""
        chain = self._current(request.request_id)
        admission = chain.admission
        promise = admission.promise if admission.is_searched else self._search(chain, device_tokens)
        admission.is_searched, admission.local_tokens = False, device_tokens
        if promise and not self._layout.is_plain:
            self._saves.leaves.choose_points(chain, promise.tokens)
        return promise.tokens - device_tokens if promise else None

    def admit(self, request: Any, tables: Any, promised_tokens: int) -> None:
        now = time.monotonic()
        chain = self._current(request.request_id)
        if (admission := chain.admission).admitted:
            return
        admission.admitted, admission.reached = True, admission.local_tokens
        tokens = admission.local_tokens + promised_tokens
        if self._link.up and (chain.keys or chain.writes):  # it tells the policy, for the answer's blocks too
            leaves = leaves_to_resume(chain.groups, chain.keys, min(tokens // self._block_size, len(chain.keys)))
            self._store.touch(chain, now, leaves + (admission.promise.tail if admission.promise else []))
            self._device.use(chain.keys + leaves, now)
        if chain.admitted_at is None:
            chain.admitted_at = now
            chain.report.queue_s = now - chain.params.arrived_at
            chain.report.cached[Tier.DEVICE] = min(admission.device_blocks, len(chain.keys)) * self._block_size
        self._loads.forget(chain, now)
        if promised_tokens:
            self._loads.begin(chain, tables, tokens, now, store_is_up=self._link.up)
        self._flush()

    def plan(self, scheduled: Any) -> ConnectorStep:
        """For vLLM's `SchedulerOutput`."""
        now, snapshots = self._catch_up(), scheduled.kv_connector_block_state.boundary_state_offloads
        for request_id in (scheduled.preempted_req_ids or set()) & self._chains.keys():
            self._current(request_id)
        spans, progress, chains = [], {}, []
        for request_id, count in scheduled.num_scheduled_tokens.items():
            chain = self._chains[request_id]
            start = chain.request.num_computed_tokens
            spans.append((start, start + count))
            chain.scheduled_tokens += count
            chains.append(chain)
            self._count_slots(chain, start + count)
            if chain.admission.resumed_at is None:
                self._resume(chain, start)
            if leaves := self._saves.settle(chain, start + count, snapshots.get(request_id, []), now):
                self._spills.count_taken(leaves)
            if chain.ticket_id and not chain.reported:
                progress[chain.ticket_id] = start + count
                if start + count >= chain.request.num_tokens:
                    chain.reported = True
                    self._outbox.append(vm.Reported(chain.ticket_id, chain.report))
        self._saves.drop_late()
        self._spill()
        self._wait(self._loads.fetch_wait_s, self._catch_up)
        if not spans and self._transfers.busy and not self._transfers.copying:
            self._catch_up(ANSWER_S)
        self._transfers.copy()
        step = self._copier.take_step()
        self._embeddings.plan(scheduled, step.number)
        self._loads.tell_ends(step, self._copier.last_load_into)
        self._step_meter.begin(
            chains, spans, progress, time.monotonic(), encodes=bool(scheduled.scheduled_encoder_inputs)
        )
        return step

    def complete(self, result: StepResult | None) -> None:
        if result:
            self._copier.hear(result.done)
            self._embeddings.reach(result.step_number)
        progress = self._step_meter.end(now := time.monotonic())
        if self._worker and (progress or now - self._progress_at > _PROGRESS_EVERY_S):
            self._progress_at = now
            self._outbox.append(m.Progress(progress, self._meters.speeds()))
        self._catch_up()

    def remove(self, request: Any) -> None:
        now = time.monotonic()
        chain = self._current(request.request_id)
        del self._chains[chain.request_id]
        self._store.remove(chain)
        self._embeddings.remove(request)
        self._loads.forget(chain, now)
        self._saves.end_admission(chain, now)
        if chain.admitted_at is not None:
            self._meters.request.add(now - chain.admitted_at, 1)
        self._flush()

    def speeds(self) -> Speeds:
        return self._meters.speeds()

    def abort(self, request: Any, cause: m.SamplingError) -> None:
        """Have the worker end the request. vLLM's own way to fail one gives no reason."""
        self._outbox.append(m.Aborted(self._chains[request.request_id].ticket_id, cause))
        self._flush()

    def will_free_slots(self) -> bool:
        """If so, vLLM waits for them, instead of preempting."""
        now = time.monotonic()
        if not self._layout.is_plain and self._saves.make_room(self._chains.values(), now):
            return True
        if will := self._device.leases_alone_hold_slots:
            self._transfers.hurry(now)
        return will

    def needs_steps(self) -> bool:
        """vLLM asks when it has no requests, and sleeps if not, until a call from its own client."""
        self._catch_up()
        self._spill()
        return (
            self._transfers.busy or self._link.needs_steps or self._device.is_expiring or self._embeddings.needs_steps
        )

    def clear(self) -> bool:
        """Returns once nothing stored can be hit. The rest of the purge may need steps."""

        def left_s(now: float) -> float:
            waits = self._link.clearing and not (self._store.fence.targets and self._transfers.busy)
            return min(deadline - now, ANSWER_S) if waits else 0.0

        deadline = time.monotonic() + _CLEAR_S
        if not self._link.clear():
            return False
        self._wait(left_s, self._catch_up)
        return bool(self._store.fence.targets) or not self._link.clearing

    def _search(
        self, chain: RequestChain, device_tokens: int, device: VllmCache | None = None, limit: int | None = None
    ) -> Promise | None:
        """vLLM is in the middle of its scheduling, so only answers to lookups are acted on."""
        now, admission = time.monotonic(), chain.admission
        admission.device_blocks = device_tokens // self._block_size
        start = admission.device_blocks * self._block_size
        if self._layout.more_slots(chain.token_count, start) > self._device.free_slots:
            self._transfers.hurry(now)
        admission.promise = Promise(start, [])
        if self._link.up and not admission.admitted:  # else its load has failed, and it is not to try again
            chain.grow()
            self._lookups.ask(chain, now)
            most_tokens = chain.token_count - 1 if limit is None else min(chain.token_count - 1, limit)
            for _ in range(1 + self._layout.has_tails):  # a partial block takes a second question
                self._wait(lambda now: self._lookups.wait_s(chain, now), self._receive)
                admission.promise = self._loads.promise(chain, device, most_tokens, time.monotonic())
                if admission.promise:
                    break
        return admission.promise

    def _resume(self, chain: RequestChain, start: int) -> None:
        """Its first step since it was admitted. vLLM's own hit may end inside a block, or follow a failed load."""
        self._loads.settled(chain)
        if not (self._layout.is_plain or chain.admission.loaded or chain.admission.preemptions):
            own = self._layout.has_tails and start < (chain.admission.device_blocks + 1) * self._block_size
            chain.report.cached[Tier.DEVICE] = start if own else chain.admission.device_blocks * self._block_size

    def _reset_device(self, reset: Callable[[], bool]) -> bool:
        """vLLM may have preempted all requests for it, and then fails if any slot is held."""
        for chain in self._chains.values():
            if chain.admission.preemptions != chain.request.num_preemptions:
                self._saves.leaves.release(chain)
        return reset()

    def _current(self, request_id: str) -> RequestChain:
        """vLLM may preempt a request and admit it again before it tells us."""
        chain = self._chains[request_id]
        if chain.admission.preemptions != chain.request.num_preemptions:
            self._saves.preempt(chain, time.monotonic())
            chain.admission = Admission(chain.request.num_preemptions)
        return chain

    def _count_slots(self, chain: RequestChain, tokens: int) -> None:
        """A load's slots count only once it has ended, for then the host can give up those blocks for the spill."""
        if (reached := chain.admission.reached) < tokens:
            chain.admission.reached = tokens
            if more := self._layout.more_slots(tokens, reached):
                self._spills.count_taken(more)

    def _spill(self) -> None:
        if self._link.up and not self._stopping:
            self._spills.extend(self._loads.slot_count, self._needed_slots)
            self._flush()

    def _needed_slots(self) -> int:
        """What the running requests may soon take, and those that wait, as far as they fit beside them."""
        needed = sum(chain.missing_slots for chain in self._chains.values() if chain.admission.admitted)
        for chain in self._chains.values():
            if not chain.admission.admitted:
                if needed + chain.missing_slots > self._device.free_slots:
                    break
                needed += chain.missing_slots
        return needed

    def _wait(self, left_s: Callable[[float], float], receive: Callable[[float], object]) -> None:
        receive(0.0)
        while (wait_s := left_s(time.monotonic())) > 0:
            receive(wait_s)

    def _receive(self, timeout_s: float) -> None:
        self._flush()
        for message in self._link.receive(0.0 if self._inbox else timeout_s):
            if isinstance(message, m.Held):
                self._lookups.hear(message)
            elif isinstance(message, m.Attach) and not self._worker:  # the tiers have been started again
                self._changes.clear()
                self._device.announce_again()
            else:
                self._inbox.append(message)

    def _catch_up(self, timeout_s: float = 0.0) -> float:
        self._follow_device()
        self._receive(timeout_s)
        now = time.monotonic()
        while self._inbox:
            self._handle(self._inbox.popleft(), now)
        if self._link.lost:
            self._store.lose_store(now)
        self._transfers.poll()
        self._spills.put_back()
        self._loads.advance(now)
        self._embeddings.expire(now)
        self._outbox += self._embeddings.take_confirmations()
        if not self._transfers.busy:
            self._link.release_pool()
        if self._link.lost and not self._transfers.busy:
            self._flush()  # what is left was meant for the old tiers
            self._link.revive(now)
        if self._stopping and not (self._chains or self._transfers.busy):
            self._stopping = False
            self._outbox.append(vm.Stopped())
        self._flush()
        return now

    def _follow_device(self) -> None:
        """vLLM's lookups do not ask us. So while expiry is behind, what a waiting request could hit goes first."""
        self._saves.drop_late()
        self._device.catch_up(self._store.age_clock(time.monotonic(), time.time()))
        for chain in self._chains.values() if self._device.is_expiring else ():
            if not chain.admission.admitted:
                for part in range(len(self._layout.parts)):
                    self._device.drop_expired([chain.key(depth, part) for depth in range(len(chain.keys))])

    def _flush(self) -> None:
        if not (self._worker or self._link.up):
            self._changes.clear()
        if self._changes or self._outbox:
            self._link.send(*([m.Changes(self._changes)] if self._changes else []), *self._outbox)
            self._changes.clear()
            self._outbox.clear()

    def _handle(self, message: vm.ToScheduler, now: float) -> None:
        match message:
            case tiers.Purge() if self._worker:
                self._embeddings.purge(message.target)
                self._embeddings.confirm_once_freed(self._store.purge(message))
                self._worker.apply_fence(self._store.fence, list(self._worker.waiting.values()))
            case tiers.Found() | tiers.Grant() | tiers.Purge() | tiers.EndPurge() | tiers.Retire() | tiers.Flush():
                self._store.handle(message, now)
            case tiers.Rules():
                self._store.handle(message, now)
                self._follow_device()
            case vm.Ticket() if self._worker:
                self._worker.add(message)
                self._worker.apply_fence(self._store.fence, [message])
            case m.Cancel() if self._worker:
                self._worker.waiting.pop(message.request_id, None)
            case m.Ping():
                self._outbox.append(message)
            case m.Stop():
                self._stopping = True
