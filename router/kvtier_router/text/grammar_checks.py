"""Compiles a grammar before a worker gets it. llguidance cannot be interrupted, so a child process does that."""

import hashlib
import re
from collections.abc import Callable

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from kvtier.core.errors import one_line
from kvtier.core.units import MIB
from kvtier.fairness.tenant_cache import CachePartition, TenantCache
from kvtier.runtime.killable import Abandoned, KillableProcess, OverLimit

MEMORY_BYTES = 192 * MIB
_CPU_S = 2.0
_LIMITS = LLParserLimits(verbose_errors=False)
_TOKENS_UNCHECKED = "no tokenizer"  # how the warning starts that a grammar's token ids were not looked up
_TOKEN_ID = re.compile(r"<\[\d+\]>")
_BYTE_CONTROL_TOKEN = "<[256]>"
_ADVICE = "simplify its `multipleOf`, `pattern` and `allOf`, or make it smaller"

Check = Callable[[str], str]  # why a grammar cannot be enforced, or nothing


class NotChecked(Exception):
    """No verdict on the grammar is remembered."""


def validate(grammar: str) -> str:
    """In this process, with no limit on time. It does not find a grammar that is slow only in use."""
    _, problems = LLMatcher.validate_grammar_with_warnings(grammar, limits=_LIMITS)
    # A warning, too, means that something would go unenforced.
    problem = next((problem for problem in problems if not problem.startswith(_TOKENS_UNCHECKED)), "")
    return one_line(problem).partition(" Enable 'coerce_one_of'")[0][:300]


def try_out(grammar: str) -> str:
    """Also takes a worker's first steps, for their cost alone: the vocabulary here is not the model's."""
    if not (problem := validate(grammar)):
        grammar = _TOKEN_ID.sub(_BYTE_CONTROL_TOKEN, grammar)
        LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=_LIMITS).compute_bitmask()
    return problem


class GrammarChecks:
    """Remembers its verdicts for each tenant, by a digest. It keeps none that quotes a schema."""

    def __init__(self) -> None:
        self._verdicts: TenantCache[str] = TenantCache(16 * MIB)

    def remembered(self, tenant: str, grammar: str) -> str:
        (verdict,) = self._verdicts.get(_partition(tenant), [_digest(grammar)])
        if verdict is None:
            raise NotChecked
        return verdict

    def check(self, tenant: str, process: KillableProcess, abandoned: Callable[[], bool], grammar: str) -> str:
        if abandoned():
            raise Abandoned
        try:
            return self.remembered(tenant, grammar)
        except NotChecked:
            pass
        try:
            if verdict := process.call(try_out, grammar, cpu_s=_CPU_S, abandoned=abandoned):
                return verdict
        except OverLimit as limit:
            verdict = f"compiling it {limit}; {_ADVICE}"
        self._verdicts.put(_partition(tenant), [(_digest(grammar), verdict)])
        return verdict


def _partition(tenant: str) -> CachePartition:
    return CachePartition(b"grammars", tenant)


def _digest(grammar: str) -> str:
    return hashlib.sha256(grammar.encode()).hexdigest()
