"""`python -m kvtier_tools.gpu_report`. Exit status 1 means that a part failed or ran out of time."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

import typer

from kvtier.core.errors import SetupError, one_line, quoted
from kvtier_tools.__main__ import unwinding_on_signals
from kvtier_tools.bench.report import progress
from kvtier_tools.cli.bench.output import writable
from kvtier_tools.gpu_report.plan import LIMIT_S, PARTS, Part
from kvtier_tools.gpu_report.report import tables
from kvtier_tools.gpu_report.supervisor import Supervisor
from kvtier_tools.probes.folders import scratch_folders

_NAMES = [part.name for part in PARTS]

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command()
def gpu_report(
    out: Annotated[
        Path, typer.Option(metavar="DIR", callback=writable, help="For report.md, report.json and log.txt.")
    ] = Path("build/gpu-report"),
    data_dir: Annotated[Path, typer.Option(metavar="DIR", help="A folder on the disk to measure.")] = Path("build"),
    parts: Annotated[str, typer.Option(help="The parts to run, with commas between.")] = ",".join(_NAMES),
    limit_s: Annotated[int, typer.Option(min=1, max=86_400, help="The time for all parts.")] = int(LIMIT_S),
) -> None:
    """Test and measure the GPU at the 8B shape. Without a GPU, go through the same steps at the tiny shape."""
    chosen = _choose(parts)
    with contextlib.suppress(OSError):  # `scratch_folders` says why
        data_dir.mkdir(parents=True, exist_ok=True)
    with scratch_folders([data_dir.absolute()]) as (scratch,):
        report = Supervisor(out, scratch).run(chosen, limit_s)
    print(tables(report), flush=True)
    progress(f"wrote report.md, report.json and log.txt in {out}")
    if failed := [name for name, part in report["parts"].items() if part["status"] != "ok"]:
        raise SetupError(f"failed or out of time: {', '.join(failed)}; {out / 'log.txt'} says more")


def _choose(text: str) -> list[Part]:
    names = {name.strip() for name in text.split(",")}
    if unknown := names - set(_NAMES):
        raise SetupError(f"--parts has {quoted(min(unknown))}; the parts are {', '.join(_NAMES)}")
    names |= {"floors", "worker"} if "disk" in names else {"floors"}
    return [part for part in PARTS if part.name in names]


if __name__ == "__main__":
    with unwinding_on_signals():
        try:
            app(prog_name="python -m kvtier_tools.gpu_report")
        except SetupError as error:
            sys.exit(f"error: {one_line(error)}")
