"""Triton kernels for what lies between a layer's matrix products. Each stands for 2 to 30 of torch's.

They compute in float32. Their tensors are whole and contiguous, with a row for each token.
"""

import math

import torch
import triton
import triton.language as tl

from kvtier_workers.attention.plugin import AttentionStep

_GATE_COLUMNS = tl.constexpr(1024)
_GELU_SCALE = tl.constexpr(2 * math.sqrt(2 / math.pi))  # (1 + tanh(x)) / 2 is the sigmoid of 2x


@triton.jit  # type: ignore[untyped-decorator]
def add_norm_kernel(
    output: tl.tensor,
    residual: tl.tensor,
    update: tl.tensor | None,
    weight: tl.tensor,
    epsilon: tl.float32,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED_WIDTH)
    mask = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(residual + offsets, mask, 0.0)
    if update is not None:
        x = (x.to(tl.float32) + tl.load(update + offsets, mask, 0.0).to(tl.float32)).to(residual.dtype.element_ty)
        tl.store(residual + offsets, x, mask)
    x = x.to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 0) / WIDTH + epsilon) * tl.load(weight + columns, mask, 0.0).to(tl.float32)
    tl.store(output + offsets, x.to(output.dtype.element_ty), mask)


def add_and_norm(
    residual: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, epsilon: float
) -> torch.Tensor:
    """Add any `update` to `residual` in place, and return the RMS norm of the sum."""
    output, (tokens, width) = torch.empty_like(residual), residual.shape
    padded = triton.next_power_of_2(width)
    add_norm_kernel[(tokens,)](
        output, residual, update, weight, epsilon, width, padded, num_warps=8 if padded > 2048 else 4
    )
    return output


@triton.jit  # type: ignore[untyped-decorator]
def gate_kernel(output: tl.tensor, gate_and_up: tl.tensor, WIDTH: tl.constexpr, GELU: tl.constexpr) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _GATE_COLUMNS + tl.arange(0, _GATE_COLUMNS)
    mask = columns < WIDTH
    gate = tl.load(gate_and_up + token * (2 * WIDTH) + columns, mask, 0.0).to(tl.float32)
    up = tl.load(gate_and_up + token * (2 * WIDTH) + WIDTH + columns, mask, 0.0).to(tl.float32)
    slope = _GELU_SCALE * (gate + 0.044715 * gate * gate * gate) if GELU else gate
    tl.store(output + token * WIDTH + columns, (gate * tl.sigmoid(slope) * up).to(output.dtype.element_ty), mask)


def gated(gate_and_up: torch.Tensor, activation: str) -> torch.Tensor:
    """The activation of each row's first half, times its second half. That is `silu` or `gelu_pytorch_tanh`."""
    tokens, width = len(gate_and_up), gate_and_up.shape[1] // 2
    output = gate_and_up.new_empty(tokens, width)
    gate_kernel[(tokens, triton.cdiv(width, _GATE_COLUMNS.value))](output, gate_and_up, width, activation != "silu")
    return output


@triton.jit  # type: ignore[untyped-decorator]
def _rotate(
    target: tl.tensor,
    source: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.float32,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """Adjacent heads of one token: each is normed if there is a weight, and two halves are rotated into each other.

    Any dimensions after those are copied. No model has both such dimensions and a norm.
    """
    heads, dims = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED_HALF)[None, :]
    offsets, mask = heads * DIM + dims, (heads < HEADS) & (dims < HALF)
    first = tl.load(source + offsets, mask, 0.0).to(tl.float32)
    second = tl.load(source + HALF + offsets, mask, 0.0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + epsilon)[:, None]
        first *= scale * tl.load(weight + dims, dims < HALF, 0.0).to(tl.float32)
        second *= scale * tl.load(weight + HALF + dims, dims < HALF, 0.0).to(tl.float32)
    c = tl.load(cos + dims, dims < HALF, 0.0).to(tl.float32)
    s = tl.load(sin + dims, dims < HALF, 0.0).to(tl.float32)
    tl.store(target + offsets, (first * c - second * s).to(target.dtype.element_ty), mask)
    tl.store(target + HALF + offsets, (second * c + first * s).to(target.dtype.element_ty), mask)
    if 2 * HALF < DIM:
        rest = tl.arange(0, PADDED_DIM)[None, :]
        is_rest = (heads < HEADS) & (rest >= 2 * HALF) & (rest < DIM)
        tl.store(target + heads * DIM + rest, tl.load(source + heads * DIM + rest, is_rest), is_rest)


# Triton would compile again for a layer that is 1 or a multiple of 16, and for each alignment of a tensor's rows.
@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["layer", "layers"], do_not_specialize_on_alignment=["positions", "slots"]
)
def rotate_store_kernel(
    query: tl.tensor,
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    epsilon: tl.float32,
    pool: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    layer: tl.int32,
    layers: tl.int32,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    row = qkv + token * ((GROUP + 2) * KV_HEADS * DIM)
    cos += token * (2 * HALF)
    sin += token * (2 * HALF)
    queries = query + (token * KV_HEADS + kv_head) * (GROUP * DIM)
    source = row + kv_head * (GROUP * DIM)
    _rotate(queries, source, cos, sin, query_weight, epsilon, GROUP, PADDED_GROUP, HALF, PADDED_HALF, DIM, PADDED_DIM)

    slot = tl.load(slots + token)
    if slot >= 0:
        page = (slot * layers + layer) * (2 * KV_HEADS) + kv_head
        key = pool + (page * BLOCK_SIZE + tl.load(positions + token) % BLOCK_SIZE) * DIM
        new_key = row + (GROUP * KV_HEADS + kv_head) * DIM
        _rotate(key, new_key, cos, sin, key_weight, epsilon, 1, 1, HALF, PADDED_HALF, DIM, PADDED_DIM)
        dims = tl.arange(0, PADDED_DIM)
        value = tl.load(new_key + KV_HEADS * DIM + dims, dims < DIM)
        tl.store(key + KV_HEADS * BLOCK_SIZE * DIM + dims, value, dims < DIM)


def rotate_and_store(
    qkv: torch.Tensor,
    angles: tuple[torch.Tensor, torch.Tensor],
    norms: tuple[torch.Tensor, torch.Tensor, float] | None,
    step: AttentionStep,
    layer: int,
) -> torch.Tensor:
    """Write the step's keys and values to the pool, and return its queries, [token, head, dim].

    A row of `qkv` is a token's query, key and value heads. `angles` are the cosines and sines, [token, rotated dim].
    `norms` are the weights of an RMS norm for each query and key head, and its epsilon.
    """
    _, layers, _, kv_heads, block_size, head_dim = step.pool.shape
    group, half = qkv.shape[1] // (kv_heads * head_dim) - 2, angles[0].shape[1] // 2
    query = qkv.new_empty(len(qkv), kv_heads * group, head_dim)
    rotate_store_kernel[(len(qkv), kv_heads)](
        query, qkv, *angles, *(norms or (None, None, 0.0)), step.pool, step.positions, step.slots, layer, layers,
        kv_heads, group, triton.next_power_of_2(group), half, triton.next_power_of_2(half),
        head_dim, triton.next_power_of_2(head_dim), block_size, num_warps=2,
    )  # fmt: skip
    return query
