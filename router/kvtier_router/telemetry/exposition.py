"""Prometheus's text format, a line at a time.

prometheus-client writes a page in one go, and escapes every label again for every sample, which holds up routing.
"""

import bisect
import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from msgspec import Struct, field

# A hit on a GPU takes milliseconds, and a long prompt on a CPU takes minutes.
BOUNDS_S = (
    *(0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25),
    *(0.5, 1.0, 2.0, 3.5, 6.0, 10.0, 20.0, 60.0, 300.0, math.inf),
)


class Histogram(Struct, array_like=True):
    """Counts of durations: `counts[i]` are above the bound before and at most `BOUNDS_S[i]`."""

    counts: list[int] = field(default_factory=([0] * len(BOUNDS_S)).copy)
    sum_s: float = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect.bisect_left(BOUNDS_S, seconds)] += 1
        self.sum_s += seconds

    def merge(self, other: "Histogram") -> None:
        self.counts = list(map(operator.add, self.counts, other.counts))
        self.sum_s += other.sum_s


CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_BOUNDS = [*(f'le="{bound}"' for bound in BOUNDS_S[:-1]), 'le="+Inf"']


@dataclass(frozen=True, slots=True, eq=False)
class Family:
    """A metric's name and help. `label` is added to each row's labels; each of its `values` starts at 0."""

    name: str
    help: str
    label: str = ""
    values: tuple[str, ...] = ("",)

    def head(self, kind: str = "") -> str:
        kind = kind or ("counter" if self.name.endswith("_total") else "gauge")
        return f"# HELP {self.name} {self.help}\n# TYPE {self.name} {kind}\n"

    def line(self, labels: str, value: float, suffix: str = "") -> str:
        return f"{self.name}{suffix}{{{labels}}} {float(value)}\n" if labels else f"{self.name} {float(value)}\n"

    def histogram_lines(self, labels: str, histogram: Histogram) -> Iterator[str]:
        totals = list(itertools.accumulate(histogram.counts))
        lines = [self.line(f"{labels},{le}", total, "_bucket") for le, total in zip(_BOUNDS, totals, strict=True)]
        lines += self.line(labels, histogram.sum_s, "_sum"), self.line(labels, totals[-1], "_count")
        return iter(lines)


def label_text(labels: Iterable[tuple[str, str]]) -> str:
    """To Prometheus an empty label is an absent one."""
    return ",".join([f'{name}="{_escaped(value)}"' for name, value in labels if value])


def _escaped(value: str) -> str:
    return value.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
