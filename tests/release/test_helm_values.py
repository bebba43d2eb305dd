"""The release's values files, with this chart, beside what the release's chart made of them."""

import gzip
import json

import pytest

from tests.helm.chart import render, settings_of
from tests.release.recorded import RELEASE

VALUES = RELEASE / "helm"
RENDERED = json.loads(gzip.decompress((VALUES / "rendered.json.gz").read_bytes()))
IMMUTABLE = ("selector", "serviceName", "volumeClaimTemplates", "podManagementPolicy")
ADDED = ("worker_tls_cert", "worker_tls_key", "worker_tls_ca", "worker_tls_name", "disk_key_file", "health_port")


def by_kind_and_name(objects):
    return {(item["kind"], item["metadata"]["name"]): item for item in objects}


@pytest.mark.parametrize("with_defaults", [False, True], ids=["alone", "over the release's values.yaml"])
@pytest.mark.parametrize("values", RENDERED)
def test_an_upgrade_keeps_every_object_and_what_its_pods_do(values, with_defaults):
    defaults = ["-f", VALUES / "values.yaml"] if with_defaults else []  # as `helm upgrade --reuse-values` has them
    old, new = by_kind_and_name(RENDERED[values]), by_kind_and_name(render(*defaults, "-f", VALUES / values))
    assert old.keys() <= new.keys()
    workloads = [key for key in old if key[0] in ("StatefulSet", "Deployment")]
    assert len(workloads) >= 2
    for key in workloads:
        specs = old[key]["spec"], new[key]["spec"]
        for field in (*IMMUTABLE, "replicas"):
            assert specs[0].get(field) == specs[1].get(field), (key, field)
        old_pod, new_pod = (spec["template"]["spec"] for spec in specs)
        assert old_pod["containers"][0]["resources"] == new_pod["containers"][0]["resources"]
        before, after = dict(settings_of(old_pod)), dict(settings_of(new_pod))
        changed = {name for name in before if before[name] != after[name]}
        changed -= {name for name in ADDED if before.get(name) is None} | {"drain_s"}
        assert changed <= (set() if with_defaults else {"host_cache", "disk_cache"})  # their default is now `auto`
        assert after["worker_tls_ca"] and (key[0] == "Deployment" or after["disk_key_file"])
        if "disk_cache" in changed:
            assert after["disk_cache"].amount >= before["disk_cache"].amount, "stored blocks would be dropped"
