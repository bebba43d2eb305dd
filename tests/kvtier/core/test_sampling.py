import math

import pytest
from llguidance import LLMatcher

from kvtier.core.named_tokens import named_token_ids, token_names
from kvtier.core.sampling import Sampling
from kvtier.runtime.wire_sampling import options_of, with_options
from kvtier.v1.inference_pb2 import SamplingOptions

OPTIONS = {
    "presence_penalty": -2.0,
    "frequency_penalty": 2.0,
    "repetition_penalty": 0.5,
    "min_p": 1.0,
    "min_tokens": 9,
    "logit_bias": ((0, -100.0), (7, 100.0)),
    "stop_token_ids": (3, 0),
}


@pytest.mark.parametrize("name", SamplingOptions.DESCRIPTOR.fields_by_name)
def test_each_option_crosses_the_wire(name):
    plain, sampling = Sampling(9, top_p=0.0), Sampling(9, top_p=0.0, **{name: OPTIONS[name]})
    assert sampling.problem() is None and options_of(plain) is None
    assert with_options(plain, options_of(sampling)) == sampling
    assert with_options(plain, SamplingOptions(min_p=0.5)).repetition_penalty == 1


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("top_p", -0.1),
        ("min_p", math.nan),
        ("presence_penalty", 2.1),
        ("frequency_penalty", -math.inf),
        ("repetition_penalty", 0.0),
        ("min_tokens", -1),
        ("min_tokens", 10),
        ("logit_bias", ((1, math.nan),)),
        ("logit_bias", tuple((token, 1.0) for token in range(1025))),
        ("logit_bias", ((-1, 1.0),)),
        ("stop_token_ids", tuple(range(65))),
        ("stop_token_ids", (0, 2000)),
        ("prompt_logprobs", True),
    ],
)
def test_a_bad_value_is_refused_by_name(name, value):
    sampling = Sampling(9, **{name: value})
    assert name in (sampling.problem() or sampling.fit_problem(2000, 1))


def test_min_tokens_counts_the_answer_so_far_and_a_prompts_logprobs_are_bounded():
    assert Sampling(2, min_tokens=9).problem(answered_tokens=7) is None
    sampling = Sampling(1, logprobs=7, prompt_logprobs=True)
    assert sampling.fit_problem(9, 131_072) is None and "limit is 1048576" in sampling.fit_problem(9, 131_073)


def test_only_a_token_outside_strings_patterns_and_comments_is_named():
    text = r'start: "\"<[1]>" /\/<[2]>"/ %json {"const": "<[3]>/"} // <[4]>'
    assert not token_names(text) and not token_names(LLMatcher.grammar_from_json_schema({"const": "<[1]>"}))
    grammar = LLMatcher.grammar_from_lark(text + "\nmore: <[5]> <[7-8,10-999]> <|end|> <[^1]>")
    assert named_token_ids(grammar, {"<|end|>": 0}, vocab_size=12) == {0, 5, 7, 8, 10, 11}
