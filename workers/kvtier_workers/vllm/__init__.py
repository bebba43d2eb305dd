"""vLLM as an engine (docs/using/vllm.md). `KVTierConnector` is the only public name.

    service ⇄ process (generation) ⇄ scheduler half ⇄ a rank half for each shard        as `kvtier worker`
                     tiers process ⇄ scheduler half ⇄ a rank half for each shard        under `vllm serve`

The scheduler half decides, on the thread of vLLM's scheduler. Rank halves copy their shard of a block to and from
its slot of the host pool. So a block is one record below the device, and is present only with all its shards.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvtier_workers.vllm.connector import KVTierConnector

__all__ = ["KVTierConnector"]


def __getattr__(name: str) -> Any:
    """Late, because a worker's service imports this package, and must load neither vLLM nor torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvtier_workers.vllm.versions import check_vllm

    check_vllm()
    from kvtier_workers.vllm.connector import KVTierConnector
    from kvtier_workers.vllm.early import watch_start

    watch_start()
    return KVTierConnector
