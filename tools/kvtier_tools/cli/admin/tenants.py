"""`tenants` and `cache`: the verbs of the tenants file."""

import enum
import hashlib
import secrets
from typing import Annotated

from typer import Argument, Option

from kvtier.core.errors import quoted
from kvtier.v1 import admin_pb2 as pb
from kvtier_tools.cli.admin.client import AdminClient
from kvtier_tools.cli.admin.exits import AdminError, Exit
from kvtier_tools.cli.admin.output import cache_switch, print_json, seconds, table
from kvtier_tools.cli.admin.receipts import SECRET_NAME, SecretName, show_receipt
from kvtier_tools.cli.admin.verbs import Yes, confirm

_EDIT_S = 900  # a removal purges
_Id = Annotated[str, Argument(metavar="ID", help="The tenant's id.")]
_Digest = Annotated[str | None, Option(help="The SHA-256 of a key of your own. Default: make a key, and print it.")]
_Force = Annotated[
    bool, Option("--force", help="Even if an earlier change is not in force yet, or routers have different files.")
]


class _Mode(enum.StrEnum):
    ON = enum.auto()
    READ_ONLY = enum.auto()
    OFF = enum.auto()


def list_tenants(client: AdminClient) -> None:
    """Show the tenants that are in force on this router."""
    response = client.call("ListTenants", pb.ListTenantsRequest())
    if client.as_json:
        print_json(response)
    else:
        print(table(["tenant", "group", "generation", "keys", "cache", "rules"], map(_row, response.tenants), left=6))


def add(
    client: AdminClient,
    tenant: _Id,
    group: Annotated[str, Option(help="Share this group's cache.")] = "",
    key_sha256: _Digest = None,
    secret_name: SecretName = SECRET_NAME,
    force: _Force = False,
) -> None:
    """Add a tenant, and print its API key."""
    request = pb.EditTenantRequest(action="ACTION_ADD", id=tenant, group=group, force=force)
    _with_key(client, request, key_sha256, secret_name)


def rotate(
    client: AdminClient,
    tenant: _Id,
    keep_old: Annotated[bool, Option("--keep-old", help="Earlier keys work until a rotation without this.")] = False,
    key_sha256: _Digest = None,
    secret_name: SecretName = SECRET_NAME,
    force: _Force = False,
    yes: Yes = False,
) -> None:
    """Give a tenant a new API key. Its cache stays."""
    confirm(f"End the present keys of {quoted(tenant)}?", yes=yes or keep_old)
    request = pb.EditTenantRequest(action="ACTION_ROTATE", id=tenant, keep_old_keys=keep_old, force=force)
    _with_key(client, request, key_sha256, secret_name)


def remove(
    client: AdminClient, tenant: _Id, secret_name: SecretName = SECRET_NAME, force: _Force = False, yes: Yes = False
) -> None:
    """Remove a tenant, and purge its blocks unless they are a group's."""
    confirm(f"Remove {quoted(tenant)} with its keys and its cache?", yes=yes)
    request = pb.EditTenantRequest(action="ACTION_REMOVE", id=tenant, force=force)
    show_receipt(client, client.call("EditTenant", request, _EDIT_S), secret_name)


def cache(
    client: AdminClient,
    mode: Annotated[_Mode | None, Argument(show_default=False, help="Default: leave it as it is.")] = None,
    percent: Annotated[float | None, Option(help="The share of traffic that uses the cache, for a rollout.")] = None,
    tenant: Annotated[str | None, Option(help="Default: the whole fleet.")] = None,
    secret_name: SecretName = SECRET_NAME,
    force: _Force = False,
) -> None:
    """The off switch: turn the cache on, off or read-only, for a tenant or for all. Blocks stay."""
    if mode is None and percent is None:
        raise AdminError(Exit.USAGE, "give on, read_only or off, or --percent; `kvtier admin status` shows the switch")
    if tenant == "":  # an unset variable in a script must not switch the whole fleet
        raise AdminError(Exit.USAGE, "--tenant is empty")
    request = pb.SwitchCacheRequest(
        tenant=tenant, mode=mode and f"CACHE_MODE_{mode.name}", percent=percent, force=force
    )
    show_receipt(client, client.call("SwitchCache", request), secret_name)


def _with_key(client: AdminClient, request: pb.EditTenantRequest, digest: str | None, secret_name: str) -> None:
    """The key never leaves this machine."""
    api_key = f"kvt-{secrets.token_hex(24)}" if digest is None else None
    request.api_key_sha256 = hashlib.sha256(api_key.encode()).hexdigest() if api_key else digest or ""
    show_receipt(client, client.call("EditTenant", request), secret_name, api_key)


def _row(tenant: pb.TenantInfo) -> list[object]:
    rules = {
        f"max age {seconds(tenant.max_age_s)}": tenant.HasField("max_age_s"),
        "memory only": tenant.memory_only,
        f"{tenant.requests_per_minute:g} a minute": tenant.HasField("requests_per_minute"),
        f"{tenant.max_concurrent} at once": tenant.HasField("max_concurrent"),
        "special tokens in chats": tenant.special_tokens_in_chats,
    }
    switch, active_rules = cache_switch(tenant.cache_mode, tenant.cache_percent), ", ".join(filter(rules.get, rules))
    return [tenant.id, tenant.group, tenant.generation, " ".join(tenant.keys), switch, active_rules]
