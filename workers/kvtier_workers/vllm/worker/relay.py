"""Between the service and vLLM: requests go to its engine, and all that concerns blocks to its scheduler half."""

import asyncio
import contextlib
import logging
import time
from typing import Any

from kvtier.core.blocks import Owner
from kvtier.core.costs import Speeds
from kvtier.core.errors import SetupError
from kvtier.core.keys import Key, pack_tokens
from kvtier.core.modes import CacheMode
from kvtier.core.sampling import Sampling
from kvtier.runtime.link import AsyncLink
from kvtier.store import messages as tiers
from kvtier_workers import messages as m
from kvtier_workers.engine.scheduler import WARM_UP_TOKENS
from kvtier_workers.vllm import messages as vm
from kvtier_workers.vllm.worker.generation import Generations
from kvtier_workers.vllm.worker.images import Images

log = logging.getLogger(__name__)

_FIRST_CALL_TOKENS = 8  # too few to be measured
_WATCH_S = 0.1
_RESET_TRIES = 100


class EngineRelay:
    def __init__(
        self,
        engine: Any,
        loras: dict[bytes, Any],
        service: AsyncLink,
        scheduler: AsyncLink,
        images: Images | None = None,
    ) -> None:
        self._images = images
        self._expansions: dict[str, asyncio.Task[None]] = {}
        self._engine = engine
        self._service = service
        self._scheduler = scheduler
        self._generations = Generations(engine, loras, self._to_scheduler, self._answer, images)
        self._has_mail = asyncio.Event()
        self._pong = asyncio.Event()
        self._speeds = Speeds()
        self._problem: str | None = None
        self._serving = False
        self._reset: asyncio.Task[None] | None = None
        if images:  # vLLM takes no step while a long row of them is processed, which would look like a stall
            images.on_processed = self._ping

    async def run(self, attach: m.Attach, longest_tokens: int) -> bool:
        """Until the service stops it, which returns True, or until vLLM dies."""
        jobs = (self._serve(attach, longest_tokens), self._hear_scheduler(), self._wake_vllm(), self._watch_vllm())
        tasks = [asyncio.create_task(job) for job in jobs]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        return all(task.result() for task in done)

    async def _serve(self, attach: m.Attach, longest_tokens: int) -> bool:
        self._to_scheduler(attach)
        await self._warm_up(longest_tokens)
        self._service.send(m.Ready(self._speeds))
        self._serving = True
        while messages := await self._service.receive():
            for message in messages:
                self._hear_service(message)
        return False

    async def _warm_up(self, longest_tokens: int) -> None:
        """Pay for first calls before any request does, and take a first measurement of prefill."""
        many = WARM_UP_TOKENS["cpu" if self._engine.vllm_config.device_config.device_type == "cpu" else "cuda"]
        for count in (_FIRST_CALL_TOKENS, many):
            tokens = pack_tokens([0] * min(count, longest_tokens - 1))
            cache = m.CacheParams(Key(b""), Owner("", ""), time.monotonic(), mode=CacheMode.OFF)
            await self._generations.submit(m.Submit("warm-up", tokens, Sampling(max_tokens=1), cache))
        if self._problem:
            raise SetupError(f"vLLM cannot run a first request: {self._problem}")
        self._ping()  # its answer follows the speeds
        await self._pong.wait()

    def _ping(self) -> None:
        self._to_scheduler(m.Ping())
        self._has_mail.set()

    def _hear_service(self, message: Any) -> None:
        match message:
            case m.Submit():
                self._generations.submit(message)
            case m.Expand():
                task = self._expansions[message.request_id] = asyncio.create_task(self._expand(message))
                task.add_done_callback(lambda _: self._expansions.pop(message.request_id))
            case m.Cancel() if message.request_id in self._expansions:
                self._expansions[message.request_id].cancel()
            case m.Cancel():
                self._generations.cancel(message.request_id)
            case vm.ResetDevice():
                if not self._reset or self._reset.done():
                    self._reset = asyncio.create_task(self._reset_device())
            case _:
                if isinstance(message, m.Stop):
                    self._generations.cancel_all()
                elif isinstance(message, tiers.Purge) and self._images:
                    self._images.purge(message.target)
                self._to_scheduler(message)
                if not isinstance(message, tiers.Found | tiers.Grant | m.Held):  # vLLM is awake for those
                    self._has_mail.set()

    async def _expand(self, job: m.Expand) -> None:
        assert self._images  # else the service has refused it
        try:
            self._service.send(await self._images.expand(job))
        except Exception as error:
            log.error("processing a prompt's images failed with %s", type(error).__name__)
            self._service.send(m.Expanded(job.request_id, problem="the worker cannot process these images"))

    async def _hear_scheduler(self) -> bool:
        while messages := await self._scheduler.receive():
            for message in messages:
                if isinstance(message, vm.Stopped):
                    return True
                if isinstance(message, m.Failed):
                    raise SetupError(message.reason)
                if isinstance(message, vm.Reported | m.Progress | m.Aborted):
                    self._generations.hear(message)
                elif self._serving:
                    self._service.send(message)
                elif isinstance(message, m.Ping):
                    self._pong.set()
        return False

    def _to_scheduler(self, message: object) -> None:
        """At once, so that no request has to wait for its ticket."""
        self._scheduler.send(message)
        self._scheduler.flush()

    def _answer(self, message: m.Token | m.Aborted | m.Progress) -> None:
        if self._serving:
            self._service.send(message)
        elif isinstance(message, m.Progress):
            self._speeds = message.speeds
        elif isinstance(message, m.Aborted):
            self._problem = message.cause.reason

    async def _wake_vllm(self) -> bool:
        """An idle vLLM asks its connector for work only after a call from its client. Any call will do."""
        with contextlib.suppress(Exception):  # it has died
            while await self._has_mail.wait():
                self._has_mail.clear()
                await self._engine.is_sleeping()
        return False

    async def _watch_vllm(self) -> bool:
        while not self._engine.errored:
            await asyncio.sleep(_WATCH_S)
        return False

    async def _reset_device(self) -> None:
        for _ in range(_RESET_TRIES):
            if await self._engine.reset_prefix_cache():
                log.info("emptied vLLM's own cache")
                return
            await asyncio.sleep(_WATCH_S)
        log.warning("did not empty vLLM's own cache: it refuses while requests run; drain the worker first")
