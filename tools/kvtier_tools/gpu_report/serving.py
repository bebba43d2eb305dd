"""A worker behind a router, measured at the client. It starts twice, for disk hits come after a restart."""

import asyncio
import contextlib
import json
import shutil
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp

from kvtier import AsyncClient, Client
from kvtier.core.errors import SetupError
from kvtier.core.units import format_bytes
from kvtier_tools.bench.endpoint import http_session
from kvtier_tools.bench.local import BLOCK_SIZE, blocks_for, budgets, settle
from kvtier_tools.bench.samples import TtftSample, first_token, ms_since, summary
from kvtier_tools.cluster import LocalCluster
from kvtier_tools.gpu_report.plan import BATCHES, QUESTION_TOKENS, Journal, ReportPlan, data_folder, random_tokens
from kvtier_tools.probes.folders import disk_caveats, drop_page_cache
from kvtier_tools.scratch import settings_in

_DEVICE_HITS = 5
_HOST_HITS = 3
_WARM_UP_STEPS = 4
_ROOM = 1.1  # in the lower tiers, beyond all that the run writes
_DISK_SHARE = 0.75  # of the free space; the files are larger than their blocks
_ADMISSION_S = 1.0


def measure_worker(plan: ReportPlan, scratch: Path, journal: Journal) -> None:
    hits = _Hits(plan, journal)
    with _serving(plan, scratch, journal, "worker", max_running=max(BATCHES)) as (cluster, client):
        for size in BATCHES:
            journal.record("decode", size, value=asyncio.run(_decode(cluster.http_address, plan, size)))
        for length in plan.prefix_tokens:
            hits.ask(client, length, "cold")
            settle()
            for _ in range(_DEVICE_HITS):
                hits.ask(client, length, "device")
        for _ in range(_HOST_HITS):
            asyncio.run(empty_device_pool(cluster.grpc_address, _device_blocks(plan) * BLOCK_SIZE))
            for length in reversed(plan.prefix_tokens):
                hits.ask(client, length, "host")
    hits.require_right_tiers()


def measure_disk_hits(plan: ReportPlan, scratch: Path, journal: Journal) -> None:
    hits = _Hits(plan, journal)
    journal.record("notes", "disk", value=disk_caveats([scratch.parent], drop_page_cache([data_folder(scratch)])))
    try:
        with _serving(plan, scratch, journal, "disk", max_running=1) as (_, client):
            for length in plan.prefix_tokens:
                hits.ask(client, length, "disk")
    finally:
        shutil.rmtree(data_folder(scratch), ignore_errors=True)  # the later parts need room too
    hits.require_right_tiers()


@contextlib.contextmanager
def _serving(
    plan: ReportPlan, scratch: Path, journal: Journal, part: str, max_running: int
) -> Iterator[tuple[LocalCluster, Client]]:
    def on_line(line: str) -> None:
        print(line)
        if " attention, " in line:
            journal.record("starts", part, "line", value=line[line.index(plan.model) :])

    settings = settings_in(
        data_folder(scratch),
        model=plan.model,
        device=plan.device,
        block_size=BLOCK_SIZE,
        load_policy="always",  # or a tier that loses to recomputing would not be measured
        max_running=max_running,
        **budgets(device=_device_blocks(plan), host=_written_blocks(plan), disk=_disk_blocks(plan, scratch, journal)),
    )
    started_at = time.perf_counter()
    with LocalCluster(settings, on_line) as cluster, Client(cluster.grpc_address) as client:
        journal.record("starts", part, "seconds", value=time.perf_counter() - started_at)
        warm_up = random_tokens(f"warm up {part}", plan.prefix_tokens[0] + QUESTION_TOKENS)
        for _ in range(2):  # cold, then a hit
            client.generate(warm_up, max_tokens=1)
        settle()
        yield cluster, client


def _device_blocks(plan: ReportPlan) -> int:
    """The longest prompt or the largest batch, and no more."""
    decode_blocks = max(BATCHES) * blocks_for(plan.context_tokens + plan.new_tokens)
    return max(blocks_for(plan.prefix_tokens[-1] + QUESTION_TOKENS), decode_blocks) + 1


def _written_blocks(plan: ReportPlan) -> int:
    decodes = max(BATCHES) * blocks_for(plan.context_tokens) + sum(BATCHES) * blocks_for(plan.new_tokens)
    prefixes = blocks_for(sum(plan.prefix_tokens) + 2 * plan.prefix_tokens[0])  # with both warm-ups
    return int(_ROOM * (decodes + prefixes))


def _disk_blocks(plan: ReportPlan, scratch: Path, journal: Journal) -> int:
    """Fewer than are written if the disk is short of room, for the report itself must still be saved."""
    figures, blocks = journal.read(), _written_blocks(plan)
    if "disk_blocks" in figures:
        return int(figures["disk_blocks"])
    if "model" in figures:
        free_bytes = shutil.disk_usage(scratch).free
        if (fitting := int(_DISK_SHARE * free_bytes) // figures["model"]["block_bytes"]) < blocks:
            note = f"With {format_bytes(free_bytes)} free, the disk tier holds {fitting:,} of {blocks:,} blocks."
            journal.record("notes", "room", value=[note])
            blocks = fitting
    journal.record("disk_blocks", value=blocks)
    return blocks


async def empty_device_pool(router: str, pool_tokens: int, admission_s: float = _ADMISSION_S) -> None:
    """A prompt as large as the pool takes every slot when it is admitted, so it need not be computed to its end."""
    async with AsyncClient(router) as client:
        with contextlib.suppress(TimeoutError):
            filler = client.generate(random_tokens("filler", pool_tokens - 1), max_tokens=1, cache_mode="read_only")
            await asyncio.wait_for(filler, admission_s)
        await client.generate(random_tokens("last", 1), max_tokens=1)  # waits for the filler's last step


class _Hits:
    def __init__(self, plan: ReportPlan, journal: Journal) -> None:
        self._prompts = {length: plan.prompt(length) for length in plan.prefix_tokens}
        self._journal = journal
        self._answers: defaultdict[tuple[int, str], list[tuple[int, TtftSample]]] = defaultdict(list)
        self._strays: dict[tuple[int, str], str] = {}

    def ask(self, client: Client, length: int, source: str) -> None:
        answers = self._answers[length, source]
        answers.append(first_token(client, self._prompts[length]))
        found = {tier: tokens for tier, tokens in answers[-1][1].by_tier.items() if tokens}
        hits = ({source: length + QUESTION_TOKENS - 1}, {source: length})  # a full tier keeps no partial block
        if found not in (({},) if source == "cold" else hits):
            self._strays[length, source] = f"{length:,} tokens, {source}: the cache gave {json.dumps(found)}"
        figures = summary([sample for _, sample in answers]) | {
            "token_ids": [token_id for token_id, _ in answers],
            "right_tier": (length, source) not in self._strays,
        }
        self._journal.record("ttft", length, source, value=figures)

    def require_right_tiers(self) -> None:
        if self._strays:
            raise SetupError("; ".join(self._strays.values()))


async def _decode(router: str, plan: ReportPlan, size: int) -> dict[str, Any]:
    """The answers are not streamed: a Python client would be slower at reading 128 streams than a card at writing."""
    async with http_session(base_url=f"http://{router}") as session:
        for new_tokens in (_WARM_UP_STEPS, plan.new_tokens):  # the first round caches the prompts
            samples_ms = await asyncio.gather(*(_step_ms(session, prompt, new_tokens) for prompt in plan.batch(size)))
    return {"median_step_ms": statistics.median(samples_ms), "samples_ms": samples_ms}


async def _step_ms(session: aiohttp.ClientSession, prompt: list[int], new_tokens: int) -> float:
    body = {"prompt": prompt, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
    started_at = time.perf_counter()
    async with session.post("/v1/completions", json=body) as response:
        answer = await response.json()
    total_ms = ms_since(started_at)
    if not response.ok or answer["usage"]["completion_tokens"] != new_tokens:
        raise SetupError(f"a request for {new_tokens} tokens got {json.dumps(answer)[:300]}")
    return round((total_ms - float(answer["kvtier"]["ttft_ms"])) / (new_tokens - 1), 4)
