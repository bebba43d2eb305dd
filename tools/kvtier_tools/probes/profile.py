"""What a machine costs for one model, and from which prefix length a load beats computing. No torch, no clock."""

from dataclasses import dataclass

from kvtier.core.costs import Speeds
from kvtier_tools.layer_mix import ALL_FULL, LayerMix


@dataclass(frozen=True)
class Compute:
    """Estimates. The `raw` ones are what plain matrix products need for the model's weights."""

    sampled_layers: int
    prefill_token_s: float
    attention_pair_s: float
    decode_step_s: float
    decode_pair_s: float  # what each token of context adds to a decode step
    raw_prefill_token_s: float
    raw_decode_step_s: float

    def prefill_s(self, tokens: int) -> float:
        return Speeds(self.prefill_token_s, self.attention_pair_s).prefill_s(0, tokens)


@dataclass(frozen=True)
class TierSpeeds:
    """From a tier to the one above it. The `raw` speeds are those of a plain copy or a plain file."""

    latency_s: float  # for one block alone
    read_bytes_per_s: float
    raw_read_bytes_per_s: float
    write_bytes_per_s: float
    raw_write_bytes_per_s: float


def load_s(links: list[TierSpeeds], size_bytes: int) -> float:
    """A load is pipelined, so it pays every link's latency and runs at the speed of the slowest."""
    return sum(link.latency_s for link in links) + size_bytes / min(link.read_bytes_per_s for link in links)


def pays_from_tokens(
    compute: Compute,
    links: list[TierSpeeds],
    token_bytes: int,
    block_size: int,
    context_tokens: int,
    mix: LayerMix = ALL_FULL,
) -> int | None:
    """The shortest prefix that loads faster than it computes. Every longer one does too, as its tokens cost more."""
    for tokens in range(block_size, context_tokens, block_size):
        if load_s(links, round(tokens * token_bytes * mix.hit_share(tokens))) < compute.prefill_s(tokens):
            return tokens
    return None
