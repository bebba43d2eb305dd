"""The time of a decode step after a short and after a long prompt."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from kvtier import Client
from kvtier.core.errors import SetupError
from kvtier_tools.bench.endpoint import Endpoint
from kvtier_tools.bench.local import settle
from kvtier_tools.bench.servers import in_turn

# (prompt, new tokens) -> the mean time for each token after the first, if there was one.
StepMs = Callable[[list[int], int], float | None]


def over_http(endpoint: Endpoint) -> StepMs:
    return lambda prompt, new_tokens: endpoint.complete(prompt, new_tokens).step_ms


def over_grpc(client: Client) -> StepMs:
    """Here every token has a chunk, even one without text."""

    def step_ms(prompt: list[int], new_tokens: int) -> float | None:
        first, *later = (time.perf_counter() for _ in client.stream(prompt, max_tokens=new_tokens, ignore_eos=True))
        return (later[-1] - first) * 1000 / len(later) if later else None

    return step_ms


def time_steps(
    servers: dict[str, StepMs], prompts: list[list[int]], new_tokens: int, repeats: int, progress: Callable[[str], None]
) -> dict[str, list[dict[str, Any]]]:
    """For each server, a result for each prompt. Prompts are sent again, so that a server computes them only once."""
    samples_ms: defaultdict[tuple[str, int], list[float]] = defaultdict(list)
    for repeat in range(repeats):
        for index, prompt in reversed(list(enumerate(prompts))):  # if the long one does not fit, say so at once
            for name in in_turn(list(servers), repeat):
                if not (step_ms := servers[name](prompt, new_tokens)):
                    raise SetupError(
                        f"{name} streamed no second token after a prompt of {len(prompt)}; "
                        "it needs a longer context, or ignores `ignore_eos`"
                    )
                samples_ms[name, index].append(round(step_ms, 3))
                progress(f"{repeat + 1}/{repeats} {name}, a step at {len(prompt):,} tokens: {step_ms:.1f} ms")
                settle(len(servers))
    return {
        name: [
            {
                "context_tokens": len(prompt),
                "median_step_ms": round(statistics.median(samples_ms[name, index]), 3),
                "samples_ms": samples_ms[name, index],
            }
            for index, prompt in enumerate(prompts)
        ]
        for name in servers
    }
