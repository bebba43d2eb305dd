"""`helm upgrade` from the released chart, whose pods cannot connect to this chart's."""

import json
import re
import shutil
import tarfile

from tests.helm.chart import CHART, CPU
from tests.helm.programs import run
from tests.helm.test_pods import SMALL, start_router
from tests.release.recorded import RECORDED, RELEASE
from tests.waiting import wait_for

OLD_CHART = RELEASE / "helm" / "kvtier-0.1.0.tgz"
WORKER = "kvtier-worker-main"


def make_ready(namespace, names):
    status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
    namespace.kubectl("patch", "pod", *names, "--subresource=status", "-p", json.dumps({"status": status}))


def generations(namespace):
    """The names of the old pods and of the new ones, with `router` for each router's."""
    old, new = [], []
    for pod in namespace.get("pods")["items"]:
        name = pod["metadata"]["name"]
        (new if "kvtier/link" in pod["metadata"]["labels"] else old).append(name[-1] if WORKER in name else "router")
    return old, new


def test_the_blocks_that_the_release_stored_are_hit_from_disk_after_an_upgrade(namespace, node, tmp_path):
    with tarfile.open(RELEASE / "deployment.tar.gz") as archive:
        archive.extractall(stored := tmp_path / "release", filter="data")
    shutil.copytree(stored / "data" / "worker-0", node.claim(f"data-{WORKER}-0"), dirs_exist_ok=True)
    shutil.copytree(stored / "model", node.claim("weights"), dirs_exist_ok=True)
    weights = {
        "volumes": [{"name": "weights", "persistentVolumeClaim": {"claimName": "weights"}}],
        "volumeMounts": [{"name": "weights", "mountPath": "/weights"}],
    }
    namespace.deploy("-f", CPU, chart=OLD_CHART, model="/weights", worker=SMALL | weights | {"replicas": 1})
    salt = {"stringData": {"salt-secret": (stored / "data" / "secrets" / "salt-secret").read_text()}}
    namespace.kubectl("patch", "secret", "kvtier-credentials", "-p", json.dumps(salt))
    namespace.put_secret("kvtier-tenants", {"tenants.yaml": (RELEASE / "tenants.yaml").read_text()})
    namespace.pods(2)

    namespace.helm("upgrade", "kvtier", CHART, "--reuse-values")
    wait_for(lambda: generations(namespace)[1] == ["router", "0"])
    pods = {pod["metadata"]["name"]: pod for pod in namespace.get("pods", "-l", "kvtier/link")["items"]}
    worker = node.start(pods[f"{WORKER}-0"])
    worker.wait_until_ready()  # with no router, or the two rollouts would wait for each other
    (router := start_router(node, pods)).wait_until_ready()
    recorded = RECORDED["answers"]["plain"]
    flags = ["--json", "--max-tokens=8", "--api-key=key-acme", "--prompt", recorded["prompt"]]
    answer = json.loads(router.exec("kvtier", "generate", *flags).stdout)
    assert answer["cache"]["by_tier"]["disk"] == 56 and answer["token_ids"] == recorded["token_ids"]


def test_old_routers_stay_until_new_ones_are_ready_and_the_notes_replace_the_workers_in_halves(namespace):
    values = {"model": "acme/m", "worker": {"replicas": 4}}
    namespace.deploy(chart=OLD_CHART, **values)
    make_ready(namespace, namespace.pods(6))
    notes = namespace.deploy(**values).stdout
    routers = ["router"] * 2
    wait_for(lambda: generations(namespace) == ([*routers, *"012"], [*routers, "3"]))

    first, second = re.search(r"(?s)run this now:\s+(.+?)\n(.+?)\n\n", notes).groups()
    run("bash", "-c", first, env=namespace.env)
    wait_for(lambda: generations(namespace) == ([*routers, *"01"], [*routers, *"23"]))
    new_routers = namespace.get("pods", "-l", "kvtier/link,app.kubernetes.io/component=router")["items"]
    make_ready(namespace, [pod["metadata"]["name"] for pod in new_routers])
    run("bash", "-c", second, env=namespace.env)
    wait_for(lambda: generations(namespace) == ([], [*routers, *"0123"]))
    assert "run this now" not in namespace.deploy(revision="next", **values).stdout
