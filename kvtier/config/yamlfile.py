"""The one reader of YAML that users write. Every scalar stays text, so `no`, `007` and `1e5` mean what they say."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from kvtier.core.errors import SetupError, quoted
from kvtier.core.text import decode, not_text, read_bytes

_Result = TypeVar("_Result")


@dataclass(slots=True)
class ListLayout:
    """Where a list's items stand in the text. A list in brackets has no dash, and its items count as in column 0."""

    dash_column: int | None
    starts: list[int] = field(default_factory=list)
    columns: list[int | None] = field(default_factory=list)  # None for an item with an anchor or an alias in it


class _Builder:
    """Builds the data straight from the parser's events. libyaml's own composer crashes on deep nesting."""

    def __init__(self, parser: Any) -> None:
        self._next = parser.get_event
        self._anchored: dict[str, Any] = {}
        self._links = 0  # anchors and aliases so far
        self._layouts: dict[str, ListLayout] = {}

    def document(self) -> tuple[Any, dict[str, ListLayout]]:
        self._next()
        if isinstance(self._next(), yaml.StreamEndEvent):
            return None, {}
        root = self._next()
        data = self._mapping(self._layouts) if isinstance(root, yaml.MappingStartEvent) else self._value(root)
        self._next()
        if not isinstance(event := self._next(), yaml.StreamEndEvent):
            raise _error("found a second document", event)
        return data, self._layouts

    def _value(self, event: Any, layout: ListLayout | None = None) -> Any:
        if (kind := type(event)) is yaml.ScalarEvent:
            value = event.value
        elif kind is yaml.MappingStartEvent:
            value = self._mapping()
        elif kind is yaml.SequenceStartEvent:
            value = self._list(layout)
        elif event.anchor in self._anchored:
            self._links += 1
            return self._anchored[event.anchor]
        else:
            raise _error(f"found undefined alias {quoted(event.anchor)}", event)
        if event.anchor is not None:
            if event.anchor in self._anchored:
                raise _error(f"the anchor {quoted(event.anchor)} appears twice", event)
            self._anchored[event.anchor] = value
            self._links += 1
        return value

    def _mapping(self, layouts: dict[str, ListLayout] | None = None) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        while type(event := self._next()) is not yaml.MappingEndEvent:
            if not isinstance(key := self._value(event), str) or "\u00a0" in key:
                raise _error("a key is not plain text", event)
            if key in mapping:
                raise _error(f"{quoted(key)} appears twice", event)
            event, layout = self._next(), None
            if layouts is not None and isinstance(event, yaml.SequenceStartEvent):
                layout = layouts[key] = ListLayout(None if event.flow_style else _column(event))
            mapping[key] = self._value(event, layout)
        return mapping

    def _list(self, layout: ListLayout | None) -> list[Any]:
        items = []
        while type(event := self._next()) is not yaml.SequenceEndEvent:
            links = self._links
            items.append(self._value(event))
            if layout:
                column = 0 if layout.dash_column is None else _column(event)
                layout.starts.append(event.start_mark.index)
                layout.columns.append(column if links == self._links else None)
        return items


def _column(event: Any) -> int:
    return int(event.start_mark.column)


def _error(problem: str, event: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(None, None, problem, event.start_mark)


def with_parser(text: str, read: Callable[[Any], _Result]) -> _Result:
    """libyaml's parser is many times as fast. PyYAML's own takes a few more spellings, and has clearer errors."""
    if yaml.__with_libyaml__ and "\ufeff" not in text:  # libyaml leaves that character out of its positions
        with contextlib.suppress(yaml.reader.ReaderError, yaml.scanner.ScannerError, yaml.parser.ParserError):
            return read(yaml.CBaseLoader(text))
    return read(yaml.BaseLoader(text))


def load(text: str) -> tuple[Any, dict[str, ListLayout]]:
    """The data, and the layout of the list under each top-level key. Raises `yaml.YAMLError` or `RecursionError`."""
    return with_parser(text, lambda parser: _Builder(parser).document())


@contextlib.contextmanager
def yaml_errors(text: str, source: str) -> Iterator[None]:
    """Turns what `load` raises into a `SetupError`. `source` names the file, as in "the tenants file a.yaml"."""
    try:
        yield
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        if "\u00a0" in text:
            hint += "; the file has no-break spaces, which YAML does not take for spaces"
        raise SetupError(f"{source}{line}: {error.problem}{hint}") from None
    except yaml.YAMLError:  # a control character
        raise not_text(source) from None
    except RecursionError:
        raise SetupError(f"{source} is nested too deeply") from None


def as_mapping(data: Any, source: str) -> dict[str, Any]:
    if data and not isinstance(data, dict):
        raise SetupError(f"{source} must hold `key: value` lines at its top level")
    return data or {}


def read_mapping(path: Path, what: str) -> dict[str, Any]:
    source = f"the {what} {path}"
    text = decode(read_bytes(path, what), source)
    with yaml_errors(text, source):
        return as_mapping(load(text)[0], source)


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
