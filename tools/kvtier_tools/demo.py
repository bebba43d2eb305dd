"""`kvtier demo`: one question about one long document, answered from each tier in turn."""

import hashlib
import json
import math
import secrets
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rich.console import Console
from rich.table import Table

from kvtier import Client, Completion
from kvtier.core.errors import SetupError, one_line
from kvtier_tools.bench.report import progress
from kvtier_tools.cluster import LocalCluster
from kvtier_tools.scratch import load_tokenizer, logbook_tokens, scratch_settings, show_problems
from kvtier_workers.checkpoint import reading
from kvtier_workers.engine import architectures
from kvtier_workers.model_support import find_supported_model

_WORKERS = 2
_ANSWER_TOKENS = 16
_SPARE_TOKENS = 128  # for the question, its template and the answer
_OPENING = "This is the logbook of the harbour of Port Marlow.\n"
_QUESTION = "\nWhich harbour does this logbook belong to?"

Prompt = str | list[dict[str, str]]


def run_demo(model: str, document_tokens: int) -> None:
    progress(f"Loading {one_line(model)} ...")
    folder = find_supported_model(model)
    tokenizer = load_tokenizer(folder)
    context_tokens, fillers = _context_and_fillers(folder)
    document_tokens = min(document_tokens, context_tokens - _SPARE_TOKENS)
    text = _OPENING + tokenizer.decode(logbook_tokens(tokenizer, document_tokens, seed=0)) + _QUESTION
    prompt: Prompt = [{"role": "user", "content": text}] if tokenizer.chat_template else text
    pool_tokens = document_tokens + _SPARE_TOKENS
    pools = {"device_cache": 1, "host_cache": 4, "disk_cache": 8}
    budgets = {name: f"{count * pool_tokens}tokens" for name, count in pools.items()}
    with scratch_settings(model=model, workers=_WORKERS, **budgets) as settings:
        tenants = settings.data_dir / "tenants.yaml"
        keys = _write_tenants(tenants)
        cluster = LocalCluster(settings.model_copy(update={"tenants": tenants}), show_problems)
        rows = _tour(cluster, keys, prompt, logbook_tokens(tokenizer, pool_tokens - 1, seed=1), fillers)
    _show(rows)


def _context_and_fillers(folder: Path) -> tuple[int, int]:
    """The model's context, and how many prompts of a pool's size fill it: window layers keep little of each."""
    import transformers

    with reading("config", folder):
        config = architectures.served_config(transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False))
    windows = architectures.layer_windows(config)
    return architectures.context_tokens(config), math.ceil(len(windows) / (windows.count(None) or len(windows)))


def _write_tenants(path: Path) -> list[str]:
    keys = {name: secrets.token_hex(16) for name in ("acme", "globex")}
    tenants = [{"id": name, "api_key_sha256": [hashlib.sha256(key.encode()).hexdigest()]} for name, key in keys.items()]
    path.write_text(json.dumps({"tenants": tenants}))
    return list(keys.values())


def _tour(
    cluster: LocalCluster, keys: list[str], prompt: Prompt, filler: list[int], fillers: int
) -> dict[str, Completion]:
    rows = {}

    def ask(case: str, key: str) -> None:
        progress(f"Asking: {case} ...")
        with Client(cluster.grpc_address, api_key=key) as client:
            rows[case] = client.generate(prompt, max_tokens=_ANSWER_TOKENS)

    progress(f"Starting a router and {_WORKERS} workers ...")
    with cluster:
        ask("cold", keys[0])
        ask("device hit", keys[0])
        progress("Pushing the document out of the device pools with other prompts ...")
        with Client(cluster.grpc_address, api_key=keys[0]) as client:
            for _ in range(fillers):
                _crowd_out(client, filler[: rows["cold"].prompt_tokens + _SPARE_TOKENS], rows["cold"].cache.worker)
        ask("host hit", keys[0])
        progress("Restarting everything ...")
    with cluster:
        ask("disk hit, restarted", keys[0])
        ask("another tenant", keys[1])
    return rows


def _crowd_out(client: Client, filler: list[int], worker: str) -> None:
    """Send prompts as large as the pool, one for each worker at once, until `worker` has had one."""

    def send(_: int) -> str:
        return client.generate(filler, max_tokens=1, cache_salt=secrets.token_hex(8)).cache.worker

    with ThreadPoolExecutor(_WORKERS) as threads:
        if not any(worker in list(threads.map(send, range(_WORKERS))) for _ in range(3)):
            raise SetupError(f"no request reached {worker}; it may have stopped")


def _show(rows: dict[str, Completion]) -> None:
    cold = rows["cold"]
    table = Table(title=f"One question about a document: {cold.prompt_tokens:,} prompt tokens", box=None)
    table.add_column("request", no_wrap=True)
    for name in ("worker", "TTFT ms", "speed-up", "cached", "device", "host", "disk"):
        table.add_column(name, justify="right", no_wrap=True)
    for case, answer in rows.items():
        cache = answer.cache
        tokens = [cache.cached_tokens, *(cache.by_tier[tier] for tier in ("device", "host", "disk"))]
        times = [f"{cache.ttft_ms:,.0f}", f"{cold.cache.ttft_ms / cache.ttft_ms:.1f}x"]
        table.add_row(case, cache.worker, *times, *(f"{count:,}" for count in tokens))
    console = Console(markup=False, highlight=False)
    console.print(table)
    same = all(answer.token_ids == cold.token_ids for answer in rows.values())
    console.print(f"\nAnswer: {one_line(cold.text)}")
    console.print("Every request got the same tokens." if same else "The answers differ.")
