"""The load that a worker reports: what is left of each request's prefill, and the engine's speeds."""

from collections.abc import Iterable, Iterator

from kvtier.core.costs import Speeds
from kvtier.core.keys import TOKEN_BYTES
from kvtier_workers import messages as m


class LoadBook:
    def __init__(self, speeds: Speeds) -> None:
        self.speeds = speeds
        self.changed = False  # since the last report
        self._prefills: dict[str, tuple[int, int]] = {}

    def add(self, submit: m.Submit) -> None:
        self._prefills[submit.request_id] = (submit.expected_cached_tokens, len(submit.packed_tokens) // TOKEN_BYTES)
        self.changed = True

    def remove(self, request_id: str) -> None:
        self.changed |= self._prefills.pop(request_id, None) is not None

    def note(self, progress: m.Progress) -> None:
        self.speeds, self.changed = progress.speeds, True
        for request_id, computed in progress.computed.items():
            if prefill := self._prefills.get(request_id):
                self._prefills[request_id] = (min(computed, prefill[1]), prefill[1])

    def report(self, only: Iterable[str] | None = None) -> Iterator[tuple[str, int, int]]:
        """Each unfinished request, and the tokens [start, end) that remain to be computed."""
        self.changed, prefills = False, self._prefills
        return ((name, *prefills[name]) for name in (prefills if only is None else only) if name in prefills)
