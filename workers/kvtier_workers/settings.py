"""A worker's settings."""

import re
import shlex
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, Field, PlainSerializer, PlainValidator, ValidationInfo, field_validator

from kvtier.cache.eviction.lru import DEFAULT_EVICTION, Eviction
from kvtier.config.settings import Port, ServerSettings, UserPath
from kvtier.config.sizes import Size
from kvtier.core.errors import quoted
from kvtier.core.units import GIB
from kvtier.disk_process.messages import Compression
from kvtier.runtime.datadir import read_disk_secrets

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DTYPE_ALIASES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def _size(value: object) -> Size:
    return Size.parse(str(value))


def _size_or_auto(value: object) -> Size | None:
    if value is None or str(value).strip().lower() == "auto":
        return None
    return Size.parse(str(value), also="auto")


def _device_size(value: object) -> Size | None:
    if (size := _size_or_auto(value)) and not size.amount:
        raise ValueError("the device pool cannot be 0, because running requests live in it; give a size or `auto`")
    return size


def _adapters(value: object) -> dict[str, str]:
    if isinstance(value, str):
        pairs = [item.strip().partition("=")[::2] for item in value.split(",")] if value else []
    elif isinstance(value, dict):
        pairs = list(value.items())
    else:
        raise ValueError("give NAME=FOLDER,NAME=FOLDER, or a mapping of names to folders")
    adapters: dict[str, str] = {}
    for name, folder in pairs:
        if not isinstance(folder, str) or not folder:
            raise ValueError(f"the adapter {quoted(name)} has no folder; write NAME=FOLDER")
        if not re.fullmatch(r"[A-Za-z0-9_.:/@+-]{1,200}", str(name)):
            raise ValueError(f"the adapter name {quoted(name)} must be 1 to 200 letters, digits or any of _.:/@+-")
        if "," in folder:  # it could not be passed on as a flag
            raise ValueError(f"the adapter folder {quoted(folder)} has a comma; rename it or link to it")
        if name in adapters:
            raise ValueError(f"the adapter name {quoted(name)} appears twice")
        adapters[name] = folder
    return adapters


def _adapters_flag(adapters: dict[str, str]) -> str:
    return ",".join(f"{name}={folder}" for name, folder in adapters.items())


def _write_budget(value: object) -> Size | None:
    if value is None or str(value).strip().lower() == "unlimited":
        return None
    if (size := _size(value)).in_tokens or not size.amount:
        raise ValueError(f"{quoted(str(value))} must be bytes, above 0, like 2TB; or `unlimited`")
    return size


def _folders(value: object) -> list[object]:
    folders = value if isinstance(value, list) else [part.strip() for part in str(value).split(",") if value]
    for folder in folders:
        if "," in str(folder):  # it could not be passed on as a flag
            raise ValueError(f"the folder {quoted(str(folder))} has a comma; rename it or link to it")
    return list(folders)


def _words(value: object) -> object:
    return shlex.split(value) if isinstance(value, str) else value


Words = Annotated[list[str], BeforeValidator(_words), PlainSerializer(shlex.join)]
Folders = Annotated[
    list[UserPath],
    Field(max_length=16),
    BeforeValidator(_folders),
    PlainSerializer(lambda folders: ",".join(map(str, folders))),
]
WriteBudget = Annotated[
    Size | None, PlainValidator(_write_budget), PlainSerializer(lambda size: str(size or "unlimited"))
]
Adapters = Annotated[dict[str, str], PlainValidator(_adapters), PlainSerializer(_adapters_flag)]
Budget = Annotated[Size, PlainValidator(_size), PlainSerializer(str)]
TierBudget = Annotated[Size | None, PlainValidator(_size_or_auto), PlainSerializer(lambda size: str(size or "auto"))]
DeviceBudget = Annotated[Size | None, PlainValidator(_device_size), PlainSerializer(lambda size: str(size or "auto"))]
Dtype = Annotated[
    Literal["auto", "float32", "float16", "bfloat16"], BeforeValidator(lambda name: _DTYPE_ALIASES.get(str(name), name))
]


class EngineSettings(BaseModel):
    """What `kvtier up` passes on to each of its workers."""

    model: str = Field(
        DEFAULT_MODEL,
        min_length=1,
        description="A Hugging Face model name, a folder, or random:tiny, random:135m or random:8b.",
    )
    revision: str | None = Field(
        None, min_length=1, description="The commit, tag or branch of a model from the hub. Default: main."
    )
    served_model_name: str | None = Field(None, description="The name that clients ask for. Default: --model.")
    adapters: Adapters = Field(
        {}, description="LoRA adapters that clients ask for by name: NAME=FOLDER,NAME=FOLDER. A hub name works too."
    )
    chat_template: UserPath | None = Field(
        None, description="A Jinja file to use instead of the model's chat template."
    )
    response_template: UserPath | None = Field(
        None, description="A JSON file that says how to find thoughts and tool calls in answers. Default: the model's."
    )
    dtype: Dtype = Field("auto", description="float32, float16 or bfloat16. auto is float32 on CPU, bfloat16 on CUDA.")
    context_length: int | None = Field(
        None, ge=2, description="The most tokens in a prompt and its answer together. Default: the model's."
    )
    device: str = Field("auto", description="cpu, cuda or cuda:N. auto takes CUDA where there is one.")
    block_size: int = Field(32, ge=1, le=4096, description="Tokens in a block. vLLM chooses, unless this is given.")
    device_cache: DeviceBudget = Field(
        None, description="A worker's device pool, like 512MiB, 2GB or 4096tokens. auto is free VRAM, or 1GiB on CPU."
    )
    host_cache: TierBudget = Field(
        None, description="A worker's host pool; 0 for off. Default: auto, twice the device pool if memory allows."
    )
    disk_cache: TierBudget = Field(
        None,
        description="A worker's disk tier; 0 for off. Default: auto, ten device pools or 10GiB if the disk allows.",
    )
    disk_dirs: Folders = Field(
        [], description="Folders to stripe the disk tier over, with commas between. Default: one in the data folder."
    )
    disk_compression: Compression = Field(
        "auto", description="on, off, or auto: as much as the measured speeds of disk and CPU make worth while."
    )
    disk_key_file: UserPath | None = Field(
        None, description="Encrypt the disk tier with this file's first line. Later lines are older keys, to decrypt."
    )
    disk_writes_per_day: WriteBudget = Field(None, description="What a worker may write to disk in a day, like 2TB.")
    eviction: Eviction = Field(
        DEFAULT_EVICTION, description="lru, or adaptive: learn from the traffic which blocks are reused, and how soon."
    )
    load_policy: Literal["auto", "always"] = Field(
        "auto", description="auto loads cached blocks only as far as that beats recomputing them."
    )
    peer_fetch: bool = Field(True, description="Fetch blocks from other workers, and serve them blocks.")
    handover_size: Budget = Field(Size(4 * GIB), description="What a worker that stops gives to its peers; 0 for off.")
    handover_timeout_s: float = Field(10, gt=0, le=3600, description="How long a worker that stops spends on that.")
    cuda_graphs: bool = Field(True, description="On CUDA, replay decodes and short prefills from graphs.")
    threads: int | None = Field(None, ge=1, le=1024, description="A worker's CPU threads. Default: its share of cores.")
    max_running: int = Field(64, ge=1, le=4096, description="Requests that a worker runs at once.")
    max_waiting: int = Field(1024, ge=0, description="Requests that may wait at a worker; more are refused.")
    max_batch_tokens: int | None = Field(
        None, ge=1, description="Tokens in one step of the engine. Default: 512 on CPU, 8192 on CUDA."
    )
    engine_timeout_s: float = Field(600, gt=0, description="Stop a worker whose engine finishes no step for so long.")

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", device):
            raise ValueError(f"{quoted(device)} is not auto, cpu, cuda or cuda:N")
        return device

    @field_validator("adapters")
    @classmethod
    def _distinct_names(cls, adapters: dict[str, str], info: ValidationInfo) -> dict[str, str]:
        if (base := info.data.get("served_model_name") or info.data.get("model")) in adapters:
            raise ValueError(f"{quoted(base)} is the base model's name; give the adapter another")
        return adapters


class WorkerSettings(ServerSettings, EngineSettings):
    engine: Literal["kvtier", "vllm"] = Field("kvtier", description="What runs the model: kvtier or vllm.")
    vllm_args: Words = Field(
        [], description="With --engine vllm, vLLM's own arguments. Or write them last, after `--`."
    )
    grpc_port: Port = Field(50061, description="The port that routers call; 0 picks a free one.")
    peer_port: Port = Field(0, description="The port that other workers fetch blocks from; 0 picks a free one.")
    health_port: int | None = Field(
        None, ge=1, le=65535, description="A port with only the gRPC health check, for probes that cannot speak TLS."
    )
    peer_host: str | None = Field(
        None,
        pattern=r"^[A-Za-z0-9_.:-]{1,253}$",
        description="The host at which other workers reach this one. Default: the one at which routers do.",
    )
    name: str | None = Field(
        None, pattern=r"^[A-Za-z0-9_.:-]{1,253}$", description="The worker's name in reports. Default: HOSTNAME:PORT."
    )
    local_workers: int = Field(1, ge=1, description="Workers that share this machine's cores, GPUs, memory and disks.")
    local_index: int = Field(0, ge=0, description="Which of those workers this one is, from 0.")
    machine_workers: int | None = Field(
        None,
        ge=1,
        description="Workers that share its memory and disks, if each has a GPU to itself. Default: --local-workers.",
    )

    @field_validator("vllm_args")
    @classmethod
    def _only_for_vllm(cls, words: list[str], info: ValidationInfo) -> list[str]:
        if words and info.data.get("engine") == "kvtier":
            raise ValueError(f"{quoted(words[0])} would be an argument for vLLM, which needs --engine vllm")
        return words

    def disk_secrets(self) -> list[str]:
        return read_disk_secrets(self.disk_key_file) if self.disk_key_file else []

    @property
    def disk_folders(self) -> list[Path]:
        return self.disk_dirs or [self.data_dir / "disk"]
