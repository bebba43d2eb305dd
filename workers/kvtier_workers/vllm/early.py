"""What the connector does before the weights load: while vLLM builds its config, and once a rank has built its layers.

vLLM has no hook at either, so `watch_start` adds to its last check of a connector's config, and to its model loader.
That is done by our plugin, or else when vLLM looks up the connector's class, which it mostly does before that check.
"""

import contextlib
import copy
import dataclasses
import functools
import logging
import secrets
from typing import Any

from kvtier.core.errors import SetupError
from kvtier_workers.vllm import embeddings
from kvtier_workers.vllm.deployment import DEPLOYMENT_KEY, Deployment

log = logging.getLogger(__name__)

_CONNECTOR = "KVTierConnector"


def plug_in() -> None:
    """vLLM calls it in each of its processes, also where kvtier is only installed. It then changes nothing."""
    embeddings.keep_closed()
    watch_start()


@functools.cache
def watch_start() -> None:
    _watch_configs()
    with contextlib.suppress(ImportError):  # the layers are then checked after the load
        _watch_ranks()


def _watch_configs() -> None:
    from vllm.config import VllmConfig

    if not (verify := getattr(VllmConfig, "_verify_kv_transfer_compat", None)):
        return

    @functools.wraps(verify)
    def verify_and_prepare(config: Any) -> None:
        verify(config)
        _prepare(config)

    VllmConfig._verify_kv_transfer_compat = verify_and_prepare


def _watch_ranks() -> None:
    """Only a rank that uses us imports the loader here: that brings in many layers, which other plugins may patch."""
    from vllm.v1.worker.worker_base import WorkerBase

    init = WorkerBase.__init__

    @functools.wraps(init)
    def init_and_watch(worker: Any, /, *arguments: Any, **more: Any) -> None:
        init(worker, *arguments, **more)
        if _own_options(worker.vllm_config) is not None:
            _watch_loader()

    WorkerBase.__init__ = init_and_watch


@functools.cache
def _watch_loader() -> None:
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    if not (create := getattr(BaseModelLoader, "create_model", None)):
        return

    @functools.wraps(create)
    def create_and_check(loader: Any, vllm_config: Any, *arguments: Any, **more: Any) -> Any:
        model = create(loader, vllm_config, *arguments, **more)
        if (options := _own_options(vllm_config)) is not None:
            _check_layers(vllm_config, options)
        return model

    BaseModelLoader.create_model = create_and_check


def _check_layers(config: Any, options: dict[str, Any]) -> None:
    from kvtier_workers.vllm.messages import WORKER_KEY
    from kvtier_workers.vllm.scheduler.links import WorkerLink
    from kvtier_workers.vllm.support import check_built_layers

    try:
        check_built_layers(config)
    except SetupError as error:
        if WORKER_KEY in options:  # vLLM would tell the worker only that its core has failed
            WorkerLink(options[WORKER_KEY]).close(str(error))
        raise


def check_role(role: str | None) -> None:
    if role != "kv_both":
        raise SetupError('KVTierConnector both loads and saves, so its kv_role must be "kv_both"')


def _prepare(config: Any) -> None:
    """Only once: vLLM later derives other configs from this one, as for a draft."""
    if not (config.kv_transfer_config and config.model_config and _own_entries(vars(config.kv_transfer_config))):
        return
    transfer = copy.deepcopy(config.kv_transfer_config)  # the original is its user's
    ours = _own_entries(vars(transfer))
    if len(ours) > 1:
        raise SetupError("the MultiConnector has KVTierConnector twice; one is enough")
    options = ours[0].setdefault("kv_connector_extra_config", {})
    if DEPLOYMENT_KEY in options:
        return
    _check(config, ours[0].get("kv_role"), options)
    has_siblings = transfer.kv_connector != _CONNECTOR
    if has_siblings and transfer.kv_load_failure_policy != "recompute":
        log.warning("kvtier sets the MultiConnector's kv_load_failure_policy to recompute, for all its connectors")
    transfer.kv_load_failure_policy = "recompute"  # vLLM reads only the outermost, and its default fails the request
    replicas = max(config.parallel_config.data_parallel_size_local, 1)
    options[DEPLOYMENT_KEY] = dataclasses.asdict(Deployment(secrets.token_hex(16), replicas, has_siblings))
    config.kv_transfer_config = transfer


def _check(config: Any, role: str | None, options: dict[str, Any]) -> None:
    from kvtier_workers.vllm import support  # late, for the sake of a vLLM that does not use us
    from kvtier_workers.vllm.messages import WORKER_KEY
    from kvtier_workers.vllm.old_stores import keep_whole_windows
    from kvtier_workers.vllm.options import read_options
    from kvtier_workers.vllm.preflight import check_standalone
    from kvtier_workers.vllm.versions import installed_version

    support.check_config(config)
    _check_device(config.device_config.device_type)
    embeddings.check_closed(config)
    check_role(role)
    if WORKER_KEY in options:
        return
    settings, parallel = read_options(options), config.parallel_config
    # Each of several API servers builds the config again, by when their parent's tiers may have started.
    if getattr(parallel, "_api_process_count", 1) == 1 or parallel._api_process_rank < 0:
        check_standalone(settings)
    keep_whole_windows(config, settings, installed_version())


def _check_device(kind: str) -> None:
    import torch

    from kvtier_workers.vllm.support import refusal

    if (name := "ROCm" if kind == "cuda" and torch.version.hip else kind) not in ("cuda", "cpu"):
        raise refusal(f"on {name}", "only NVIDIA GPUs and CPUs are supported")


def _own_options(config: Any) -> dict[str, Any] | None:
    ours = _own_entries(vars(config.kv_transfer_config)) if config.kv_transfer_config else []
    return ours[0].get("kv_connector_extra_config") or {} if ours else None


def _own_entries(entry: dict[str, Any]) -> list[dict[str, Any]]:
    if entry.get("kv_connector") == _CONNECTOR:
        return [entry]
    children = (entry.get("kv_connector_extra_config") or {}).get("connectors") or []
    return [own for child in children if isinstance(child, dict) for own in _own_entries(child)]
