"""An `Encoder` in a child process, for a chat that is large or slow to render, and for a long text without a cut.

Marks differ between processes, so a marked text travels as the parts between its marks.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from kvtier.core.units import MIB
from kvtier.runtime.killable import KillableProcess, OverLimit
from kvtier.runtime.refusal import Refusal, invalid
from kvtier_router.request import AfterTool, Chat, ChatPosition, InMessage
from kvtier_router.text.encoder import Encoder, EncoderFiles
from kvtier_router.text.marks import MARK, unmarked
from kvtier_router.text.pools import FairChildren


@dataclass(frozen=True, slots=True)
class _Limits:
    work: str
    advice: str
    cpu_s: float
    memory_bytes: int


_RENDERING = _Limits("rendering this chat with the model's template", "send fewer messages or tools", 60, 320 * MIB)
_TOKENIZING = _Limits("tokenizing this prompt", "shorten it", 30, 640 * MIB)  # a million tokens take 470 MiB
_MAX_UNCUT_CHARS = 12_000_000  # more would only fill that memory, and then fail
_CHILDREN = FairChildren("tokenizer", 3, _TOKENIZING.memory_bytes)


@dataclass(frozen=True, slots=True, repr=False)
class ChildEncoder:
    """The router's side, for one tenant's requests."""

    files: EncoderFiles
    tenant: str

    async def render(self, chat: Chat, special_tokens: bool, max_chars: int) -> str | int:
        """The text, or only its length if that is above `max_chars`."""
        parts = await self._call(_RENDERING, _render, lambda: (_json(chat), special_tokens, max_chars))
        return parts if isinstance(parts, int) else MARK.join(parts)

    async def chars_before(self, position: ChatPosition, chat: Chat, special_tokens: bool) -> int:
        place = (position.index, None) if isinstance(position, AfterTool) else (position.index, position.chars)
        is_tool = isinstance(position, AfterTool)
        chars: int = await self._call(_RENDERING, _chars_before, lambda: (_json(chat), special_tokens, is_tool, *place))
        return chars

    async def tokenize(self, text: str, add_special_tokens: bool, marked: bool) -> bytes:
        if len(text) > _MAX_UNCUT_CHARS:
            raise invalid(
                f"the prompt has {len(text)} characters that must be tokenized at once; the limit is {_MAX_UNCUT_CHARS}"
            )
        packed: bytes = await self._call(_TOKENIZING, _tokenize, lambda: (text.split(MARK), add_special_tokens, marked))
        return packed

    async def _call(
        self, limits: _Limits, function: Callable[..., Any], arguments: Callable[[], tuple[Any, ...]]
    ) -> Any:
        """The arguments are copies, so a request makes them only when its turn has come."""

        def work(process: KillableProcess, abandoned: Callable[[], bool]) -> Any:
            try:
                return process.call(
                    function, *arguments(), cpu_s=limits.cpu_s, memory_bytes=limits.memory_bytes, abandoned=abandoned
                )
            except OverLimit as limit:
                raise invalid(f"{limits.work} {limit}; {limits.advice}") from None
            except UnicodeError:
                raise invalid("the prompt is not valid Unicode: it has a lone surrogate") from None
            except ValueError as refusal:
                raise invalid(str(refusal)) from None

        return await _CHILDREN.run(self.tenant, work, _load, self.files)


def _json(chat: Chat) -> bytes:
    """Unlike msgpack, it holds integers of any size."""
    try:
        return msgspec.json.encode(chat)
    except RecursionError:
        raise invalid("the chat's values are nested too deeply") from None


# The rest runs in the child.
_encoder: Encoder


def _load(files: EncoderFiles) -> None:
    global _encoder
    _encoder = Encoder(files)


def _refusing(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Refusal as refusal:
            raise ValueError(refusal.message) from None

    return wrapper


@_refusing
def _render(chat_json: bytes, special_tokens: bool, max_chars: int) -> list[str] | int:
    text = _encoder.renderer.render(msgspec.json.decode(chat_json, type=Chat), special_tokens)
    return chars if (chars := len(unmarked(text))) > max_chars else text.split(MARK)


@_refusing
def _chars_before(chat_json: bytes, special_tokens: bool, is_tool: bool, index: int, chars: int | None) -> int:
    chat, position = msgspec.json.decode(chat_json, type=Chat), AfterTool(index) if is_tool else InMessage(index, chars)
    return _encoder.chars_before(position, chat, _encoder.renderer.render(chat, special_tokens), special_tokens)


@_refusing
def _tokenize(parts: list[str], add_special_tokens: bool, marked: bool) -> bytes:
    return _encoder.tokenize([MARK.join(parts)], add_special_tokens=add_special_tokens, marked=marked)[0]
