"""The rig with a device that computes by itself: launched steps run later, in order, and no copy waits for them."""

from collections import deque

import msgspec

from kvtier_workers import messages as m
from tests.workers.rig import EOS, Rig, expected_answer, kv_of


class FakeStep:
    """Like a real one, it knows only what was so at its launch, and what the step before it draws."""

    def __init__(self, rig, batch, previous):
        self._rig, self._batch = rig, batch
        self._previous = previous
        self._inputs = [(work.sequence.tokens[: work.end], rig.pages_of(work)) for work in batch]
        self.slots = {slot for _, pages in self._inputs for slots in pages for slot in slots.values()}
        self.slots |= {slot for work in batch for copy in work.copies for slot in copy[:2]}
        self.sampled = None
        rig.batches.append([(work.sequence.request_id, work.start, work.end) for work in batch])

    def run(self):
        if self.sampled is None:
            self._rig.copy_pages(self._batch)
            computed = [self._compute(work, *inputs) for work, inputs in zip(self._batch, self._inputs, strict=True)]
            self.sampled = {work.sequence: token for work, token in zip(self._batch, computed, strict=True) if token}
            self._previous = None

    def _compute(self, work, tokens, pages):
        request_id = work.sequence.request_id
        if len(tokens) < work.end:
            tokens = [*tokens, getattr(self._previous.sampled[work.sequence], "token_id", 7)]
        assert len(tokens) == work.end
        values = kv_of(self._rig.requests[request_id][2], tokens)
        self._rig.attend(values, work.start, pages)
        return work.samples and self._rig.endings.get((request_id, work.end), m.SampledToken(values[-1] % 3))


class AheadRig(Rig):
    """It launches whenever the engine has a batch. Some answers end early, by an end token or by a failure."""

    def __init__(self, *shape, early_ends=0.4, **options):
        super().__init__(*shape, **options)
        self.steps, self.endings, self.launched_ahead = deque(), {}, 0
        self._early_ends = early_ends

    def submit(self, prompt, max_tokens=1, salt=0, *others, **options):
        request_id = super().submit(prompt, max_tokens, salt, *others, **options)
        if max_tokens and self.rng.random() < self._early_ends:
            self.end_early(request_id, self.rng.randint(1, max_tokens), fails=self.rng.random() < 0.3)
        return request_id

    def end_early(self, request_id, count, *, fails=False):
        """Its token number `count` is the end token, or cannot be sampled."""
        prompt, _, salt = self.requests[request_id]
        self.requests[request_id] = (prompt, count - fails, salt)
        self.endings[request_id, len(prompt) + count - 1] = m.SamplingError("no") if fails else m.SampledToken(EOS)

    def step_engine(self):
        if self.steps and self.rng.random() < 0.4:
            self.complete_step()
        worked = self.launch_step()
        for step in list(self.steps)[: self.rng.randrange(3)]:
            step.run()
        return worked or bool(self.steps)

    def launch_step(self):
        while self.to_engine:
            self.engine.handle(self.to_engine.popleft(), self.now)
        if batch := self.engine.plan(self.now, self.now):
            self.launched_ahead += bool(self.steps)
            self.steps.append(FakeStep(self, batch, self.steps[-1] if self.steps else None))
            self.engine.launch(batch, self.now, self.now)
        self._send()
        return bool(batch)

    def complete_step(self):
        step = self.steps.popleft()
        step.run()
        self.spend_step([])
        self.engine.complete_launched(list(step.sampled.values()), self.now)
        self._send()

    def _send(self):
        pool = self.engine.pool
        unheld = {*pool.free, *(entry.slot for entry in pool.directory if not entry.holders)}
        assert not any(step.slots & unheld for step in self.steps), "a launched step's slot could be given away"
        for message in self.engine.take_messages():
            if isinstance(message, m.Token) and message.sampled.token_id == EOS:
                assert message.finish_reason == "stop"
                message = msgspec.structs.replace(message, sampled=self._usual_token(message.request_id))
            if not isinstance(message, m.Aborted):
                self.to_service.append(message)

    def _usual_token(self, request_id):
        """In place of the end token, so that `expected_answer` holds."""
        return m.SampledToken(expected_answer(*self.requests[request_id])[-1])
