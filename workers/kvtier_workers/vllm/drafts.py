"""Speculative decoding. A draft's layers have pages beside the model's, so they are stored and loaded with them.

EAGLE and MTP compute their KV at a position from the token after it. So a block's key covers that token too.
"""

from typing import Any

_WITHOUT_KV = ("ngram", "ngram_gpu", "suffix", "medusa")
_READING_AHEAD = ("eagle", "eagle3", "mtp")
METHODS = (*_READING_AHEAD, "draft_model", *_WITHOUT_KV)


def draft_with_kv(config: Any) -> Any | None:
    """vLLM's speculative config, if its method has layers with KV."""
    draft = config.speculative_config
    return draft if draft and draft.method not in _WITHOUT_KV else None


def lookahead_tokens(config: Any) -> int:
    """How many tokens after a block shape its KV."""
    if not (draft := draft_with_kv(config)) or draft.method not in _READING_AHEAD:
        return 0
    # vLLM 0.32's own hashes have no lookahead. It recomputes the last block of a hit instead.
    return int(getattr(config, "num_hash_lookahead_tokens", config.num_prefill_lookahead_tokens))
