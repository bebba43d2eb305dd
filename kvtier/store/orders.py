"""What the store's side asks of the engine, and waits for."""

import itertools
from collections.abc import Callable

from kvtier.core.steps import Steps
from kvtier.store import messages as m


class Orders:
    def __init__(self, send: Callable[[m.Order], None]) -> None:
        self.send = send
        self.ids = itertools.count()
        self._answers: dict[int, int | None] = {}

    def give(self, *orders: m.Purge | m.Flush) -> Steps[int]:
        """Returns the blocks found. By then the store has had all that the engine said before its answers."""
        for order in orders:
            self._answers[order.order_id] = None
            self.send(order)
        try:
            while any(self._answers[order.order_id] is None for order in orders):
                yield True
        finally:
            answers = [self._answers.pop(order.order_id) for order in orders]
        return sum(filter(None, answers))

    def hear(self, done: m.Done) -> None:
        if done.order_id in self._answers:
            self._answers[done.order_id] = done.blocks
