"""How an answer is sampled, and the values that are allowed. Router and worker apply the same check."""

import math

from msgspec import Struct

_MAX_LOGPROBS = 20
_MAX_PROMPT_LOGPROBS = 1 << 20  # with their alternatives; they are one message of up to 12 MiB
_MAX_BIASES, _MAX_BIAS = 1024, 100
_MAX_STOP_TOKENS = 64
RANGES = {
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
}


class Sampling(Struct, frozen=True, omit_defaults=True):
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

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty) or self.repetition_penalty != 1

    @property
    def has_options(self) -> bool:
        """Whether it sets anything that travels in `SamplingOptions`."""
        return bool(self.min_p or self.min_tokens or self.logit_bias or self.stop_token_ids) or self.has_penalties

    def problem(self, answered_tokens: int = 0) -> str | None:
        """For an answer that is resumed, `max_tokens` is what remains after its `answered_tokens`."""
        if self.max_tokens < 1:
            return f"max_tokens is {self.max_tokens}; it must be at least 1"
        if not 0 <= self.temperature < math.inf:
            return f"temperature is {self.temperature}; it must be a finite number, at least 0"
        if self.top_k < 0:
            return f"top_k is {self.top_k}; it must be at least 0, which keeps every token"
        if self.logprobs is not None and not 0 <= self.logprobs <= _MAX_LOGPROBS:
            return f"logprobs is {self.logprobs}; it must be from 0 to {_MAX_LOGPROBS}"
        if self.prompt_logprobs and self.logprobs is None:
            return "prompt_logprobs needs logprobs, the number of alternatives for each token, which may be 0"
        if self.prompt_logprobs and answered_tokens:
            return "prompt_logprobs cannot be combined with answered_tokens"
        for name, (least, most) in RANGES.items():
            if not least <= (value := getattr(self, name)) <= most:
                return f"{name} is {value}; it must be at least {least} and at most {most}"
        max_tokens = self.max_tokens + answered_tokens
        if not 0 <= self.min_tokens <= max_tokens:
            return f"min_tokens is {self.min_tokens}; it must be from 0 to max_tokens, which is {max_tokens}"
        if len(self.stop_token_ids) > _MAX_STOP_TOKENS:
            return f"stop_token_ids has {len(self.stop_token_ids)} tokens; the limit is {_MAX_STOP_TOKENS}"
        if len(self.logit_bias) > _MAX_BIASES:
            return f"logit_bias has {len(self.logit_bias)} tokens; the limit is {_MAX_BIASES}"
        for token, bias in self.logit_bias:
            if not abs(bias) <= _MAX_BIAS:
                return f"logit_bias is {bias} for the token {token}; it must be from -{_MAX_BIAS} to {_MAX_BIAS}"
        return None

    def fit_problem(self, vocab_size: int, prompt_tokens: int) -> str | None:
        """What `problem` cannot know: whether it fits the model and the prompt."""
        if self.logit_bias or self.stop_token_ids:
            for name, tokens in (("logit_bias", dict(self.logit_bias)), ("stop_token_ids", self.stop_token_ids)):
                if (token := next((token for token in tokens if not 0 <= token < vocab_size), None)) is not None:
                    return f"token id {token} in {name} is {_outside(vocab_size)}"
        if self.prompt_logprobs and (count := prompt_tokens * (1 + (self.logprobs or 0))) > _MAX_PROMPT_LOGPROBS:
            return (
                f"prompt_logprobs for {prompt_tokens} tokens with {self.logprobs} alternatives are {count} values; "
                f"the limit is {_MAX_PROMPT_LOGPROBS}, so lower logprobs"
            )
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
        return f"token id {token} at position {position} is {_outside(vocab_size)}"
    return None


def _outside(vocab_size: int) -> str:
    return f"outside the vocabulary of {vocab_size} (ids 0 to {vocab_size - 1})"
