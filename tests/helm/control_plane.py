"""A real Kubernetes API on loopback. Its controllers make pods and claims, but it has no node to run them."""

import base64
import contextlib
import json
import os
import re
import secrets
import subprocess
from pathlib import Path

import trustme

from kvtier.runtime.addresses import free_port
from tests.helm.chart import CHART, ROOT
from tests.helm.programs import need, run
from tests.waiting import wait_for

_CONTROLLERS = "deployment,replicaset,statefulset,garbagecollector,serviceaccount"


class Namespace:
    """Helm and kubectl in one namespace. They see none of the user's own configuration."""

    def __init__(self, folder: Path, name: str):
        self.name = name
        self.folder = folder
        self.env = {"PATH": os.environ["PATH"], "HOME": str(folder), "KUBECONFIG": str(folder / "kubeconfig")}

    def kubectl(self, *arguments, **options):
        return run("kubectl", "-n", self.name, *arguments, env=self.env, **options)

    def helm(self, *arguments, **options):
        return run("helm", "-n", self.name, *arguments, env=self.env, **options)

    def deploy(self, *flags, release="kvtier", chart=CHART, check=True, **values):
        arguments = ["upgrade", "--install", release, chart, *flags, "-f", "-"]
        return self.helm(*arguments, input=json.dumps(values), check=check)

    def follow_manual(self, page, *phrases, cwd):
        """Runs the page's blocks of commands that have those phrases, in one shell."""
        need("openssl")
        blocks = re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "docs" / "operating" / page).read_text())
        script = ['set -eo pipefail; kubectl() { command kubectl -n "$NAMESPACE" "$@"; }']
        script += [next(block for block in blocks if phrase in block) for phrase in phrases]
        run("bash", "-c", "\n".join(script), env=self.env | {"NAMESPACE": self.name}, cwd=cwd)

    def get(self, *what):
        return json.loads(self.kubectl("get", *what, "-o", "json").stdout)

    def apply(self, *objects):
        self.kubectl("apply", "-f", "-", input=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))

    def secret(self, name):
        return {key: base64.b64decode(text).decode() for key, text in self.get("secret", name)["data"].items()}

    def put_secret(self, name, data):
        self.apply({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data})

    def pods(self, count):
        """By name, once the controllers have made that many, and admission has let them in."""

        def made():
            pods = {pod["metadata"]["name"]: pod for pod in self.get("pods")["items"]}
            return [pods] if len(pods) == count else None

        return wait_for(made)[0]


@contextlib.contextmanager
def control_plane(folder):
    """Yields the namespace `default`."""
    need("helm", "kubectl", "etcd", "kube-apiserver", "kube-controller-manager")
    store, peer, port = (free_port("127.0.0.1") for _ in range(3))
    _write_credentials(folder, port)
    store_url, peer_url = f"http://127.0.0.1:{store}", f"http://127.0.0.1:{peer}"
    cluster = Namespace(folder, "default")
    with contextlib.ExitStack() as processes:

        def start(program, **flags):
            command = [program, *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items())]
            with (folder / f"{program}.log").open("w") as log:
                process = subprocess.Popen(
                    command, stdout=log, stderr=log, cwd=folder, env={"PATH": os.environ["PATH"]}
                )
            processes.callback(process.wait)
            processes.callback(process.kill)
            return process

        start(
            "etcd",
            data_dir="etcd",
            listen_client_urls=store_url,
            advertise_client_urls=store_url,
            listen_peer_urls=peer_url,
            initial_advertise_peer_urls=peer_url,
            initial_cluster=f"default={peer_url}",
        )
        api = start(
            "kube-apiserver",
            etcd_servers=store_url,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=port,
            endpoint_reconciler_type="none",
            service_cluster_ip_range="10.96.0.0/16",  # only ever written into Services
            tls_cert_file="server.pem",
            tls_private_key_file="server.pem",
            token_auth_file="tokens.csv",
            authorization_mode="RBAC",
            service_account_issuer="https://127.0.0.1",
            service_account_key_file="server.pem",
            service_account_signing_key_file="server.pem",
        )

        def ready():
            assert api.poll() is None, (folder / "kube-apiserver.log").read_text()[-2000:]
            return not cluster.kubectl("get", "--raw", "/readyz", check=False).returncode

        wait_for(ready, 120)
        start(
            "kube-controller-manager",
            kubeconfig="kubeconfig",
            controllers=_CONTROLLERS,
            leader_elect="false",
            secure_port=0,
        )
        yield cluster


def _write_credentials(folder, port):
    authority, token = trustme.CA(), secrets.token_hex(16)
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "ca.pem"}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").touch(0o600)
    (folder / "kubeconfig").write_text(json.dumps(config))
