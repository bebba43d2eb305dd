"""The way to tiers that the scheduler half starts itself, under a vLLM that has no worker around it.

Data-parallel replicas share their tiers. The first to find none starts them, and the others call there.
"""

import contextlib
import logging
import os
import socket
import struct
import subprocess
import time
from pathlib import Path
from typing import Any

import psutil

from kvtier.core.errors import SetupError
from kvtier.runtime.children import module_command
from kvtier.runtime.host_memory import create_host_file
from kvtier.runtime.link import Link
from kvtier.store import messages as tiers
from kvtier_workers import messages as m
from kvtier_workers.service.tiers.stopping import FLUSH_S
from kvtier_workers.vllm import messages as vm
from kvtier_workers.vllm.deployment import Deployment
from kvtier_workers.vllm.local_sockets import call_or_listen
from kvtier_workers.vllm.options import read_options
from kvtier_workers.vllm.scheduler.links import StoreLink
from kvtier_workers.vllm.slot_plan import SlotPlan
from kvtier_workers.vllm.standalone.pool_lock import PoolLock
from kvtier_workers.vllm.steps import ShardFacts

log = logging.getLogger(__name__)

_START_S = 600.0
_PING_AFTER_S = 1.0
_SILENCE_S = 10
_REVIVE_GAP_S = 30.0


class StandaloneLink(StoreLink):
    """If the tiers die or hang, vLLM goes on without them, and they are started again."""

    def __init__(self, extra_config: dict[str, Any], deployment: Deployment) -> None:
        super().__init__(read_options(extra_config))
        self._deployment = deployment
        self._process: psutil.Process | None = None
        self._host_fd: int | None = None
        self._pool_lock: PoolLock | None = None
        self._has_our_pool = True
        self._link: Link | None = None
        self._unread: list[Any] = []
        self._started = False
        self._mapped_slots = 0  # by the ranks, once. Tiers that are started again can use no more
        self._revive_at = 0.0
        self._heard_at = 0.0
        self._pinged_at: float | None = None

    @property
    def needs_steps(self) -> bool:
        return self.clearing > 0 and not self.lost

    def start(self, model: m.CacheSpec, shards: list[ShardFacts], plan: SlotPlan) -> None:
        self._model, self._shards, self._plan = model, shards, plan
        try:
            link = self._connect()
            answers = link.receive(_START_S)
            if answers and isinstance(answers[0], vm.Joined):
                self._join(answers[0])
                answers = answers[1:] or link.receive(_START_S)
        except (EOFError, OSError):
            answers = []
        if not answers or isinstance(answers[0], m.Failed):
            raise SetupError(answers[0].reason if answers else "kvtier's tiers did not start")
        self._host_path = f"/proc/{os.getpid()}/fd/{self._host_fd}"
        if self._deployment.replicas > 1:
            self._pool_lock = PoolLock(self._host_path)
        self._mapped_slots, self._unread = answers[0].host_slots, answers[1:]
        self._attach(self._mapped_slots)
        self._started = True

    def send(self, *messages: object) -> None:
        if self._link:
            if self._pool_lock and any(isinstance(message, tiers.Fetch | tiers.Offer) for message in messages):
                self._pool_lock.hold()
            try:
                self._link.send(*messages)
            except (EOFError, OSError):
                self._lose("take no messages")

    def receive(self, timeout_s: float) -> list[Any]:
        if not self._link:
            time.sleep(timeout_s)
            return []
        try:
            messages, self._unread = self._unread or self._link.receive(timeout_s), []
        except EOFError:
            self._lose("have died")
            return []
        self._check_pulse(heard=bool(messages))
        for message in messages:
            if isinstance(message, vm.Joined):
                self._join(message)
            elif isinstance(message, m.Attach):
                self.up, self._started = self._has_our_pool and 0 < message.host_slots <= self._mapped_slots, True
                self.send(*[vm.Clear()] * self.clearing)
            elif isinstance(message, m.Failed):
                self._lose(f"cannot start ({message.reason})")
            elif isinstance(message, vm.Clear):
                self.clearing -= 1
        return [message for message in messages if not isinstance(message, m.Ping | vm.Joined)]

    def clear(self) -> bool:
        self.clearing += 1
        if self._started:
            self.send(vm.Clear())
        return not self.lost

    def release_pool(self) -> None:
        if self._pool_lock:
            self._pool_lock.release()

    def revive(self, now: float) -> None:
        if now >= self._revive_at:
            self._revive_at, self.lost = now + _REVIVE_GAP_S, False
            try:
                self._connect()
            except (EOFError, OSError) as error:
                self._lose(f"cannot start ({type(error).__name__})")

    def close(self, reason: str | None = None) -> None:
        """After their last replica, the tiers write what they have, and exit."""
        deadline, others_remain = time.monotonic() + FLUSH_S, False
        with contextlib.suppress(EOFError, OSError):
            if self._link:
                self._link.send(m.Stop())
            while self._link and not others_remain and (left_s := deadline - time.monotonic()) > 0:
                others_remain = any(isinstance(message, vm.Stopped) for message in self._link.receive(left_s))
        self._drop_link()
        if others_remain:
            self._process = None
        self._end_process()
        if self._pool_lock:
            self._pool_lock.close()
            self._pool_lock = None

    def _connect(self) -> Link:
        self._pinged_at, self._has_our_pool = None, True
        if self._deployment.replicas == 1:
            return self._spawn()
        end, is_listener = call_or_listen(self._deployment.address("tiers"))
        with end:
            if is_listener:
                return self._spawn(end.fileno())
            return self._open_link(end, self._model)

    def _spawn(self, *listener_fd: int) -> Link:
        if self._host_fd is None:
            self._host_fd = create_host_file()
        ours, theirs = socket.socketpair()
        with ours, theirs:
            sharing = [*listener_fd, self._deployment.replicas] if listener_fd else []
            command = module_command("kvtier_workers.vllm.standalone.tiers", theirs.fileno(), *sharing)
            fds = [theirs.fileno(), self._host_fd, *listener_fd]
            self._process = psutil.Popen(command, stdin=subprocess.DEVNULL, pass_fds=fds, process_group=0)
            return self._open_link(ours, m.Start(self.settings.model_dump_json(), "", self._host_fd), self._model)

    def _open_link(self, end: socket.socket, *greeting: object) -> Link:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", _SILENCE_S, 0))
        self._link = link = Link(end.detach(), vm.ToScheduler)
        link.send(*greeting)
        return link

    def _join(self, joined: vm.Joined) -> None:
        """Tiers that another replica has started. The ranks can use no other host pool than their first."""
        path = f"/proc/{joined.pid}/fd/{joined.host_fd}"
        try:
            self._process = psutil.Process(joined.pid)
            if self._host_fd is None:
                self._host_fd = os.open(path, os.O_RDWR)
            self._has_our_pool = os.path.samestat(os.fstat(self._host_fd), Path(path).stat())
        except (OSError, psutil.Error):
            self._has_our_pool = False
            if self._host_fd is None:
                raise SetupError("the replicas of a vLLM must run as one user, in one container") from None

    def _check_pulse(self, *, heard: bool) -> None:
        now = time.monotonic()
        if heard:
            self._heard_at, self._pinged_at = now, None
        elif self._pinged_at is None:
            if self._started and now - self._heard_at > _PING_AFTER_S:
                self._pinged_at = now
                self.send(m.Ping())
        elif now - self._pinged_at > _SILENCE_S:
            self._lose(f"have not answered for {_SILENCE_S} s")

    def _lose(self, how: str) -> None:
        log.error("kvtier's tiers %s; vLLM goes on without them until they are started again", how)
        self._drop_link()
        self.lost = True
        self._end_process()

    def _end_process(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(psutil.Error):
                process.kill()
                process.wait(1)

    def _drop_link(self) -> None:
        if self._link:
            self._link.close()
        self._link, self.up, self._started = None, False, False
