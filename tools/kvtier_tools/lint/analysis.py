"""A log to its report.

first pass     a sample ──▶ search: fixes to try ──▶ trial: those that gain
second pass    every request is played as it is, and with those fixes, and gets the router's verdict
"""

import itertools
from dataclasses import dataclass, field
from typing import IO

from kvtier.core.errors import SetupError, one_line
from kvtier.core.units import format_bytes
from kvtier_tools.layer_mix import ALL_FULL
from kvtier_tools.lint.findings import Totals, rank_findings
from kvtier_tools.lint.fixes import MARKS, fixed
from kvtier_tools.lint.log.prompts import Prompt, Unusable, read_prompts
from kvtier_tools.lint.log.records import Skipped
from kvtier_tools.lint.log.sample import LogSample
from kvtier_tools.lint.model import Model, Rendered
from kvtier_tools.lint.prefixes import GENERATION_BYTES, Prefixes
from kvtier_tools.lint.replay import Usage, play, usage
from kvtier_tools.lint.report import Report
from kvtier_tools.lint.search import find_candidates
from kvtier_tools.lint.sections import to_content, to_sections
from kvtier_tools.lint.snapshots import MAX_POINTS, Snapshots
from kvtier_tools.lint.trial import Trial
from kvtier_tools.lint.verdicts import MAX_LISTED, Verdicts

MAX_LISTED_SKIPS = 20


@dataclass(slots=True)
class _FirstPass:
    sample: LogSample = field(default_factory=LogSample)
    requests: int = 0
    skipped_count: int = 0
    skipped: list[Skipped] = field(default_factory=list)


def analyse(file: IO[bytes], model: Model, block_size: int | None = None) -> Report:
    block_size = block_size or model.usual_block_size()
    seen = _read_first_pass(file)
    sample = seen.sample.prompts()
    sections = [to_sections(prompt.content) for prompt in sample]
    candidates = find_candidates([(prompt.cache, each) for prompt, each in zip(sample, sections, strict=True)])
    trial = Trial(sample, sections, seen.requests, model, block_size)
    trial.select(candidates)
    verdicts = Verdicts()
    totals = _replay(file, seen, trial, model, block_size, verdicts)
    findings = rank_findings(trial, candidates, sample, totals)
    notes = {
        f"Only the {MAX_LISTED} commonest of the ignored fields are listed.": verdicts.has_unlisted_fields,
        "The chat template refuses some chats as lint fixed them. They are counted as ChatML, so the hit rate with "
        "the findings fixed is rough.": totals.fixes_refused and findings,
        f"Faults were sought in {len(sample):,} requests from all over the log. Both hit rates are of the whole log; "
        "each finding's share is scaled up.": len(sample) < seen.requests,
        "The tokens of text that seldom recurs are estimated from a sample of it.": model.counter.sampled,
        f"A prefix counts as lost after {format_bytes(GENERATION_BYTES)} or more of other text.": totals.forgot,
        f"A snapshot or window counts as lost once there are {MAX_POINTS:,}.": totals.forgot_points,
        f"The search stopped at {len(MARKS)} places. Fix these, and run again.": len(candidates) == len(MARKS),
    }
    return Report(
        tokenizer=model.name,
        estimated=model.name is None,
        block_size=block_size,
        requests=seen.requests,
        prompt_tokens=totals.tokens,
        cached_tokens=totals.cached_tokens,
        no_snapshot_tokens=totals.no_snapshot_tokens,
        hit_rate=totals.cached_tokens / totals.tokens,
        hit_rate_to_the_token=(totals.cached_tokens + totals.partial_tokens) / totals.tokens,
        hit_rate_fixed=(totals.cached_tokens + (totals.regained_tokens if findings else 0)) / totals.tokens,
        findings=findings,
        refused_count=verdicts.refused_count,
        refused=verdicts.refused(),
        ignored_fields=verdicts.ignored(),
        substitutes=verdicts.substitutes(),
        skipped_count=seen.skipped_count,
        skipped=seen.skipped,
        notes=[*model.notes, *(note for note, applies in notes.items() if applies)],
    )


def _read_first_pass(file: IO[bytes]) -> _FirstPass:
    seen = _FirstPass()
    for item in read_prompts(file):
        if isinstance(item, Prompt):
            seen.sample.add(item)
            seen.requests += 1
        else:
            seen.skipped_count += 1
            if len(seen.skipped) < MAX_LISTED_SKIPS:
                seen.skipped.append(Skipped(item.line, one_line(item.reason)))
    if seen.requests:
        return seen
    if not seen.skipped:
        raise SetupError("the log is empty; it needs one JSON request body on each line")
    first = seen.skipped[0]
    raise SetupError(f"the log has no usable request, of {seen.skipped_count:,}. Line {first.line}: {first.reason}")


def _replay(
    file: IO[bytes], seen: _FirstPass, trial: Trial, model: Model, block_size: int, verdicts: Verdicts
) -> Totals:
    """A log that is still being written is read only as far as the first time."""
    totals, as_it_is, with_fixes = Totals(), Prefixes(), Prefixes()
    mix = model.layers.mix if model.layers else ALL_FULL
    kept, kept_with_fixes = (None if mix.resumes_anywhere else Snapshots(model, mix, block_size) for _ in range(2))
    for prompt in itertools.islice(read_prompts(file), seen.requests + seen.skipped_count):
        if isinstance(prompt, Unusable):
            verdicts.refuse(prompt.line, prompt.reason)
        if not isinstance(prompt, Prompt):
            continue
        rendered = model.render(prompt.content)
        match = play(as_it_is, prompt, rendered.data)
        now = usage(model, block_size, prompt, rendered.data, match, kept)
        _judge(prompt, rendered, now, model, verdicts)
        totals.tokens += now.tokens
        totals.cached_tokens += now.cached_tokens
        totals.no_snapshot_tokens += now.no_snapshot_tokens
        totals.partial_tokens += now.partial_tokens
        if not trial.fixes:
            continue
        sections = fixed(to_sections(prompt.content), trial.fixes, trial.off)
        mended = model.render(to_content(sections, prompt.content))
        totals.fixes_refused |= mended.substitute != rendered.substitute
        gain_bytes = (fixed_match := play(with_fixes, prompt, mended.data)).gain_over(match)
        if gain_bytes or kept:  # a prompt that gains nothing still keeps snapshots for others
            totals.gaining_requests += gain_bytes > 0
            then = usage(model, block_size, prompt, mended.data, fixed_match, kept_with_fixes)
            # Respelling shortens a prompt, which a client's own fix need not do. So compare what is left to compute.
            totals.regained_tokens += now.tokens - now.cached_tokens - min(now.tokens, then.tokens - then.cached_tokens)
    if not totals.tokens:
        raise SetupError("the log was emptied while it was read; lint a copy of it")
    totals.forgot, totals.forgot_points = as_it_is.forgot, bool(kept and kept.forgot)
    return totals


def _judge(prompt: Prompt, rendered: Rendered, used: Usage, model: Model, verdicts: Verdicts) -> None:
    if rendered.substitute:
        verdicts.substitute(prompt.line, rendered.substitute)
    if prompt.had_images:
        verdicts.substitute(prompt.line, "image_as_text")
    if prompt.adapted:  # what is left of it says nothing about the body that was sent
        verdicts.substitute(prompt.line, "adapted_body")
        verdicts.refuse(prompt.line, prompt.refusal)
        return
    verdict = model.verdict(prompt.request, rendered, used.tokens)
    if reason := prompt.refusal or used.refusal or verdict.refusal:
        verdicts.refuse(prompt.line, reason)
    for name in verdict.ignored_fields:
        verdicts.ignore(prompt.line, name)
