"""An engine whose model only takes time: the real scheduler, pools and loop, in a thread of the worker's service.

Steps, and copies between device and host, last as long as on the given hardware. Blocks are a few real bytes, so the
disk tier and fetches from peers are the real ones, and quicker than with a model's blocks.
"""

import asyncio
import contextlib
import json
import socket
import threading
import time
from collections.abc import Callable

from kvtier.core.costs import Meters
from kvtier.core.groups import Groups
from kvtier.core.keys import digest_fields
from kvtier.runtime.link import AsyncLink, Link
from kvtier_tools.simulator.clock import Clock
from kvtier_tools.simulator.hardware import Hardware
from kvtier_tools.simulator.links import Copier
from kvtier_workers import messages as m
from kvtier_workers.engine.core import Engine
from kvtier_workers.engine.loops import run_steps
from kvtier_workers.engine.pacing import COPY_POLL_S
from kvtier_workers.engine.scheduler import BATCH_TOKENS, WARM_UP_TOKENS, SchedulerLimits
from kvtier_workers.engine.sequence import Work
from kvtier_workers.service.engines import EngineHandle, StartEngine
from kvtier_workers.settings import WorkerSettings

_BLOCK_BYTES = 256
_CONTEXT_TOKENS = 1 << 20
_VOCAB_SIZE = 256
_TOKEN = m.SampledToken(ord("a"))
_CHAT_TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
_BYTE_TOKENIZER = {
    "model": {
        "type": "BPE",
        "vocab": {f"<0x{byte:02X}>": byte for byte in range(_VOCAB_SIZE)},
        "merges": [],
        "byte_fallback": True,
    },
    "decoder": {"type": "ByteFallback"},
}


def simulated_engine(hardware: Hardware) -> StartEngine:
    """The worker's settings must give its tiers in tokens."""

    async def start(name: str, host_fd: int) -> EngineHandle:
        ours, theirs = socket.socketpair()
        link = AsyncLink(*await asyncio.open_connection(sock=ours), m.FromEngine | m.Ping)
        return _EngineThread(link, theirs, hardware)

    return start


class _WallClock(Clock):
    def __init__(self) -> None:
        """It has no events."""

    @property
    def now(self) -> float:  # type: ignore[override]
        return time.monotonic()


class _RestingEngine(Engine):
    """It sleeps until a copy ends, where a real one polls: many of these share a core."""

    next_copy_end_at: Callable[[], float]

    def wait_s(self, batch: list[Work], now: float) -> float | None:
        wait_s = super().wait_s(batch, now)
        return max(COPY_POLL_S, self.next_copy_end_at() - now) if wait_s == COPY_POLL_S and not batch else wait_s


class _EngineThread:
    def __init__(self, link: AsyncLink, own_end: socket.socket, hardware: Hardware) -> None:
        self.link = link
        self._socket = own_end
        self._hardware = hardware
        self._killed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def kill(self) -> None:
        self._killed.set()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    async def end(self, patience_s: float = 0.0) -> str:
        await asyncio.to_thread(self._thread.join, patience_s)
        self.kill()
        await asyncio.to_thread(self._thread.join)
        self._socket.close()
        self.link.close()
        return "has ended"

    def _run(self) -> None:
        link = Link(self._socket.dup().detach(), m.ToEngine | m.Ping)
        try:
            with contextlib.suppress(EOFError):
                run_steps(self._start(link), self._step, link)
        finally:
            self.kill()

    def _start(self, link: Link) -> Engine:
        (start,) = link.receive()
        settings, hardware = WorkerSettings.model_validate_json(start.settings_json), self._hardware
        assert settings.device_cache
        size, device = settings.block_size, "cpu" if hardware.on_cpu else "cuda"
        batch_tokens = settings.max_batch_tokens or BATCH_TOKENS[device]
        paging = hardware.layers.paging(size)
        device_blocks = settings.device_cache.blocks("--device-cache", size, _BLOCK_BYTES) * (1 + len(paging.groups))
        paging = paging.fitted(device_blocks, size, batch_tokens)
        link.send(_description(device_blocks, paging.groups, paging.longest_tokens(device_blocks, size, 0)))
        (attach,) = link.receive()

        limits = SchedulerLimits(size, min(settings.max_running, batch_tokens), batch_tokens, paging=paging)
        meters = Meters(hardware.attention_pair_s / hardware.prefill_token_s)
        warm_up = [(0, min(WARM_UP_TOKENS[device], batch_tokens))]
        meters.add_step(hardware.step_s(warm_up, 0, 0), warm_up)
        copier = Copier(_WallClock(), hardware, hardware.page_bytes(size))
        shape = (limits, device_blocks, _CONTEXT_TOKENS, frozenset[int]())
        engine = _RestingEngine(*shape, copier if attach.host_slots else None, meters, settings.eviction)
        engine.next_copy_end_at = copier.next_end_at
        engine.load_policy.mode = settings.load_policy
        link.send(m.Ready(meters.speeds()))
        return engine

    def _step(self, batch: list[Work]) -> list[m.SampledToken | m.SamplingError]:
        contexts = [work.start for work in batch if work.sequence.decoding]
        prefills = [(work.start, work.end) for work in batch if not work.sequence.decoding]
        if self._killed.wait(self._hardware.step_s(prefills, len(contexts), sum(contexts))):
            raise EOFError
        return [_TOKEN for work in batch if work.samples]


def _description(device_blocks: int, groups: Groups, device_tokens: int) -> m.Loaded:
    fingerprint = digest_fields(model=b"simulated")
    cache = m.CacheSpec(
        fingerprint=fingerprint,
        namespace=fingerprint,
        description="simulated time",
        block_bytes=_BLOCK_BYTES,
        value_bytes=2,
        device_blocks=device_blocks,
        context_tokens=_CONTEXT_TOKENS,
        groups=groups,
        device_tokens=device_tokens,
    )
    return m.Loaded(
        cache,
        vocab_size=_VOCAB_SIZE,
        tokenizer_json=json.dumps(_BYTE_TOKENIZER),
        chat_template=_CHAT_TEMPLATE,
        special_tokens={},
    )
