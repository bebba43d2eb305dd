"""The real engine and model in this process, with a device pool alone."""

from collections import defaultdict

from kvtier.core.blocks import Owner
from kvtier.core.keys import Scope, pack_tokens
from kvtier_workers import messages as m
from kvtier_workers.engine.setup import EngineSetup
from kvtier_workers.settings import WorkerSettings

BLOCK = 8


class RealEngine:
    def __init__(self, model_folder, data_dir, device_tokens=1024, device="cpu", **options):
        settings = WorkerSettings(
            data_dir=data_dir,
            device=device,
            block_size=BLOCK,
            device_cache=f"{device_tokens}tokens",
            max_batch_tokens=24,
            threads=1,
            **options,
        )
        self.setup = EngineSetup(settings, model_folder)
        self.loaded = self.setup.describe()
        self.engine = self.setup.attach(-1, 0)
        self.answers, self.ends, self.count = defaultdict(list), {}, 0
        self.launched_ahead = 0
        self.first = {}

    def submit(self, prompt, sampling, adapter=None, grammar="", answered=()):
        self.count += 1
        request_id, digest = str(self.count), self.loaded.adapters[adapter] if adapter else b""
        root = Scope(self.loaded.cache.fingerprint, BLOCK, b"tenant", "", digest).root()
        packed, owner = pack_tokens([*prompt, *answered]), Owner("t", "")
        self.engine.handle(
            m.Submit(
                request_id,
                packed,
                sampling,
                m.CacheParams(root, owner, 0.0),
                adapter_digest=digest,
                grammar=grammar,
                answered_tokens=len(answered),
            ),
            0.0,
        )
        return request_id

    def settle(self):
        """Run every request to its end: a finish reason or a NoToken, in `ends`."""
        while batch := self.engine.plan(0.0, 0.0):
            self.engine.complete(batch, self.setup.runner.run(batch), 0.0, 0.001)
            self._collect()

    def settle_ahead(self):
        """As `settle`, but each step is launched before the last one's tokens are read, where the engine allows."""
        step = None
        while (batch := self.engine.plan(0.0, 0.0)) or step:
            previous, step = step, self.setup.runner.launch(batch, step) if batch else None
            if step:
                self.engine.launch(batch, 0.0, 0.0)
            if previous:
                self.launched_ahead += bool(step)
                self.engine.complete_launched(previous.read(), 0.0)
            if step:
                step.sample()
            self._collect()

    def _collect(self):
        for message in self.engine.take_messages():
            if isinstance(message, m.Token):
                self.answers[message.request_id].append(message.sampled.token_id)
                self.ends[message.request_id] = message.finish_reason
                self.first.setdefault(message.request_id, message)
            elif isinstance(message, m.Aborted):
                self.ends[message.request_id] = message.cause
