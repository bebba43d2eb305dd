"""An answer's text to its thought, text and calls, as they come.

    text ──► transformers' parser ──► thought, text
                  │ at a call's start      ▲ the text after the call, to a new parser
                  └────► OpenCall ─────────┘

White space beside a delimiter is dropped, for the chat template puts it back.
"""

from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from kvtier_router.answers.calls import BREAK, CallRules, OpenCall
from kvtier_router.answers.delta import Piece, Thought
from kvtier_router.answers.formats import CALLS, THOUGHTS, AnswerFormat

_MAX_SPACE_CHARS = 4  # held back in case a delimiter follows
_GROWTH = 16  # transformers' parser scans all that it holds back for each new text, so long holds are fed in steps
_SHORT_HOLD_CHARS = 256


class AnswerParser:
    """`prefix` is the end of the prompt. If the answer's text is JSON, nothing inside it is a delimiter."""

    def __init__(self, form: AnswerFormat, rules: CallRules, prefix: str, *, text_is_json: bool = False) -> None:
        self._form = form
        self._rules = rules
        self._text_is_json = text_is_json
        anchored = form.regions.start_anchor_re.search(prefix)
        self._regions = ResponseParser(form.regions, prefix=prefix if anchored else "")
        self._call: OpenCall | None = None
        self._recent = ""  # the latest text that the model spelled out
        self._unfed = ""
        self._held_chars = 0  # about as many as transformers' parser holds back
        self._is_idle = False  # it holds nothing back, so text that starts no delimiter can pass it by
        self._space = ""
        self._has_text = False
        self._after_delimiter = False
        self._strips = True
        self.in_thought = False
        self.is_done = False  # the only call that was allowed is complete
        for event in self._regions.initial_events:
            if event["type"] != "region_chunk":
                self._on_boundary(event)

    def add(self, text: str) -> list[Piece]:
        """Text of ordinary tokens. Where the vocabulary has a token for a delimiter, only that token is one."""
        if self._is_idle and self._form.starts.isdisjoint(text):  # type: ignore[union-attr]
            if self._space or text[-1:].isspace() or not text:
                return self._visible(text)
            return [Thought(text) if self.in_thought else text]
        whole, start = self._recent + text, len(self._recent)
        for found in reversed(list(self._form.spelled.finditer(whole))):
            if found.end() > start:
                whole = whole[: found.end() - 1] + BREAK + whole[found.end() - 1 :]
        self._recent = whole[-self._form.longest_delimiter - 1 :]
        return self._feed(whole[start:])

    def add_delimiter(self, token: str) -> list[Piece]:
        self._recent = ""
        return self._feed(token, at_once=True)

    def finish(self, end_token: str = "", *, cut_off: bool) -> list[Piece]:
        pieces = self._feed("", at_once=True)
        while not self.is_done:
            if call := self._call:
                pieces += self._after(call, call.finish(end_token, cut_off=cut_off))
                continue
            pieces += self._on_events(self._regions.finalize()[1], last=True)
            if not (call := self._call):
                break
            if cut_off:  # the template could not tell before, so this may lie within an unfinished thought
                pieces += self._after(call, call.abandon())
        is_dropped = self.in_thought or self.is_done or self._after_delimiter
        return [*pieces, self._space] if self._space and not is_dropped else pieces

    def _feed(self, text: str, *, at_once: bool = False) -> list[Piece]:
        if self.is_done:
            return []
        if self._call:
            return self._after(self._call, self._call.add(text))
        if self._text_is_json and self._has_text:
            return self._visible(text)
        text, self._unfed = self._unfed + text, ""
        if not at_once and self._held_chars > max(_SHORT_HOLD_CHARS, len(text) * _GROWTH):
            self._unfed = text
            return []
        events = self._regions.feed(text)
        self._held_chars = 0 if events else self._held_chars + len(text)
        pieces = self._on_events(events)
        starts = self._form.starts
        passed = len(events) == 1 and events[0].get("text") == text and not (self._call or self._after_delimiter)
        self._is_idle = passed and starts is not None and starts.isdisjoint(text) and not text.isspace()
        return pieces

    def _on_events(self, events: list[dict[str, Any]], *, last: bool = False) -> list[Piece]:
        pieces: list[Piece] = []
        for event in events:
            if event["field"] == CALLS:
                if event["type"] == "region_chunk":
                    self._call = call = OpenCall(self._form, self._rules)
                    if last:
                        call.append(event["text"])
                        return pieces
                    return pieces + self._after(call, call.add(event["text"]))
            elif event["type"] == "region_chunk":
                pieces += self._visible(event["text"])
            elif not (last and event["type"] == "region_close"):
                self._on_boundary(event)
        return pieces

    def _on_boundary(self, event: dict[str, Any]) -> None:
        name, opens = event["field"], event["type"] == "region_open"
        strips = self._form.regions.fields[name].content_args.get("strip", True)
        if name == self._form.regions.implicit:
            self._strips = strips
            return
        self._space = ""
        self.in_thought = opens and name in THOUGHTS
        self._after_delimiter = self._strips = strips

    def _visible(self, text: str) -> list[Piece]:
        if not self._is_idle:
            text = self._form.special.sub("", text)
        text = text.replace(BREAK, "")
        before_json = self._text_is_json and not (self._has_text or self.in_thought)
        if (self._after_delimiter or before_json) and not (text := text.lstrip()):
            return []
        self._after_delimiter = False
        text, self._space = self._space + text, ""
        if self._strips and (self.in_thought or self._rules.tools or not self._has_text):
            kept = max(len(text.rstrip()), len(text) - _MAX_SPACE_CHARS)
            text, self._space = text[:kept], text[kept:]
        if not text:
            return []
        self._has_text = self._has_text or not self.in_thought
        return [Thought(text) if self.in_thought else text]

    def _after(self, call: OpenCall, pieces: list[Piece]) -> list[Piece]:
        """What a call gave, and if it has ended, what the text after it gives."""
        if not call.ended:
            return pieces
        space, self._space, self._call = self._space, "", None
        if not call.is_call:
            pieces[-1] = space + str(pieces[-1])
            self._has_text = True
        elif self._has_text:
            self._space = "\n"  # between that and more text
        self._after_delimiter = call.is_call
        self.is_done = call.is_call and self._rules.only_one
        self._regions = ResponseParser(self._form.regions, prefix="")
        rest = BREAK + call.rest if self._has_text else call.rest  # which keeps it from passing for the answer's start
        return pieces + self._feed(rest, at_once=True) if rest else pieces
