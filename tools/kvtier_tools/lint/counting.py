"""How many tokens a text has, and how many of them lie in its beginning.

A text is cut where the router cuts it, so a piece's count depends on the piece alone and is remembered. Once
`EXACT_TOKENS` have been tokenized, only a sample of the new pieces is, and gives the tokens to a byte for the others.
A piece that keeps coming back is soon drawn, so shared prefixes stay exact.
"""

import bisect
import json
import random
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial

from tokenizers import Tokenizer

from kvtier.runtime.refusal import Refusal
from kvtier_router.text.cuts import find_cuts
from kvtier_router.text.marks import MARK, MarkedEncoder, unmarked

EXACT_TOKENS = 1_500_000
_SAMPLED_SHARE = 1 / 64
_PIECE_CHARS = 256
_EDGE_CHARS = 12
_MAX_PIECE_CHARS = 4096
_MAX_REMEMBERED = 500_000
_RATIO_BYTES = 64 * 1024  # a ratio rests on about so much of the latest text


@dataclass(frozen=True, slots=True)
class Count:
    tokens: int
    shared_tokens: int
    refusal: str = ""  # why the router cannot tokenize the text, whose tokens are then estimated


class RoughCounter:
    """Without a tokenizer: four ASCII characters to a token, and a token for each three-byte character."""

    sampled = False
    frame_tokens = 0

    def count(self, text: str, shared_chars: int) -> Count:
        return Count(max(1, self._tokens(text)), self._tokens(text[:shared_chars]))

    def chars_of(self, text: str, tokens: int) -> int:
        return bisect.bisect_left(range(len(text)), tokens, key=lambda chars: self._tokens(text[:chars]))

    def _tokens(self, text: str) -> int:
        return round(len(text) / 4 + (len(text.encode()) - len(text)) * 3 / 8)


class TokenCounter:
    """For text from a `ChatRenderer` that has `ControlTokens`, it needs their ids."""

    def __init__(
        self, tokenizer: Tokenizer, exact_tokens: float = EXACT_TOKENS, control_ids: Collection[int] = ()
    ) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self.frame_tokens: int = tokenizer.num_special_tokens_to_add(False)  # around a prompt that is no chat
        tokenizer.post_processor = None
        self._tokenizer = tokenizer
        self._marked = MarkedEncoder(tokenizer, control_ids)
        normalize = tokenizer.normalizer.normalize_str if tokenizer.normalizer else str
        self._cuts = find_cuts(json.loads(tokenizer.to_str()), normalize)
        self._exact_tokens_left = exact_tokens
        self._known: dict[int, int] = {}
        self._ratios: dict[int, tuple[float, float]] = {}  # tokens and bytes, by the width of the characters
        self._random = random.Random(0)
        self.sampled = False

    def count(self, text: str, shared_chars: int) -> Count:
        try:
            return self._count(text, shared_chars)
        except Refusal as refusal:
            return replace(RoughCounter().count(text, shared_chars), refusal=refusal.message)

    def chars_of(self, text: str, tokens: int) -> int:
        """How many characters its first `tokens` tokens take."""
        left = float(tokens)
        try:
            for start, piece in self._pieces(text):
                if (in_piece := self._known.get(hash(piece)) or self._new(piece)) > left:
                    lengths = range(1, len(piece))
                    return start + (left > 0) + bisect.bisect_left(lengths, left, key=partial(self._before, piece))
                left -= in_piece
        except Refusal:
            return RoughCounter().chars_of(text, tokens)
        return len(text)

    def _count(self, text: str, shared_chars: int) -> Count:
        tokens = shared_tokens = 0.0
        for start, piece in self._pieces(text):
            in_piece = self._known.get(hash(piece)) or self._new(piece)
            tokens += in_piece
            if start + len(piece) <= shared_chars:
                shared_tokens += in_piece
            elif start < shared_chars:
                shared_tokens += min(in_piece, self._before(piece, shared_chars - start))
        return Count(max(1, round(tokens)), round(shared_tokens))

    def _pieces(self, text: str) -> Iterator[tuple[int, str]]:
        for start, part in self._cuts.parts(text, _PIECE_CHARS):
            if len(part) <= _MAX_PIECE_CHARS or self._exact_tokens_left > 0:
                yield start, part
            else:  # it has no safe cut, and an unsafe one miscounts by a few tokens
                self.sampled = True
                at = 0
                while at < len(part):
                    end = _outside_marks(part, at + _MAX_PIECE_CHARS // 4)
                    yield start + at, part[at:end]
                    at = end

    def _before(self, piece: str, chars: int) -> float:
        """A token that reaches past `chars` is not shared, so the text is tokenized a little beyond."""
        if MARK in piece:
            return self._marked.tokens_before(piece, _outside_marks(piece, chars))
        start = max(start for start, _ in self._cuts.parts(piece[:chars], _EDGE_CHARS))
        start = max(start, chars - 8 * _EDGE_CHARS)
        head = piece[:start].removesuffix(" " * self._cuts.dropped_chars)
        edge = self._tokenizer.encode(piece[start : chars + _EDGE_CHARS], add_special_tokens=False)
        inside = sum(1 for _, end in edge.offsets if end <= chars - start)
        return inside + (self._known.get(hash(head)) or self._new(head))

    def _new(self, piece: str) -> float:
        if not piece:
            return 0
        size_bytes = len((bare := unmarked(piece)).encode())
        width = round(2 * size_bytes / max(1, len(bare)))
        seen_tokens, seen_bytes = self._ratios.get(width, (0.0, 0.0))
        if self._exact_tokens_left <= 0 and seen_bytes > _RATIO_BYTES / 8 and self._random.random() > _SAMPLED_SHARE:
            self.sampled = True
            return size_bytes * seen_tokens / seen_bytes
        (encoding,) = self._tokenizer.encode_batch_fast([piece], add_special_tokens=False)
        tokens = len(self._marked.correct(piece, encoding.ids))
        self._exact_tokens_left -= tokens
        kept = max(0.0, 1 - size_bytes / _RATIO_BYTES)
        self._ratios[width] = (seen_tokens * kept + tokens, seen_bytes * kept + size_bytes)
        if len(self._known) >= _MAX_REMEMBERED:
            self._known.clear()
        self._known[hash(piece)] = tokens
        return tokens


def _outside_marks(text: str, at: int) -> int:
    """`at`, or the end of the mark that it lies in."""
    start = text.find(MARK, max(0, at - len(MARK) + 1), at + len(MARK) - 1)
    return at if start < 0 else start + len(MARK)
