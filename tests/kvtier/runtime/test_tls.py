"""Renewed certificates, as the clients of running servers see them."""

import asyncio
import logging
import ssl

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvtier.runtime.grpc_server import GrpcServer
from kvtier.runtime.tls import Identity
from tests.certificates import issue

OWN_CONNECTION = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]


@pytest.fixture(autouse=True)
def _check_every_time(monkeypatch):
    monkeypatch.setattr("kvtier.runtime.tls.CHECK_EVERY_S", 0)


class Mounted:
    """A Secret as the kubelet mounts it: links through `..data`, which is swapped."""

    def __init__(self, folder):
        self._folder, self._versions = folder, 0
        self.files = {kind: folder / f"{kind}.pem" for kind in ("cert", "key", "ca")}
        self.renew()
        for path in self.files.values():
            path.symlink_to(f"..data/{path.name}")

    def renew(self):
        self._versions += 1
        self.latest = issue(self._folder / f"..{self._versions}", "127.0.0.1")
        (self._folder / "..data_tmp").symlink_to(f"..{self._versions}")
        (self._folder / "..data_tmp").replace(self._folder / "..data")


async def grpc_works(port, files):
    credentials = grpc.ssl_channel_credentials(*(files[kind].read_bytes() for kind in ("ca", "key", "cert")))
    async with grpc.aio.secure_channel(f"127.0.0.1:{port}", credentials, OWN_CONNECTION) as channel:
        return (
            await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).code()
            == grpc.StatusCode.OK
        )


async def https_works(port, files, version):
    context = ssl.create_default_context(cafile=files["ca"])
    context.maximum_version = version
    try:
        (await asyncio.open_connection("127.0.0.1", port, ssl=context))[1].close()
    except ssl.SSLCertVerificationError:
        return False
    return True


@pytest.mark.parametrize("kinds", [("cert", "key"), ("cert", "key", "ca")])
async def test_a_grpc_server_takes_up_a_swapped_secret(tmp_path, kinds):
    secret, server = Mounted(tmp_path), GrpcServer("service")
    port = await server.start("127.0.0.1", 0, Identity(**{kind: secret.files[kind] for kind in kinds}))
    try:
        assert await grpc_works(port, old := secret.latest)
        secret.renew()
        assert await grpc_works(port, secret.latest) and not await grpc_works(port, old)
        assert await grpc_works(port, old | {"ca": secret.latest["ca"]}) == ("ca" not in kinds)
    finally:
        await server.stop(0)


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
async def test_an_http_server_takes_up_a_swapped_secret(tmp_path, version):
    secret = Mounted(tmp_path)
    context = Identity(secret.files["cert"], secret.files["key"]).context()
    async with await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1", 0, ssl=context) as server:
        port = server.sockets[0].getsockname()[1]
        assert await https_works(port, old := secret.latest, version)
        secret.renew()
        assert await https_works(port, secret.latest, version) and not await https_works(port, old, version)


@pytest.mark.parametrize(
    ("kind", "spoil", "cause"),
    [
        ("cert", lambda old, new: new, "its own key"),
        ("cert", lambda old, new: old[:200], "must be a PEM certificate"),
        ("cert", lambda old, new: old + new[:200], "must be a PEM certificate"),
        ("key", lambda old, new: b"", "its own key"),
        ("ca", lambda old, new: old + new[:200], "or a broken one"),
        ("ca", None, "cannot read --tls-ca"),
    ],
)
def test_broken_files_leave_the_last_good_ones_in_use_and_are_logged_once(tmp_path, caplog, kind, spoil, cause):
    files, other = (issue(tmp_path / name, "a.test") for name in "ab")
    good = (identity := Identity(**files)).current()
    if spoil:
        files[kind].write_bytes(spoil(files[kind].read_bytes(), other[kind].read_bytes()))
    else:
        files[kind].unlink()
    assert identity.current() is good and identity.current() is good
    assert [cause in record.message for record in caplog.records if record.levelno == logging.WARNING] == [True]
    issue(tmp_path / "a", "a.test")
    assert identity.current().leaf != good.leaf
