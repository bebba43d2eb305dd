"""The real engine and model in this process, with a device pool alone."""

import time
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

    def submit(self, prompt, sampling, adapter=None, grammar="", answered=(), tenant="t"):
        self.count += 1
        request_id, digest = str(self.count), self.loaded.adapters[adapter] if adapter else b""
        root = Scope(self.loaded.cache.fingerprint, BLOCK, tenant.encode(), "", digest).root()
        packed, owner = pack_tokens([*prompt, *answered]), Owner(tenant, "")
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

    def settle(self, until=bool):
        """Run every request to its end: a finish reason or a NoToken, in `ends`."""
        while not until() and (batch := self.plan()):
            self.engine.complete(batch, self.setup.runner.run(batch), 0.0, 0.001)
            self.collect()

    def settle_ahead(self, until=bool):
        """As `settle`, but each step is launched before the last one's tokens are read, where the engine allows."""
        step = None
        while (batch := not until() and self.plan()) or step:
            previous, step = step, self.setup.runner.launch(batch, step) if batch else None
            if step:
                self.engine.launch(batch, 0.0, 0.0)
            if previous:
                self.launched_ahead += bool(step)
                self.engine.complete_launched(previous.read(), 0.0)
            if step:
                step.sample()
            self.collect()

    def plan(self):
        """It waits while all that is left awaits its grammar."""
        while not (batch := self.engine.plan(0.0, 0.0)):
            self.collect()
            if self.engine.scheduler.launched or not self.setup.runner.masks.are_awaited:
                break
            time.sleep(0.001)
        return batch

    def compile_grammars(self):
        while not self.setup.runner.masks.poll() and self.setup.runner.masks.are_awaited:
            time.sleep(0.001)

    def collect(self):
        for message in self.engine.take_messages():
            if isinstance(message, m.Token):
                self.answers[message.request_id].append(message.sampled.token_id)
                self.ends[message.request_id] = message.finish_reason
                self.first.setdefault(message.request_id, message)
            elif isinstance(message, m.Aborted):
                self.ends[message.request_id] = message.cause
