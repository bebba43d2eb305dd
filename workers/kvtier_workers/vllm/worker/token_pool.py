"""Sizes vLLM's pool in tokens. vLLM takes a number of blocks, but chooses their size only once the model is loaded."""

from collections import ChainMap
from typing import Any

from vllm.v1.executor.abstract import Executor
from vllm.v1.executor.multiproc_executor import MultiprocExecutor
from vllm.v1.executor.uniproc_executor import UniProcExecutor

from kvtier.core.errors import SetupError
from kvtier_workers.vllm.messages import WORKER_KEY
from kvtier_workers.vllm.support import is_cacheable


def pool_blocks(tokens: int, block_sizes: list[int]) -> int:
    """Room for so many tokens in every group of layers, as in kvtier's own engine."""
    return sum(-(-tokens // size) for size in block_sizes) + 1  # and vLLM's null block


def _block_sizes(executor: Any) -> list[int]:
    """Of each group of layers that vLLM is about to make, but for those that are a request's scratch."""
    config = executor.vllm_config
    if hasattr(executor, "get_kv_cache_layer_configs"):
        from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups

        groups = get_global_kv_cache_groups(config, executor.get_kv_cache_layer_configs())
    else:  # until 0.32
        from vllm.v1.core.kv_cache_utils import get_kv_cache_groups

        groups = get_kv_cache_groups(config, dict(ChainMap(*executor.get_kv_cache_specs())))
    return [getattr(group, "kv_cache_spec", group).block_size for group in groups if is_cacheable(group)]


def _pool_tokens(config: Any) -> int:
    return int(config.kv_transfer_config.kv_connector_extra_config[WORKER_KEY]["pool_tokens"])


class SizedInTokens(Executor):
    def determine_available_memory(self) -> Any:
        """vLLM's last call before it plans the pool."""
        config = self.vllm_config
        config.cache_config.num_gpu_blocks_override = pool_blocks(_pool_tokens(config), _block_sizes(self))
        return super().determine_available_memory()


class SizedUniProcExecutor(SizedInTokens, UniProcExecutor):
    pass


class SizedMultiprocExecutor(SizedInTokens, MultiprocExecutor):
    pass


def sized_executor(config: Any, tokens: int) -> Any:
    """The class of an executor that gives the pool so many tokens."""
    usual = Executor.get_class(config)
    if sized := {UniProcExecutor: SizedUniProcExecutor, MultiprocExecutor: SizedMultiprocExecutor}.get(usual):
        config.kv_transfer_config.kv_connector_extra_config[WORKER_KEY]["pool_tokens"] = tokens
        return sized
    if not config.cache_config.user_specified_block_size:
        raise SetupError("with this executor, a --device-cache in tokens needs --block-size; give that, or bytes")
    config.cache_config.num_gpu_blocks_override = pool_blocks(tokens, [config.cache_config.block_size])
    return usual
