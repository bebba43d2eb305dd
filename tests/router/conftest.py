import contextlib

import pytest

from tests.router.admin_rig import Rig


@pytest.fixture
async def admin_rig(tmp_path, monkeypatch):
    for name in ("tenancy.tenants", "admin.tokens"):
        monkeypatch.setattr(f"kvtier_router.{name}.RELOAD_EVERY_S", 0.05)
    monkeypatch.setattr("kvtier_workers.service.watch.DIGEST_EVERY_S", 0)
    async with contextlib.AsyncExitStack() as stack:
        yield Rig(tmp_path, stack)
