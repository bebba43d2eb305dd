"""A benchmark's own cluster: one worker behind a router, on a data folder that is deleted afterwards."""

import contextlib
import os
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvtier.runtime.datadir import read_secret
from kvtier_tools.cluster import LocalCluster
from kvtier_tools.scratch import settings_in, show_problems, tuning

BLOCK_SIZE = 32
_WRITE_BEHIND_S = 0.5
_SPINNING_S = 1.5  # vLLM keeps a core busy for a second after a request


@dataclass(frozen=True)
class Local:
    model: str
    dtype: str
    parent: Path | None  # of the data folder

    def describe(self) -> dict[str, str]:
        return {"model": self.model, "dtype": self.dtype} | tuning()

    @contextlib.contextmanager
    def site(self) -> Iterator["Site"]:
        with tempfile.TemporaryDirectory(prefix="kvtier-", dir=self.parent) as folder:
            yield Site(self, Path(folder))


@dataclass(frozen=True)
class Site:
    """A data folder. Clusters that run on it one after the other share its disk tier."""

    local: Local
    folder: Path

    def cluster(self, **settings: Any) -> LocalCluster:
        fixed = {"model": self.local.model, "dtype": self.local.dtype, "block_size": BLOCK_SIZE}
        return LocalCluster(settings_in(self.folder, **fixed, **settings), show_problems)

    def worker_token(self) -> str:
        return read_secret(settings_in(self.folder).worker_token_path())

    def drop_from_page_cache(self) -> None:
        """Pages that a running worker has mapped stay."""
        if hasattr(os, "posix_fadvise"):
            for path in self.folder.rglob("data.mdb"):
                with path.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def budgets(**blocks: int) -> dict[str, str]:
    """The settings for so many blocks on `device`, `host` and `disk`."""
    return {f"{tier}_cache": f"{count * BLOCK_SIZE}tokens" for tier, count in blocks.items()}


def settle(servers: int = 1) -> None:
    """Keep a request's write-behind out of the next measurement, which may be a baseline's."""
    time.sleep(_WRITE_BEHIND_S if servers == 1 else _SPINNING_S)
