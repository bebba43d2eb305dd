"""`kvtier bench router`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from kvtier_tools.bench.report import Panel
from kvtier_tools.cli.bench.output import AsJson, Out, progress, publish
from kvtier_tools.cli.bench.table import show_table
from kvtier_workers.settings import DEFAULT_MODEL


def router(
    model: Annotated[str, Option(help="The model whose tokenizer and chat template are used.")] = DEFAULT_MODEL,
    smg: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="The `smg` executable, to measure it in the same run.")
    ] = None,
    workers: Annotated[int, Option(min=1, max=64, help="Mock workers behind each router.")] = 2,
    long_tokens: Annotated[int, Option(min=1000, max=500_000, help="The length of a long chat.")] = 100_000,
    requests: Annotated[int, Option(min=1, max=2000, help="Short chats in a round; dearer cases get fewer.")] = 200,
    rounds: Annotated[int, Option(min=1, max=100, help="Rounds of each case, after one to warm up.")] = 5,
    streams: Annotated[int, Option(min=1, max=256, help="Answers that are streamed at once.")] = 48,
    stream_tokens: Annotated[int, Option(min=2, max=4096, help="Tokens in each streamed answer.")] = 500,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """The router's CPU time for a chat request, and with a worker's service for a streamed token."""
    from kvtier_tools.bench.router.run import RouterOptions, run_router_bench

    options = RouterOptions(model, smg, workers, long_tokens, requests, rounds, streams, stream_tokens)
    result = run_router_bench(options, progress)
    panels = [_panel(result, "short"), _panel(result, "long"), _stream_panel(result)]
    publish("router", result, panels, _show, out=out, as_json=as_json)


def _panel(result: dict[str, Any], size: str) -> Panel:
    cases = [case for case in result["cases"] if case["size"] == size]
    bars = {f"{name}, new: {case['new']}": cpu_ms for case in cases for name, cpu_ms in case["cpu_ms"].items()}
    return Panel(f"Router CPU time for a {size} chat, about {cases[0]['prompt_tokens']:,} tokens", "ms", bars, log=True)


def _stream_rows(result: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    return [
        (f"{name}, {workers.replace('_', ' ')}", figures)
        for workers, routers in result["streams"].items()
        for name, figures in routers.items()
    ]


def _stream_panel(result: dict[str, Any]) -> Panel:
    bars = {name: figures["cpu_us"] for name, figures in _stream_rows(result)}
    return Panel(f"CPU time for a token of {result['options']['streams']} streams", "µs", bars)


def _show(result: dict[str, Any]) -> None:
    rows = []
    for case in result["cases"]:
        cpu_ms = case["cpu_ms"]
        sizes = (f"{count:,}" for count in (case["body_bytes"] // 1000, case["prompt_tokens"], case["cached_tokens"]))
        beside = (f"{cpu_ms['smg']:.2f}", f"{case['over_smg']:.2f}x") if case["over_smg"] else ("-", "-")
        rows.append([case["new"], *sizes, f"{cpu_ms['kvtier']:.2f}", *beside])
    show_table(["new", "body KB", "tokens", "cached", "kvtier ms", "smg ms", "ratio"], rows)
    print("\nCPU time for each request, user and system. Unless all of a chat is new, its last 200 bytes are.\n")
    rows = []
    for name, figures in _stream_rows(result):
        parts = (str(figures["cpu_us_by_part"].get(part, "-")) for part in ("router", "service"))
        rates = f"{figures['tokens_per_s']:,}", f"{figures['tokens_per_chunk']:.2f}"
        rows.append([name, *parts, str(figures["cpu_us"]), *rates])
    show_table(["streams", "router µs", "service µs", "together", "tokens/s", "tokens a chunk"], rows)
    print(f"\nCPU time for each token of {result['options']['streams']} answers that are streamed at once over HTTP.")
