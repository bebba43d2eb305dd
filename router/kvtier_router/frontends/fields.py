"""The fields of a request that we do not implement. Each is refused, or else ignored and named in the cache report."""

import difflib
import functools
import re
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from kvtier.core.errors import quoted
from kvtier.runtime.refusal import invalid
from kvtier_router.request import Json

_MAX_UNKNOWN = 256
_MAX_NAME_CHARS = 64
_NEAR = 0.85  # one wrong letter in seven, or one too many in three
_NOT_ALPHANUMERIC = re.compile(r"[\W_]")
_NESTED = (list, Struct)
_DERIVED = frozenset({"ignored_fields", "left_to_model"})  # fields of `Parameters` that no request sets

# Known, and without an effect on the answer, so not to be taken for a misspelling.
_HARMLESS = frozenset({
    "metadata", "client_metadata", "prediction", "safety_identifier", "service_tier", "store", "speed", "diagnostics",
    "inference_geo", "user_profile_id", "workspace_id", "stream_options", "user", "verbosity", "context_management",
    "prompt_cache_options", "prompt_cache_retention", "include", "reasoning_format", "models", "mode",
})  # fmt: skip
# These change the answer. Where a route does not implement one, it takes only the values that change nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    # OpenAI's and Anthropic's
    "n": (1,), "best_of": (1,), "echo": (False,), "suffix": ("",), "modalities": (["text"],), "audio": (),
    "functions": ([],), "function_call": ("none",), "web_search_options": (), "mcp_servers": ([],), "container": (),
    "previous_response_id": (), "conversation": (), "background": (False,), "prompt": (), "max_tool_calls": (),
    "logprobs": (False,), "top_logprobs": (0,), "tools": ([],), "tool_choice": ("none", "auto"), "messages": (),
    "response_format": ({"type": "text"},), "output_config": ({},), "output_format": (), "text": (), "input": (),
    "reasoning_effort": ("none",), "thinking": ({"type": "disabled"},), "reasoning": ({},), "system": ("",),
    "instructions": ("",), "stop": ([],), "stop_sequences": ([],), "max_tokens": (), "max_completion_tokens": (),
    "max_output_tokens": (),
    # vLLM's and SGLang's
    "skip_special_tokens": (True,), "spaces_between_special_tokens": (True,), "include_stop_str_in_output": (False,),
    "add_special_tokens": (False,), "chat_template": (), "chat_template_kwargs": ({},), "documents": ([],),
    "continue_final_message": (False,), "use_beam_search": (False,), "length_penalty": (1,), "bad_words": ([],),
    "allowed_token_ids": (), "truncate_prompt_tokens": (), "prompt_logprobs": (), "prompt_embeds": (),
    "logits_processors": ([],), "structured_outputs": (), "guided_json": (), "guided_regex": (), "guided_choice": (),
    "guided_grammar": (), "structural_tag": (), "json_schema": (), "regex": (), "ebnf": (), "lora_path": (),
    "return_token_ids": (False,), "return_tokens_as_token_ids": (False,), "thinking_token_budget": (),
    "enable_thinking": (), "max_new_tokens": (), "typical_p": (1,), "stop_regex": ([],), "no_stop_trim": (False,),
    # llama.cpp's and transformers', and what an SDK should have unpacked
    "grammar": ("",), "repeat_penalty": (1,), "do_sample": (True,), "no_repeat_ngram_size": (0,), "extra_body": ({},),
}  # fmt: skip
_STATELESS = "the router stores no responses; send the whole conversation in `input`"
_ADVICE = {
    "previous_response_id": _STATELESS,
    "conversation": _STATELESS,
    "enable_thinking": "put it in chat_template_kwargs",
    "repeat_penalty": "send it as repetition_penalty",
    "do_sample": "send a temperature of 0",
    "extra_body": "put its fields at the top level of the body",
    "chat_template": "an operator can start the workers with --chat-template FILE",
}


def check_unknown(given: Json, kind: type[Struct]) -> list[str]:
    """The names of the top-level fields to ignore."""
    if _field_names(kind).issuperset(given):
        return []
    if len(unknown := given.keys() - _field_names(kind)) > _MAX_UNKNOWN:
        raise invalid(f"the request has {len(unknown)} unknown fields; the limit is {_MAX_UNKNOWN}")
    for name in unknown - _HARMLESS:
        if (neutral := _NEUTRAL.get(name)) is None:
            if meant := _near_miss(name[:_MAX_NAME_CHARS], kind):
                raise invalid(f"the parameter {quoted(name)} is unknown; did you mean {quoted(meant)}?")
        elif given[name] not in neutral:
            only = f"supported only as {neutral[0]!r}" if neutral else "not supported"
            raise invalid(f"the parameter {quoted(name)} is {only} here; {_ADVICE.get(name, 'leave it out')}")
    return sorted(unknown - _NEUTRAL.keys())


def unread_fields(given: Any, read: Any, path: str) -> Iterator[str]:
    """The names of what is inside `given`, and had no field in the list or Struct that was made of it."""
    if type(read) is list:
        if read and isinstance(read[0], Struct) and not read[0].__struct_config__.forbid_unknown_fields:
            for item, made in zip(given, read, strict=True):
                if not (len(item) == 2 and type(item.get("content")) is str and "role" in item):  # most messages
                    yield from unread_fields(item, made, path + "[]")
        return
    names = _field_names(read.__class__)
    for name, value in given.items():
        if name not in names:
            if value is not None:
                yield f"{path}.{name}"
        elif isinstance(made := getattr(read, name, None), _NESTED) and value is not None:
            yield from unread_fields(value, made, f"{path}.{name}" if path else name)


@functools.cache
def _field_names(kind: type[Struct]) -> frozenset[str]:
    tag = kind.__struct_config__.tag_field
    return frozenset([*kind.__struct_fields__, *([tag] if tag else [])]) - _DERIVED


@functools.lru_cache(maxsize=1024)
def _near_miss(name: str, kind: type[Struct]) -> str | None:
    """A salt that is dropped would let callers share a cache, so any name with that word counts."""
    known = {field.replace("_", ""): field for field in _field_names(kind)}
    plain = _NOT_ALPHANUMERIC.sub("", name).lower()
    found = ["cachesalt"] if "salt" in plain else difflib.get_close_matches(plain, known, 1, _NEAR)
    return known.get(found[0]) if found else None
