"""A chat as the text that its model's template makes of it, exactly as transformers renders it."""

import contextlib
import functools
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any

from jinja2 import Template, nodes, pass_context
from jinja2.runtime import LoopContext
from jinja2.utils import Namespace
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast  # unlike AutoTokenizer, this does not import torch
from transformers.utils import chat_template_utils
from transformers.utils.chat_template_utils import _compile_jinja_template, render_jinja_template

from kvtier.core.errors import one_line, quoted
from kvtier.runtime.refusal import Refusal, invalid
from kvtier_router.images import parts
from kvtier_router.images.inline import MARKER, check_markers, markers_in
from kvtier_router.request import Chat
from kvtier_router.text.budget import check_budget, exceed_budget
from kvtier_router.text.control_tokens import ControlTokens, joined_strings
from kvtier_router.text.dialect import Dialect
from kvtier_router.text.marks import unmarked

# The names that `Chat.template_kwargs` cannot have. A model's further special tokens are refused when it renders.
RESERVED_VARIABLES = frozenset(
    {
        "messages",
        "sanitize_control_tokens",  # an argument in newer versions of transformers only
        "additional_special_tokens",
        "extra_special_tokens",
        *PreTrainedTokenizerFast.SPECIAL_TOKENS_ATTRIBUTES,
        *inspect.signature(PreTrainedTokenizerFast.apply_chat_template).parameters,
        *inspect.signature(render_jinja_template).parameters,
        *_compile_jinja_template("").globals,
    }
)

_BASIC_FIELDS = frozenset({"role", "content", "name", "tool_calls", "tool_call_id"})
_PLAIN_FIELDS = _BASIC_FIELDS | {"reasoning_content", "thinking", "reasoning"}
_DATA = frozenset({str, int, bool, list, dict, type(None)})
_CHECK = "kvtier_check_budget"
_LARGEST_FACTOR = 1024
_COUNTERS = frozenset({"first", "last", "index", "index0"})
_CHECKED_BY_NAME = frozenset({LoopContext, str, dict, list})  # the sandbox looks only at the type and the name
# Newer versions of transformers give the template a thought under several names.
_alias_thoughts = getattr(chat_template_utils, "_alias_reasoning_fields", list)


class ChatRenderer:
    """A model's templates. With its `control` tokens, it marks the text that only looks like one of them."""

    def __init__(
        self,
        template: str,
        special_tokens: Mapping[str, str],
        tool_template: str = "",
        control: ControlTokens | None = None,
        image_placeholder: str = "",
    ) -> None:
        # It only renders, so it gets an empty vocabulary rather than a second copy of the real one.
        transformers = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), **special_tokens)
        self._default = _ChatTemplate(template, transformers, image_placeholder)
        self._for_tools = (
            _ChatTemplate(tool_template, transformers, image_placeholder) if tool_template else self._default
        )
        self._reserved = RESERVED_VARIABLES.union(transformers.special_tokens_map)
        self._control = control
        self._image_spelling = parts.spelling(image_placeholder)

    def render(self, chat: Chat, special_tokens: bool = False) -> str:
        """The text has marks (`marks.py`), unless the chat may spell `special_tokens`."""
        chat, render, suspect = self._prepare(chat, special_tokens)
        text = self._control.marked_text(chat, render) if suspect and self._control else render(chat)
        return self.dialect(chat).finish(chat, text) if chat.effort or chat.has_images else text

    def render_unless_suspect(self, chat: Chat, special_tokens: bool) -> str | None:
        """None if the chat may need marks, which can take too long for the event loop."""
        chat, render, suspect = self._prepare(chat, special_tokens)
        if suspect or chat.has_images:
            return None
        return self.dialect(chat).finish(chat, render(chat)) if chat.effort else render(chat)

    def dialect(self, chat: Chat) -> Dialect:
        return (self._for_tools if chat.tools else self._default).dialect

    def image_markers(self, chat: Chat) -> list[str]:
        """In the prompt's order. Marks cannot tell a placeholder from its spelling if it has no control token."""
        text = json.dumps([chat.messages, chat.tools, chat.template_kwargs], ensure_ascii=False)
        check_markers(MARKER.findall(text), len(markers_in(chat.messages)))  # also in tools, calls and thoughts
        spelling = self._image_spelling
        is_plain = spelling and not (self._control and self._control.has_token(spelling))
        if is_plain and spelling in text:
            raise invalid(f"beside an image, this model cannot read {quoted(spelling)} as plain text; leave it out")
        return markers_in(self.dialect(chat).arranged(chat))

    def _prepare(self, chat: Chat, special_tokens: bool) -> tuple[Chat, Callable[[Chat], str], bool]:
        template = self._for_tools if chat.tools else self._default
        if not chat.messages:
            raise invalid("the chat has 0 messages; it must have at least 1")
        if not template.source:
            raise invalid("this model has no chat template; send a prompt or token ids")
        chat = template.dialect.adapt(chat)
        if chat.template_kwargs and (reserved := self._reserved.intersection(chat.template_kwargs)):
            raise invalid(f"the template variable {quoted(min(reserved))} is reserved; a request cannot set it")
        fields = set().union(*chat.messages)
        joined = joined_strings(chat) if fields <= _PLAIN_FIELDS else None
        if chat.continue_last or (joined is None and not _is_plain(chat, fields)):
            render = template.render_any
        else:
            render = template.render_plain if fields <= _BASIC_FIELDS else template.render_thoughts
        return chat, render, not special_tokens and self._control is not None and self._control.is_suspect(chat, joined)


class _ChatTemplate:
    def __init__(self, source: str, transformers: Any, image_placeholder: str) -> None:
        self.dialect = Dialect(source, transformers.special_tokens_map, image_placeholder)
        self.source = self.dialect.source
        self._transformers = transformers
        self._variables = {"documents": None, "add_generation_prompt": True, **transformers.special_tokens_map}
        with contextlib.suppress(Exception):  # each render will say so
            _ = self._compiled  # now, since it would use up a request's budget

    def render_plain(self, chat: Chat) -> str:
        """The same sandboxed template, without the three copies of the chat that transformers makes on the way."""
        return self._render(chat, chat.messages)

    def render_thoughts(self, chat: Chat) -> str:
        return self._render(chat, _alias_thoughts(chat.messages))

    def render_any(self, chat: Chat) -> str:
        """transformers prepares the chat. Under a key of our own, its cache of templates then gives it ours."""
        try:
            _compile_jinja_template(key := "{{ '' }}" + self.source).render = self._compiled.render
            text: str = self._transformers.apply_chat_template(
                chat.messages,
                chat_template=key,
                tokenize=False,
                tools=chat.tools or None,
                add_generation_prompt=not chat.continue_last,
                continue_final_message=chat.continue_last,
                **chat.template_kwargs,
            )
        except Exception as error:
            raise _refusal(error) from None
        return text

    def _render(self, chat: Chat, messages: list[dict[str, Any]]) -> str:
        try:
            template = self._compiled
            variables = {**template.globals, **chat.template_kwargs, **self._variables}
            variables["messages"], variables["tools"] = messages, chat.tools or None
            # `Template.render` would copy the variables twice more.
            return "".join(template.root_render_func(template.new_context(variables, shared=True)))
        except Exception as error:
            raise _refusal(error) from None

    @functools.cached_property
    def _compiled(self) -> Template:
        """In a copy of transformers' sandbox that remembers its verdicts, which else take most of a render.

        Each turn of a loop and each call of a macro checks the budget, so no input keeps a thread for long.
        """
        sandbox = _compile_jinja_template(self.source).environment.overlay()
        is_safe, checked = sandbox.is_safe_attribute, sandbox.getattr
        verdicts: dict[tuple[type, str], bool] = {}

        def is_safe_attribute(target: object, name: str, value: object) -> bool:
            if (kind := type(target)) not in _CHECKED_BY_NAME:
                return bool(is_safe(target, name, value))
            if (verdict := verdicts.get((kind, name))) is None:
                verdict = verdicts[kind, name] = is_safe(target, name, value)
            return verdict

        def get_attribute(target: Any, name: str) -> object:
            """For what templates read most: a message's fields, their own variables, and the loop's counters."""
            if (kind := type(target)) is dict and name in _PLAIN_FIELDS and name in target:
                return target[name]
            if issubclass(kind, Namespace) and name[0] != "_" and type(value := getattr(target, name, ...)) in _DATA:
                return value
            return getattr(target, name) if kind is LoopContext and name in _COUNTERS else checked(target, name)

        sandbox.is_safe_attribute, sandbox.getattr = is_safe_attribute, get_attribute
        sandbox.filters = sandbox.filters | {_CHECK: pass_context(functools.partial(check_budget))}
        sandbox.intercepted_binops = frozenset({"*", "**"})
        sandbox.binop_table = sandbox.binop_table | {
            name: functools.partial(_multiplied, sandbox.binop_table[name]) for name in sandbox.intercepted_binops
        }
        tree = sandbox.parse(self.source)
        for block in list(tree.find_all((nodes.For, nodes.Macro))):
            check = nodes.Filter(nodes.Const(None), _CHECK, [], [], None, None)
            block.body.insert(0, nodes.ExprStmt(check).set_lineno(block.lineno).set_environment(sandbox))
        template: Template = sandbox.from_string(tree)
        template.globals = dict(template.globals)  # each render copies them, which is slow for a ChainMap
        return template


def _multiplied(operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    if any(isinstance(side, int) and abs(side) > _LARGEST_FACTOR for side in (left, right)):
        exceed_budget()
    return operation(left, right)


def _is_plain(chat: Chat, fields: set[str]) -> bool:
    """Whether transformers would hand the template these very messages."""
    return fields <= _PLAIN_FIELDS and all(None not in message.values() for message in chat.messages)


def _refusal(error: Exception) -> Refusal:
    """A template is a program, and can fail in any way."""
    if isinstance(error, MemoryError):
        raise error
    return invalid(f"the model's chat template refuses these messages: {one_line(unmarked(str(error)))[:300]}")
