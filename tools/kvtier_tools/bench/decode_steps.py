"""The time of a decode step after a short and after a long prompt, over HTTP."""

import statistics
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from kvtier.errors import SetupError
from kvtier_tools.bench.endpoint import Endpoint
from kvtier_tools.bench.local import settle
from kvtier_tools.bench.servers import in_turn


def time_steps(
    endpoints: list[Endpoint], prompts: list[list[int]], new_tokens: int, repeats: int, progress: Callable[[str], None]
) -> dict[str, list[dict[str, Any]]]:
    """For each server, a result for each prompt. Prompts are sent again, so that a server computes them only once."""
    samples_ms: defaultdict[tuple[str, int], list[float]] = defaultdict(list)
    for repeat in range(repeats):
        for index, prompt in reversed(list(enumerate(prompts))):  # if the long one does not fit, say so at once
            for endpoint in in_turn(endpoints, repeat):
                if not (step_ms := endpoint.complete(prompt, new_tokens).step_ms):
                    raise SetupError(
                        f"{endpoint.name} streamed no second token after a prompt of {len(prompt)}; "
                        "it needs a longer context, or ignores `ignore_eos`"
                    )
                samples_ms[endpoint.name, index].append(round(step_ms, 3))
                progress(f"{repeat + 1}/{repeats} {endpoint.name}, a step at {len(prompt):,} tokens: {step_ms:.1f} ms")
                settle()
    return {
        endpoint.name: [
            {
                "context_tokens": len(prompt),
                "median_step_ms": round(statistics.median(samples_ms[endpoint.name, index]), 3),
                "samples_ms": samples_ms[endpoint.name, index],
            }
            for index, prompt in enumerate(prompts)
        ]
        for endpoint in endpoints
    }
