"""`kvtier lint`."""

import dataclasses
import io
import json
import os
import sys
from pathlib import Path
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


def _hide_torch() -> None:
    """transformers imports it to load a tokenizer, if it can. That takes seconds, and lint has no use for it."""
    if "transformers" not in sys.modules:
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"


def lint(
    log: Annotated[
        str, Argument(metavar="LOG.jsonl", help="OpenAI or Anthropic request bodies, in order; - is standard input.")
    ],
    model: Annotated[
        str | None,
        Option(help="A Hugging Face model name, or a folder, for its tokenizer and template. Default: as `kvtier up`."),
    ] = None,
    chat_template: Annotated[
        Path | None, Option(metavar="FILE", help="A Jinja file to use instead of the model's chat template.")
    ] = None,
    response_template: Annotated[
        Path | None,
        Option(metavar="FILE", help="A JSON file that says how to find thoughts and tool calls in answers."),
    ] = None,
    context_length: Annotated[
        int | None, Option(min=1, metavar="TOKENS", help="The longest prompt that is served. Default: the model's.")
    ] = None,
    special_tokens_in_chats: Annotated[
        bool, Option("--special-tokens-in-chats", help="The log is from a tenant that has this key set.")
    ] = False,
    block_size: Annotated[
        int | None, Option(min=1, max=65536, help="Tokens in a block. Default: 32, or vLLM's for recurrent layers.")
    ] = None,
    fail_under: Annotated[
        float | None,
        Option(
            metavar="PERCENT",
            parser=_percent,
            help="Exit with 1 if the hit rate now is lower or only estimated, or if a request would be refused.",
        ),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Find what breaks the shared prefixes of the requests in a log, and predict its hit rate. Needs no cluster."""
    from kvtier_tools.lint.log.records import open_log

    with open_log(log) as file:
        _hide_torch()
        from kvtier_tools.lint.analysis import analyse
        from kvtier_tools.lint.loading import Serving, load_model
        from kvtier_tools.lint.report import gate_failures, report_lines

        serving = Serving(model, chat_template, response_template, context_length, special_tokens_in_chats)
        report = analyse(file, load_model(serving, exact=fail_under is not None), block_size)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    print(json.dumps(dataclasses.asdict(report)) if as_json else "\n".join(report_lines(report)), flush=True)
    if fail_under is not None and (failures := gate_failures(report, fail_under)):
        raise SetupError(f"the log does not pass. {' '.join(failures)}")
