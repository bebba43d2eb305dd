"""Sizes vLLM's pool in tokens. vLLM takes a number of blocks, but chooses their size only once the model is loaded."""

from typing import Any

from vllm.v1.executor.abstract import Executor
from vllm.v1.executor.multiproc_executor import MultiprocExecutor
from vllm.v1.executor.uniproc_executor import UniProcExecutor

from kvtier.core.errors import SetupError
from kvtier_workers.vllm.messages import WORKER_KEY


def pool_blocks(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size) + 1  # and vLLM's null block


def _block_size(rank: Any) -> int:
    return int(rank.vllm_config.cache_config.block_size)


def _pool_tokens(config: Any) -> int:
    return int(config.kv_transfer_config.kv_connector_extra_config[WORKER_KEY]["pool_tokens"])


class SizedInTokens(Executor):
    def determine_available_memory(self) -> Any:
        """vLLM's last call before it plans the pool."""
        config = self.vllm_config
        block_size = max(self.collective_rpc(_block_size))
        config.cache_config.num_gpu_blocks_override = pool_blocks(_pool_tokens(config), block_size)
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
    config.cache_config.num_gpu_blocks_override = pool_blocks(tokens, config.cache_config.block_size)
    return usual
