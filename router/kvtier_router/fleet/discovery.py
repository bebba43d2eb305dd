"""The addresses behind one DNS name, while look-ups work and while they fail."""

import asyncio
import logging
import socket
import time
from collections.abc import Container

from kvtier.core.errors import one_line
from kvtier.runtime.addresses import join_address, split_address

log = logging.getLogger(__name__)

OUTAGE_S = 60.0  # for this long, failed look-ups change nothing
_NO_ADDRESSES = (socket.EAI_NONAME, socket.EAI_NODATA)


class WorkerName:
    """After a longer outage only the workers that are in service stay, and none if DNS says that the name is gone."""

    def __init__(self, name: str) -> None:
        self._host, self._port = split_address(name)
        self._failing_since: float | None = None
        self.addresses: set[str] = set()

    async def look_up(self, in_service: Container[str]) -> None:
        try:
            found = await asyncio.to_thread(socket.getaddrinfo, self._host, self._port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            self._on_failure(error, in_service)
            return
        self._failing_since = None
        family = min(found)[0]  # only one, or a worker with both kinds of address would count twice
        self.addresses = {join_address(str(item[4][0]), self._port) for item in found if item[0] == family}

    def _on_failure(self, error: Exception, in_service: Container[str]) -> None:
        now = time.monotonic()
        if self._failing_since is None:
            self._failing_since = now
            log.warning("cannot look up the workers' name %s: %s", self._host, one_line(error))
        if now - self._failing_since >= OUTAGE_S:
            is_gone = isinstance(error, socket.gaierror) and error.errno in _NO_ADDRESSES
            self.addresses = {address for address in self.addresses if address in in_service and not is_gone}
