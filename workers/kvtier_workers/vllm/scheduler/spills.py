"""Offers vLLM's next victims to the tiers, so that they are there by the time that it evicts them.

    vLLM's free queue:   evicted ◀── empty, or spilled │ not spilled yet ◀── freed
                                     └── the runway ──┘

A block that is being spilled is leased, so it is out of the queue, and vLLM evicts another instead of waiting. Then it
goes back to the end of the runway.
"""

from collections.abc import Callable
from dataclasses import dataclass

from kvtier.cache.entry import Entry
from kvtier.cache.runway import Bursts
from kvtier.core.groups import is_leaf
from kvtier_workers.bridge.transfers import Transfers
from kvtier_workers.vllm.scheduler.device_cache import VllmCache, VllmLease

_SLACK = 1 / 16  # of the runway, may be used up before the queue is read again: so a step's cost is not its length

_Stretch = list[tuple[Entry, int]]  # blocks of one chain and their slots, tail first as in the queue


@dataclass(slots=True, eq=False)
class _Spill:
    lease: VllmLease
    entries: list[Entry]
    taken_before: int
    released: bool = False

    def release(self) -> None:
        """Only noted, for all that end together go back in one pass over the runway."""
        self.released = True


class Spills:
    def __init__(self, device: VllmCache, transfers: Transfers) -> None:
        self._device = device
        self._transfers = transfers
        self._bursts = Bursts(device.slot_count)
        self._spills: list[_Spill] = []
        self._taken = self._counted = 0  # slots, ever
        self._covered = 0  # at least so much of the runway is left

    def count_taken(self, slots: int) -> None:
        self._taken += slots
        self._covered -= slots

    def extend(self, loading_slots: int, needed_slots: Callable[[], int]) -> None:
        """Call it after each scheduling. It leaves `needed_slots` free, so that no request waits for a spill.

        `loading_slots` are taken but not yet counted. They are part of a burst, and are made up for later.
        """
        device, limit = self._device, self._transfers.spill_blocks
        self._bursts.caught_up(loading_slots + (self._counted - self._spills[0].taken_before if self._spills else 0))
        length = self._bursts.runway(self._taken - self._counted, limit)
        self._counted = self._taken
        self._covered -= device.take_recalled()
        in_flight = sum(len(spill.entries) for spill in self._spills)
        if min(length - loading_slots, device.free_slots + in_flight) - self._covered <= length * _SLACK:
            return
        if (spare := device.free_slots - needed_slots()) <= 0:
            return
        longest = limit if length == limit else None
        stretches, self._covered = self._choose(length - loading_slots - in_flight, spare, longest)
        self._covered += in_flight
        for stretch in stretches:
            _mark_leaving(stretch)
            used_at = stretch[-1][0].used_at
            lease = device.lease([Entry(entry.block, slot, used_at) for entry, slot in reversed(stretch)])
            self._spills.append(spill := _Spill(lease, lease.entries, self._taken))
            self._transfers.offer(spill, (), used_at, spill=True)

    def put_back(self) -> None:
        """Call it after the transfers have been polled."""
        if ended := [spill.lease for spill in self._spills if spill.released]:
            self._spills = [spill for spill in self._spills if not spill.released]
            self._device.return_to_runway(ended)

    def _choose(self, length: int, spare: int, longest: int | None) -> tuple[list[_Stretch], int]:
        """What to spill of the queue's first `length` blocks, `spare` at most, and how far that covers the queue.

        With `longest`, one burst may evict more than the runway. So of a longer chain only the head is spilled, since
        a tail is of no use alone.
        """
        stretches: list[_Stretch] = []
        covered, beyond, child = 0, 0, None
        for slot, entry in self._device.next_victims():
            continues = bool(entry and child and child.block.parent == entry.block.key)
            if covered < length and spare:
                covered += 1
                spare -= bool(entry)
            elif continues and longest:
                beyond += 1
            else:
                break
            if child := entry:
                if not (continues or (stretches and _share_a_window(stretches[-1][-1][0], entry))):
                    stretches.append([])
                stretches[-1].append((entry, slot))
        if beyond and longest:
            last, within = stretches.pop(), -beyond
            if len(last) > longest and longest <= spare + len(last[:within]):
                _mark_leaving(last[:-longest])
                return [*stretches, last[-longest:]], covered + beyond
            stretches.append(last[:within])
        return stretches, covered


def _share_a_window(one: Entry, other: Entry) -> bool:
    """Or seem to. An offer for each page of a window would be hundreds of messages."""
    alike = (one.block.owner, one.used_at) == (other.block.owner, other.used_at)
    return alike and is_leaf(one.block.key) and is_leaf(other.block.key)


def _mark_leaving(stretch: _Stretch) -> None:
    for entry, _ in stretch:
        entry.leaving = True
