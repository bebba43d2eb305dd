"""A model's tokenizer and templates, without a cache. A call takes as long as its input makes it, on any thread."""

import itertools
import os
from dataclasses import dataclass

from tokenizers import Tokenizer

from kvtier.core.keys import pack_tokens
from kvtier.runtime.refusal import invalid
from kvtier_router.request import Chat, ChatPosition
from kvtier_router.text.chat_places import chars_before
from kvtier_router.text.chat_rendering import ChatRenderer
from kvtier_router.text.control_tokens import ControlTokens
from kvtier_router.text.marks import MarkedEncoder

os.environ["TOKENIZERS_PARALLELISM"] = "false"  # else one request's pieces would spread over every core


@dataclass(frozen=True, slots=True, repr=False)
class EncoderFiles:
    tokenizer_json: bytes
    chat_template: str
    tool_chat_template: str
    special_tokens: dict[str, str]
    image_placeholder: str = ""


class Encoder:
    def __init__(self, files: EncoderFiles) -> None:
        self.tokenizer = tokenizer = Tokenizer.from_buffer(files.tokenizer_json)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        if resize := getattr(tokenizer.model, "_resize_cache", None):
            resize(0)  # the library's own cache of words would be shared by all owners
        templates = [files.chat_template, files.tool_chat_template, files.image_placeholder]
        control = ControlTokens(tokenizer, templates, files.special_tokens)
        self.renderer = ChatRenderer(
            files.chat_template, files.special_tokens, files.tool_chat_template, control, files.image_placeholder
        )
        self.bos_eos = _detach_bos_eos(tokenizer)
        self._marked = MarkedEncoder(tokenizer, control.ids)

    def tokenize(self, texts: list[str], *, add_special_tokens: bool = False, marked: bool = False) -> list[bytes]:
        try:
            encodings = self.tokenizer.encode_batch_fast(texts, add_special_tokens=add_special_tokens)  # frees the GIL
        except (TypeError, UnicodeError):
            raise invalid("the prompt is not valid Unicode: it has a lone surrogate") from None
        if marked:
            correct = self._marked.correct
            return [pack_tokens(correct(text, each.ids)) for text, each in zip(texts, encodings, strict=True)]
        return [pack_tokens(encoding.ids) for encoding in encodings]

    def chars_before(self, position: ChatPosition, chat: Chat, text: str, special_tokens: bool) -> int:
        return chars_before(position, chat, text, lambda chat: self.renderer.render(chat, special_tokens))

    def tokens_before(self, text: str, packed: bytes, chars: int) -> int:
        """Of the text's tokens, which are `packed`, those that end within its first `chars` characters."""
        (encoding,) = self.tokenizer.encode_batch([text], add_special_tokens=False)
        if pack_tokens(encoding.ids) != packed:  # it has a mark or a look-alike
            return self._marked.tokens_before(text, chars)
        offsets = encoding.offsets
        return next((index for index, (_, end) in enumerate(offsets) if end > chars), len(offsets))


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
