"""A prompt's log-probabilities on their way from an engine to the service."""

from collections.abc import Iterable

from kvtier.v1.worker_pb2 import WorkerGenerateResponse


def pack_prompt_logprobs(tokens: Iterable[tuple[float, Iterable[tuple[int, float]]]]) -> bytes:
    """Each token's log-probability and alternatives, as a serialized response. Such parts can be concatenated.

    So an engine converts a long prompt step by step, and the service, which all requests share, only copies.
    """
    response = WorkerGenerateResponse()
    for logprob, top in tokens:
        add = response.prompt_logprobs.add(logprob=logprob).top.add
        for token_id, alternative in top:
            add(token_id=token_id, logprob=alternative)
    return response.SerializeToString()
