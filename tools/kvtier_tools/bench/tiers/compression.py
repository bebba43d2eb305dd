"""How much room real bf16 KV takes in the disk tier."""

from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from tokenizers import Tokenizer

from kvtier.core.blocks import Tier
from kvtier.core.errors import SetupError
from kvtier_tools.probes.disk import require_same, write_and_restart
from kvtier_tools.probes.driver import Rows, TierDriver, TierPlan, chain
from kvtier_tools.probes.folders import files_in, require_space
from kvtier_workers.attention.batch import Span
from kvtier_workers.attention.choice import choose_backend
from kvtier_workers.engine import hardware
from kvtier_workers.engine.copiers import as_bytes
from kvtier_workers.engine.model.loading import load_model
from kvtier_workers.engine.runner import ModelRunner

_BLOCK_SIZE = 32
_TOKENS = 1024
_STEP_TOKENS = 512
_TEXT_CHARS = 16 * _TOKENS


def measure_compression(model_folder: Path, device: torch.device, scratch: Path) -> dict[str, Any]:
    data = _real_blocks(model_folder, device, scratch / "weight-digests.json")
    blocks = chain(0, len(data))
    plan = TierPlan(data.shape[1], len(data), len(data), value_bytes=torch.bfloat16.itemsize, compression="on")
    require_space([scratch], plan.disk_bytes())
    with TierDriver([scratch], plan) as driver:
        write_and_restart(driver, blocks, data)
        require_same("the disk tier", driver.host, driver.fetch(blocks, Tier.DISK), data)
        stored_bytes = driver.stored_bytes()
    stats = [path.stat() for path in files_in([scratch])]
    return {
        "tokens": len(data) * _BLOCK_SIZE,
        "raw_bytes": data.nbytes,
        "stored_bytes": stored_bytes,
        "file_bytes": sum(stat.st_size for stat in stats),
        "allocated_bytes": sum(stat.st_blocks * 512 for stat in stats),
        "ratio": data.nbytes / stored_bytes,
    }


def _real_blocks(model_folder: Path, device: torch.device, digest_memo: Path) -> Rows:
    """The device pool after the model has read the start of Python's language reference."""
    model = load_model(model_folder, torch.bfloat16, device, _BLOCK_SIZE, digest_memo)
    text = "\n".join(topics[name] for name in sorted(topics))[:_TEXT_CHARS]
    tokens = Tokenizer.from_str(model.tokenizer_json).encode(text).ids[: min(_TOKENS, model.context_tokens)]
    if not (count := len(tokens) // _BLOCK_SIZE):
        raise SetupError(f"the model's context of {model.context_tokens} tokens is shorter than a block")
    pool = hardware.allocate_device_pool(model.layout, count, device)
    runner = ModelRunner(model, pool, choose_backend(model.layout, model.heads, device))
    for start in range(0, count * _BLOCK_SIZE, _STEP_TOKENS):
        end = min(start + _STEP_TOKENS, count * _BLOCK_SIZE)
        runner.logits(tokens[start:end], [Span(start, end, list(range(end // _BLOCK_SIZE)))], [])
    return as_bytes(pool).cpu().numpy()
