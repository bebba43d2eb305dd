"""Text in which a mark, inside the spelling of a control token, says that it is plain text. And the tokens of that.

    marked      <|im_start|>user hi<{MARK}|im_end|><|im_end|>
    tokenized   [stand-in]  user hi<|im_end|>      [stand-in]     by a tokenizer that knows only the stand-ins

So plain text gets the tokens that it would get if the control token did not exist, also where it meets its neighbours.
"""

import itertools
import secrets
from collections import Counter
from collections.abc import Collection

from tokenizers import AddedToken, Tokenizer, decoders, normalizers

from kvtier.runtime.refusal import invalid


def _unguessable() -> str:
    """Digits pass unchanged through `tojson`, `repr`, `upper` and normalizers."""
    return str(10**19 + secrets.randbelow(9 * 10**19))


# Neither leaves the process or affects a token. Being random, they need no search for them in callers' text.
MARK = _unguessable()
_STAND_IN = _unguessable()


def unmarked(text: str) -> str:
    return text.replace(MARK, "")


def marked_offset(text: str, chars: int) -> int:
    """Where in a marked text the first `chars` characters of the unmarked one end."""
    ends = itertools.accumulate(map(len, text.split(MARK)))
    return chars + len(MARK) * sum(end < chars for end in ends)


class MarkedEncoder:
    """Tokenizes marked text. A control token comes only from its exact spelling, without a mark."""

    def __init__(self, tokenizer: Tokenizer, control_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self._spellings = {token_id: added[token_id].content for token_id in control_ids}
        self._control_ids = frozenset(control_ids)
        self._unknown_id = _unknown_id(tokenizer)
        self._ascii_is_exact = isinstance(tokenizer.decoder, decoders.ByteLevel) and isinstance(
            tokenizer.normalizer, normalizers.NFC | None
        )
        self._plain = plain = Tokenizer(tokenizer.model)  # which shares the vocabulary
        plain.normalizer, plain.pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer
        plain.post_processor = tokenizer.post_processor
        tokens = [(token_id, token) for token_id, token in added.items() if token_id not in self._control_ids]
        for token_id in self._control_ids:
            token = added[token_id]
            for normalized in {False, token.normalized}:
                options = {"lstrip": token.lstrip, "rstrip": token.rstrip, "normalized": normalized}
                tokens.append((token_id, AddedToken(self._stand_in(token_id, normalized), **options)))
        plain.add_tokens([token for _, token in tokens])
        self._real_ids = {plain.token_to_id(token.content): token_id for token_id, token in tokens}
        self._normalized = {token_id for token_id in control_ids if added[token_id].normalized}

    def correct(self, text: str, ids: list[int]) -> list[int]:
        """The tokens of `text`, given the `ids` that the model's tokenizer makes of it, marks and all."""
        if MARK not in text and ((self._ascii_is_exact and text.isascii()) or self._all_spelled(text, ids)):
            return ids
        return self.encode(text)

    def encode(self, text: str) -> list[int]:
        places = self._control_places(text)
        # A normalized token that only the vocabulary found, not the list of added tokens, needs the second attempt.
        for normalized in (self._normalized, ()):
            parts, end = [], 0
            for start, token_id in places:
                if start >= end:  # a post-processor may repeat the text
                    parts += [text[end:start], self._stand_in(token_id, token_id in normalized)]
                    end = start + len(self._spellings[token_id])
            source = unmarked("".join(parts) + text[end:])
            ids = self._plain.encode_batch_fast([source], add_special_tokens=False)[0].ids
            if sum(self._real_ids.get(token_id) in self._control_ids for token_id in ids) == len(places):
                return self._real(ids, source)
        raise invalid("the model's tokenizer cannot keep this chat's text apart from its special tokens")

    def tokens_before(self, text: str, chars: int) -> int:
        """Those that the text shares with its first `chars` characters."""
        pairs = zip(self.encode(text), self.encode(text[:chars]), strict=False)
        return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))

    def _stand_in(self, token_id: int, normalized: bool) -> str:
        """It starts and ends as the token does, for the neighbours that must be whole words."""
        spelling = self._spellings[token_id]
        return f"{spelling[0]}{_STAND_IN}{token_id:09}{normalized:d}{spelling[-1]}"

    def _all_spelled(self, text: str, ids: list[int]) -> bool:
        """False if a normalizer, or the vocabulary, has made a control token of a look-alike."""
        counts = Counter(filter(self._control_ids.__contains__, ids))
        return all(text.count(self._spellings[token_id]) >= count for token_id, count in counts.items())

    def _control_places(self, text: str) -> list[tuple[int, int]]:
        """Where each real control token starts, and its id. A token of one character has its mark after it."""
        (encoding,) = self._tokenizer.encode_batch([text], add_special_tokens=False)
        places = []
        for token_id, (low, high) in zip(encoding.ids, encoding.offsets, strict=True):
            if spelling := self._spellings.get(token_id):
                start = text.find(spelling, low, high)
                if start >= 0 and not (len(spelling) == 1 and text.startswith(MARK, start + 1)):
                    places.append((start, token_id))
        return places

    def _real(self, plain_ids: list[int], source: str) -> list[int]:
        """A control token among `plain_ids` came from plain text, through the vocabulary, so it is spelled out."""
        if self._unknown_id in self._control_ids and self._unknown_id in plain_ids:
            (encoding,) = self._plain.encode_batch([source], add_special_tokens=False)
            name, texts = self._spellings[self._unknown_id], (source[low:high] for low, high in encoding.offsets)
            unknown = {index for index, text in enumerate(texts) if name not in text}
        else:
            unknown = set()
        ids: list[int] = []
        for index, token_id in enumerate(plain_ids):
            if token_id in self._real_ids:
                ids.append(self._real_ids[token_id])
            elif token_id not in self._control_ids or (token_id == self._unknown_id and index in unknown):
                ids.append(token_id)
            else:
                ids += self._spelled_out(token_id)
        return ids

    def _spelled_out(self, token_id: int) -> list[int]:
        model, spelling = self._tokenizer.model, self._spellings[token_id]
        ids = [token.id for char in spelling for token in model.tokenize(char)]
        if token_id != self._unknown_id and token_id in ids:
            raise invalid(f"the chat has the special token {spelling!r}, which this model cannot read as plain text")
        return ids


def _unknown_id(tokenizer: Tokenizer) -> int | None:
    """The token for characters that the vocabulary lacks. It is special, yet plain text rightly gives it."""
    try:
        tokens = tokenizer.model.tokenize("\U0010ffff")
    except Exception:  # the library raises a plain one if there is no such token
        return None
    return tokens[0].id if len(tokens) == 1 else None
