"""From the transport's threads to the event loop.

Waking the loop for each block would take the GIL and a core from the transfer. So blocks that follow
each other closely are handed on together, and every other message at once.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable

from kvtier.store.peers.messages import FromPeers, PeerFetched

_GATHER_S = 0.004


class PeerInbox:
    def __init__(self, handle: Callable[[list[FromPeers]], None]) -> None:
        self._handle = handle
        self._loop = asyncio.get_running_loop()
        self._messages: deque[FromPeers] = deque()
        self._gathering = False

    def put(self, message: FromPeers) -> None:
        """Any thread may call this."""
        self._messages.append(message)
        if not (self._gathering and isinstance(message, PeerFetched) and not message.last):
            with contextlib.suppress(RuntimeError):  # the loop has ended
                self._loop.call_soon_threadsafe(self._empty)

    def _empty(self) -> None:
        if messages := [self._messages.popleft() for _ in range(len(self._messages))]:
            if not self._gathering and isinstance(messages[-1], PeerFetched):
                self._gathering = True
                self._loop.call_later(_GATHER_S, self._end_gathering)
            self._handle(messages)

    def _end_gathering(self) -> None:
        self._gathering = False  # first, so that a message put meanwhile is either seen below or wakes the loop
        self._empty()
