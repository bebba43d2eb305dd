"""The commands of `kvtier bench`: each runs its benchmark, and says how to print and chart the result."""

from typing import Any

from typer import Typer

from kvtier.core.errors import one_line
from kvtier.core.units import format_bytes
from kvtier_tools.bench.options import (
    DecodeOptions,
    IndexOptions,
    NoReuseOptions,
    PeerOptions,
    PrefixOptions,
    ReplayOptions,
    RouterOptions,
    SlowDiskOptions,
    WorkingSetOptions,
)
from kvtier_tools.bench.report import Panel
from kvtier_tools.cli.bench.flags import Measured, benchmark
from kvtier_tools.cli.bench.output import count, percentages, show_table

_REPLAY_TIMES = {
    "ttft_mean_s": "mean TTFT",
    "ttft_p90_s": "p90 TTFT",
    "ttft_p99_s": "p99 TTFT",
    "tbt_p99_s": "p99 time between tokens",
    "late_max_s": "sent late by at most",
}


@benchmark
def prefix(options: PrefixOptions) -> Measured:
    """Time to first token: cold, from each tier, and for plain transformers. With --url: cold and warm."""
    from kvtier_tools.bench.prefix import compare_prefix, run_prefix

    sizes = f"{options.prefix_tokens:,} + {options.question_tokens} tokens"
    if options.urls:
        result = compare_prefix(options)
        panels = [
            Panel(f"Time to first token, {group}, {sizes}", "ms, median", _medians(result["servers"], group))
            for group in ("cold", "warm")
        ]
        return Measured("prefix-servers", result, panels, _show_servers)
    result = run_prefix(options)
    bars = {name: group["median_ttft_ms"] for name, group in result["groups"].items()}
    panel = Panel(f"Time to first token, {sizes}", "ms, median", bars, log=True)
    return Measured("prefix", result, [panel], _show_tiers)


def _medians(servers: dict[str, Any], group: str) -> dict[str, float]:
    return {name: server[group]["median_ttft_ms"] for name, server in servers.items()}


def _group_row(name: str, group: dict[str, Any]) -> list[str]:
    return [name, *map(count, (len(group["samples"]), group["median_cached_tokens"], group["median_ttft_ms"]))]


def _show_servers(result: dict[str, Any]) -> None:
    rows = []
    for name, server in result["servers"].items():
        cold, warm = server["cold"], server["warm"]
        tokens = (warm["samples"][0]["prompt_tokens"], warm["median_cached_tokens"])
        cells = map(count, (*tokens, cold["median_ttft_ms"], warm["median_ttft_ms"]))
        rows.append([name, *cells, f"{server['speedup']:.2f}x"])
    show_table(["server", "prompt", "cached when warm", "cold TTFT ms", "warm TTFT ms", "speed-up"], rows)


def _show_tiers(result: dict[str, Any]) -> None:
    rows = ([*_group_row(name, group), f"{group['speedup']:.2f}x"] for name, group in result["groups"].items())
    show_table(["group", "runs", "cached", "median TTFT ms", "speed-up"], rows)
    print(f"\nA cold request takes {result['cold_over_plain']:.2f}x the time of plain transformers.")
    print(f"Its token was {'always' if result['same_tokens_as_plain'] else 'not always'} the same.")
    print(f"A host hit takes {result['host_over_device']:.2f}x the time of a device hit.")
    if memory_bytes := result["worker_memory_bytes"]:
        print(f"The worker's processes held {format_bytes(memory_bytes)} together.")


@benchmark
def working_set(options: WorkingSetOptions) -> Measured:
    """Time to first token with more prefixes in use than the device holds, and each tier's share."""
    from kvtier_tools.bench.working_set import run_working_set

    result = run_working_set(options)
    servers = result["servers"].items()
    times = {
        f"{name}, {group}": server[group]["mean_ttft_ms"] for name, server in servers for group in ("cold", "warm")
    }
    shares = {f"{name}, {source}": 100 * part for name, server in servers for source, part in server["shares"].items()}
    sizes = f"{options.prefixes} prefixes of {options.prefix_tokens:,} tokens"
    panels = [
        Panel(f"Time to first token, {sizes}", "ms, mean", times),
        Panel("Where the tokens of warm prompts came from", "%", shares),
    ]
    return Measured("working-set-servers" if options.urls else "working-set", result, panels, _show_working_set)


def _show_working_set(result: dict[str, Any]) -> None:
    rows = []
    for name, server in result["servers"].items():
        times = (count(server[group]["mean_ttft_ms"]) for group in ("cold", "warm"))
        rows.append([name, *times, f"{server['speedup']:.2f}x", percentages(server["shares"])])
    show_table(["server", "mean cold TTFT ms", "mean warm TTFT ms", "speed-up", "warm tokens"], rows)
    if tokens := result["device_pool_tokens"]:
        print(f"\nThe local device pool held {tokens:,} tokens, and the host pool {result['host_pool_tokens']:,}.")


@benchmark
def slow_disk(options: SlowDiskOptions) -> Measured:
    """Time to first token with the disk throttled far below the speed of recomputing, against cold."""
    from kvtier_tools.bench.slow_disk import run_slow_disk

    result = run_slow_disk(options)
    bars = {
        f"{name} ({number})": sample["ttft_ms"]
        for name, group in result["groups"].items()
        for number, sample in enumerate(group["samples"], 1)
    }
    panel = Panel(f"Time to first token, a prefix of {options.prefix_tokens:,} tokens", "ms", bars)
    return Measured("slow-disk", result, [panel], _show_slow_disk)


def _show_slow_disk(result: dict[str, Any]) -> None:
    rows = (_group_row(name, group) for name, group in result["groups"].items())
    show_table(["prefix", "runs", "cached", "median TTFT ms"], rows)
    print(
        f"\nWith the disk throttled, a request takes {result['median_over_cold']:.2f}x the time of a cold one, "
        f"and {result['worst_over_cold']:.2f}x at worst.\n"
        f"The throttle aims at {result['intended_disk_over_recompute']:.0%} of the speed of recomputing. "
        f"Over a whole request the disk gave at most {result['disk_over_recompute']:.0%}."
    )


@benchmark
def decode(options: DecodeOptions) -> Measured:
    """Decoding: a step's time, a batch's throughput, and gaps beside loads and snapshots. With --url: steps alone."""
    from kvtier_tools.bench.decode import compare_decode, run_decode

    if options.urls:
        result = compare_decode(options)
        return Measured("decode-servers", result, [_step_panel(result)], _show_steps)
    result = run_decode(options)
    rates = {
        "1 request": result["alone_tokens_per_s"],
        f"{options.concurrency} at once": result["together_tokens_per_s"],
    }
    gaps = [
        Panel(f"The {kind} gap between tokens", "ms", {n: c["gap_ms"][kind] for n, c in _conditions(result).items()})
        for kind in ("median", "worst")
    ]
    panels = [_step_panel(result), Panel("Throughput", "tokens a second", rates), *gaps]
    return Measured("decode", result, panels, _show_decode)


def _step_panel(result: dict[str, Any]) -> Panel:
    bars = {
        f"{name} at {steps[index]['context_tokens']:,} tokens": steps[index]["median_step_ms"]
        for index in range(2)
        for name, steps in result["steps"].items()
    }
    return Panel("A decode step", "ms, median", bars)


def _conditions(result: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {
        f"{tier} run: {name}": condition
        for tier, conditions in result["disturbed"].items()
        for name, condition in conditions.items()
    }


def _show_steps(result: dict[str, Any]) -> None:
    lengths = (result["options"]["context_tokens"], result["options"]["prefix_tokens"])
    show_table(
        ["server", *(f"ms a step at {length:,} tokens" for length in lengths)],
        ([name, *(f"{step['median_step_ms']:.1f}" for step in steps)] for name, steps in result["steps"].items()),
    )


def _show_decode(result: dict[str, Any]) -> None:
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


@benchmark
def no_reuse(options: NoReuseOptions) -> Measured:
    """Throughput on prompts that never come again, with the host and disk tiers on and off."""
    from kvtier_tools.bench.no_reuse import run_no_reuse

    result = run_no_reuse(options)
    ratios = {f"round {number}": 100 * ratio for number, ratio in enumerate(result["on_over_off_by_round"], 1)}
    panels = [
        Panel("Throughput without reuse", "tokens a second, median", result["tokens_per_s"]),
        Panel("Tiers on against tiers off", "%", ratios),
    ]
    return Measured("no-reuse", result, panels, _show_no_reuse)


def _show_no_reuse(result: dict[str, Any]) -> None:
    show_table(["worker", "median tokens/s"], ([name, f"{rate:,.1f}"] for name, rate in result["tokens_per_s"].items()))
    ratios = result["on_over_off_by_round"]
    print(
        f"\nWith the tiers on, throughput is {result['on_over_off']:.1%} of that without "
        f"(from {min(ratios):.1%} to {max(ratios):.1%} in single rounds)."
    )


@benchmark
def router(options: RouterOptions) -> Measured:
    """The router's CPU time for a chat request, and with a worker's service for a streamed token."""
    from kvtier_tools.bench.router.run import run_router_bench

    result = run_router_bench(options)
    bars = {name: figures["cpu_us"] for name, figures in _stream_rows(result)}
    streams = Panel(f"CPU time for a token of {options.streams} streams", "µs", bars)
    chats = (_chat_panel(result, size) for size in ("short", "long"))
    return Measured("router", result, [*chats, streams], _show_router)


def _chat_panel(result: dict[str, Any], size: str) -> Panel:
    cases = [case for case in result["cases"] if case["size"] == size]
    bars = {f"{name}, new: {case['new']}": cpu_ms for case in cases for name, cpu_ms in case["cpu_ms"].items()}
    return Panel(f"Router CPU time for a {size} chat, about {cases[0]['prompt_tokens']:,} tokens", "ms", bars, log=True)


def _stream_rows(result: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    return [
        (f"{name}, {workers.replace('_', ' ')}", figures)
        for workers, routers in result["streams"].items()
        for name, figures in routers.items()
    ]


def _show_router(result: dict[str, Any]) -> None:
    rows = []
    for case in result["cases"]:
        cpu_ms = case["cpu_ms"]
        sizes = map(count, (case["body_bytes"] // 1000, case["prompt_tokens"], case["cached_tokens"]))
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


@benchmark
def index(options: IndexOptions) -> Measured:
    """The router's index in a large fleet: lookups, events, memory, and routing during a snapshot."""
    from kvtier_tools.bench.index import run_index_bench

    result = run_index_bench(options)
    lookup_bars = {f"{c['shape']}, {c['workers']} workers, {c['caches']}": c["p99_ms"] for c in result["lookups"]}
    event_bars = {f"{case['keys_each']} to an event": case["blocks_per_s"] for case in result["events"]}
    panels = [
        Panel(f"A lookup of {options.prompt_blocks:,} keys, p99", "ms", lookup_bars),
        Panel("Block events", "blocks a second", event_bars),
        Panel("Memory for an entry", "bytes", result["entry_bytes"]),
    ]
    return Measured("index", result, panels, _show_index)


def _show_index(result: dict[str, Any]) -> None:
    show_table(
        ["lookup", "workers", "CPU caches", "p50 ms", "p99 ms"],
        (
            [c["shape"], str(c["workers"]), c["caches"], f"{c['p50_ms']:.3f}", f"{c['p99_ms']:.3f}"]
            for c in result["lookups"]
        ),
    )
    print()
    show_table(
        ["keys in an event", "events in an update", "blocks a second"],
        ([count(case[name]) for name in ("keys_each", "events_each", "blocks_per_s")] for case in result["events"]),
    )
    snapshot, delay = result["snapshot"], result["snapshot"]["lookup_delay"]
    sizes = ", ".join(f"{size_bytes:.0f} bytes {stage}" for stage, size_bytes in result["entry_bytes"].items())
    print(f"\nEach of {result['entries']:,} entries takes {sizes}.")
    print(f"A snapshot of {snapshot['blocks']:,} blocks took {snapshot['seconds']:.2f} s.", end=" ")
    print(f"Lookups were done {delay['p50_ms']:.2f} ms after they fell due, and {delay['p99_ms']:.2f} ms at p99.")
    print(f"The longest stall was {snapshot['longest_stall_ms']:.2f} ms.")


@benchmark
def peer(options: PeerOptions) -> Measured:
    """The speed of a fetch from a peer, between two processes, beside that of a raw socket."""
    from kvtier_tools.bench.peer.run import run_peer_bench

    result = run_peer_bench(options)
    title = f"Host pool to host pool over loopback, blocks of {format_bytes(result['block_bytes'])}"
    return Measured("peer", result, [Panel(title, "GB/s", _peer_speeds(result))], _show_peer)


def _peer_speeds(result: dict[str, Any]) -> dict[str, float]:
    return {name: speed["bytes_per_s"] / 1e9 for name, speed in result["speeds"].items()}


def _show_peer(result: dict[str, Any]) -> None:
    show_table(["path", "GB/s"], [[name, f"{speed:.2f}"] for name, speed in _peer_speeds(result).items()])
    print(f"\nA fetch reaches {result['ratio']:.0%} of a raw socket, the median over rounds.")


@benchmark
def replay(options: ReplayOptions) -> Measured:
    """Play a trace or a built-in workload, scaled down, against a live cluster."""
    from kvtier_tools.bench.replay.run import Replay

    result = Replay(options).run()
    samples = [sample for played in result["policies"].values() for sample in played["samples"]]
    errors = [sample["error"] for sample in samples if sample["error"]]
    failure = f"{len(errors):,} of {len(samples):,} requests failed, the first with {errors[0]}" if errors else None
    return Measured("replay", result, _replay_panels(result), _show_replay, failure)


def _replay_columns(result: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """One for each policy, and one for each prediction."""
    kinds = {"measured": "", "simulated": ", simulated"}
    runs = result["policies"].items()
    return {policy + label: run[kind] for policy, run in runs for kind, label in kinds.items() if kind in run}


def _replay_panels(result: dict[str, Any]) -> list[Panel]:
    def bars(figure: str, factor: int) -> dict[str, float]:
        return {name: factor * column[figure] for name, column in _replay_columns(result).items() if column["requests"]}

    return [
        Panel("Prompt tokens that were cached", "%", bars("hit_rate", 100)),
        Panel("Time to first token", "ms, mean", bars("ttft_mean_s", 1000)),
        Panel("Time to first token", "ms, p99", bars("ttft_p99_s", 1000)),
    ]


def _show_replay(result: dict[str, Any]) -> None:
    named, traffic = _replay_columns(result), result["traffic"]
    columns = list(named.values())
    rows = [["hit rate", *(_percent(column["hit_rate"]) for column in columns)]]
    for tier in dict.fromkeys(tier for column in columns for tier in column["hit_rate_by_tier"]):
        rows.append([f"  from {tier}", *(_percent(column["hit_rate_by_tier"].get(tier)) for column in columns)])
    for figure, label in _REPLAY_TIMES.items():
        rows.append([f"{label}, ms", *(_ms(column.get(figure)) for column in columns)])
    for worker in dict.fromkeys(worker for column in columns for worker in column["requests_by_worker"]):
        counts = (count(column["requests_by_worker"].get(worker, 0)) for column in columns)
        rows.append([f"requests at {one_line(worker)}", *counts])
    rows.append(["failed", *(count(column.get("failed")) for column in columns)])
    show_table(["", *named], rows)
    print(
        f"\n{traffic['requests']:,} of the trace's {traffic['trace_requests']:,} requests, with "
        f"{traffic['prompt_tokens']:,} prompt tokens over {traffic['span_s']:,.0f} s. "
        f"A cache without bounds would hit {traffic['reuse']:.1%}, and {traffic['trace_reuse']:.1%} in the whole trace."
    )
    if cut := traffic["cut_prompts"]:
        print(f"Prompts that were too long, and were cut: {cut:,}. A lower --block-tokens keeps them whole.")
    for policy, run in result["policies"].items():
        if off := run.get("difference"):
            print(
                f"{policy}: the simulator is off by {off['hit_rate_points']:+.1f} points of hit rate "
                f"and {off['ttft_mean_share']:+.0%} of mean TTFT."
            )


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _ms(seconds: float | None) -> str:
    return count(seconds and 1000 * seconds)


bench = Typer(help="Measure a cluster that is started for the purpose, or other servers.", no_args_is_help=True)

for command in (prefix, working_set, decode, slow_disk, no_reuse, router, replay, index, peer):
    bench.command()(command)
