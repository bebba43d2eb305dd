"""The real engine and model in this process, with a device pool alone."""

from collections import defaultdict

from kvtier.blocks import Owner
from kvtier.keys import Scope, pack_tokens
from kvtier_workers import messages as m
from kvtier_workers.engine.setup import EngineSetup
from kvtier_workers.settings import WorkerSettings

BLOCK = 8


class RealEngine:
    def __init__(self, model_folder, data_dir, device_tokens=1024, **options):
        settings = WorkerSettings(
            data_dir=data_dir,
            device="cpu",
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

    def submit(self, prompt, sampling, adapter=None, grammar=""):
        self.count += 1
        request_id, digest = str(self.count), self.loaded.adapters[adapter] if adapter else b""
        root = Scope(self.loaded.fingerprint, BLOCK, b"tenant", "", digest).root()
        packed, owner = pack_tokens(prompt), Owner("t", "")
        self.engine.handle(
            m.Submit(request_id, packed, root, owner, sampling, 0.0, adapter_digest=digest, grammar=grammar), 0.0
        )
        return request_id

    def settle(self):
        """Run every request to its end: a finish reason or a NoToken, in `ends`."""
        while batch := self.engine.plan(0.0, 0.0):
            self.engine.complete(batch, self.setup.runner.run(batch), 0.0, 0.001)
            for message in self.engine.take_messages():
                if isinstance(message, m.Token):
                    self.answers[message.request_id].append(message.drawn.token_id)
                    self.ends[message.request_id] = message.finish_reason
                elif isinstance(message, m.Aborted):
                    self.ends[message.request_id] = message.cause
