"""Plain transformers, with the worker's weights and prompts."""

import time

from kvtier_tools.bench.plain import PlainModel
from kvtier_tools.bench.samples import ms_since
from kvtier_tools.gpu_report.journal import Journal
from kvtier_tools.gpu_report.plan import BATCHES, Plan
from kvtier_workers.checkpoint import find_model

_NEW_TOKENS = 32  # few, for its steps are slow


def measure_plain(plan: Plan, journal: Journal) -> None:
    model = PlainModel(find_model(plan.model), "auto")
    for size in BATCHES:
        for _ in range(2):  # the first round chooses an attention kernel for each length
            step_s = model.decode_step_s(plan.batch(size), min(plan.new_tokens, _NEW_TOKENS))
        journal.record("plain", "step_ms", size, value=1000 * step_s)
    for length in plan.prefix_tokens:
        prompt = plan.prompt(length)
        for _ in range(2):  # the first allocates memory too. Its figure stands only if time runs out
            started_at = time.perf_counter()
            token_id = model.next_token(prompt)
            journal.record("plain", "ttft", length, value={"ttft_ms": ms_since(started_at), "token_id": token_id})
