"""How model families write thoughts and calls, from `formats.yaml`, and which of those ways a chat template has."""

import json
from importlib.resources import files
from typing import Any

import msgspec
import yaml
from msgspec import Struct


class ThoughtSyntax(Struct, frozen=True, forbid_unknown_fields=True):
    marks: list[str]
    open: str
    close: str
    field: dict[str, Any]
    then: str = ""  # between the thought and what follows it


class CallSyntax(Struct, frozen=True, forbid_unknown_fields=True):
    """An answer's calls are `before`, a `call`, more of them with `between`, `after`, and perhaps `end`."""

    name: str
    marks: list[str]
    field: dict[str, Any]
    call: list[str]  # with $name and $arguments, or with $call for a JSON object that has both
    text_field: dict[str, Any] = {}
    text_open: str = ""
    trigger: str = ""  # how the calls start, if text may come before them
    before: list[str] = msgspec.field(default_factory=lambda: [""])
    between: str = ""
    after: str = ""
    end: str = ""
    arguments_key: str = "arguments"  # this and the next are about $call
    with_id: bool = False
    quote: str = ""  # if the arguments are like JSON, but with bare keys and this around strings
    text_argument: str = ""  # this and the next are set if each argument has tags, with $key and $value
    json_argument: str = ""
    not_in_text: list[str] = []  # of such an argument

    def examples(self, name: str, key: str, value: str) -> list[str]:
        """One call with one argument, in each spelling."""
        arguments = f"{{{key}:{self.quote}{value}{self.quote}}}" if self.quote else json.dumps({key: value})
        arguments = self.text_argument.replace("$key", key).replace("$value", value) or arguments
        whole = f'{{"name": "$name", "{self.arguments_key}": $arguments}}'
        calls = [each.replace("$call", whole).replace("$name", name) for each in self.call]
        return [self.before[0] + call.replace("$arguments", arguments) + self.after + self.end for call in calls]


class _Known(Struct):
    thoughts: list[ThoughtSyntax]
    calls: list[CallSyntax]
    bare_call: CallSyntax


_KNOWN = msgspec.convert(yaml.safe_load(files(__package__).joinpath("formats.yaml").read_bytes()), _Known)
CALL_SYNTAXES = _KNOWN.calls
BARE_CALL = _KNOWN.bare_call


def thought_syntax(chat_template: str, added_tokens: dict[str, int]) -> ThoughtSyntax | None:
    """Some templates never mention thoughts, although their model has tokens for them."""
    found = [each for each in _KNOWN.thoughts if all(mark in chat_template for mark in each.marks)]
    found += [each for each in _KNOWN.thoughts if each.open in added_tokens and each.close in added_tokens]
    return found[0] if found else None


def call_syntax(chat_template: str) -> CallSyntax | None:
    return next((each for each in _KNOWN.calls if all(mark in chat_template for mark in each.marks)), None)
