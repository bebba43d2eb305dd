"""OpenAI's `/v1/responses`, without stored state. A whole answer is the last event of the stream that it would be."""

import itertools
import secrets
import time
from typing import Any

from pydantic_core import from_json

from kvtier.v1 import inference_pb2 as pb
from kvtier_router.answers.delta import Arguments, CallEnd, CallStart, Delta, Piece, Thought
from kvtier_router.frontends.exchange import Exchange, cache_report
from kvtier_router.frontends.openai.logprobs import content_logprobs
from kvtier_router.frontends.openai.responses_request import CUSTOM_INPUT, ResponseParameters
from kvtier_router.frontends.sse import typed_event
from kvtier_router.frontends.transcript import new_call_id, wrap_thought
from kvtier_router.request import Json

_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}
# For each type of item: the prefix of its id, the name of its events, and the field that has its text when it is done.
_ITEMS = {
    "message": ("msg", "output_text", "text"),
    "reasoning": ("rs", "reasoning_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


def read_response(body: Json) -> Exchange:
    given = ResponseParameters.of(body)
    echoed = {name: default if body.get(name) is None else body[name] for name, default in _ECHOED.items()}
    return Exchange([given.chat_request()], _Response(given, echoed), given.stream)


class _Response:
    def __init__(self, given: ResponseParameters, echoed: Json) -> None:
        self._given = given
        self._tools = given.client_tools()
        self._response: Json = echoed | {
            "id": "",
            "object": "response",
            "created_at": int(time.time()),
            "model": given.model,
            "status": "in_progress",
            "store": False,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
        }
        self._events: list[bytes] = []
        self._numbers = itertools.count()
        self._tokens = 0
        self._index = -1  # of the latest item
        self._item: Json = {}  # the open one
        self._texts: list[str] = []  # that it has so far
        self._arguments = ""  # of a custom tool's call, as JSON
        self._logprobs: list[Json] = []
        self._held_logprobs: list[Json] = []
        self.is_done = False

    def whole(self, deltas: list[Delta]) -> Json:
        for delta in deltas:
            self.events(delta)
        return self._response

    def events(self, delta: Delta) -> bytes:
        self._tokens += 1
        if self._tokens == 1:
            self._response["model"] = delta.choice.model
            self._start(delta.choice.cache.request_id)
        if delta.logprobs is not None:
            self._hold_logprobs(delta)
        for piece in delta.pieces:
            self._add(piece)
            self._held_logprobs = []
        if delta.finish_reason:
            self._finish(delta)
        return self._take()

    def keep_alive(self, request_id: str) -> bytes:
        """A comment would not do: Codex counts only events as signs of life."""
        self._start(request_id)
        self._emit("in_progress", response=self._response | {"output": []})
        return self._take()

    def failure(self, request_id: str, error: Json) -> bytes:
        self._start(request_id)
        cause = {"code": error["code"] or error["type"], "message": error["message"]}
        self._emit("failed", response=self._response | {"status": "failed", "error": cause})
        return self._take()

    def _start(self, request_id: str) -> None:
        if not self._response["id"]:
            self._response["id"] = f"resp_{request_id}"
            self._emit("created", response=self._response)
            self._emit("in_progress", response=self._response)

    def _hold_logprobs(self, delta: Delta) -> None:
        """They wait for the text that their token is a part of. A delimiter is part of none, nor is its header."""
        for entry in content_logprobs([delta]):
            if delta.pieces or entry["token"].isspace() or entry["token"] not in delta.choice.tokenizer.added_tokens:
                self._held_logprobs.append(entry)
            else:
                self._held_logprobs = []

    def _add(self, piece: Piece) -> None:
        match piece:
            case str():
                if self._item.get("type") != "message":
                    self._open({"type": "message", "role": "assistant", "content": []})
                self._write(piece, logprobs=self._held_logprobs)
                self._logprobs += self._held_logprobs
            case Thought(text):
                if self._item.get("type") != "reasoning":
                    self._open({"type": "reasoning", "summary": [], "content": []})
                self._write(text)
            case CallStart(name):
                tool = self._tools[name]
                item = (
                    {"type": "custom_tool_call", "input": ""}
                    if tool.is_custom
                    else {"type": "function_call", "arguments": ""}
                )
                item |= {"call_id": new_call_id("call", piece), "name": tool.name}
                self._open(item | ({"namespace": tool.namespace} if tool.namespace else {}))
            case Arguments(text):
                self._write(self._more_input(text) if self._item["type"] == "custom_tool_call" else text)
            case CallEnd(complete=True):
                if self._arguments and not isinstance(from_json(self._arguments).get(CUSTOM_INPUT), str):
                    self._write(self._arguments)  # the model made up arguments of its own
                self._close("completed")
            case CallEnd():
                self._item = {}  # clients run a call when its item is done, so this one never is

    def _more_input(self, arguments: str) -> str:
        self._arguments += arguments
        value = from_json(self._arguments, allow_partial="trailing-strings").get(CUSTOM_INPUT)
        return value[sum(map(len, self._texts)) :] if isinstance(value, str) else ""

    def _open(self, item: Json) -> None:
        self._close("completed")
        self._item = {"id": f"{_ITEMS[item['type']][0]}_{secrets.token_hex(12)}", "status": "in_progress"} | item
        self._index += 1
        self._texts, self._arguments, self._logprobs = [], "", []
        self._emit("output_item.added", output_index=self._index, item=self._item)
        if "content" in item:
            self._emit("content_part.added", **self._place(), part=self._part(""))

    def _write(self, text: str, **fields: Any) -> None:
        if text:
            self._texts.append(text)
            self._emit(f"{_ITEMS[self._item['type']][1]}.delta", **self._place(), delta=text, **fields)

    def _close(self, status: str) -> None:
        if not (item := self._item):
            return
        _, events, field = _ITEMS[item["type"]]
        text = "".join(self._texts)
        extra = {"logprobs": self._logprobs} if item["type"] == "message" else {"name": item.get("name")}
        self._emit(f"{events}.done", **self._place(), **{field: text}, **({} if item["type"] == "reasoning" else extra))
        if "content" in item:
            item["content"] = [self._part(text)]
            self._emit("content_part.done", **self._place(), part=item["content"][0])
        else:
            item[field] = text
        if item["type"] == "reasoning" and "reasoning.encrypted_content" in self._given.include:
            item["encrypted_content"] = wrap_thought(text)
        item["status"], self._item = status, {}
        self._response["output"].append(item)
        self._emit("output_item.done", output_index=self._index, item=item)

    def _finish(self, last: Delta) -> None:
        choice, cut_off = last.choice, last.finish_reason == pb.FINISH_REASON_LENGTH
        self._close(status := "incomplete" if cut_off else "completed")
        usage = {
            "input_tokens": choice.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": choice.cache.cached_tokens,
                "cache_write_tokens": choice.cache.written_tokens,
            },
            "output_tokens": self._tokens,
            "output_tokens_details": {"reasoning_tokens": choice.thought_tokens},
            "total_tokens": choice.prompt_tokens + self._tokens,
        }
        details = {"reason": "max_output_tokens"} if cut_off else None
        self._response |= {"status": status, "incomplete_details": details, "usage": usage}
        self._response["kvtier"] = cache_report(choice.cache)
        self._emit(status, response=self._response)
        self.is_done = True

    def _part(self, text: str) -> Json:
        if self._item["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._logprobs}

    def _place(self) -> Json:
        place = {"item_id": self._item["id"], "output_index": self._index}
        return place | {"content_index": 0} if "content" in self._item else place

    def _emit(self, name: str, /, **fields: Any) -> None:
        if self._given.stream:
            self._events.append(typed_event(f"response.{name}", sequence_number=next(self._numbers), **fields))

    def _take(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)
