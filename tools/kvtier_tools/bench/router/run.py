"""`kvtier bench router`: a router's CPU time for each request, and for each streamed token."""

import contextlib
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from kvtier.core.errors import SetupError, quoted
from kvtier.v1 import worker_pb2 as pb
from kvtier_tools.bench.router.chats import CONVERSATIONS, Shape, chat_bodies
from kvtier_tools.bench.router.contenders import Contender, kvtier_router, mock_workers, smg_router
from kvtier_tools.bench.router.mock_workers import SETTLE_S
from kvtier_tools.bench.router.streams import Streamer, StreamLoad, measure_streams, real_worker, save_tiny_model
from kvtier_tools.scratch import load_tokenizer
from kvtier_workers.checkpoint import find_model

_SHORT_BYTES = 16_000


@dataclass(frozen=True)
class RouterOptions:
    model: str
    smg: Path | None
    workers: int
    long_tokens: int
    requests: int
    rounds: int
    streams: int
    stream_tokens: int


@dataclass(frozen=True)
class _Case:
    size: str
    new: Shape
    size_bytes: int
    requests: int  # in each round


def run_router_bench(options: RouterOptions, progress: Callable[[str], None]) -> dict[str, Any]:
    tokenizer = load_tokenizer(find_model(options.model))
    files = _tokenizer_files(tokenizer, options.model)
    cases = _cases(options, tokenizer)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvtier-")))
        ports = stack.enter_context(mock_workers(folder, files, options.workers))
        contenders = [stack.enter_context(kvtier_router(folder, ports["grpc"]))]
        if options.smg:
            contenders.append(stack.enter_context(smg_router(options.smg, folder, ports["http"])))
        results = []
        for case in cases:
            progress(f"{case.size} chat, new: {case.new}")
            results.append(_measure(case, contenders, options.rounds))
        load = StreamLoad(options.streams, options.stream_tokens)
        progress(f"{load.streams} streams from mock workers")
        streams = {"mock_workers": measure_streams(list(map(Streamer.alone, contenders)), load, options.rounds)}
    progress(f"{load.streams} streams from a real worker")
    with tempfile.TemporaryDirectory(prefix="kvtier-") as name:
        model = save_tiny_model(Path(name, "model"), tokenizer, load)
        with real_worker("kvtier", Path(name, "data"), model, load) as streamer:
            streams["real_worker"] = measure_streams([streamer], load, options.rounds)
    return {
        "options": asdict(options) | {"smg": options.smg and str(options.smg)},
        "cases": results,
        "streams": streams,
    }


def _tokenizer_files(tokenizer: Any, model: str) -> pb.GetTokenizerResponse:
    template = tokenizer.chat_template
    if not (template := template.get("default") if isinstance(template, dict) else template):
        raise SetupError(f"--model {quoted(model)} has no chat template; choose a model for chat")
    return pb.GetTokenizerResponse(
        tokenizer_json=tokenizer.backend_tokenizer.to_str(),
        chat_template=template,
        special_tokens={name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)},
    )


def _bytes_for(tokenizer: Any, shape: Shape, tokens: int) -> int:
    """The size of the content of a chat that has about so many tokens, the template's included."""
    size_bytes = 4 * tokens
    for _ in range(2):
        messages = json.loads(next(chat_bodies(shape, size_bytes)))["messages"]
        size_bytes = size_bytes * tokens // len(tokenizer.apply_chat_template(messages)["input_ids"])
    return size_bytes


def _cases(options: RouterOptions, tokenizer: Any) -> list[_Case]:
    """The dearer a request, the fewer of them."""

    def share(divisor: int) -> int:
        return max(1, options.requests // divisor)

    def long(new: Shape, requests: int) -> _Case:
        return _Case("long", new, _bytes_for(tokenizer, new, options.long_tokens), requests)

    return [
        _Case("short", "last message", _SHORT_BYTES, share(1)),
        _Case("short", "end of message", _SHORT_BYTES, share(1)),
        long("last message", share(4)),
        long("end of message", share(4)),
        _Case("short", "all", _SHORT_BYTES, share(4)),
        long("all", share(50)),
    ]


def _measure(case: _Case, contenders: list[Contender], rounds: int) -> dict[str, Any]:
    """Every router gets the same bodies. They take turns within a round, and at going first."""
    bodies = chat_bodies(case.new, case.size_bytes)
    warm_up = list(itertools.islice(bodies, CONVERSATIONS + case.requests))
    for contender in contenders:
        contender.post(warm_up)
    time.sleep(SETTLE_S)
    samples: dict[str, list[float]] = {contender.name: [] for contender in contenders}
    usages = []
    for number in range(rounds):
        batch = list(itertools.islice(bodies, case.requests))
        for contender in contenders[:: -1 if number % 2 else 1]:
            before_s = contender.cpu_s()
            answers = contender.post(batch)
            time.sleep(SETTLE_S)
            samples[contender.name].append((contender.cpu_s() - before_s) * 1000 / len(batch))
            if contender.name == "kvtier":
                usages += [answer["usage"] for answer in answers]
    cpu_ms = {name: statistics.fmean(values) for name, values in samples.items()}
    return {
        "size": case.size,
        "new": case.new,
        "requests": len(usages),
        "body_bytes": len(warm_up[0]),
        "prompt_tokens": round(statistics.fmean(usage["prompt_tokens"] for usage in usages)),
        "cached_tokens": round(statistics.fmean(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)),
        "cpu_ms": {name: round(value, 3) for name, value in cpu_ms.items()},
        "cpu_ms_by_round": {name: [round(value, 3) for value in values] for name, values in samples.items()},
        "over_smg": round(cpu_ms["kvtier"] / cpu_ms["smg"], 2) if cpu_ms.get("smg") else None,
    }
