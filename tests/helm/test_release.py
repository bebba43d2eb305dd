"""Install, upgrade, rollback and uninstall, on a real API server."""

import re
import shlex
import shutil
from datetime import date

import pytest
from cryptography import x509

from kvtier.runtime.datadir import read_disk_secrets
from tests.helm.chart import CHART, EVERYTHING, template
from tests.helm.control_plane import Namespace
from tests.waiting import wait_for

SECRETS = ("kvtier-credentials", "kvtier-tenants", "kvtier-disk-key", "kvtier-mutual-ca", "kvtier-mutual-tls")
WORKERS = "kvtier-worker-main"


def secrets_in(namespace):
    return {name: namespace.secret(name) for name in SECRETS}


def pod_templates(namespace):
    items = namespace.get("statefulsets,deployments")["items"]
    return {item["metadata"]["name"]: item["spec"]["template"] for item in items}


def custom_resource(kind, group, version):
    """It takes any fields."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture
def operators(cluster):
    """The API of the Prometheus Operator and of KEDA, for one test."""
    kinds = [
        custom_resource("ServiceMonitor", "monitoring.coreos.com", "v1"),
        custom_resource("PrometheusRule", "monitoring.coreos.com", "v1"),
        custom_resource("ScaledObject", "keda.sh", "v1alpha1"),
    ]
    cluster.apply(*kinds)
    cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")
    yield
    cluster.kubectl("delete", "crd", "--all")


def test_the_first_install_makes_secrets_even_in_a_new_namespace(cluster):
    namespace = Namespace(cluster.folder, "brand-new")
    values = "model=acme/m,groups.idle.model=acme/idle,groups.idle.replicas=0"
    notes = namespace.helm("install", "kvtier", CHART, "--create-namespace", "--set", values).stdout
    made = secrets_in(namespace)
    values = [*made["kvtier-credentials"].values(), made["kvtier-tenants"]["api-key"]]
    values += made["kvtier-disk-key"]["disk-key"].split()
    assert len(set(values)) == 7 and min(map(len, values)) >= 32
    assert not any(namespace.get("secret", name).get("immutable") for name in SECRETS)
    assert not any(value in notes for value in values)
    assert "has no revision" in notes and '"model": "acme/m"' in notes
    (command,) = re.findall(r"KEY=\$\(kubectl (.*) \| base64 -d\)", notes)
    assert cluster.kubectl(*shlex.split(command)).stdout == namespace.get("secret", SECRETS[1])["data"]["api-key"]


def test_no_upgrade_rollback_or_reinstall_touches_a_secret_or_a_claim(namespace):
    namespace.deploy(model="acme/m", revision="one")
    namespace.pods(4)
    first, made = pod_templates(namespace), secrets_in(namespace)
    namespace.deploy(model="acme/m", revision="two")
    assert secrets_in(namespace) == made
    assert "--revision=two" in pod_templates(namespace)[WORKERS]["spec"]["containers"][0]["args"]

    namespace.kubectl("patch", "secret", SECRETS[0], "-p", '{"stringData": {"admin-token": "one that was rotated"}}')
    namespace.put_secret(SECRETS[1], {"tenants.yaml": "a file without the revoked key"})
    rotated = secrets_in(namespace)
    assert rotated[SECRETS[1]]["api-key"] == made[SECRETS[1]]["api-key"]
    namespace.helm("rollback", "kvtier", "1")
    assert (pod_templates(namespace), secrets_in(namespace)) == (first, rotated)

    namespace.helm("uninstall", "kvtier")
    namespace.pods(0)
    kept = namespace.get("pvc", "-l", "app.kubernetes.io/instance=kvtier")["items"]
    claims = [claim["metadata"]["name"] for claim in kept]
    assert claims == [f"data-{WORKERS}-0", f"data-{WORKERS}-1"]
    namespace.deploy(model="acme/m")
    assert secrets_in(namespace) == rotated


def test_an_upgrade_renews_an_old_certificate_under_the_same_authority_and_restarts_no_pod(namespace):
    def certificates():
        data = namespace.secret("kvtier-mutual-tls")
        own, authority = (x509.load_pem_x509_certificate(data[key].encode()) for key in ("tls.crt", "ca.crt"))
        own.verify_directly_issued_by(authority)
        return own, authority

    namespace.deploy(model="acme/m")
    (first, authority), templates = certificates(), pod_templates(namespace)
    renew_from = namespace.get("secret", "kvtier-mutual-tls")["metadata"]["annotations"]["kvtier/renew-from"]
    assert (first.not_valid_after_utc.date() - date.fromisoformat(renew_from)).days > 3 * 365
    namespace.kubectl("annotate", "secret", "kvtier-mutual-tls", "kvtier/renew-from=2000-01-01", "--overwrite")
    namespace.deploy(model="acme/m")
    namespace.helm("rollback", "kvtier", "1")
    second, same = certificates()
    assert second.public_key() != first.public_key() and same == authority

    namespace.kubectl("delete", "secret", "kvtier-mutual-ca")
    namespace.deploy(model="acme/m")
    assert certificates()[1] != authority and pod_templates(namespace) == templates


def test_the_manual_rotates_the_disk_key_and_an_upgrade_does_not_replace_a_lost_one(namespace, tmp_path):
    def keys():
        (file := tmp_path / "disk-key").write_text(namespace.secret("kvtier-disk-key")["disk-key"])
        return read_disk_secrets(file)

    namespace.deploy(model="acme/m")
    (first,) = keys()
    namespace.follow_manual("runbook.md", "disk_keys()", "openssl rand -hex 32; disk_keys", cwd=tmp_path)
    second, kept = keys()
    assert second != kept == first
    namespace.follow_manual("runbook.md", "disk_keys()", "disk_keys | head", cwd=tmp_path)
    assert keys() == [second]
    namespace.kubectl("delete", "secret", "kvtier-disk-key")
    assert "restore that Secret" in namespace.deploy(model="acme/m", check=False).stderr


def test_a_new_chart_version_or_group_restarts_no_pod(namespace, tmp_path):
    namespace.deploy(model="acme/m")
    before = pod_templates(namespace)
    newer = shutil.copytree(CHART, tmp_path / "kvtier") / "Chart.yaml"
    newer.write_text(re.sub(r"(?m)^version: .*", "version: 99.0.0+build", newer.read_text()))
    namespace.helm("upgrade", "kvtier", newer.parent, "--reuse-values", "--set", "groups.canary.revision=next")
    after = pod_templates(namespace)
    assert after.pop("kvtier-worker-canary") and after == before
    namespace.deploy(model="acme/m")
    assert pod_templates(namespace) == before


def test_a_second_rendering_without_a_cluster_cannot_replace_the_secrets(namespace):
    def apply():
        manifest = template("--skip-tests", "-n", namespace.name, model="acme/m").stdout
        return namespace.kubectl("apply", "-f", "-", input=manifest, check=False)

    assert apply().returncode == 0
    made = secrets_in(namespace)
    assert apply().stderr.count("field is immutable") == len(SECRETS)
    assert secrets_in(namespace) == made


def test_a_rendering_without_a_cluster_cannot_replace_the_secrets_of_a_release_that_it_takes_over(namespace):
    namespace.deploy(model="acme/m")
    made = secrets_in(namespace)
    manifest = template("--skip-tests", "-n", namespace.name, model="acme/m").stdout
    for flags in ([], ["--server-side", "--force-conflicts"]):
        assert namespace.kubectl("apply", *flags, "-f", "-", input=manifest, check=False).returncode
        assert secrets_in(namespace) == made


def test_a_changed_volume_is_refused_with_a_command_that_lets_it_through(namespace):
    namespace.deploy(model="acme/m")
    namespace.pods(4)
    namespace.deploy(model="acme/m", worker={"disk": {"size": "153600Mi"}})  # the same size
    for disk in ({"storageClass": "nvme"}, {"type": "ephemeral"}, {"size": "1Ti"}):
        message = namespace.deploy(model="acme/m", worker={"disk": disk}, check=False).stderr
        assert f"the StatefulSet {WORKERS} has a claim of 150Gi in the class (default)" in message
    namespace.kubectl(*re.search("`kubectl (.*)`", message)[1].split())

    larger = {"disk": {"size": "1Ti"}}
    message = namespace.deploy(model="acme/m", worker=larger | {"diskCache": "900Gi"}, check=False).stderr
    assert f"need 940Gi, but the claim data-{WORKERS}-0 already exists with 150Gi" in message
    namespace.deploy(model="acme/m", worker=larger | {"replicas": 3})
    namespace.pods(5)
    assert namespace.get("pvc", f"data-{WORKERS}-2")["spec"]["resources"]["requests"]["storage"] == "1Ti"
    (container,) = namespace.get("statefulset", WORKERS)["spec"]["template"]["spec"]["containers"]
    assert "--disk-cache=104960Mi" in container["args"]  # auto fits the smallest claim


def test_what_the_cluster_lacks_is_named_before_anything_is_made(namespace):
    namespace.put_secret("ours", {"salt-secret": "x", "tls.crt": "x", "tls.key": "x"})
    for values, message in (
        ({"auth": {"credentialsSecret": "ours"}}, "the Secret ours has no key worker-token"),
        ({"auth": {"tenantsSecret": "ours"}}, "the Secret ours has no key tenants.yaml"),
        ({"tls": {"workerSecret": "ours"}}, "the Secret ours has no key ca.crt"),
        ({"tls": {"routerSecret": "ours"}, "monitoring": {"serviceMonitor": True}}, "ours has no key ca.crt"),
        ({"diskEncryption": {"keySecret": "ours"}}, "the Secret ours has no key disk-key"),
        ({"worker": {"hubTokenSecret": "ours"}}, "the Secret ours has no key token"),
        ({"monitoring": {"alerts": True}}, "monitoring.alerts needs the Prometheus Operator"),
    ):
        assert message in namespace.deploy(model="acme/m", check=False, **values).stderr
    assert [item["metadata"]["name"] for item in namespace.get("secrets,services")["items"]] == ["ours"]


def test_long_and_odd_names_still_make_pods(namespace):
    groups = {"a" * 62 + "1": {}, "a" * 62 + "2": {}, "qwen2.5": {}, "qwen2-5": {}, "007": {}}
    small = {"model": "acme/m", "worker": {"replicas": 1}, "router": {"replicas": 1}}
    namespace.deploy(release="1." + "x" * 50 + "a", groups=groups, **small)
    namespace.deploy(release="1." + "x" * 50 + "b", **small)
    labels = [pod["metadata"]["labels"] for pod in namespace.pods(9).values()]
    assert {label.get("kvtier/group") for label in labels} == {*groups, "main", None}


def test_every_option_is_accepted_and_its_pods_are_admitted(namespace, operators):
    namespace.apply(
        {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "nvidia"}, "handler": "nvidia"}
    )
    assert namespace.deploy("-f", EVERYTHING).stderr == ""
    assert len([name for name in namespace.pods(7) if "-worker-" in name]) == 5
    namespace.deploy(model="acme/m", auth={"allowOpenAccess": True})
    namespace.helm("rollback", "kvtier")
    assert len(namespace.get("scaledobjects,servicemonitors,prometheusrules,ingresses")["items"]) == 6


def test_an_upgrade_leaves_the_number_of_workers_to_the_autoscaler(namespace, operators):
    def replicas():
        return namespace.get("statefulset", WORKERS)["spec"]["replicas"]

    namespace.deploy(model="acme/m", worker={"replicas": 3})
    worker = {"autoscaling": {"enabled": True, "prometheusUrl": "http://prometheus.example"}}
    values = {"model": "acme/m", "worker": worker, "monitoring": {"serviceMonitor": True}}
    namespace.deploy(**values)
    assert replicas() == 3
    namespace.kubectl("scale", "statefulset", WORKERS, "--replicas=5")
    namespace.deploy(revision="next", **values)
    assert replicas() == 5
    wait_for(lambda: namespace.get("statefulset", WORKERS)["status"]["replicas"] == 5)
    if not namespace.helm("version", "--short").stdout.startswith("v3."):
        assert "conflict" in namespace.helm("rollback", "kvtier", "1", check=False).stderr
        namespace.helm("rollback", "kvtier", "1", "--force-conflicts")
        assert replicas() == 3
        namespace.kubectl("scale", "statefulset", WORKERS, "--replicas=5")
        assert "conflict" in namespace.deploy(model="acme/m", check=False).stderr
        namespace.deploy("--force-conflicts", model="acme/m")
        assert replicas() == 2
