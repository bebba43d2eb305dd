"""`--data-parallel-size N` in a worker's arguments makes N workers, so that routers see each replica and its cache.

This module says what each is given. It imports no vLLM.
"""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvtier.config.sizes import Size
from kvtier.core.errors import SetupError, quoted
from kvtier_workers.settings import WorkerSettings

_MAX_REPLICAS = 256
_SIZE, _RANK = ("--data-parallel-size", "-dp"), ("--data-parallel-rank", "-dpn")
_MEETING_PORT = ("--data-parallel-rpc-port", "-dpp")
_SHARDS = (("--tensor-parallel-size", "-tp"), ("--pipeline-parallel-size", "-pp"))
_OTHER_MODES = (
    "--data-parallel-size-local", "-dpl", "--data-parallel-start-rank", "-dpr", "--data-parallel-backend", "-dpb",
    "--data-parallel-hybrid-lb", "-dph", "--data-parallel-multi-port-external-lb", "-dpm", "--enable-elastic-ep",
)  # fmt: skip
_BUDGETS = ("device_cache", "host_cache", "disk_cache", "disk_writes_per_day", "handover_size")
_PORTS = ("grpc_port", "peer_port", "health_port")


def replica_count(settings: WorkerSettings) -> int:
    """How many workers these settings stand for. One that is given its rank is a single replica."""
    for flag in _OTHER_MODES:
        if _value(settings, (flag,)) is not None:
            raise SetupError(f"vLLM's {flag} cannot be used in a worker: give only --data-parallel-size")
    return _number(settings, _SIZE) if _value(settings, _RANK) is None else 1


def replica_settings(settings: WorkerSettings, meeting_port: int) -> list[WorkerSettings]:
    """The first keeps the folders themselves, so that its disk tier outlasts a change of their number."""
    count = replica_count(settings)
    _check_ports(settings, count)
    if _value(settings, ("--device-ids",)) is not None:
        raise SetupError("vLLM's --device-ids cannot be used with a worker's replicas: set CUDA_VISIBLE_DEVICES")
    common: dict[str, Any] = {name: _share(size, count) for name in _BUDGETS if (size := getattr(settings, name))}
    common |= {"worker_token_file": settings.worker_token_path(), "local_workers": settings.local_workers * count}
    common["machine_workers"] = settings.machine_workers and settings.machine_workers * count
    meeting = [] if _value(settings, _MEETING_PORT) else [f"{_MEETING_PORT[0]}={meeting_port}"]

    def own(index: int) -> dict[str, Any]:
        def folder(path: Path) -> Path:
            return path / f"replica-{index}" if index else path

        return {name: port + index for name in _PORTS if (port := getattr(settings, name))} | {
            "name": settings.name and f"{settings.name}-{index}",
            "data_dir": folder(settings.data_dir),
            "disk_dirs": list(map(folder, settings.disk_dirs)),
            "local_index": settings.local_index * count + index,
            "vllm_args": [*settings.vllm_args, f"{_RANK[0]}={index}", *meeting],
        }

    return [settings.model_copy(update=common | own(index)) for index in range(count)]


def replica_devices(settings: WorkerSettings, visible: str | None) -> list[str]:
    """Each replica's CUDA_VISIBLE_DEVICES, from this process's."""
    count, shards = replica_count(settings), _number(settings, _SHARDS[0]) * _number(settings, _SHARDS[1])
    devices = [str(number) for number in range(count * shards)] if visible is None else re.findall(r"[^,\s]+", visible)
    if 0 < len(devices) < count * shards:
        raise SetupError(f"{count} replicas need {count * shards} GPUs, but CUDA_VISIBLE_DEVICES has {len(devices)}")
    return [",".join(devices[index * shards : (index + 1) * shards]) for index in range(count)]


def _share(size: Size, count: int) -> Size:
    return replace(size, amount=size.amount and max(size.amount // count, 1))


def _check_ports(settings: WorkerSettings, count: int) -> None:
    ports = [port + index for name in _PORTS if (port := getattr(settings, name)) for index in range(count)]
    if len(set(ports)) < len(ports) or max(ports, default=0) > 65535:
        raise SetupError(
            f"{count} replicas take {count} ports in a row from each of --grpc-port, --peer-port and --health-port; "
            "leave room after each"
        )


def _number(settings: WorkerSettings, flags: tuple[str, ...]) -> int:
    if (value := _value(settings, flags)) is None:
        return 1
    if not (re.fullmatch(r"[0-9]{1,3}", value) and 1 <= int(value) <= _MAX_REPLICAS):
        raise SetupError(f"vLLM's {flags[0]} is {quoted(value)}; give a number from 1 to {_MAX_REPLICAS}")
    return int(value)


def _value(settings: WorkerSettings, flags: tuple[str, ...]) -> str | None:
    """The last that is given."""
    found, words = None, settings.vllm_args
    for word, following in zip(words, [*words[1:], ""], strict=False):
        flag, has_value, value = word.partition("=")
        if flag in flags:
            found = value if has_value else following
    return found
