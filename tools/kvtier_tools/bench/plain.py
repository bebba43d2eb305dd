"""The baseline: transformers as it comes, in this process, on all cores."""

import time
from pathlib import Path
from typing import Any

import torch
import transformers

from kvtier_tools.probes.copies import worker_device
from kvtier_workers.engine import hardware
from kvtier_workers.engine.model.random_weights import random_network
from kvtier_workers.random_model import is_random

_WARM_UP_TOKENS = 64


class PlainModel:
    def __init__(self, folder: Path, dtype: str) -> None:
        transformers.logging.disable_progress_bar()
        self._device = worker_device()
        self._network = _load(folder, hardware.choose_dtype(dtype, self._device), self._device)
        self.context_tokens = int(self._network.config.get_text_config().max_position_embeddings)
        self.next_token([0] * min(_WARM_UP_TOKENS, self.context_tokens))

    @torch.inference_mode()
    def next_token(self, prompt: list[int]) -> int:
        """One forward pass, with logits for the last position only, as `generate` does it."""
        output = self._network(torch.tensor([prompt], device=self._device), logits_to_keep=1)
        return int(output.logits[0, -1].argmax())

    @torch.inference_mode()
    def decode_step_s(self, prompts: list[list[int]], new_tokens: int) -> float:
        """The mean time for each token after the first, in a greedy loop over a batch of equally long prompts."""
        tokens, cache, times = torch.tensor(prompts, device=self._device), None, []
        for _ in range(new_tokens):
            output = self._network(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
            tokens, cache = output.logits.argmax(-1), output.past_key_values
            tokens.cpu()  # a server needs each token as it comes
            times.append(time.perf_counter())
        return (times[-1] - times[0]) / (new_tokens - 1)


def _load(folder: Path, dtype: torch.dtype, device: torch.device) -> Any:
    if is_random(folder):
        return random_network(folder, dtype, device)
    network: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    return network.to(device)
