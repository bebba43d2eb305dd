"""What every benchmark puts out: progress on stderr, its result on stdout, and with `--out` JSON and a chart."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from kvtier.core.errors import SetupError
from kvtier_tools.bench.report import Panel, save
from kvtier_tools.bench.report import progress as progress


def writable(folder: Path | None) -> Path | None:
    """Runs while the flags are read, so that no run is wasted."""
    if folder is None:
        return None
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise SetupError(f"--out {folder} is not a folder that can be written: {error.strerror}") from None
    return folder


Out = Annotated[
    Path | None, Option("--out", metavar="DIR", callback=writable, help="A folder for the result: JSON and a chart.")
]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def publish(
    name: str,
    result: dict[str, Any],
    panels: list[Panel],
    show: Callable[[dict[str, Any]], None],
    *,
    out: Path | None,
    as_json: bool,
) -> None:
    """It prints first, so that the result outlives a failure to save it."""
    if as_json:
        print(json.dumps(result))
    else:
        show(result)
    if out:
        progress(f"wrote {' and '.join(map(str, save(out, name, result, panels)))}")
