"""How a byte budget becomes LMDB environments whose files, together, never outgrow it."""

import contextlib
import mmap
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kvtier.format.record import MAX_HEAD_BYTES

_PAGE_BYTES = mmap.PAGESIZE
_MAX_ENVIRONMENTS = 4  # in one folder
_MIN_RECORDS_EACH = 64
_FILL = 0.85  # under churn a file settles at about 1.1 times its live bytes
_SPARE_RECORDS = 2  # LMDB reuses a deleted record's pages only two commits later
_BOOKKEEPING_BYTES = 64 * _PAGE_BYTES  # meta pages, tree roots, the free list and the lock file
_INDEX_BYTES = 2 * MAX_HEAD_BYTES  # a record's share of both trees, whose pages are half full at worst

DATA_FILE = "data.mdb"
DRAFT_FILE = "shrinking"  # a copy that is to replace it
DELETE_RESERVE_BYTES = 24 * _PAGE_BYTES  # part of the bookkeeping: deleting needs pages too


def footprint_bytes(payload_bytes: int) -> int:
    """The room that a record takes, at most."""
    return -(-(payload_bytes + MAX_HEAD_BYTES) // _PAGE_BYTES) * _PAGE_BYTES + _INDEX_BYTES


@dataclass(frozen=True, slots=True)
class DiskLayout:
    environments: int
    file_bytes: int  # the limit of each environment's file
    capacity_bytes: int  # the records that each may hold

    @classmethod
    def plan(cls, budget_bytes: int, block_bytes: int, at_least: int = 1, folders: int = 1) -> "DiskLayout":
        """Every folder gets the same number of environments, and `at_least` so many."""
        record_bytes = footprint_bytes(block_bytes)
        count = folders * max(
            at_least, min(_MAX_ENVIRONMENTS, budget_bytes // folders // (_MIN_RECORDS_EACH * record_bytes))
        )
        share = budget_bytes // count
        capacity = int((share - _BOOKKEEPING_BYTES) * _FILL) - _SPARE_RECORDS * record_bytes
        file_bytes = max(share // _PAGE_BYTES - 4, 0) * _PAGE_BYTES
        return cls(count, file_bytes, max(capacity, 0))

    def blocks(self, block_bytes: int) -> int:
        """How many blocks fit if none compresses."""
        return self.environments * (self.capacity_bytes // footprint_bytes(block_bytes))


def environments_in(folders: Sequence[Path]) -> int:
    """The most in one folder. A lower budget keeps them all, so that blocks go by their worth and not by their file."""
    paths = (path for folder in folders for path in folder.glob("env-[0-9]"))
    return 1 + max((int(path.name.removeprefix("env-")) for path in paths), default=0)


def data_files(folder: Path) -> list[os.stat_result]:
    files = []
    with contextlib.suppress(OSError):  # the disk process reports a folder that it cannot use
        for path in folder.glob(f"env-[0-9]/{DATA_FILE}"):
            with contextlib.suppress(OSError):
                files.append(path.stat())
    return files


def environment_folders(folders: Sequence[Path], layout: DiskLayout) -> list[Path]:
    return [folder / f"env-{number}" for number in range(layout.environments // len(folders)) for folder in folders]


def budget_for(blocks: int, block_bytes: int, at_least: int = 1, folders: int = 1) -> int:
    """A budget in which this many blocks fit."""
    record_bytes = footprint_bytes(block_bytes)
    budget = blocks * record_bytes
    while DiskLayout.plan(budget, block_bytes, at_least, folders).blocks(block_bytes) < blocks:
        budget += max(record_bytes, budget // 100)
    return budget


def share_holding(file_bytes: int, block_bytes: int) -> int:
    """An environment's part of a budget in which whatever a file of this size holds fits, compressed or not."""
    payload_bytes = max(block_bytes // 2, 1)
    records_bytes = file_bytes * (payload_bytes + MAX_HEAD_BYTES + _PAGE_BYTES + _INDEX_BYTES) // payload_bytes
    return int((records_bytes + _SPARE_RECORDS * footprint_bytes(block_bytes)) / _FILL) + _BOOKKEEPING_BYTES + 2


def budget_keeping(share_bytes: int, budget_bytes: int, block_bytes: int, at_least: int = 1, folders: int = 1) -> int:
    """This budget, or the next at which each environment has that share. A larger budget may have more of them."""
    while budget_bytes < share_bytes * (
        count := DiskLayout.plan(budget_bytes, block_bytes, at_least, folders).environments
    ):
        budget_bytes = share_bytes * count
    return budget_bytes
