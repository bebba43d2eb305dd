"""The log-probabilities of a prompt's own tokens. Logits exist for only a few rows at a time."""

from collections.abc import Callable

import numpy as np
import torch

from kvtier_workers.attention.upload import upload
from kvtier_workers.bridge.prompt_logprobs import pack_prompt_logprobs

ROWS_AT_ONCE = 64


class PromptScores:
    """Launched on the device, for one chunk of a prompt. Row i of `hidden` predicts `token_ids[i]`."""

    def __init__(
        self, head: Callable[[torch.Tensor], torch.Tensor], hidden: torch.Tensor, token_ids: list[int], top: int
    ) -> None:
        targets, parts = upload(np.array(token_ids, np.int64), hidden.device)[:, None], []
        for rows, wanted in zip(hidden.split(ROWS_AT_ONCE), targets.split(ROWS_AT_ONCE), strict=True):
            logprobs = head(rows).log_softmax(1, dtype=torch.float32)
            parts.append((logprobs.gather(1, wanted), *logprobs.topk(min(top, logprobs.shape[1]))))
        self._results = [torch.cat(each).to("cpu", non_blocking=True) for each in zip(*parts, strict=True)]

    def read(self) -> bytes:
        """Call it only when work that was launched later is known to be complete."""
        rows = zip(*(result.tolist() for result in self._results), strict=True)
        return pack_prompt_logprobs((own, zip(ids, top, strict=True)) for (own,), top, ids in rows)
