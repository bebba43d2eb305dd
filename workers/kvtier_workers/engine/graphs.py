"""Whether a worker decodes from graphs: each is captured and held to the eager path before any request relies on it."""

import logging
import random

import torch

from kvtier.errors import one_line
from kvtier.sizes import MIB
from kvtier_workers.attention.batch import Backend, Span, StaticBackend
from kvtier_workers.attention.plugin import PagedStep, by_token, hidden_states
from kvtier_workers.attention.reference import TOLERANCE
from kvtier_workers.engine.model import Model
from kvtier_workers.engine.static_decode import Capture, StaticDecode, bucket_sizes, table_blocks

log = logging.getLogger(__name__)

_CHECKED_TOKENS = 300  # enough for several splits
# Allowances for what an eager step does not show: the capture stream's workspaces, and the driver's copy of a graph.
_STREAM_BYTES = 128 * MIB
_BYTES_PER_GRAPH_LAYER = MIB // 2


class _MismatchError(Exception):
    pass


def graph_bytes(model: Model, max_rows: int, decode_step_bytes: int) -> int:
    """The VRAM to leave for graphs. A step counts twice, since small buckets cannot reuse all that large ones took."""
    driver_bytes = len(bucket_sizes(max_rows)) * model.layout.layers * _BYTES_PER_GRAPH_LAYER
    return 2 * decode_step_bytes + max_rows * table_blocks(model) * torch.int32.itemsize + driver_bytes + _STREAM_BYTES


@torch.inference_mode()
def checked_graphs(
    model: Model, pool: torch.Tensor, eager: Backend, static: StaticBackend, max_rows: int, capture: Capture
) -> StaticDecode | None:
    """None, after one log line, if anything fails. It overwrites the pool, which must have `max_rows` blocks."""
    try:
        graphs = StaticDecode(model, pool, static, max_rows, capture)
        prefix_blocks = min(min(_CHECKED_TOKENS, model.context_tokens) // pool.shape[4], len(pool) - max_rows)
        generator = torch.Generator(pool.device).manual_seed(0)
        prefix = list(range(max_rows, max_rows + prefix_blocks))
        for smaller, rows in zip([0, *graphs.buckets], graphs.buckets, strict=False):
            pool[: max_rows + prefix_blocks].normal_(generator=generator)
            _check(graphs, model, pool, eager, _random_decodes(model, rows, prefix), fewest_rows=smaller + 1)
        return graphs
    except _MismatchError as error:
        problem = str(error)
    except Exception as error:
        first = error.__context__ or error  # ending a broken capture raises again, and says less
        problem = f"{type(first).__name__}: {one_line(first)[:500]}"
    log.error("CUDA GRAPHS FAILED THEIR CHECK (%s). Decoding without them: right, but slower.", problem)
    return None


def _random_decodes(model: Model, rows: int, prefix: list[int]) -> list[Span]:
    """Sequences of many lengths. Each reads some of the prefix's slots, and writes to the slot of its row's number."""
    draw, block_size = random.Random(rows), model.layout.block_size
    positions = [draw.randrange(min((len(prefix) + 1) * block_size, model.context_tokens)) for _ in range(rows)]
    return [Span(at, at + 1, [*draw.sample(prefix, at // block_size), row]) for row, at in enumerate(positions)]


def _check(
    graphs: StaticDecode, model: Model, pool: torch.Tensor, eager: Backend, spans: list[Span], fewest_rows: int
) -> None:
    """One bucket, full and with the most padding. The eager step is always full, so that both run the same kernels."""
    draw, name = random.Random(0), f"the graph for {len(spans)} rows"
    token_ids = [draw.randrange(model.vocab_size) for _ in spans]
    step = PagedStep(pool, spans, model.heads, eager)
    expected = hidden_states(model.network, torch.tensor(token_ids, device=pool.device), step).float()
    slots, offsets = torch.arange(len(spans), device=pool.device), step.positions % pool.shape[4]
    for rows in (len(spans), fewest_rows):  # in this order, rows become padding after they have held a real slot
        by_token(pool)[:, slots, offsets] = torch.nan  # else the eager step's KV would hide a missing write
        found = graphs.hidden(token_ids[:rows], spans[:rows])
        error = float(((found - expected[:rows]).norm(dim=1) / expected[:rows].norm(dim=1)).max())
        if not error <= TOLERANCE[pool.dtype]:
            raise _MismatchError(f"{name} differs from an eager step by {error:.3g}, above {TOLERANCE[pool.dtype]}")
        if not by_token(pool)[-1, slots[rows:], offsets[rows:]].isnan().all():
            raise _MismatchError(f"{name} wrote to a block outside its batch")
