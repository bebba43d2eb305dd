"""The speeds of live workers, from cold prompts that have nothing to do with the trace."""

import asyncio
import contextlib
import secrets
import statistics

import numpy as np

from kvtier.core.errors import SetupError
from kvtier_tools.bench.replay.player import Played, Target, ask

_ANSWER_TOKENS = 8
_SHORTEST_TOKENS = 64
_LONGEST_TOKENS = 32_768
_ENOUGH_S = 5.0  # no longer prompt follows one that took so long


async def calibrate(target: Target, context_tokens: int) -> list[Played]:
    """Prompts of doubling lengths with the cache off, through all routers at once: the workers share a machine."""
    longest = min(context_tokens - _ANSWER_TOKENS, _LONGEST_TOKENS)
    if longest < 2:
        raise SetupError(f"requests of at most {context_tokens} tokens are too short to calibrate with; give --profile")
    length, salt = min(_SHORTEST_TOKENS, longest // 2), secrets.token_hex(16)
    samples: list[Played] = []
    async with contextlib.AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(target.client(router)) for router in target.routers]
        while True:
            prompt = list(secrets.token_bytes(length))
            asked = (ask(client, prompt, _ANSWER_TOKENS, cache_mode="off", cache_salt=salt) for client in clients)
            samples += await asyncio.gather(*asked)
            if errors := [sample.error for sample in samples if sample.error]:
                raise SetupError(f"a request of the calibration failed: {errors[0]}")
            if length == longest or samples[-1].ttft_s > _ENOUGH_S:
                return samples
            length = min(2 * length, longest)


def speeds(samples: list[Played]) -> dict[str, float]:
    """The fields of `Hardware` that say what computing costs."""
    lengths = [sample.prompt_tokens for sample in samples]
    token_s, pair_s = _fit([(n, n * n / 2) for n in lengths], [sample.ttft_s for sample in samples])
    step_s, context_s = _fit([(1, n) for n in lengths], [statistics.fmean(sample.gaps_s) for sample in samples])
    return {"prefill_token_s": token_s, "attention_pair_s": pair_s, "decode_step_s": step_s, "decode_pair_s": context_s}


def _fit(units: list[tuple[float, float]], times_s: list[float]) -> tuple[float, float]:
    """The seconds for each of two kinds of unit. Where noise would make one negative, the first explains it all."""
    counts = np.array(units)
    first_s, second_s = map(float, np.linalg.lstsq(counts, np.array(times_s), rcond=None)[0])
    return (first_s, second_s) if min(first_s, second_s) > 0 else (sum(times_s) / float(counts[:, 0].sum()), 0.0)
