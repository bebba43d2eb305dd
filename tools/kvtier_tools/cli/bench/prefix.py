"""`kvtier bench prefix`."""

from typing import Annotated, Any

from typer import Option

from kvtier.core.units import format_bytes
from kvtier_tools.bench.report import Panel
from kvtier_tools.cli.bench import flags
from kvtier_tools.cli.bench.output import AsJson, Out, progress, publish
from kvtier_tools.cli.bench.table import count, show_table
from kvtier_workers.settings import DEFAULT_MODEL


def prefix(
    model: flags.Model = DEFAULT_MODEL,
    dtype: flags.Dtype = "auto",
    prefix_tokens: flags.PrefixTokens = 4000,
    question_tokens: Annotated[int, Option(min=4, help="The new part of each prompt.")] = 20,
    repeats: flags.Repeats = 3,
    data_dir: flags.DataDir = None,
    urls: flags.Urls = None,
    with_own: flags.WithOwn = False,
    served_model_name: flags.ServedModelName = None,
    api_key: flags.ApiKey = None,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Time to first token: cold, from each tier, and for plain transformers. With --url: cold and warm."""
    from kvtier_tools.bench.prefix.servers import PrefixOptions, compare_prefix

    servers = flags.read_servers(flags.read_local(model, dtype, data_dir), urls, with_own, served_model_name, api_key)
    options = PrefixOptions(prefix_tokens, question_tokens, repeats)
    sizes = f"{prefix_tokens:,} + {question_tokens} tokens"
    if urls:
        result = compare_prefix(servers, options, progress)
        panels = [
            Panel(f"Time to first token, {group}, {sizes}", "ms, median", _medians(result["servers"], group))
            for group in ("cold", "warm")
        ]
        publish("prefix-servers", result, panels, _show_servers, out=out, as_json=as_json)
    else:
        from kvtier_tools.bench.prefix.run import run_prefix

        result = run_prefix(servers.local, options, progress)
        bars = {name: group["median_ttft_ms"] for name, group in result["groups"].items()}
        panels = [Panel(f"Time to first token, {sizes}", "ms, median", bars, log=True)]
        publish("prefix", result, panels, _show_tiers, out=out, as_json=as_json)


def _medians(servers: dict[str, Any], group: str) -> dict[str, float]:
    return {name: server[group]["median_ttft_ms"] for name, server in servers.items()}


def _show_servers(result: dict[str, Any]) -> None:
    rows = []
    for name, server in result["servers"].items():
        cold, warm = server["cold"], server["warm"]
        tokens = (warm["samples"][0]["prompt_tokens"], warm["median_cached_tokens"])
        cells = map(count, (*tokens, cold["median_ttft_ms"], warm["median_ttft_ms"]))
        rows.append([name, *cells, f"{server['speedup']:.2f}x"])
    show_table(["server", "prompt", "cached when warm", "cold TTFT ms", "warm TTFT ms", "speed-up"], rows)


def _show_tiers(result: dict[str, Any]) -> None:
    rows = []
    for name, group in result["groups"].items():
        cells = map(count, (len(group["samples"]), group["median_cached_tokens"], group["median_ttft_ms"]))
        rows.append([name, *cells, f"{group['speedup']:.2f}x"])
    show_table(["group", "runs", "cached", "median TTFT ms", "speed-up"], rows)
    print(f"\nA cold request takes {result['cold_over_plain']:.2f}x the time of plain transformers.")
    print(f"Its token was {'always' if result['same_tokens_as_plain'] else 'not always'} the same.")
    print(f"A host hit takes {result['host_over_device']:.2f}x the time of a device hit.")
    if memory_bytes := result["worker_memory_bytes"]:
        print(f"The worker's processes held {format_bytes(memory_bytes)} together.")
