"""The chart is installed on a real API server, and the pods that its controllers make are run as local processes."""

import hashlib
import json
import re
import shlex
import shutil

import trustme
import yaml

from tests.helm.chart import CPU
from tests.helm.programs import need, run
from tests.waiting import wait_for

COMMIT = "c" * 40
PROMPT = "Blocks outlive their pod, and their release. " * 3
SMALL = {
    "deviceCache": "4Mi",
    "hostCache": "8Mi",
    "diskCache": "32Mi",
    "settings": {"block_size": 8, "load_policy": "always", "threads": 1},
}
METRICS = """
import sys, urllib.request
request = urllib.request.Request("http://127.0.0.1:8080/metrics", headers={"Authorization": f"Bearer {sys.argv[1]}"})
print(urllib.request.urlopen(request).read().decode())
"""


def start_router(node, pods):
    (manifest,) = [pod for name, pod in pods.items() if "-router-" in name]
    return node.start(manifest)


def helm_test(node):
    """The exit status and the log of the pod that `helm test` would make."""
    hooks = yaml.safe_load_all(node.namespace.helm("get", "hooks", "kvtier").stdout)
    (manifest,) = [hook for hook in hooks if hook and hook["kind"] == "Pod"]
    node.namespace.kubectl("create", "--dry-run=server", "-f", "-", input=json.dumps(manifest))
    pod = node.start(manifest)
    return pod.process.wait(120), pod.log


def follow_notes(node, router):
    """Runs the commands that the install prints, from the first call on. The router needs no forwarded port."""
    need("curl")
    notes = node.namespace.helm("get", "notes", "kvtier").stdout.partition("Your first call:")[2]
    stand_ins = f"""
        set -eo pipefail
        curl() {{ {shlex.join(node.enter)} curl --silent --show-error "$@"; }}
        kubectl() {{
          case $3 in
            port-forward) ;;
            exec) {router.shell_prefix} "${{@:6}}" ;;
            *) command kubectl "$@" ;;
          esac
        }}
    """
    commands = [line for line in notes.splitlines() if line.startswith("  ")]
    return run("bash", "-c", "\n".join([stand_ins, *commands]), env=node.namespace.env, cwd=node.folder)


def status(router):
    return json.loads(router.exec("kvtier", "admin", "status", "--json", check=False).stdout)


def wait_for_workers(router, *pods):
    expected = {f"{pod.ip}:50061": "serving" for pod in pods}
    wait_for(lambda: {worker["address"]: worker["state"] for worker in status(router)["workers"]} == expected)


def ask(router, key):
    return json.loads(
        router.exec("kvtier", "generate", "--json", "--max-tokens=4", f"--api-key={key}", "--prompt", PROMPT).stdout
    )


def test_a_release_serves_hits_and_keeps_them_through_scaling_and_a_reinstall(namespace, node, tiny_model):
    shutil.copytree(tiny_model, node.claim("models") / "models--acme--tiny" / "snapshots" / COMMIT)
    offline = {"modelCache": {"existingClaim": "models"}, "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}]}
    values = {"model": "acme/tiny", "revision": COMMIT, "worker": SMALL | offline, "router": {"drainSeconds": 0}}
    namespace.deploy("-f", CPU, **values)
    pods = namespace.pods(3)
    workers = {name: node.start(pod) for name, pod in pods.items() if "-worker-" in name}
    router = start_router(node, pods)
    for pod in (*workers.values(), router):
        pod.wait_until_ready()
    wait_for_workers(router, *workers.values())

    exit_status, log = helm_test(node)
    assert exit_status == 0 and "acme/tiny: 128 of 129 tokens were cached on kvtier-worker-main-" in log, log
    assert "UNAUTHENTICATED" in router.exec("kvtier", "generate", "--prompt=hello", check=False).stderr
    token = namespace.secret("kvtier-credentials")["metrics-token"]
    assert 'tenant="default"' in router.exec("python3", "-c", METRICS, token).stdout
    assert "401" in router.exec("python3", "-c", METRICS, "wrong", check=False).stderr

    followed = follow_notes(node, router)
    assert "text_completion" in followed.stdout
    router.project_secrets()
    version = hashlib.sha256(namespace.secret("kvtier-tenants")["tenants.yaml"].encode()).hexdigest()[:12]
    wait_for(lambda: version in json.dumps(status(router)))
    (key,) = re.findall(r"kvt-\w+", followed.stderr)
    cold = ask(router, key)
    assert cold["cache"]["cached_tokens"] == 0

    # One worker is still to get the renewed certificate when it is handed blocks.
    namespace.kubectl("annotate", "secret", "kvtier-mutual-tls", "kvtier/renew-from=2000-01-01", "--overwrite")
    namespace.deploy("-f", CPU, **values)
    holder = workers.pop(cold["cache"]["worker"])
    (sibling,) = workers.values()
    for pod in (holder, router):
        pod.project_secrets()
    assert holder.terminate() == 0 and "every pending block is written" in holder.log
    wait_for_workers(router, sibling)
    handed_over = ask(router, key)
    assert handed_over["cache"]["cached_tokens"] > 100 and handed_over["token_ids"] == cold["token_ids"]
    assert (sibling.terminate(), router.terminate()) == (0, 0)

    namespace.helm("uninstall", "kvtier")
    namespace.pods(0)
    namespace.deploy("-f", CPU, **values)
    pods = namespace.pods(3)
    router = start_router(node, pods)
    workers = [node.start(pod) for name, pod in pods.items() if "-worker-" in name]
    router.wait_until_ready()
    wait_for_workers(router, *workers)
    again = ask(router, key)
    assert again["cache"]["by_tier"]["disk"] > 100 and again["token_ids"] == cold["token_ids"]


def test_tls_a_host_path_and_secrets_of_ones_own_serve_a_hit(namespace, node, tiny_model, tmp_path):
    namespace.kubectl("label", "namespace", namespace.name, "pod-security.kubernetes.io/enforce-")
    authority = trustme.CA()
    issued = authority.issue_cert(f"kvtier.{namespace.name}.svc")
    files = {"tls.crt": issued.cert_chain_pems[0], "tls.key": issued.private_key_pem, "ca.crt": authority.cert_pem}
    namespace.put_secret("router-tls", {name: blob.bytes().decode() for name, blob in files.items()})
    namespace.follow_manual("kubernetes.md", "create secret generic kvtier-disk-key", cwd=tmp_path)
    keys = ("salt-secret", "worker-token", "admin-token", "admin-read-token", "metrics-token")
    namespace.put_secret("ours", {key: f"a {key} of our own\n" for key in keys})
    tenant = {"id": "a", "api_key_sha256": hashlib.sha256(b"k").hexdigest()}
    off, on = ({"tenants.yaml": json.dumps({"tenants": [tenant], "cache_mode": mode})} for mode in ("off", "on"))
    namespace.put_secret("people", off)
    (nvme := tmp_path / "nvme").mkdir()
    worker = {
        "replicas": 1,
        "disk": {"type": "hostPath", "hostPath": str(nvme)},
        "volumes": [{"name": "weights", "hostPath": {"path": str(tiny_model)}}],
        "volumeMounts": [{"name": "weights", "mountPath": "/weights", "readOnly": True}],
    }
    namespace.deploy(
        "-f",
        CPU,
        model="/weights",
        servedModelName="it's $(HOME)",
        chatTemplate="{{ messages[0].content * 7 }}\n",
        worker=SMALL | worker,
        auth={"credentialsSecret": "ours", "tenantsSecret": "people"},
        tls={"routerSecret": "router-tls", "workerSecret": "kvtier-mutual-tls"},
        diskEncryption={"keySecret": "kvtier-disk-key"},
    )
    router, _ = running = [node.start(pod) for _, pod in sorted(namespace.pods(2).items())]
    for pod in running:
        pod.wait_until_ready()

    exit_status, log = helm_test(node)
    assert exit_status == 1 and "put one in the tenants Secret as api-key" in log
    namespace.put_secret("people", off | {"api-key": "k\n"})
    exit_status, log = helm_test(node)
    assert exit_status == 1 and "a repeated prompt missed" in log
    namespace.put_secret("people", on | {"api-key": "k\n"})
    for pod in running:
        pod.project_secrets()
    exit_status, log = helm_test(node)
    assert exit_status == 0 and "it's $(HOME): 128 of 129 tokens were cached" in log, log
    assert "text_completion" in follow_notes(node, router).stdout
    chat = router.exec("kvtier", "generate", "--json", "--max-tokens=1", "--api-key=k", "--chat", "--prompt=abc")
    assert json.loads(chat.stdout)["prompt_tokens"] == 21
    assert "acme" in namespace.secret("people")["tenants.yaml"]
    assert (nvme / namespace.name / "kvtier-worker-main-0" / "disk" / "format.json").is_file()
    # Probes leave nothing in the logs but kvtier's own lines.
    assert "error" not in {json.loads(line)["level"] for pod in running for line in pod.log.splitlines()}
