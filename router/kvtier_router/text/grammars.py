"""JSON Schemas to the grammars that workers enforce.

llguidance skips keywords that it does not know, and takes options from the schema itself. So it is given a copy that
holds only keywords which it enforces, and any other that could constrain an answer is refused.
"""

import json
import math
from collections import Counter
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher

from kvtier.core.errors import one_line, quoted
from kvtier.runtime.refusal import Refusal, invalid
from kvtier_router.text.budget import check_budget
from kvtier_router.text.grammar_checks import Check, validate

_MAX_CHARS = 256 * 1024
_MAX_LARK_CHARS = 1024 * 1024
_MAX_VALUES = 20_000
_MAX_DEPTH = 64  # of the schema's JSON; a nested object takes two levels
_MAX_REF_LEVELS = 600  # the compiler recurses through references on the native stack, and overflowing it is fatal
# In the whole schema. llguidance's own limits miss the cost of these, which grows faster than their number.
_MAX_ENTRIES = {"properties": 2000, "required": 2000, "patternProperties": 32, "allOf": 256, "pattern": 256}
_MAX_JOINED_PATTERNS = 12  # on one string; the compiler's time is exponential in them
_MAX_REMAINDERS = 1_000_000  # of `multipleOf`; the compiler makes a state for each
_MAX_EXACT = 2**53  # the compiler holds numbers as doubles

# One line, with at most one space after a comma or a colon: a weak model has no whitespace to loop on.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

_SCHEMA_MAPS = {"properties", "patternProperties", "$defs", "definitions"}
_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "allOf", "oneOf"}  # or lists
_LOWER_BOUNDS = {"minimum", "exclusiveMinimum"}
_UPPER_BOUNDS = {"maximum", "exclusiveMaximum"}
_PLAIN = {
    "type", "enum", "const", "required", "pattern", "format", "multipleOf", "minLength", "maxLength",
    "minItems", "maxItems", "minProperties", "maxProperties", *_LOWER_BOUNDS, *_UPPER_BOUNDS,
}  # fmt: skip
_ANNOTATIONS = {
    "$schema", "$comment", "title", "description", "default", "examples", "example", "deprecated",
    "readOnly", "writeOnly", "contentEncoding", "contentMediaType", "discriminator",
}  # fmt: skip
_ALWAYS_TRUE = [("uniqueItems", False), ("propertyNames", {"type": "string"}), ("nullable", False)]


def json_grammar(schema: dict[str, Any], check: Check = validate) -> str:
    """Refuses a schema that cannot be enforced. For a caller's schema, `check` must have a deadline."""
    return _checked(LLMatcher.grammar_from_json_schema, _with_layout(enforceable(schema)), check)


def lark_grammar(lark: str, check: Check = validate) -> str:
    """The same for a grammar in llguidance's Lark dialect."""
    check_lark_size(len(lark))
    return _checked(LLMatcher.grammar_from_lark, lark, check)


def check_lark_size(chars: int) -> None:
    if chars > _MAX_LARK_CHARS:
        raise invalid(f"the schemas are too large together: their grammar has more than {_MAX_LARK_CHARS} characters")


def enforceable(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema without its annotations, if it is within the limits and has no keyword that would go unenforced."""
    check_budget()
    _check_size(schema)
    return _Keywords(schema).enforced


def json_rule(enforceable_schema: dict[str, Any]) -> str:
    return f"%json {_with_layout(enforceable_schema)}"


def moved(schema: Any, address: str) -> Any:
    """A copy whose references hold once it lies at `address` within another schema."""
    if isinstance(schema, list):
        return [moved(item, address) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword == "$ref":
            copy[keyword] = address + value[1:]
        elif keyword in _SCHEMA_MAPS:
            copy[keyword] = {name: moved(item, address) for name, item in value.items()}
        elif keyword in _SCHEMAS:
            copy[keyword] = moved(value, address)
    return copy


def _with_layout(schema: dict[str, Any]) -> str:
    try:
        return json.dumps(schema | {"x-guidance": _LAYOUT}, ensure_ascii=False, allow_nan=False)
    except ValueError as error:
        raise _unenforceable(one_line(error)) from None


def _checked(make: Callable[[str], str], text: str, check: Check) -> str:
    try:
        problem = check(grammar := make(text))
    except ValueError as error:
        problem = one_line(error)
    if problem:
        raise _unenforceable(problem)
    return grammar


def _unenforceable(reason: str) -> Refusal:
    return invalid(f"the JSON schema cannot be enforced: {reason[:300]}")


def _check_size(schema: dict[str, Any]) -> None:
    level: list[Any] = [schema]
    values = chars = 0
    for _ in range(_MAX_DEPTH):
        below: list[Any] = []
        for value in level:
            if isinstance(value, str):
                chars += len(value)
            elif isinstance(value, dict | list):
                values += len(value)
                if values > _MAX_VALUES:
                    raise invalid(f"the JSON schema is too large: it holds more than {_MAX_VALUES} values")
                below += [*value, *value.values()] if isinstance(value, dict) else value
        if chars > _MAX_CHARS:
            raise invalid(f"the JSON schema is too large: it holds more than {_MAX_CHARS} characters of text")
        if not (level := below):
            return
    raise invalid(f"the JSON schema is nested more than {_MAX_DEPTH} levels deep; use $defs and $ref")


class _Keywords:
    """A walk over a schema. `enforced` is its copy without annotations."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self._pointers: set[str] = set()
        self._ref_levels: dict[str, int] = {}  # for each target, the level of the deepest $ref to it
        self._entries: Counter[str] = Counter()
        self._joins = 0  # times that two schemas apply to one value
        self.enforced: dict[str, Any] = self._schema({key: v for key, v in schema.items() if key != "$id"}, "#")
        for keyword, limit in _MAX_ENTRIES.items():
            if self._entries[keyword] > limit:
                raise invalid(f"the JSON schema is too large: it has more than {limit} entries under `{keyword}`")
        if min(self._entries["pattern"], self._joins + 1) > _MAX_JOINED_PATTERNS:
            raise _unenforceable(
                f"more than {_MAX_JOINED_PATTERNS} patterns could apply to one string; "
                "use fewer of `pattern`, or fewer of `allOf` and of keywords beside `$ref`, `anyOf` or `oneOf`"
            )
        if sum(self._ref_levels.values()) > _MAX_REF_LEVELS:  # a chain of references passes each target once at most
            raise invalid(f"the JSON schema is too large: its $refs could nest more than {_MAX_REF_LEVELS} levels deep")
        for ref in self._ref_levels:
            if not ref.startswith("#") or unquote(ref) not in self._pointers:
                raise _unenforceable(f"$ref {quoted(ref)} must point into this schema, like '#/$defs/name'")

    def _schema(self, schema: object, pointer: str) -> Any:
        self._pointers.add(pointer)
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise _unenforceable(f"{quoted(pointer)} must be an object, true or false")
        kept = {key: self._value(key, value, pointer) for key, value in schema.items() if _constrains(key, value)}
        self._joins += max(_parts(kept) - 1, 0)
        return kept

    def _value(self, keyword: str, value: Any, pointer: str) -> Any:
        here = f"{pointer}/{keyword}"
        self._entries[keyword] += len(value) if isinstance(value, dict | list) else 1
        if keyword in _SCHEMA_MAPS:
            if not isinstance(value, dict):
                raise _unenforceable(f"{quoted(here)} must be an object")
            return {name: self._schema(item, f"{here}/{_escaped(name)}") for name, item in value.items()}
        if keyword in _SCHEMAS and isinstance(value, list):
            return [self._schema(item, f"{here}/{index}") for index, item in enumerate(value)]
        if keyword in _SCHEMAS:
            return self._schema(value, here)
        if keyword == "$ref":
            if not isinstance(value, str):
                raise _unenforceable(f"{quoted(here)} must be a string")
            self._ref_levels[value] = max(self._ref_levels.get(value, 0), here.count("/"))
            return value
        if keyword not in _PLAIN:
            raise _unenforceable(f"the keyword {quoted(keyword)} at {quoted(pointer)} is not supported; remove it")
        if keyword == "multipleOf" and _remainders(value) > _MAX_REMAINDERS:
            raise _unenforceable(
                f"{quoted(here)} is {value}; without its factors 2 and 5, it may be at most {_MAX_REMAINDERS}"
            )
        return _exact(keyword, value, here)


def _constrains(keyword: str, value: object) -> bool:
    is_extension = keyword.startswith("x-") and keyword != "x-guidance"
    return not (keyword in _ANNOTATIONS or is_extension or (keyword, value) in _ALWAYS_TRUE)


def _parts(schema: dict[str, Any]) -> int:
    """How many schemas a value must satisfy at once here."""
    branches = schema.keys() & {"$ref", "anyOf", "oneOf"}
    own = schema.keys() - branches - {"allOf", "$defs", "definitions"}
    return len(branches) + bool(own) + (len(schema["allOf"]) if isinstance(schema.get("allOf"), list) else 0)


def _remainders(divisor: object) -> int:
    """The factors 2 and 5 cost little, since the last digits decide them."""
    if not (isinstance(divisor, int | float) and 0 < divisor <= _MAX_EXACT and divisor == int(divisor)):
        return 0
    return int(divisor) // math.gcd(int(divisor), 10**53)


def _escaped(name: str) -> str:
    return name.replace("~", "~0").replace("/", "~1")


def _exact(keyword: str, value: Any, pointer: str) -> Any:
    """A far bound, such as the largest int64, is drawn in, which keeps every answer valid."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _exact("const", item, pointer)
    elif isinstance(value, int | float) and abs(value) > _MAX_EXACT:
        if keyword not in (_UPPER_BOUNDS if value > 0 else _LOWER_BOUNDS):
            raise _unenforceable(f"{quoted(pointer)} holds a number beyond 2^53")
        return _MAX_EXACT if value > 0 else -_MAX_EXACT
    return value
