"""The format of one model's answers: its response template, and the tokens that are delimiters in it."""

import contextlib
import dataclasses
import functools
import json
import logging
import re
from typing import Any

import regex
from transformers.utils.chat_parsing.content_parsers import process_field
from transformers.utils.chat_parsing.response_templates import ResponseTemplateField, load_response_template

from kvtier.core.errors import one_line
from kvtier_router.answers.syntax import (
    BARE_CALL,
    CALL_SYNTAXES,
    CallSyntax,
    ThoughtSyntax,
    call_syntax,
    thought_syntax,
)

log = logging.getLogger(__name__)

CALLS = "tool_calls"
THOUGHTS = ("reasoning_content", "thinking", "reasoning")
_STARTS = frozenset("<[")  # of the delimiters in formats.yaml


class AnswerFormat:
    """A response template in the shape that the parser needs. The syntaxes, where known, are for grammars."""

    def __init__(
        self,
        template: dict[str, Any],
        thought: ThoughtSyntax | None,
        calls: CallSyntax | None,
        added_tokens: dict[str, int],
        special_ids: frozenset[int],
        starts: frozenset[str] | None = None,
    ) -> None:
        self.thought = thought
        self.calls = calls
        self.starts = starts  # if known: text without these characters starts no delimiter
        loaded = load_response_template(template)
        self.call_field: ResponseTemplateField | None = loaded.fields.get(CALLS)
        self.regions = dataclasses.replace(loaded, fields={name: _region(each) for name, each in loaded.fields.items()})
        self.is_plain = bool(loaded.implicit) and loaded.fields.keys() <= {loaded.implicit, CALLS}
        self.delimiters = _delimiters(template, loaded.fields, added_tokens)  # by token id
        self.spelled = _any_of(list(self.delimiters.values()))
        self.special = _any_of([text for token, text in self.delimiters.items() if token in special_ids])
        self.longest_delimiter = max(map(len, self.delimiters.values()), default=0)
        self._vocabulary = added_tokens, special_ids

    @functools.cached_property
    def with_bare_call(self) -> "AnswerFormat":
        return _built_in(self.thought, BARE_CALL, *self._vocabulary, starts=None)


def answer_format(
    chat_template: str, response_template: str, added_tokens: dict[str, int], special_ids: frozenset[int]
) -> AnswerFormat:
    """Where a response template describes a known syntax, that syntax's own field is taken.

    Such templates are written for whole answers in one spelling. Ours also stream, and read all that a grammar allows.
    """
    thought, calls = thought_syntax(chat_template, added_tokens), call_syntax(chat_template)
    if not (template := _loadable(response_template)):
        return _built_in(thought, calls, added_tokens, special_ids, _STARTS)
    fields = dict(load_response_template(template).fields)
    if call_field := fields.pop(CALLS, None):
        calls = next((each for each in [calls, *CALL_SYNTAXES] if each and _reads_calls(call_field, each)), None)
    name = next((name for name in THOUGHTS if name in fields), "")
    thought_field = fields.pop(name, None)
    is_known_thought = bool(thought_field and thought and _reads_thoughts(thought_field, thought))
    ends = [text for text, token in added_tokens.items() if token in special_ids]
    is_known_text = all(_reads_text(field, calls.text_open if calls else "", ends) for field in fields.values())
    if is_known_text and (calls or not call_field) and (is_known_thought or not thought_field):
        return _built_in(thought, calls, added_tokens, special_ids, _STARTS)
    if not (thought and thought_field and is_known_thought):
        thought = _spelled_thought(thought_field)
    elif not thought_field.open_literals:  # it may look ahead for the thought's end, which holds everything back
        template = {"start_anchor_pattern": _anchor(thought), "fields": template["fields"] | {name: thought.field}}
    return AnswerFormat(template, thought, calls if call_field else None, added_tokens, special_ids)


def _loadable(response_template: str) -> dict[str, Any] | None:
    if not response_template:
        return None
    try:
        template: dict[str, Any] = json.loads(response_template)
        load_response_template(template)
    except Exception as error:  # a worker's newer transformers took it, and a wrong value fails in many ways
        log.warning("a model's response template is left out, for this router cannot read it: %s", one_line(error))
        return None
    return template


def _built_in(
    thought: ThoughtSyntax | None,
    calls: CallSyntax | None,
    added_tokens: dict[str, int],
    special_ids: frozenset[int],
    starts: frozenset[str] | None,
) -> AnswerFormat:
    fields = {"content": calls.text_field if calls else {}}
    if thought:
        fields[THOUGHTS[0]] = thought.field
    if calls:
        fields[CALLS] = calls.field
        if thought and (pattern := calls.field.get("open_pattern", "")).startswith(r"\A"):  # an answer starts after it
            fields[CALLS] = calls.field | {"open_pattern": rf"(?:\A|(?<={re.escape(thought.close)})){pattern[2:]}"}
    spec = {"start_anchor_pattern": _anchor(thought), "fields": fields}
    return AnswerFormat(spec, thought, calls, added_tokens, special_ids, starts)


def _anchor(thought: ThoughtSyntax | None) -> str:
    """Of the prompt, the parser needs to see only a thought that the template has opened."""
    return rf"(?={re.escape(thought.open)}\s*\Z)" if thought else r"\Z"


def _reads_calls(field: ResponseTemplateField, syntax: CallSyntax) -> bool:
    for example in syntax.examples("f", "key", "value"):
        if not (opening := field.open_re and field.open_re.search(example)):
            continue
        closing = field.close_re and field.close_re.search(example, opening.end(), partial=True)
        body = example[opening.end() : closing.start() if closing else None]
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError, IndexError):
            read = process_field(body, field, opening.groupdict())
            call = read[0] if isinstance(read, list) else read
            call = call.get("function", call)
            if call["name"] == "f" and {"key": "value"} in call.values():
                return True
    return False


def _reads_thoughts(field: ResponseTemplateField, syntax: ThoughtSyntax) -> bool:
    example = f"{syntax.open}\nHm.\n{syntax.close}"
    return bool(field.open_re and field.open_re.search(example) and field.close_re and field.close_re.search(example))


def _reads_text(field: ResponseTemplateField, text_open: str, end_tokens: list[str]) -> bool:
    """Whether it has no delimiters but the syntax's own and an end token."""
    opens = not field.open_re or bool(text_open and field.open_re.search(text_open))
    return opens and (not field.close_re or any(map(field.close_re.search, end_tokens)))


def _spelled_thought(field: ResponseTemplateField | None) -> ThoughtSyntax | None:
    if not (field and field.open_literals and field.close_literals):
        return None
    literals = {"open": field.open_literals, "close": field.close_literals}
    return ThoughtSyntax([], field.open_literals[0], field.close_literals[0], literals)


def _region(field: ResponseTemplateField) -> ResponseTemplateField:
    """A field as raw text. The parser hands over at a call, whose delimiters `OpenCall` needs to see."""
    raw = dataclasses.replace(field, content="text", transform=None, join=None, repeats=False, optional=True)
    if field.name != CALLS or not field.open_re:
        return raw
    ahead = regex.compile(f"(?={field.open_re.pattern})", regex.DOTALL)
    return dataclasses.replace(raw, open_re=ahead, open_literals=None, close_re=None)


def _delimiters(
    template: dict[str, Any], fields: dict[str, ResponseTemplateField], added_tokens: dict[str, int]
) -> dict[int, str]:
    spelled = json.dumps(template["fields"], ensure_ascii=False).replace("\\", "")
    patterns = [pattern for field in fields.values() for pattern in (field.open_re, field.close_re) if pattern]

    def is_delimiter(text: str) -> bool:
        if len(text) < 2 or text[0].isalnum() or text[0].isspace():
            return False
        return text in spelled or any((found := pattern.search(text)) and found[0] == text for pattern in patterns)

    return {token: text for text, token in added_tokens.items() if is_delimiter(text)}


def _any_of(texts: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
