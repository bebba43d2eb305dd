"""What an engine and a mask process say to each other."""

from kvtier.core.message import Message

CPU_S = 4.0  # for one `Ask`


class Ask(Message, frozen=True):
    """The mask after `tokens`, which follow the earlier asks' tokens. Only an answer's first ask has its grammar."""

    answer_id: int
    tokens: list[int]
    may_end: bool
    draft: list[int]
    grammar: str = ""
    end_token_ids: tuple[int, ...] = ()


class Close(Message, frozen=True):
    answer_id: int


class Began(Message, frozen=True):
    """If the process dies before its next message, this answer's grammar was the cause."""

    answer_id: int
    pid: int


class Masks(Message, frozen=True):
    """A bit for each token, lowest first. More masks follow the draft's tokens, for as long as those are allowed."""

    answer_id: int
    bits: list[bytes]


class Refused(Message, frozen=True):
    answer_id: int
    reason: str


Reply = Began | Masks | Refused
