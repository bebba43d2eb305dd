"""What values mean: the real command line reads what `helm template` makes of them."""

import hashlib
import json
import re
import shutil
import stat
from pathlib import Path

import pytest
import yaml
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

from kvtier.config.sizes import Size
from kvtier.core.modes import CacheMode
from kvtier.core.units import GIB
from kvtier.v1 import inference_pb2
from kvtier_router import listeners
from kvtier_router.processes import primary
from kvtier_router.settings import RouterSettings
from kvtier_workers.service import drain, worker
from kvtier_workers.service.tiers import stopping
from kvtier_workers.settings import WorkerSettings
from kvtier_workers.vllm.worker.arguments import resolve
from tests.deploy.test_monitoring import FOLDER, needs_promtool, promtool
from tests.helm.chart import CHART, CPU, EVERYTHING, ROOT, VLLM, by_name, downward_files, render, settings_of
from tests.helm.programs import need, run

SCHEMA = json.loads((CHART / "values.schema.json").read_text())
COREDNS_CACHE_S = 30
TEXTS = ["007", "1e5", "no", "null", "-x", "a: b #c", "{{ .Release.Name }}", "$(POD_IP) $$ $", "é'\"\\\n---\nkind: x"]


@pytest.mark.parametrize("values", [CPU, VLLM, EVERYTHING], ids=lambda path: path.stem)
def test_the_values_files_pass_lint(values):
    need("helm")
    assert "0 chart(s) failed" in run("helm", "lint", "--strict", CHART, "-f", values).stdout


def test_a_model_alone_gives_gpu_workers_and_two_routers_that_want_a_key():
    objects = render(model="acme/m")
    (container,) = objects.worker()["containers"]
    settings = settings_of(objects.worker())
    assert (settings.model, settings.device, settings.host_cache) == ("acme/m", "cuda", None)
    assert container["resources"]["limits"]["nvidia.com/gpu"] == 1 and container["image"].endswith("-cuda")
    assert [toleration["key"] for toleration in objects.worker()["tolerations"]] == ["nvidia.com/gpu"]
    routers = settings_of(objects.router())
    assert objects.one("Deployment")["spec"]["replicas"] == 2
    assert routers.tenants and routers.metrics_token_file and not (routers.allow_open_access or routers.edit_tenants)
    assert objects.one("Service", "-workers")["spec"]["publishNotReadyAddresses"]


@pytest.mark.parametrize(
    ("values", "host", "disk"),
    [
        ("worker.disk.type=persistent", None, "102.5Gi"),
        ("worker.disk.type=ephemeral,worker.disk.size=100Gi", None, "55Gi"),
        ("worker.disk.type=hostPath,worker.disk.hostPath=/nvme,worker.disk.size=100Gi,model=/weights", None, "100Gi"),
        ("worker.disk.size=140Gi", None, "100Gi"),
        ("worker.disk.size=2000Gi,worker.modelCache.existingClaim=models", None, "1900Gi"),
        ("worker.disk.size=41Gi", None, "0"),
        ("worker.settings.disk_dirs={/a,/b}", None, None),
        ("worker.resources.limits.memory=null,worker.diskCache=0", "16Gi", "0"),
        ("worker.resources=null,worker.diskCache=1073741824", "16Gi", "1Gi"),
    ],
)
def test_auto_budgets_come_from_the_memory_limit_and_the_volume(values, host, disk):
    settings = settings_of(render("--set", f"model=acme/m,{values}").worker())
    assert [settings.host_cache, settings.disk_cache] == [size and Size.parse(size) for size in (host, disk)]


@pytest.mark.parametrize(
    ("values", "resources"),
    [
        ("router.processes=1", {"requests": {"cpu": 1, "memory": "1Gi"}, "limits": {"memory": "4Gi"}}),
        ("router.processes=3", {"requests": {"cpu": 3, "memory": "3Gi"}, "limits": {"memory": "12Gi"}}),
        (
            "router.processes=3,router.resources.limits.memory=4Gi,router.resources.requests.cpu=null",
            {"requests": {"memory": "3Gi"}, "limits": {"memory": "4Gi"}},
        ),
        ("router.resources.limits=null", {"requests": {"cpu": 1, "memory": "1Gi"}}),
        ("router.resources=null", {}),
    ],
)
def test_a_routers_resources_grow_with_its_processes_unless_they_are_given(values, resources):
    assert render("--set", f"model=acme/m,{values}").router()["containers"][0]["resources"] == resources


def test_a_router_gets_its_number_of_processes():
    assert settings_of(render(model="acme/m", router={"processes": 3}).router()).processes == 3


def test_open_access_has_no_tenants():
    objects = render(model="acme/m", auth={"allowOpenAccess": True})
    settings = settings_of(objects.router())
    assert settings.allow_open_access and not settings.tenants
    assert "kvtier-tenants" not in {secret["metadata"]["name"] for secret in objects.all("Secret")}


def test_with_open_access_routers_answer_to_their_service_their_ingress_and_the_names_that_are_given():
    ingress, router = (
        {"http": {"enabled": True, "host": "*.llm.example"}},
        {"settings": {"allowed_hosts": ["lb.example"]}},
    )
    objects = render("-n", "prod", model="acme/m", auth={"allowOpenAccess": True}, ingress=ingress, router=router)
    assert settings_of(objects.router()).allowed_hosts == ["kvtier.prod", "*.llm.example", "lb.example"]


def test_mutual_tls_and_disk_encryption_are_on_until_they_are_turned_off():
    on = render(model="acme/m")
    off = render(model="acme/m", tls={"mutual": False}, diskEncryption={"enabled": False})
    for objects, wanted in ((on, True), (off, False)):
        ours, theirs = settings_of(objects.worker()), settings_of(objects.router())
        assert {bool(path) for path in (ours.disk_key_file, ours.worker_tls_ca, theirs.worker_tls_ca)} == {wanted}
        (container,) = objects.worker()["containers"]
        assert {container[name]["grpc"]["port"] for name in container if name.endswith("Probe")} == {ours.health_port}
    assert [secret["metadata"]["name"] for secret in off.all("Secret")] == ["kvtier-credentials", "kvtier-tenants"]
    assert '"kvtier-disk-key"' not in json.dumps(on.router())
    assert "kvtier-mutual-ca" not in json.dumps([on.router(), on.worker()])


def test_with_existing_secrets_every_rendering_is_the_same():
    values = {"auth": {"credentialsSecret": "a", "tenantsSecret": "b"}, "diskEncryption": {"keySecret": "c"}}
    objects = render("-f", EVERYTHING, **values)
    assert not objects.all("Secret") and objects == render("-f", EVERYTHING, **values)


def test_each_pod_gets_only_its_own_secrets_and_no_service_links():
    objects = render("-f", EVERYTHING)

    def secrets(pod):
        assert pod["enableServiceLinks"] is pod["automountServiceAccountToken"] is False
        files = {item["key"] for volume in pod["volumes"] for item in volume.get("secret", {}).get("items", ())}
        return files | set(re.findall(r'"secretKeyRef": {[^}]*"key": "([^"]+)"', json.dumps(pod)))

    assert secrets(objects.worker()) == {"worker-token", "disk-key", "token", "tls.crt", "tls.key", "ca.crt"}
    assert secrets(objects.one("Pod")["spec"]) == {"api-key", "tls.crt"}
    assert not secrets(objects.router()) & {"api-key", "token", "disk-key"}
    pods = (objects.router(), objects.worker(), objects.one("Pod")["spec"])
    sources = [volume["secret"] for pod in pods for volume in pod["volumes"] if "secret" in volume]
    assert [source["secretName"] for source in sources if "items" not in source] == ["router-tls"]


def test_a_group_inherits_all_but_what_belongs_to_another_model():
    base = {"nodeSelector": {"pool": "gpu"}, "tolerations": [{"key": "spot"}], "settings": {"threads": 4}}
    groups = {
        "canary": {"revision": "new", "replicas": 0, "hostCache": 0, "settings": {"peer_fetch": False}},
        "other": {"model": "acme/other", "gpus": 0, "tolerations": [], "settings": {"threads": None}},
        "free": {"nodeSelector": {"pool": None}, "adapters": {"a": None}, "resources": {"limits": {"memory": None}}},
        "gone": None,
    }
    objects = render(
        model="acme/m", revision="old", servedModelName="m", adapters={"a": "acme/a"}, worker=base, groups=groups
    )
    main, canary, other = (settings_of(objects.worker(name)) for name in ("main", "canary", "other"))
    assert (main.revision, main.served_model_name, main.adapters, main.threads) == ("old", "m", {"a": "acme/a"}, 4)
    assert canary == main.model_copy(update={"revision": "new", "host_cache": Size(0), "peer_fetch": False})
    assert (other.revision, other.served_model_name, other.adapters, other.threads) == (None, None, {}, None)
    assert [item["spec"]["replicas"] for item in objects.all("StatefulSet")] == [0, 2, 2, 2]
    free = objects.worker("free")
    assert (free.get("nodeSelector"), settings_of(free).adapters) == (None, {})
    assert free["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": 1}
    cpu = objects.worker("other")
    assert (other.device, cpu["nodeSelector"], cpu.get("tolerations")) == ("cpu", {"pool": "gpu"}, None)
    assert cpu["containers"][0]["image"].endswith("-cpu")
    assert cpu["containers"][0]["resources"]["limits"] == {"memory": "24Gi"}


@pytest.mark.parametrize("part", ["worker", "router"])
def test_a_resource_of_null_is_left_out_whether_or_not_it_has_a_default(part):
    none = {"cpu": None, "memory": None}
    objects = render(model="acme/m", **{part: {"resources": {"limits": none, "requests": none}}})
    resources = getattr(objects, part)()["containers"][0]["resources"]
    assert not none.keys() & {*resources["limits"], *resources["requests"]}


def test_a_parent_chart_can_switch_it_on_and_off(tmp_path):
    need("helm")
    shutil.copytree(CHART, tmp_path / "charts" / "kvtier")
    dependency = {"name": "kvtier", "version": "*", "condition": "kvtier.enabled"}
    parent = {"apiVersion": "v2", "name": "parent", "version": "1.0.0", "dependencies": [dependency]}
    (tmp_path / "Chart.yaml").write_text(yaml.safe_dump(parent))
    for enabled in (True, False):
        done = run("helm", "template", tmp_path, "--set", f"kvtier.model=acme/m,kvtier.enabled={enabled}")
        assert ("kind: StatefulSet" in done.stdout) is enabled


def test_secrets_can_be_read_without_an_fs_group():
    objects = render("-f", EVERYTHING, podSecurityContext={"fsGroup": None})
    for pod in (objects.router(), objects.worker(), objects.one("Pod")["spec"]):
        modes = [volume["secret"]["defaultMode"] for volume in pod["volumes"] if "secret" in volume]
        assert modes and all(mode & stat.S_IROTH for mode in modes)


def test_groups_need_no_main_one():
    objects = render(groups={"a": {"model": "acme/a"}})
    assert objects.one("StatefulSet")["metadata"]["name"] == "kvtier-worker-a"


@pytest.mark.parametrize("text", TEXTS)
def test_text_stays_text(text):
    own = {"podAnnotations": {"note": text}, "env": [{"name": "NOTE", "value": text}]}
    objects = render(
        model=text, servedModelName=text, adapters={"a": text}, worker=own, router={"settings": {"audit_log": text}}
    )
    settings = settings_of(objects.worker())
    assert (settings.model, settings.served_model_name, settings.adapters) == (text, text, {"a": text})
    assert settings_of(objects.router()).audit_log == Path(text)
    assert objects.one("StatefulSet")["spec"]["template"]["metadata"]["annotations"] == {"note": text}
    assert by_name(objects.worker()["containers"][0]["env"])["NOTE"]["value"] == text


def test_templates_reach_the_groups_of_their_model_as_files():
    chat, response = " {{ messages }}\r\n<|猫|>\t" + "\n".join(TEXTS) + "\n\n", '{"fields": {}}\n'
    groups = {"canary": {"chatTemplate": "new"}, "bare": {"chatTemplate": ""}, "other": {"model": "acme/other"}}
    objects = render(model="acme/m", chatTemplate=chat, responseTemplate=response, groups=groups)

    def templates(group):
        pod = objects.one("StatefulSet", group)["spec"]["template"]
        volumes, settings = by_name(pod["spec"]["volumes"]), settings_of(pod["spec"])
        files = {
            Path(mount["mountPath"], name): text
            for mount in pod["spec"]["containers"][0]["volumeMounts"]
            for name, text in downward_files(volumes.get(mount["name"], {}), pod["metadata"]).items()
        }
        return [path and files[path] for path in (settings.chat_template, settings.response_template)]

    assert [templates("main"), templates("canary")] == [[chat, response], ["new", response]]
    assert [templates("bare"), templates("other")] == [[None, response], [None, None]]


def test_numbers_switches_and_lists_reach_the_settings():
    own = {"max_waiting": 0, "max_batch_tokens": 2_000_000, "disk_compression": False, "disk_dirs": ["/a", "/b"]}
    objects = render(
        "--set=worker.settings.handover_timeout_s=2.5",
        model="acme/m",
        worker={"hostCache": 2 * GIB, "deviceCache": "1.5 GB", "diskCache": "8TB", "settings": own},
        router={"settings": {"cache_mode": False, "cache_percent": 0, "bind": "::"}},
    )
    ours, theirs = settings_of(objects.worker()), settings_of(objects.router())
    assert (ours.max_waiting, ours.max_batch_tokens, ours.handover_timeout_s) == (0, 2_000_000, 2.5)
    assert (ours.host_cache, ours.device_cache) == (Size(2 * GIB), Size(1_500_000_000))
    assert (ours.disk_compression, ours.disk_dirs) == ("off", [Path("/a"), Path("/b")])
    assert (theirs.cache_mode, theirs.cache_percent, theirs.bind) == (CacheMode.OFF, 0, "::")


def test_the_schema_offers_each_setting_that_the_chart_does_not_set_itself():
    named = {"processes", "model", "revision", "served_model_name", "adapters", "device_cache", "engine", "vllm_args"}
    named |= {"chat_template", "response_template"}
    pointless = {
        "peer_host",
        "local_workers",
        "machine_workers",
        "local_index",
        "worker_addresses",
        "allow_open_access",
        "public_metrics",
    }
    objects = render("-f", EVERYTHING)
    for part, kind, pod in (("worker", WorkerSettings, objects.worker()), ("router", RouterSettings, objects.router())):
        offered = SCHEMA["properties"][part]["properties"]["settings"]["properties"].keys()
        assert offered <= kind.model_fields.keys()
        assert not kind.model_fields.keys() - offered - settings_of(pod).model_fields_set - named - pointless


@pytest.mark.parametrize("settings", [{}, {"handover_timeout_s": 90.5}])
def test_the_grace_period_covers_the_drain_and_the_flush(settings):
    objects = render(model="acme/m", worker={"settings": settings}, router={"drainSeconds": 100})
    handover_s = drain._PEERS_WAIT_S + 2 * settings_of(objects.worker()).handover_timeout_s
    stop_s = max(drain._FINISH_S, handover_s) + worker._GOODBYE_S + stopping.FLUSH_S
    assert stop_s + 10 < objects.worker()["terminationGracePeriodSeconds"] < stop_s + 30
    _, leave_s = objects.router()["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    assert settings_of(objects.router()).drain_s == 100
    assert objects.router()["terminationGracePeriodSeconds"] > int(leave_s) + 100 + primary._STOP_S


def test_the_32b_example_is_eight_vllm_workers_of_two_gpus():
    objects = render("-f", VLLM)
    (container,) = objects.worker()["containers"]
    assert objects.one("StatefulSet")["spec"]["replicas"] == 8
    assert container["resources"]["limits"]["nvidia.com/gpu"] == 2 and container["image"].endswith("-vllm")
    settings = resolve(settings_of(objects.worker()))
    assert (settings.engine, settings.vllm_args) == ("vllm", ["--tensor-parallel-size", "2", "--max-model-len=32768"])
    mounts, env = by_name(container["volumeMounts"]), by_name(container["env"])
    assert mounts["shm"]["mountPath"] == "/dev/shm"
    assert by_name(objects.worker()["volumes"])["shm"]["emptyDir"] == {"medium": "Memory"}
    writable = [mount["mountPath"] for mount in mounts.values() if not mount.get("readOnly")]
    for name in ("HOME", "VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "HF_HUB_CACHE"):
        assert any(map(Path(env[name]["value"]).is_relative_to, writable)), name


@pytest.mark.parametrize("given", [["-tp", 2], ["--tensor-parallel-size=2"], ["--tensor_parallel_size", "2"]])
def test_a_tensor_parallel_size_that_is_given_is_not_given_again(given):
    assert settings_of(render("-f", VLLM, worker={"vllmArgs": given}).worker()).vllm_args == list(map(str, given))


@pytest.mark.parametrize(("gpus", "added"), [(2, []), (8, ["--tensor-parallel-size", "4"])])
def test_pipeline_stages_divide_the_gpus(gpus, added):
    worker = render("-f", VLLM, worker={"gpus": gpus, "vllmArgs": ["-pp", 2]}).worker()
    assert settings_of(worker).vllm_args == [*added, "-pp", "2"]


@pytest.mark.parametrize(("engine", "reload_s"), [("kvtier", 0), ("vllm", 900)])
def test_probes_allow_for_a_long_load_and_for_the_time_after_an_engines_death(engine, reload_s):
    (container,) = render(model="acme/m", engine=engine, worker={"startupSeconds": 900}).worker()["containers"]
    startup_s, liveness_s = (
        container[name]["periodSeconds"] * container[name]["failureThreshold"]
        for name in ("startupProbe", "livenessProbe")
    )
    assert startup_s == 900 and 0 < liveness_s - stopping.FLUSH_S - reload_s < 60


def test_a_worker_is_ready_only_once_routers_have_had_time_to_find_it():
    probe = render(model="acme/m").worker()["containers"][0]["readinessProbe"]
    assert (probe["successThreshold"] - 1) * probe["periodSeconds"] >= COREDNS_CACHE_S


def test_policies_and_ingresses_open_only_what_is_meant():
    objects = render("-f", EVERYTHING)
    settings = settings_of(objects.worker())
    callers = {
        port["port"]: [peer["podSelector"]["matchLabels"]["app.kubernetes.io/component"] for peer in rule["from"]]
        for rule in objects.one("NetworkPolicy", "-workers")["spec"]["ingress"]
        for port in rule["ports"]
    }
    assert callers == {settings.grpc_port: ["router"], settings.peer_port: ["worker"]}
    (rule,) = objects.one("NetworkPolicy", "-router")["spec"]["ingress"]
    test, clients = rule["from"]
    assert test["podSelector"]["matchLabels"].items() <= objects.one("Pod")["metadata"]["labels"].items()
    assert clients == {"namespaceSelector": {"matchLabels": {"team": "search"}}}
    paths = [path["path"] for item in objects.all("Ingress") for path in item["spec"]["rules"][0]["http"]["paths"]]
    assert "/v1" in paths
    assert not any(private.startswith(tuple(paths)) for private in ("/metrics", f"/{listeners._ADMIN}"))


def test_the_grpc_ingress_names_whole_methods_and_has_no_dot_in_a_prefix():
    paths = render("-f", EVERYTHING).one("Ingress", "-grpc")["spec"]["rules"][0]["http"]["paths"]
    methods = {
        f"/{service.full_name}/{method.name}"
        for module in (inference_pb2, health_pb2, reflection_pb2)
        for service in module.DESCRIPTOR.services_by_name.values()
        for method in service.methods
    } - {"/grpc.health.v1.Health/List"}  # it would name the admin service
    assert {path["path"]: path["pathType"] for path in paths} == dict.fromkeys(methods, "ImplementationSpecific")


@pytest.mark.parametrize("name", ["alerts.yml", "dashboard.json"])
def test_the_charts_monitoring_files_are_those_of_deploy(name):
    """A chart cannot read outside its folder, and a link would break when that is copied."""
    ours, theirs = (hashlib.sha256((folder / name).read_bytes()).digest() for folder in (CHART / "files", FOLDER))
    assert ours == theirs, f"run: cp deploy/monitoring/{name} helm/kvtier/files/"


def test_alerts_and_dashboard_are_rendered_unchanged_and_the_routers_are_scraped():
    objects = render("-f", EVERYTHING)
    assert objects.one("PrometheusRule")["spec"] == yaml.safe_load((FOLDER / "alerts.yml").read_text())
    assert objects.one("ConfigMap")["data"] == {"kvtier.json": (FOLDER / "dashboard.json").read_text()}
    monitor = objects.one("ServiceMonitor")["spec"]
    wanted = monitor["selector"]["matchLabels"].items()
    (service,) = [item for item in objects.all("Service") if wanted <= item["metadata"]["labels"].items()]
    (endpoint,) = monitor["endpoints"]
    assert by_name(service["spec"]["ports"])[endpoint["port"]]["port"] == settings_of(objects.router()).http_port
    assert endpoint["authorization"]["credentials"]["key"] == settings_of(objects.router()).metrics_token_file.name
    assert endpoint["tlsConfig"]["ca"] == {"secret": {"name": "router-tls", "key": "ca.crt"}}


@needs_promtool
def test_the_autoscaler_reads_the_mean_queue_time_of_its_own_models(tmp_path):
    objects = render("-f", EVERYTHING)
    job = objects.one("ServiceMonitor")["spec"]["endpoints"][0]["relabelings"][0]["replacement"]
    (trigger,) = objects.one("ScaledObject", "-main")["spec"]["triggers"]
    seconds = {(job, "acme/base-1.5"): 30, (job, "sql"): 10, (job, "acme/base-1x5"): 900, ("another", "sql"): 900}
    series = [
        {
            "series": f'kvtier_queue_seconds_{part}{{job="{name}", model="{model}"}}',
            "values": f"0+{step}x8 {8 * step}x20",
        }
        for (name, model), sum_s in seconds.items()
        for part, step in (("sum", sum_s), ("count", 10))
    ]
    checks = [
        {"expr": trigger["metadata"]["query"], "eval_time": time, "exp_samples": [{"labels": "{}", "value": value}]}
        for time, value in (("2m", 2), ("6m", 0))  # under load, then idle
    ]
    test = {"tests": [{"interval": "15s", "input_series": series, "promql_expr_test": checks}]}
    (tmp_path / "test.yml").write_text(yaml.safe_dump(test))
    promtool("test", "rules", tmp_path / "test.yml")


def test_the_manual_names_every_value():
    def keys(values, schema):
        for key, value in values.items():
            yield key
            if isinstance(value, dict) and "properties" in schema["properties"][key]:
                yield from keys(value, schema["properties"][key])

    manual = (ROOT / "docs/operating/kubernetes.md").read_text()
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", manual))))
    assert set(keys(yaml.safe_load((CHART / "values.yaml").read_text()), SCHEMA)) - words == set()
