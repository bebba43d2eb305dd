"""`kvtier bench decode`."""

from typing import Annotated, Any

from typer import Option

from kvtier_tools.bench.report import Panel
from kvtier_tools.cli.bench import flags
from kvtier_tools.cli.bench.output import AsJson, Out, progress, publish
from kvtier_tools.cli.bench.table import percentages, show_table
from kvtier_workers.settings import DEFAULT_MODEL


def decode(
    model: flags.Model = DEFAULT_MODEL,
    dtype: flags.Dtype = "auto",
    context_tokens: Annotated[int, Option(min=1, help="The length of a short prompt.")] = 64,
    prefix_tokens: Annotated[int, Option(min=64, help="The length of a long prompt, and of a load.")] = 4000,
    new_tokens: flags.NewTokens = 48,
    concurrency: Annotated[int, Option(min=2, max=4096, help="Requests at once, to compare with one.")] = 8,
    repeats: flags.Repeats = 3,
    data_dir: flags.DataDir = None,
    urls: flags.Urls = None,
    with_own: flags.WithOwn = False,
    served_model_name: flags.ServedModelName = None,
    api_key: flags.ApiKey = None,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Decoding: a step's time, a batch's throughput, and gaps beside loads and snapshots. With --url: steps alone."""
    from kvtier_tools.bench.decode.run import DecodeOptions, compare_decode, run_decode

    servers = flags.read_servers(flags.read_local(model, dtype, data_dir), urls, with_own, served_model_name, api_key)
    options = DecodeOptions(context_tokens, prefix_tokens, new_tokens, concurrency, repeats)
    if urls:
        result = compare_decode(servers, options, progress)
        publish("decode-servers", result, _step_panels(result), _show_steps, out=out, as_json=as_json)
    else:
        result = run_decode(servers.local, options, progress)
        publish("decode", result, _panels(result), _show, out=out, as_json=as_json)


def _step_panels(result: dict[str, Any]) -> list[Panel]:
    bars = {
        f"{name} at {steps[index]['context_tokens']:,} tokens": steps[index]["median_step_ms"]
        for index in range(2)
        for name, steps in result["steps"].items()
    }
    return [Panel("A decode step", "ms, median", bars)]


def _conditions(result: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {
        f"{tier} run: {name}": condition
        for tier, conditions in result["disturbed"].items()
        for name, condition in conditions.items()
    }


def _panels(result: dict[str, Any]) -> list[Panel]:
    rates = {
        "1 request": result["alone_tokens_per_s"],
        f"{result['options']['concurrency']} at once": result["together_tokens_per_s"],
    }
    gaps = [
        Panel(f"The {kind} gap between tokens", "ms", {n: c["gap_ms"][kind] for n, c in _conditions(result).items()})
        for kind in ("median", "worst")
    ]
    return [*_step_panels(result), Panel("Throughput", "tokens a second", rates), *gaps]


def _show_steps(result: dict[str, Any]) -> None:
    lengths = (result["options"]["context_tokens"], result["options"]["prefix_tokens"])
    show_table(
        ["server", *(f"ms a step at {length:,} tokens" for length in lengths)],
        ([name, *(f"{step['median_step_ms']:.1f}" for step in steps)] for name, steps in result["steps"].items()),
    )


def _show(result: dict[str, Any]) -> None:
    _show_steps(result)
    print(
        f"\nOne request: {result['alone_tokens_per_s']:.1f} tokens/s. {result['options']['concurrency']} at once: "
        f"{result['together_tokens_per_s']:.1f} tokens/s, {result['speedup']:.1f}x as many.\n"
    )
    rows = []
    for name, condition in _conditions(result).items():
        ratios, blocks = condition["over_undisturbed"], condition["snapshot_blocks"]
        gaps = (f"{gap_ms:,.1f} ({ratios[kind]:.2f}x)" for kind, gap_ms in condition["gap_ms"].items())
        what = percentages(condition["shares"]) if blocks is None else f"{blocks:,} blocks"
        rows.append([name, *gaps, str(condition["disturbances"]), what])
    show_table(["gap between tokens, ms", "median", "mean", "worst", "times", "of"], rows)
