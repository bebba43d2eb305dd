"""`python -m kvtier_workers.grammars.process SOCKET_FD VOCAB_SIZE CPU_S BYTES < tokenizer.json` forks mask processes.

It reads the tokenizer once, so a tenant's process starts in milliseconds. Each process ends when its socket closes, or
when an ask has used up its CPU time. The kernel enforces that, so none outlives the engine for longer.
"""

import contextlib
import functools
import gc
import os
import signal
import socket
import sys
from collections.abc import Callable

import numpy as np

from kvtier.runtime.killable import limit_memory, prepare_child
from kvtier.runtime.link import Link
from kvtier_workers.bridge.grammar import Flags, Grammar, GrammarError, Grammars
from kvtier_workers.grammars.memory import die_first
from kvtier_workers.grammars.messages import Ask, Began, Close, Masks, Refused

_KEPT_GRAMMARS = 8  # an agent sends the same tools with every request


class _MaskProcess:
    def __init__(self, link: Link, grammars: Grammars, cpu_s: float) -> None:
        self._link = link
        self._cpu_s = cpu_s
        self._compile: Callable[..., Grammar] = functools.lru_cache(_KEPT_GRAMMARS)(grammars.compile)
        self._answers: dict[int, Grammar] = {}
        self._under_way: dict[int, Ask] = {}  # a step may wait for these, so they go first
        self._new: dict[int, Ask] = {}

    def serve(self) -> None:
        replies: list[Masks | Refused] = []
        while True:
            if not self._under_way:
                self._receive(0.0 if replies or self._new else None)
            if not (asks := self._under_way or self._new):
                self._link.send(*replies)
                replies = []
                continue
            ask = asks.pop(next(iter(asks)))
            self._link.send(*replies, Began(ask.answer_id, os.getpid()))
            signal.setitimer(signal.ITIMER_PROF, self._cpu_s)  # the signal has no handler, so it kills
            replies = [self._answer(ask)]
            signal.setitimer(signal.ITIMER_PROF, 0)

    def _receive(self, timeout_s: float | None) -> None:
        for message in self._link.receive(timeout_s):
            if isinstance(message, Close):
                for table in (self._answers, self._under_way, self._new):
                    table.pop(message.answer_id, None)
            else:
                (self._under_way if message.tokens else self._new)[message.answer_id] = message

    def _answer(self, ask: Ask) -> Masks | Refused:
        try:
            if ask.grammar:
                self._answers[ask.answer_id] = self._compile(ask.grammar, ask.end_token_ids).copy()
            grammar = self._answers[ask.answer_id]
            for token in ask.tokens:
                grammar.consume(token)
            masks = _masks(grammar, ask)
        except GrammarError as error:
            return Refused(ask.answer_id, str(error))
        return Masks(ask.answer_id, [np.packbits(mask, bitorder="little").tobytes() for mask in masks])


def _masks(grammar: Grammar, ask: Ask) -> list[Flags]:
    masks = [grammar.allowed(may_end=ask.may_end)]
    for token in ask.draft[: grammar.count_valid(ask.draft)]:
        grammar.consume(token)
        try:
            masks.append(grammar.allowed())
        except GrammarError:  # the draft leads to a dead end, so it must not be accepted
            masks[-1][token] = False
            if not masks[-1].any():
                raise
            grammar.take_back(1)
            break
    grammar.take_back(len(masks) - 1)
    return masks


def _fork_for_each_socket(engine: socket.socket, grammars: Grammars, cpu_s: float, memory_bytes: int) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so the kernel reaps them
    while fds := socket.recv_fds(engine, 1, 1)[1]:
        if not os.fork():
            try:
                engine.close()
                limit_memory(memory_bytes)
                die_first()
                _MaskProcess(Link(fds[0], Ask | Close), grammars, cpu_s).serve()
            finally:
                os._exit(0)
        os.close(fds[0])


if __name__ == "__main__":
    prepare_child()
    _grammars = Grammars(sys.stdin.buffer.read().decode(), int(sys.argv[2]))
    _grammars.read_tokenizer()
    gc.freeze()  # a collection would copy every page that the processes share
    with contextlib.suppress(ConnectionError):
        _fork_for_each_socket(socket.socket(fileno=int(sys.argv[1])), _grammars, float(sys.argv[3]), int(sys.argv[4]))
