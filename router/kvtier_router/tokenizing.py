"""Text and chats to tokens, with the tokenizer and the template that a worker handed over."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast  # unlike AutoTokenizer, this does not import torch

from kvtier.errors import one_line
from kvtier.keys import pack_tokens
from kvtier_router.refusal import invalid
from kvtier_router.request import Chat, Place


@dataclass(frozen=True, slots=True)
class Encoded:
    packed: bytes  # as `pack_tokens` makes them, all within the tokenizer's vocabulary
    place_tokens: list[int]  # for each place asked about, the tokens before it


class ModelTokenizer:
    """Slow to make and, for long text, to call: keep both off the event loop. Threads may share one."""

    def __init__(self, tokenizer_json: str, chat_template: str, special_tokens: Mapping[str, str]) -> None:
        self._tokenizer = Tokenizer.from_str(tokenizer_json)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.chat_template = chat_template
        # It only renders, so it gets an empty vocabulary rather than a second copy of the real one.
        self._renderer: Any = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), **special_tokens)
        self.vocab_size = max(self._tokenizer.get_vocab().values(), default=0) + 1
        self._longest_token_chars = max(map(len, self._tokenizer.get_vocab()), default=1)

    async def encode(self, owner: bytes, prompt: str | Chat, places: Sequence[Place], context_tokens: int) -> Encoded:
        """`owner` names who may share cached work with whom; it is empty if nothing may be cached or reused."""
        if isinstance(prompt, str):
            tokens = await asyncio.to_thread(self.encode_text, prompt, context_tokens)
        else:
            tokens = await asyncio.to_thread(self.encode_chat, prompt, context_tokens)
        return Encoded(pack_tokens(tokens), [len(tokens)] * len(places))

    def encode_text(self, text: str, context_tokens: int) -> list[int]:
        if not text:  # else a lone start token would pass for a prompt
            return []
        return self._encode(text, context_tokens, add_special_tokens=True)

    def encode_chat(self, chat: Chat, context_tokens: int) -> list[int]:
        messages = chat.messages
        if not messages:
            raise invalid("the chat has 0 messages; it must have at least 1")
        if not self.chat_template:
            raise invalid("this model has no chat template; send a prompt or token ids")
        try:
            text = self._renderer.apply_chat_template(
                [dict(message) for message in messages],
                chat_template=self.chat_template,
                tokenize=False,
                tools=chat.tools or None,
                add_generation_prompt=not chat.continue_last,
                continue_final_message=chat.continue_last,
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise invalid(f"the model's chat template refuses these messages: {one_line(error)[:300]}") from None
        return self._encode(text, context_tokens, add_special_tokens=False)

    def decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=True))

    def _encode(self, text: str, context_tokens: int, *, add_special_tokens: bool) -> list[int]:
        if len(text) > context_tokens * self._longest_token_chars:  # it would take seconds to find that out exactly
            raise invalid(
                f"the prompt has {len(text)} characters, too many for the context length of {context_tokens} tokens"
            )
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)  # frees the GIL
        return list(encoding.ids)
