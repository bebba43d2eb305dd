"""The flags that several benchmarks share: what to measure."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from kvtier.core.errors import SetupError
from kvtier_tools.cli.options import read_settings
from kvtier_workers.settings import EngineSettings

if TYPE_CHECKING:
    from kvtier_tools.bench.local import Local
    from kvtier_tools.bench.servers import Servers

Model = Annotated[str, Option(help="A Hugging Face model name, a folder, or random:tiny, random:135m or random:8b.")]
Dtype = Annotated[str, Option(help="auto, float32, float16 or bfloat16.")]
Repeats = Annotated[int, Option(min=1, help="Times to repeat; medians are reported.")]
PrefixTokens = Annotated[int, Option(min=64, help="The shared part of each prompt.")]
NewTokens = Annotated[int, Option(min=8, help="The length of each answer.")]
DataDir = Annotated[
    Path | None,
    Option(exists=True, file_okay=False, writable=True, help="A folder on the disk to measure. Default: temporary."),
]
Urls = Annotated[
    list[str] | None,
    Option("--url", metavar="[NAME=]URL", help="Measure this OpenAI-compatible server instead. May be repeated."),
]
WithOwn = Annotated[bool, Option("--local", help="With --url: also start a cluster, and measure it the same way.")]
ServedModelName = Annotated[str | None, Option(help="The model to ask each --url for. Default: from /v1/models.")]
ApiKey = Annotated[str | None, Option(help="The key for each --url.", envvar="KVTIER_BENCH_API_KEY")]


def read_local(model: str, dtype: str, data_dir: Path | None) -> "Local":
    from kvtier_tools.bench.local import Local

    return Local(model, read_settings(EngineSettings, None, {"dtype": dtype}).dtype, data_dir)


def read_servers(
    local: "Local", urls: list[str] | None, with_own: bool, served_model_name: str | None, api_key: str | None
) -> "Servers":
    from kvtier_tools.bench.endpoint import Address
    from kvtier_tools.bench.servers import Servers

    if served_model_name and not urls:
        raise SetupError("--served-model-name is for a server at --url; choose the local model with --model")
    return Servers(local, with_own or not urls, [Address.parse(url) for url in urls or []], served_model_name, api_key)
