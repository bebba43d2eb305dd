"""What each verb does to the text of the tenants file."""

import secrets

from grpc import StatusCode

from kvtier.core.errors import quoted
from kvtier.core.modes import CacheMode
from kvtier.runtime.refusal import Refusal
from kvtier_router.admin.tenants.yaml_text import YamlText
from kvtier_router.tenancy.tenants import unknown_tenant
from kvtier_router.tenancy.tenants_file import MAX_RETIRED, TenantEntry, TenantsFile


def add(file: TenantsFile, text: YamlText, *, name: str, digest: str, group: str) -> None:
    if any(entry.id == name for entry in file.tenants):
        raise Refusal(StatusCode.ALREADY_EXISTS, f"the tenant {quoted(name)} exists; rotate its key, or remove it")
    if group and all(entry.id != group for entry in file.groups):
        raise Refusal(StatusCode.NOT_FOUND, f"the group {quoted(group)} is unknown; list it under `groups` first")
    cache = {"group": group} if group else {"generation": _new_generation()}
    text.append(("tenants",), {"id": name, "api_key_sha256": [digest], **cache})


def rotate(file: TenantsFile, text: YamlText, *, name: str, digest: str, keep_old: bool) -> None:
    index, entry = _find(file, name)
    old, path = entry.api_key_sha256, ("tenants", index, "api_key_sha256")
    if keep_old and digest in old:
        return
    if isinstance(text.document.data["tenants"][index]["api_key_sha256"], str):
        text.set(("tenants", index), "api_key_sha256", [*old, digest] if keep_old else [digest])
        return
    text.append(path, digest)
    for _ in () if keep_old else old:
        text.remove(path, 0)


def remove(file: TenantsFile, text: YamlText, *, name: str) -> None:
    index, entry = _find(file, name)
    if len(file.tenants) == 1:
        message = f"{quoted(name)} is the last tenant, and the file must list one; add another first"
        raise Refusal(StatusCode.FAILED_PRECONDITION, message)
    text.remove(("tenants",), index)
    if not entry.group:
        _retire(file, text, entry)


def renew(file: TenantsFile, text: YamlText, *, name: str) -> None:
    """Give the tenant, or its group, a new generation."""
    index, entry = _find(file, name)
    path = ("groups", [group.id for group in file.groups].index(entry.group)) if entry.group else ("tenants", index)
    text.set(path, "generation", _new_generation())
    _retire(file, text, entry)


def switch(file: TenantsFile, text: YamlText, *, name: str, mode: CacheMode | None, percent: float | None) -> None:
    path = ("tenants", _find(file, name)[0]) if name else ()
    if mode:
        text.set(path, "cache_mode", str(mode))
    if percent is not None:
        text.set(path, "cache_percent", int(percent) if percent.is_integer() else percent)


def entry_of(file: TenantsFile, name: str) -> TenantEntry:
    return _find(file, name)[1]


def _find(file: TenantsFile, name: str) -> tuple[int, TenantEntry]:
    for index, entry in enumerate(file.tenants):
        if entry.id == name:
            return index, entry
    raise unknown_tenant(name, [entry.id for entry in file.tenants])


def _retire(file: TenantsFile, text: YamlText, entry: TenantEntry) -> None:
    record = {"owner": entry.owner}
    if generation := file.rules_of(entry).generation:
        record["generation"] = generation
    if "retired" not in text.document.data:
        text.set((), "retired", [record])
        return
    text.append(("retired",), record)
    if len(file.retired) == MAX_RETIRED:
        text.remove(("retired",), 0)


def _new_generation() -> str:
    return f"g{secrets.token_hex(8)}"  # the letter keeps other tools from reading it as a number
