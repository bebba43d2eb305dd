"""The rig on a fake clock: steps, copies and the disk take set times, and the engine waits as its process does."""

import math
import random

from kvtier_workers import messages as m
from tests.workers.rig import BLOCK, InstantCopy, Rig, expected_answer

BATCH_TOKENS = 256
TOKEN_S = 0.004
STEP_S = 0.02  # besides its tokens
BLOCK_S = BLOCK * TOKEN_S
_TICK_S = 0.1
_PLAN_S = 0.00001


class _InOrder(random.Random):
    def choice(self, items):
        return items[0]


class TimedRig(Rig):
    """`disk_s`, `peer_s` and `copy_s` are seconds a block. The service and the disk go on while the engine is busy."""

    def __init__(self, device=700, host=700, disk=4000, **shape):
        super().__init__(device, host, disk, batch_tokens=BATCH_TOKENS, context=10_000, **shape)
        self.rng = _InOrder()
        self.disk_s, self.peer_s, self.copy_s = BLOCK_S / 50, BLOCK_S / 50, 0.0
        self.token_times, self.submitted_at = {}, {}
        self._disk_spent_s = self._peer_spent_s = 0.0

    def to_device(self, host_slots, device_slots):
        self.pass_time(self.copy_s * len(host_slots))
        return InstantCopy(self.host_bytes, host_slots, self.device_bytes, device_slots)

    def to_host(self, device_slots, host_slots):
        self.pass_time(self.copy_s * len(host_slots))
        return InstantCopy(self.device_bytes, device_slots, self.host_bytes, host_slots)

    def spend_step(self, batch):
        self.pass_time(STEP_S + TOKEN_S * sum(work.end - work.start for work in batch))

    def submit(self, *arguments, **options):
        request_id = super().submit(*arguments, **options)
        self.submitted_at[request_id], self.token_times[request_id] = self.now, []
        return request_id

    def pass_time(self, seconds, *, until_message=False):
        end = self.now + seconds
        self.step_service()
        while self.now < end and not (until_message and self.to_engine):
            works = self.to_disk and not self.disk_hangs
            due_at = max(self.disk_s - self._disk_spent_s, 0.0) if works else math.inf
            peer_due_s = max(self.peer_s - self._peer_spent_s, 0.0) if self.wire.works else math.inf
            passed_s = min(due_at, peer_due_s, _TICK_S, end - self.now)
            self.now += passed_s
            self._disk_spent_s += passed_s if works else 0.0
            if passed_s == due_at:
                self._disk_spent_s = 0.0
                self.step_disk()
            self._peer_spent_s += passed_s if self.wire.works else 0.0
            if passed_s == peer_due_s:
                self._peer_spent_s = 0.0
                self.wire.step()
            self.step_service()

    def run_until(self, condition):
        end = self.now + 600
        while not condition():
            assert self.now < end
            while self.to_engine:
                self.engine.handle(self.to_engine.popleft(), self.now)
            batch = self.engine.plan(self.now, self.now)
            self._send()
            if (wait_s := self.engine.wait_s(batch, self.now)) is None:
                self.run_batch(batch)
                self._send()
            else:
                self.pass_time(wait_s, until_message=True)

    def _send(self):
        messages = self.engine.take_messages()
        for message in messages:
            if isinstance(message, m.Token):
                self.token_times[message.request_id].append(self.now)
        self.to_service.extend(messages)
        self.pass_time(_PLAN_S)

    def ttft_s(self, request_id):
        """Run until the request has ended, with the right answer."""
        self.run_until(lambda: request_id in self.finished)
        assert self.answers[request_id] == expected_answer(*self.requests[request_id])
        return self.token_times[request_id][0] - self.submitted_at[request_id]

    def rest(self):
        self.run_until(lambda: not (self.engine.transfers.busy or self.store.busy or self.to_engine))

    def start_decode(self):
        request_id = self.submit([0], max_tokens=1200, salt=-5)
        self.run_until(lambda: len(self.answers[request_id]) > 2)
        return request_id

    def cache(self, prompt, *, salts=(0,), keep_host=False):
        """Have the prompt, under each salt, on disk and in no tier above; or in the host pool too."""
        for salt in salts:
            self.ttft_s(self.submit(prompt, salt=salt))
            self.rest()
            self.ttft_s(self.submit(prompt, salt=salt))  # a small host pool may have declined some blocks
            self.rest()
        for pool in [self.engine.pool] if keep_host else [self.engine.pool, self.host]:
            while pool.directory.idle_count:
                pool.evict()
