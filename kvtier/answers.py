"""What the client returns. Later releases may add fields."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from kvtier.v1 import inference_pb2 as pb

_FINISH_REASONS = {pb.FINISH_REASON_STOP: "stop", pb.FINISH_REASON_LENGTH: "length"}


@dataclass(frozen=True, kw_only=True)
class Divergence:
    """A prompt left the tenant's earlier ones among the tokens [from_token, to_token), in these messages or tools."""

    from_token: int
    to_token: int
    parts: list[str]


@dataclass(frozen=True, kw_only=True)
class CacheReport:
    """Where a prompt's tokens came from, and where the time went. docs/using/api.md describes the fields."""

    request_id: str
    worker: str
    cached_tokens: int
    by_tier: dict[str, int]
    written_tokens: int
    queue_ms: float
    load_ms: float
    prefill_ms: float
    ttft_ms: float
    miss_reason: str | None
    cache_mode: str
    rollout_group: str | None
    divergence: Divergence | None = None
    ignored_fields: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class TokenLogprobs:
    logprob: float
    top: dict[int, float]  # token id to log-probability, most likely first


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """A piece of a streamed answer. The first and the last carry `prompt_tokens` and `cache`."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs]
    finish_reason: str | None
    prompt_tokens: int | None
    cache: CacheReport | None
    thought: str = ""
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)  # in the first chunk


@dataclass(frozen=True, kw_only=True)
class Completion:
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs]
    finish_reason: str
    prompt_tokens: int
    cache: CacheReport
    thought: str = ""  # no part of `text`
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)  # for each of the prompt's tokens but the first


def read_chunk(response: pb.GenerateResponse) -> Chunk:
    return Chunk(
        text=response.text,
        token_ids=list(response.token_ids),
        logprobs=[_read_logprobs(token) for token in response.logprobs],
        finish_reason=_FINISH_REASONS.get(response.finish_reason, "other") if response.finish_reason else None,
        prompt_tokens=response.prompt_tokens or None,
        cache=_read_report(response.cache) if response.HasField("cache") else None,
        thought=response.thought,
        prompt_logprobs=[_read_logprobs(token) for token in response.prompt_logprobs],
    )


def _read_logprobs(token: pb.TokenLogprobs) -> TokenLogprobs:
    return TokenLogprobs(logprob=token.logprob, top={other.token_id: other.logprob for other in token.top})


def _read_report(report: pb.CacheReport) -> CacheReport:
    return CacheReport(
        request_id=report.request_id,
        worker=report.worker,
        cached_tokens=report.cached_tokens,
        by_tier={tier: getattr(report.by_tier, tier) for tier in ("device", "host", "disk", "peer")},
        written_tokens=report.written_tokens,
        queue_ms=report.queue_ms,
        load_ms=report.load_ms,
        prefill_ms=report.prefill_ms,
        ttft_ms=report.ttft_ms,
        miss_reason=report.miss_reason or None,
        cache_mode=report.cache_mode,
        rollout_group=report.rollout_group or None,
        divergence=_read_divergence(report.divergence) if report.HasField("divergence") else None,
        ignored_fields=list(report.ignored_fields),
    )


def _read_divergence(divergence: pb.Divergence) -> Divergence:
    return Divergence(from_token=divergence.from_token, to_token=divergence.to_token, parts=list(divergence.parts))


def join_chunks(chunks: Sequence[Chunk]) -> Completion:
    last = chunks[-1]
    assert last.finish_reason and last.prompt_tokens and last.cache, "a stream that ends well ends with these"
    return Completion(
        text="".join(chunk.text for chunk in chunks),
        token_ids=[token for chunk in chunks for token in chunk.token_ids],
        logprobs=[token for chunk in chunks for token in chunk.logprobs],
        finish_reason=last.finish_reason,
        prompt_tokens=last.prompt_tokens,
        cache=last.cache,
        thought="".join(chunk.thought for chunk in chunks),
        prompt_logprobs=[token for chunk in chunks for token in chunk.prompt_logprobs],
    )
