"""Values that cannot work are refused, by name."""

import pytest

from tests.helm.chart import refusal, render

AUTOSCALING = "worker.autoscaling.enabled=true,worker.autoscaling.prometheusUrl=http://p,monitoring.serviceMonitor=true"
MOUNT = "worker.volumeMounts[0]"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("model=", "no model is given; add --set model="),
        ("model=,groups.a.replicas=1", "groups.a has no model"),
        ("model=./weights", "is a relative path"),
        (
            "worker.hostCache=24Gi",
            "worker.hostCache (24Gi) and 1Gi for the processes need 25Gi, above the memory limit of 24Gi",
        ),
        ("worker.resources.limits.memory=18G", None),
        ("worker.resources.limits.memory=18G,worker.hostCache=16Gi", "above the memory limit of 18G"),
        ("worker.resources.limits.memory=64000m", "above the memory limit of 64000m"),
        ("worker.gpus=0,worker.deviceCache=24GiB", "deviceCache (24GiB, which on CPU is memory)"),
        ("groups.big.hostCache=1TB", "raise groups.big.resources.limits.memory"),
        ("worker.hostCache=16", "worker.hostCache is 16 bytes; add a unit"),
        ("worker.deviceCache=0Gi", "worker.deviceCache cannot be 0"),
        (
            "worker.diskCache=111Gi",
            "worker.diskCache (111Gi) and the model cache need 151Gi, above the volume of 150Gi",
        ),
        ("worker.disk.type=ephemeral,worker.disk.size=151G,worker.diskCache=100Gi", None),
        ("worker.disk.type=ephemeral,worker.disk.size=150G,worker.diskCache=100Gi", "above the volume of 150G"),
        ("worker.disk.size=39Gi", "worker.diskCache (auto) and the model cache need 40Gi, above the volume of 39Gi"),
        ("worker.diskCache=150Gi,worker.modelCache.existingClaim=models", None),
        ("worker.diskCache=150Gi,model=/weights", None),
        ("worker.hostCache=23Gi", None),
        ("worker.hostCache=1Ti,worker.resources.limits=null", None),
        ("worker.disk.type=hostPath", "set worker.disk.hostPath"),
        ("worker.disk.hostPath=/nvme", "set worker.disk.type to hostPath"),
        ("worker.resources.limits.cpu=1500m", "worker.resources requests 2 of cpu, above its limit of 1500m"),
        ("router.resources.limits.memory=512Mi", "router.resources requests 1Gi of memory, above its limit of 512Mi"),
        (
            "router.processes=4,router.resources.limits.cpu=3500m",
            "router.processes is 4, but its limit is 3500m of cpu",
        ),
        ("router.processes=4,router.resources.limits.cpu=4", None),
        ("router.processes=4,router.resources.limits.memory=2Gi", "requests 4Gi of memory, above its limit of 2Gi"),
        ("engine=vllm,worker.vllmArgs={--served_model_name=m}", "give it as the value servedModelName"),
        ("worker.gpus=2", "the engine kvtier uses one GPU a worker"),
        (r"worker.resources.limits.nvidia\.com/gpu=2", "give the number as worker.gpus"),
        ("worker.vllmArgs={--enforce-eager}", "the engine is kvtier"),
        ("engine=vllm,worker.gpus=0", "the vLLM image needs a GPU"),
        ("engine=vllm,worker.gpus=0,worker.image=ours", None),
        ("engine=vllm,worker.settings.cuda_graphs=false", "worker.settings.cuda_graphs is not for the engine vllm"),
        ("engine=vllm,worker.vllmArgs={-tp,4}", "a tensor-parallel size of 4, but worker.gpus is 1"),
        ("engine=vllm,worker.gpus=4,worker.vllmArgs={-tp,2,-pp,2}", None),
        ("engine=vllm,worker.gpus=4,worker.vllmArgs={-pp,3}", "3 pipeline stages, but worker.gpus is 4"),
        ("engine=vllm,worker.gpus=2,worker.vllmArgs={-dp,2}", "raise worker.replicas instead"),
        ("worker.autoscaling.enabled=true", "set worker.autoscaling.prometheusUrl and monitoring.serviceMonitor"),
        (f"{AUTOSCALING},worker.replicas=9", "it must be from 1 to autoscaling.maxReplicas (8)"),
        ("router.settings.min_workers=2", "there are 2 workers, so no router would be ready while one restarts"),
        ("router.settings.min_workers=2,worker.replicas=3", None),
        ("engine=vllm,worker.vllmArgs={--max-model-len 8192}", "write = in place of the space"),
        ("engine=vllm,worker.vllmArgs={--hf-overrides=a b}", None),
        ("worker.volumes[0].name=data", "worker.volumes has data, but the pod already has a volume of that name"),
        ("engine=vllm,groups.a.volumes[0].name=shm", "groups.a.volumes has shm"),
        ("router.volumes[0].name=tenants", "router.volumes has tenants"),
        ("router.volumes[0].name=a,router.volumes[1].name=a", "router.volumes has a"),
        (f"{MOUNT}.name=weights,{MOUNT}.mountPath=/w", "has weights, but the pod has no such volume"),
        (f"{MOUNT}.name=data,{MOUNT}.mountPath=/tmp/", "has /tmp, where the pod already has a volume"),
        (f"{MOUNT}.name=data,{MOUNT}.mountPath=/w,{MOUNT}.subPath=w", None),
        ("auth.allowOpenAccess=true,auth.tenantsSecret=ours", "give only one of them"),
        ("tls.mutual=false,tls.workerSecret=ours", "tls.workerSecret would be ignored"),
        ("diskEncryption.enabled=false,diskEncryption.keySecret=ours", "diskEncryption.keySecret would be ignored"),
        ("auth.credentialsSecret=ours,diskEncryption.keySecret=ours", "would make new keys; set tls.workerSecret"),
        ("auth.credentialsSecret=ours,tls.mutual=false", "would make new keys; set diskEncryption.keySecret"),
        ("ingress.grpc.enabled=true", "set ingress.grpc.host"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause_and_what_just_fits_is_not(values, message):
    flags = ("--set", "model=acme/m", "--set", values)
    if message:
        assert message in refusal(*flags)
    else:
        assert render(*flags).worker()


@pytest.mark.parametrize(
    ("values", "name"),
    [
        ("modle=acme/m", "modle"),
        ("worker.replica=3", "replica"),
        ("groups.a.disk.class=nvme", "class"),
        ("groups.Big.replicas=1", "Big"),
        ("worker.settings.host_cache=1Gi", "host_cache"),
        ("worker.settings.dtype=int4", "dtype"),
        ("router.settings.allow_open_access=true", "allow_open_access"),
        ("worker.hostCache=4096tokens", "hostCache"),
        ("worker.modelCache.size=auto", "size"),
        ("router.processes=0", "processes"),
        ("router.settings.processes=2", "processes"),
        ("worker.disk.size=150GB", "size"),
        ("worker.disk=null", "disk"),
        ("worker.replicas=-1", "replicas"),
        ("worker.resources.limits.memory=24GB", "memory"),
        ("worker.resources.claims[0].name=gpu", "claims"),
        ("worker.podLabels.tier=1", "tier"),
        ("image.repository=kvtier:latest", "repository"),
        ("revision=1234567", "revision"),
        ("engine=sglang", "engine"),
    ],
)
def test_the_schema_names_a_wrong_key_or_value(values, name):
    message = refusal("--set", "model=acme/m", "--set", values)
    assert "schema" in message and name in message
