"""Work that cannot be interrupted, such as compiling a grammar, in a child process that can be killed.

The deadline counts the child's CPU time, so a busy machine blames no input. The kernel enforces it, also if the parent
has died. Arguments and results travel as msgpack, and are checked against the function's type hints.
"""

import contextlib
import ctypes
import functools
import importlib
import inspect
import os
import resource
import signal
import socket
import subprocess
import sys
import time
import typing
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from kvtier.core.units import MIB
from kvtier.runtime.children import module_command
from kvtier.runtime.framing import PREFIX_BYTES, body_bytes, frame

_Result = TypeVar("_Result")
_POLL_S = 0.02
_SETUP_CPU_S = 60.0
_WALL_PER_CPU = 30  # a child that gets less of a core than this is taken for hung
ONE_THREAD = {"MALLOC_ARENA_MAX": "1", "OPENBLAS_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"}


class OverLimit(Exception):
    """The call took too much time or memory. The message completes "it ...", and names the limit."""


class Abandoned(Exception):
    """The caller no longer wanted the result."""


class ChildFailed(Exception):
    """The child could not start, hung, was killed from outside, or raised something other than ValueError."""


class _Call(msgspec.Struct, array_like=True):
    module: str
    function: str
    arguments: msgspec.Raw
    cpu_s: float
    memory_bytes: int | None  # None for the setup, whose memory is not counted


class _Reply(msgspec.Struct, array_like=True):
    kind: Literal["result", "invalid", "memory", "failed"]
    value: msgspec.Raw


class KillableProcess:
    """Calls functions in one child, which starts at the first call and again after it was killed.

    `call` blocks, and is for one thread at a time. Each new child first runs `setup(*arguments)`, which can leave
    state in its module. A call may use `memory_bytes` more than the child had then, unless it names another cap.
    """

    def __init__(self, memory_bytes: int, setup: Callable[..., None] | None = None, *arguments: object) -> None:
        self._memory_bytes = memory_bytes
        self._setup = setup
        self._setup_arguments = arguments
        self._child: _Child | None = None

    @property
    def is_running(self) -> bool:
        return self._child is not None and self._child.is_usable()

    def start(self) -> None:
        """Spares the next call the wait."""
        if not self.is_running:
            self.close()
            child = _Child()
            try:
                if self._setup:
                    child.call(self._setup, self._setup_arguments, _SETUP_CPU_S, None, bool)
            except (OverLimit, ValueError) as error:
                child.end()
                raise ChildFailed(f"its setup failed: {error}") from None
            self._child = child

    def call(
        self,
        function: Callable[..., _Result],
        *arguments: object,
        cpu_s: float,
        memory_bytes: int | None = None,
        abandoned: Callable[[], bool] = bool,
    ) -> _Result:
        """`function` is a module's own, with type hints. A ValueError that it raises is raised here.

        `abandoned` is asked while the call runs. Once it says yes, the child is killed.
        """
        self.start()
        assert self._child
        result: _Result = self._child.call(function, arguments, cpu_s, memory_bytes or self._memory_bytes, abandoned)
        return result

    def close(self) -> None:
        if self._child:
            self._child.end()
            self._child = None


class _Child:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            try:
                self._process = subprocess.Popen(
                    module_command(__name__, theirs.fileno()),
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,  # a crash's message may quote a prompt
                    pass_fds=[theirs.fileno()],
                    env=os.environ | ONE_THREAD,
                )
            except OSError as error:
                self._socket.close()
                raise ChildFailed(f"it could not be started: {error}") from None
        self._owner = os.getpid()
        self.end = weakref.finalize(self, _end, self._process, self._socket, self._owner)

    def is_usable(self) -> bool:
        """A forked process must not talk to its parent's child."""
        return self._owner == os.getpid() and self._process.poll() is None

    def call(
        self,
        function: Callable[..., Any],
        arguments: tuple[object, ...],
        cpu_s: float,
        memory_bytes: int | None,
        abandoned: Callable[[], bool],
    ) -> Any:
        request = frame(_Call(function.__module__, function.__name__, _raw(arguments), cpu_s, memory_bytes))
        too_slow = OverLimit(f"takes more than {cpu_s:g} s")
        too_large = OverLimit(f"needs more than {(memory_bytes or 0) // MIB} MiB of memory")
        deadline = time.monotonic() + _WALL_PER_CPU * max(cpu_s, 1)

        def still_waiting() -> None:
            if abandoned():
                raise Abandoned
            if time.monotonic() > deadline:
                raise ChildFailed("it hung, or the machine is too busy")

        try:
            self._socket.settimeout(deadline - time.monotonic())
            self._socket.sendall(request)
            del request
            self._socket.settimeout(_POLL_S)
            reply = msgspec.msgpack.decode(_receive(self._socket, still_waiting), type=_Reply)
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            self.end()
            if (status := self._process.returncode) == -signal.SIGPROF:
                raise too_slow from None
            if status in (-signal.SIGABRT, -signal.SIGSEGV):  # how native code runs out of heap, and of stack
                raise too_large from None
            raise ChildFailed(f"it ended with status {status}") from None
        except BaseException:
            self.end()
            raise
        if reply.kind == "result":
            return msgspec.msgpack.decode(reply.value, type=_hints(function)[1])
        message = msgspec.msgpack.decode(reply.value)
        if reply.kind == "invalid":
            raise ValueError(message)
        self.end()
        raise too_large if reply.kind == "memory" else ChildFailed(f"it raised {message}")


def _end(process: subprocess.Popen[bytes], link: socket.socket, owner: int) -> None:
    link.close()
    if owner == os.getpid():
        process.kill()
        process.wait()


def _raw(value: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.msgpack.encode(value))


def _receive(link: socket.socket, still_waiting: Callable[[], object]) -> bytearray:
    def read(size: int) -> bytearray:
        data, filled = bytearray(size), 0
        while filled < size:
            try:
                if not (count := link.recv_into(memoryview(data)[filled:])):
                    raise EOFError
                filled += count
            except TimeoutError:
                still_waiting()
        return data

    return read(body_bytes(read(PREFIX_BYTES)))


@functools.cache
def _hints(function: Callable[..., Any]) -> tuple[Any, Any]:
    """The types of its arguments, as one tuple, and of its result."""
    hints = typing.get_type_hints(function)
    arguments = tuple(hints[name] for name in inspect.signature(function).parameters)
    return tuple.__class_getitem__(arguments), hints["return"]


@functools.cache
def _bytes_at_first_call() -> int:
    return int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()


def limit_memory(extra_bytes: int | None) -> None:
    with contextlib.suppress(OSError, ValueError):  # only Linux has the file, and enforces the limit
        _, most = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(
            resource.RLIMIT_AS, (most if extra_bytes is None else _bytes_at_first_call() + extra_bytes, most)
        )


def _run(call: _Call) -> bytes:
    try:
        function = getattr(importlib.import_module(call.module), call.function)
        if call.memory_bytes is not None:
            limit_memory(call.memory_bytes)
        signal.setitimer(signal.ITIMER_PROF, call.cpu_s)  # the signal has no handler, so it kills
        return frame(
            _Reply("result", _raw(function(*msgspec.msgpack.decode(call.arguments, type=_hints(function)[0]))))
        )
    except ValueError as error:
        return frame(_Reply("invalid", _raw(str(error).encode(errors="replace").decode())))
    except MemoryError:
        return frame(_Reply("memory", _raw("")))
    except BaseException as error:  # a panic in Rust is no Exception
        return frame(_Reply("failed", _raw(f"{type(error).__name__} in {call.module}.{call.function}")))
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def prepare_child() -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):  # sent to a whole group; a parent that drains still needs its child
        signal.signal(stop, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _serve(link: socket.socket) -> None:
    prepare_child()
    trim = getattr(ctypes.CDLL(None), "malloc_trim", bool)  # glibc keeps what a call has freed
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            link.sendall(_run(msgspec.msgpack.decode(_receive(link, bool), type=_Call)))
            limit_memory(None)
            trim(0)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
