"""Keeps a chat's text from spelling the tokens that give a prompt its structure, by putting marks in it (`marks.py`).

1. One search of all the chat's strings. Most chats end here, and are rendered as they are.
2. Whole tokens are marked.
3. A fragment, such as `<|im_` at a string's end, is harmful only if the template puts the rest beside it. So the
   chat is rendered again with the fragments marked. That text is taken if its control tokens differ.
"""

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec
from jinja2 import TemplateError, nodes
from tokenizers import Tokenizer
from transformers.utils.chat_template_utils import _compile_jinja_template

from kvtier.runtime.refusal import invalid
from kvtier_router.request import Chat
from kvtier_router.text.budget import check_budget
from kvtier_router.text.marks import MARK

MAX_MARKS = 500_000  # each is several tokens of the prompt
_MAX_TOKEN_CHARS = 64  # a longer token is known by its beginning, which bounds the nesting of the patterns
_SEARCH_CHARS = 1 << 18  # a search holds the GIL
_ROLES = frozenset({"system", "developer", "user", "assistant", "tool"})
_to_json = msgspec.json.Encoder().encode


@dataclass(frozen=True, slots=True)
class _Spelling:
    """How the strings of a chat stand in the one text that is searched."""

    escape: Callable[[str], str]
    edge: str  # on each side of a string
    blank: str
    not_a_list: str = ""  # after a `[`: it does not open a list


_JOINED = _Spelling(re.escape, r"\x00", r"\s")
_JSON = _Spelling(
    lambda text: re.escape(_to_json(text).decode()[1:-1]), '"', r"(?:\s|\\[nrtf]|\\u00[01].)", r'(?<!\w":\[)'
)


@dataclass(slots=True)
class _TemplateText:
    literals: set[str]
    words: set[str]  # the keys and values that a template may look for
    removed: set[str]  # what it takes out of a string, so that the text on both sides meets


class ControlTokens:
    """A model's special tokens, and the added tokens that its templates spell, unless they are white space."""

    def __init__(self, tokenizer: Tokenizer, templates: Iterable[str], special_tokens: Mapping[str, str]) -> None:
        template = _read(templates)
        spelled = "\0".join([*template.literals, *special_tokens.values()])
        control = {
            token_id: token.content
            for token_id, token in tokenizer.get_added_tokens_decoder().items()
            if token.special or (token.content in spelled and not token.content.isspace())
        }
        self.ids = frozenset(control)
        tokens = {token[:_MAX_TOKEN_CHARS] for token in control.values()}
        endings = _endings(tokens, template.literals)
        # A role completes Phi's `'<|' + role + '|>'` on purpose.
        words = {word for word in template.words | _ROLES if any(_agree(word, ending) for ending in endings)}
        self._joined, self._json = (
            _suspects(tokens, endings, words, template.removed, spelling) for spelling in (_JOINED, _JSON)
        )
        self._whole = re.compile("|".join(_starts(tokens, lambda rests: _tree(rests, re.escape))) or "(?!)")
        self._fragment = re.compile("|".join(pattern.pattern for _, pattern in self._joined) or "(?!)")
        self._real = re.compile(
            "|".join(
                [
                    *(re.escape(token) + f"(?!{MARK})" for token in tokens if len(token) == 1),
                    _tree({token for token in tokens if len(token) > 1}, re.escape),
                ]
            )
        )

    def is_suspect(self, chat: Chat, joined: str | None) -> bool:
        """Whether it has a token or a fragment. `joined` is None or `joined_strings(chat)`."""
        if joined is not None:
            text, patterns = joined, self._joined
        else:
            try:
                text, patterns = _to_json([chat.messages, chat.tools, chat.template_kwargs]).decode(), self._json
            except (ValueError, TypeError, RecursionError):  # such as for a lone surrogate
                return True
        for first, pattern in patterns:  # noqa: SIM110 - `any` would double the cost for most chats
            if first in text and next(_matches(pattern, text), None):
                return True
        return False

    def has_token(self, text: str) -> bool:
        return bool(self._whole.search(text))

    def marked_text(self, chat: Chat, render: Callable[[Chat], str]) -> str:
        """What `render` makes of the chat, with marks."""
        chat = _marked(chat, _Marker(self._whole))
        text = render(chat)
        marker = _Marker(self._fragment)
        cautious = _marked(chat, marker)
        if marker.marks and self._tokens_in(other := render(cautious)) != self._tokens_in(text):
            return other
        return text

    def _tokens_in(self, text: str) -> list[str]:
        return [match[0] for match in _matches(self._real, text)]


def joined_strings(chat: Chat) -> str | None:
    """The values of the messages, if those are strings and the chat has nothing else. The keys are left out."""
    if chat.tools or chat.template_kwargs:
        return None
    try:
        return "\0".join(["", *itertools.chain.from_iterable(map(dict.values, chat.messages)), ""])
    except TypeError:
        return None


class _Marker:
    """Copies JSON values, with a mark after each match in their strings and keys."""

    def __init__(self, pattern: re.Pattern[str]) -> None:
        self._pattern = pattern
        self.marks = 0

    def copy(self, value: Any) -> Any:
        if isinstance(value, str):
            if len(value) <= _SEARCH_CHARS and not self._pattern.search("\0" + value):
                return value
            matches = itertools.islice(_matches(self._pattern, "\0" + value), MAX_MARKS + 1)
            places = [match.end() - 1 for match in matches]
            self.marks += len(places)
            if self.marks > MAX_MARKS:
                raise invalid(f"the chat spells special tokens more than {MAX_MARKS} times, which is the limit")
            return MARK.join([value[start:end] for start, end in itertools.pairwise([0, *places, len(value)])])
        check_budget()
        if isinstance(value, dict):
            return {self.copy(key): self.copy(item) for key, item in value.items()}
        return [self.copy(item) for item in value] if isinstance(value, list | tuple) else value


def _matches(pattern: re.Pattern[str], text: str) -> Iterator[re.Match[str]]:
    """In windows that overlap by more than a token, even an escaped one."""
    start = 0
    while start < len(text):
        end = start + _SEARCH_CHARS
        for match in pattern.finditer(text, start, end + 8 * _MAX_TOKEN_CHARS):
            if match.start() >= start + _SEARCH_CHARS:
                break
            end = max(end, match.end())
            yield match
        start = end
        check_budget()


def _marked(chat: Chat, marker: _Marker) -> Chat:
    try:
        variables = {name: marker.copy(value) for name, value in chat.template_kwargs.items()}
        messages, tools = marker.copy(chat.messages), marker.copy(chat.tools)
    except RecursionError:
        raise invalid("the chat's values are nested too deeply") from None
    return replace(chat, messages=messages, tools=tools, template_kwargs=variables)


def _read(templates: Iterable[str]) -> _TemplateText:
    text = _TemplateText(set(), set(), set())
    for template in templates:
        try:
            tree = _compile_jinja_template("").environment.parse(template)
        except TemplateError:  # each render will say so
            continue
        constants = {node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)}
        text.literals |= constants | {node.data for node in tree.find_all(nodes.TemplateData)}
        text.words |= constants | {node.attr for node in tree.find_all(nodes.Getattr)}
        for call in tree.find_all((nodes.Call, nodes.Filter)):
            name = call.name if isinstance(call, nodes.Filter) else getattr(call.node, "attr", "")
            match name, [getattr(argument, "value", None) for argument in call.args]:
                case ("split" | "rsplit", [str(removed), *_]) | ("replace", [str(removed), "", *_]) if removed:
                    text.removed.add(removed)
    return text


def _endings(tokens: Collection[str], literals: Collection[str]) -> set[str]:
    """What would complete a token that the template begins, as with `'<' ~ key ~ '>'`."""
    tails = {literal[-chars:] for literal in literals for chars in range(1, _MAX_TOKEN_CHARS)}
    return {token[chars:] for token in tokens for chars in range(1, len(token)) if token[:chars] in tails}


def _agree(word: str, ending: str) -> bool:
    return word.isidentifier() and ending.lower().startswith(word.lower())


def _suspects(
    tokens: Collection[str], endings: Collection[str], words: Collection[str], removed: Collection[str], how: _Spelling
) -> list[tuple[str, re.Pattern[str]]]:
    """Patterns that match up to where a mark belongs, each with the one character that it starts with.

    They are kept apart because `re` skips quickly to a single first character, but not to one of several.
    """
    end = rf"{how.blank}*+(?:{how.edge}|\Z)"
    cut = "|".join([end, *map(how.escape, removed)])

    def whole_or_cut(rests: Collection[str], cut: str, bare: str) -> str:
        """Templates change the case of some strings."""
        return f"(?i:{_tree(rests, how.escape)}|{_tree(rests, how.escape, partly=True)}(?:{cut}){bare})"

    def after_first(rests: Collection[str]) -> str:
        """In code and markup, one look at the next character rules out most places."""
        nexts = "".join(sorted({re.escape(_first_char(text[0], how)) for text in (*rests, *removed) if text}))
        guard = "" if "" in rests else rf"(?i:(?![^{nexts}{how.edge}\s\\]))"
        return guard + "(?:" + whole_or_cut(rests, cut, f"|{how.not_a_list}(?:{cut})") + ")"

    starts = _starts(tokens, after_first, how.escape)
    firsts = sorted({token[0] for token in tokens})
    patterns = [(_first_char(first, how), start) for first, start in zip(firsts, starts, strict=True)]
    if endings:
        no_word = "".join(rf"(?!{how.escape(word)}(?:{how.edge}|\Z))" for word in sorted(words))
        pattern = f"{how.edge}{no_word}{how.blank}*+(?={whole_or_cut(endings, end, '')})"
        patterns.append(('"' if how is _JSON else "\0", pattern))
    return [(first, re.compile(pattern)) for first, pattern in patterns]


def _first_char(char: str, how: _Spelling) -> str:
    return _to_json(char).decode()[1] if how is _JSON else char


def _starts(
    tokens: Collection[str], rest: Callable[[set[str]], str], escape: Callable[[str], str] = re.escape
) -> list[str]:
    """For each first character of a token, a pattern that takes only that character, as tokens may overlap."""
    return [f"{escape(first)}(?={rest(rests)})" for first, rests in _by_first_char(tokens).items()]


def _tree(texts: Collection[str], escape: Callable[[str], str], *, partly: bool = False) -> str:
    """Matches any of the texts, or `partly` any beginning of one, at a cost that does not grow with their number."""
    if "" in texts and not partly:
        return ""
    branches = []
    for first, rests in _by_first_char(texts).items():
        if not partly:
            branches.append(escape(first) + _tree(rests, escape))
        else:
            branches.append(escape(first) + (f"(?:{_tree(rests, escape, partly=True)})?" if any(rests) else ""))
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches) or '(?!)'})"


def _by_first_char(texts: Collection[str]) -> dict[str, set[str]]:
    groups = itertools.groupby(sorted(filter(None, texts)), lambda text: text[0])
    return {first: {text[1:] for text in group} for first, group in groups}
