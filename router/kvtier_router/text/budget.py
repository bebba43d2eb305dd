"""A budget of CPU time for Python code in the router's own process. Long loops ask whether it is used up."""

import math
import threading
from collections.abc import Callable
from time import monotonic, thread_time
from typing import TypeVar

_Result = TypeVar("_Result")


class OverBudget(BaseException):
    """No `Exception`, since code around a template takes each of those for the template's refusal."""


class _Budget(threading.local):
    earliest_end_at = math.inf  # this clock is cheaper to read, and never slower than the thread's own
    end_cpu_s = math.inf


_budget = _Budget()


def within(cpu_s: float, work: Callable[..., _Result], *arguments: object) -> _Result:
    _budget.earliest_end_at, _budget.end_cpu_s = monotonic() + cpu_s, thread_time() + cpu_s
    try:
        return work(*arguments)
    finally:
        _budget.earliest_end_at = math.inf


def check_budget(*_: object) -> None:
    """Outside `within` there is no limit."""
    if monotonic() > _budget.earliest_end_at and thread_time() > _budget.end_cpu_s:
        raise OverBudget


def exceed_budget() -> None:
    """Before one step that could take longer than any budget."""
    if _budget.earliest_end_at < math.inf:
        raise OverBudget
