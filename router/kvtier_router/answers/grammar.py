"""A grammar for a whole answer, in the model's own syntax: a free thought, and then text, JSON or calls.

It is written in llguidance's Lark dialect. There, free text never matches a control token, and the lexer is greedy, so
text that is to end at a spelled-out delimiter must be one lazy lexeme with it.
"""

import json
import re
from collections.abc import Iterable
from typing import Any, Literal

from kvtier.runtime.refusal import invalid
from kvtier_router.answers.arguments import resolved
from kvtier_router.answers.formats import AnswerFormat
from kvtier_router.answers.syntax import CallSyntax
from kvtier_router.request import Json
from kvtier_router.text.budget import check_budget
from kvtier_router.text.grammar_checks import Check
from kvtier_router.text.grammars import check_lark_size, json_rule, lark_grammar, moved

ThoughtState = Literal["open", "possible", "over"]
ANY_ARGUMENTS = {"type": "object"}

_ANY = "/(?s:.*)/"
_SPACE = r"/[ \n]{1,4}/"
_ID = {"type": "string", "pattern": "^[A-Za-z0-9]{9}$"}
_OBJECT_KEYWORDS = frozenset({"type", "properties", "required", "additionalProperties", "$defs", "definitions"})
_ANY_VALUE: Json = {"anyOf": [{"type": name} for name in ("string", "number", "boolean", "null", "array", "object")]}
_BARE_KEY = re.compile(r'[^][{}",:<\s]+')


class AnswerGrammar:
    """Methods return Lark expressions, and add the rules that these need."""

    def __init__(self, form: AnswerFormat) -> None:
        self._form = form
        self._token_ids = {text: token for token, text in form.delimiters.items()}
        self._rules: dict[str, str] = {}  # each body, and its name
        self._lines: list[str] = []
        self._chars = 0
        self._referred: dict[tuple[int, int], str] = {}
        self.quoted: set[tuple[str, str]] = set()  # the tagged arguments that are written as JSON even if strings

    def compile(self, thought_state: ThoughtState, answers: list[str], check: Check) -> str:
        start = self._rule(" | ".join(answers))
        if (thought := self._form.thought) and thought_state != "over":
            rest = f"{self._musings()} {self._until(thought.close)} {self._fixed(thought.then) or _SPACE + '?'}"
            if thought_state == "possible":
                rest = self._rule(f"{self._opening(thought.open)} {rest}") + "?"
            start = f"{rest} {start}"
        return lark_grammar("\n".join([f"start: {start}", *self._lines]), check)

    def json(self, schema: Json) -> str:
        return f"{self._fixed(self._form.calls.text_open if self._form.calls else '')} {self._rule(json_rule(schema))}"

    def text(self) -> str:
        """Text without a call."""
        syntax = self._syntax
        if syntax.trigger or syntax.text_open:
            return f"{self._fixed(syntax.text_open)} {self._terminal(_ANY)}?"
        return self._terminal(r"/\s*([^{;\s](?s:.*))?/") + "?"

    def calls(self, schemas: dict[str, Json], *, many: bool, after_text: bool) -> str:
        syntax = self._syntax
        arguments = {} if "$call" in syntax.call[0] else {name: self._arguments(name, s) for name, s in schemas.items()}

        def call(spellings: Iterable[str]) -> str:
            options = []
            for spelling in spellings:
                before, _, after = re.split(r"(\$call|\$arguments)", spelling)
                if not arguments:
                    options.append(f"{self._fixed(before)} {self._whole_call(schemas)} {self._fixed(after)}")
                for name, rule in arguments.items():
                    options.append(f"{self._fixed(before.replace('$name', name))} {rule} {self._fixed(after)}")
            return self._rule(" | ".join(options))

        firsts = [before + spelling for before in syntax.before for spelling in syntax.call]
        if after_text and syntax.trigger:
            calls = f"{self._until(syntax.trigger)} {call(first.removeprefix(syntax.trigger) for first in firsts)}"
        else:
            calls = call(firsts)
        if many:
            calls += f" ({self._fixed(syntax.between)} {call(syntax.call)})*"
        return f"{calls} {self._fixed(syntax.after)} ({self._fixed(syntax.end) or _SPACE})?"

    @property
    def _syntax(self) -> CallSyntax:
        assert self._form.calls
        return self._form.calls

    def _musings(self) -> str:
        """Within a thought a model may write calls, which mean nothing there."""
        if not (syntax := self._form.calls) or syntax.text_open:
            return ""
        spelled = "".join([*syntax.before, *syntax.call, syntax.after, syntax.text_argument, syntax.quote])
        tokens = [self._fixed(text) for text in self._token_ids if text in spelled]
        return f"({self._terminal(_ANY)}? ({' | '.join(tokens)}))*" if tokens else ""

    def _whole_call(self, schemas: dict[str, Json]) -> str:
        syntax = self._syntax
        calls, definitions = [], {}
        for index, (name, schema) in enumerate(schemas.items()):
            address = f"#/$defs/tool{index}"
            definitions[f"tool{index}"] = moved(schema, address)
            properties = {"name": {"const": name}, syntax.arguments_key: {"$ref": address}}
            call = {"type": "object", "required": list(properties), "additionalProperties": False}
            calls.append(call | {"properties": properties | ({"id": _ID} if syntax.with_id else {})})
        return self._rule(json_rule({"anyOf": calls, "$defs": definitions}))

    def _arguments(self, tool: str, schema: Json) -> str:
        if self._syntax.text_argument:
            return self._tagged(tool, schema)
        return self._bare_keyed(schema, schema) if self._syntax.quote else self._rule(json_rule(schema))

    def _tagged(self, tool: str, root: Json) -> str:
        """Each argument between tags: a string as it is, unless it has constraints, and anything else as JSON."""
        syntax = self._syntax
        if (members := _members(root, root)) is None:
            raise invalid(
                "the JSON schema cannot be enforced in this model's format; at its top, use only `type`, `properties`, "
                "`required` and `additionalProperties`"
            )
        properties, required = members
        if properties is None:
            key = self._terminal(r'/[^<>"\n]+/')
            options = []
            for spelling in dict.fromkeys([syntax.text_argument, syntax.json_argument]):
                before, between, after = re.split(r"\$key|\$value", spelling)
                value = self._until(after, syntax.not_in_text)
                options.append(f"{self._fixed(before)} {key} {self._fixed(between)} {value}")
            return f"({' | '.join(options)})*"
        rules = []
        for key, schema in properties.items():
            strings, nullable = _plain_strings(schema, root)
            spelling = syntax.json_argument if strings is None else syntax.text_argument
            before, after = (part.replace("$key", key) for part in spelling.split("$value"))
            if strings is None:
                self.quoted.add((tool, key))
                rule = f"{self._fixed(before)} {self._part(schema, root)} {self._fixed(after)}"
            elif strings:
                rule = " | ".join(self._fixed(before + string + after) for string in strings)
            else:
                rule = f"{self._fixed(before)} {self._until(after, syntax.not_in_text)}"
            if nullable:
                rule += " | " + self._fixed(syntax.json_argument.replace("$value", "null").replace("$key", key))
            rules.append(self._rule(rule) + ("" if key in required else "?"))
        return " ".join(rules)

    def _bare_keyed(self, schema: Any, root: Json) -> str:
        """JSON with bare keys in sorted order, and other quotes. What that cannot express is written as JSON."""
        schema = resolved(schema, root)
        if (known := self._referred.get((id(root), id(schema)))) is None:
            known = self._referred[id(root), id(schema)] = f"value{len(self._referred)}"
            self._lines.append(f"{known}: {self._bare_keyed_body(schema, root)}")
        return known

    def _bare_keyed_body(self, schema: Any, root: Json) -> str:
        quote = self._syntax.quote
        strings, nullable = _plain_strings(schema, root)
        if strings is not None:
            free = f"{self._fixed(quote)} {self._until(quote)}"
            options = [self._fixed(quote + string + quote) for string in strings] or [free]
            return " | ".join(options + ['"null"'] * nullable)
        if schema is True or schema == {}:
            return " | ".join(self._bare_keyed(each, _ANY_VALUE) for each in _ANY_VALUE["anyOf"])
        if isinstance(schema, dict) and schema.keys() == {"anyOf"}:
            return " | ".join(self._bare_keyed(each, root) for each in schema["anyOf"])
        if isinstance(schema, dict) and schema.get("type") == "array" and schema.keys() <= {"type", "items"}:
            item = self._bare_keyed(schema.get("items", True), root)
            return f'"[" ({item} ("," {item})*)? "]"'
        members = _members(schema, root)
        if members is None or not all(map(_BARE_KEY.fullmatch, members[0] or ())):
            return self._part(schema, root)
        properties, required = members
        if properties is None:
            member = f'{self._terminal("/[A-Za-z0-9_.-]+/")} ":" {self._bare_keyed(True, root)}'
            return f'"{{" ({member} ("," {member})*)? "}}"'
        first, rest = "", ""  # the members from here on: as the object's first, and after another
        for key in sorted(properties, key=str.lower, reverse=True):
            member = f"{json.dumps(key + ':')} {self._bare_keyed(properties[key], root)}"
            first = self._rule(f"{member} {rest}" + ("" if key in required else f" | {first}"))
            rest = self._rule(f'("," {member}){"" if key in required else "?"} {rest}')
        return f'"{{" {first} "}}"'

    def _part(self, schema: Any, root: Json) -> str:
        """A part of a schema as JSON. It takes the whole along only if it refers to it."""
        part = {"allOf": [moved(schema, "#/$defs/root")]}
        if '"$ref"' in json.dumps(schema):
            return self._rule(json_rule(part | {"$defs": {"root": moved(root, "#/$defs/root")}}))
        return self._rule(json_rule(schema if isinstance(schema, dict) else part))

    def _fixed(self, text: str) -> str:
        return " ".join(
            f"<[{self._token_ids[part]}]>" if part in self._token_ids else json.dumps(part, ensure_ascii=False)
            for part in self._split(text)
        )

    def _until(self, delimiter: str, excluded: Iterable[str] = ()) -> str:
        """Free text, and the delimiter."""
        first, *others = self._split(delimiter)
        text = _ANY
        if spelled := [json.dumps(each, ensure_ascii=False) for each in excluded if each not in self._token_ids]:
            text = self._terminal(f"{_ANY} & ~({_ANY} ({' | '.join(spelled)}) {_ANY})")
        if first in self._token_ids:
            return f"{self._terminal(text)}? {self._fixed(delimiter)}"
        ending = f"{text} {self._fixed(first)}"
        head = self._terminal(ending) if others else self._rule(ending, "[lazy]")
        return f"{head} {self._fixed(''.join(others))}"

    def _opening(self, delimiter: str) -> str:
        """A delimiter that wins over free text which starts in the same way."""
        if self._split(delimiter)[0] in self._token_ids:
            return f"{_SPACE}? {self._fixed(delimiter)}"
        return self._rule(f"{_SPACE}? {json.dumps(delimiter, ensure_ascii=False)}", "[lazy]")

    def _split(self, text: str) -> list[str]:
        return [part for part in re.split(f"({self._form.spelled.pattern})", text) if part]

    def _terminal(self, body: str) -> str:
        return self._rule(body, prefix="TEXT")

    def _rule(self, body: str, options: str = "", prefix: str = "rule") -> str:
        check_budget()
        if (name := self._rules.get(key := prefix + options + body)) is None:
            self._chars += len(body)
            check_lark_size(self._chars)  # early, as each argument's rule may hold the whole schema
            name = self._rules[key] = f"{prefix}{len(self._rules)}"
            self._lines.append(f"{name}{options}: {body}")
        return name


def _members(schema: Any, root: Json) -> tuple[Json | None, list[str]] | None:
    """An object's properties, None if it takes any, and the required ones. None if the schema asks for more."""
    schema = resolved(schema, root)
    if not (isinstance(schema, dict) and schema.get("type") == "object" and schema.keys() <= _OBJECT_KEYWORDS):
        return None
    properties, required, others = (schema.get(key) for key in ("properties", "required", "additionalProperties"))
    if not set(required or ()) <= set(properties or ()):
        return None
    if properties or others is False:
        return properties or {}, required or []
    return (None, []) if others in (None, True, {}) else None


def _plain_strings(schema: Any, root: Json) -> tuple[list[str] | None, bool]:
    """The strings that a schema lists, [] if it takes any, None if it is not so simple; and whether it takes null."""
    match schema := resolved(schema, root):
        case {"anyOf": [inner, {"type": "null"}] | [{"type": "null"}, inner]} if len(schema) == 1:
            strings, _ = _plain_strings(inner, root) if "anyOf" not in (resolved(inner, root) or {}) else (None, False)
            return strings, strings is not None
        case {"type": "string" | ["string", "null"] | ["null", "string"] as kind} if len(schema) == 1:
            return [], kind != "string"
        case {"enum": [_, *_] as values} if (
            schema.keys() <= {"enum", "type"} and schema.get("type", "string") == "string"
        ):
            if all(isinstance(value, str) and "<" not in value for value in values):
                return values, False
        case {"const": str(value)} if schema.keys() <= {"const", "type"} and "<" not in value:
            return [value], False
    return None, False
