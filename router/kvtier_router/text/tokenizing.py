"""Text and chats to tokens, with the tokenizer and the template that a worker supplied.

    text    |------- span -------|------- span -------|---- span ----|     looked up first
                                                      |piece|piece|pi|     for a span that is not cached
                                                                   ^^      tokenized

Every cut is safe (`cuts.py`), so a part's tokens depend on its text alone, and the text is its key in the cache.
A chat's text has marks where it only looks like a control token (`control_tokens.py`), and so has the key.
"""

import asyncio
import functools
import itertools
import json
import os
import sys
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self, TypeVar

from msgspec import Struct
from tokenizers import Tokenizer, decoders

from kvtier.core.keys import TOKEN_BYTES, pack_tokens, unpack_tokens
from kvtier.core.units import MIB
from kvtier.runtime.refusal import invalid
from kvtier.v1.worker_pb2 import GetTokenizerResponse
from kvtier_router.request import Chat, ChatPosition, ContextOverflow
from kvtier_router.tenancy.tenant_cache import CachePartition, TenantCache
from kvtier_router.text.chat_places import ChatOverlap, chars_before, find_overlap
from kvtier_router.text.chat_rendering import ChatRenderer
from kvtier_router.text.control_tokens import ControlTokens
from kvtier_router.text.cuts import Cuts, find_cuts
from kvtier_router.text.marks import MarkedEncoder, unmarked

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


class _Job(Struct, frozen=True, gc=False):
    partition: CachePartition
    marked: bool  # if not, whatever the tokenizer takes for a control token is one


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
        control = ControlTokens(tokenizer, [chat_template, tool_chat_template], special_tokens)
        self._renderer = ChatRenderer(chat_template, special_tokens, tool_chat_template, control)
        self.dialect = self._renderer.dialect
        added = tokenizer.get_added_tokens_decoder()
        self.added_tokens: dict[str, int] = {token.content: token_id for token_id, token in added.items()}
        self.special_ids: frozenset[int] = frozenset(token_id for token_id, token in added.items() if token.special)
        vocab = tokenizer.get_vocab()
        self.vocab_size: int = max(vocab.values(), default=0) + 1
        self.token_texts = _token_texts(tokenizer, list(vocab.values()))
        self.decode: Callable[[list[int]], str] = tokenizer.decode  # which leaves special tokens out
        self.decode_all: Callable[[list[int]], str] = functools.partial(tokenizer.decode, skip_special_tokens=False)
        self.token_name: Callable[[int], str | None] = tokenizer.id_to_token
        self._longest_token_chars = max(map(len, vocab), default=1)
        self._cache: TenantCache[bytes] = TenantCache(cache_bytes)
        self._bos_eos = _detach_bos_eos(tokenizer)
        self.bos_tokens = len(self._bos_eos[0]) // TOKEN_BYTES if self._bos_eos else 0  # put before a text prompt
        self._marked = MarkedEncoder(tokenizer, control.ids)
        normalize = tokenizer.normalizer.normalize_str if tokenizer.normalizer else str
        self._cuts = find_cuts(json.loads(tokenizer.to_str()), normalize) if self._bos_eos else Cuts()

    @classmethod
    def of(cls, files: GetTokenizerResponse) -> Self:
        return cls(
            files.tokenizer_json,
            files.chat_template,
            files.special_tokens,
            tool_chat_template=files.tool_chat_template,
            response_template=files.response_template,
            sampling_defaults=files.sampling_defaults,
        )

    async def encode(
        self,
        scope: bytes,
        prompt: str | Chat,
        positions: Sequence[ChatPosition],
        context_tokens: int,
        tenant: str = "",
        special_tokens: bool = False,
    ) -> Encoded:
        """Calls with the same `scope` share cached work. With an empty scope, nothing is cached or reused.
        Scopes with the same `tenant` have one share of the cache. Without it, each has its own.
        Text in a chat that spells a control token is plain text, unless the chat may have `special_tokens`.

        A long prompt is tokenized on a thread, in slices, so that others can pass it and cancelling ends the work.
        """
        on_loop = bool(self._bos_eos) and not positions and _is_short(prompt)
        job = _job(scope, tenant or scope.hex(), marked=not special_tokens and not isinstance(prompt, str))
        steps = self._encode_steps(job, prompt, positions, context_tokens, on_loop=on_loop)
        return (on_loop and _run_slice(steps)) or await _run_in_slices(steps)

    def chat_ids(self, chat: Chat, special_tokens: bool = False) -> list[int]:
        """The tokens that `encode` gives, on the caller's thread, without the cache or a context length."""
        steps = self._encode_steps(_job(b"", "", marked=not special_tokens), chat, [], sys.maxsize, on_loop=False)
        while (encoded := _run_slice(steps)) is None:
            pass
        return unpack_tokens(encoded.packed)

    async def overlap(
        self, partition: CachePartition, chat: Chat, tokens: range, context_tokens: int, special_tokens: bool = False
    ) -> ChatOverlap:
        """The parts that have these tokens, in a chat that has been encoded."""
        job = _job(partition.scope, partition.tenant, marked=not special_tokens)
        return await _run_in_slices(self._overlap(job, chat, tokens, context_tokens))

    def without_bos_eos(self, packed: bytes) -> bytes:
        """A text prompt's tokens, without those that the tokenizer puts around any text."""
        if not self._bos_eos:
            raise invalid("add_special_tokens cannot be false with this model's tokenizer; leave it out")
        return packed[len(self._bos_eos[0]) : len(packed) - len(self._bos_eos[1])]

    def forget(self, tenant: str | None) -> None:
        """Drop what is cached for one tenant, or for all."""
        self._cache.clear(tenant)

    def _encode_steps(
        self,
        job: _Job,
        prompt: str | Chat,
        positions: Sequence[ChatPosition],
        context_tokens: int,
        *,
        on_loop: bool,
    ) -> Generator[None, None, Encoded]:
        if isinstance(prompt, str):
            text = prompt
        elif on_loop and (rendered := self._renderer.render_unless_suspect(prompt, not job.marked)) is not None:
            text = rendered
        else:
            if on_loop:
                on_loop = False
                yield
            text = self._renderer.render(prompt, not job.marked)
        if len(text) > context_tokens * self._longest_token_chars:  # it would take seconds to count them exactly
            fewest_tokens = -(-len(unmarked(text)) // self._longest_token_chars)
            if fewest_tokens > context_tokens:
                raise ContextOverflow(context_tokens, fewest_tokens, exact=False)
        if isinstance(prompt, str):
            if positions:
                raise invalid("a cache breakpoint names a message or a tool, but the prompt is plain text")
            if not text:  # else a lone start token would pass for a prompt
                return Encoded(b"", [])
            if not self._bos_eos:
                return Encoded(self._tokenize([text], add_special_tokens=True)[0], [])
            spans = yield from self._spans(job, text, context_tokens, on_loop=on_loop)
            return Encoded(b"".join([self._bos_eos[0], *(span.packed for span in spans), self._bos_eos[1]]), [])
        spans = yield from self._spans(job, text, context_tokens, on_loop=on_loop)
        position_tokens: list[int] = []
        for position in positions:
            if len(text) > _SLICE_CHARS:
                yield
            chars = chars_before(position, prompt, text, lambda chat: self._renderer.render(chat, not job.marked))
            position_tokens.append(self._tokens_before(job, spans, chars))
        return Encoded(b"".join([span.packed for span in spans]), position_tokens)

    def _overlap(self, job: _Job, chat: Chat, tokens: range, context_tokens: int) -> Generator[None, None, ChatOverlap]:
        render = functools.partial(self._renderer.render, special_tokens=not job.marked)
        text = render(chat)
        spans = yield from self._spans(job, text, context_tokens)
        steps = find_overlap(
            chat, tokens, lambda at: self._tokens_before(job, spans, chars_before(at, chat, text, render))
        )
        while (overlap := _run_slice(steps)) is None:
            if len(text) > _SLICE_CHARS:
                yield
        return overlap

    def _spans(
        self, job: _Job, text: str, context_tokens: int, *, on_loop: bool = False
    ) -> Generator[None, None, list[_Part]]:
        """With `on_loop`, its first slice ends before it would tokenize more than the event loop may."""
        parts = self._cuts.parts(text, _SPAN_CHARS)
        spans: list[_Part] = []
        new_chars, loop_chars = 0, 0
        for (start, span), packed in zip(
            parts, self._cache.get(job.partition, [span for _, span in parts]), strict=True
        ):
            if packed is None:
                if new_chars >= _SLICE_CHARS:
                    if (tokens := sum(len(done.packed) for done in spans) // TOKEN_BYTES) > context_tokens:
                        raise ContextOverflow(context_tokens, tokens, exact=False)
                    new_chars = 0
                    yield
                new_chars += len(span)
                texts = [piece for _, piece in self._cuts.parts(span, _PIECE_CHARS)]
                found = self._cache.get(job.partition, texts)
                if on_loop:
                    loop_chars += sum([len(piece) for piece, known in zip(texts, found, strict=True) if known is None])
                    if loop_chars > _SHORT_NEW_CHARS:
                        on_loop = False
                        yield
                packed = b"".join(self._complete(job, texts, found))
                if start != parts[-1][0]:  # the last span will have grown by the next turn
                    self._cache.put(job.partition, [(span, packed)])
            spans.append(_Part(start, span, packed))
        return spans

    def _pieces(self, job: _Job, span: str) -> list[_Part]:
        parts = self._cuts.parts(span, _PIECE_CHARS)
        texts = [text for _, text in parts]
        tokens = self._complete(job, texts, self._cache.get(job.partition, texts))
        return [_Part(start, text, packed) for (start, text), packed in zip(parts, tokens, strict=True)]

    def _complete(self, job: _Job, texts: list[str], found: list[bytes | None]) -> list[bytes]:
        """The tokens of each text. Those that were not found in the cache are made, and put there."""
        missing = [text for text, packed in zip(texts, found, strict=True) if packed is None]
        new = dict(zip(missing, self._tokenize(missing, marked=job.marked), strict=True))
        self._cache.put(job.partition, new.items())
        return [new[text] if packed is None else packed for text, packed in zip(texts, found, strict=True)]

    def _tokenize(self, texts: list[str], *, add_special_tokens: bool = False, marked: bool = False) -> list[bytes]:
        try:
            encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=add_special_tokens)  # frees the GIL
        except (TypeError, UnicodeError):
            raise invalid("the prompt is not valid Unicode: it has a lone surrogate") from None
        if marked:
            correct = self._marked.correct
            return [pack_tokens(correct(text, each.ids)) for text, each in zip(texts, encodings, strict=True)]
        return [pack_tokens(encoding.ids) for encoding in encodings]

    def _tokens_before(self, job: _Job, spans: list[_Part], chars: int) -> int:
        *spans_before, span = (span for span in spans if span.start <= chars)
        chars -= span.start
        *pieces_before, piece = (piece for piece in self._pieces(job, span.text) if piece.start <= chars)
        chars -= piece.start
        (encoding,) = self._tokenizer.encode_batch([piece.text], add_special_tokens=False)
        if pack_tokens(encoding.ids) == piece.packed:
            offsets = encoding.offsets
            inside = next((index for index, (_, end) in enumerate(offsets) if end > chars), len(offsets))
        else:  # it has a mark or a look-alike
            inside = self._marked.tokens_before(piece.text, chars)
        return sum(len(part.packed) for part in spans_before + pieces_before) // TOKEN_BYTES + inside


def _job(scope: bytes, tenant: str, *, marked: bool) -> _Job:
    """A look-alike of a control token has other tokens in marked text, so the two kinds share no entry."""
    return _Job(CachePartition(scope and scope + (b"m" if marked else b"u"), tenant), marked)


def _is_short(prompt: str | Chat) -> bool:
    """Tools and their calls can be of any size, and measuring them takes as long as rendering them."""
    if isinstance(prompt, str):
        return len(prompt) <= _SHORT_CHARS
    if prompt.tools or prompt.continue_last or len(prompt.messages) > _SHORT_MESSAGES:
        return False
    values = list(itertools.chain.from_iterable(map(dict.values, prompt.messages)))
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
