"""The types of a tool's arguments, for formats that write `3` for both a number and a string."""

import ast
import json
import math
from typing import Any
from urllib.parse import unquote

from kvtier_router.request import Json

ANY_TYPE = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_PYTHON_CONSTANTS = ("True", "False", "None")
_MAX_STEPS = 256
_MAX_TYPE_REFS, _MAX_REF_CHARS = 8, 256  # in a row, where only types are wanted: that runs on the event loop


def resolved(schema: Any, root: Json, max_refs: int = _MAX_STEPS, max_chars: float = math.inf) -> Any:
    """What a lone `$ref` points to, or None if it points nowhere. Any other schema is returned as it is."""
    for _ in range(max_refs):
        if not (isinstance(schema, dict) and isinstance(ref := schema.get("$ref"), str)) or "type" in schema:
            return schema
        if len(ref) > max_chars:
            return None
        schema = root if ref.startswith("#") else None
        for step in unquote(ref).split("/")[1:]:
            schema = schema.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(schema, dict) else None
    return None


def argument_types(parameters: Json | None, key: str) -> frozenset[str]:
    root = parameters or {}
    schema = resolved(root, root, _MAX_TYPE_REFS, _MAX_REF_CHARS)
    schema = schema if isinstance(schema, dict) else {}
    properties = schema.get("properties")
    known = isinstance(properties, dict) and key in properties
    branches = [schema["properties"][key] if known else schema.get("additionalProperties")]
    types: set[str] = set()
    seen: set[int] = set()
    for _ in range(_MAX_STEPS):
        if not branches:
            return frozenset(types)
        branch = resolved(branches.pop(), root, _MAX_TYPE_REFS, _MAX_REF_CHARS)
        if id(branch) in seen:
            continue
        seen.add(id(branch))
        match branch:
            case {"enum": list(values)}:
                types.update(_TYPE_NAMES.get(kind, "null") for kind in set(map(type, values)))
            case {"const": value}:
                types.add(_type_name(value))
            case {"type": str(name)}:
                types.update([name, "null"] if branch.get("nullable") else [name])
            case {"type": list(names)}:
                types.update(name for name in ANY_TYPE if name in names)
            case {"anyOf": list(inner)} | {"oneOf": list(inner)} | {"allOf": list(inner)}:
                branches += inner[: _MAX_STEPS + 1]
            case _:
                break
    return ANY_TYPE


def typed_value(text: str, types: frozenset[str]) -> Any:
    """The text itself, unless it spells a value of another of the types. Some templates teach Python's spelling."""
    if types == {"string"}:
        return text
    try:
        value = json.loads(text, parse_constant=int)  # which refuses NaN
    except (ValueError, RecursionError):
        if "string" in types and text not in _PYTHON_CONSTANTS:
            return text
        try:
            value = ast.literal_eval(text.strip())
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return text
        if type(value) not in (list, dict) and text.strip() not in _PYTHON_CONSTANTS:  # Python reads 1,000 as a pair
            return text
    name = _type_name(value)
    fits = name in types or (name == "integer" and "number" in types)
    return value if "string" not in types or (fits and name != "string") else text


def _type_name(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "null")
