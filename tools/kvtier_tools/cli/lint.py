"""`kvtier lint`."""

import dataclasses
import io
import json
import sys
from typing import Annotated

from typer import Argument, BadParameter, Option

from kvtier.core.errors import SetupError, quoted


def _percent(text: str) -> float:
    try:
        if 0 <= (percent := float(text.removesuffix("%"))) <= 100:
            return percent
    except ValueError:
        pass
    raise BadParameter(f"{quoted(text)} is not a percentage from 0 to 100")


def lint(
    log: Annotated[
        str, Argument(metavar="LOG.jsonl", help="OpenAI or Anthropic request bodies, in order; - is standard input.")
    ],
    model: Annotated[
        str | None,
        Option(help="A Hugging Face model name, or a folder, for its tokenizer and template. Default: as `kvtier up`."),
    ] = None,
    block_size: Annotated[int, Option(min=1, max=4096, help="Tokens in a block.")] = 32,
    fail_under: Annotated[
        float | None, Option(metavar="PERCENT", parser=_percent, help="Exit with 1 if the hit rate now is lower.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Find what breaks the shared prefixes of the requests in a log, and predict its hit rate. Needs no cluster."""
    from kvtier_tools.lint.log.records import open_log

    with open_log(log) as file:
        from kvtier_tools.lint.analysis import analyse
        from kvtier_tools.lint.model import load_model
        from kvtier_tools.lint.report import report_lines

        report = analyse(file, load_model(model), block_size)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    print(json.dumps(dataclasses.asdict(report)) if as_json else "\n".join(report_lines(report)), flush=True)
    if fail_under is not None and report.cached_tokens * 100 < fail_under * report.prompt_tokens:
        estimated = "estimated " if report.estimated else ""
        percent = report.cached_tokens * 10_000 // report.prompt_tokens / 100  # rounded down, to stay below
        raise SetupError(f"the {estimated}hit rate is {percent:g}%, below --fail-under {fail_under:g}")
