"""The engine's ends of the sockets to the mask processes. Nothing here waits for their work."""

import contextlib
import logging
import os
import socket
import subprocess
import tempfile
import weakref
from collections.abc import Callable

import msgspec

from kvtier.runtime.children import module_command
from kvtier.runtime.framing import PREFIX_BYTES, body_bytes, frame
from kvtier.runtime.killable import ONE_THREAD
from kvtier_workers.grammars import messages as g

log = logging.getLogger(__name__)

_READ_BYTES = 1 << 18
_EXIT_S = 0.1  # from when a dying process closes its sockets until it has a status
_DECODER = msgspec.msgpack.Decoder(list[g.Reply])


class MaskLink:
    def __init__(self, ours: socket.socket) -> None:
        ours.setblocking(False)
        self.socket = ours
        self.close = weakref.finalize(self, ours.close)
        self.is_broken = False
        self.outbox: list[g.Ask | g.Close] = []
        self._unsent = bytearray()
        self._unread = bytearray()

    def exchange(self) -> list[g.Reply]:
        """Send what the socket takes, and return what has arrived."""
        if self.outbox:
            self._unsent += frame(self.outbox)
            self.outbox.clear()
        try:
            while self._unsent:
                del self._unsent[: self.socket.send(self._unsent)]
        except OSError:  # it is full, or the read will tell
            pass
        try:
            while data := self.socket.recv(_READ_BYTES):
                self._unread += data
            self.is_broken = True
        except OSError as error:
            self.is_broken = not isinstance(error, BlockingIOError)
        replies, unread = [], self._unread
        while len(unread) >= PREFIX_BYTES and len(unread) >= (end := PREFIX_BYTES + body_bytes(unread)):
            replies += _DECODER.decode(unread[PREFIX_BYTES:end])
            del unread[:end]
        return replies


class ForkServer:
    """It starts with the first grammar, and again if it has died."""

    def __init__(self, tokenizer_json: Callable[[], str], vocab_size: int, memory_bytes: int) -> None:
        self.memory_bytes = memory_bytes  # for all of its processes together
        self._tokenizer_json = tokenizer_json
        self._vocab_size = vocab_size
        self._socket: socket.socket | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self.close: Callable[[], object] = lambda: None

    @property
    def pid(self) -> int:
        return self._process.pid if self._process else 0

    def exit_status(self) -> int | None:
        """None if it runs."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(_EXIT_S) if self._process else None
        return None

    def fork(self) -> MaskLink:
        """Raises OSError, or if the failure comes later, the link breaks."""
        ours, theirs = socket.socketpair()
        with theirs:
            link = MaskLink(ours)
            if self._socket:
                try:
                    socket.send_fds(self._socket, [b"."], [theirs.fileno()])
                    return link
                except OSError as error:
                    log.warning("restarting the grammars' fork server: %s; exit status %s", error, self.exit_status())
                    self.close()
                    self._socket = self._process = None
            self._socket = self._start()
            socket.send_fds(self._socket, [b"."], [theirs.fileno()])
        return link

    def _start(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with contextlib.ExitStack() as on_failure, theirs:
            on_failure.enter_context(ours)
            self._process = self._spawn(theirs)
            on_failure.pop_all()
        ours.setblocking(False)
        self.close = weakref.finalize(self, _end, self._process, ours)
        return ours

    def _spawn(self, theirs: socket.socket) -> subprocess.Popen[bytes]:
        with tempfile.TemporaryFile() as tokenizer:
            tokenizer.write(self._tokenizer_json().encode())
            tokenizer.seek(0)
            arguments = theirs.fileno(), self._vocab_size, g.CPU_S, self.memory_bytes
            return subprocess.Popen(
                module_command("kvtier_workers.grammars.process", *arguments),
                stdin=tokenizer,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # a crash's message may quote an answer
                pass_fds=[theirs.fileno()],
                env=os.environ | ONE_THREAD,
            )


def _end(process: subprocess.Popen[bytes], ours: socket.socket) -> None:
    ours.close()
    process.kill()
    process.wait()
