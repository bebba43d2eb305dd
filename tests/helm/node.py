"""Stands in for a node: runs a pod's own command, variables and volumes as a local process.

Bubblewrap gives each pod its user, a read-only root and its mounts at their real paths. This environment's Python is
the image. Pods share a network namespace that has only loopback, where each has an address. A hosts file is the DNS.
"""

import base64
import contextlib
import copy
import itertools
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from tests.helm.chart import ROOT, by_name, downward_files, expand
from tests.helm.programs import need, run, unavailable
from tests.waiting import wait_for

_SYSTEM = ["/usr", "/bin", "/lib", "/lib64", "/sys", "/etc/ld.so.cache", "/etc/alternatives"]
_IMAGE_ENV = {
    "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
    "PYTHONPATH": ":".join(str(ROOT / part) for part in ("", "workers", "router", "tools")),
}
_OWN_NETWORK = ["unshare", "--user", "--map-root-user", "--net"]


@contextlib.contextmanager
def node_of(namespace, folder):
    need("unshare", "nsenter", "ip", "bwrap")
    trial = [*_OWN_NETWORK, "bwrap", "--unshare-user", "--unshare-pid", "--bind", "/", "/", "--proc", "/proc", "true"]
    if problem := run(*trial, check=False).stderr:
        unavailable(f"user namespaces do not work here ({problem.strip()})")
    hold = [*_OWN_NETWORK, "sh", "-c", "ip link set lo up && echo up && cat"]
    with subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as network:
        assert network.stdout.readline() == b"up\n"
        node = Node(namespace, folder, network.pid)
        try:
            yield node
        finally:
            for process in filter(None, (pod.process for pod in node.pods)):
                process.kill()
                process.wait()


class Node:
    def __init__(self, namespace, folder, network_pid):
        self.namespace, self.folder, self.pods = namespace, folder, []
        self.enter = [shutil.which("nsenter"), f"--target={network_pid}", "--user", "--net", "--preserve-credentials"]
        self._numbers = itertools.count(2)
        (folder / "host.conf").write_text("multi on\n")
        (folder / "nsswitch.conf").write_text("hosts: files\n")

    def start(self, manifest):
        """Each start has a new address."""
        self.pods.append(pod := Pod(self, manifest, f"127.0.0.{next(self._numbers)}"))
        self.publish()
        pod.run()
        return pod

    def publish(self):
        """A Service's name stands for the running pods that it selects."""
        records = [
            (pod.ip, f"{service['metadata']['name']}.{self.namespace.name}.svc")
            for service in self.namespace.get("services")["items"]
            for pod in self.pods
            if not pod.ended and service["spec"]["selector"].items() <= pod.metadata["labels"].items()
        ]
        for pod in self.pods:
            pod.write_hosts(records)

    def claim(self, name):
        return _made(self.folder / "claims" / name)


class Pod:
    def __init__(self, node, manifest, ip):
        self.ip, self.metadata, self._node, self._spec = ip, manifest["metadata"], node, manifest["spec"]
        (self._container,) = self._spec["containers"]
        self._folder = _made(node.folder / ip)
        self._env = _IMAGE_ENV | self._variables()
        self._sandbox = self._describe_sandbox()
        self.process = None

    def run(self):
        self.project_secrets()
        command = [expand(text, self._env) for text in self._container["command"] + self._container["args"]]
        with (self._folder / "log").open("w") as log:
            self.process = subprocess.Popen([*self._sandbox, *command], env=self._env, stdout=log, stderr=log)

    def write_hosts(self, records):
        own = {name: alias["ip"] for alias in self._spec.get("hostAliases", ()) for name in alias["hostnames"]}
        lines = {f"{own.get(name, ip)} {name}\n" for ip, name in records}
        (self._folder / "hosts").write_text("".join(sorted(lines)))

    @property
    def ended(self):
        return self.process and self.process.poll() is not None

    @property
    def log(self):
        return (self._folder / "log").read_text()

    @property
    def shell_prefix(self):
        """Before a command, in a shell, it runs that in the pod."""
        return shlex.join(["env", "-i", *(f"{name}={value}" for name, value in self._env.items()), *self._sandbox])

    def exec(self, *command, **options):
        return run(*self._sandbox, *command, env=self._env, **options)

    def wait_until_ready(self):
        ports = by_name(self._container["ports"])

        def passes(name):
            assert self.process.poll() is None, self.log
            probe = copy.deepcopy(self._container[name])
            if call := probe.get("httpGet"):
                call["port"] = ports[call["port"]]["containerPort"]
            script = [sys.executable, "-P", Path(__file__).with_name("probe.py"), self.ip, json.dumps(probe)]
            return not run(*self._node.enter, *script, env={}, check=False).returncode

        wait_for(lambda: passes("startupProbe"), 180)
        wait_for(lambda: passes("readinessProbe"), 180)
        assert passes("livenessProbe")

    def terminate(self):
        """Its exit status, which must come within the grace period."""
        if hook := self._container.get("lifecycle"):
            self.exec(*hook["preStop"]["exec"]["command"])
        (first,) = psutil.Process(self.process.pid).children()
        (main,) = first.children()
        main.terminate()
        status = self.process.wait(self._spec["terminationGracePeriodSeconds"])
        self._node.publish()
        return status

    def project_secrets(self):
        for volume in self._spec.get("volumes", ()):
            if source := volume.get("secret"):
                data = self._node.namespace.get("secret", source["secretName"])["data"]
                for item in source.get("items") or [{"key": key, "path": key} for key in data]:
                    (draft := self._folder / "draft").write_bytes(base64.b64decode(data[item["key"]]))
                    draft.chmod(source["defaultMode"])
                    draft.replace(self._folder / volume["name"] / item["path"])

    def _variables(self):
        fields, variables = {"metadata.name": self.metadata["name"], "status.podIP": self.ip}, {}
        for variable in self._container.get("env", ()):
            match variable:
                case {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}:
                    variables[name] = fields[path]
                case {"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": key} as source}}:
                    if key in (data := self._node.namespace.secret(secret)) or not source.get("optional"):
                        variables[name] = data[key]
                case _:
                    variables[variable["name"]] = expand(variable["value"], variables)
        return variables

    def _describe_sandbox(self):
        user, volumes = self._spec["securityContext"], by_name(self._spec.get("volumes", ()))
        command = [*self._node.enter, shutil.which("bwrap"), "--die-with-parent", "--unshare-pid", "--unshare-user"]
        command += ["--uid", user["runAsUser"], "--gid", user["runAsGroup"], "--proc", "/proc", "--dev", "/dev"]
        for mount in self._container.get("volumeMounts", ()):
            source = self._source(volumes[mount["name"]])
            command += ["--ro-bind" if mount.get("readOnly") else "--bind", source, mount["mountPath"]]
        for path in (*_SYSTEM, sys.base_prefix, sys.prefix, ROOT):
            command += ["--ro-bind-try", path, path]
        command += ["--ro-bind", self._folder / "hosts", "/etc/hosts"]
        for name in ("host.conf", "nsswitch.conf"):
            command += ["--ro-bind", self._node.folder / name, f"/etc/{name}"]
        assert self._container["securityContext"]["readOnlyRootFilesystem"]
        return list(map(str, [*command, "--remount-ro", "/", "--chdir", "/"]))

    def _source(self, volume):
        if claim := volume.get("persistentVolumeClaim"):
            return self._node.claim(claim["claimName"])
        if host := volume.get("hostPath"):
            return host["path"]
        assert volume.keys() & {"emptyDir", "secret", "downwardAPI"}, volume
        folder = _made(self._folder / volume["name"])
        for name, text in downward_files(volume, self.metadata).items():
            (folder / name).write_text(text)
        return folder


def _made(folder):
    folder.mkdir(parents=True, exist_ok=True)
    return folder
