"""What a router remembers to explain misses: removed blocks, digests of prompts, and its latest requests."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

from kvtier.runtime.refusal import Refusal
from kvtier.v1 import admin_pb2 as admin
from kvtier_router.explain.classifier import MissClassifier
from kvtier_router.explain.miss_trace import MissTrace
from kvtier_router.explain.prompt_digests import SWEEP_S
from kvtier_router.explain.records import RecentRequests, RoutingRecord
from kvtier_router.index.index import Index
from kvtier_router.index.removals import RemovalHistory
from kvtier_router.routing.request_state import RequestState
from kvtier_router.text.key_cache import KeyCache


class Explainer:
    """Traces each request, and answers `kvtier admin explain`. Making one turns on the index's removal history."""

    def __init__(self, index: Index, keys: KeyCache) -> None:
        index.history = index.history or RemovalHistory(time.monotonic)
        self._index = index
        self._classifier = MissClassifier(index.history, keys)
        self._records = RecentRequests()
        self._timer: asyncio.TimerHandle | None = None

    def find(self, request_id: str) -> admin.Explanation | None:
        return self._records.find(request_id)

    def forget(self, owner: str | None) -> None:
        """Drop what came from one owner's prompts, or from all. The removal history stays, to explain a purge."""
        self._classifier.digests.forget(owner)
        self._records.drop_text(owner)

    def purged(self, owner: str | None, salt: bytes = b"") -> None:
        """The whole cache of an owner, or of all, was purged. `salt` was the owner's until then."""
        self.forget(owner)
        if owner is not None:
            self._classifier.namespaces.purged(owner, salt, time.monotonic())

    @contextlib.contextmanager
    def tracing(self, state: RequestState) -> Iterator[MissTrace]:
        record = RoutingRecord(state.model_name, time.time())
        self._records.add(state.request_id, record)
        ending = "was cancelled"
        try:
            yield MissTrace(state, record, self._index, self._classifier)
        except Exception as error:
            ending = f"failed with {error.code.name}" if isinstance(error, Refusal) else "failed"
            raise
        finally:
            record.progress = record.progress and f"{ending} before its first token"
            record.close()
            self._schedule_sweep()

    def _schedule_sweep(self) -> None:
        if self._classifier.digests and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(SWEEP_S, self._sweep)

    def _sweep(self) -> None:
        self._timer = None
        self._classifier.digests.sweep(time.monotonic())
        self._schedule_sweep()
