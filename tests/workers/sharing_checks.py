"""What a real worker owes each tenant, with either engine. `worker` must run two requests at once."""

import grpc
import psutil
import pytest
from llguidance import LLMatcher

from tests import tiny

ENDLESS = LLMatcher.grammar_from_json_schema({"type": "integer", "multipleOf": 100000007})
LETTERS = {"grammar": "start: /[a-f]{300}/", "ignore_eos": False, "max_tokens": 301}
PROMPT = tiny.random_tokens(20, seed=5)


def tokens_of(stream):
    return [response.token_id for response in stream]


def a_quiet_tenant_passes_a_flood_whose_answers_stay_the_same(worker):
    sampled = {"max_tokens": 300, "temperature": 1.0, "seed": 7, "tenant": "noisy"}
    alone = tokens_of(worker.start(PROMPT, **sampled))
    flood = [worker.start(PROMPT, **sampled) for _ in range(4)]
    first = next(flood[0]).token_id
    tokens, report = worker.ask(PROMPT[1:], tenant="quiet")
    answers = [[first, *tokens_of(flood[0])], *map(list, flood[1:])]
    assert len(tokens) == 5 and report.queue_ms < answers[-1][0].cache.queue_ms
    assert [answers[0], *map(tokens_of, answers[1:])] == [alone] * 4


def an_endless_grammar_is_refused_and_a_stopped_one_holds_up_nobody(worker, pid):
    alone = tokens_of(worker.start(PROMPT, tenant="slow", **LETTERS))
    slow = worker.start(PROMPT, tenant="slow", **LETTERS)
    first = next(slow).token_id
    family = psutil.Process(pid).children(recursive=True)
    (process,) = [p for p in family if "kvtier_workers.grammars.process" in p.cmdline() and not p.children()]
    process.suspend()
    try:
        endless = worker.start(PROMPT, tenant="noisy", grammar=ENDLESS)
        assert tokens_of(worker.start(PROMPT, tenant="quiet", **LETTERS)) == alone
    finally:
        process.resume()
    assert [first, *tokens_of(slow)] == alone
    with pytest.raises(grpc.RpcError, match=r"(?s)INVALID_ARGUMENT.*compiling it takes more than 4 s"):
        next(endless)
