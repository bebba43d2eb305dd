"""`kvtier bench no-reuse`."""

from typing import Annotated, Any

from typer import Option

from kvtier_tools.bench.report import Panel
from kvtier_tools.cli.bench import flags
from kvtier_tools.cli.bench.output import AsJson, Out, progress, publish
from kvtier_tools.cli.bench.table import show_table
from kvtier_workers.settings import DEFAULT_MODEL


def no_reuse(
    context_tokens: Annotated[int, Option(min=32, help="The length of each prompt.")] = 512,
    new_tokens: flags.NewTokens = 8,
    concurrency: Annotated[int, Option(min=1, max=4096, help="Requests at once, which make a round.")] = 4,
    repeats: flags.Repeats = 7,
    model: flags.Model = DEFAULT_MODEL,
    dtype: flags.Dtype = "auto",
    data_dir: flags.DataDir = None,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Throughput on prompts that never come again, with the host and disk tiers on and off."""
    from kvtier_tools.bench.no_reuse import NoReuseOptions, run_no_reuse

    options = NoReuseOptions(context_tokens, new_tokens, concurrency, repeats)
    result = run_no_reuse(flags.read_local(model, dtype, data_dir), options, progress)
    ratios = {f"round {number}": 100 * ratio for number, ratio in enumerate(result["on_over_off_by_round"], 1)}
    panels = [
        Panel("Throughput without reuse", "tokens a second, median", result["tokens_per_s"]),
        Panel("Tiers on against tiers off", "%", ratios),
    ]
    publish("no-reuse", result, panels, _show, out=out, as_json=as_json)


def _show(result: dict[str, Any]) -> None:
    show_table(["worker", "median tokens/s"], ([name, f"{rate:,.1f}"] for name, rate in result["tokens_per_s"].items()))
    ratios = result["on_over_off_by_round"]
    print(
        f"\nWith the tiers on, throughput is {result['on_over_off']:.1%} of that without "
        f"(from {min(ratios):.1%} to {max(ratios):.1%} in single rounds)."
    )
