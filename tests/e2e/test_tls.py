import asyncio
import ssl
import urllib.request

import pytest

from kvtier import AsyncClient, Client, RequestError
from kvtier.core.blocks import Tier
from kvtier.core.errors import SetupError
from kvtier.core.keys import split_keys
from kvtier.runtime.datadir import read_secret
from kvtier.runtime.tls import Identity, load_identity
from kvtier.v1 import worker_pb2 as pb
from kvtier.v1.worker_pb2_grpc import WorkerStub
from kvtier.worker_auth.access import WorkerAccess
from tests import tiny
from tests.certificates import issue
from tests.e2e.running import cluster_of, kvtier, part, server, tiers, write_tenants


@pytest.fixture(scope="module")
def cluster(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    public, inner = issue(folder / "public", "127.0.0.1"), issue(folder / "inner", "w.test")
    flags = {f"worker_tls_{kind}": path for kind, path in inner.items()} | {"worker_tls_name": "w.test"}
    flags |= {"tls_cert": public["cert"], "tls_key": public["key"], "tenants": write_tenants(folder / "t", "a", "b")}
    with cluster_of(tiny_model, folder, workers=2, **flags) as cluster:
        cluster.folder, cluster.public, cluster.inner = folder, public, inner
        yield cluster


def test_clients_use_tls_and_workers_demand_a_certificate(cluster, tmp_path):
    public, stranger = cluster.public, issue(tmp_path / "stranger", "w.test")
    with Client(cluster.grpc_address, tls=public["ca"], api_key="key-a") as client:
        assert client.generate("x", max_tokens=1).token_ids
    assert (
        kvtier(
            "generate", "--router", cluster.grpc_address, "--tls-ca", public["ca"], "--prompt=x", "--api-key=key-a"
        ).returncode
        == 0
    )
    for tls in (False, True, stranger["ca"]):
        with Client(cluster.grpc_address, tls=tls) as client, pytest.raises(RequestError, match="UNAVAILABLE"):
            client.generate("x")
    context = ssl.create_default_context(cafile=public["ca"])
    with urllib.request.urlopen(f"https://{cluster.http_address}/readyz", context=context) as response:
        assert response.status == 200

    address = cluster.worker_addresses[0]
    plain = ["--worker-addresses", address, "--data-dir", cluster.folder, "--grpc-port=0", "--http-port=0"]
    with server(tmp_path / "log", "router", *plain) as router:
        router.wait_for_line("check that the --worker-tls flags")


def test_the_admin_command_says_when_it_does_not_trust_the_certificate(cluster):
    status = ["admin", "status", "--router", cluster.grpc_address, "--data-dir", cluster.folder]
    assert kvtier(*status, "--tls-ca", cluster.public["ca"]).returncode == 0
    refused = kvtier(*status, "--tls-ca", cluster.inner["ca"])
    assert refused.returncode == 5 and "is not trusted" in refused.stderr


async def test_a_busy_holder_gives_a_prefix_to_its_sibling_under_tls_and_only_for_the_same_tenant(cluster):
    prompt = tiny.random_tokens(201, 0)
    own, other = (AsyncClient(cluster.grpc_address, tls=cluster.public["ca"], api_key=f"key-{name}") for name in "ab")
    async with own, other, asyncio.timeout(60):
        first = await own.generate(prompt, max_tokens=5)
        await stored(cluster, holder := int(first.cache.worker[-1]), block_count=25)
        engine = part(cluster.workers[holder].pid, "engine.process")
        engine.suspend()
        try:
            answers = await ask_until_answered(own, prompt)
            (fetched, *_) = [answer.result() for answer in answers if answer.done()]
            strangers = await ask_until_answered(other, prompt)
        finally:
            engine.resume()
        assert fetched.cache.worker != first.cache.worker and tiers(fetched) == {"peer": 200}
        assert all(answer.token_ids == first.token_ids for answer in await asyncio.gather(*answers))
        reports = [answer.cache for answer in await asyncio.gather(*strangers)]
        assert min(report.cached_tokens for report in reports if report.worker == fetched.cache.worker) == 0


async def stored(cluster, worker, block_count):
    """Waits until so many blocks are where a peer can fetch them."""
    token, keys = read_secret(cluster.folder / "secrets/worker-token"), set()
    async with WorkerAccess(token, Identity(**cluster.inner), "w.test").channel(
        cluster.worker_addresses[worker]
    ) as channel:
        async for response in WorkerStub(channel).Watch(pb.WatchRequest()):
            events = [event for event in (response.snapshot, *response.update.events) if event.tiers > Tier.DEVICE]
            keys.update(key for event in events for key in split_keys(event.keys))
            if len(keys) >= block_count:
                return


async def ask_until_answered(client, prompt):
    """Requests pile up on a frozen engine until the router prefers its sibling."""
    answers = []
    while not any(answer.done() for answer in answers):
        answers.append(asyncio.create_task(client.generate(prompt, max_tokens=5)))
        await asyncio.wait(answers, timeout=0.1, return_when=asyncio.FIRST_COMPLETED)
    return answers


def test_unusable_certificate_files_are_named(tmp_path):
    files, other = issue(tmp_path / "a", "a.test"), issue(tmp_path / "b", "b.test")
    for change, cause in [
        ({"ca": None}, "--x-cert also needs --x-ca"),
        ({"key": tmp_path / "missing"}, "cannot read --x-key"),
        ({"key": other["key"]}, "its own key"),
        ({"ca": files["key"]}, "holds no PEM certificate"),
    ]:
        with pytest.raises(SetupError, match=cause):
            load_identity("--x", **files | change)
