import functools
import json
import socket

import pytest
from llguidance import LLMatcher, LLTokenizer

from kvtier.runtime.refusal import Refusal
from kvtier_router.text.grammars import json_grammar
from tests import tiny

TOKENIZER = tiny.byte_tokenizer()


def accepts(schema, text):
    matcher = LLMatcher(LLTokenizer(TOKENIZER.to_str(), eos_token=tiny.EOS), json_grammar(schema), log_level=0)
    return matcher.consume_tokens(TOKENIZER.encode(text).ids) and matcher.is_accepting()


def nested(depth, innermost=True):
    return functools.reduce(lambda inner, _: {"type": "array", "items": inner}, range(depth), innermost)


def chain(length, depth=0):
    links = {f"d{i}": nested(depth, {"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "object"}, '{"a": [1, 2,3],"b":{}}', '{"a":  1}'),
        ({"type": "object"}, "{}", "{\n}"),
        ({"type": "array", "items": {"$ref": "#"}, "$id": "urn:tree"}, "[[], [[]]]", "[1]"),
        ({"$ref": "#/definitions/a~1b%20c", "definitions": {"a/b c": {"type": "null"}}}, "null", "1"),
        ({"properties": {"title": {"const": {"not": 1}}}, "required": ["title"]}, '{"title":{"not":1}}', "{}"),
        ({"type": "string", "format": "date", "title": "t", "x-order": 1, "$schema": "urn:any"}, '"2020-01-31"', '"a"'),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, "-12", str(2**63)),
        ({"type": "array", "uniqueItems": False, "maxItems": 2}, "[1,1]", "[1,1,1]"),
        ({"oneOf": [{"type": "string"}, {"type": "null"}]}, "null", "1"),
        ({"type": "number", "multipleOf": 3}, "9", "10"),
        ({"type": "integer", "multipleOf": 86_400_000}, "172800000", "86400"),
        ({"properties": {f"p{i}": {"pattern": f"^a{i}$"} for i in range(32)}}, '{"p1":"a1"}', '{"p1":"a2"}'),
        (chain(9, depth=58), "[[]]", "[1]"),
        ({"type": "object", "minProperties": 1}, '{"a":1}', "{}"),
    ],
)
def test_a_grammar_accepts_what_fits_and_nothing_else(schema, good, bad):
    assert accepts(schema, good)
    assert not accepts(schema, bad)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"properties": {"a": {"maxlength": 3}}}, "'maxlength' at '#/properties/a'"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"$defs": {"unused": {"not": {}}}}, "'not'"),
        ({"x-guidance": {"lenient": True}}, "x-guidance"),
        ({"items": {"$id": "urn:other"}}, r"\$id"),
        ({"$ref": "#/default", "default": {"typo": 1}}, "must point into this schema"),
        ({"type": "string", "format": "colour"}, "colour"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ({"type": "integer", "multipleOf": 100000007}, "'#/multipleOf' is 100000007"),
        ({"type": "strung"}, "strung"),
        ({"properties": []}, "must be an object"),
        ({"items": 3}, "must be an object"),
        ({"enum": [2**60 + 1]}, r"beyond 2\^53"),
        ({"const": float("nan")}, "cannot be enforced"),
        ({"const": "\ud800"}, "cannot be enforced"),
        ({"enum": list(range(30_000))}, "too large"),
        ({"const": "a" * 300_000}, "too large"),
        (chain(1000), "could nest"),
        (chain(160, depth=58), "could nest"),
        ({"required": [f"p{i}" for i in range(2001)]}, "2000 entries under `required`"),
        ({"patternProperties": {f"^p{i}$": True for i in range(33)}}, "32 entries"),
        ({"allOf": [{"pattern": f"a{i}"} for i in range(32)]}, "12 patterns"),
        ({"$ref": 1}, "must be a string"),
        ({"allOf": [{"pattern": f"a{i}"} for i in range(257)]}, "256 entries"),
        (nested(5000), "levels deep"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_the_cause(schema, cause):
    with pytest.raises(Refusal, match=cause):
        json_grammar(schema)


def test_a_ref_reaches_neither_a_file_nor_a_server(tmp_path):
    file = tmp_path / "schema.json"
    file.write_text(json.dumps({"type": "null"}))
    with socket.create_server(("127.0.0.1", 0)) as server:
        for ref in (file.as_uri(), f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"):
            with pytest.raises(Refusal, match="must point into this schema"):
                json_grammar({"$ref": ref})
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
