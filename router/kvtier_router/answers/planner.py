"""Plans an answer without holding up other requests: a new grammar is compiled in a child process, under a deadline."""

import contextlib
import functools
import time
from collections.abc import Callable

from grpc import StatusCode

from kvtier.fairness.fair_threads import FairThreads
from kvtier.runtime.killable import KillableProcess
from kvtier.runtime.refusal import Refusal, invalid
from kvtier_router.answers.plan import AnswerPlan, plan_answer
from kvtier_router.request import Request
from kvtier_router.tenancy.limits import RETRY_S
from kvtier_router.text.budget import OverBudget, within
from kvtier_router.text.grammar_checks import MEMORY_BYTES, Check, GrammarChecks, NotChecked
from kvtier_router.text.pools import THREADS, FairChildren
from kvtier_router.text.tokenizing import ModelTokenizer

_THREAD_CPU_S = 0.1
_WRITING_CPU_S = 5.0  # for writing a request's grammars
_COMPILING_S = 30.0  # for compiling them all, as each strict tool is also compiled alone

_CHECKS = GrammarChecks()
_CHILDREN = FairChildren("grammar", 4, MEMORY_BYTES)
_LONG_THREADS = FairThreads("planning", 4, per_tenant=2)  # apart from THREADS, which a tenant's short prompts need


class _OutOfTime(Exception):
    """No `Refusal`, since the plan takes each of those for a verdict on a schema."""


async def plan_fairly(tenant: str, request: Request, tokenizer: ModelTokenizer, packed: bytes) -> AnswerPlan | None:
    """A request whose grammars the tenant has sent before waits for no child."""
    if not request.output.is_constrained:
        return plan_answer(request, tokenizer, packed)
    check = functools.partial(_CHECKS.remembered, tenant)
    with contextlib.suppress(NotChecked):
        with contextlib.suppress(OverBudget):
            return await THREADS.run(
                tenant, lambda: within(_THREAD_CPU_S, plan_answer, request, tokenizer, packed, check)
            )
        return await _LONG_THREADS.run(tenant, lambda: _plan_at_length(request, tokenizer, packed, check))
    return await _CHILDREN.run(tenant, functools.partial(_plan_with_child, tenant, request, tokenizer, packed))


def plan_here(request: Request, tokenizer: ModelTokenizer, packed: bytes) -> AnswerPlan | None:
    """With the same limits, on the caller's thread."""
    return _CHILDREN.run_here(functools.partial(_plan_with_child, "", request, tokenizer, packed), bool)


def _plan_with_child(
    tenant: str,
    request: Request,
    tokenizer: ModelTokenizer,
    packed: bytes,
    process: KillableProcess,
    abandoned: Callable[[], bool],
) -> AnswerPlan | None:
    deadline = time.monotonic() + _COMPILING_S

    def check(grammar: str) -> str:
        if time.monotonic() > deadline:
            raise _OutOfTime
        return _CHECKS.check(tenant, process, abandoned, grammar)

    try:
        return _plan_at_length(request, tokenizer, packed, check)
    except _OutOfTime:
        message = f"the schemas were not all compiled within {_COMPILING_S:g} s; a retry goes on with the rest"
        raise Refusal(StatusCode.RESOURCE_EXHAUSTED, message, RETRY_S) from None


def _plan_at_length(request: Request, tokenizer: ModelTokenizer, packed: bytes, check: Check) -> AnswerPlan | None:
    try:
        return within(_WRITING_CPU_S, plan_answer, request, tokenizer, packed, check)
    except OverBudget:
        raise invalid("the schemas are too large together: their grammar takes too long to build") from None
