"""A bounded part of a log, from all over it. It is made of runs, so that a prompt has its neighbours."""

import heapq
import random

from kvtier.core.units import MIB
from kvtier_tools.lint.log.prompts import Prompt

SAMPLE_REQUESTS = 1000
SAMPLE_BYTES = 8 * MIB
_RUN_REQUESTS = 16
_RUN_BYTES = MIB // 2
_MAX_PROMPT_BYTES = SAMPLE_BYTES // 2


class LogSample:
    def __init__(self) -> None:
        self._random = random.Random(0)
        self._runs: list[tuple[float, int, list[Prompt]]] = []  # a heap, by a random number that each run drew
        self._run: list[Prompt] = []
        self._run_bytes = 0
        self._requests = 0
        self._size_bytes = 0
        self._partial = False

    def add(self, prompt: Prompt) -> None:
        if prompt.size_bytes > _MAX_PROMPT_BYTES:
            return
        self._run.append(prompt)
        self._run_bytes += prompt.size_bytes
        if len(self._run) < _RUN_REQUESTS and self._run_bytes < _RUN_BYTES:
            return
        heapq.heappush(self._runs, (self._random.random(), prompt.number, self._run))
        self._requests += len(self._run)
        self._size_bytes += self._run_bytes
        self._run, self._run_bytes = [], 0
        while self._requests > SAMPLE_REQUESTS or self._size_bytes > SAMPLE_BYTES:
            _, _, dropped = heapq.heappop(self._runs)
            self._partial = True
            self._requests -= len(dropped)
            self._size_bytes -= sum(each.size_bytes for each in dropped)

    def prompts(self) -> list[Prompt]:
        """The whole log keeps its order. A part of it comes with its runs shuffled, so that either half is typical."""
        runs = sorted(self._runs, key=lambda run: run[0] if self._partial else run[1])
        return [prompt for _, _, run in runs for prompt in run] + self._run
