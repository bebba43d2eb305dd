"""Requests with shared prefixes, each token checked against transformers."""

import contextlib
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests import tiny
from tests.faults.worker import BLOCK

ANSWER_TOKENS = 4
DOCUMENTS = 6
_CLIENTS = 2
_TOLERANCE = 1e-3  # on log-probabilities; float32 rounding stays below a tenth of it


class Traffic:
    """Together the documents outgrow the device and host pools, so a round of them needs the disk."""

    def __init__(self, model):
        head = tiny.random_tokens(2 * BLOCK, 0)
        documents = [head + tiny.random_tokens(10 * BLOCK, 1 + index) for index in range(DOCUMENTS)]
        self.prompts = [
            document[: blocks * BLOCK] + tiny.random_tokens(5, blocks)
            for blocks in (12, 9, 4)
            for document in documents
        ]
        self._expected = [self._expect(model, prompt) for prompt in self.prompts]
        self._counting = threading.Lock()
        self.tally = Counter()

    @staticmethod
    def _expect(model, prompt):
        tokens = tiny.plain_greedy(model, prompt, ANSWER_TOKENS)
        rows = tiny.plain_logits(model, prompt + tokens)[len(prompt) - 1 : -1].log_softmax(-1).tolist()
        return list(zip(tokens, rows, strict=True))

    def ask(self, worker, index, cache_salt=""):
        """The answer's cache report. Tokens are checked as they come, so an answer that breaks off counts too."""
        responses, reports = worker.generate(self.prompts[index], ANSWER_TOKENS, cache_salt), []
        for response, (token_id, row) in zip(responses, self._expected[index], strict=True):
            reports.append(response.cache)
            top = {item.token_id: item.logprob for item in response.logprobs.top}
            assert response.token_id == token_id, f"a wrong token after {reports[0]}"
            assert top and top == pytest.approx({key: row[key] for key in top}, abs=_TOLERANCE), reports[0]
        with self._counting:
            self.tally.update(["right answers", *(["disk hits"] if reports[0].by_tier.disk else [])])
            self.tally.update([reports[0].miss_reason] if reports[0].miss_reason else [])
        return reports[0]

    def ask_every_document(self, worker):
        return [self.ask(worker, index) for index in range(DOCUMENTS)]

    @contextlib.contextmanager
    def flowing(self, worker, rng):
        """Yields an event to set before killing the worker. Until then, no request may fail."""
        doomed, over = threading.Event(), threading.Event()

        def client(own_rng):
            while not over.wait(own_rng.uniform(0, 0.05)):
                new_salt = own_rng.random() < 0.15  # keeps writes and evictions going
                try:
                    self.ask(worker, own_rng.randrange(len(self.prompts)), str(own_rng.random()) if new_salt else "")
                except grpc.RpcError as error:
                    if not doomed.is_set() or error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                        raise
                    return

        with ThreadPoolExecutor(_CLIENTS) as pool:
            clients = [pool.submit(client, random.Random(rng.random())) for _ in range(_CLIENTS)]
            try:
                yield doomed
            finally:
                over.set()
            for future in clients:
                future.result()
