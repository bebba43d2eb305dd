"""How large a prompt is, found out at a small part of the cost of rendering or tokenizing it."""

import itertools
from collections.abc import Callable, Iterator

import msgspec

from kvtier_router.request import Chat

# Handing a short prompt to a thread costs as much as the work, so up to these sizes the event loop does it.
_SHORT_CHARS = 65_536
_SHORT_MESSAGES = 64
_SHORT_VARIABLE_CHARS = 64
# Above these, a single step of a template, such as `tojson`, can take too much time or memory for a thread.
_LARGE_CHARS = 8 << 20
_LARGE_VALUES = 100_000

_SAMPLE_CHARS = 1024
_SAMPLE_EVERY_CHARS = 32 * _SAMPLE_CHARS
_WINDOW_CHARS = 16_384
_TOKENS_FOR_A_CUT = 4  # more than it adds, though it splits a word


def is_short(prompt: str | Chat) -> bool:
    """Tools and their calls can be of any size, and measuring them takes as long as rendering them."""
    if isinstance(prompt, str):
        return len(prompt) <= _SHORT_CHARS
    if prompt.tools or prompt.continue_last or prompt.has_images or len(prompt.messages) > _SHORT_MESSAGES:
        return False
    if prompt.template_kwargs and not _are_short(prompt.template_kwargs):
        return False
    values = list(itertools.chain.from_iterable(map(dict.values, prompt.messages)))
    return set(map(type, values)) == {str} and sum(map(len, values)) <= _SHORT_CHARS


def _are_short(variables: dict[str, object]) -> bool:
    return len(variables) <= _SHORT_MESSAGES and all(
        not isinstance(value, dict | list) and len(f"{name}{value}") <= _SHORT_VARIABLE_CHARS
        for name, value in variables.items()
    )


def is_large(chat: Chat) -> bool:
    if sum(map(len, chat.messages)) > _LARGE_VALUES:
        return True
    values = list(itertools.chain.from_iterable(map(dict.values, chat.messages)))
    nested = [value for value in values if type(value) is not str]
    try:
        data = msgspec.json.encode([chat.tools, chat.template_kwargs, nested])
    except (ValueError, TypeError, RecursionError):  # rendering says what is wrong
        return False
    if len(data) + sum([len(value) for value in values if type(value) is str]) > _LARGE_CHARS:
        return True
    return len(data) > _LARGE_VALUES and sum(map(data.count, b",[{")) > _LARGE_VALUES


def likely_tokens(text: str, count: Callable[[str], int]) -> int:
    """From samples that are spread over the text."""
    starts = range(0, len(text), max(_SAMPLE_EVERY_CHARS, len(text) // 64))
    samples = [text[start : start + _SAMPLE_CHARS] for start in starts]
    return sum(map(count, samples)) * len(text) // sum(map(len, samples))


def fewest_tokens(text: str, count: Callable[[str], int]) -> Iterator[int]:
    """A rising count that the text's tokens do not fall below. It comes from windows, which take little memory.

    A cut at any place changes the tokens near it, so a fifth is taken off.
    """
    tokens = 0
    for start in range(0, len(text), _WINDOW_CHARS):
        tokens += max(count(text[start : start + _WINDOW_CHARS]) - _TOKENS_FOR_A_CUT, 0)
        yield tokens * 4 // 5
