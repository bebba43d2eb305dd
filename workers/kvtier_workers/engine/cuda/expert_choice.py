"""How a mixture of experts runs on CUDA: in our kernel, if that agrees with transformers' own loop here."""

import logging
from typing import Any

import torch
from transformers.integrations.moe import ExpertsInterface

from kvtier.core.errors import one_line
from kvtier_workers.attention.reference import TOLERANCE
from kvtier_workers.engine.architectures import expert_modules

log = logging.getLogger(__name__)

_NAME = "kvtier_triton"


def choose_experts(network: Any, device: torch.device) -> bool:
    """Whether a graph can hold the network's experts. It can if there are none."""
    return device.type != "cuda" or use_checked_kernel(network)


def use_checked_kernel(network: Any) -> bool:
    """False, after one log line, if the kernel fails. The network then keeps transformers' loop."""
    if not (modules := expert_modules(network)):
        return True
    tolerance = TOLERANCE[network.dtype]
    try:
        from kvtier_workers.engine.cuda.expert_kernel import triton_experts

        if (error := worst_expert_error(modules[0], network.config.num_experts_per_tok)) <= tolerance:
            ExpertsInterface.register(_NAME, triton_experts)
            network.set_experts_implementation(_NAME)
            return True
        problem = f"it differs from transformers by {error:.3g}, above {tolerance}"
    except Exception as error:  # a missing package or C compiler, a compile error, too little shared memory
        problem = f"{type(error).__name__}: {one_line(error)[:500]}"
    log.error(
        "THE EXPERT KERNEL FAILED ITS CHECK (%s). Using transformers' loop, and no graphs: right, but slower.", problem
    )
    return False


@torch.inference_mode()
def worst_expert_error(module: Any, top_k: int) -> float:
    """The largest difference in a row, relative to its norm, from the module's own loop: with narrow and wide tiles."""
    from kvtier_workers.engine.cuda.expert_kernel import fewest_wide_pairs, triton_experts

    weight, generator = module.gate_up_proj, torch.Generator().manual_seed(0)
    experts, width = len(weight), module.config.hidden_size
    errors = []
    for tokens in (3, 2 * fewest_wide_pairs(experts) // top_k - 1, fewest_wide_pairs(experts) // top_k - 1):
        x = torch.randn(tokens, width, generator=generator).to(weight)
        scores = torch.randn(tokens, experts, generator=generator) + torch.linspace(0, 3, experts)  # an uneven load
        best, chosen = scores.to(weight.device).topk(top_k)
        arguments = (x, chosen, best.softmax(1).to(x))
        expected = module(*arguments).float()
        errors.append(((triton_experts(module, *arguments) - expected).norm(dim=1) / expected.norm(dim=1)).max())
    return float(torch.stack(errors).max())
