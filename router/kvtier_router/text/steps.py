"""The work on one prompt, as a generator of steps. Other requests can pass it between two, and cancelling ends it.

A step runs on a thread that tenants share. One that is too heavy for that yields a call to a child process instead,
and is sent the result.
"""

import asyncio
import functools
import weakref
from collections.abc import Awaitable, Callable, Generator
from typing import Any, TypeVar

from kvtier_router.text.budget import OverBudget
from kvtier_router.text.child_encoder import ChildEncoder
from kvtier_router.text.pools import THREADS

_BEGUN_PER_TENANT = 6  # prompts whose text and tokens are held between steps

_Result = TypeVar("_Result")
_InChild = Callable[[ChildEncoder], Awaitable[Any]]
Steps = Generator[_InChild | None, Any, _Result]

_places: weakref.WeakValueDictionary[tuple[object, str], asyncio.Semaphore] = weakref.WeakValueDictionary()


async def run_steps(steps: Steps[_Result], child: ChildEncoder) -> _Result:
    key, sent = (asyncio.get_running_loop(), child.tenant), None
    async with _places.get(key) or _places.setdefault(key, asyncio.Semaphore(_BEGUN_PER_TENANT)):
        while True:
            step = await THREADS.run(child.tenant, functools.partial(next_step, steps, sent))
            if step is not None and not callable(step):
                return step
            sent = await step(child) if step else None


def next_step(steps: Steps[_Result], sent: object = None) -> _Result | _InChild | None:
    """Runs one step. After the last it gives the result."""
    try:
        return steps.send(sent)
    except StopIteration as end:
        result: _Result = end.value
        return result


def without_child(steps: Steps[_Result]) -> Steps[_Result]:
    """The same steps, but one that needs a child raises OverBudget."""
    while (step := next_step(steps)) is None:
        yield None
    if callable(step):
        raise OverBudget
    return step
