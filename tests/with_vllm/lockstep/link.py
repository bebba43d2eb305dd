"""Keeps a rig and its tiers in lockstep, so that what a test sees depends on its steps and not on any process's speed.

The tiers' answers arrive before the next step, or at once if the scheduler waits for them. A test that wants them later
sets `Rig.late_share`, or pauses a process.
"""

import contextlib
import time
from dataclasses import dataclass

import psutil

from kvtier.store.messages import Fetch
from kvtier_workers import messages as m
from kvtier_workers.vllm import connector
from kvtier_workers.vllm.standalone import link
from tests.waiting import wait_for
from tests.with_vllm.lockstep import tiers

PATIENCE_S = 60
_POLL_S = 0.005


@dataclass
class _Step:
    is_late: bool
    has_heard: bool = False


class LockstepLink(link.StandaloneLink):
    step = None

    def _open_link(self, end, *greeting):
        self._pings, self._has_sent, self._has_asked = 0, False, False
        return super()._open_link(end, *greeting)

    def send(self, *messages):
        self._pings += sum(isinstance(message, m.Ping) for message in messages)
        self._has_sent = True
        self._has_asked |= any(isinstance(message, m.Lookup | Fetch) for message in messages)
        super().send(*messages)

    def receive(self, timeout_s):
        if step := self.step:
            if step.is_late or (step.has_heard and not (timeout_s or self._has_asked)):
                return []
            step.has_heard = True
        if self._started and self._has_sent:
            self.send(m.Ping())
        self._has_sent = self._has_asked = False
        with contextlib.suppress(EOFError):  # the next read finds it again
            self._await_pings()
        return super().receive(timeout_s)

    def _await_pings(self):
        deadline, wait_s = time.monotonic() + PATIENCE_S, 0
        while self._link and self._pings:
            self._unread += (messages := self._link.receive(wait_s))
            self._pings -= sum(isinstance(message, m.Ping) for message in messages)
            if self._pings and self._process and tiers.is_stopped(self._process.pid):
                return
            assert time.monotonic() < deadline, "the tiers do not come to rest"
            wait_s = _POLL_S


def install(monkeypatch):
    monkeypatch.setattr(connector, "StandaloneLink", LockstepLink)
    monkeypatch.setattr(link, "_SILENCE_S", PATIENCE_S)
    monkeypatch.setattr("kvtier_workers.vllm.scheduler.lookups._LIMIT_S", PATIENCE_S)


@contextlib.contextmanager
def step(*, is_late):
    """In a late step, nothing is heard from the tiers."""
    LockstepLink.step = _Step(is_late)
    try:
        yield
    finally:
        LockstepLink.step = None


@contextlib.contextmanager
def paused(process):
    process.suspend()
    try:
        wait_for(lambda: tiers.is_stopped(process.pid))
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()
