"""The one reader of YAML that users write. Every scalar stays text, so `no`, `007` and `1e5` mean what they say."""

from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from kvtier.core.errors import SetupError, quoted
from kvtier.core.text import decode, not_text, read_bytes


class _Loader(yaml.BaseLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"{quoted(key.value)} appears twice", key.start_mark)
                if "\u00a0" in key.value:
                    raise yaml.MarkedYAMLError(None, None, "a key is not plain text", key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_mapping(path: Path, what: str) -> dict[str, Any]:
    return parse_mapping(read_bytes(path, what), path, what)


def parse_mapping(content: bytes, path: Path, what: str) -> dict[str, Any]:
    text = decode(content, f"the {what} {path}")
    try:
        document = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        if "\u00a0" in text:
            hint += "; the file has no-break spaces, which YAML does not take for spaces"
        raise SetupError(f"the {what} {path}{line}: {error.problem}{hint}") from None
    except yaml.YAMLError:  # a control character
        raise not_text(f"the {what} {path}") from None
    except RecursionError:
        raise SetupError(f"the {what} {path} is nested too deeply") from None
    if not document:
        return {}
    if not isinstance(document, dict):
        raise SetupError(f"the {what} {path} must hold `key: value` lines at its top level")
    return document


def first_problem(error: ValidationError) -> tuple[tuple[int | str, ...], str]:
    """Where validation failed, and why. An unknown key comes first, because a typo also makes a key go missing."""
    problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    match problem["type"]:
        case "value_error":
            reason = str(problem["ctx"]["error"])
        case "extra_forbidden":
            reason = "unknown key"
        case "missing":
            reason = "missing"
        case "model_type":
            reason = "must hold `key: value` lines"
        case _:
            reason = f"{problem['msg'].replace('Input', quoted(problem['input']), 1)}"
    return problem["loc"], reason
