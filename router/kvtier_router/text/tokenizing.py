"""Text and chats to tokens, with the tokenizer and the template that a worker supplied.

    text    |------- span -------|------- span -------|---- span ----|     looked up first
                                                      |piece|piece|pi|     for a span that is not cached
                                                                   ^^      tokenized

Every cut is safe (`cuts.py`), so a part's tokens depend on its text alone, and the text is its key in the cache.
A chat's text has marks where it only looks like a control token (`control_tokens.py`), and so has the key.
The work is done in steps (`steps.py`). A short prompt's first step, often its only one, runs on the event loop.
"""

import bisect
import contextlib
import functools
import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from msgspec import Struct
from tokenizers import Tokenizer, decoders

from kvtier.core.keys import TOKEN_BYTES, unpack_tokens
from kvtier.core.units import MIB
from kvtier.fairness.tenant_cache import CachePartition, Epoch, TenantCache
from kvtier.runtime.refusal import invalid
from kvtier.v1.worker_pb2 import GetTokenizerResponse
from kvtier_router.request import Chat, ChatPosition, ContextOverflow
from kvtier_router.text.budget import OverBudget, within
from kvtier_router.text.chat_places import ChatOverlap, find_overlap
from kvtier_router.text.child_encoder import ChildEncoder
from kvtier_router.text.cuts import Cuts, find_cuts
from kvtier_router.text.encoder import Encoder, EncoderFiles
from kvtier_router.text.marks import unmarked
from kvtier_router.text.sizes import fewest_tokens, is_large, is_short, likely_tokens
from kvtier_router.text.steps import Notice, Steps, next_step, run_steps, without_child

CACHE_BYTES = 256 * MIB
_SPAN_CHARS = 4096
_PIECE_CHARS = 128
_SLICE_CHARS = 32_768  # after this much new text, a request gives up its thread and queues again
_PASSING_CHARS = 4 * _SLICE_CHARS  # a prompt with no more new text waits for no long one
_SHORT_NEW_CHARS = 1024  # that are not in the cache, and that the event loop may tokenize
_LOOP_CPU_S, _THREAD_CPU_S = 0.005, 0.25  # for a template
# The tokenizer cannot be interrupted, and takes up to 300 bytes for a token. These bound one call on a thread.
_UNMEASURED_CHARS = 65_536
_THREAD_BYTES, _THREAD_TOKENS = 512 * 1024, 160_000
_MAX_CHARS_PER_TOKEN, _LEAST_MAX_CHARS = 32, 32 << 20  # of the context length, for a rendered chat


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
    context_tokens: int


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
        max_images: int = 0,
        image_placeholder: str = "",
    ) -> None:
        self._files = EncoderFiles(
            tokenizer_json.encode(), chat_template, tool_chat_template, dict(special_tokens), image_placeholder
        )
        self._encoder = Encoder(self._files)
        tokenizer = self._encoder.tokenizer
        self.chat_template = chat_template
        self.tool_chat_template = tool_chat_template
        self.response_template = response_template
        self.sampling_defaults = dict(sampling_defaults or {})
        self._renderer = self._encoder.renderer
        self.dialect = self._renderer.dialect
        self.max_images = max_images
        self.image_markers = self._renderer.image_markers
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
        self.cache: TenantCache[bytes] = TenantCache(cache_bytes)
        self._bos_eos = self._encoder.bos_eos
        self.bos_tokens = len(self._bos_eos[0]) // TOKEN_BYTES if self._bos_eos else 0  # put before a text prompt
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
            max_images=files.max_images,
            image_placeholder=files.image_placeholder,
        )

    async def encode(
        self,
        scope: bytes,
        prompt: str | Chat,
        positions: Sequence[ChatPosition],
        context_tokens: int,
        tenant: str = "",
        special_tokens: bool = False,
        caller: str = "",
        epoch: Epoch | None = None,
    ) -> Encoded:
        """Calls with the same `scope` share cached work. With an empty scope, nothing is cached or reused.
        Scopes with the same `tenant` have one share of the cache. Without it, each has its own.
        Once its `epoch` has ended, a call adds nothing to the cache.
        Text in a chat that spells a control token is plain text, unless the chat may have `special_tokens`.

        The work counts against the `caller`, who may be one of a group that shares a cache. Cancelling ends it.
        """
        on_loop = bool(self._bos_eos) and not positions and is_short(prompt)
        marked = not special_tokens and not isinstance(prompt, str)
        job = _job(CachePartition(scope, tenant or scope.hex(), epoch), context_tokens, marked=marked)
        steps = self._encode_steps(job, prompt, positions, on_loop=on_loop)
        if on_loop and isinstance(encoded := next_step(steps), Encoded):
            return encoded
        afresh = functools.partial(self._encode_steps, job, prompt, positions, on_loop=False)
        return await run_steps(steps, ChildEncoder(self._files, caller or job.partition.tenant), afresh)

    def chat_ids(self, chat: Chat, special_tokens: bool = False) -> list[int]:
        """The tokens that `encode` gives, on the caller's thread, without the cache or any limit."""
        parts = self._cuts.parts(self._renderer.render(chat, special_tokens), _SPAN_CHARS)
        return unpack_tokens(b"".join(self._tokenize([text], marked=not special_tokens)[0] for _, text in parts))

    async def overlap(
        self,
        partition: CachePartition,
        chat: Chat,
        tokens: range,
        context_tokens: int,
        special_tokens: bool = False,
        caller: str = "",
    ) -> ChatOverlap | None:
        """The parts that have these tokens, in a chat that has been encoded.

        Finding them takes many renders, so there is no answer for a chat that needs a child process.
        """
        job = _job(partition, context_tokens, marked=not special_tokens)
        steps = without_child(self._overlap(job, chat, tokens))
        try:
            return await run_steps(steps, ChildEncoder(self._files, caller or partition.tenant))
        except OverBudget:
            return None

    def without_bos_eos(self, packed: bytes) -> bytes:
        """A text prompt's tokens, without those that the tokenizer puts around any text."""
        if not self._bos_eos:
            raise invalid("add_special_tokens cannot be false with this model's tokenizer; leave it out")
        return packed[len(self._bos_eos[0]) : len(packed) - len(self._bos_eos[1])]

    def forget(self, tenant: str | None) -> None:
        """Drop what is cached for one tenant, or for all."""
        self.cache.clear(tenant)

    def _encode_steps(
        self, job: _Job, prompt: str | Chat, positions: Sequence[ChatPosition], *, on_loop: bool
    ) -> Steps[Encoded]:
        if isinstance(prompt, str):
            text = prompt
        elif on_loop and (rendered := self._render_on_loop(job, prompt)) is not None:
            text = rendered
        else:
            if on_loop:
                on_loop = False
                yield None
            text = yield from self._render(job, prompt)
        if len(text) > job.context_tokens:
            self._check_chars(job, len(unmarked(text)))
        if isinstance(prompt, str):
            if positions:
                raise invalid("a cache breakpoint names a message or a tool, but the prompt is plain text")
            if not text:  # else a lone start token would pass for a prompt
                return Encoded(b"", [])
            if not self._bos_eos:
                return Encoded((yield from self._tokenize_whole(job, text, 0, add_special_tokens=True)), [])
            spans = yield from self._spans(job, text, on_loop=on_loop)
            return Encoded(b"".join([self._bos_eos[0], *(span.packed for span in spans), self._bos_eos[1]]), [])
        spans = yield from self._spans(job, text, on_loop=on_loop)
        position_tokens: list[int] = []
        for position in positions:
            if len(text) > _SLICE_CHARS:
                yield None
            position_tokens.append((yield from self._position_tokens(job, prompt, text, spans, position)))
        return Encoded(b"".join([span.packed for span in spans]), position_tokens)

    def _render_on_loop(self, job: _Job, chat: Chat) -> str | None:
        try:
            return within(_LOOP_CPU_S, self._renderer.render_unless_suspect, chat, not job.marked)
        except OverBudget:
            return None

    def _render(self, job: _Job, chat: Chat) -> Steps[str]:
        try:
            if not is_large(chat):
                return within(_THREAD_CPU_S, self._renderer.render, chat, not job.marked)
        except OverBudget:
            pass
        max_chars = min(job.context_tokens * self._longest_token_chars, _max_chars(job))
        text: str | int = yield lambda child: child.render(chat, not job.marked, max_chars)
        if isinstance(text, int):
            self._check_chars(job, text)
        return str(text)

    def _check_chars(self, job: _Job, chars: int) -> None:
        """It would take seconds to count the tokens exactly."""
        if (tokens := -(-chars // self._longest_token_chars)) > job.context_tokens:
            raise ContextOverflow(job.context_tokens, tokens, exact=False)
        if chars > _max_chars(job):
            raise invalid(f"the prompt has {chars} characters; the limit is {_max_chars(job)}")

    def _overlap(self, job: _Job, chat: Chat, tokens: range) -> Steps[ChatOverlap]:
        text = yield from self._render(job, chat)
        spans = yield from self._spans(job, text)

        def end_of(position: ChatPosition) -> int:
            steps = without_child(self._position_tokens(job, chat, text, spans, position))
            while not isinstance(end := next_step(steps), int):
                pass
            return end

        steps, slice_end = find_overlap(chat, tokens, end_of), time.thread_time() + _LOOP_CPU_S
        while not isinstance(overlap := next_step(steps), ChatOverlap):
            if time.thread_time() > slice_end:
                yield None
                slice_end = time.thread_time() + _LOOP_CPU_S
        return overlap

    def _spans(self, job: _Job, text: str, *, on_loop: bool = False) -> Steps[list[_Part]]:
        """With `on_loop`, its first slice ends before it would tokenize more than the event loop may."""
        parts = self._cuts.parts(text, _SPAN_CHARS)
        spans: list[_Part] = []
        new_chars, loop_chars, tokens = 0, 0, 0
        cached = self.cache.get(job.partition, [span for _, span in parts])
        uncached = (len(span) for (_, span), packed in zip(parts, cached, strict=True) if packed is None)
        if len(text) > _PASSING_CHARS and sum(uncached) > _PASSING_CHARS:
            yield Notice.LONG
        for (start, span), packed in zip(parts, cached, strict=True):
            # Cached spans are counted exactly for longer, since they cost only their memory.
            if tokens > job.context_tokens and (new_chars >= _SLICE_CHARS or tokens > job.context_tokens + MIB):
                raise ContextOverflow(job.context_tokens, tokens, exact=False)
            if packed is None:
                if new_chars >= _SLICE_CHARS:
                    new_chars = 0
                    yield None
                new_chars += len(span)
                texts = [piece for _, piece in self._cuts.parts(span, _PIECE_CHARS)]
                found = self.cache.get(job.partition, texts)
                if on_loop:
                    loop_chars += sum([len(piece) for piece, known in zip(texts, found, strict=True) if known is None])
                    if loop_chars > _SHORT_NEW_CHARS:
                        on_loop = False
                        yield None
                if len(span) > _UNMEASURED_CHARS:
                    yield from self._complete_long(job, texts, found, tokens)
                packed = b"".join(self._complete(job, texts, found))
                if start != parts[-1][0]:  # the last span will have grown by the next turn
                    self.cache.put(job.partition, [(span, packed)])
            spans.append(_Part(start, span, packed))
            tokens += len(packed) // TOKEN_BYTES
        return spans

    def _complete(self, job: _Job, texts: list[str], found: list[bytes | None]) -> list[bytes]:
        """The tokens of each text. Those that were not found in the cache are made, and put there."""
        missing = [text for text, packed in zip(texts, found, strict=True) if packed is None]
        new = dict(zip(missing, self._tokenize(missing, marked=job.marked), strict=True))
        self.cache.put(job.partition, new.items())
        return [new[text] if packed is None else packed for text, packed in zip(texts, found, strict=True)]

    def _complete_long(self, job: _Job, texts: list[str], found: list[bytes | None], before: int) -> Steps[None]:
        """Fills in `found` for the long texts, which come after at least `before` tokens."""
        for index, text in enumerate(texts):
            if found[index] is None and len(text) > _UNMEASURED_CHARS:
                found[index] = packed = yield from self._tokenize_whole(job, text, before)
                self.cache.put(job.partition, [(text, packed)])

    def _tokenize_whole(self, job: _Job, text: str, before: int, *, add_special_tokens: bool = False) -> Steps[bytes]:
        """For a text without a cut. If it cannot fit, counting a part of it shows that."""
        if len(text) > _PASSING_CHARS:
            yield Notice.LONG
        if len(text) > _UNMEASURED_CHARS:
            plain = unmarked(text)
            if before + (likely := likely_tokens(plain, self._count)) > job.context_tokens:
                for tokens in fewest_tokens(plain, self._count):
                    if before + tokens > job.context_tokens:
                        raise ContextOverflow(job.context_tokens, before + tokens, exact=False)
                    yield None
            del plain
            if not _fits_a_thread(text, likely):
                packed: bytes = yield lambda child: child.tokenize(text, add_special_tokens, job.marked)
                return packed
        return self._tokenize([text], add_special_tokens=add_special_tokens, marked=job.marked)[0]

    def _tokenize(self, texts: list[str], *, add_special_tokens: bool = False, marked: bool = False) -> list[bytes]:
        return self._encoder.tokenize(texts, add_special_tokens=add_special_tokens, marked=marked)

    def _count(self, text: str) -> int:
        return len(self._tokenize([text])[0]) // TOKEN_BYTES

    def _position_tokens(
        self, job: _Job, chat: Chat, text: str, spans: list[_Part], position: ChatPosition
    ) -> Steps[int]:
        chars: int | None = None
        with contextlib.suppress(OverBudget):
            if not is_large(chat):
                chars = within(2 * _THREAD_CPU_S, self._encoder.chars_before, position, chat, text, not job.marked)
        if chars is None:
            chars = yield lambda child: child.chars_before(position, chat, not job.marked)
        *spans_before, span = (span for span in spans if span.start <= chars)
        parts = self._cuts.parts(span.text, _PIECE_CHARS)
        texts = [text for start, text in parts if span.start + start <= chars]
        found = self.cache.get(job.partition, texts)
        yield from self._complete_long(job, texts, found, 0)
        *pieces_before, packed = self._complete(job, texts, found)
        chars -= span.start + parts[len(texts) - 1][0]
        if len(texts[-1]) <= _UNMEASURED_CHARS:
            inside = self._encoder.tokens_before(texts[-1], packed, chars)
        else:  # offsets would take twice the memory of tokenizing it
            inside = _shared_tokens(packed, (yield from self._tokenize_whole(job, texts[-1][:chars], 0)))
        return sum(map(len, [span.packed for span in spans_before] + pieces_before)) // TOKEN_BYTES + inside


def _job(partition: CachePartition, context_tokens: int, *, marked: bool) -> _Job:
    """A look-alike of a control token has other tokens in marked text, so the two kinds share no entry."""
    return _Job(partition.tagged(b"m" if marked else b"u"), marked, context_tokens)


def _max_chars(job: _Job) -> int:
    return max(_LEAST_MAX_CHARS, _MAX_CHARS_PER_TOKEN * job.context_tokens)


def _fits_a_thread(text: str, tokens: int) -> bool:
    is_small = len(text) <= _THREAD_BYTES and len(text.encode(errors="replace")) <= _THREAD_BYTES
    return is_small and tokens <= _THREAD_TOKENS


def _shared_tokens(first: bytes, second: bytes) -> int:
    view, counts = memoryview(second), range(1, len(second) // TOKEN_BYTES + 1)
    return bisect.bisect_left(counts, True, key=lambda count: not first.startswith(view[: count * TOKEN_BYTES]))


def _token_texts(tokenizer: Tokenizer, token_ids: list[int]) -> dict[int, str] | None:
    """The tokens that are whole characters, if a token's text does not depend on its neighbours."""
    if not isinstance(tokenizer.decoder, decoders.ByteLevel):
        return None
    texts = (tokenizer.decode([token_id]) for token_id in token_ids)
    return {token_id: text for token_id, text in zip(token_ids, texts, strict=True) if "\ufffd" not in text}
