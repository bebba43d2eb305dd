"""A mixture of experts in Triton, with no wait for the device, so that a graph can replay it for any routing.

transformers' loop reads the routing on the host. So does torch's grouped product, except in bf16 on Hopper and later.

A pair is one token and one of its experts. Pairs are sorted by expert, and a tile is some pairs of one expert.
The grid has room for the most tiles that any routing needs, and each program finds its own.
"""

from typing import Any

import torch
import triton
import triton.language as tl

# (pairs, outputs, inputs) in a tile, and warps. With few pairs for each expert, the time goes into reading weights.
_NARROW = (16, 64, 128, 4)
_WIDE = (128, 128, 64, 8)
_WIDE_FP32 = (32, 64, 32, 4)  # it has no tensor cores to use


@triton.jit  # type: ignore[untyped-decorator]
def expert_kernel(
    output: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    order: tl.tensor,
    bounds: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    """Expert e has the pairs `order[bounds[e] : bounds[e + 1]]`. Neighbouring programs share weights, for the L2."""
    tile = tl.program_id(0)
    experts = tl.arange(0, PADDED_EXPERTS)
    starts = tl.load(bounds + experts, experts < EXPERTS, 0)
    tiles = tl.cdiv(tl.load(bounds + experts + 1, experts < EXPERTS, 0) - starts, TILE_PAIRS)
    is_before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_before.to(tl.int32), 0)
    if expert >= EXPERTS:
        return

    first = tl.load(bounds + expert) + (tile - tl.sum(tl.where(is_before, tiles, 0), 0)) * TILE_PAIRS
    places = first + tl.arange(0, TILE_PAIRS)
    is_pair = places < tl.load(bounds + expert + 1)
    pairs = tl.load(order + places, is_pair, 0)
    outputs = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    is_output = outputs < OUTPUTS
    rows = x + (pairs // PAIRS_PER_ROW * INPUTS)[:, None]
    columns = weight + expert.to(tl.int64) * (OUTPUTS * INPUTS) + (outputs * OUTPUT_STRIDE)[None, :]
    total = tl.zeros([TILE_PAIRS, TILE_OUTPUTS], tl.float32)
    for first_input in range(0, INPUTS, TILE_INPUTS):
        inputs = first_input + tl.arange(0, TILE_INPUTS)
        left = tl.load(rows + inputs[None, :], is_pair[:, None] & (inputs < INPUTS)[None, :], 0.0)
        right = tl.load(
            columns + (inputs * INPUT_STRIDE)[:, None], (inputs < INPUTS)[:, None] & is_output[None, :], 0.0
        )
        total = tl.dot(left, right, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + expert * OUTPUTS + outputs, is_output, 0.0).to(tl.float32)[None, :]
    targets = output + (pairs * OUTPUTS)[:, None] + outputs[None, :]
    tl.store(targets, total.to(output.dtype.element_ty), is_pair[:, None] & is_output[None, :])


def triton_experts(module: Any, x: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
    """As transformers calls it. `chosen` and `shares` are [token, top k]: each token's experts, and their weights."""
    experts, order = chosen.flatten().sort()
    numbers = torch.arange(len(module.down_proj) + 1, device=x.device)
    bounds = torch.searchsorted(experts, numbers, out_int32=True)
    gated = module._apply_gate(_product(module, "gate_up_proj", x, order, bounds))
    outputs: torch.Tensor = _product(module, "down_proj", gated, order, bounds).unflatten(0, chosen.shape)
    return (outputs * shares.to(x.dtype)[..., None]).sum(1)


def fewest_wide_pairs(experts: int) -> int:
    """From so many pairs in a step, the tiles are wide. Each kind of tile is compiled by itself."""
    return 2 * _NARROW[0] * experts


def _product(module: Any, name: str, x: torch.Tensor, order: torch.Tensor, bounds: torch.Tensor) -> torch.Tensor:
    """A row for each pair, in the order of the tokens. `x` has a row for each token, or for each pair."""
    weight, bias = getattr(module, name).data, getattr(module, f"{name}_bias").data if module.has_bias else None
    weight = weight.mT if module.is_transposed else weight
    (experts, outputs, inputs), pairs = weight.shape, len(order)
    is_wide = pairs >= fewest_wide_pairs(experts)
    tile_pairs, tile_outputs, tile_inputs, warps = (_WIDE if x.itemsize == 2 else _WIDE_FP32) if is_wide else _NARROW
    output = x.new_empty(pairs, outputs)
    expert_kernel[(pairs // tile_pairs + min(experts, pairs), triton.cdiv(outputs, tile_outputs))](
        output, x.contiguous(), weight, bias, order, bounds, experts, triton.next_power_of_2(experts), pairs // len(x),
        outputs, inputs, *weight.stride()[1:], tile_pairs, tile_outputs, tile_inputs, num_warps=warps, num_stages=3,
    )  # fmt: skip
    return output
