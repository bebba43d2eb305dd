"""The options of the benchmarks. Each field is a flag, and is saved with the result. This module imports quickly."""

import math
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from typer import Argument, BadParameter, Option

from kvtier.core.errors import SetupError, quoted
from kvtier_tools.scratch import FIXED_TIERS, checked_settings, tuning
from kvtier_tools.server_process import flag
from kvtier_workers.settings import DEFAULT_MODEL

OWN_NAME = "kvtier"
TIERS_PARTS = ("disk", "copy", "compression", "startup", "encryption", "encrypted-hit")
REPLAY_WORKERS = 2
REPLAY_DURATION_S = 180.0
_LEAST, _MOST = 0.001, 1_000_000

Model = Annotated[str, Option(help="A Hugging Face model name, a folder, or random:tiny, random:135m or random:8b.")]
_DataDir = Annotated[
    Path | None,
    Option(exists=True, file_okay=False, writable=True, help="A folder on the disk to measure. Default: temporary."),
]
_Repeats = Annotated[int, Option(min=1, help="Times to repeat; medians are reported.")]
_PrefixTokens = Annotated[int, Option(min=64, help="The shared part of each prompt.")]
_AsInUp = Annotated[str | None, Option(metavar="VALUE", help="As in `kvtier up`.")]
_NewTokens = Annotated[int, Option(min=8, help="The length of each answer.")]


@dataclass(frozen=True)
class Address:
    """An OpenAI-compatible server, and its name in the result."""

    name: str
    url: str  # up to and with /v1

    @classmethod
    def parse(cls, text: str) -> Self:
        """From `[NAME=]URL`. The URL may end before `/v1`, with it, or with one of its routes."""
        name, equals, url = text.partition("=")
        if not equals or "://" in name:
            name, url = "", text
        if "@" in url:  # not shown, because it may hold a password
            raise SetupError("--url must hold no user or password; give a key with --api-key")
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.query
        except ValueError:
            valid = False
        if not (valid and url.isascii() and text.isprintable() and " " not in url):
            raise SetupError(f"--url {quoted(text)} is not [NAME=]URL, like vllm=http://127.0.0.1:8000")
        path = parts.path.rstrip("/")
        for ending in ("/chat/completions", "/completions", "/models", "/v1"):
            path = path.removesuffix(ending)
        return cls(name or parts.netloc, f"{parts.scheme}://{parts.netloc}{path}/v1")


@dataclass
class BenchOptions:
    def describe(self) -> dict[str, Any]:
        values = asdict(self).items()
        return {name: str(value) if isinstance(value, Path) else value for name, value in values if name != "api_key"}


@dataclass
class ClusterOptions(BenchOptions):
    """The options of a benchmark that starts one worker behind a router."""

    model: Model = DEFAULT_MODEL
    dtype: Annotated[str, Option(help="auto, float32, float16 or bfloat16.")] = "auto"
    data_dir: _DataDir = None

    def __post_init__(self) -> None:
        self.dtype = checked_settings({"dtype": self.dtype}, flag).dtype

    def describe(self) -> dict[str, Any]:
        return super().describe() | tuning()


@dataclass
class ServerOptions(ClusterOptions):
    """The options of a benchmark that can also measure other servers."""

    urls: Annotated[
        list[str] | None,
        Option("--url", metavar="[NAME=]URL", help="Measure this OpenAI-compatible server instead. May be repeated."),
    ] = None
    local: Annotated[bool, Option("--local", help="With --url: also start a cluster, and measure it too.")] = False
    served_model_name: Annotated[
        str | None, Option(help="The model to ask each --url for. Default: from /v1/models.")
    ] = None
    api_key: Annotated[str | None, Option(help="The key for each --url.", envvar="KVTIER_BENCH_API_KEY")] = field(
        default=None, repr=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.served_model_name and not self.urls:
            raise SetupError("--served-model-name is for a server at --url; choose the local model with --model")
        self.local = self.local or not self.urls
        self.addresses = [Address.parse(url) for url in self.urls or []]
        names = Counter([address.name for address in self.addresses] + [OWN_NAME] * self.local)
        if twice := [name for name, count in names.items() if count > 1]:
            raise SetupError(f"two servers are named {quoted(twice[0])}; tell them apart with --url NAME=URL")
        if self.api_key and not (self.api_key.isascii() and self.api_key.isprintable()):
            raise SetupError("--api-key must be printable ASCII")

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"urls": {address.name: address.url for address in self.addresses}}


@dataclass
class PrefixOptions(ServerOptions):
    prefix_tokens: _PrefixTokens = 4000
    question_tokens: Annotated[int, Option(min=4, help="The new part of each prompt.")] = 20
    repeats: _Repeats = 3


@dataclass
class WorkingSetOptions(ServerOptions):
    prefixes: Annotated[int, Option(min=1, help="Prefixes in use.")] = 10
    prefix_tokens: _PrefixTokens = 2048
    requests: Annotated[int, Option(min=1, help="Requests after the pass that warms the cache.")] = 40
    set_pools: Annotated[float, Option(min=0.1, max=1000, help="How many local device pools the prefixes fill.")] = 5
    host_pools: Annotated[float, Option(min=0, max=1000, help="The local host tier, in device pools.")] = 2
    disk_pools: Annotated[
        float | None, Option(min=0, max=1000, help="The local disk tier, in device pools. By default it holds all.")
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("set_pools", "host_pools", "disk_pools"):
            if math.isnan(getattr(self, name) or 0):
                raise SetupError(f"{flag(name)} is nan; give a number of device pools")
        if self.local and self.prefixes < (least := math.ceil(self.set_pools)):
            raise SetupError(f"--prefixes is {self.prefixes}; give at least {least}, so that the device pool holds one")


@dataclass
class DecodeOptions(ServerOptions):
    context_tokens: Annotated[int, Option(min=1, help="The length of a short prompt.")] = 64
    prefix_tokens: Annotated[int, Option(min=64, help="The length of a long prompt, and of a load.")] = 4000
    new_tokens: _NewTokens = 48
    concurrency: Annotated[int, Option(min=2, max=4096, help="Requests at once, to compare with one.")] = 8
    repeats: _Repeats = 3


@dataclass
class SlowDiskOptions(ClusterOptions):
    prefix_tokens: _PrefixTokens = 4000
    repeats: _Repeats = 3


@dataclass
class NoReuseOptions(ClusterOptions):
    context_tokens: Annotated[int, Option(min=32, help="The length of each prompt.")] = 512
    new_tokens: _NewTokens = 8
    concurrency: Annotated[int, Option(min=1, max=4096, help="Requests at once, which make a round.")] = 4
    repeats: _Repeats = 7


@dataclass
class TiersOptions(BenchOptions):
    parts: Annotated[str, Option(help="What to measure, with commas between.")] = ",".join(TIERS_PARTS)
    data_dir: _DataDir = None
    blocks: Annotated[int, Option(min=2, max=65536, help="Blocks of 2 MiB that disk and copy move in a round.")] = 512
    rounds: Annotated[int, Option(min=1, max=100, help="Rounds; medians are reported.")] = 5
    lmcache: Annotated[
        Path | None,
        Option(exists=True, dir_okay=False, help="A Python that has lmcache, to measure its disk backend too."),
    ] = None
    model: Annotated[str, Option(help="For compression and encrypted-hit: a hub name or a folder.")] = DEFAULT_MODEL
    prefix_tokens: Annotated[int, Option(min=64, help="The prefix that encrypted-hit loads from disk.")] = 4000
    startup_blocks: Annotated[int, Option(min=10, max=10**8, help="Blocks in the larger store.")] = 1_000_000
    keep_stores: Annotated[
        Path | None,
        Option(exists=True, file_okay=False, help="A folder in which the filled stores stay, for the next run."),
    ] = None


@dataclass
class RouterOptions(BenchOptions):
    model: Annotated[str, Option(help="The model whose tokenizer and chat template are used.")] = DEFAULT_MODEL
    smg: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="The `smg` executable, to measure it in the same run.")
    ] = None
    workers: Annotated[int, Option(min=1, max=64, help="Mock workers behind each router.")] = 2
    long_tokens: Annotated[int, Option(min=1000, max=500_000, help="The length of a long chat.")] = 100_000
    requests: Annotated[int, Option(min=1, max=2000, help="Short chats in a round; dearer cases get fewer.")] = 200
    rounds: Annotated[int, Option(min=1, max=100, help="Rounds of each case, after one to warm up.")] = 5
    streams: Annotated[int, Option(min=1, max=256, help="Answers that are streamed at once.")] = 48
    stream_tokens: Annotated[int, Option(min=2, max=4096, help="Tokens in each streamed answer.")] = 500


@dataclass
class IndexOptions(BenchOptions):
    workers: Annotated[int, Option(min=1, max=1024, help="Workers in the index.")] = 256
    entries: Annotated[int, Option(min=1000, max=100_000_000, help="Blocks that they hold together.")] = 10_000_000
    prompt_blocks: Annotated[int, Option(min=1, max=16_384, help="Keys in a lookup, of 32 tokens each.")] = 3125
    lookups: Annotated[int, Option(min=1, max=100_000, help="Lookups in each case.")] = 500
    events: Annotated[int, Option(min=1, max=10_000_000, help="Block events in each case.")] = 1_000_000
    snapshot_blocks: Annotated[int, Option(min=1, max=4_000_000, help="Blocks of the worker that joins.")] = 1_000_000


@dataclass
class PeerOptions(BenchOptions):
    blocks: Annotated[int, Option(min=1, max=65_536, help="Blocks in a round, and slots in each host pool.")] = 256
    block_kib: Annotated[int, Option(min=1, max=65_536, help="The size of a block.")] = 2048
    rounds: Annotated[int, Option(min=1, max=1000, help="Rounds of each, in turns, after one to warm up.")] = 15


def _positive(value: float | None) -> float | None:
    if value is not None and not _LEAST <= value <= _MOST:  # a range of the flag's own would let `nan` through
        raise BadParameter(f"{value} is not from {_LEAST} to {_MOST:,}")
    return value


@dataclass
class NeighboursOptions(BenchOptions):
    cases: Annotated[str, Option(help="The cases to run, with commas between. Default: all.")] = ""
    seconds: Annotated[int, Option(min=1, max=600, help="How long each case's noise lasts.")] = 6


@dataclass
class ReplayOptions(BenchOptions):
    trace: Annotated[str, Argument(help="A Mooncake-format file, or system-prompt, chat, rag, agent or batch.")]
    requests: Annotated[int, Option(min=1, help="How many to play. Whole conversations are drawn.")] = 60
    seed: Annotated[int, Option(help="Of that draw.")] = 0
    block_tokens: Annotated[
        int | None, Option(min=1, max=512, help="What 512 tokens of the trace become. Default: the block size.")
    ] = None
    max_output_tokens: Annotated[int, Option(min=1, help="Longer answers are cut to this.")] = 8
    context_tokens: Annotated[
        int | None, Option(min=2, help="Cut prompts to fit this with their answers. Default: the cluster's limit.")
    ] = None
    speed: Annotated[float | None, Option(callback=_positive, help="Run the trace's clock so many times as fast.")] = (
        None
    )
    duration_s: Annotated[
        float | None, Option(callback=_positive, help=f"Or fit the arrivals into this. Default: {REPLAY_DURATION_S:g}.")
    ] = None
    timeout_s: Annotated[float, Option(callback=_positive, help="A request that takes longer has failed.")] = 600
    policy: Annotated[str, Option(help="kvtier, round-robin, or both with a comma between.")] = "kvtier"
    simulate: Annotated[bool, Option("--simulate", help="Also show what the simulator predicts.")] = False
    profile: Annotated[
        Path | None, Option(help="Simulate with this output of `kvtier doctor --json`, and do not calibrate.")
    ] = None
    model: Annotated[str | None, Option(help="As in `kvtier up`. With --router, the name to ask for.")] = None
    workers: Annotated[str | None, Option(metavar="VALUE", help=f"Workers to start. Default: {REPLAY_WORKERS}.")] = None
    dtype: _AsInUp = None
    device: _AsInUp = None
    block_size: _AsInUp = None
    device_cache: _AsInUp = None
    host_cache: Annotated[str | None, Option(metavar="VALUE", help=f"Default: {FIXED_TIERS['host_cache']}.")] = None
    disk_cache: Annotated[str | None, Option(metavar="VALUE", help=f"Default: {FIXED_TIERS['disk_cache']}.")] = None
    eviction: _AsInUp = None
    threads: _AsInUp = None
    max_running: _AsInUp = None
    max_batch_tokens: _AsInUp = None
    data_dir: _DataDir = None
    router: Annotated[str | None, Option(help="Start no cluster, and play against this gRPC HOST:PORT.")] = None
    api_key: Annotated[str | None, Option(envvar="KVTIER_API_KEY", help="The tenant's key at --router.")] = field(
        default=None, repr=False
    )
    tls: Annotated[bool, Option("--tls", help="Use TLS to --router, and trust the usual authorities.")] = False
    tls_ca: Annotated[Path | None, Option(envvar="KVTIER_TLS_CA", help="Use TLS, and trust this authority.")] = None
