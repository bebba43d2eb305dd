"""What a worker with any engine must do with the sampling options, over its own gRPC service."""

import json
from collections import Counter

import grpc
import pytest
import torch
from llguidance import LLMatcher

from kvtier.core.sampling import Sampling
from kvtier.runtime.wire_sampling import options_of
from kvtier.v1.inference_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from tests import tiny

TOKENIZER = tiny.byte_tokenizer()
BOS = 256
PROMPT = tiny.random_tokens(70, seed=41)
_FAVOURED = ((5, 8.0), (6, 8.0), (PROMPT[0], 8.0))  # so that an answer repeats itself, and penalties matter
OPTIONS = [
    {"presence_penalty": 2.0, "logit_bias": _FAVOURED},
    {"frequency_penalty": 0.9, "logit_bias": _FAVOURED},
    {"repetition_penalty": 3.0},
    {"presence_penalty": -1.0, "frequency_penalty": 1.5, "repetition_penalty": 1.2, "logit_bias": _FAVOURED},
    {"min_tokens": 8, "logit_bias": ((tiny.EOS, 100.0),)},
    {"min_tokens": 7, "logit_bias": ((9, 100.0),), "stop_token_ids": (8, 9), "ignore_eos": True},
]


def plain_answer(folder, prompt, sampling):
    """The greedy answer by the options' definitions, from transformers' logits."""
    answer, ends = [], {*sampling.stop_token_ids, tiny.EOS}
    while len(answer) < sampling.max_tokens:
        logits = tiny.plain_logits(folder, prompt + answer)[-1].tolist()
        for token, bias in sampling.logit_bias:
            logits[token] += bias
        for token in {*prompt, *answer}:
            logits[token] *= sampling.repetition_penalty ** (-1 if logits[token] > 0 else 1)
        for token, count in Counter(answer).items():
            logits[token] -= sampling.presence_penalty + count * sampling.frequency_penalty
        candidates = [token for token in range(len(logits)) if token not in ends or len(answer) >= sampling.min_tokens]
        answer.append(max(candidates, key=logits.__getitem__))
        if answer[-1] in sampling.stop_token_ids or (answer[-1] == tiny.EOS and not sampling.ignore_eos):
            break
    return answer


def assert_scores(found, logits, prompt, top, tolerance=1e-4):
    wanted = logits[:-1].log_softmax(-1)
    own = wanted.gather(1, torch.tensor(prompt[1:], dtype=torch.int64)[:, None])[:, 0]
    assert [token.logprob for token in found] == pytest.approx(own.tolist(), abs=tolerance)
    for token, row in zip(found, wanted, strict=True):
        assert [other.logprob for other in token.top] == pytest.approx(row.topk(top).values.tolist(), abs=tolerance)
        assert all(abs(other.logprob - row[other.token_id]) < tolerance for other in token.top)


def ask(worker, sampling, answered=(), grammar=""):
    """The tokens after `answered`, and why they ended."""
    fields = {name: getattr(sampling, name) for name in ("temperature", "top_p", "seed", "ignore_eos")}
    fields |= {"max_tokens": sampling.max_tokens - len(answered), "answered_tokens": len(answered)}
    responses = list(worker.start([*PROMPT, *answered], sampling=options_of(sampling), grammar=grammar, **fields))
    return [response.token_id for response in responses], responses[-1].finish_reason


def options_follow_their_definitions_also_in_a_resumed_answer(worker, folder):
    for options in OPTIONS:
        sampling = Sampling(14, **options)
        whole = plain_answer(folder, PROMPT, sampling)
        reason = FINISH_REASON_STOP if len(whole) < 14 else FINISH_REASON_LENGTH
        assert ask(worker, sampling) == (whole, reason), options
        assert ask(worker, sampling, whole[:5]) == (whole[5:], reason), options


def a_top_p_of_0_or_a_min_p_of_1_keeps_the_likeliest_token(worker, folder):
    for options in ({"top_p": 0.0}, {"min_p": 1.0}):
        assert ask(worker, Sampling(6, 2.0, ignore_eos=True, **options))[0] == tiny.plain_greedy(folder, PROMPT, 6)


def a_cached_prompt_is_scored_as_transformers_scores_it(worker, folder):
    worker.ask(PROMPT)
    assert worker.ask(PROMPT)[1].cached_tokens
    longest = tiny.random_tokens(min(tiny.CONTEXT_TOKENS, worker.hello.device_tokens) - 2, seed=42)
    for prompt, top in ((PROMPT, 3), (longest, 0), ([7], 1)):
        first, second = worker.start(prompt, max_tokens=2, logprobs=top, prompt_logprobs=True)
        assert_scores(first.prompt_logprobs, tiny.plain_logits(folder, prompt), prompt, top, 1e-2)
        assert (first.cache.cached_tokens, first.cache.miss_reason, len(second.prompt_logprobs)) == (0, "", 0)


def grammars_name_tokens_and_end_with_stop_tokens(worker, _folder):
    def answer(lark, **options):
        tokens, reason = ask(worker, Sampling(40, **options), grammar=LLMatcher.grammar_from_lark(lark))
        assert reason == FINISH_REASON_STOP
        return tokens

    def ids(text):
        return [TOKENIZER.token_to_id(char) for char in text]

    eager = ((BOS, 100.0), (tiny.EOS, 50.0))
    first, *call, last = answer('start: /(?s:.*)/ <[256]> %json {"enum": ["<s>"]}', logit_bias=eager)
    assert (first, json.loads(TOKENIZER.decode(call)), last) == (BOS, "<s>", tiny.EOS)
    assert answer('start: "a" <[257]>') == [*ids("a"), tiny.EOS]
    assert answer('start: "ab"', stop_token_ids=(BOS,), logit_bias=eager) == [*ids("ab"), BOS]
    assert answer('start: "a"+', min_tokens=3, logit_bias=eager) == [*ids("aaa"), tiny.EOS]
    assert answer('start: "a"', min_tokens=3) == [*ids("a"), tiny.EOS]
    for lark, stops in (("start: <[9999]>", ()), ('start: "ab"', tuple(ids("b")))):
        with pytest.raises(grpc.RpcError, match=r"(?s)INVALID_ARGUMENT.*grammar"):
            answer(lark, stop_token_ids=stops)


def bad_options_are_refused_by_name(worker, _folder):
    for options in ({"logit_bias": ((258, 1.0),)}, {"stop_token_ids": (258,)}, {"min_tokens": 10}, {"min_p": 2.0}):
        with pytest.raises(grpc.RpcError, match=rf"(?s)INVALID_ARGUMENT.*{next(iter(options))}"):
            ask(worker, Sampling(9, **options))


ALL = [
    options_follow_their_definitions_also_in_a_resumed_answer,
    a_top_p_of_0_or_a_min_p_of_1_keeps_the_likeliest_token,
    a_cached_prompt_is_scored_as_transformers_scores_it,
    grammars_name_tokens_and_end_with_stop_tokens,
    bad_options_are_refused_by_name,
]
