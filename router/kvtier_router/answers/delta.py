"""An answer as it arrives, in no protocol's shape. A call comes as its start, its arguments in parts, and its end."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from msgspec import Struct

from kvtier.v1 import inference_pb2 as pb
from kvtier_router.text.tokenizing import ModelTokenizer


class Thought(Struct, frozen=True, gc=False):
    text: str


class CallStart(Struct, frozen=True, gc=False):
    name: str
    models_id: str = ""  # if the model gave the call one


class Arguments(Struct, frozen=True, gc=False):
    """More of the open call's arguments. They add up to a JSON object only if the call is complete."""

    text: str


class CallEnd(Struct, frozen=True, gc=False):
    """If the call is not `complete`, the next piece is what the model wrote of it, as text."""

    complete: bool


Piece = str | Thought | CallStart | Arguments | CallEnd


class Call(Struct, frozen=True, gc=False):
    start: CallStart
    arguments: str


@dataclass(slots=True, repr=False)
class Choice:
    """What the deltas of one answer share. A request with several prompts, or with `n`, has several."""

    model: str
    tokenizer: ModelTokenizer
    packed_prompt: bytes
    prompt_tokens: int
    cache: pb.CacheReport
    prompt_logprobs: Sequence[pb.TokenLogprobs] = ()
    index: int = 0
    thought_tokens: int = 0  # set with the last delta


class Delta(Struct, frozen=True, gc=False):
    """One token of an answer, and the pieces that are certain now. No text among them is empty."""

    choice: Choice
    pieces: list[Piece]
    token_id: int
    logprobs: pb.TokenLogprobs | None
    finish_reason: pb.FinishReason
    matched_stop: str | None = None
    more: bool = False  # the next one follows without a wait, so the two can be written together
    is_end_token: bool = False  # and so no part of the text

    @property
    def text(self) -> str:
        return "".join([piece for piece in self.pieces if type(piece) is str])

    @property
    def thought(self) -> str:
        return "".join([piece.text for piece in self.pieces if type(piece) is Thought])


def assemble(pieces: Iterable[Piece]) -> list[str | Thought | Call]:
    """Runs of text and of thought, and the complete calls."""
    runs: list[tuple[type, list[str]] | Call] = []
    start, arguments = CallStart(""), list[str]()
    for piece in pieces:
        if isinstance(piece, str | Thought):
            if not runs or isinstance(runs[-1], Call) or runs[-1][0] is not type(piece):
                runs.append((type(piece), []))
            runs[-1][1].append(piece if isinstance(piece, str) else piece.text)  # type: ignore[index]
        elif isinstance(piece, CallStart):
            start, arguments = piece, []
        elif isinstance(piece, Arguments):
            arguments.append(piece.text)
        elif piece.complete:
            runs.append(Call(start, "".join(arguments)))
    return [run if isinstance(run, Call) else run[0]("".join(run[1])) for run in runs]
