"""An answer with `choices`, as completions and chat completions have: the envelope around them, and their usage."""

import time
from collections.abc import Callable
from typing import Protocol

import msgspec

from kvtier.v1 import inference_pb2 as pb
from kvtier_router.answers.delta import Choice, Delta, Thought
from kvtier_router.frontends.exchange import cache_report
from kvtier_router.frontends.openai.parameters import ChoicesParameters
from kvtier_router.frontends.sse import TextEvent, data_event
from kvtier_router.request import Json

_DONE = b"data: [DONE]\n\n"


class ChoiceWriter(Protocol):
    """Makes the JSON of one choice: by one call of `whole`, or by a call of `change` for each delta."""

    def whole(self, deltas: list[Delta]) -> Json: ...

    def change(self, delta: Delta) -> Json | None: ...

    def repeated(self, kind: type) -> Json | None:
        """The change for a later delta that has only one piece of this kind, with `sse.TEXT` for its text."""


class ChoicesAnswer:
    """`id_prefix` and `kind` name the envelope. If `max_tokens` is 0, the one token that was drawn is not counted.

    With an `opening`, a stream starts with that for each choice, in order: OpenAI's SDK lists them as it meets them.
    """

    def __init__(
        self,
        id_prefix: str,
        kind: str,
        given: ChoicesParameters,
        prompts: int,
        writer: Callable[[Choice], ChoiceWriter],
        opening: Json | None = None,
    ) -> None:
        self._id_prefix = id_prefix
        self._head: Json = {"id": "", "object": kind, "created": int(time.time()), "model": ""}
        self._given = given
        self._new_writer = writer
        self._opening = opening
        self._writers: dict[int, ChoiceWriter] = {}
        self._choices: dict[int, Choice] = {}
        self._text_events: dict[int, TextEvent] = {}
        self._thought_events: dict[int, TextEvent] = {}
        self._unfinished = prompts * given.n
        self._tokens = 0
        self.is_done = False

    def whole(self, deltas: list[Delta]) -> Json:
        self._tokens = len(deltas)
        by_index: dict[int, list[Delta]] = {}
        for delta in deltas:
            by_index.setdefault(delta.choice.index, []).append(delta)
        choices = [self._whole_choice(index, own) for index, own in sorted(by_index.items())]
        return self._head | {"choices": choices, "usage": self._usage()} | self._report()

    def events(self, delta: Delta) -> bytes:
        self._tokens += 1
        pieces = delta.pieces
        if len(pieces) == 1 and not delta.finish_reason:
            index = delta.choice.index
            if type(piece := pieces[0]) is str:
                if event := self._text_events.get(index):
                    return event.of(piece)
            elif type(piece) is Thought and (event := self._thought_events.get(index)):
                return event.of(piece.text)
        return self._begin(delta) + self._change(delta)

    def keep_alive(self, request_id: str) -> bytes:
        return b": keep-alive\n\n"

    def failure(self, request_id: str, error: Json) -> bytes:
        return data_event({"error": error})

    def _whole_choice(self, index: int, deltas: list[Delta]) -> Json | msgspec.Raw:
        """A prompt's log-probabilities take least memory as JSON, so a batch keeps them in no other form."""
        choice = {"index": index} | self._writer(deltas[0]).whole(deltas)
        if not deltas[0].choice.prompt_logprobs:
            return choice
        if (index + 1) % self._given.n == 0:
            for sibling in range(index + 1 - self._given.n, index + 1):
                self._choices[sibling].prompt_logprobs = ()
        return msgspec.Raw(msgspec.json.encode(choice))

    def _begin(self, delta: Delta) -> bytes:
        """What comes before the first change of a choice. Most of its later events differ only in their text."""
        if (index := delta.choice.index) in self._writers:
            return b""
        opening, writer = None if self._writers else self._opening, self._writer(delta)
        for kind, events in ((str, self._text_events), (Thought, self._thought_events)):
            if change := writer.repeated(kind):
                events[index] = TextEvent(data_event(self._chunk(index, change)))
        return b"".join(data_event(self._chunk(each, opening)) for each in range(self._unfinished)) if opening else b""

    def _change(self, delta: Delta) -> bytes:
        index = delta.choice.index
        if (change := self._writer(delta).change(delta)) is None:
            return b""
        chunk = self._chunk(index, change)
        self._unfinished -= bool(delta.finish_reason)
        if self._unfinished:
            return data_event(chunk)
        self.is_done = True
        if not self._given.include_usage:
            return data_event(chunk | self._report()) + _DONE
        return data_event(chunk) + data_event(chunk | {"choices": [], "usage": self._usage()} | self._report()) + _DONE

    def _writer(self, delta: Delta) -> ChoiceWriter:
        choice = delta.choice
        if choice.index not in self._writers:
            if not self._writers:
                self._head |= {"id": self._id_prefix + choice.cache.request_id, "model": choice.model}
            self._choices[choice.index] = choice
            first = self._choices[choice.index - choice.index % self._given.n]
            choice.prompt_logprobs = first.prompt_logprobs
            self._writers[choice.index] = self._new_writer(choice)
        return self._writers[choice.index]

    def _chunk(self, index: int, change: Json) -> Json:
        return (
            self._head
            | {"choices": [{"index": index} | change]}
            | ({"usage": None} if self._given.include_usage else {})
        )

    def _report(self) -> Json:
        return {"kvtier": cache_report(self._choices[0].cache)}

    def _usage(self) -> Json:
        """Each prompt counts once."""
        prompts = [choice for index, choice in self._choices.items() if not index % self._given.n]
        prompt_tokens = sum([choice.prompt_tokens for choice in prompts])
        tokens = 0 if self._given.max_tokens == 0 else self._tokens
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": tokens,
            "total_tokens": prompt_tokens + tokens,
            "prompt_tokens_details": {
                "cached_tokens": sum([choice.cache.cached_tokens for choice in prompts]),
                "cache_write_tokens": sum([choice.cache.written_tokens for choice in prompts]),
            },
            "completion_tokens_details": {
                "reasoning_tokens": sum([choice.thought_tokens for choice in self._choices.values()])
            },
        }


def finish_reason(delta: Delta) -> str | None:
    if not delta.finish_reason:
        return None
    return "length" if delta.finish_reason == pb.FINISH_REASON_LENGTH else "stop"
