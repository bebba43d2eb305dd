"""Which releases of vLLM we work with. Its connector interface is experimental, and changes between them."""

import functools
import importlib
import logging
import re
from typing import Any

from kvtier.core.errors import SetupError, one_line, quoted

log = logging.getLogger(__name__)

TESTED = ((0, 32), (0, 35), (0, 36))
_CONNECTOR = (
    "bind_connector_metadata", "bind_kv_cache_manager", "build_connector_worker_meta", "get_transfer_results",
    "get_block_ids_with_load_errors", "get_handshake_metadata", "has_pending_block_frees", "has_pending_push_work",
    "on_new_request", "request_finished", "set_xfer_handshake_metadata_pp_aware", "update_connector_output",
    "supports_divergent_local_hybrid_hits",
)  # fmt: skip
_PATCHED = ("_resolve_mm_embedding_inputs", "_verify_kv_transfer_compat")  # by our plugin, which passes over a lack
_MANAGER = ("create_kv_cache_blocks", "get_computed_blocks", "get_computed_blocks_for_connector", "reset_prefix_cache")
_POOL = (
    "blocks", "cache_partial_block", "enable_kv_cache_events", "evict_blocks", "free_block_queue", "free_blocks",
    "get_cached_block", "get_num_free_blocks", "hash_block_size", "kv_event_queue", "num_gpu_blocks", "touch",
)  # fmt: skip
_FREE_QUEUE = ("iter_blocks_after", "popleft_n", "prepend_n", "remove")
_REQUEST = (
    "all_token_ids", "block_hashes", "cache_salt", "kv_transfer_params", "lora_request", "mm_features",
    "num_computed_tokens", "num_in_flight_tokens", "num_preemptions", "num_prompt_tokens", "num_tokens",
    "prompt_embeds", "resumable", "shared_prefix_boundary", "update_block_hashes",
)  # fmt: skip


def installed_version() -> str:
    return str(importlib.import_module("vllm").__version__)


@functools.cache
def check_vllm() -> None:
    check_version(installed_version())


def check_version(version: str) -> None:
    """Raises SetupError if this vLLM lacks what we need, and warns if we have not run with it."""
    match = re.match(r"(\d+)\.(\d+)", version)
    release = (int(match[1]), int(match[2])) if match else None
    advice = "kvtier is tested with vLLM " + ", ".join(f"{major}.{minor}" for major, minor in TESTED)
    if release and (0, 2) <= release < TESTED[0]:  # a build from a checkout without tags calls itself 0.0 or 0.1
        raise SetupError(f"vLLM {quoted(version)} is too old; {advice}")
    try:
        _try_interface()
    except (ImportError, AttributeError, TypeError) as error:
        raise SetupError(f"vLLM {quoted(version)} is incompatible ({one_line(error)[:200]}); {advice}") from None
    if release not in TESTED:
        log.warning("vLLM %s is untested; %s", quoted(version), advice)


def _try_interface() -> None:
    from vllm.config import VllmConfig
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
    from vllm.sampling_params import SamplingParams
    from vllm.v1.core.block_pool import BlockPool
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.core.kv_cache_utils import get_block_hash, get_group_id, make_block_hash_with_group_id  # noqa: F401
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.request import Request

    request, pool = Request("", [0], SamplingParams(), None), BlockPool(2, True, 16)
    for thing, names in (
        (KVConnectorBase_V1, _CONNECTOR),
        (VllmConfig, _PATCHED),
        (KVCacheManager, _MANAGER),
        (SchedulerOutput, ("kv_connector_block_state",)),
        (SchedulerOutput.make_empty(), ("free_encoder_mm_hashes", "scheduled_encoder_inputs")),
        (pool, _POOL),
        (pool.free_block_queue, _FREE_QUEUE),
        (pool.cached_block_hash_to_block, ("insert", "pop")),
        (request, _REQUEST),
    ):
        for name in names:
            getattr(thing, name)
    may_read(request)


def may_read(request: Any) -> bool:
    """Not if it needs the logits of its prompt."""
    if hasattr(request, "skip_reading_prefix_cache"):  # 0.32
        return not request.skip_reading_prefix_cache
    return request.prefix_cache_hit_limit is None
