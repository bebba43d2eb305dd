import json
import sys
import tracemalloc
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvtier.core.units import MIB
from kvtier.runtime.refusal import Refusal
from kvtier.v1 import inference_pb2 as pb
from kvtier_router.frontends.grpc_api import read_request
from kvtier_router.frontends.readers import READERS
from kvtier_router.settings import RouterSettings
from kvtier_router.tenancy import tally
from kvtier_router.text.json_input import parse_object

TEXTS = st.text('\\"[{,:a😀', max_size=8)
VALUES = st.recursive(TEXTS | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner))


def parts(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(parts, value.values()))
    return 1 + sum(map(parts, value)) if isinstance(value, list) else isinstance(value, str)


@settings(derandomize=True, deadline=None, database=None)
@given(VALUES, st.integers(1, 40))
def test_the_count_is_exact_wherever_a_window_ends(value, window_bytes):
    with mock.patch.multiple(tally, _WINDOW_BYTES=window_bytes, _SHORT_BYTES=0):
        (counted := tally.Tally()).count_json(json.dumps(value).encode(), "it")
    assert counted.parts == parts(value)


@pytest.mark.parametrize(("item", "count"), [("{}", 500_001), ('""', 500_001), ("0", 2_500_002)])
def test_too_many_items_are_refused_before_they_are_built(item, count):
    with mock.patch("msgspec.json.decode") as decode, pytest.raises(Refusal, match="the limit"):
        parse_object(f'{{"a": [{",".join([item] * count)}]}}'.encode())
    decode.assert_not_called()


def test_text_that_looks_like_json_and_two_million_tokens_pass():
    body = {"text": '[{"a",' * 600_000, "tokens": [7] * 2_000_000}
    assert parse_object(json.dumps(body).encode()) == body


def test_the_arguments_of_all_calls_count_together():
    call = {"type": "function", "id": "a", "function": {"name": "f", "arguments": json.dumps({"a": [[]] * 300})}}
    body = {"messages": [{"role": "assistant", "tool_calls": [call] * 4}]}
    with mock.patch.object(tally, "MAX_PARTS", 1000), pytest.raises(Refusal, match="the limit"), tally.tallying():
        READERS["/v1/chat/completions"](body)


@pytest.mark.parametrize("escaped", [False, True])
def test_one_emoji_counts_for_the_memory_of_its_whole_string(escaped):
    with tally.tallying() as counted:
        text = parse_object(json.dumps({"a": ["😀" + "a" * 100_000]}, ensure_ascii=escaped).encode())["a"][0]
    assert 400_000 < sys.getsizeof(text) <= counted.memory_bytes < 410_000


@pytest.mark.parametrize("api", ["http", "grpc"])
def test_a_prompt_of_ids_is_held_and_counted_packed(api):
    ids = list(range(100_000, 130_000))
    body, message = json.dumps({"prompt": ids}).encode(), pb.GenerateRequest(tokens={"ids": ids}).SerializeToString()
    tracemalloc.start()
    try:
        with tally.tallying() as counted:
            read = READERS["/v1/completions"](parse_object(body)) if api == "http" else read_request(message)
        held_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert read and held_bytes <= counted.memory_bytes < 9 * len(ids)


def test_an_evaluations_batch_fits_the_default_memory_which_grows_with_the_processes():
    body = json.dumps({"prompt": [[1000] * 4096] * 64, "echo": True, "logprobs": 10, "max_tokens": 0}).encode()
    with tally.tallying() as counted:
        exchange = READERS["/v1/completions"](parse_object(body))
    assert counted.memory_bytes + exchange.echo_bytes < RouterSettings().request_memory_bytes
    assert RouterSettings(processes=2).request_memory_bytes == 768 * MIB


@pytest.mark.parametrize("token", [-1, 2**32])
def test_an_id_that_cannot_be_packed_is_named(token):
    with pytest.raises(Refusal, match=f"token id {token} at position 1"):
        read_request(pb.GenerateRequest(tokens={"ids": [1, token]}).SerializeToString())
