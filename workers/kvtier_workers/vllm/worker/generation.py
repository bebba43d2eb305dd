"""A worker's requests, run by vLLM: tokens in, tokens out."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from typing import Any

from vllm.exceptions import VLLMClientError
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

from kvtier.core.errors import one_line
from kvtier.core.keys import unpack_tokens
from kvtier_workers import messages as m
from kvtier_workers.bridge.prompt_logprobs import pack_prompt_logprobs
from kvtier_workers.vllm.messages import CALLER, GRAMMAR, TICKET, Reported, Ticket
from kvtier_workers.vllm.scheduler.grammars import PLACEHOLDER
from kvtier_workers.vllm.worker.image_memory import ImagesTooLargeError
from kvtier_workers.vllm.worker.images import ExpansionDiffersError, Images

log = logging.getLogger(__name__)

_NO_PREFETCH = "vLLM fills its own pool only for a request; prefetch to the host, or warm the prompt"
_DIVERGED = (
    "vLLM cannot resume structured output or a presence or frequency penalty, and did not repeat the answer so far; "
    "send the request again"
)
_DIFFERS = "workers of this model give an image different tokens; give them all the same vLLM and transformers"


class _CannotGoOnError(Exception):
    pass


@dataclass(slots=True)
class _Running:
    request_id: str
    task: asyncio.Task[None]
    report: asyncio.Future[m.Report]
    prompt_logprobs: bytes = b""  # until the first token takes them


class Generations:
    """`answer` gets what is meant for the service, and `to_scheduler` the tickets."""

    def __init__(
        self,
        engine: Any,
        loras: dict[bytes, Any],
        to_scheduler: Callable[[Ticket | m.Cancel], None],
        answer: Callable[[m.Token | m.Aborted | m.Progress], None],
        images: Images | None = None,
    ) -> None:
        self._images = images
        self._engine = engine
        self._loras = loras
        self._to_scheduler = to_scheduler
        self._answer = answer
        self._tickets = map(str, itertools.count())  # a request's id may be used again while vLLM still has the old one
        self._running: dict[str, _Running] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def submit(self, submit: m.Submit) -> asyncio.Task[None]:
        ticket = next(self._tickets)
        self._to_scheduler(Ticket(ticket, submit.cache))
        task = self._tasks[submit.request_id] = asyncio.create_task(self._run(submit, ticket))
        self._running[ticket] = _Running(submit.request_id, task, asyncio.get_running_loop().create_future())
        task.add_done_callback(lambda _: self._forget(ticket, task))
        return task

    def cancel(self, request_id: str) -> None:
        if task := self._tasks.pop(request_id, None):
            task.cancel()

    def cancel_all(self) -> None:
        for request_id in list(self._tasks):
            self.cancel(request_id)

    def hear(self, message: Reported | m.Progress | m.Aborted) -> None:
        if isinstance(message, m.Progress):
            known = self._running.keys() & message.computed.keys()
            computed = {self._running[ticket].request_id: message.computed[ticket] for ticket in known}
            self._answer(m.Progress(computed, message.speeds))
        elif isinstance(message, m.Aborted):
            if (running := self._running.get(message.request_id)) and self._tasks.get(
                running.request_id
            ) is running.task:
                self.cancel(running.request_id)
                self._answer(m.Aborted(running.request_id, message.cause))
        elif (running := self._running.get(message.ticket)) and not running.report.done():
            running.report.set_result(message.report)

    def _forget(self, ticket: str, task: asyncio.Task[None]) -> None:
        request_id = self._running.pop(ticket).request_id
        if self._tasks.get(request_id) is task:
            del self._tasks[request_id]
        self._to_scheduler(m.Cancel(ticket))

    async def _run(self, submit: m.Submit, ticket: str) -> None:
        try:
            if submit.load_only:
                raise _CannotGoOnError(_NO_PREFETCH)
            await self._relay(submit, ticket)
            return
        except _CannotGoOnError as error:
            cause = m.SamplingError(str(error))
        except ExpansionDiffersError:
            cause = m.SamplingError(_DIFFERS)
        except ImagesTooLargeError as error:
            cause = m.SamplingError(str(error), bad_request=True)
        except (VLLMClientError, ValueError) as error:
            cause = m.SamplingError(f"vLLM refuses the request: {one_line(error)[:300]}", bad_request=True)
        except Exception as error:
            if self._engine.errored:
                return  # the worker stops, and routers take its requests elsewhere
            log.error("vLLM failed a request with %s", type(error.__cause__ or error).__name__)
            cause = m.SamplingError("vLLM failed the request; see the worker's log")
        self._answer(m.Aborted(submit.request_id, cause))

    async def _relay(self, submit: m.Submit, ticket: str) -> None:
        tokens = unpack_tokens(submit.packed_tokens)
        # A grammar and these penalties start at the first token that vLLM samples, so their answer is made again.
        counts_answer = submit.grammar or submit.sampling.presence_penalty or submit.sampling.frequency_penalty
        repeated = submit.answered_tokens if counts_answer else 0
        prompt, expected = tokens[: len(tokens) - repeated], tokens[len(tokens) - repeated :][::-1]
        first = True
        async with (
            self._engine_input(submit, prompt) as engine_input,
            contextlib.aclosing(self._tokens(submit, ticket, prompt, engine_input, repeated)) as stream,
        ):
            async for sampled, finish_reason in stream:
                if expected:
                    if expected.pop() != sampled.token_id or finish_reason:
                        raise _CannotGoOnError(_DIVERGED)
                    continue
                report, scores = None, b""
                if first:
                    running = self._running[ticket]
                    report, scores, running.prompt_logprobs = await running.report, running.prompt_logprobs, b""
                    report.prefill_s = time.monotonic() - submit.cache.arrived_at - report.queue_s - report.load_s
                first = False
                self._answer(m.Token(submit.request_id, sampled, finish_reason, report, scores))

    def _engine_input(self, submit: m.Submit, prompt: list[int]) -> contextlib.AbstractAsyncContextManager[Any]:
        if submit.images and self._images:
            return self._images.engine_input(submit, prompt)
        return contextlib.nullcontext(tokens_input(prompt, cache_salt=submit.cache.root.hex()))

    async def _tokens(
        self, submit: m.Submit, ticket: str, prompt: list[int], engine_input: Any, repeated: int
    ) -> AsyncGenerator[tuple[m.SampledToken, str | None], None]:
        room = self._engine.model_config.max_model_len - len(prompt)
        outputs = self._engine.generate(
            engine_input,
            _sampling(submit, ticket, repeated, room),
            ticket,
            lora_request=self._loras.get(submit.adapter_digest),
        )
        async with contextlib.aclosing(outputs):
            async for output in outputs:
                (answer,) = output.outputs
                if answer.finish_reason and not (answer.finish_reason in ("stop", "length") and answer.token_ids):
                    raise _CannotGoOnError(f"vLLM ended the request with {answer.finish_reason}")
                if submit.sampling.prompt_logprobs and output.prompt_logprobs:
                    scored = zip(prompt[1:], output.prompt_logprobs[1:], strict=True)
                    ranked = (_sampled(token_id, each, submit.sampling.logprobs) for token_id, each in scored)
                    packed = pack_prompt_logprobs((each.logprob or 0.0, each.top) for each in ranked)
                    self._running[ticket].prompt_logprobs = packed
                for index, token_id in enumerate(answer.token_ids):
                    sampled = _sampled(token_id, answer.logprobs and answer.logprobs[index], submit.sampling.logprobs)
                    yield sampled, answer.finish_reason if index == len(answer.token_ids) - 1 else None


def _sampling(submit: m.Submit, ticket: str, repeated: int, room: int) -> Any:
    sampling = submit.sampling
    in_prompt = submit.answered_tokens - repeated  # of the answer's tokens
    seed = sampling.seed + in_prompt  # an answer that goes on must not draw the same numbers
    max_tokens = max(1, min(sampling.max_tokens + repeated, room))
    temperature = sampling.temperature if sampling.top_p else 0.0  # vLLM takes no top_p of 0
    return SamplingParams(
        max_tokens=max_tokens,
        min_tokens=min(max(sampling.min_tokens - in_prompt, 0), max_tokens),
        temperature=temperature,
        top_p=sampling.top_p or 1.0,
        min_p=sampling.min_p,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        repetition_penalty=sampling.repetition_penalty,
        logit_bias=dict(sampling.logit_bias) or None,
        stop_token_ids=list(sampling.stop_token_ids),
        top_k=sampling.top_k,
        seed=seed % 2**63 if temperature else None,
        ignore_eos=sampling.ignore_eos,
        logprobs=sampling.logprobs,
        prompt_logprobs=sampling.logprobs if sampling.prompt_logprobs else None,
        structured_outputs=StructuredOutputsParams(grammar=PLACEHOLDER) if submit.grammar else None,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
        extra_args={"kv_transfer_params": {TICKET: ticket}, CALLER: submit.cache.caller, GRAMMAR: submit.grammar},
    )


def _sampled(token_id: int, logprobs: Any, count: int | None) -> m.SampledToken:
    if not logprobs:
        return m.SampledToken(token_id)
    ranked = sorted(((token, item.logprob) for token, item in logprobs.items()), key=lambda pair: -pair[1])
    return m.SampledToken(token_id, logprobs[token_id].logprob, ranked[:count])
