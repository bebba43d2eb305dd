"""Log-probabilities, with each token as text."""

from dataclasses import dataclass

from kvtier.v1 import inference_pb2 as pb
from kvtier_router.answers.delta import Delta
from kvtier_router.request import Json
from kvtier_router.text.tokenizing import ModelTokenizer

_LEAST_LOGPROB = -9999.0  # as OpenAI writes minus infinity, which JSON lacks


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    token: str
    logprob: float

    def with_bytes(self) -> Json:
        """The bytes of a token that is only part of a character are not known here."""
        utf8 = None if "\ufffd" in self.token else list(self.token.encode())
        return {"token": self.token, "logprob": self.logprob, "bytes": utf8}


def token_text(tokenizer: ModelTokenizer, token_id: int) -> str:
    """Some tokenizers drop the space before a text's first word, so the token is read behind a copy of itself."""
    if tokenizer.token_texts and (text := tokenizer.token_texts.get(token_id)):
        return text
    alone = tokenizer.decode_all([token_id])
    return alone if "\ufffd" in alone else tokenizer.decode_all([token_id, token_id])[len(alone) :]


def scored(tokenizer: ModelTokenizer, token_id: int, logprobs: pb.TokenLogprobs) -> list[TokenLogprob]:
    """The token, and then the likeliest at its position."""
    pairs = [(token_id, logprobs.logprob), *((other.token_id, other.logprob) for other in logprobs.top)]
    return [TokenLogprob(token_text(tokenizer, token), max(logprob, _LEAST_LOGPROB)) for token, logprob in pairs]


def content_logprobs(deltas: list[Delta]) -> list[Json]:
    """As chats and responses have them: one for each token but the end token, which is no part of the text."""
    positions = [
        scored(delta.choice.tokenizer, delta.token_id, delta.logprobs)
        for delta in deltas
        if delta.logprobs is not None and not delta.is_end_token
    ]
    return [chosen.with_bytes() | {"top_logprobs": [each.with_bytes() for each in top]} for chosen, *top in positions]
