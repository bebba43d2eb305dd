"""`kvtier bench peer`."""

from typing import Annotated, Any

from typer import Option

from kvtier.core.units import format_bytes
from kvtier_tools.bench.report import Panel
from kvtier_tools.cli.bench.output import AsJson, Out, progress, publish
from kvtier_tools.cli.bench.table import show_table


def peer(
    blocks: Annotated[int, Option(min=1, max=65_536, help="Blocks in a round, and slots in each host pool.")] = 256,
    block_kib: Annotated[int, Option(min=1, max=65_536, help="The size of a block.")] = 2048,
    rounds: Annotated[int, Option(min=1, max=1000, help="Rounds of each, in turns, after one to warm up.")] = 15,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """The speed of a fetch from a peer, between two processes, beside that of a raw socket."""
    from kvtier_tools.bench.peer.run import run_peer_bench

    result = run_peer_bench(blocks, block_kib * 1024, rounds, progress)
    title = f"Host pool to host pool over loopback, blocks of {format_bytes(result['block_bytes'])}"
    publish("peer", result, [Panel(title, "GB/s", _speeds(result))], _show, out=out, as_json=as_json)


def _speeds(result: dict[str, Any]) -> dict[str, float]:
    return {name: speed["bytes_per_s"] / 1e9 for name, speed in result["speeds"].items()}


def _show(result: dict[str, Any]) -> None:
    show_table(["path", "GB/s"], [[name, f"{speed:.2f}"] for name, speed in _speeds(result).items()])
    verdict = f"{'meets' if result['met'] else 'misses'} the target of {result['at_least']:.0%}"
    print(f"\nA fetch reaches {result['ratio']:.0%} of a raw socket, the median over rounds. That {verdict}.")
