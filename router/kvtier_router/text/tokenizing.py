"""Text and chats to tokens, with the tokenizer and the template that a worker supplied.

    text    |------- span -------|------- span -------|---- span ----|     looked up first
                                                      |piece|piece|pi|     for a span that is not cached
                                                                   ^^      tokenized

Every cut is safe (`cuts.py`), so a part's tokens depend on its text alone, and the text is its key in the cache.
"""

import asyncio
import itertools
import json
import os
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from msgspec import Struct
from tokenizers import Tokenizer, decoders

from kvtier.core.keys import TOKEN_BYTES, pack_tokens
from kvtier.core.units import MIB
from kvtier.runtime.refusal import invalid
from kvtier_router.request import Chat, ChatPosition
from kvtier_router.tenancy.tenant_cache import CachePartition, TenantCache
from kvtier_router.text.chat_places import ChatOverlap, chars_before, find_overlap
from kvtier_router.text.chat_rendering import ChatRenderer
from kvtier_router.text.cuts import Cuts, find_cuts

os.environ["TOKENIZERS_PARALLELISM"] = "false"  # else one request's pieces would spread over every core

CACHE_BYTES = 256 * MIB
_SPAN_CHARS = 4096
_PIECE_CHARS = 128
_SLICE_CHARS = 32_768  # after this much new text, a request gives up its thread and queues again
# Handing a short prompt to a thread costs as much as the work, so up to these sizes the event loop does it.
_SHORT_CHARS = 65_536
_SHORT_MESSAGES = 64
_SHORT_NEW_CHARS = 1024  # that are not in the cache
_THREADS = ThreadPoolExecutor(min(8, max(2, os.cpu_count() or 1)), "tokenizer")

_Result = TypeVar("_Result")


@dataclass(frozen=True, slots=True)
class Encoded:
    packed: bytes  # as `pack_tokens` makes them, all within the tokenizer's vocabulary
    position_tokens: list[int]  # for each position asked about, the tokens before it


class _Part(Struct, frozen=True, gc=False):
    start: int
    text: str
    packed: bytes


class ModelTokenizer:
    """A model's tokenizer and chat template, with a cache. It is thread-safe, and too slow to make on the loop."""

    def __init__(
        self,
        tokenizer_json: str,
        chat_template: str,
        special_tokens: Mapping[str, str],
        cache_bytes: int = CACHE_BYTES,
        *,
        tool_chat_template: str = "",
        response_template: str = "",
        sampling_defaults: Mapping[str, float] | None = None,
    ) -> None:
        self._tokenizer = tokenizer = Tokenizer.from_str(tokenizer_json)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        if resize := getattr(tokenizer.model, "_resize_cache", None):
            resize(0)  # the library's own cache of words would be shared by all owners
        self.chat_template = chat_template
        self.tool_chat_template = tool_chat_template
        self.response_template = response_template
        self.sampling_defaults = dict(sampling_defaults or {})
        self._renderer = ChatRenderer(chat_template, special_tokens)
        vocab = tokenizer.get_vocab()
        self.vocab_size: int = max(vocab.values(), default=0) + 1
        self.token_texts = _token_texts(tokenizer, list(vocab.values()))
        self.decode: Callable[[list[int]], str] = tokenizer.decode  # which leaves special tokens out
        self._longest_token_chars = max(map(len, vocab), default=1)
        self._cache: TenantCache[bytes] = TenantCache(cache_bytes)
        self._bos_eos = _detach_bos_eos(tokenizer)
        normalize = tokenizer.normalizer.normalize_str if tokenizer.normalizer else str
        self._cuts = find_cuts(json.loads(tokenizer.to_str()), normalize) if self._bos_eos else Cuts()

    async def encode(
        self, scope: bytes, prompt: str | Chat, positions: Sequence[ChatPosition], context_tokens: int, tenant: str = ""
    ) -> Encoded:
        """Calls with the same `scope` share cached work. With an empty scope, nothing is cached or reused.
        Scopes with the same `tenant` have one share of the cache. Without it, each has its own.

        A long prompt is tokenized on a thread, in slices, so that others can pass it and cancelling ends the work.
        """
        on_loop = bool(self._bos_eos) and not positions and _is_short(prompt)
        partition = CachePartition(scope, tenant or scope.hex())
        steps = self._encode_steps(partition, prompt, positions, context_tokens, on_loop=on_loop)
        return (on_loop and _run_slice(steps)) or await _run_in_slices(steps)

    async def overlap(self, partition: CachePartition, chat: Chat, tokens: range, context_tokens: int) -> ChatOverlap:
        """The parts that have these tokens, in a chat that has been encoded."""
        return await _run_in_slices(self._overlap(partition, chat, tokens, context_tokens))

    def forget(self, tenant: str | None) -> None:
        """Drop what is cached for one tenant, or for all."""
        self._cache.clear(tenant)

    def _encode_steps(
        self,
        partition: CachePartition,
        prompt: str | Chat,
        positions: Sequence[ChatPosition],
        context_tokens: int,
        *,
        on_loop: bool,
    ) -> Generator[None, None, Encoded]:
        text = prompt if isinstance(prompt, str) else self._renderer.render(prompt)
        if len(text) > context_tokens * self._longest_token_chars:  # it would take seconds to find that out exactly
            raise invalid(
                f"the prompt has {len(text)} characters, too many for the context length of {context_tokens} tokens"
            )
        if isinstance(prompt, str):
            if positions:
                raise invalid("a cache breakpoint names a message or a tool, but the prompt is plain text")
            if not text:  # else a lone start token would pass for a prompt
                return Encoded(b"", [])
            if not self._bos_eos:
                return Encoded(self._tokenize([text], add_special_tokens=True)[0], [])
            spans = yield from self._spans(partition, text, context_tokens, on_loop=on_loop)
            return Encoded(b"".join([self._bos_eos[0], *(span.packed for span in spans), self._bos_eos[1]]), [])
        spans = yield from self._spans(partition, text, context_tokens, on_loop=on_loop)
        position_tokens: list[int] = []
        for position in positions:
            if len(text) > _SLICE_CHARS:
                yield
            chars = chars_before(position, prompt, text, self._renderer.render)
            position_tokens.append(self._tokens_before(partition, spans, chars))
        return Encoded(b"".join([span.packed for span in spans]), position_tokens)

    def _overlap(
        self, partition: CachePartition, chat: Chat, tokens: range, context_tokens: int
    ) -> Generator[None, None, ChatOverlap]:
        render = self._renderer.render
        text = render(chat)
        spans = yield from self._spans(partition, text, context_tokens)
        steps = find_overlap(
            chat, tokens, lambda at: self._tokens_before(partition, spans, chars_before(at, chat, text, render))
        )
        while (overlap := _run_slice(steps)) is None:
            if len(text) > _SLICE_CHARS:
                yield
        return overlap

    def _spans(
        self, partition: CachePartition, text: str, context_tokens: int, *, on_loop: bool = False
    ) -> Generator[None, None, list[_Part]]:
        """With `on_loop`, its first slice ends before it would tokenize more than the event loop may."""
        parts = list(self._cuts.parts(text, _SPAN_CHARS))
        spans: list[_Part] = []
        new_chars, loop_chars = 0, 0
        for (start, span), packed in zip(parts, self._cache.get(partition, [span for _, span in parts]), strict=True):
            if packed is None:
                if new_chars >= _SLICE_CHARS:
                    if sum(len(done.packed) for done in spans) > context_tokens * TOKEN_BYTES:
                        raise invalid(f"the prompt has more tokens than the context length of {context_tokens}")
                    new_chars = 0
                    yield
                new_chars += len(span)
                texts = [piece for _, piece in self._cuts.parts(span, _PIECE_CHARS)]
                found = self._cache.get(partition, texts)
                if on_loop:
                    loop_chars += sum([len(piece) for piece, known in zip(texts, found, strict=True) if known is None])
                    if loop_chars > _SHORT_NEW_CHARS:
                        on_loop = False
                        yield
                packed = b"".join(self._complete(partition, texts, found))
                if start != parts[-1][0]:  # the last span will have grown by the next turn
                    self._cache.put(partition, [(span, packed)])
            spans.append(_Part(start, span, packed))
        return spans

    def _pieces(self, partition: CachePartition, span: str) -> list[_Part]:
        parts = list(self._cuts.parts(span, _PIECE_CHARS))
        texts = [text for _, text in parts]
        tokens = self._complete(partition, texts, self._cache.get(partition, texts))
        return [_Part(start, text, packed) for (start, text), packed in zip(parts, tokens, strict=True)]

    def _complete(self, partition: CachePartition, texts: list[str], found: list[bytes | None]) -> list[bytes]:
        """The tokens of each text. Those that were not found in the cache are made, and put there."""
        missing = [text for text, packed in zip(texts, found, strict=True) if packed is None]
        new = dict(zip(missing, self._tokenize(missing), strict=True))
        self._cache.put(partition, new.items())
        return [new[text] if packed is None else packed for text, packed in zip(texts, found, strict=True)]

    def _tokenize(self, texts: list[str], *, add_special_tokens: bool = False) -> list[bytes]:
        try:
            encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=add_special_tokens)  # frees the GIL
        except (TypeError, UnicodeError):
            raise invalid("the prompt is not valid Unicode: it has a lone surrogate") from None
        return [pack_tokens(encoding.ids) for encoding in encodings]

    def _tokens_before(self, partition: CachePartition, spans: list[_Part], chars: int) -> int:
        *spans_before, span = (span for span in spans if span.start <= chars)
        chars -= span.start
        *pieces_before, piece = (piece for piece in self._pieces(partition, span.text) if piece.start <= chars)
        chars -= piece.start
        (encoding,) = self._tokenizer.encode_batch([piece.text], add_special_tokens=False)
        offsets = encoding.offsets
        inside = next((index for index, (_, end) in enumerate(offsets) if end > chars), len(offsets))
        return sum(len(part.packed) for part in spans_before + pieces_before) // TOKEN_BYTES + inside


def _is_short(prompt: str | Chat) -> bool:
    """Tools and their calls can be of any size, and measuring them takes as long as rendering them."""
    if isinstance(prompt, str):
        return len(prompt) <= _SHORT_CHARS
    if prompt.tools or prompt.continue_last or len(prompt.messages) > _SHORT_MESSAGES:
        return False
    values = [value for message in prompt.messages for value in message.values()]
    return set(map(type, values)) == {str} and sum(map(len, values)) <= _SHORT_CHARS


async def _run_in_slices(steps: Generator[None, None, _Result]) -> _Result:
    loop = asyncio.get_running_loop()
    while (result := await loop.run_in_executor(_THREADS, lambda: _run_slice(steps))) is None:
        pass
    return result


def _run_slice(steps: Generator[None, None, _Result]) -> _Result | None:
    try:
        next(steps)
    except StopIteration as end:
        result: _Result = end.value
        return result
    return None


def _token_texts(tokenizer: Tokenizer, token_ids: list[int]) -> dict[int, str] | None:
    """The tokens that are whole characters, if a token's text does not depend on its neighbours."""
    if not isinstance(tokenizer.decoder, decoders.ByteLevel):
        return None
    texts = (tokenizer.decode([token_id]) for token_id in token_ids)
    return {token_id: text for token_id, text in zip(token_ids, texts, strict=True) if "\ufffd" not in text}


def _detach_bos_eos(tokenizer: Tokenizer) -> tuple[bytes, bytes] | None:
    """The packed tokens that the post-processor puts before and after a text. If it does no more, it is removed."""
    probe, processor = "a probe", tokenizer.post_processor
    framed = tokenizer.encode(probe)
    tokenizer.post_processor = None
    bare = tokenizer.encode(probe).ids
    start = len(list(itertools.takewhile(bool, framed.special_tokens_mask)))
    end = start + len(bare)
    if processor is None or (bare and framed.ids[start:end] == bare and all(framed.special_tokens_mask[end:])):
        return pack_tokens(framed.ids[:start]), pack_tokens(framed.ids[end:])
    tokenizer.post_processor = processor
    return None
