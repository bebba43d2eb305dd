"""The weights of `--model random:SHAPE`, made on the device.

A weight is an integer hash of the seed, its matrix's name and its index. Torch's generators would not do: their
numbers depend on the version, the CPU and the card, so two workers could differ under one fingerprint.
"""

import math
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.initialization import no_init_weights

from kvtier.core.errors import SetupError
from kvtier.core.keys import digest_fields
from kvtier.core.units import format_bytes
from kvtier_workers.engine import hardware
from kvtier_workers.random_model import PREFIX

_SEED = 0
_GENERATOR = b"uniform-hash-1"  # give it a new name whenever `_fill` would give other numbers
_MASK = 2**32 - 1
_MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)  # below 2**31, so that no product overflows
_CHUNK_VALUES = {"cpu": 2**16, "cuda": 2**24}


def weights_digest(device: torch.device) -> bytes:
    """Stands for the weight files in the fingerprint, beside the config and the dtype."""
    return digest_fields(generator=_GENERATOR, seed=str(_SEED).encode(), device=device.type.encode())


def random_network(folder: Path, dtype: torch.dtype, device: torch.device, attention: str | None = None) -> Any:
    """The model of a built-in shape. `attention` is an implementation's name in transformers, or its default."""
    _check_memory(folder, _unfilled(folder, dtype, torch.device("meta"), attention), device)
    network = _unfilled(folder, dtype, device, attention)
    for name, weights in network.named_parameters():
        if weights.ndim == 1:
            weights.fill_(1)  # the scale of a norm
        else:
            _fill(weights, name)
    return network


def _unfilled(folder: Path, dtype: torch.dtype, device: torch.device, attention: str | None) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder)
    with device, no_init_weights():
        network = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention)
    network.tie_weights()
    return network.eval().requires_grad_(False)


def _check_memory(folder: Path, network: Any, device: torch.device) -> None:
    setting = f"--model {PREFIX}{folder.name} in {str(network.dtype).removeprefix('torch.')}"
    size_bytes = sum(weights.nbytes for weights in network.parameters())
    if device.type != "cuda":
        hardware.check_memory(setting, size_bytes)
    elif size_bytes > (free_bytes := torch.cuda.mem_get_info(device)[0]):
        raise SetupError(f"{setting} is {format_bytes(size_bytes)}, but {device} has {format_bytes(free_bytes)} free")


def _fill(matrix: torch.Tensor, name: str) -> None:
    """Uniform, with a variance of one over the inputs, so that each product keeps the size of its activations."""
    offset = int.from_bytes(digest_fields(seed=str(_SEED).encode(), name=name.encode())[:4])
    scale = math.sqrt(3 / matrix.shape[1]) / 2**23
    for chunk in matrix.view(-1).split(_CHUNK_VALUES[matrix.device.type]):
        bits = torch.arange(offset, offset + len(chunk), device=matrix.device).bitwise_and_(_MASK)
        for multiplier in _MULTIPLIERS:
            bits.bitwise_xor_(bits >> 16).mul_(multiplier).bitwise_and_(_MASK)
        chunk.copy_(bits.bitwise_right_shift_(8).float().sub_(2**23).mul_(scale))  # 24 bits are exact in float32
        offset += len(chunk)
