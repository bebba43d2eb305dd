"""A chat as the text that its model's template makes of it, exactly as transformers renders it."""

import functools
from collections.abc import Mapping
from typing import Any

from jinja2 import Template
from jinja2.runtime import LoopContext
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast  # unlike AutoTokenizer, this does not import torch
from transformers.utils.chat_template_utils import _compile_jinja_template

from kvtier.core.errors import one_line
from kvtier.runtime.refusal import invalid
from kvtier_router.request import Chat

_PLAIN_FIELDS = frozenset({"role", "content", "name", "tool_calls", "tool_call_id"})
_COUNTERS = frozenset({"first", "last", "index", "index0"})
_CHECKED_BY_NAME = frozenset({LoopContext, str, dict, list})  # the sandbox looks only at the type and the name


class ChatRenderer:
    def __init__(self, template: str, special_tokens: Mapping[str, str]) -> None:
        self._template = template
        # It only renders, so it gets an empty vocabulary rather than a second copy of the real one.
        self._transformers: Any = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), **special_tokens)
        self._special_tokens = dict(self._transformers.special_tokens_map)

    def render(self, chat: Chat) -> str:
        if not chat.messages:
            raise invalid("the chat has 0 messages; it must have at least 1")
        if not self._template:
            raise invalid("this model has no chat template; send a prompt or token ids")
        try:
            return self._render_plain(chat) if _is_plain(chat) else self._render_any(chat)
        except Exception as error:  # a template is a program, and can fail in any way
            raise invalid(f"the model's chat template refuses these messages: {one_line(error)[:300]}") from None

    def _render_plain(self, chat: Chat) -> str:
        """The same sandboxed template, without the three copies of the chat that transformers makes on the way."""
        return self._compiled.render(
            messages=chat.messages,
            tools=chat.tools or None,
            documents=None,
            add_generation_prompt=True,
            **self._special_tokens,
        )

    @functools.cached_property
    def _compiled(self) -> Template:
        """In a copy of transformers' sandbox that remembers its verdicts, which else take most of a render."""
        sandbox = _compile_jinja_template(self._template).environment.overlay()
        is_safe, checked = sandbox.is_safe_attribute, sandbox.getattr
        verdicts: dict[tuple[type, str], bool] = {}

        def is_safe_attribute(target: object, name: str, value: object) -> bool:
            if (kind := type(target)) not in _CHECKED_BY_NAME:
                return bool(is_safe(target, name, value))
            if (verdict := verdicts.get((kind, name))) is None:
                verdict = verdicts[kind, name] = is_safe(target, name, value)
            return verdict

        def get_attribute(target: Any, name: str) -> object:
            """For what templates read most: a message's fields, and the loop's counters."""
            if (kind := type(target)) is dict and name in _PLAIN_FIELDS and name in target:
                return target[name]
            return getattr(target, name) if kind is LoopContext and name in _COUNTERS else checked(target, name)

        sandbox.is_safe_attribute, sandbox.getattr = is_safe_attribute, get_attribute
        template: Template = sandbox.from_string(self._template)
        template.globals = dict(template.globals)  # each render copies them, which is slow for a ChainMap
        return template

    def _render_any(self, chat: Chat) -> str:
        text: str = self._transformers.apply_chat_template(
            chat.messages,
            chat_template=self._template,
            tokenize=False,
            tools=chat.tools or None,
            add_generation_prompt=not chat.continue_last,
            continue_final_message=chat.continue_last,
        )
        return text


def _is_plain(chat: Chat) -> bool:
    """Whether transformers would hand the template this very chat."""
    return not chat.continue_last and all(
        _PLAIN_FIELDS.issuperset(message) and None not in message.values() for message in chat.messages
    )
