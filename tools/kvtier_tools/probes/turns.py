"""Contenders take turns within a round, and at going first, so that a drifting machine favours none of them."""

from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

_T = TypeVar("_T")


def in_turn(contenders: Iterable[_T], number: int) -> list[_T]:
    """All of them, in the order of round `number`."""
    order = list(contenders)
    first = number % len(order)
    return order[first:] + order[:first]


def take_turns(names: Collection[str], rounds: Iterable[int], measure: Callable[[str, int], _T]) -> dict[str, list[_T]]:
    """What `measure(name, round)` gave for each name, round by round."""
    samples: dict[str, list[_T]] = {name: [] for name in names}
    for number in rounds:
        for name in in_turn(names, number):
            samples[name].append(measure(name, number))
    return samples
