"""Loads a router's tenants, tokens and audit log, so that a bad one stops it before anything starts."""

import os
from dataclasses import dataclass
from pathlib import Path

from kvtier.core.errors import SetupError
from kvtier.core.purge_log import PurgeNews
from kvtier.runtime.addresses import is_loopback
from kvtier.runtime.datadir import read_secret, secret_file
from kvtier_router.admin.audit import AuditLog
from kvtier_router.admin.purge_file import PURGES_FILE, read_purges
from kvtier_router.admin.tokens import AdminTokens, Role
from kvtier_router.settings import RouterSettings
from kvtier_router.tenancy.switch import CacheSwitch
from kvtier_router.tenancy.tenants import Tenants


@dataclass(frozen=True, slots=True, repr=False)
class Access:
    """Who may call a router, what it shows to its workers, and where changes are recorded."""

    tenants: Tenants
    worker_token: str
    admin_tokens: AdminTokens
    audit: AuditLog
    data_dir: Path
    purges: PurgeNews  # as found in that folder
    warnings: list[str]  # what is missing because the data folder is not writable


def load_access(settings: RouterSettings, ip: str) -> Access:
    if not (settings.tenants or settings.allow_open_access or is_loopback(ip)):
        raise SetupError(
            f"--bind {ip} would serve anyone who can reach it; give --tenants FILE, or --allow-open-access if intended"
        )
    secret = read_secret(settings.salt_secret_file or secret_file(settings.data_dir, "salt-secret"))
    tenants = Tenants(settings.tenants, secret.encode(), CacheSwitch(settings.cache_mode, settings.cache_percent))
    worker_token = read_secret(settings.worker_token_path())
    warnings: list[str] = []
    others = {"the worker token": worker_token, "the salt secret": secret}
    tokens = AdminTokens(_token_paths(settings, warnings), others, tenants)
    audit, purges = _audit_log(settings, warnings), read_purges(settings.data_dir / PURGES_FILE)
    return Access(tenants, worker_token, tokens, audit, settings.data_dir, purges, warnings)


def _token_paths(settings: RouterSettings, warnings: list[str]) -> dict[Role, Path]:
    paths = {}
    for role, given, name in (
        (Role.ADMIN, settings.admin_token_file, "admin-token"),
        (Role.READ_ONLY, settings.admin_read_token_file, "admin-read-token"),
    ):
        try:
            paths[role] = given or secret_file(settings.data_dir, name)
        except SetupError:
            warnings.append(f"there is no {role} token: the data folder is not writable, and --{name}-file not given")
    return paths


def _audit_log(settings: RouterSettings, warnings: list[str]) -> AuditLog:
    path = settings.audit_log or settings.data_dir / "audit.log"
    try:
        if not settings.audit_log:
            settings.data_dir.mkdir(parents=True, exist_ok=True, mode=0o700)
        return AuditLog(path)
    except OSError as error:
        if settings.audit_log or (os.access(settings.data_dir, os.W_OK) and os.path.lexists(path)):
            raise SetupError(f"cannot write to the audit log {path}: {error.strerror}; see --audit-log") from None
    warnings.append("changes are audited only in this log: the data folder is not writable, and --audit-log not given")
    return AuditLog(None)
