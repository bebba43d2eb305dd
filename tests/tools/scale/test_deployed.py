"""Which tenant the load becomes. tests/deploy/test_ray.py puts load on a service."""

import contextlib
import json

import pytest

from kvtier.core.errors import SetupError
from kvtier.runtime.datadir import read_secret
from kvtier_tools.cli.admin.client import AdminClient
from kvtier_tools.cli.admin.exits import AdminError, Exit
from kvtier_tools.scale.deployed import DeployedService
from kvtier_tools.scale.plan import Service
from tests.e2e.running import server, write_tenants


@contextlib.contextmanager
def router(folder, *flags):
    """Its one worker is away."""
    wiring = ["--worker-addresses=127.0.0.1:1", "--grpc-port=0", "--http-port=0", f"--data-dir={folder}"]
    with server(folder / "log", "router", *wiring, *flags) as running:
        address = running.wait_for_line(r"gRPC on (\S+),")[1]
        token = read_secret(folder / "secrets" / "admin-token")
        yield lambda key=None, token=token: DeployedService(Service(address, None, False, None, token, key))


def purges(folder):
    lines = map(json.loads, (folder / "audit.log").read_text().splitlines())
    return [line["scope"] for line in lines if (line["verb"], line["outcome"]) == ("purge", "started")]


def test_with_a_tenants_file_that_is_read_only_it_takes_a_tenant_made_for_it_and_no_other(tmp_path):
    names = ("acme", "scale-test", "scale-test-2")
    tenants = write_tenants(tmp_path / "tenants", *names, groups=["g"], **{"scale-test-2": {"group": "g"}})
    with router(tmp_path, f"--tenants={tenants}", "--no-edit-tenants") as deployed:
        for key, cause in (
            (None, "cannot write its tenants file"),
            ("key-acme", "that of 'acme', whose cache would be purged"),
            ("key-scale-test-2", "which is in no group"),
            ("key-nobody", "not that of one tenant"),
        ):
            with pytest.raises(SetupError, match=cause), deployed(key).tenant(2):
                pass
        assert purges(tmp_path) == []

        service = deployed("key-scale-test")
        with pytest.raises(KeyboardInterrupt), service.tenant(2) as target:
            raise KeyboardInterrupt
        assert len({caller.cache_salt for caller in target.callers}) == 2
        assert purges(tmp_path) == [{"tenant": "scale-test"}]
        (problem,) = service.unpurged  # for the worker is away
        assert problem.endswith("run `kvtier admin purge --tenant scale-test`")


@pytest.mark.parametrize("arrives", [True, False])
def test_no_tenant_is_left_if_the_call_that_adds_it_is_broken_off(tmp_path, monkeypatch, arrives):
    tenants, call = write_tenants(tmp_path / "tenants", "acme"), AdminClient.call
    with router(tmp_path, f"--tenants={tenants}") as deployed:
        for fault in (KeyboardInterrupt(), AdminError(Exit.UNREACHABLE, "no answer")):

            def broken(link, method, request, *rest, fault=fault):
                adds = bool(getattr(request, "api_key_sha256", ""))
                answer = call(link, method, request, *rest) if arrives or not adds else None
                if adds:
                    raise fault
                return answer

            monkeypatch.setattr(AdminClient, "call", broken)
            with pytest.raises(type(fault)), (service := deployed()).tenant(1):
                pass
            assert [tenant["id"] for tenant in json.loads(tenants.read_text())["tenants"]] == ["acme"]
            assert bool(service.unpurged) == arrives  # for the worker is away


def test_a_service_without_tenants_or_workers_or_with_another_token_is_refused(tmp_path):
    with router(tmp_path) as deployed:
        with pytest.raises(SetupError, match="has no tenants file"), deployed().tenant(1):
            pass
        with pytest.raises(SetupError, match="has no worker that serves"):
            deployed().statuses()
        with pytest.raises(AdminError, match="UNAUTHENTICATED"):
            deployed(token="wrong").statuses()
