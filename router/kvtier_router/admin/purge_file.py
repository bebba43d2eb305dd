"""Keeps a router's copy of the purge log in its data folder. Routers that share the folder share the file."""

import asyncio
import logging
import os
from pathlib import Path

import msgspec

from kvtier.core.errors import SetupError
from kvtier.core.purge_log import PurgeLog, PurgeNews
from kvtier.runtime.datadir import locked_beside, write_whole
from kvtier.runtime.notifier import Notifier
from kvtier_router.fleet.purge_keeper import PurgeKeeper

log = logging.getLogger(__name__)

PURGES_FILE = "router-purges.json"
_LOCK_S = 5.0
_RETRY_S = 10.0


def read_purges(path: Path) -> PurgeNews:
    try:
        return msgspec.json.decode(path.read_bytes(), type=PurgeNews)
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        if not os.access(path, os.F_OK):  # a router needs no data folder
            return PurgeNews()
        raise SetupError(f"cannot read {path}: {error}; delete it, then run `kvtier admin purge --all`") from None


class PurgeFile:
    """Without a writable folder it keeps nothing, and the workers' copies are the only lasting ones."""

    def __init__(self, path: Path, keeper: PurgeKeeper) -> None:
        self._path, self._keeper = path, keeper
        self._tried_position = self._saved_position = 0
        self._changed = Notifier()
        keeper.on_learned.append(lambda _: self._changed.notify())

    async def saved(self, timeout_s: float) -> bool:
        position = self._keeper.log.position
        await self._changed.until(lambda: self._tried_position >= position, timeout_s)
        return self._saved_position >= position

    async def keep(self) -> None:
        """Until cancelled."""
        purges = self._keeper.log
        while True:
            failed = self._saved_position < self._tried_position
            await self._changed.until(lambda: purges.position > self._tried_position, _RETRY_S if failed else None)
            position = purges.position
            if await asyncio.to_thread(self._write, purges.since(0)):
                self._saved_position = position
            self._tried_position = position
            self._changed.notify()

    def _write(self, news: PurgeNews) -> bool:
        if not os.access(self._path.parent, os.W_OK):
            return False
        try:
            with locked_beside(self._path, SetupError("another router holds its lock"), _LOCK_S):
                whole = PurgeLog()
                whole.merge(read_purges(self._path))
                before = whole.digest
                whole.merge(news)
                if whole.digest != before:
                    write_whole(self._path, msgspec.json.encode(whole.since(0)))
        except (OSError, SetupError) as error:
            log.error("cannot record purges in %s: %s", self._path, error)
            return False
        return True
