from datetime import UTC, datetime

import trustme

from kvtier.runtime import tls
from kvtier_router.telemetry.file_metrics import FileMetrics
from kvtier_router.tenancy.tenants import Tenants
from kvtier_router.tenancy.tenants_file import version_of
from tests.router.observed import observed
from tests.scraping import Page
from tests.waiting import until

EXPIRY = "kvtier_certificate_expiry_timestamp_seconds"


def page_of(metrics, workers=()):
    return Page("".join(metrics.lines(workers)))


async def test_the_tenants_file_counts_as_broken_until_it_is_mended(tmp_path):
    good = f"tenants: [{{id: a, api_key_sha256: [{'a' * 64}]}}]".encode()
    (path := tmp_path / "tenants.yaml").write_bytes(good)
    tenants = Tenants(path, b"s" * 32)
    for content, broken in ((good, 0), (b"tenants: [", 1), (good, 0)):
        path.write_bytes(content)
        await tenants.reload(version_of(content))
        assert page_of(FileMetrics(tenants)).total("kvtier_tenants_file_broken") == broken


def test_a_certificates_end_follows_its_renewal(tmp_path, monkeypatch):
    monkeypatch.setattr(tls, "CHECK_EVERY_S", 0)
    authority, own, ca = trustme.CA(), tmp_path / "own.pem", tmp_path / "ca.pem"
    ca.write_bytes(trustme.CA().cert_pem.bytes() + authority.cert_pem.bytes())
    metrics = None
    for end in (datetime(2090, 1, 1, tzinfo=UTC), datetime(2095, 1, 1, tzinfo=UTC)):
        authority.issue_cert("worker", not_after=end).private_key_and_cert_chain_pem.write_to_path(own)
        metrics = metrics or FileMetrics(Tenants(None, b"s" * 32), None, tls.Identity(own, own, ca, "--worker-tls"))
        ends = page_of(metrics).by(EXPIRY, "certificate")
        assert ends.pop("worker-tls-cert") == end.timestamp() < ends.pop("worker-tls-ca") and not ends


async def test_a_workers_certificates_are_reported_under_its_name(tmp_path):
    async with observed(tmp_path) as router:
        router.worker.announce(tiers=[{"tier": "device"}], certificates_expire_at={"worker-tls-cert": 2e9})
        view = router.fleet.sessions[0].view
        await until(lambda: view.certificates_expire_at)
    assert page_of(FileMetrics(Tenants(None, b"s" * 32)), [view, view]).by(EXPIRY, "worker") == {view.name: 2e9}
