"""vLLM's scheduler in a worker. It is fair among tenants, and no step waits long for a grammar.

vLLM still makes every step. Before each, this chooses which waiting requests it sees and in which order, which running
ones sit the step out, and which are preempted. A preempted request keeps its answer and its random numbers.
"""

import math
import time
from collections.abc import Iterator
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.request_queue import FCFSRequestQueue
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import RequestStatus

from kvtier_workers.bridge.fair_shares import CONTEST_EVERY_S, MAX_PASSED, AdmissionOrder, Claim, FairShares, Holdings
from kvtier_workers.vllm.messages import CALLER
from kvtier_workers.vllm.scheduler.grammars import WorkerGrammars
from kvtier_workers.vllm.scheduler.layout import GroupLayout

_SHORT_STEP_PARTS = 8


class FairScheduler(Scheduler):
    waiting: Any  # vLLM's types are not checked, since it is not always installed
    kv_holding_waiting: Any
    max_num_scheduled_tokens: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._shares = FairShares[Any]()
        self._grammars = WorkerGrammars(self.vllm_config.model_config, self._abort)
        self._tenants: dict[Any, str] = {}
        self._reached: dict[Any, int] = {}  # the most tokens that a preempted request has had computed
        self._pool = self.kv_cache_manager.block_pool
        self._layout = GroupLayout.of(self.kv_cache_manager)
        self._shape = self.max_num_active_reqs, self._pool.num_gpu_blocks - 1
        self._contest_at = -math.inf
        self._waited_in_vain = False

    def add_request(self, request: Any) -> None:
        tenant = (request.sampling_params.extra_args or {}).get(CALLER, "")
        if tenant not in self._tenants.values():
            self._contest_at = -math.inf
        self._tenants[request] = tenant
        self._shares.arrive(tenant, time.monotonic())
        self._grammars.add(request, tenant)
        super().add_request(request)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        now, held = time.monotonic(), self._grammars.poll()
        if in_turn := self._shares.in_turn:
            self._shares.follow_turn(in_turn.num_computed_tokens, now)
        is_shared = self._shares.is_shared
        offered = self._admit_fairly(held, now) if is_shared else self._admit_in_order(held)
        loading, first = list(self.kv_holding_waiting), None
        if is_shared:
            first = self._order_prefills(offered, loading, held)
        for request in held:
            request.next_decode_eligible_step = max(request.next_decode_eligible_step, self.current_step + 2)
        output = self._schedule_only(offered, loading, self._step_tokens(now), *args, **kwargs)
        self._count_step(output.num_scheduled_tokens, first)
        return output

    def get_grammar_bitmask(self, scheduler_output: Any) -> Any:
        if scheduler_output.has_structured_output_requests:
            requests = [
                request for name in scheduler_output.num_scheduled_tokens if (request := self.requests.get(name))
            ]
            for_others = len({self._tenants.get(request) for request in requests}) > 1
            sampling = [request for request in requests if not (request.is_prefill_chunk or request.is_finished())]
            drafts = scheduler_output.scheduled_spec_decode_tokens
            for request in self._grammars.wait(sampling, drafts, for_others=for_others):
                self._throw_away_token(request)
        return super().get_grammar_bitmask(scheduler_output)

    def _preempt_request(self, request: Any, *args: Any, **kwargs: Any) -> None:
        self._reached[request] = max(self._reached.get(request, 0), request.num_computed_tokens)
        self._shares.vacate(request, self._tenants[request], time.monotonic())
        super()._preempt_request(request, *args, **kwargs)

    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        if request.num_computed_tokens:
            self._shares.vacate(request, self._tenants[request], time.monotonic())
        self._shares.depart(request, self._tenants.pop(request), time.monotonic())
        self._reached.pop(request, None)
        return super()._free_request(request, *args, **kwargs)

    def _abort(self, request: Any, cause: Any) -> None:
        self.connector.scheduler_half.abort(request, cause)

    def _throw_away_token(self, request: Any) -> None:
        """vLLM's ranks keep what they have sampled, and forget it only in a preemption."""
        if request.status == RequestStatus.RUNNING:
            self.running.remove(request)
            self._preempt_request(request, time.monotonic(), drop_stale_output=True)
        request.drop_stale_output = True

    def _ready(self, held: set[Any]) -> Iterator[Any]:
        """The ranks must hear of a preemption in an earlier step than of the request's return."""
        return (r for r in self.waiting if r not in held and r.request_id not in self.reset_preempted_req_ids)

    def _free_places(self) -> int:
        """A request that is loading has one, or a tenant could fill the pool with those."""
        return int(self._shape[0] - len(self.running) - len(self.kv_holding_waiting))

    def _admit_in_order(self, held: set[Any]) -> list[Any]:
        if winner := self._shares.winner:
            self._shares.leave(winner, time.monotonic())
        return [request for _, request in zip(range(self._free_places()), self._ready(held), strict=False)]

    def _admit_fairly(self, held: set[Any], now: float) -> list[Any]:
        """The requests that vLLM may admit. It stops at the first without room, so those are left out."""
        if (winner := self._shares.winner) and self._make_room(winner, now):
            return [winner] if winner in self._ready(held) else []
        places, contests = self._free_places(), now >= self._contest_at
        if not (self.waiting and (places > 0 or contests)):
            return []
        queues: dict[str, list[Any]] = {}
        for request in self._ready(held):
            queues.setdefault(self._tenants[request], []).append(request)
        running = [self._claim(request, []) for request in (*self.kv_holding_waiting, *self.running)]
        heads = {tenant: iter(queue) for tenant, queue in queues.items()}
        epoch = time.time() - now  # vLLM's arrival times are by the wall clock
        order = AdmissionOrder(self._shares, *self._shape, running, heads, lambda r: r.arrival_time - epoch)
        slots = self._pool.get_num_free_blocks() - sum(map(self._missing_slots, (claim.request for claim in running)))
        offered: list[Any] = []
        passed, holdings = 0, None
        for request in order:
            claim = self._waiting_claim(request)
            new_slots = claim.needed - sum(1 for slot in claim.slots if self._pool.blocks[slot].ref_cnt)
            if len(offered) < places and new_slots <= slots:
                offered.append(request)
                slots -= new_slots
                order.admitted(claim.needed)
                continue
            if contests:
                self._contest_at, holdings = now + CONTEST_EVERY_S, holdings or self._holdings()
                waited_s, reached = now + epoch - request.arrival_time, self._reached.get(request, 0)
                if self._shares.contest(holdings, claim, waited_s, reached, now):
                    self._contest_at = now
                    return [request] if self._make_room(request, now) else []
                if not offered and holdings.victims(claim, None, evenly=True) == []:
                    return [request]  # only copies hold its slots, and vLLM's attempt hurries those
            if (passed := passed + 1) == MAX_PASSED:
                break
        return offered

    def _make_room(self, winner: Any, now: float) -> bool:
        """Whether it is still the winner. A victim that is loading can be preempted only once it runs."""
        for victim in self._shares.victims(self._holdings(), self._waiting_claim(winner), now):
            if victim.status == RequestStatus.RUNNING:
                self.running.remove(victim)
                self._preempt_request(victim, now)
        return self._shares.winner is winner

    def _order_prefills(self, offered: list[Any], loading: list[Any], held: set[Any]) -> str | None:
        """vLLM gives a step's tokens to running requests first. If a waiting one is due, the others sit the step out.

        Returns its tenant then.
        """

        def served_s(request: Any) -> float:
            return self._shares.served_s(self._tenants[request])

        self.running.sort(key=lambda r: (served_s(r) if r.is_prefill_chunk else -math.inf, r.arrival_time))
        prefilling = [request for request in self.running if request.is_prefill_chunk]
        next_slots = len(self.running) * len(self._layout.vllm_groups) + sum(map(self._missing_slots, prefilling))
        if self.running and self._pool.get_num_free_blocks() < next_slots:
            oldest_first = sorted(self.running, key=lambda request: request.arrival_time)
            victim = self._shares.first_to_leave([self._claim(request, []) for request in oldest_first])
            self.running.remove(victim)
            self.running.append(victim)  # vLLM preempts the last
        offered.sort(key=served_s)
        loading.sort(key=served_s)
        loaded = [request for request in loading if not self._is_loading(request)]
        due = min([*loaded[:1], *offered[:1]], key=served_s, default=None)
        if due is None or self._waited_in_vain:
            return None
        behind = [request for request in (*prefilling, *loaded) if served_s(request) > served_s(due)]
        held.update(behind)
        loading[:] = [request for request in loading if request not in behind]
        return self._tenants[due] if behind else None

    def _step_tokens(self, now: float) -> int:
        most = self.max_num_scheduled_tokens
        if not self.scheduler_config.enable_chunked_prefill:
            return most
        start = max((request.num_computed_tokens for request in self.running if request.is_prefill_chunk), default=0)
        prefill = self._shares.step_tokens(start, self.connector.scheduler_half.speeds(), now)
        least = self.block_size if self._layout.has_state else 1  # vLLM cuts a chunk back to a block's end
        decodes = len(self.running) * (1 + self.num_spec_tokens)
        return int(min(most, decodes + max(prefill, most // _SHORT_STEP_PARTS, least)))

    def _schedule_only(self, offered: list[Any], loading: list[Any], tokens: int, *args: Any, **kwargs: Any) -> Any:
        """vLLM's own scheduling, with only these in its two queues, and a budget of so many tokens."""
        queues, most = (self.waiting, self.kv_holding_waiting), self.max_num_scheduled_tokens
        self.waiting, self.kv_holding_waiting = shown = FCFSRequestQueue(offered), FCFSRequestQueue(loading)
        self.max_num_scheduled_tokens, given = tokens, (set(offered), set(loading))
        try:
            return super().schedule(*args, **kwargs)
        finally:
            (self.waiting, self.kv_holding_waiting), self.max_num_scheduled_tokens = queues, most
            for queue, before, after in zip(queues, given, shown, strict=True):
                if gone := before.difference(after):
                    queue.remove_requests(gone)
                    if self._shares.winner in gone:
                        self._shares.start(self._shares.winner)
            for request in reversed([request for request in shown[0] if request not in given[0]]):
                self.waiting.prepend_request(request)
            for request in [request for request in shown[1] if request not in given[1]]:
                self.kv_holding_waiting.add_request(request)

    def _count_step(self, scheduled_tokens: dict[str, int], first: str | None) -> None:
        prefills, tenants = [], set()
        for name, count in scheduled_tokens.items():
            request = self.requests[name]
            if count > 1 + self.num_spec_tokens or request.num_computed_tokens <= request.num_prompt_tokens:
                end = request.num_computed_tokens
                prefills.append((self._tenants[request], end - count, end))
                tenants.add(self._tenants[request])
        self._waited_in_vain = first is not None and first not in tenants
        self._shares.count_step(prefills, self.connector.scheduler_half.speeds())

    def _is_loading(self, request: Any) -> bool:
        waits = request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
        return waits and request.request_id not in self.finished_recving_kv_req_ids

    def _holdings(self) -> Holdings[Any]:
        requests = [*self.kv_holding_waiting, *sorted(self.running, key=lambda request: request.arrival_time)]
        tables = self.kv_cache_manager.coordinator.get_blocks
        return Holdings(*self._shape, (self._claim(one, _slots(tables(one.request_id))) for one in requests))

    def _claim(self, request: Any, slots: list[int], cached_tokens: int = 0) -> Claim[Any]:
        needed = self._layout.slots(request.num_tokens, request.num_computed_tokens or cached_tokens)
        return Claim(request, self._tenants[request], slots, needed, bool(request.num_output_tokens))

    def _waiting_claim(self, request: Any) -> Claim[Any]:
        find_hit = self.kv_cache_manager.coordinator.find_longest_cache_hit
        tables, tokens, _ = find_hit(request.block_hashes, request.num_tokens - 1)
        return self._claim(request, _slots(tables), tokens)

    def _missing_slots(self, request: Any) -> int:
        """vLLM gives a prompt its slots chunk by chunk."""
        return self._layout.more_slots(request.num_tokens, request.num_computed_tokens)


def _slots(tables: Any) -> list[int]:
    return [block.block_id for table in tables for block in table if not block.is_null]


class FairAsyncScheduler(FairScheduler, AsyncScheduler):
    pass
