"""The layers of the rig's model: what each tells vLLM, and what it writes to its pages and expects to find there."""

from dataclasses import dataclass

import torch
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers

BLOCK = 16
_HAS_A_SPEC_FOR_EACH_KIND = hasattr(specs, "FullAttentionSpec")  # vLLM 0.32; later ones name a layer's manager


@dataclass(frozen=True)
class Attention:
    window: int = 0
    chunk: int = 0
    block: int = BLOCK
    head_size: int = 8
    compression: int = 1  # tokens for one entry, as in sparse attention

    def describe(self, config):
        fp8 = config.cache_config.cache_dtype.startswith("fp8")
        shape = {"block_size": self.block, "num_kv_heads": 2, "head_size": self.head_size}
        shape |= {"dtype": torch.uint8 if fp8 else torch.float32, "tokens_per_state": self.compression}
        if self.window:
            kind, more = "SlidingWindow", {"sliding_window": self.window}
        elif self.chunk:
            kind, more = "ChunkedLocalAttention", {"attention_chunk_size": self.chunk}
        else:
            kind, more = "FullAttention", {}
        if _HAS_A_SPEC_FOR_EACH_KIND:
            return getattr(specs, f"{kind}Spec")(**shape, **more)
        return getattr(managers, f"{kind}Manager").layer_config(specs.AttentionSpec(**shape), **more)

    def compute(self, cache, slots, block, seeds, start):
        """Check the KV that the tokens from `start` attend to, and write theirs. `seeds` has a row for each token."""
        first = max(start - self.window + 1, 0) if self.window else start - start % self.chunk if self.chunk else 0
        step = self.compression
        positions = torch.arange(first // step, len(seeds) // step) * step + step - 1
        blocks, offsets = torch.tensor(slots)[positions // block], positions % block // step
        heads = torch.arange(cache.shape[1], dtype=torch.uint8)[:, None]
        wanted, old = seeds[positions, None].repeat(1, 1, cache.shape[3] // 16) + heads, positions < start
        assert blocks.all(), "the context has a null block"
        assert torch.equal(cache[blocks[old], :, offsets[old]], wanted[old]), "the context has wrong KV"
        cache[blocks[~old], :, offsets[~old]] = wanted[~old]


@dataclass(frozen=True)
class Recurrent:
    """With `checkpoints`, it can give its state from inside a chunk. Its page is smaller than attention's."""

    block: int = BLOCK
    checkpoints: bool = False

    def describe(self, config):
        shape = {"block_size": self.block, "shapes": ((48,), (16, 16)), "dtypes": (torch.float32, torch.float32)}
        if _HAS_A_SPEC_FOR_EACH_KIND:
            config.cache_config.mamba_cache_mode = "align"  # as a real model's config class does
            return specs.MambaSpec(**shape, mamba_cache_mode="align", page_size_padded=BLOCK * 128)
        more = {"num_prefill_checkpoint_blocks": 1, "prefill_checkpoint_alignment": 1} if self.checkpoints else {}
        more["num_speculative_blocks"] = config.num_speculative_tokens
        spec = specs.MambaSpec(**shape, page_size_padded=BLOCK * 128)
        return managers.MambaManager.layer_config(spec, enable_prefix_caching=True, **more)

    def compute(self, cache, slots, block, seeds, start):
        if start:
            assert slots[(start - 1) // block], "the state is in a null block"
            found = cache[slots[(start - 1) // block]].flatten()
            assert torch.equal(found, seeds[start - 1].repeat(len(found) // 16)), "the state is wrong"
        self.write(cache, slots[(len(seeds) - 1) // block], seeds[-1])

    @staticmethod
    def write(cache, slot, seed):
        cache[slot] = seed.repeat(cache.shape[-1] // 16)


@dataclass(frozen=True)
class Ring:
    """A request's scratch, which vLLM does not cache."""

    def describe(self, config):
        shape = {"block_size": BLOCK, "num_kv_heads": 2, "head_size": 8, "dtype": torch.float32}
        if _HAS_A_SPEC_FOR_EACH_KIND:
            return specs.CircularBufferSpec(**shape)
        return managers.CircularBufferManager.layer_config(specs.AttentionSpec(**shape))

    def compute(self, cache, slots, block, seeds, start):
        cache[slots[0]] = 0xEE


FULL = Attention()
PLAIN = [FULL] * 3
HYBRIDS = {
    "window": [Attention(window=24), Attention(window=24), FULL],
    "recurrent": [Recurrent(), Recurrent(), Recurrent(), FULL],
    "sparse": [FULL, Attention(head_size=4, compression=4), Attention(window=9), Ring()],
    "block sizes": [FULL, Attention(window=22, block=4, head_size=32), Attention(window=7, block=8, head_size=16)],
    "all kinds": [Recurrent(), Attention(window=33), FULL, Attention(block=8, head_size=16)],
    "chunks": [Attention(chunk=3 * BLOCK), FULL],
    "only windows": [Attention(window=24)] * 2,
}


def ranks_of(kind):
    """Where a block's layers lie together, vLLM packs pages of different sizes, as for DeepSeek's sparse attention."""
    return {"layers": HYBRIDS[kind], "layout": "BLNHC" if kind == "sparse" else "LBNHC"}
