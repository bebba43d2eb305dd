"""Good requests for every route, and seeded ways to spoil them."""

import copy
import json

from google.protobuf.descriptor import FieldDescriptor

SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
CACHE = {"type": "ephemeral", "ttl": "5m"}
SHARED = {
    "model": "tiny", "stream": False, "temperature": 0.5, "top_p": 0.9, "top_k": 3, "seed": 1, "min_tokens": 0,
    "logit_bias": {"5": 1.5}, "stop_token_ids": [7], "cache_salt": "s", "cache_mode": "on", "route": "r",
}  # fmt: skip
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"city": "Oslo"}'}}
CHAT = {
    "messages": [
        {"role": "system", "content": [{"type": "text", "text": "Be brief.", "cache_control": CACHE}]},
        {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c", "content": "Warm"},
        {"role": "user", "content": "Hi", "name": "n"},
    ],
    "max_tokens": 2,
    "chat_template_kwargs": {"a": 1},
}
TOOLS = {"tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}], "tool_choice": "auto"}
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}}
MESSAGE = {
    "system": [{"type": "text", "text": "Be brief.", "cache_control": CACHE}],
    "messages": [
        {"role": "user", "content": "Hi"},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm.", "signature": "s"},
                {"type": "tool_use", "id": "c", "name": "f", "input": {"city": "Oslo"}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "Warm", "is_error": True}]},
    ],
}
RESPONSE = {
    "instructions": "Be brief.",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}], "encrypted_content": "x"},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "Warm"},
    ],
    "max_output_tokens": 2,
    "reasoning": {"effort": "low"},
}
FUNCTION = {"type": "function", "name": "f", "parameters": SCHEMA}
BODIES = [
    ("/v1/completions", SHARED | {"prompt": "Hi", "max_tokens": 2, "stop": ["x"], "echo": True, "n": 2}),
    ("/v1/completions", {"prompt": [[1, 2], [3]], "max_tokens": 2, "prompt_cache_retention": "24h", "stream": True}),
    ("/v1/chat/completions", SHARED | CHAT),
    ("/v1/chat/completions", CHAT | TOOLS | {"stream": True, "stream_options": {"include_usage": True}}),
    ("/v1/chat/completions", CHAT | FORMAT),
    ("/v1/messages", SHARED | MESSAGE | {"max_tokens": 2, "stop_sequences": ["x"], "metadata": {"user_id": "u"}}),
    ("/v1/messages/count_tokens", MESSAGE | {"tools": [{"name": "f", "input_schema": SCHEMA}]}),
    ("/v1/responses", SHARED | RESPONSE),
    ("/v1/responses", RESPONSE | {"tools": [FUNCTION, {"type": "namespace", "name": "n", "tools": [FUNCTION]}]}),
    ("/tokenize", {"prompt": "Hi", "add_special_tokens": False, "return_token_strs": True}),
    ("/tokenize", CHAT),
    ("/detokenize", {"tokens": [1, 2, 257]}),
]
NUMBERS = [0, 1, -1, 2, 258, 2**31 - 1, 2**32, 2**63 - 1, -(2**63), 2**64, 10**400]
FLOATS = [0.0, -0.0, 0.5, -1.5, 1e-320, 1e308, float("inf"), float("nan")]
TEXTS = ["", " ", "\0", "😀", "</s>", "{{ x }}", "user", "text", "function", "none", "{", "9" * 5000, "a" * 70_000]
DEEP = json.loads("[" * 200 + "]" * 200)
VALUES = [*NUMBERS, *FLOATS, *TEXTS, None, True, False, "\ud800", [], {}, [[]], [None], [{}] * 2000, DEEP, {"a": DEEP}]


def _places(value):
    keys = list(value) if isinstance(value, dict) else range(min(len(value), 8)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        if value[key] != DEEP:
            yield from _places(value[key])


def spoiled_json(rng, body):
    body = copy.deepcopy(body)
    for _ in range(rng.choice([0, 1, 1, 1, 2, 3])):
        if not (places := list(_places(body))):
            break
        parent, key = rng.choice(places)
        other, name = rng.choice(list(_places(rng.choice(BODIES)[1])))
        match rng.randrange(6):
            case 0:
                del parent[key]
            case 1 if isinstance(parent, dict):
                parent[str(name)] = copy.deepcopy(other[name])
            case 2:
                parent[key] = copy.deepcopy(other[name])
            case _:
                parent[key] = copy.deepcopy(rng.choice(VALUES))
    return spoiled_bytes(rng, json.dumps(body).encode())


def spoiled_bytes(rng, data):
    if rng.random() < 0.85:
        return data
    at, size = rng.randrange(len(data) + 1), rng.randrange(1, 9)
    inserted = rng.choice([b"", rng.randbytes(size), data[at : at + size] * 3000, b"[" * 100_000, b"\xff" * 11])
    return data[:at] + inserted + rng.choice([data[at + size :], data[at:], b""])


def spoil_message(rng, message):
    field = rng.choice(message.DESCRIPTOR.fields)
    value = getattr(message, field.name)
    try:
        if hasattr(value, "items"):
            value[rng.choice(NUMBERS)] = rng.choice(FLOATS)
        elif field.message_type:
            spoil_message(rng, value.add() if hasattr(value, "add") else value)
        else:
            kinds = {FieldDescriptor.TYPE_STRING: TEXTS, FieldDescriptor.TYPE_DOUBLE: FLOATS}
            new = rng.choice([True] if field.type == FieldDescriptor.TYPE_BOOL else kinds.get(field.type, NUMBERS))
            if field.name == "json_schema" or field.name.endswith("_body"):
                new = spoiled_json(rng, SCHEMA if field.name == "json_schema" else CHAT).decode(errors="replace")
            if hasattr(value, "extend"):
                value.extend([new] * rng.choice([1, 2000 if new not in TEXTS else 70]))
            else:
                setattr(message, field.name, new)
    except (ValueError, OverflowError):  # it does not fit the field's type
        pass
