"""Loading a LoRA adapter in PEFT's format: checked against the base model, and named by a digest of its content."""

import hashlib
import json
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from transformers.pytorch_utils import Conv1D

from kvtier.core.errors import SetupError, one_line, quoted
from kvtier.core.keys import digest_fields
from kvtier_workers.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from kvtier_workers.engine.model.lora_config import LoraConfig

_PREFIX = "base_model.model."
# An adapter for a multimodal checkpoint has the text model under one of these. Its other layers see only images.
_TEXT_MODELS = ("model.language_model.", "language_model.model.")
_IMAGE_LAYERS = (".vision_tower.", ".multi_modal_projector.")


@dataclass(frozen=True, slots=True)
class LowRank:
    """A layer's output gains `x @ down.T @ up.T`. `up` includes the scale."""

    down: torch.Tensor
    up: torch.Tensor


@dataclass(frozen=True, eq=False)
class Adapter:
    digest: bytes
    layers: dict[str, LowRank]


def load_adapter(name: str, folder: Path, network: Any, device: torch.device) -> Adapter:
    """`network` is the base model as transformers loaded it, before its layers are packed."""
    try:
        config = LoraConfig(json.loads((folder / ADAPTER_CONFIG).read_bytes()))
        # Read, not mapped: were the file overwritten, new weights would run under the old digest.
        tensors = safetensors.torch.load((folder / ADAPTER_WEIGHTS).read_bytes())
        return _fit(config, tensors, network, device)
    except Exception as error:  # a broken file or a value of the wrong type shows in many ways
        raise SetupError(f"cannot use the adapter {quoted(name)} in {folder}: {one_line(error)[:400]}") from None


def _fit(config: LoraConfig, tensors: dict[str, torch.Tensor], network: Any, device: torch.device) -> Adapter:
    layers, digests = {}, []
    tensors = {key: tensor for key, tensor in tensors.items() if not any(part in key for part in _IMAGE_LAYERS)}
    if key := min((key for key in tensors if ".experts." in key), default=None):
        raise SetupError(
            f"it changes the experts ({quoted(key)}), which is not supported; merge it into a model instead"
        )
    root = next((root for root in _TEXT_MODELS if any(key.startswith(_PREFIX + root) for key in tensors)), "model.")
    for own_name, module in sorted(network.named_modules()):
        name = root + own_name.removeprefix("model.") if own_name.startswith("model.") else own_name
        if not config.targets(name) or any(module.children()):
            continue
        if not isinstance(module, torch.nn.Linear | Conv1D):
            raise SetupError(f"it targets {name}; only linear layers are supported, not embeddings, norms or routers")
        outputs, inputs = module.weight.T.shape if isinstance(module, Conv1D) else module.weight.shape
        rank, scale = config.rank(name), config.scale(name)
        down = _take(tensors, f"{_PREFIX}{name}.lora_A.weight", (rank, inputs))
        up = _take(tensors, f"{_PREFIX}{name}.lora_B.weight", (outputs, rank))
        digests.append(_layer_digest(own_name, scale, down, up))
        layers[own_name] = layer = LowRank(down.to(device, network.dtype), (up * scale).to(device, network.dtype))
        if not (layer.down.isfinite().all() and layer.up.isfinite().all()):
            raise SetupError(f"its weights for {name} are not finite in {network.dtype}")
    _check_leftovers(tensors, network)
    if not layers:
        raise SetupError("its target_modules match no layer of this model")
    return Adapter(digest_fields(lora=b"".join(digests)), layers)


def _take(tensors: dict[str, torch.Tensor], key: str, shape: tuple[int, int]) -> torch.Tensor:
    if key not in tensors:
        raise SetupError(f"its weights lack {key}; was it made for another model?")
    tensor = tensors.pop(key)
    if tensor.shape != shape:
        raise SetupError(f"{key} has the shape {tuple(tensor.shape)}, where this model and its config need {shape}")
    if not tensor.is_floating_point():
        raise SetupError(f"{key} is {tensor.dtype}; quantized adapters are not supported")
    return tensor.float()


def _check_leftovers(tensors: dict[str, torch.Tensor], network: Any) -> None:
    """peft saves the base's own output layer beside an adapter that targets it. Only such plain copies may remain."""
    base = network.state_dict()
    for key, tensor in sorted(tensors.items()):
        original = base.get(key.removeprefix(_PREFIX).replace(".base_layer.", "."))
        if original is None:
            raise SetupError(f"its weights hold {quoted(key)}, which matches no targeted layer of this model")
        if not torch.equal(tensor.to(original.dtype), original):
            raise SetupError(f"its weights replace the base model's with {quoted(key)}; merge it into a model instead")


def _layer_digest(name: str, scale: float, down: torch.Tensor, up: torch.Tensor) -> bytes:
    """A stored format (docs/using/adapters.md). Options act only through the layers' names, ranks and scales."""
    return digest_fields(
        layer=name.encode(),
        rank=struct.pack("<I", len(down)),
        scale=struct.pack("<d", scale),
        a=hashlib.sha256(down.numpy().astype("<f4").tobytes()).digest(),
        b=hashlib.sha256(up.numpy().astype("<f4").tobytes()).digest(),
    )
