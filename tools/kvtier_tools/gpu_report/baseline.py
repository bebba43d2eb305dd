"""Plain transformers, with the worker's weights and prompts."""

import time

from kvtier_tools.bench.plain import PlainModel
from kvtier_tools.bench.samples import ms_since
from kvtier_tools.gpu_report.journal import Journal
from kvtier_tools.gpu_report.plan import BATCHES, Plan
from kvtier_workers.checkpoint import find_model

_WARM_UP_STEPS = 3


def measure_plain(plan: Plan, journal: Journal) -> None:
    model = PlainModel(find_model(plan.model), "auto")
    model.next_token(plan.prompt(plan.prefix_tokens[0]))
    for size in BATCHES:
        model.decode_step_s(plan.batch(size), _WARM_UP_STEPS)
        step_s = model.decode_step_s(plan.batch(size), plan.new_tokens)
        journal.record("plain", "step_ms", size, value=1000 * step_s)
    for length in plan.prefix_tokens:
        prompt = plan.prompt(length)
        started_at = time.perf_counter()
        token_id = model.next_token(prompt)
        journal.record("plain", "ttft", length, value={"ttft_ms": ms_since(started_at), "token_id": token_id})
