"""`kvtier bench ...`."""

import json
import statistics
import sys
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from rich.table import Table
from typer import Option, Typer

from kvtier.sizes import format_bytes
from kvtier_tools.cli.options import read_settings
from kvtier_workers.settings import DEFAULT_MODEL, EngineSettings

bench = Typer(help="Measure a worker and a router that are started for the purpose.", no_args_is_help=True)

Model = Annotated[str, Option(help="A Hugging Face model name, or a folder.")]
_Dtype = Annotated[str, Option(help="auto, float32, float16 or bfloat16.")]
_Repeats = Annotated[int, Option(min=1, help="Times to repeat; medians are reported.")]
_Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def _progress(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _dtype(name: str) -> str:
    return read_settings(EngineSettings, None, {"dtype": name}).dtype


@bench.command()
def prefix(
    model: Model = DEFAULT_MODEL,
    dtype: _Dtype = "auto",
    prefix_tokens: Annotated[int, Option(min=64, help="The shared part of each prompt.")] = 4000,
    question_tokens: Annotated[int, Option(min=4, help="The new part of each prompt.")] = 20,
    repeats: _Repeats = 3,
    data_dir: Annotated[
        Path | None,
        Option(
            exists=True, file_okay=False, writable=True, help="A folder on the disk to measure. Default: temporary."
        ),
    ] = None,
    as_json: _Json = False,
) -> None:
    """Time to first token: cold, from each tier, and for plain transformers."""
    from kvtier_tools.bench.prefix import PrefixOptions, run_prefix

    options = PrefixOptions(model, _dtype(dtype), prefix_tokens, question_tokens, repeats, data_dir)
    result = run_prefix(options, _progress)
    if as_json:
        print(json.dumps(result))
    else:
        _show_prefix(result)


def _show_prefix(result: dict[str, Any]) -> None:
    table = Table("group", box=None)
    for name in ("runs", "cached", "median TTFT ms", "speed-up"):
        table.add_column(name, justify="right")
    for name, group in result["groups"].items():
        cached = statistics.median_low(sum(sample["by_tier"].values()) for sample in group["samples"])
        cells = (len(group["samples"]), f"{cached:,}", f"{group['median_ttft_ms']:,.0f}", f"{group['speedup']:.2f}x")
        table.add_row(name, *map(str, cells))
    Console().print(table)
    print(f"\nA cold request takes {result['cold_over_plain']:.2f}x the time of plain transformers.")
    print(f"Its token was {'always' if result['same_tokens_as_plain'] else 'not always'} the same.")
    if memory_bytes := result["worker_memory_bytes"]:
        print(f"The worker's processes held {format_bytes(memory_bytes)} together.")


@bench.command()
def decode(
    model: Model = DEFAULT_MODEL,
    dtype: _Dtype = "auto",
    context_tokens: Annotated[int, Option(min=1, help="The length of each prompt.")] = 64,
    new_tokens: Annotated[int, Option(min=8, help="The length of each answer.")] = 48,
    concurrency: Annotated[int, Option(min=2, max=4096, help="Requests at once, to compare with one.")] = 8,
    repeats: _Repeats = 3,
    as_json: _Json = False,
) -> None:
    """Decoded tokens a second: one request alone, and several at once."""
    from kvtier_tools.bench.decode import DecodeOptions, run_decode

    result = run_decode(
        DecodeOptions(model, _dtype(dtype), context_tokens, new_tokens, concurrency, repeats), _progress
    )
    if as_json:
        print(json.dumps(result))
    else:
        print(
            f"One request: {result['alone_tokens_per_s']:.1f} tokens/s. "
            f"{concurrency} at once: {result['together_tokens_per_s']:.1f} tokens/s, {result['speedup']:.1f}x as many."
        )


@bench.command()
def router(
    model: Annotated[str, Option(help="The model whose tokenizer and chat template are used.")] = DEFAULT_MODEL,
    smg: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="The `smg` executable, to measure it in the same run.")
    ] = None,
    workers: Annotated[int, Option(min=1, max=64, help="Mock workers behind each router.")] = 2,
    long_tokens: Annotated[int, Option(min=1000, max=500_000, help="The length of a long chat.")] = 100_000,
    requests: Annotated[int, Option(min=1, max=2000, help="Short chats in a round; dearer cases get fewer.")] = 200,
    rounds: Annotated[int, Option(min=1, max=100, help="Rounds of each case, after one to warm up.")] = 5,
    as_json: _Json = False,
) -> None:
    """The router's CPU time for a chat request, against mock workers that answer at once."""
    from kvtier_tools.bench.router import RouterOptions, run_router_bench

    result = run_router_bench(RouterOptions(model, smg, workers, long_tokens, requests, rounds), _progress)
    if as_json:
        print(json.dumps(result))
    else:
        _show_router(result["cases"])


def _show_router(cases: list[dict[str, Any]]) -> None:
    table = Table("new", box=None)
    for name in ("body KB", "tokens", "cached", "kvtier ms", "smg ms", "ratio"):
        table.add_column(name, justify="right")
    for case in cases:
        cpu_ms = case["cpu_ms"]
        sizes = (f"{count:,}" for count in (case["body_bytes"] // 1000, case["prompt_tokens"], case["cached_tokens"]))
        beside = (f"{cpu_ms['smg']:.2f}", f"{case['over_smg']:.2f}x") if case["over_smg"] else ("-", "-")
        table.add_row(case["new"], *sizes, f"{cpu_ms['kvtier']:.2f}", *beside)
    Console().print(table)
    print("\nCPU time for each request, user and system. Unless all of a chat is new, its last 200 bytes are.")
