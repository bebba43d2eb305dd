"""The fleet's purges, and what a router and a worker tell each other of them.

Every router and worker has a copy of the log, and copies are merged by union. So no copy leads, and the order in which
purges arrive does not matter. A worker applies a purge to all that it holds when it first hears of it.
"""

import functools
import operator
from collections.abc import Iterable

from msgspec import Struct

from kvtier.core.blocks import Owner
from kvtier.core.purge_target import EVERYTHING, NO_PURGES, PurgeTarget

MAX_RECORDS = 8192  # beyond that, the older half is forgotten
ID_BYTES = 16
_TIME_BYTES = 8


class PurgeRecord(Struct, frozen=True):
    id: bytes
    target: PurgeTarget


class PurgeNews(Struct, frozen=True, omit_defaults=True):
    """Some or all of a log. It is part of a stored format."""

    records: tuple[PurgeRecord, ...] = ()
    floor: bytes = b""  # records with ids up to this one are forgotten
    forgotten: bytes = NO_PURGES  # the digest of those


class SyncRequest(Struct, frozen=True):
    """From a router. Unless `run` is the worker's own, the router has yet to send its whole log."""

    run: str = ""
    seen: int = 0  # the position in the worker's log up to which the router has it
    news: PurgeNews = PurgeNews()
    fleets: frozenset[str] = frozenset()  # those of which the router is sure to know every purge
    present: frozenset[str] = frozenset()  # some of the workers that it has now


class SyncReply(Struct, frozen=True):
    run: str = ""  # new at every start of the worker
    position: int = 0
    news: PurgeNews = PurgeNews()
    member: str = ""  # the id of the worker's data folder
    fleet: str = ""  # empty until a router has vouched for it
    roster: frozenset[str] = frozenset()  # the members that may know of a purge that it has missed
    is_current: bool = False  # it knows every purge of its fleet
    is_withholding: bool = False  # it does not use its cache, because it may have missed a purge


class PurgeLog:
    """One copy. A position counts the records in the order in which this copy has learned them."""

    def __init__(self) -> None:
        self.position = 0
        self.digest = NO_PURGES  # equal for copies that have had the same records
        self._records: dict[bytes, tuple[int, PurgeRecord]] = {}
        self._floor, self._forgotten = b"", NO_PURGES
        self._gap_at = 0  # what it has learned up to this position is no longer all here

    def __contains__(self, record_id: bytes) -> bool:
        return record_id in self._records

    def new_id(self, wall_ns: int, noise: bytes) -> bytes:
        """Ids decide only which records are forgotten first. So a wrong clock does no harm."""
        latest = int.from_bytes(max(self._records, default=self._floor)[:_TIME_BYTES])
        return max(wall_ns, latest + 1).to_bytes(_TIME_BYTES) + noise[: ID_BYTES - _TIME_BYTES]

    def since(self, position: int) -> PurgeNews:
        return PurgeNews(tuple(reversed(self._after(position))), self._floor, self._forgotten)

    def touches(self, owner: Owner, position: int) -> bool:
        """Whether a purge that it has learned since then may mean blocks of this owner."""
        if position >= self.position:
            return False
        return position < self._gap_at or any(record.target.may_have(owner) for record in self._after(position))

    def merge(self, news: PurgeNews) -> list[PurgeRecord]:
        """Returns what is new. A record that this copy has missed, and that is forgotten, counts as everything."""
        learned = []
        if (news.floor, news.forgotten) > (self._floor, self._forgotten):
            self._forget(news.floor)
            if self._forgotten != news.forgotten:
                self.digest = _digest([self.digest, self._forgotten, news.forgotten])
                self._forgotten = news.forgotten
                self._gap_at = self.position = self.position + 1
                learned.append(PurgeRecord(news.floor, EVERYTHING))
        for record in news.records:
            if record.id > self._floor and record.id not in self._records:
                self.position += 1
                self.digest = _digest([self.digest, record.id])
                self._records[record.id] = self.position, record
                learned.append(record)
        if len(self._records) > MAX_RECORDS:
            self._forget(sorted(self._records)[-MAX_RECORDS // 2 - 1])
        return learned

    def _after(self, position: int) -> list[PurgeRecord]:
        """Latest first."""
        records = []
        for learned_at, record in reversed(self._records.values()):
            if learned_at <= position:
                break
            records.append(record)
        return records

    def _forget(self, floor: bytes) -> None:
        old = [record_id for record_id in self._records if record_id <= floor]
        self._floor, self._forgotten = floor, _digest([self._forgotten, *old])
        self._gap_at = max([self._gap_at, *(self._records.pop(record_id)[0] for record_id in old)])


def _digest(ids: Iterable[bytes]) -> bytes:
    return functools.reduce(operator.xor, (int.from_bytes(one[:ID_BYTES]) for one in ids)).to_bytes(ID_BYTES)
