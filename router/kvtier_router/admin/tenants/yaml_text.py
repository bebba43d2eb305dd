"""Edits to a YAML or JSON document that leave every other character where it is.

The parser says where each node starts and ends, and new text is spliced in there. ruamel.yaml's round trip (0.19) is
not used because it loses comments: those before `---`, inside `[...]` or `{...}`, and after a removed list item.
"""

import copy
import json
import math
import re
from typing import Any

import yaml

from kvtier.config.yamlfile import load, with_parser
from kvtier_router.tenancy.yaml_document import YamlDocument

NodePath = tuple[str | int, ...]

_LINE_END = re.compile(r"\r\n|\r|\n|\Z")
_DASH_LINE = re.compile(r"(?<=[\r\n]) *-(?=\s)")


class CannotEdit(Exception):
    """The edited text would not parse to the intended data."""


class _Composer(yaml.BaseLoader):
    """Keeps an alias as a node with its own position, instead of resolving it to its anchor."""

    def __init__(self, parser: Any) -> None:
        super().__init__("")
        vars(self).update(check_event=parser.check_event, peek_event=parser.peek_event, get_event=parser.get_event)

    def compose_node(self, parent: Any, index: Any) -> Any:
        if not self.check_event(yaml.AliasEvent):
            return super().compose_node(parent, index)
        alias = self.get_event()  # type: ignore[no-untyped-call]
        return yaml.ScalarNode("", "", alias.start_mark, alias.end_mark)


class YamlText:
    """Edits `document`, in which every scalar is a string.

    Each edit changes the text and a copy of the data, and raises `CannotEdit` unless the new text parses to that data.
    It works on the text with its long lists folded, and all positions here are in that text.
    """

    def __init__(self, document: YamlDocument) -> None:
        self.document = document
        self._newline = found[0] if (found := _LINE_END.search(document.text)) and found[0] else "\n"

    def set(self, path: NodePath, key: str, value: object) -> None:
        """In the mapping at `path`. A value that is there already must not be a list or mapping of several lines."""
        node, data = self._open(path)
        data[key] = self._parsed(value)
        if old := _child(node, key):
            self._splice(old.start_mark.index, self._end(old), self._inline(value))
        elif node.flow_style:
            self._extend_flow(node, f"{self._inline(key)}: {self._inline(value)}")
        elif isinstance(value, list):
            lines = [f"{key}:", *(f"  - {self._inline(item)}" for item in value)]
            self._add_lines(node, node.value[0][0].start_mark.column, lines)
        else:
            self._add_lines(node, node.value[0][0].start_mark.column, [f"{key}: {self._inline(value)}"])

    def append(self, path: NodePath, item: object) -> None:
        """To the list at `path`, in the style of its last item."""
        node, data = self._open(path)
        data.append(self._parsed(item))
        if node.flow_style:
            self._extend_flow(node, self._inline(item))
            return
        last, column = node.value[-1], len(self._dash(node, len(node.value) - 1)[0]) - 1
        if isinstance(item, dict) and isinstance(last, yaml.MappingNode) and not last.flow_style:
            indent = max(last.start_mark.column - column, 2)
            pairs = [f"{key}: {self._inline(value)}" for key, value in item.items()]
            lines = [("" if number else "-").ljust(indent) + pair for number, pair in enumerate(pairs)]
        else:
            lines = [f"- {self._inline(item)}"]
        self._add_lines(node, column, lines)

    def remove(self, path: NodePath, index: int) -> None:
        """From the list at `path`, which must keep an item. Comments on the item's own lines go with it."""
        node, data = self._open(path, index)
        del data[index]
        index = self._place(node, path, index)
        start, end = node.value[index].start_mark.index, self._end(node.value[index])
        if not node.flow_style:
            self._splice(self._dash(node, index).start(), self._line_end(end).end(), "")
        elif comma := re.compile(r"\s*,\s*").match(self._text, end):
            self._splice(start, comma.end(), "")
        else:
            before = self._end(node.value[index - 1])
            self._splice(start if "#" in self._text[before:start] else before, end, "")

    def _open(self, path: NodePath, index: int = -1) -> tuple[Any, Any]:
        """Start an edit of the collection at `path`, or of its item `index`. Returns its node and its data."""
        key, item, *_ = *path, index, index
        self._folded = self.document.folded(key, int(item))
        self._text = self._folded.text
        self._root: Any = with_parser(self._text, lambda parser: _Composer(parser).get_single_node())
        self._intended: Any = dict(self.document.data)
        node: Any = self._root
        data = self._intended
        for depth, step in enumerate(path):
            node = node.value[self._place(node, path[:depth], step)] if isinstance(step, int) else _child(node, step)
            if not isinstance(node, yaml.CollectionNode):
                raise CannotEdit
            data[step] = copy.copy(data[step])
            data = data[step]
        return node, data

    def _place(self, node: Any, path: NodePath, index: int) -> int:
        """Where item `index` of the list at `path` is in its node, which lacks the items that are folded."""
        if len(path) > 1:
            return index
        start = self._folded.fold(self.document.lists[str(path[0])].starts[index])
        return [item.start_mark.index for item in node.value].index(start)

    def _end(self, node: Any) -> int:
        """After the node's last character. A block's own end mark is at the next node, past any comments."""
        while isinstance(node, yaml.CollectionNode) and not node.flow_style:
            node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
        return len(self._text[: node.end_mark.index].rstrip())

    def _line_end(self, index: int) -> re.Match[str]:
        found = _LINE_END.search(self._text, index)
        assert found
        return found

    def _dash(self, node: Any, index: int) -> re.Match[str]:
        after = self._end(node.value[index - 1]) if index else node.start_mark.index - node.start_mark.column
        if not (found := _DASH_LINE.search(self._text, after)):
            raise CannotEdit
        return found

    def _add_lines(self, node: Any, column: int, lines: list[str]) -> None:
        at = self._line_end(self._end(node)).start()
        self._splice(at, at, "".join(self._newline + " " * column + line for line in lines))

    def _extend_flow(self, node: Any, text: str) -> None:
        if not node.value:
            self._splice(node.end_mark.index - 1, node.end_mark.index - 1, text)
            return
        first, last = node.value[-1] if isinstance(node, yaml.MappingNode) else [node.value[-1]] * 2
        start = first.start_mark
        own_line = not self._text[start.index - start.column : start.index].strip()
        gap = self._newline + " " * start.column if own_line else " "
        self._splice(self._end(last), self._end(last), f",{gap}{text}")

    def _inline(self, value: object) -> str:
        if self._root.flow_style:  # it may be JSON, and must then stay so
            return json.dumps(value, ensure_ascii=False)
        listed = yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, sort_keys=False, width=math.inf)
        return listed.strip()[1:-1]

    def _parsed(self, value: object) -> object:
        return load(f"[{self._inline(value)}]")[0][0]

    def _splice(self, start: int, end: int, new: str) -> None:
        whole = self.document.text
        text = whole[: self._folded.unfold(start)] + new + whole[self._folded.unfold(end) :]
        try:
            document = YamlDocument.parse(text, self.document)
        except yaml.YAMLError:
            raise CannotEdit from None
        if document.data != self._intended:
            raise CannotEdit
        self.document = document


def _child(node: Any, key: str) -> Any:
    return next((value for name, value in node.value if name.value == key), None)
