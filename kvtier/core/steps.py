"""Long work as a generator, so that whoever runs it can do other things between its steps."""

from collections.abc import Callable, Generator, Iterator, Sequence
from collections.abc import Set as AbstractSet
from typing import TypeVar

_T = TypeVar("_T")

STEP_BLOCKS = 512  # the work between two turns of the event loop; a step's entries fit the processor's cache

# It yields True while it is blocked on a message from some other part, and None if it could go on at once.
Steps = Generator[bool | None, None, _T]


def portions(items: Sequence[_T]) -> Iterator[Sequence[_T]]:
    return (items[start : start + STEP_BLOCKS] for start in range(0, len(items), STEP_BLOCKS))


def let_go(items: list[_T]) -> Steps[None]:
    """Freeing a million objects at once would take most of a second."""
    while items:
        del items[-8 * STEP_BLOCKS :]
        yield None


def outlast(under_way: Callable[[], AbstractSet[object]]) -> Steps[None]:
    """Wait for what is under way now, and not for what begins later."""
    awaited = set(under_way())
    while awaited := awaited & under_way():
        yield True


def at_once(steps: Steps[_T]) -> _T:
    """For work that waits for nothing."""
    while True:
        try:
            next(steps)
        except StopIteration as end:
            result: _T = end.value
            return result
