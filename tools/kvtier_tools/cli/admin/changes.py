"""`pin`, `unpin`, `purge`, `drain` and `undrain`."""

import re
from typing import Annotated

from typer import Argument, Option

from kvtier.core.errors import quoted
from kvtier.v1 import admin_pb2 as pb
from kvtier_tools.cli.admin import prompts
from kvtier_tools.cli.admin.client import AdminClient
from kvtier_tools.cli.admin.exits import AdminError, Exit
from kvtier_tools.cli.admin.receipts import SECRET_NAME, SecretName, show_receipt
from kvtier_tools.cli.admin.verbs import Yes, confirm

_UNITS_S = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}
_Worker = Annotated[str, Argument(help="A name or an address, as `kvtier admin workers` shows them.")]


@prompts.with_prompt
def pin(
    client: AdminClient,
    options: prompts.PromptOptions,
    ttl: Annotated[str, Option("--ttl", "--for", metavar="TIME", help="Like 90s, 30m, 12h or 7d; at most 30d.")] = "1h",
) -> None:
    """Keep a prompt cached for a time. It is computed first if no worker holds it."""
    request = pb.PinRequest(ttl_s=_duration_s("--ttl", ttl), prompt=options.one())
    show_receipt(client, client.call("Pin", request, prompts.PREFILL_S))


@prompts.with_prompt
def unpin(
    client: AdminClient,
    options: prompts.PromptOptions,
    every: Annotated[bool, Option("--all", help="All of the tenant's pins.")] = False,
) -> None:
    """End a prompt's pin. Its blocks stay until their room is needed."""
    if every == options.given:
        raise AdminError(Exit.USAGE, "give either a prompt or --all")
    request = pb.UnpinRequest(tenant=options.tenant) if every else pb.UnpinRequest(prompt=options.one())
    show_receipt(client, client.call("Unpin", request, 120))


@prompts.with_prompt
def purge(
    client: AdminClient,
    options: prompts.PromptOptions,
    from_token: Annotated[
        int, Option(min=0, max=2**32 - 1, help="With a prompt: spare the blocks before this token.")
    ] = 0,
    everything: Annotated[bool, Option("--all", help="Every block of every tenant.")] = False,
    secret_name: SecretName = SECRET_NAME,
    yes: Yes = False,
) -> None:
    """Drop blocks from every tier of every worker: a tenant's, those of a prompt, or all.

    A prompt's blocks go with all that follow them, so also other prompts that start with the same block.
    """
    if everything == bool(options.given or options.tenant):
        raise AdminError(Exit.USAGE, "give --tenant, or a prompt (with its --tenant), or else --all")
    if not options.given and (from_token or options.cache_salt or options.model or options.chat):
        raise AdminError(Exit.USAGE, "--from-token, --cache-salt, --model and --chat narrow only the purge of a prompt")
    if options.given:
        request = pb.PurgeRequest(prefix=options.one(), from_token=from_token)
        what = "this prompt's blocks, and all that follow them in any prompt"
    elif everything:
        request, what = pb.PurgeRequest(all=True), "every block of every tenant"
    else:
        request, what = pb.PurgeRequest(tenant=options.tenant), f"the whole cache of {quoted(options.tenant)}"
    confirm(f"Purge {what}, through {client.router}?", yes=yes)
    show_receipt(client, client.call("Purge", request, 900), secret_name)


def drain(
    client: AdminClient,
    worker: _Worker,
    wait: Annotated[str, Option(metavar="TIME", help="For its requests to end, and its handover.")] = "60s",
) -> None:
    """Send a worker no new requests, and have it hand its best blocks to its peers. It stays up."""
    wait_s = _duration_s("--wait", wait)
    show_receipt(client, client.call("Drain", pb.DrainRequest(worker=worker, wait_s=wait_s), wait_s + 30))


def undrain(client: AdminClient, worker: _Worker) -> None:
    """Put a drained worker back into service."""
    show_receipt(client, client.call("Drain", pb.DrainRequest(worker=worker, undrain=True)))


def _duration_s(flag: str, text: str) -> float:
    match = re.fullmatch(r"(\d{1,8}(?:\.\d{1,9})?) ?([a-z]*)", text.strip().lower(), re.ASCII)
    if not match or match[2] not in _UNITS_S or (value_s := float(match[1]) * _UNITS_S[match[2]]) > 30 * _UNITS_S["d"]:
        raise AdminError(Exit.USAGE, f"{flag} {quoted(text)} is not a time like 90s, 30m, 12h or 7d, up to 30d")
    return value_s
