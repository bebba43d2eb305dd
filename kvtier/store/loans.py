"""Host slots that are with the engine, and what to do on their return."""

import itertools
from collections.abc import Callable


class Loans:
    def __init__(self) -> None:
        self._on_return: dict[int, Callable[[], None]] = {}
        self._ids = itertools.count()

    def __len__(self) -> int:
        return len(self._on_return)

    def lend(self, on_return: Callable[[], None]) -> int:
        loan_id = next(self._ids)
        self._on_return[loan_id] = on_return
        return loan_id

    def take_back(self, loan_id: int) -> None:
        self._on_return.pop(loan_id)()
