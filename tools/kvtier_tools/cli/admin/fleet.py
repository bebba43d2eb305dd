"""`status`, `workers` and `verify`."""

from collections.abc import Sequence
from typing import Annotated

from typer import Option

from kvtier.core.errors import one_line
from kvtier.v1 import admin_pb2 as pb
from kvtier_tools.cli.admin.client import AdminClient
from kvtier_tools.cli.admin.exits import AdminError, Exit
from kvtier_tools.cli.admin.output import TIERS, cache_switch, jsonable, percent, print_json, seconds, table

_NAMED_PEERS = 4


def status(client: AdminClient) -> None:
    """Show the routers, their version of the tenants file, and whether all is well (else exit status 3)."""
    response = client.call("Status", pb.StatusRequest())
    problems = problems_of(response)
    if client.as_json:
        print_json(jsonable(response) | {"problems": problems})
    else:
        headings = ["router", "host", "version", "tenants file", "cache", "up", "workers", "requests", "hit rate"]
        rows = list(map(_router_row, response.routers))
        if any(router.processes > 1 for router in response.routers):
            headings.append("processes")
            rows = [[*row, router.processes or ""] for row, router in zip(rows, response.routers, strict=True)]
        print(table(headings, rows, left=5), end="\n\n")
        print(worker_table(response.workers))
        _print_failing_peers(response.workers)
    if problems:
        raise AdminError(Exit.UNCONFIRMED, "; ".join(problems))


def workers(client: AdminClient) -> None:
    """Show each worker's state, queue and tiers."""
    response = client.call("Status", pb.StatusRequest())
    if client.as_json:
        print_json({"workers": jsonable(response.workers)})
        return
    print(worker_table(response.workers), end="\n\n")
    headings = ["worker", "address", "weights", "incidents", "blocks", "pinned", "prefill tokens/s"]
    print(table(headings, map(_detail_row, response.workers), left=4))
    _print_failing_peers(response.workers)


def verify(
    client: AdminClient, worker: Annotated[str, Option(help="A name or an address. Default: all.")] = ""
) -> None:
    """Compare every router's index with what the workers hold (exit status 3 if they differ)."""
    response = client.call("Verify", pb.VerifyRequest(worker=worker), 600)
    if client.as_json:
        print_json(response)
    else:
        rows = (
            [v.router, v.worker, _verdict(v), f"{v.worker_blocks:,}", f"{v.indexed_blocks:,}"]
            for v in response.verdicts
        )
        print(table(["router", "worker", "result", "held", "indexed"], rows, left=3))
    if bad := [f"{v.worker or 'all workers'} at router {v.router}" for v in response.verdicts if not v.equal]:
        raise AdminError(Exit.UNCONFIRMED, f"not verified: {', '.join(bad)}")


def problems_of(response: pb.StatusResponse) -> list[str]:
    """A draining worker is no problem, as long as another one serves."""
    problems = [f"the router {r.id} does not answer: {r.problem}" for r in response.routers if r.problem]
    routers = [router for router in response.routers if not router.problem]
    problems += [
        f"the router {r.id} keeps an older tenants file: {r.tenants_problem}" for r in routers if r.tenants_problem
    ]
    if len({router.tenants_version for router in routers}) > 1:
        problems.append("the routers have different versions of the tenants file")
    for worker in response.workers:
        name = worker.name or worker.address
        if worker.problem or worker.state not in ("serving", "draining"):
            problems.append(f"the worker {name} is {worker.state}{worker.problem and f': {worker.problem}'}")
        problems += [f"the {tier.tier} tier of {name} is failing" for tier in worker.tiers if tier.failed_share]
    if not any(worker.state == "serving" for worker in response.workers):
        problems.append("no worker is serving")
    return list(map(one_line, problems))


def worker_table(statuses: Sequence[pb.WorkerStatus]) -> str:
    rows = (
        [w.name or w.address, w.state, w.model, w.requests, f"{w.queued_tokens:,}", *(_fill(w, t) for t in TIERS[:3])]
        for w in statuses
    )
    return table(["worker", "state", "model", "requests", "queued tokens", *TIERS[:3]], rows, left=3)


def narrow_worker_table(statuses: Sequence[pb.WorkerStatus]) -> str:
    rows = (
        [w.name or w.address, w.state, w.requests, f"{w.queued_tokens:,}", *(_fill(w, t, "") for t in TIERS[:3])]
        for w in statuses
    )
    return table(["worker", "state", "requests", "queued", *TIERS[:3]], rows, left=2)


def _print_failing_peers(statuses: Sequence[pb.WorkerStatus]) -> None:
    for number, worker in enumerate(worker for worker in statuses if worker.failing_peers):
        more = len(worker.failing_peers) - _NAMED_PEERS
        peers = ", ".join(worker.failing_peers[:_NAMED_PEERS]) + (f" and {more:,} more" if more > 0 else "")
        print("" if number else "\n", one_line(f"Fetches by {worker.name} keep failing from {peers}."), sep="")


def _fill(worker: pb.WorkerStatus, name: str, capacity: str = " of {:,}") -> str:
    for tier in worker.tiers:
        if tier.tier == name and tier.capacity_blocks:
            share = tier.used_blocks / tier.capacity_blocks
            tokens = tier.capacity_blocks // (1 + worker.further_groups) * worker.block_size
            return f"{share:.0%}{capacity.format(tokens)}"
    return ""


def _router_row(router: pb.RouterStatus) -> list[object]:
    if router.problem:
        return [router.id, *[""] * 8]
    traffic = router.traffic
    cache = cache_switch(router.cache_mode, router.cache_percent)
    hit_rate = percent(sum(traffic.cached_tokens.values()), traffic.prompt_tokens)
    known = [router.id, router.host, router.version, router.tenants_version or "none", cache]
    return [*known, seconds(router.uptime_s), router.serving_workers, f"{traffic.requests:,}", hit_rate]


def _detail_row(worker: pb.WorkerStatus) -> list[object]:
    incidents = ", ".join(f"{kind} {count:,}" for kind, count in sorted(worker.incidents.items()) if count)
    speed = f"{1 / worker.speeds.prefill_token_s:,.0f}" if worker.speeds.prefill_token_s else ""
    known = [worker.name, worker.address, worker.fingerprint, worker.problem or incidents]
    return [*known, f"{worker.indexed_blocks:,}", f"{worker.pinned_blocks:,}", speed]


def _verdict(verdict: pb.Verdict) -> str:
    return verdict.problem or ("equal" if verdict.equal else "differs, and is being rebuilt")
