"""`kvtier bench working-set`."""

import math
from typing import Annotated, Any

from typer import Option

from kvtier.core.errors import SetupError
from kvtier_tools.bench.report import Panel
from kvtier_tools.cli.bench import flags
from kvtier_tools.cli.bench.output import AsJson, Out, progress, publish
from kvtier_tools.cli.bench.table import count, percentages, show_table
from kvtier_workers.settings import DEFAULT_MODEL


def working_set(
    prefixes: Annotated[int, Option(min=1, help="Prefixes in use.")] = 10,
    prefix_tokens: flags.PrefixTokens = 2048,
    requests: Annotated[int, Option(min=1, help="Requests after the pass that warms the cache.")] = 40,
    set_pools: Annotated[float, Option(min=0.1, max=1000, help="How many local device pools the prefixes fill.")] = 5,
    host_pools: Annotated[float, Option(min=0, max=1000, help="The local host tier, in device pools.")] = 2,
    disk_pools: Annotated[
        float | None, Option(min=0, max=1000, help="The local disk tier, in device pools. By default it holds all.")
    ] = None,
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
    from kvtier_tools.bench.working_set import WorkingSetOptions, run_working_set

    servers = flags.read_servers(flags.read_local(model, dtype, data_dir), urls, with_own, served_model_name, api_key)
    for flag, pools in ("--set-pools", set_pools), ("--host-pools", host_pools), ("--disk-pools", disk_pools or 0):
        if math.isnan(pools):
            raise SetupError(f"{flag} is nan; give a number of device pools")
    if servers.with_own and prefixes < (least := math.ceil(set_pools)):
        raise SetupError(f"--prefixes is {prefixes}; give at least {least}, so that the device pool holds one")
    options = WorkingSetOptions(prefixes, prefix_tokens, requests, set_pools, host_pools, disk_pools)
    result = run_working_set(servers, options, progress)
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
        print(f"\nThe local device pool held {tokens:,} tokens, and the host pool {result['host_pool_tokens']:,}.")
