"""The tokens that a simulated worker's tier holds, for a size written as for a real one."""

from kvtier.config.sizes import Size
from kvtier.core.units import format_bytes
from kvtier.disk_process.layout import DiskLayout
from kvtier_tools.simulator.hardware import Hardware
from kvtier_tools.traces.rows import TRACE_BLOCK_TOKENS
from kvtier_workers.settings import WorkerSettings


def pool_tokens(flag: str, size: Size, hardware: Hardware) -> int:
    blocks = size.blocks(flag, TRACE_BLOCK_TOKENS, TRACE_BLOCK_TOKENS * hardware.token_bytes)
    return size.amount if size.in_tokens else blocks * TRACE_BLOCK_TOKENS


def disk_tokens(size: Size, hardware: Hardware) -> int:
    """Bytes are a limit on the files, which hold more than the blocks."""
    if size.in_tokens or not size.amount:
        return size.amount
    block_size = WorkerSettings.model_fields["block_size"].default
    block_bytes = block_size * hardware.token_bytes
    tokens: int = DiskLayout.plan(size.amount, block_bytes).blocks(block_bytes) * block_size
    if tokens < TRACE_BLOCK_TOKENS:
        raise ValueError(f"{format_bytes(size.amount)} holds less than one block of {TRACE_BLOCK_TOKENS} tokens")
    return tokens - tokens % TRACE_BLOCK_TOKENS
