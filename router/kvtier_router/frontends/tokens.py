"""The routes that only tokenize: Anthropic's `count_tokens`, and vLLM's `/tokenize` and `/detokenize`."""

from collections.abc import Callable

from kvtier.core.keys import TOKEN_BYTES, pack_tokens, unpack_tokens
from kvtier.runtime.refusal import invalid
from kvtier_router.fleet.snapshot import WorkerGroup
from kvtier_router.frontends.anthropic.messages_request import CountParameters
from kvtier_router.frontends.openai.chat_request import ChatParameters
from kvtier_router.frontends.parameters import Parameters, TokenId
from kvtier_router.request import Json, Request

_MAX_DETOKENIZED = 1 << 20  # in one call of the tokenizer, which keeps the GIL

# A request with the prompt, and what makes the answer of its packed tokens.
_Reading = tuple[Request, Callable[[bytes, WorkerGroup], Json]]
TokenReader = Callable[[Json], _Reading]


class _TextParameters(Parameters, kw_only=True):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class _ChatParameters(ChatParameters, kw_only=True):
    return_token_strs: bool = False


class _IdParameters(Parameters, kw_only=True):
    tokens: list[TokenId]


def _count_tokens(body: Json) -> _Reading:
    return CountParameters.of(body).chat_request(), lambda packed, _: {"input_tokens": len(packed) // TOKEN_BYTES}


def _tokenize(body: Json) -> _Reading:
    given = _TextParameters.of(body) if body.get("messages") is None else _ChatParameters.of(body)

    def answer(packed: bytes, group: WorkerGroup) -> Json:
        if isinstance(given, _TextParameters) and not given.add_special_tokens:
            packed = group.tokenizer.without_bos_eos(packed)
        tokens = unpack_tokens(packed)
        names = list(map(group.tokenizer.token_name, tokens)) if given.return_token_strs else None
        return {
            "count": len(tokens),
            "max_model_len": group.model.context_tokens,
            "tokens": tokens,
            "token_strs": names,
        }

    if isinstance(given, _ChatParameters):
        return given.chat_request(), answer
    return given.request(given.prompt, given.sampling(1), [], [], ""), answer


def _detokenize(body: Json) -> _Reading:
    given = _IdParameters.of(body)
    if len(given.tokens) > _MAX_DETOKENIZED:
        raise invalid(f"there are {len(given.tokens)} tokens; the limit is {_MAX_DETOKENIZED}, so send them in parts")

    def answer(_: bytes, group: WorkerGroup) -> Json:
        if (largest := max(given.tokens, default=0)) >= group.model.vocab_size:
            raise invalid(f"token id {largest} is outside the vocabulary of {group.model.vocab_size}")
        return {"prompt": group.tokenizer.decode_all(given.tokens)}

    return given.request(pack_tokens(given.tokens), given.sampling(1), [], [], ""), answer


TOKEN_READERS: dict[str, TokenReader] = {
    "/v1/messages/count_tokens": _count_tokens,
    "/tokenize": _tokenize,
    "/detokenize": _detokenize,
}
