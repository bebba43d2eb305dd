"""`explain` and `lookup`."""

from collections.abc import Sequence
from typing import Annotated

from typer import Argument

from kvtier.core.errors import one_line
from kvtier.v1 import admin_pb2 as pb
from kvtier_tools.cli.admin import prompts
from kvtier_tools.cli.admin.client import AdminClient
from kvtier_tools.cli.admin.output import TIERS, by_tier, jsonable, paragraph, print_json, seconds, table, utc


def explain(
    client: AdminClient, request_id: Annotated[str, Argument(help="From the cache report, or x-request-id.")]
) -> None:
    """Say why a request missed, and what each worker held and would have taken."""
    answer: pb.Explanation = client.call("Explain", pb.ExplainRequest(request_id=request_id.strip()))
    report = answer.report
    if client.as_json:
        print_json({"request_id": report.request_id, "miss_reason": report.miss_reason or None} | jsonable(answer))
        return
    facts = {"request": f"{report.request_id}, at {utc(answer.routed_at_s)}", "tenant": answer.tenant}
    facts["model"] = answer.model
    if report.worker:
        tiers = by_tier(jsonable(report.by_tier))
        cached = f"{report.cached_tokens:,} of {answer.prompt_tokens:,} tokens on {report.worker}"
        parts = ", ".join(f"{n} {seconds(getattr(report, f'{n}_ms') / 1000)}" for n in ("queue", "load", "prefill"))
        facts["cached"] = f"{cached} ({tiers})" if tiers else cached
        facts["TTFT"] = f"{seconds(report.ttft_ms / 1000)} ({parts})"
        facts["reason"] = report.miss_reason or "none: a full hit"
    if report.HasField("divergence"):
        divergence = report.divergence
        facts["where"] = ", ".join([f"tokens {divergence.from_token:,} to {divergence.to_token:,}", *divergence.parts])
    print(*(f"{name:8} {one_line(fact)}" for name, fact in facts.items()), sep="\n")
    print(f"\n{paragraph(answer.summary)}")
    if answer.candidates:
        print(f"\n{_candidates(answer.candidates)}")
    if (others := answer.workers_considered - len(answer.candidates)) > 0:
        print(f"and {others:,} more workers")


@prompts.with_prompt
def lookup(client: AdminClient, options: prompts.PromptOptions) -> None:
    """Show where a prompt is cached now, and where it would go."""
    answer: pb.LookupResponse = client.call("Lookup", pb.LookupRequest(prompt=options.one()), 120)
    held = (item.match.device + item.match.host + item.match.disk for item in answer.candidates)
    cached_tokens = max(held, default=0)
    if client.as_json:
        print_json({"cached_tokens": cached_tokens} | jsonable(answer))
        return
    print(
        f"{cached_tokens:,} of {answer.prompt_tokens:,} tokens are cached in whole blocks; "
        f"at most {answer.reusable_tokens:,} can be."
    )
    print(f"\n{_candidates(answer.candidates)}")


def _candidates(candidates: Sequence[pb.Candidate]) -> str:
    unusable = ["no snapshot"] * any(item.unusable_tokens for item in candidates)
    rows = (
        [
            item.worker,
            "yes" if item.chosen else "",
            *(f"{getattr(item.match, tier):,}" for tier in TIERS),
            *(f"{item.unusable_tokens:,}" for _ in unusable),
            item.requests,
            seconds(item.predicted_ttft_ms / 1000),
            seconds(item.cost_ms / 1000),
        ]
        for item in candidates
    )
    headings = ["worker", "chosen", *TIERS[:3], "from a peer", *unusable, "requests", "predicted TTFT", "cost"]
    return table(headings, rows, left=2)
