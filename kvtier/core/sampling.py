"""How an answer is sampled, and the values that are allowed. Router and worker apply the same check."""

import math

from msgspec import Struct

_MAX_LOGPROBS = 20


class Sampling(Struct, frozen=True):
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: bool = False
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    min_p: float = 0.0
    min_tokens: int = 0
    logit_bias: tuple[tuple[int, float], ...] = ()  # (token id, bias)
    stop_token_ids: tuple[int, ...] = ()

    def problem(self) -> str | None:
        if self.max_tokens < 1:
            return f"max_tokens is {self.max_tokens}; it must be at least 1"
        if not 0 <= self.temperature < math.inf:
            return f"temperature is {self.temperature}; it must be a finite number, at least 0"
        if not 0 < self.top_p <= 1:
            return f"top_p is {self.top_p}; it must be above 0 and at most 1"
        if self.top_k < 0:
            return f"top_k is {self.top_k}; it must be at least 0, which keeps every token"
        if self.logprobs is not None and not 0 <= self.logprobs <= _MAX_LOGPROBS:
            return f"logprobs is {self.logprobs}; it must be from 0 to {_MAX_LOGPROBS}"
        return None


def length_problem(count: int, context_tokens: int) -> str | None:
    if not count:
        return "the prompt is empty (0 tokens); it must have at least 1"
    if count > context_tokens:
        return f"the prompt has {count} tokens; the model's context length is {context_tokens}"
    return None


def prompt_problem(token_ids: list[int], vocab_size: int, context_tokens: int) -> str | None:
    if problem := length_problem(len(token_ids), context_tokens):
        return problem
    if min(token_ids) < 0 or max(token_ids) >= vocab_size:
        position, token = next((i, token) for i, token in enumerate(token_ids) if not 0 <= token < vocab_size)
        return (
            f"token id {token} at position {position} is outside the vocabulary of {vocab_size} "
            f"(ids 0 to {vocab_size - 1})"
        )
    return None
