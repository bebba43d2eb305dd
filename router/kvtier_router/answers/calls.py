"""A call that a model is writing: where it ends, what it says, and how much of it can be streamed already.

To stream arguments in any format, the call so far is closed with a sentinel in its open string, and parsed. The JSON of
those arguments, up to the sentinel, is how the final JSON will start.
"""

import dataclasses
import json
import re
import time
from dataclasses import dataclass, field
from typing import Any

import regex
from transformers.utils.chat_parsing.content_parsers import process_field

from kvtier.runtime.refusal import Refusal
from kvtier_router.answers.arguments import argument_types, typed_value
from kvtier_router.answers.delta import Arguments, CallEnd, CallStart, Piece
from kvtier_router.answers.formats import AnswerFormat
from kvtier_router.answers.json_nesting import JsonNesting
from kvtier_router.request import Json, Tool
from kvtier_router.text.json_input import shallow

BREAK = "\ufdd2"  # inside a delimiter that the model only spelled. Unicode keeps this and the next for internal use
_SENTINEL = "\ufdd0"
# What is sent cannot be taken back, so a call with shorter arguments is sent only once it is known to be good.
_HELD_CHARS = 128
_GROWTH = 64  # a call is looked at again when it has grown by this part of its length, which keeps the cost linear
_SLOW_LOOK_S, _MAX_SLOW_LOOKS = 0.02, 3  # on the event loop. After those, the rest of a call is sent at its end
_ARGUMENT_KEYS = frozenset({"arguments", "parameters"})
_CALL_KEYS = _ARGUMENT_KEYS | {"name", "id", "type"}
_CLOSING_TAG = re.compile(r"</[^<>]*>")
_MALFORMED = (ValueError, KeyError, TypeError, RecursionError, Refusal)


@dataclass(frozen=True, slots=True)
class CallRules:
    tools: dict[str, Tool]  # those that may be called
    only_one: bool = False
    streamed: bool = False
    quoted: frozenset[tuple[str, str]] = field(default_factory=frozenset)  # (tool, key) that a grammar writes as JSON
    _types: dict[tuple[str, str], frozenset[str]] = field(default_factory=dict, init=False, compare=False)

    def argument_types(self, tool: Tool, key: str) -> frozenset[str]:
        """A streamed call asks again and again, and the schema may be large."""
        if (types := self._types.get((tool.name, key))) is None:
            types = self._types[tool.name, key] = argument_types(tool.parameters, key)
        return types


class OpenCall:
    """It is given the text from the call's opening delimiter on. Once it has `ended`, `rest` is the text after it."""

    def __init__(self, form: AnswerFormat, rules: CallRules) -> None:
        assert form.call_field
        self._field: Any = form.call_field
        self._rules = rules
        self._value_close = form.calls.text_argument.partition("$value")[2] if form.calls else ""
        self._json = JsonNesting(self._field.content_args) if self._field.content == "json" else None
        self._text = ""
        self._new: list[str] = []
        self._new_chars = 0
        self._opening: Any = None
        self._searched = 0  # no closing delimiter starts before this
        self._start: CallStart | None = None
        self._arguments = ""  # as far as they are known
        self._held: list[Piece] = []
        self._is_sent = False
        self._slow_looks = 0
        self.ended = self.is_call = False
        self.rest = ""

    def append(self, text: str) -> None:
        self._new.append(text)
        self._new_chars += len(text)

    def add(self, text: str) -> list[Piece]:
        self.append(text)
        if self._new_chars * _GROWTH < len(self._text) or not self._take_new():
            return []
        if closing := self._closing(self._text, last=False):
            return self._end(*closing)
        if not self._rules.streamed or self._slow_looks >= _MAX_SLOW_LOOKS:
            return []
        started_s = time.thread_time()
        pieces = self._progress()
        self._slow_looks = self._slow_looks + 1 if time.thread_time() - started_s > _SLOW_LOOK_S else 0
        return pieces

    def finish(self, end_token: str, *, cut_off: bool) -> list[Piece]:
        """`end_token` may be the closing delimiter. Without one, only JSON shows that nothing is missing."""
        if not self._take_new():
            return self._as_text(len(self._text))
        size = len(self._text)
        if closing := self._closing(self._text + end_token, last=True):
            return self._end(*closing)
        return self._end(size, size, {}) if self._json and not cut_off else self._as_text(size)

    def abandon(self) -> list[Piece]:
        self._take_new()
        return self._as_text(len(self._text))

    def _take_new(self) -> bool:
        """Whether the opening delimiter is whole."""
        self._text += "".join(self._new)
        self._new, self._new_chars = [], 0
        opening = self._opening
        if opening is None or opening.end() == len(opening.string):  # else it cannot grow
            opening = self._opening = self._field.open_re.match(self._text)
            self._searched = opening.end() if opening else 0
            if self._json:
                self._json.restart(self._searched)
        return opening is not None

    def _closing(self, text: str, *, last: bool) -> tuple[int, int, Json] | None:
        """Where the body ends, where the call ends, and what the delimiter captured."""
        close = self._field.close_re
        if close is None:  # the call ends with its JSON value, or else with the answer
            end = self._json.value_end(self._text) if self._json else len(self._text) if last else None
            return None if end is None else (end, end, {})
        while found := close.search(text, self._searched, partial=not last):
            self._searched = found.start()
            if not last and (found.partial or (found.end() == len(text) and not self._field.close_literals)):
                return None
            if not (self._json and self._json.in_string(text, found.start())):
                return found.start(), found.end(), found.groupdict()
            if found.start() == len(text):
                return None
            self._searched += 1
        self._searched = len(text)
        return None

    def _end(self, body_end: int, end: int, captures: Json) -> list[Piece]:
        try:
            calls = self._parse(self._text[self._opening.end() : body_end], captures)
        except _MALFORMED:
            return self._as_text(end)
        (start, arguments), *others = calls[:1] if self._rules.only_one else calls
        if self._is_sent and not (self._start and self._start.name == start.name):
            return self._as_text(end)
        if arguments.startswith(self._arguments) and (self._is_sent or self._start == start):
            pieces = [*self._held, Arguments(arguments[len(self._arguments) :]), CallEnd(complete=True)]
        elif self._is_sent:
            return self._as_text(end)
        else:
            pieces, others = [], [(start, arguments), *others]
        for start, arguments in others:
            pieces += [start, Arguments(arguments), CallEnd(complete=True)]
        self.ended, self.is_call, self.rest = True, True, self._text[end:]
        return pieces

    def _as_text(self, end: int) -> list[Piece]:
        self.ended, self.rest = True, self._text[end:]
        text = self._text[:end].replace(BREAK, "")
        return [CallEnd(complete=False), text] if self._is_sent else [text]

    def _progress(self) -> list[Piece]:
        try:
            ((start, arguments),) = self._parse(self._closed_body(), {})
        except _MALFORMED:
            return []
        known, found, _ = arguments.partition(_SENTINEL)
        if not (found and len(known) > len(self._arguments) and known.startswith(self._arguments)):
            return []
        if not self._start:
            self._start = start
            self._held.append(start)
        self._held.append(Arguments(known[len(self._arguments) :]))
        self._arguments = known
        if len(known) < _HELD_CHARS:
            return []
        pieces, self._held, self._is_sent = self._held, [], True
        return pieces

    def _closed_body(self) -> str:
        start = self._opening.end()
        if self._json:
            end, closers = self._json.open_string(self._text, self._searched if self._field.close_re else None)
            return self._text[start:end] + _SENTINEL + closers
        return self._text[start:] + _SENTINEL + self._value_close

    def _parse(self, body: str, captures: Json) -> list[tuple[CallStart, str]]:
        """At least one call, each with its arguments as JSON. Raises one of `_MALFORMED`."""
        captures = {name: text for name, text in (self._opening.groupdict() | captures).items() if text is not None}
        spec = self._field
        # transformers takes only \w+ for a key, and copies the whole text for each string.
        if spec.content_args.get("unquoted_keys") and self._json:
            body, spec = self._json.as_json(body), dataclasses.replace(spec, content_args={})
        tags = _tags(spec.content_args["tag_pattern"], body) if spec.content == "xml-inline" else None
        value = process_field(body, spec, captures)
        calls = []
        for item in value if isinstance(value, list) and value else [value]:
            call = item.get("function", item) if isinstance(item, dict) else None
            if not (isinstance(call, dict) and call.keys() <= _CALL_KEYS):
                raise ValueError
            if call.keys().isdisjoint(_ARGUMENT_KEYS) and not self._opening[0].strip("; \n"):
                raise ValueError  # without a delimiter, a name alone may be the answer
            tool, arguments = self._rules.tools[call["name"]], call.get("arguments", call.get("parameters", {}))
            if not isinstance(arguments, dict):
                raise ValueError
            if tags is not None:
                arguments = self._tagged(body, tags, tool, arguments)
            text = json.dumps(shallow(arguments, "a call"), ensure_ascii=False, allow_nan=False).replace(BREAK, "")
            text.encode()  # which fails for a lone surrogate
            calls.append((CallStart(tool.name, str(call.get("id") or captures.get("id") or "")), text))
        return calls

    def _tagged(self, body: str, tags: list[dict[str, str]], tool: Tool, parsed: Json) -> Json:
        """transformers types values without following `$ref`, so that is done here."""
        options = self._field.content_args
        parser = options.get("value_parser") or {}
        if options.keys() - {"tag_pattern", "value_parser"} or parser.get("args", {}).keys() - {"allow_non_json"}:
            if _SENTINEL in body:
                raise ValueError
            return parsed  # a response template with its own spelling of values
        arguments = {tag["key"]: self._value(tool, tag) for tag in tags}
        if len(arguments) < len(tags):
            raise ValueError
        return arguments

    def _value(self, tool: Tool, tag: dict[str, str]) -> Any:
        key, text = tag["key"], tag["value"]
        if (tool.name, key) in self._rules.quoted:
            if text.endswith(_SENTINEL):
                raise ValueError
            return json.loads(text)
        types = self._rules.argument_types(tool, key)
        if "is_text" in tag:
            types = frozenset({"string"}) if tag["is_text"] else types - {"string"}
        if not text.endswith(_SENTINEL):
            return typed_value(text, types)
        if not types <= {"string", "null"} or "string" not in types:
            raise ValueError
        # Its end may be a part of the closing tag, or all of it and a part of the next tag.
        end = text.rfind(self._value_close.strip())
        return text[: end if end >= 0 else -len(self._value_close) - 2].rstrip() + _SENTINEL


def _tags(pattern: str, body: str) -> list[dict[str, str]]:
    """ValueError if a letter or a digit lies outside them. transformers would skip it, at a cost that is quadratic."""
    match, tags, at = regex.compile(pattern, regex.DOTALL).match, [], 0
    while at < len(body):
        if (tag := match(body, at)) and tag.end() > at:
            tags.append(tag.groupdict())
            at = tag.end()
        elif closing := _CLOSING_TAG.match(body, at):
            at = closing.end()
        elif body[at].isalnum():
            raise ValueError
        else:
            at += 1
    return tags
