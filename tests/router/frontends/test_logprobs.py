"""Log-probabilities stay with their text, although a token can be less than a character, or no text at all."""

import msgspec
import pytest
from tokenizers import processors

from kvtier.core.keys import pack_tokens
from kvtier.v1 import inference_pb2 as pb
from kvtier_router.answers.delta import Choice, Delta
from kvtier_router.answers.plan import plan_answer
from kvtier_router.answers.reader import AnswerReader
from kvtier_router.frontends.readers import READERS
from kvtier_router.text.tokenizing import ModelTokenizer
from tests import tiny
from tests.router.answers.families import FAMILIES


def answer(route, body, tokenizer, prompt, tokens):
    exchange, packed, scored = READERS[route](body), pack_tokens(prompt), pb.TokenLogprobs(logprob=-1)
    (request,) = exchange.requests
    choice = Choice("m", tokenizer, packed, len(prompt), pb.CacheReport(), [scored] * (len(prompt) - 1))
    reader = AnswerReader(request, tokenizer, packed, plan_answer(request, tokenizer, packed))
    deltas = [Delta(choice, reader.add(token), token, scored, pb.FINISH_REASON_UNSPECIFIED) for token in tokens[:-1]]
    last = Delta(choice, reader.finish(tokens[-1], is_end_token=False), tokens[-1], scored, pb.FINISH_REASON_LENGTH)
    return msgspec.json.decode(msgspec.json.encode(exchange.answer.whole([*deltas, last])))


@pytest.mark.parametrize(
    ("as_ids", "text", "offsets"),
    [(False, "aébcéd", [0, 0, 1, 1, 2, 3, 4, 4, 4, 5]), (True, "<s>aébcéd", [0, 3, 4, 4, 5, 6, 7, 7, 7, 8])],
)
def test_an_offset_is_where_the_token_is_in_the_text(as_ids, text, offsets):
    vocabulary = tiny.byte_tokenizer()
    vocabulary.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    prompt, tokens = vocabulary.encode("aéb").ids, vocabulary.encode("c<s>éd").ids[1:]
    body = {"prompt": prompt if as_ids else "aéb", "echo": True, "logprobs": 0}
    (choice,) = answer("/v1/completions", body, ModelTokenizer(vocabulary.to_str(), "", {}), prompt, tokens)["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == (text, offsets)


def test_a_response_has_an_entry_for_each_token_of_its_text():
    family, text = FAMILIES["qwen3"], "a 猫 b!"
    body = {"input": "Hi", "top_logprobs": 1, "stop": [" bc"]}
    response = answer("/v1/responses", body, family.tokenizer, [1], family.ids(f"<think>é</think>{text}"))
    (part,) = response["output"][-1]["content"]
    assert (part["text"], len(part["logprobs"])) == (text, len(text.encode()))
