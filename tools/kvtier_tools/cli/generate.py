"""`kvtier generate`: one call to a router."""

import dataclasses
import json
import re
import sys
from pathlib import Path
from typing import Annotated, Any, TextIO

from typer import Option

from kvtier import CacheReport, Client, RequestError
from kvtier.core.errors import SetupError, one_line
from kvtier.runtime.addresses import DEFAULT_ROUTER, split_address
from kvtier.runtime.tls import read_authority
from kvtier_tools.cli.prompt_file import read_prompt

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def generate(
    prompt: Annotated[str | None, Option(help="The text to continue.")] = None,
    prompt_file: Annotated[Path | None, Option(help="A file with that text, or - for standard input.")] = None,
    chat: Annotated[bool, Option("--chat", help="Send the text as a user's chat message.")] = False,
    router: Annotated[str, Option(envvar="KVTIER_ROUTER", help="The router's gRPC HOST:PORT.")] = DEFAULT_ROUTER,
    api_key: Annotated[str | None, Option(envvar="KVTIER_API_KEY", help="The tenant's key.")] = None,
    model: Annotated[str | None, Option(help="Needed if the router serves several.")] = None,
    max_tokens: Annotated[int | None, Option(help="Default: 128.")] = None,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.0,
    top_p: Annotated[float, Option(help="Draw from the likeliest tokens that add up to this.")] = 1.0,
    top_k: Annotated[int, Option(help="Draw from this many tokens; 0 for all.")] = 0,
    seed: Annotated[int | None, Option(help="Default: random.")] = None,
    stop: Annotated[list[str] | None, Option(help="End before this text. May be repeated.")] = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on after the model's end token.")] = False,
    logprobs: Annotated[int | None, Option(help="With --json, add logprobs with this many alternatives.")] = None,
    cache_salt: Annotated[str | None, Option(help="Share blocks only with requests that send the same.")] = None,
    cache_mode: Annotated[str | None, Option(help="on, read_only or off.")] = None,
    retain_s: Annotated[float | None, Option(help="Keep the prompt cached for this long after each use.")] = None,
    memory_only: Annotated[bool, Option("--memory-only", help="Keep its blocks off every disk.")] = False,
    route: Annotated[str | None, Option(help="A label for metrics: which part of the application asks.")] = None,
    prompt_version: Annotated[str | None, Option(help="A label for metrics: the version of the prompt.")] = None,
    tls: Annotated[bool, Option("--tls", help="Use TLS, and trust the usual authorities.")] = False,
    tls_ca: Annotated[Path | None, Option(envvar="KVTIER_TLS_CA", help="Use TLS, and trust this authority.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print text, token ids and the cache report as JSON.")] = False,
) -> None:
    """Ask a router for an answer. The text streams to stdout, and a thought and the cache report to stderr."""
    if (prompt is None) == (prompt_file is None):
        raise SetupError("give either --prompt or --prompt-file")
    try:
        split_address(router)
    except ValueError as error:
        raise SetupError(f"--router: {error}") from None
    text = read_prompt(prompt_file) if prompt_file else prompt or ""
    request: Any = [{"role": "user", "content": text}] if chat and text else text
    options: dict[str, Any] = {
        "model": model, "max_tokens": max_tokens, "temperature": temperature, "top_p": top_p, "top_k": top_k,
        "seed": seed, "stop": stop, "ignore_eos": ignore_eos, "logprobs": logprobs, "cache_salt": cache_salt,
        "cache_mode": cache_mode, "retention": None if retain_s is None else [{"ttl_s": retain_s}],
        "memory_only": memory_only, "route": route, "prompt_version": prompt_version,
    }  # fmt: skip
    if tls_ca:
        read_authority("--tls-ca", tls_ca)
    with Client(router, api_key=api_key, tls=tls_ca or tls) as client:
        try:
            if as_json:
                answer = dataclasses.asdict(client.generate(request, **options))
                print(json.dumps({name: v for name, v in answer.items() if name != "logprobs" or logprobs is not None}))
            else:
                _stream(client, request, options)
        except RequestError as error:
            if "failed to connect" in error.message and "refused" not in error.message:
                raise SetupError(f"{error}; check --router, and that both sides or neither use TLS") from None
            if "failed to connect" in error.message:
                raise SetupError(f"UNAVAILABLE: no router answers at {router}; start one with `kvtier up`") from None
            raise


def _stream(client: Client, request: Any, options: dict[str, Any]) -> None:
    thinking = False
    for chunk in client.stream(request, **options):
        _write(sys.stderr, chunk.thought)
        thinking = thinking or bool(chunk.thought)
        if thinking and (chunk.text or chunk.finish_reason):
            _write(sys.stderr, "\n\n")
            thinking = False
        _write(sys.stdout, chunk.text + ("\n" if chunk.finish_reason else ""))
        if chunk.finish_reason and chunk.cache and chunk.prompt_tokens:
            print(_summary(chunk.cache, chunk.prompt_tokens), file=sys.stderr)


def _write(file: TextIO, text: str) -> None:
    file.write(_CONTROL.sub(lambda control: repr(control[0])[1:-1], text) if file.isatty() else text)
    file.flush()


def _summary(cache: CacheReport, prompt_tokens: int) -> str:
    tiers = ", ".join(f"{tier} {tokens:,}" for tier, tokens in cache.by_tier.items() if tokens)
    return (
        f"[{one_line(cache.worker)}: first token in {cache.ttft_ms:,.0f} ms; "
        f"{cache.cached_tokens:,} of {prompt_tokens:,} prompt tokens cached{f' ({tiers})' if tiers else ''}"
        f"{_miss(cache)}; request {one_line(cache.request_id)}]"
    )


def _miss(cache: CacheReport) -> str:
    text = f"; miss: {cache.miss_reason}" if cache.miss_reason else ""
    if span := cache.divergence:
        text += f" at tokens {span.from_token:,} to {span.to_token:,}"
        text += f", in {' or '.join(span.parts)}" if span.parts else ""
    return one_line(text)
