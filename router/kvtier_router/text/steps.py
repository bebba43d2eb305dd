"""The work on one prompt, as a generator of steps. Other requests can pass it between two, and cancelling ends it.

A step runs on a thread that tenants share. One that is too heavy for that yields a call to a child process instead,
and is sent the result.
"""

import asyncio
import enum
import functools
import weakref
from collections.abc import Awaitable, Callable, Generator
from typing import Any, TypeVar

from kvtier_router.text.budget import OverBudget
from kvtier_router.text.child_encoder import ChildEncoder
from kvtier_router.text.pools import THREADS

_BEGUN_PER_TENANT = 6  # prompts whose text and tokens are held between steps
_PASSING_PER_TENANT = 2  # more, for those with little work


class Notice(enum.Enum):
    LONG = enum.auto()  # many steps will follow


_Result = TypeVar("_Result")
_InChild = Callable[[ChildEncoder], Awaitable[Any]]
Steps = Generator[_InChild | Notice | None, Any, _Result]

_places: weakref.WeakValueDictionary[tuple[object, str, int], asyncio.Semaphore] = weakref.WeakValueDictionary()


async def run_steps(
    steps: Steps[_Result], child: ChildEncoder, afresh: Callable[[], Steps[_Result]] | None = None
) -> _Result:
    """With `afresh`, the work may pass the tenant's other prompts. If it proves long, it queues and starts again."""
    places = _places_of(child.tenant, _BEGUN_PER_TENANT)
    if afresh and places.locked():
        async with _places_of(child.tenant, _PASSING_PER_TENANT):
            while (step := await THREADS.run(child.tenant, functools.partial(next_step, steps))) is None:
                pass
        if not (isinstance(step, Notice) or callable(step)):
            return step
        step = None
        steps.close()  # so that it holds no text while it waits
        steps = afresh()
    async with places:
        sent = None
        while True:
            step = await THREADS.run(child.tenant, functools.partial(next_step, steps, sent))
            if not (step is None or isinstance(step, Notice) or callable(step)):
                return step
            sent = await step(child) if callable(step) else None


def _places_of(tenant: str, count: int) -> asyncio.Semaphore:
    key = asyncio.get_running_loop(), tenant, count
    return _places.get(key) or _places.setdefault(key, asyncio.Semaphore(count))


def next_step(steps: Steps[_Result], sent: object = None) -> _Result | _InChild | Notice | None:
    """Runs one step. After the last it gives the result."""
    try:
        return steps.send(sent)
    except StopIteration as end:
        result: _Result = end.value
        return result


def without_child(steps: Steps[_Result]) -> Steps[_Result]:
    """The same steps, but one that needs a child raises OverBudget."""
    while (step := next_step(steps)) is None or isinstance(step, Notice):
        yield None
    if callable(step):
        raise OverBudget
    return step
