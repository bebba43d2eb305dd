"""An answer's tokens to its pieces: detokenize → parse → stop strings, which apply to the text alone."""

from kvtier.core.keys import unpack_tokens
from kvtier_router.answers.delta import Piece
from kvtier_router.answers.parser import AnswerParser
from kvtier_router.answers.plan import AnswerPlan
from kvtier_router.request import Chat, Request
from kvtier_router.text.stream import TAIL_BYTES, ByteDetokenizer, Detokenizer, StopFilter
from kvtier_router.text.tokenizing import ModelTokenizer


class AnswerReader:
    """Once it `has_stopped`, the answer is over although the model would go on."""

    def __init__(
        self, request: Request, tokenizer: ModelTokenizer, packed_prompt: bytes, plan: AnswerPlan | None
    ) -> None:
        self._detokenizer = _detokenizer(request, tokenizer, packed_prompt)
        self._parser: AnswerParser | None = None
        self._delimiters: dict[int, str] = {}
        if plan and plan.form:
            self._parser = AnswerParser(plan.form, plan.rules, plan.prefix, text_is_json=plan.text_is_json)
            self._delimiters = plan.form.delimiters
        self._stops = StopFilter(request.stop) if request.stop else None
        # These have no text to search.
        self._stop_tokens = {
            token: stop
            for stop in request.stop
            if (token := tokenizer.added_tokens.get(stop)) in tokenizer.special_ids or token in self._delimiters
        }
        self._unstoppable_tokens = request.sampling.min_tokens
        self.matched_stop: str | None = None
        self.has_stopped = False
        self.thought_tokens = 0

    def add(self, token_id: int) -> list[Piece]:
        parser = self._parser
        if self._stops:
            self._unstoppable_tokens -= 1
            if token_id in self._stop_tokens and self._unstoppable_tokens < 0:
                return self.finish(token_id, is_end_token=True)
        if not parser:
            text = self._detokenizer.add(token_id)
            pieces: list[Piece] = [text] if text else []
        else:
            self.thought_tokens += parser.in_thought
            if token_id in self._delimiters:
                text = self._detokenizer.flush()
                pieces = (parser.add(text) if text else []) + parser.add_delimiter(self._delimiters[token_id])
            else:
                pieces = parser.add(self._detokenizer.add(token_id))
            self.has_stopped = parser.is_done
        return self._before_stop(pieces, self._stops, last=self.has_stopped) if self._stops else pieces

    def finish(self, token_id: int, *, is_end_token: bool) -> list[Piece]:
        """For the last token. If it is no end token, the answer was cut off."""
        pieces = [] if is_end_token else self.add(token_id)
        if self.has_stopped:
            return pieces
        text = self._detokenizer.flush()
        last: list[Piece] = [text] if text else []
        if parser := self._parser:
            end_token = self._delimiters.get(token_id, "") if is_end_token else ""
            last = (parser.add(text) if text else []) + parser.finish(end_token, cut_off=not is_end_token)
        if self._stops:
            last = self._before_stop(last, self._stops, last=True)
            if token_id in self._stop_tokens and is_end_token and not self.has_stopped:
                self.matched_stop, self.has_stopped = self._stop_tokens[token_id], True
        return pieces + last

    def _before_stop(self, pieces: list[Piece], stops: StopFilter, *, last: bool) -> list[Piece]:
        if self._unstoppable_tokens >= 0 and not last:
            return pieces
        passed: list[Piece] = []
        for piece in pieces:
            passed += [stops.add(piece)] if isinstance(piece, str) else [stops.flush(), piece]
            if stops.matched:
                self.matched_stop, self.has_stopped = stops.matched, True
                break
        if last:
            passed.append(stops.flush())
        return [piece for piece in passed if piece]


def _detokenizer(request: Request, tokenizer: ModelTokenizer, packed_prompt: bytes) -> Detokenizer:
    """A continued text needs its end to place the first space; a chat's answer starts afresh."""
    if tokenizer.token_texts:
        return ByteDetokenizer(tokenizer.decode, tokenizer.token_texts)
    afresh = isinstance(request.prompt, Chat) and not request.prompt.continue_last
    return Detokenizer(tokenizer.decode, () if afresh else unpack_tokens(packed_prompt[-TAIL_BYTES:]))
