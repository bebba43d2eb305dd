"""`Sampling` to and from the `SamplingOptions` that a client's request and a router's both carry."""

from msgspec.structs import replace

from kvtier.core.sampling import Sampling
from kvtier.v1.inference_pb2 import SamplingOptions


def with_options(sampling: Sampling, options: SamplingOptions) -> Sampling:
    if not options.ByteSize():
        return sampling
    return replace(
        sampling,
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        repetition_penalty=options.repetition_penalty if options.HasField("repetition_penalty") else 1.0,
        min_p=options.min_p,
        min_tokens=options.min_tokens,
        logit_bias=tuple(sorted(options.logit_bias.items())),
        stop_token_ids=tuple(options.stop_token_ids),
    )


def options_of(sampling: Sampling) -> SamplingOptions | None:
    """None if all are off. Check the values first, since the wire holds only 32-bit token ids."""
    if not sampling.has_options:
        return None
    return SamplingOptions(
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        repetition_penalty=sampling.repetition_penalty,
        min_p=sampling.min_p,
        min_tokens=sampling.min_tokens,
        logit_bias=dict(sampling.logit_bias),
        stop_token_ids=sampling.stop_token_ids,
    )
