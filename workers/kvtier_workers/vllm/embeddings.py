"""Keeps vLLM's embedding inputs as they are without a connector. A wrong tensor from a caller can crash the engine.

vLLM opens them for every connector that loads KV, which it takes for the decode side of a split deployment. That
happens while it builds its config, before it imports a connector, so `keep_closed` is a plugin of vLLM's.
"""

import functools
from typing import Any

from kvtier.core.errors import SetupError

_CONNECTOR = "KVTierConnector"
_LOADING_ROLES = ("kv_consumer", "kv_both")


@functools.cache
def keep_closed() -> None:
    """vLLM calls it in each of its processes, also where kvtier is only installed. It then changes nothing."""
    from vllm.config import VllmConfig

    if not (resolve := getattr(VllmConfig, "_resolve_mm_embedding_inputs", None)):
        return

    @functools.wraps(resolve)
    def resolve_without_us(config: Any) -> None:
        transfer = config.kv_transfer_config
        if _only_kvtier_loads(transfer):
            config.kv_transfer_config = None
        try:
            resolve(config)
        finally:
            config.kv_transfer_config = transfer

    VllmConfig._resolve_mm_embedding_inputs = resolve_without_us


def check_closed(config: Any) -> None:
    """Refuse to serve if the plugin has not run."""
    is_open = getattr(config.model_config.multimodal_config, "allow_missing_mm_embeddings", False)
    for_encoder = config.ec_transfer_config and config.ec_transfer_config.is_ec_consumer
    if is_open and not for_encoder and _only_kvtier_loads(config.kv_transfer_config):
        raise SetupError(
            "vLLM has opened embedding inputs to all callers, because it has not loaded the plugin `kvtier`; "
            "install kvtier with pip, and if you set VLLM_PLUGINS, add kvtier to it"
        )


def _only_kvtier_loads(transfer: Any) -> bool:
    """Beside another connector that loads, such as NIXL, the inputs are open without us too."""
    if transfer is None or transfer.kv_connector != "MultiConnector":
        return transfer is not None and transfer.kv_connector == _CONNECTOR
    children = transfer.kv_connector_extra_config.get("connectors", [])
    return {child.get("kv_connector") for child in children if child.get("kv_role") in _LOADING_ROLES} == {_CONNECTOR}
