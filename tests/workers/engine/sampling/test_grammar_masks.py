import functools
import json
import time
from typing import Annotated, Literal

import pytest
from llguidance import LLMatcher
from pydantic import BaseModel, Field

from kvtier.core.blocks import Owner
from kvtier.core.keys import Key, pack_tokens
from kvtier.core.sampling import Sampling
from kvtier_router.text.grammars import json_grammar
from kvtier_workers.engine.sampling.grammar_masks import GrammarMasks
from kvtier_workers.engine.sequence import Sequence
from kvtier_workers.messages import CacheParams, Submit
from tests import tiny
from tests.workers.real_engine import RealEngine

TOKENIZER = tiny.byte_tokenizer()
masks_for = functools.lru_cache(1)(GrammarMasks)


class Pet(BaseModel, extra="forbid", strict=True):
    kind: Literal["cat", "dog"]
    name: Annotated[str, Field(max_length=5)]


class Person(BaseModel, extra="forbid", strict=True):
    age: Annotated[int, Field(ge=3, le=120)]
    code: Annotated[str, Field(pattern="^[A-Z]{2}[0-9]$")]
    pets: Annotated[list[Pet], Field(min_length=1, max_length=2)]


def text_of(answer):
    assert answer[-1] == tiny.EOS
    assert max(answer[:-1]) < 256
    return TOKENIZER.decode(answer)


def allowed_after(text, schema, eos=(tiny.EOS,), vocab_size=tiny.VOCAB_SIZE, tokenizer_json=None):
    submit = Submit(
        "r", pack_tokens([1]), Sampling(1), CacheParams(Key(bytes(32)), Owner("t", ""), 0), grammar=json_grammar(schema)
    )
    sequence = Sequence(submit, 8)
    for token in TOKENIZER.encode(text).ids:
        sequence.append(token)
    masks = masks_for(tokenizer_json or TOKENIZER.to_str(), vocab_size, frozenset(eos))
    masks.ask(sequence)
    while not (failed := masks.poll()) and sequence.awaits_mask:
        time.sleep(0.001)
    allowed = failed[0][1] if failed else masks.allowed({0: sequence}, for_others=False)[0]
    masks.forget(sequence)
    return allowed


def ids(flags):
    return flags.nonzero().flatten().tolist()


def test_answers_fit_their_schema_beside_free_requests_and_preemption_changes_none(tiny_model, tmp_path):
    grammar, answers = json_grammar(Person.model_json_schema()), []
    samplings = [Sampling(250), Sampling(250, 1.0, seed=1), Sampling(250, 2.0, 0.9, 5, seed=2), Sampling(250, 1e9)]
    for device_tokens in (2048, 200):
        rig = RealEngine(tiny_model, tmp_path, device_tokens)
        free = rig.submit([7] * 20, Sampling(40, ignore_eos=True))
        requests = [rig.submit(tiny.random_tokens(20, i), each, grammar=grammar) for i, each in enumerate(samplings)]
        rig.settle()
        assert bool(rig.engine.scheduler.preemptions) == (device_tokens == 200)
        assert rig.answers[free] == tiny.plain_greedy(tiny_model, [7] * 20, 40)
        assert {rig.ends[request] for request in requests} == {"stop"}
        answers.append([Person.model_validate_json(text_of(rig.answers[request])) for request in requests])
    assert answers[0] == answers[1]


@pytest.mark.parametrize(
    "grammar",
    [
        "{not a grammar",
        'start: "a" missing',
        LLMatcher.grammar_from_json_schema({"$ref": "#"}),
        "start: " + " | ".join(f"r{i}" for i in range(3000)) + "".join(f'\nr{i}: "a" "{i}"' for i in range(3000)),
    ],
    ids=["malformed", "undefined rule", "endless", "too complex"],
)
def test_a_bad_grammar_fails_only_its_own_request(tiny_model, tmp_path, grammar):
    rig = RealEngine(tiny_model, tmp_path)
    bad = rig.submit([1, 2], Sampling(20), grammar=grammar)
    free = rig.submit([3, 4], Sampling(10, ignore_eos=True))
    good = rig.submit([5, 6], Sampling(20), grammar=json_grammar({"type": "boolean"}))
    rig.settle()
    assert rig.ends[bad].bad_request
    assert rig.answers[free] == tiny.plain_greedy(tiny_model, [3, 4], 10)
    assert text_of(rig.answers[good]) in ("true", "false")


def test_fixed_text_that_reads_like_a_special_token_is_spelled_out(tiny_model, tmp_path):
    rig = RealEngine(tiny_model, tmp_path)
    request = rig.submit([1], Sampling(50), grammar=json_grammar({"const": "<s>é</s>"}))
    rig.settle()
    assert json.loads(text_of(rig.answers[request])) == "<s>é</s>"


def test_every_end_token_is_allowed_once_the_answer_is_valid_and_not_before():
    eos = (256, 257)
    assert max(ids(allowed_after('"a', {"type": "string"}, eos))) < 256
    assert ids(allowed_after('"a"', {"type": "string"}, eos)) == [256, 257]
    assert ids(allowed_after("1", {"type": "integer"}, eos)) == [*sorted(TOKENIZER.encode("0123456789").ids), 256, 257]


def test_a_sequence_that_goes_on_past_its_end_token_gets_no_more_text():
    assert ids(allowed_after("1</s>", {"type": "integer"})) == [tiny.EOS]


@pytest.mark.parametrize("vocab_size", [257, 300])
def test_the_models_vocabulary_may_differ_in_size_from_the_tokenizers(vocab_size):
    flags = allowed_after('"a', {"type": "string"}, [256], vocab_size)
    assert len(flags) == vocab_size
    assert max(ids(flags)) < 256


def test_a_model_without_an_end_token_or_a_usable_tokenizer_refuses_grammars():
    assert "no end-of-sequence token" in allowed_after("", {}, eos=()).reason
    unusable = json.dumps(json.loads(TOKENIZER.to_str()) | {"decoder": None})
    assert "tokenizer does not support" in allowed_after("", {}, tokenizer_json=unusable).reason
