"""What a scale test is asked to do."""

import math
import re
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Literal, Self

from kvtier.core.errors import SetupError, quoted
from kvtier_tools.simulator.hardware import Hardware
from kvtier_workers.settings import EngineSettings

_EVENT = re.compile(r"(\d{1,7}(?:\.\d{1,3})?)s?:(kill|drain|add):(?:(\d{1,4})|(\d{1,4}(?:\.\d{1,3})?)%)", re.ASCII)
Policy = Literal["kvtier", "round-robin"]


@dataclass(frozen=True)
class Event:
    """A change to the fleet in the middle of a run."""

    text: str
    at_s: float
    action: str
    amount: Fraction
    is_share: bool  # of the fleet at the start

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (match := _EVENT.fullmatch(text.lower())):
            raise ValueError(f"{quoted(text)} is not SECONDS:kill|drain|add:COUNT, like 30:kill:2 or 45:add:10%")
        at_s, action, count, percent = match.groups()
        if not (amount := Fraction(count) if count else Fraction(percent) / 100):
            raise ValueError(f"{quoted(text)} concerns no worker")
        return cls(text, float(at_s), action, amount, is_share=not count)

    def count(self, workers: int) -> int:
        return math.ceil(self.amount * workers if self.is_share else self.amount)


def workers_needed(events: list[Event], workers: int) -> int:
    """Those at the start and those that are added."""
    return workers + sum(event.count(workers) for event in events if event.action == "add")


def check_events(events: list[Event], workers: int, duration_s: float) -> None:
    """They must be in the order of time."""
    left = workers
    for event in events:
        if event.at_s >= duration_s:
            raise SetupError(f"--event {event.text} is not within the --duration of {duration_s:g} s")
        count = event.count(workers)
        if event.action != "add" and count > left:
            raise SetupError(f"--event {event.text} takes {count} of {workers} workers, but {left} are left by then")
        left += count if event.action == "add" else -count


@dataclass(frozen=True)
class Traffic:
    trace: str
    duration_s: float
    tenants: int
    generators: int
    block_tokens: int | None  # what a block of the trace becomes; by default one of the workers'
    max_output_tokens: int


@dataclass(frozen=True)
class OwnFleet:
    """A fleet that is started for each run. With `hardware`, the workers are simulated."""

    engine: EngineSettings
    hardware: Hardware | None
    routers: int
    gpus: float | None  # for each worker; by default one if the cluster has any
    events: list[Event]


@dataclass(frozen=True)
class Service:
    """A service that is already deployed. Without `api_key`, a tenant is added for each run."""

    router: str
    model: str | None
    tls: bool
    tls_ca: Path | None
    admin_token: str = field(repr=False)
    api_key: str | None = field(repr=False)


@dataclass(frozen=True)
class Run:
    policy: Policy
    workers: int  # at its start; a deployed service has as many as it has
    rate: float


@dataclass(frozen=True)
class ScalePlan:
    fleet: OwnFleet | Service
    traffic: Traffic
    runs: list[Run]
