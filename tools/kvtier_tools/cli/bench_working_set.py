"""`kvtier bench working-set`."""

from typing import Annotated, Any

from typer import Option

from kvtier.errors import SetupError
from kvtier_tools.bench.report import Panel
from kvtier_tools.cli import bench_flags as flags
from kvtier_tools.cli.bench_output import AsJson, Out, progress, publish
from kvtier_tools.cli.bench_table import count, percentages, show_table
from kvtier_workers.settings import DEFAULT_MODEL


def working_set(
    prefixes: Annotated[int, Option(min=1, help="Prefixes in use. The local device pool holds a fifth.")] = 10,
    prefix_tokens: flags.PrefixTokens = 2048,
    requests: Annotated[int, Option(min=1, help="Requests after the pass that warms the cache.")] = 40,
    model: flags.Model = DEFAULT_MODEL,
    dtype: flags.Dtype = "auto",
    data_dir: flags.DataDir = None,
    urls: flags.Urls = None,
    with_own: flags.WithOwn = False,
    served_model_name: flags.ServedModelName = None,
    api_key: flags.ApiKey = None,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Time to first token with more prefixes in use than the device holds, and each tier's share."""
    from kvtier_tools.bench.working_set import DEVICE_POOLS, WorkingSetOptions, run_working_set

    servers = flags.read_servers(flags.read_local(model, dtype, data_dir), urls, with_own, served_model_name, api_key)
    if servers.with_own and prefixes < DEVICE_POOLS:
        raise SetupError(f"--prefixes is {prefixes}; give at least {DEVICE_POOLS}, so that the device pool holds one")
    result = run_working_set(servers, WorkingSetOptions(prefixes, prefix_tokens, requests), progress)
    publish("working-set-servers" if urls else "working-set", result, _panels(result), _show, out=out, as_json=as_json)


def _panels(result: dict[str, Any]) -> list[Panel]:
    servers, options = result["servers"].items(), result["options"]
    times = {
        f"{name}, {group}": server[group]["mean_ttft_ms"] for name, server in servers for group in ("cold", "warm")
    }
    shares = {f"{name}, {source}": 100 * part for name, server in servers for source, part in server["shares"].items()}
    sizes = f"{options['prefixes']} prefixes of {options['prefix_tokens']:,} tokens"
    return [
        Panel(f"Time to first token, {sizes}", "ms, mean", times),
        Panel("Where the tokens of warm prompts came from", "%", shares),
    ]


def _show(result: dict[str, Any]) -> None:
    rows = []
    for name, server in result["servers"].items():
        times = (count(server[group]["mean_ttft_ms"]) for group in ("cold", "warm"))
        rows.append([name, *times, f"{server['speedup']:.2f}x", percentages(server["shares"])])
    show_table(["server", "mean cold TTFT ms", "mean warm TTFT ms", "speed-up", "warm tokens"], rows)
    if tokens := result["device_pool_tokens"]:
        print(f"\nThe local device pool held {tokens:,} tokens, and the host pool twice as many.")
