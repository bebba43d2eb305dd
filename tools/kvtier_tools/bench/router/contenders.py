"""The routers of `kvtier bench router`, and the workers behind them. All listen on loopback."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from kvtier.core.errors import one_line
from kvtier.v1 import worker_pb2 as pb
from kvtier_tools.bench.children import answering_child, child
from kvtier_tools.bench.local import on_loopback, router_for
from kvtier_tools.bench.options import OWN_NAME, RouterOptions
from kvtier_tools.bench.router.chats import MODEL_NAME
from kvtier_tools.cluster import LOOPBACK, LocalCluster, free_ports, get_page, wait_until
from kvtier_tools.probes.process import cpu_s
from kvtier_tools.scratch import settings_in, show_problems

_PROMPT_TOKENS = 512  # of a streamed chat at most, with any tokenizer and template


@dataclass(frozen=True)
class Contender:
    """A running router, and the worker's service if that is measured with it."""

    address: str  # of HTTP
    router_pid: int
    service_pid: int | None = None

    def cpu_s(self) -> dict[str, float]:
        """User and system time so far, by part. The router's children count; a worker's engine and disk do not."""
        router = psutil.Process(self.router_pid)
        times_s = {"router": sum(map(cpu_s, [router, *router.children(recursive=True)]))}
        return times_s | ({"service": cpu_s(psutil.Process(self.service_pid))} if self.service_pid else {})


@contextlib.contextmanager
def before_mock_workers(
    options: RouterOptions, folder: Path, files: pb.GetTokenizerResponse
) -> Iterator[dict[str, Contender]]:
    (path := folder / "tokenizer.pb").write_bytes(files.SerializeToString())
    arguments = path, options.workers, settings_in(folder).worker_token_path()
    with (
        answering_child("the mock workers", "kvtier_tools.bench.router.mock_workers", *arguments) as workers,
        router_for(workers["grpc"], folder) as (settings, pid),
        smg_router(options.smg, folder, workers["http"]) if options.smg else contextlib.nullcontext() as smg,
    ):
        yield {OWN_NAME: Contender(on_loopback(settings.http_port), pid)} | ({"smg": smg} if smg else {})


@contextlib.contextmanager
def smg_router(executable: Path, folder: Path, worker_urls: list[str]) -> Iterator[Contender]:
    """With its defaults, except that it logs no requests, as ours does not, and downloads no tokenizer."""
    port, metrics_port = free_ports(2)
    command = [
        *(str(executable.absolute()), "launch", "--policy", "cache_aware", "--log-level", "warn"),
        *("--host", LOOPBACK, "--port", str(port), "--disable-tokenizer-autoload"),
        *("--prometheus-host", LOOPBACK, "--prometheus-port", str(metrics_port), "--worker-urls", *worker_urls),
    ]
    log_path, environment = folder / "smg.log", os.environ | {"NO_PROXY": LOOPBACK, "no_proxy": LOOPBACK}

    def ready() -> bool:
        page = get_page(on_loopback(port), "/readiness")
        return page is not None and json.loads(page).get("healthy_workers") == len(worker_urls)

    def failure() -> str | None:
        if process.poll() is None:
            return None
        return f"smg has stopped: {one_line(log_path.read_text(errors='replace')[-300:])}"

    with (
        log_path.open("wb") as log,
        child(f"--smg {executable}", command, cwd=folder, env=environment, stdout=log, stderr=log) as process,
    ):
        wait_until(ready, [failure], "smg is not ready")
        yield Contender(on_loopback(port), process.pid)


@contextlib.contextmanager
def before_real_worker(options: RouterOptions, folder: Path, tokenizer: Any) -> Iterator[dict[str, Contender]]:
    """The worker has all its tiers."""
    context_tokens = _PROMPT_TOKENS + options.stream_tokens
    pools = {"device_cache": 1, "host_cache": 2, "disk_cache": 4}
    settings = settings_in(
        folder / "data",
        **{tier: f"{count * options.streams * context_tokens}tokens" for tier, count in pools.items()},
        model=str(_save_tiny_model(folder / "model", tokenizer, context_tokens)),
        served_model_name=MODEL_NAME,
        workers=1,
        device="cpu",
        threads=1,
        max_running=max(options.streams, 64),
    )
    with LocalCluster(settings, show_problems) as cluster:
        assert cluster.router
        yield {OWN_NAME: Contender(cluster.http_address, cluster.router.pid, cluster.workers[0].pid)}


def _save_tiny_model(folder: Path, tokenizer: Any, context_tokens: int) -> Path:
    """Random weights with a real vocabulary, so that steps are short and the text is of real words."""
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=1,
        max_position_embeddings=context_tokens,
    )
    transformers.logging.disable_progress_bar()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
