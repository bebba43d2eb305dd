"""What a router that serves one model makes of a request: its text, the tokens of that, and whether it is refused."""

import hashlib
import json
import math
import sys
from dataclasses import dataclass, replace
from typing import Any

import msgspec
from tokenizers import Tokenizer

from kvtier.core.errors import quoted
from kvtier.core.keys import TOKEN_BYTES, pack_tokens, unpack_tokens
from kvtier.core.sampling import length_problem, prompt_problem
from kvtier.runtime.refusal import Refusal
from kvtier.v1.worker_pb2 import GetTokenizerResponse
from kvtier_router.answers.planner import plan_here
from kvtier_router.request import Chat, ChatPosition, Request
from kvtier_router.text.chat_places import chars_before
from kvtier_router.text.chat_rendering import ChatRenderer
from kvtier_router.text.control_tokens import ControlTokens
from kvtier_router.text.marks import unmarked
from kvtier_router.text.tokenizing import ModelTokenizer
from kvtier_tools.lint.counting import EXACT_TOKENS, Count, RoughCounter, TokenCounter
from kvtier_tools.model_config import ModelLayers

_BLOCK_SIZE = 32
_TAIL_CHARS = 128  # more than a template writes of an answer
_MAX_PLANS = 1024


@dataclass(frozen=True, slots=True, repr=False)
class Rendered:
    """A prompt as the cache sees it: packed token ids, or UTF-8 text that has the router's marks."""

    data: bytes
    substitute: str = ""  # its kind, if a router would not make this text
    refusal: str = ""


@dataclass(frozen=True, slots=True)
class Verdict:
    refusal: str = ""
    ignored_fields: tuple[str, ...] = ()


class Model:
    """Without the `files` that a worker would give a router, it can only estimate."""

    def __init__(
        self,
        name: str | None = None,
        files: GetTokenizerResponse | None = None,
        *,
        context_tokens: int | None = None,
        vocab_size: int | None = None,
        special_tokens_in_chats: bool = False,
        exact: bool = False,
        layers: ModelLayers | None = None,
    ) -> None:
        self.name = name
        self.layers = layers
        self.notes: list[str] = []
        self.counter: TokenCounter | RoughCounter = RoughCounter()
        self._files = files
        self._context_tokens = context_tokens or sys.maxsize
        self._vocab_size = vocab_size or sys.maxsize
        self._special_tokens_in_chats = special_tokens_in_chats
        self._plans: dict[bytes, Verdict] = {}
        if files is None:
            return
        self._router_tokenizer = ModelTokenizer.of(files)
        self._vocab_size = vocab_size or self._router_tokenizer.vocab_size
        self._tokenizer = tokenizer = Tokenizer.from_str(files.tokenizer_json)
        control = ControlTokens(tokenizer, [files.chat_template, files.tool_chat_template], files.special_tokens)
        self._renderer = ChatRenderer(files.chat_template, files.special_tokens, files.tool_chat_template, control)
        control_ids = () if special_tokens_in_chats else control.ids
        self.counter = TokenCounter(tokenizer, math.inf if exact else EXACT_TOKENS, control_ids)

    def usual_block_size(self) -> int:
        """What its workers would use by default. It notes where that is a guess."""
        if not (self.layers and self.layers.mix.state):
            return _BLOCK_SIZE
        size = self.layers.vllm_block_size or _BLOCK_SIZE
        self.notes.append(
            f"vLLM chooses the block size for recurrent layers, and {size} is a guess from the model's config. "
            "Give --block-size the one that `kvtier admin status` shows."
        )
        return size

    def render(self, prompt: str | Chat | bytes) -> Rendered:
        if not isinstance(prompt, Chat):
            data = prompt.encode() if isinstance(prompt, str) else prompt
            return Rendered(data, "estimated_tokens" if self._files is None and isinstance(prompt, str) else "")
        if self._files is None:
            return Rendered(_chatml(prompt).encode(), "estimated_tokens")
        try:
            if not prompt.tools or self._renderer.dialect(prompt).shows_tools:
                return Rendered(self._renderer.render(prompt, self._special_tokens_in_chats).encode())
            messages = [message | {"content": _with_calls(message)} for message in prompt.messages]
            text = self._renderer.render(replace(prompt, messages=messages, tools=[]), self._special_tokens_in_chats)
            return Rendered((_json_lines(prompt.tools) + text).encode(), "tools_as_json")
        except Refusal as refusal:
            return Rendered(_chatml(prompt).encode(), "chatml", refusal.message)

    def count(self, prompt: str | Chat | bytes, data: bytes, shared_bytes: int) -> Count:
        """The tokens of a rendered prompt, and of its first `shared_bytes`."""
        if isinstance(prompt, bytes):
            return Count(len(data) // TOKEN_BYTES, shared_bytes // TOKEN_BYTES)
        count = self.counter.count(data.decode(), len(data[:shared_bytes].decode(errors="ignore")))
        frame = self.counter.frame_tokens if isinstance(prompt, str) else 0
        return Count(count.tokens + frame, count.shared_tokens and count.shared_tokens + frame, count.refusal)

    def bytes_of(self, prompt: str | Chat | bytes, data: bytes, tokens: int) -> int:
        """How much of a rendered prompt its first `tokens` tokens take."""
        if isinstance(prompt, bytes):
            return tokens * TOKEN_BYTES
        text, frame = data.decode(), self.counter.frame_tokens if isinstance(prompt, str) else 0
        return len(text[: self.counter.chars_of(text, tokens - frame)].encode())

    def bytes_before(self, position: ChatPosition, chat: Chat, data: bytes) -> int:
        text = data.decode()
        try:
            return len(text[: chars_before(position, chat, text, lambda one: self.render(one).data.decode())].encode())
        except Refusal:
            return 0

    def verdict(self, request: Request, rendered: Rendered, tokens: int) -> Verdict:
        """The checks that need the model, in the order of the router and then the worker."""
        prompt, plan, ignored = request.prompt, Verdict(), list(request.ignored_fields)
        if isinstance(prompt, bytes):
            problem = prompt_problem(unpack_tokens(prompt), self._vocab_size, self._context_tokens)
        elif rendered.substitute == "tools_as_json":  # a router would not count those
            problem = None
        else:
            problem = rendered.refusal or length_problem(tokens, self._context_tokens)
        if not problem and self._files is not None and isinstance(prompt, Chat):
            plan = self._plan(request, prompt, rendered)
            ignored += self._router_tokenizer.dialect(prompt).ignored_fields(prompt)
        problem = problem or plan.refusal or request.sampling.fit_problem(self._vocab_size, tokens)
        return Verdict(problem or "", (*ignored, *plan.ignored_fields))

    def _plan(self, request: Request, chat: Chat, rendered: Rendered) -> Verdict:
        """Compiling a grammar is slow, and a log repeats its schemas."""
        asked = [request.output, bool(chat.tools), chat.continue_last, chat.effort, chat.template_kwargs]
        if known := self._plans.get(key := hashlib.sha256(msgspec.json.encode(asked)).digest()):
            return known
        tail = unmarked(rendered.data.decode())[-_TAIL_CHARS:]
        try:
            plan = plan_here(request, self._router_tokenizer, pack_tokens(self._tokenizer.encode(tail).ids))
            names = plan.unenforced if plan else ()
            verdict = Verdict("", tuple(f"the schema of the tool {quoted(name)}" for name in names))
        except Refusal as refusal:
            verdict = Verdict(refusal.message)
        if len(self._plans) >= _MAX_PLANS:
            self._plans.clear()
        self._plans[key] = verdict
        return verdict


def _chatml(chat: Chat) -> str:
    turns = "".join(f"<|im_start|>{each['role']}\n{_with_calls(each)}<|im_end|>\n" for each in chat.messages)
    return f"{_json_lines(chat.tools)}{turns}<|im_start|>assistant\n"


def _with_calls(message: dict[str, Any]) -> str:
    return str(message["content"]) + _json_lines([call["function"] for call in message.get("tool_calls", ())])


def _json_lines(values: list[dict[str, Any]]) -> str:
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)
