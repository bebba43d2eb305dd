import ssl
import urllib.request

import grpc
import psutil
import pytest
import trustme

from kvtier import Client, RequestError
from kvtier.datadir import read_secret
from kvtier.errors import SetupError
from kvtier.tls import load_identity
from kvtier.v1 import worker_pb2 as pb
from kvtier.v1.worker_pb2_grpc import WorkerStub
from tests.e2e.running import cluster_of, kvtier, server


def issue(folder, name):
    """A new authority, and a certificate from it."""
    folder.mkdir()
    authority, files = trustme.CA(), {part: folder / f"{part}.pem" for part in ("cert", "key", "ca")}
    certificate = authority.issue_cert(name)
    for part, blob in zip(
        files, (certificate.cert_chain_pems[0], certificate.private_key_pem, authority.cert_pem), strict=True
    ):
        blob.write_to_path(files[part])
    return files


def test_clients_use_tls_and_workers_demand_a_certificate(tiny_model, tmp_path):
    public, inner, stranger = (
        issue(tmp_path / str(i), name) for i, name in enumerate(["127.0.0.1", "w.test", "w.test"])
    )
    flags = {f"worker_tls_{part}": path for part, path in inner.items()} | {"worker_tls_name": "w.test"}
    with cluster_of(tiny_model, tmp_path, tls_cert=public["cert"], tls_key=public["key"], **flags) as cluster:
        with Client(cluster.grpc_address, tls=public["ca"]) as client:
            assert client.generate("x", max_tokens=1).token_ids
        assert (
            kvtier("generate", "--router", cluster.grpc_address, "--tls-ca", public["ca"], "--prompt=x").returncode == 0
        )
        for tls in (False, True, stranger["ca"]):
            with Client(cluster.grpc_address, tls=tls) as client, pytest.raises(RequestError, match="UNAVAILABLE"):
                client.generate("x")
        context = ssl.create_default_context(cafile=public["ca"])
        with urllib.request.urlopen(f"https://{cluster.http_address}/readyz", context=context) as response:
            assert response.status == 200

        (port,) = {
            c.laddr.port for c in psutil.Process(cluster.workers[0].pid).net_connections() if c.status == "LISTEN"
        }
        token = [("authorization", f"Bearer {read_secret(tmp_path / 'secrets/worker-token')}")]
        for files, code in [(inner, "OK"), (stranger, "UNAVAILABLE"), (None, "UNAVAILABLE")]:
            own = (files["key"].read_bytes(), files["cert"].read_bytes()) if files else ()
            credentials = grpc.ssl_channel_credentials(inner["ca"].read_bytes(), *own)
            with grpc.secure_channel(
                f"127.0.0.1:{port}", credentials, [("grpc.ssl_target_name_override", "w.test")]
            ) as channel:
                call = WorkerStub(channel).GetTokenizer.future(pb.GetTokenizerRequest(), metadata=token, timeout=20)
                assert call.code().name == code

        plain = ["--worker-addresses", f"127.0.0.1:{port}", "--data-dir", tmp_path, "--grpc-port=0", "--http-port=0"]
        with server(tmp_path / "log", "router", *plain) as router:
            router.wait_for_line("check that the --worker-tls flags")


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
