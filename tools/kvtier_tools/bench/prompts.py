"""Prompts of exact lengths that no server has seen before, in this run or another."""

import itertools
import secrets
import string
from typing import Any

from kvtier_tools.scratch import load_tokenizer, logbook_tokens
from kvtier_workers.checkpoint import find_model

QUESTION_TOKENS = 20


class Prompts:
    def __init__(self, model: str) -> None:
        self._tokenizer: Any = load_tokenizer(find_model(model))
        self._prefixes = itertools.count()
        self._questions = itertools.count()

    def prefix(self, length: int, body: int | None = None) -> list[int]:
        """Prefixes with the same `body` differ only in their first tokens. As with questions, the very first does."""
        letter = string.ascii_letters[next(self._prefixes) % len(string.ascii_letters)]
        return self._labelled(f"{letter}{secrets.token_hex(6)}", length, secrets.randbits(64) if body is None else body)

    def question(self, length: int = QUESTION_TOKENS) -> list[int]:
        """It differs from those just before in its first token, since some servers match token by token."""
        number = next(self._questions)
        return self._labelled(f"{string.ascii_letters[number % len(string.ascii_letters)]}{number}", length, number)

    def text(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens))

    def _labelled(self, label: str, length: int, seed: int) -> list[int]:
        start: list[int] = self._tokenizer.encode(f"{label}: ", add_special_tokens=False)
        return (start + logbook_tokens(self._tokenizer, length, seed))[:length]
