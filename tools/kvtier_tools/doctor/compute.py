"""An estimate of a model's speed: some of its layers, with random weights, run by the engine and scaled up."""

import dataclasses
import math
import statistics
from collections.abc import Callable

import torch

from kvtier.core.units import MIB
from kvtier_tools.probes.copies import timed_s
from kvtier_tools.probes.folders import require_memory
from kvtier_tools.probes.profile import Compute
from kvtier_tools.probes.shapes import SAMPLE_VOCAB_SIZE, ModelShape, random_network
from kvtier_workers.attention.batch import Backend, Span
from kvtier_workers.engine import architectures, hardware
from kvtier_workers.engine.cpu.weights import prepare_for_cpu
from kvtier_workers.engine.cuda.expert_choice import choose_experts
from kvtier_workers.engine.cuda.pass_choice import choose_pass
from kvtier_workers.engine.model.loading import Model
from kvtier_workers.engine.runner import ModelRunner
from kvtier_workers.templates import Templates

_CPU_SAMPLE_BYTES = 192 * MIB  # more than a CPU's caches hold, yet quick
_VRAM_SHARE = 0.4
_STEP_TOKENS = {"cpu": 512, "cuda": 8192}  # a worker's largest step
_FAR_TOKENS = {"cpu": 4096, "cuda": 16384}
_FIRST_STEP_TOKENS = 32
_LONG_ENOUGH_S = 0.3
_REPEATS = 7
_REPEATS_S = 1.0


def estimate_compute(shape: ModelShape, device: torch.device, backend: Backend) -> Compute:
    most = min(_STEP_TOKENS[device.type], shape.context_tokens // 2)
    far = min(_FAR_TOKENS[device.type], shape.context_tokens - most)
    slots = list(range(math.ceil((far + most) / shape.layout.block_size)))
    layers = _layers_that_fit(shape, len(slots), device)
    runner = _sample_runner(shape, layers, len(slots), device, backend)

    def step_s(start: int, tokens: int, repeats: int = _REPEATS) -> float:
        """For one layer."""
        span = Span(start, start + tokens, slots[: math.ceil((start + tokens) / shape.layout.block_size)])
        token_ids = [index % SAMPLE_VOCAB_SIZE for index in range(tokens)]
        rows = list(range(tokens))  # all, or the engine could skip most of the last layer, which here stands for many
        return _median_s(lambda: runner.logits(token_ids, [span], rows), device, repeats) / layers

    tokens = min(_FIRST_STEP_TOKENS, most)
    while tokens * 2 <= most and step_s(0, tokens, repeats=1) * layers < _LONG_ENOUGH_S:
        tokens *= 2
    depth = shape.layout.layers
    token_s, pair_s = fit_prefill(tokens, far, step_s(0, tokens) * depth, step_s(far, tokens) * depth)
    near_s, far_s = step_s(1, 1), step_s(far, 1)
    windows = architectures.short_windows(shape.config) if getattr(shape.config, "layer_types", None) else []
    weights, full = depth * shape.layer_weights, depth - len(windows)
    weight_s, product_s = _plain_products_s(shape, tokens, device)
    return Compute(
        sampled_layers=layers,
        prefill_token_s=token_s + pair_s * sum(windows) / depth,
        attention_pair_s=pair_s * full / depth,
        decode_step_s=near_s * (depth + shape.output_weights / shape.layer_weights),
        decode_pair_s=max(far_s - near_s, 0.0) * full / far,
        raw_prefill_token_s=weights * product_s,
        raw_decode_step_s=(weights + shape.output_weights) * weight_s,
    )


def fit_prefill(tokens: int, far: int, first_s: float, far_s: float) -> tuple[float, float]:
    """The cost of a token and of a query-key pair, from steps of `tokens` at the start and after `far` others."""
    pair_s = min(max(far_s - first_s, 0.0) / (far * tokens), first_s / tokens**2)  # noise must not make either negative
    return first_s / tokens - tokens / 2 * pair_s, pair_s


def _layers_that_fit(shape: ModelShape, blocks: int, device: torch.device) -> int:
    layout = shape.layout
    layer_bytes = shape.stored_layer_weights * layout.dtype.itemsize + blocks * layout.block_bytes // layout.layers
    if device.type == "cuda":
        budget_bytes = int(torch.cuda.mem_get_info(device)[0] * _VRAM_SHARE)
    else:
        budget_bytes = _CPU_SAMPLE_BYTES
        require_memory(3 * max(budget_bytes, layer_bytes))  # packing the weights copies them
    return min(max(budget_bytes // layer_bytes, 1), layout.layers)


def _sample_runner(shape: ModelShape, layers: int, blocks: int, device: torch.device, backend: Backend) -> ModelRunner:
    layout = dataclasses.replace(shape.layout, layers=layers)
    network = random_network(shape.config, layers, layout.dtype, device)
    if device.type == "cpu":
        prepare_for_cpu(network)
    choose_experts(network, device)
    model = Model(
        network=network,
        adapters={},
        fingerprint=b"",
        layout=layout,
        heads=shape.heads,
        vocab_size=SAMPLE_VOCAB_SIZE,
        context_tokens=shape.context_tokens,
        eos_token_ids=frozenset(),
        has_sinks=architectures.has_sinks(shape.config),
        pair_cost=0.0,
        tokenizer_json="",
        special_tokens={},
        templates=Templates(),
        sampling_defaults={},
    )
    pool = hardware.allocate_device_pool(layout, blocks, device).normal_()
    return ModelRunner(model, pool, backend, forward=choose_pass(model, device))


def _plain_products_s(shape: ModelShape, tokens: int, device: torch.device) -> tuple[float, float]:
    """Seconds a weight in a plain matrix product: with one token, bound by memory; and a token, with many."""
    width, dtype = 4096, shape.layout.dtype
    layer_bytes = shape.layer_weights * dtype.itemsize
    size_bytes = min((4 if device.type == "cuda" else 1) * 256 * MIB, shape.layout.layers * layer_bytes)
    matrix = torch.empty(max(size_bytes // dtype.itemsize // width, 1), width, dtype=dtype, device=device).uniform_()
    inputs = torch.empty(tokens, width, dtype=dtype, device=device).uniform_(-1, 1)
    part = matrix[: width if device.type == "cuda" else width // 4]
    one_s = _median_s(lambda: torch.nn.functional.linear(inputs[:1], matrix), device)
    many_s = _median_s(lambda: torch.nn.functional.linear(inputs, part), device)
    return one_s / matrix.numel(), many_s / part.numel() / tokens


def _median_s(work: Callable[[], object], device: torch.device, repeats: int = _REPEATS) -> float:
    work()  # a first call at a new size compiles or chooses kernels
    samples: list[float] = []
    while len(samples) < repeats and sum(samples) < _REPEATS_S:
        samples.append(timed_s(work, device))
    return statistics.median(samples)
