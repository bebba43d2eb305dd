"""The way to tiers that the scheduler half starts itself, under a vLLM that has no worker around it."""

import contextlib
import difflib
import logging
import os
import socket
import struct
import subprocess
import time
from typing import Any

from pydantic import ValidationError

from kvtier.config.yamlfile import first_problem
from kvtier.core.errors import SetupError, quoted
from kvtier.runtime.children import module_command
from kvtier.runtime.host_memory import create_host_file
from kvtier.runtime.link import Link
from kvtier_workers import messages as m
from kvtier_workers.service.tiers.stopping import FLUSH_S
from kvtier_workers.settings import WorkerSettings
from kvtier_workers.vllm import messages as vm
from kvtier_workers.vllm.scheduler.links import StoreLink
from kvtier_workers.vllm.steps import ShardFacts

log = logging.getLogger(__name__)

_OPTIONS = (
    "data_dir", "host_cache", "disk_cache", "disk_dirs", "disk_compression", "disk_key_file", "disk_writes_per_day",
    "eviction", "load_policy", "local_workers",
)  # fmt: skip
_START_S = 600.0
_PING_AFTER_S = 1.0
_SILENCE_S = 10
_REVIVE_GAP_S = 30.0


def _settings(options: dict[str, Any]) -> WorkerSettings:
    for name in options:
        if name not in _OPTIONS:
            close = difflib.get_close_matches(name.lower(), _OPTIONS, 1)
            hint = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(_OPTIONS)}"
            raise SetupError(f"kv_connector_extra_config has the unknown key {quoted(name)}; {hint}")
    try:
        return WorkerSettings.model_validate(options)
    except ValidationError as error:
        (key, *_), reason = first_problem(error)
        raise SetupError(f"{key} in kv_connector_extra_config: {reason}") from None


class StandaloneLink(StoreLink):
    """If the tiers die or hang, vLLM goes on without them, and they are started again."""

    def __init__(self, extra_config: dict[str, Any]) -> None:
        super().__init__(settings := _settings(extra_config))
        settings.disk_secrets()  # a bad key file is refused before the model is loaded
        self._settings = settings
        self._process: subprocess.Popen[bytes] | None = None
        self._link: Link | None = None
        self._started = False
        self._mapped_slots = 0  # by the ranks, once. Tiers that are started again can use no more
        self._revive_at = 0.0
        self._heard_at = 0.0
        self._pinged_at: float | None = None

    @property
    def needs_steps(self) -> bool:
        return self.clearing > 0 and not self.lost

    def start(self, model: m.CacheSpec, shards: list[ShardFacts], block_size: int) -> None:
        self._model, self._shards = model, shards
        self._settings = self._settings.model_copy(update={"block_size": block_size})
        self._host_fd = create_host_file()
        self._host_path = f"/proc/{os.getpid()}/fd/{self._host_fd}"
        try:
            answers = self._spawn().receive(_START_S)
        except EOFError:
            answers = []
        if not answers or isinstance(answers[0], m.Failed):
            raise SetupError(answers[0].reason if answers else "kvtier's tiers did not start")
        self._mapped_slots = answers[0].host_slots
        self._attach(self._mapped_slots)
        self._started = True

    def send(self, *messages: object) -> None:
        if self._link:
            try:
                self._link.send(*messages)
            except (EOFError, OSError):
                self._lose("take no messages")

    def receive(self, timeout_s: float) -> list[Any]:
        if not self._link:
            time.sleep(timeout_s)
            return []
        try:
            messages = self._link.receive(timeout_s)
        except EOFError:
            self._lose("have died")
            return []
        self._check_pulse(heard=bool(messages))
        for message in messages:
            if isinstance(message, m.Attach):
                self.up, self._started = 0 < message.host_slots <= self._mapped_slots, True
                self.send(*[vm.Clear()] * self.clearing)
            elif isinstance(message, m.Failed):
                self._lose(f"cannot start ({message.reason})")
            elif isinstance(message, vm.Clear):
                self.clearing -= 1
        return [message for message in messages if not isinstance(message, m.Ping)]

    def clear(self) -> bool:
        self.clearing += 1
        if self._started:
            self.send(vm.Clear())
        return not self.lost

    def revive(self, now: float) -> None:
        if now >= self._revive_at:
            self._revive_at, self.lost = now + _REVIVE_GAP_S, False
            try:
                self._spawn()
            except (EOFError, OSError) as error:
                self._lose(f"cannot start ({type(error).__name__})")

    def close(self, reason: str | None = None) -> None:
        """The end of the link tells the tiers to write what they have, and exit."""
        self._drop_link()
        if self._process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(FLUSH_S)
            self._process.kill()

    def _spawn(self) -> Link:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", _SILENCE_S, 0))
            command = module_command("kvtier_workers.vllm.standalone.tiers", theirs.fileno())
            fds = [theirs.fileno(), self._host_fd]
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=fds, process_group=0)
            self._link = link = Link(ours.detach(), vm.ToScheduler)
        self._pinged_at = None
        link.send(m.Start(self._settings.model_dump_json(), "", self._host_fd), self._model)
        return link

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
        if self._process:
            self._process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)

    def _drop_link(self) -> None:
        if self._link:
            self._link.close()
        self._link, self.up, self._started = None, False, False
