"""A real worker, seen only through its gRPC service, its processes and its files."""

import contextlib
import secrets

import psutil

from kvtier.core.blocks import Tier
from kvtier.core.keys import pack_tokens
from kvtier.v1 import worker_pb2 as pb
from kvtier.v1.worker_pb2_grpc import WorkerStub
from tests.e2e.running import all_gone, server, worker_channel
from tests.waiting import wait_for

BLOCK = 16
HANG_S = 90
_KEY_BYTES = 32
_SMALL = [f"--block-size={BLOCK}", "--device-cache=384tokens", "--host-cache=256tokens", "--device=cpu", "--threads=1"]


class Worker:
    def __init__(self, running, channel):
        self.service = psutil.Process(running.process.pid)
        self._stub = WorkerStub(channel)
        with self._watch() as responses:
            self._fingerprint = next(responses).hello.model.fingerprint

    def generate(self, prompt, max_tokens, cache_salt=""):
        request = pb.WorkerGenerateRequest(
            request_id=secrets.token_hex(8),
            fingerprint=self._fingerprint,
            token_ids=pack_tokens(prompt),
            tenant_salt=b"salt",
            cache_salt=cache_salt,
            owner="tenant",
            max_tokens=max_tokens,
            top_p=1.0,
            ignore_eos=True,
            logprobs=5,
        )
        return self._stub.Generate(request, timeout=HANG_S)

    def wait_until_on_disk(self, blocks):
        on_disk = set()
        with self._watch() as responses:
            for response in responses:
                for event in [response.snapshot, *response.update.events]:
                    keys = {event.keys[at : at + _KEY_BYTES] for at in range(0, len(event.keys), _KEY_BYTES)}
                    on_disk = on_disk | keys if event.tiers & Tier.DISK else on_disk - keys
                if len(on_disk) >= blocks:
                    return

    def signal_part(self, module, number):
        """Signal the engine or the disk process, once there is one, and return it."""

        def attempt():
            for child in self.service.children():
                with contextlib.suppress(psutil.NoSuchProcess):
                    if any(module in word for word in child.cmdline()):
                        child.send_signal(number)
                        return child
            return None

        return wait_for(attempt, HANG_S)

    def kill(self):
        """Every process at once. Stopping the service first keeps it from starting another."""
        self.service.suspend()
        processes = [*self.service.children(recursive=True), self.service]
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        assert all_gone(processes)

    @contextlib.contextmanager
    def _watch(self):
        responses = self._stub.Watch(pb.WatchRequest(), timeout=HANG_S)
        try:
            yield responses
        finally:
            responses.cancel()


@contextlib.contextmanager
def started(model, data_dir, log, budget_bytes, load_policy="always"):
    flags = [*_SMALL, f"--disk-cache={budget_bytes}", f"--load-policy={load_policy}", "--grpc-port=0"]
    with (
        server(log, "worker", "--model", model, "--data-dir", data_dir, *flags) as running,
        worker_channel(running.wait_for_line(r"serving on (\S+)")[1], data_dir / "secrets/worker-token") as channel,
    ):
        worker = Worker(running, channel)
        try:
            yield worker
        finally:
            if running.process.poll() is None:
                worker.kill()
