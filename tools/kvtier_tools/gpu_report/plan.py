"""What a report's parts share: what they measure, how their time is divided, and the journal that they write to."""

import json
import math
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

LIMIT_S = 460.0  # leaves time to unpack the wheels and to clean up within eight minutes
QUESTION_TOKENS = 20
BATCHES = (1, 16, 128)

_TOKEN_IDS = range(258, 2048)  # plain tokens in every built-in shape


@dataclass(frozen=True)
class Part:
    """A step of the report, which runs in a process of its own."""

    name: str
    function: str  # in this package. Only its process imports it, for time is short and any import may fail
    least_s: float  # the parts before it must leave it this much
    most_s: float


PARTS = (
    Part("floors", "floors:measure_floors", least_s=0, most_s=90),  # it pays for reading torch from a cold disk
    Part("copy", "copies:measure_engine", least_s=15, most_s=40),
    Part("connector", "copies:measure_connector", least_s=15, most_s=40),
    Part("worker", "serving:measure_worker", least_s=130, most_s=200),
    Part("disk", "serving:measure_disk_hits", least_s=50, most_s=110),
    Part("plain", "floors:measure_plain", least_s=35, most_s=70),
    Part("doctor", "part:run_doctor", least_s=25, most_s=70),
    Part("tests", "gpu_tests:run_gpu_tests", least_s=100, most_s=LIMIT_S),
)


def budget_s(part: Part, later: list[Part], left_s: float, limit_s: float) -> float:
    """Another limit scales every budget."""
    scale = limit_s / LIMIT_S
    spare_s = left_s - scale * sum(other.least_s for other in later)
    return min(left_s, max(scale * part.least_s, min(spare_s, scale * part.most_s if later else math.inf)))


@dataclass(frozen=True)
class ReportPlan:
    """The model and the sizes of a report. The prompts are seeded, so that every part has the same."""

    on_gpu: bool
    model: str
    prefix_tokens: tuple[int, ...]  # ascending, in whole blocks
    context_tokens: int  # of a decode's prompt
    new_tokens: int
    moved_bytes: int  # in a copy or a file

    @property
    def device(self) -> str:
        return "cuda" if self.on_gpu else "cpu"

    def prompt(self, prefix_tokens: int) -> list[int]:
        return random_tokens(f"prefix {prefix_tokens}", prefix_tokens + QUESTION_TOKENS)

    def batch(self, size: int) -> list[list[int]]:
        return [random_tokens(f"row {row}", self.context_tokens) for row in range(size)]


ON_GPU = ReportPlan(True, "random:8b", (4096, 32_768, 100_000), context_tokens=128, new_tokens=128, moved_bytes=2**30)
ON_CPU = ReportPlan(False, "random:tiny", (256, 1024, 4096), context_tokens=40, new_tokens=24, moved_bytes=2**24)


def random_tokens(seed: str, count: int) -> list[int]:
    return random.Random(seed).choices(_TOKEN_IDS, k=count)


def data_folder(scratch: Path) -> Path:
    """The `disk` part reads what the `worker` part has left here."""
    return scratch / "cluster"


class Journal:
    """Figures on their way from a part to the report: a file of JSON lines, which outlives a part that dies."""

    def __init__(self, scratch: Path) -> None:
        self._path = scratch / "journal.jsonl"
        self._path.touch()

    def record(self, *keys: object, value: Any) -> None:
        """`record("ttft", 4096, "cold", value=...)` sets `report["ttft"]["4096"]["cold"]`."""
        with self._path.open("a") as file:
            file.write(f"\n{json.dumps([[str(key) for key in keys], value])}\n")

    def size_bytes(self) -> int:
        return self._path.stat().st_size

    def read(self) -> dict[str, Any]:
        figures: dict[str, Any] = {}
        for line in self._path.read_text().splitlines():
            try:
                (*parents, last), value = json.loads(line)
            except ValueError:  # empty, or cut short
                continue
            place = figures
            for key in parents:
                place = place.setdefault(key, {})
            place[last] = value
        return figures
