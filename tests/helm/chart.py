"""The chart as `helm template` renders it, and what kvtier makes of a container's arguments."""

import json
import re
from pathlib import Path
from unittest import mock

import yaml

from kvtier_tools.cli import options
from kvtier_tools.cli.main import app
from tests.helm.programs import need, run

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm" / "kvtier"
CPU = CHART / "values-cpu.yaml"
VLLM = CHART / "values-vllm-32b.yaml"
# Every optional part, with each kind of volume.
EVERYTHING = Path(__file__).with_name("values-everything.yaml")


class Objects(list):
    def all(self, kind):
        return [item for item in self if item["kind"] == kind]

    def one(self, kind, name_end=""):
        (found,) = [item for item in self.all(kind) if item["metadata"]["name"].endswith(name_end)]
        return found

    def worker(self, group="main"):
        return self.one("StatefulSet", f"-worker-{group}")["spec"]["template"]["spec"]

    def router(self):
        return self.one("Deployment")["spec"]["template"]["spec"]


def template(*flags, release="kvtier", check=True, **values):
    need("helm")
    return run("helm", "template", release, CHART, *flags, "-f", "-", input=json.dumps(values), check=check)


def render(*flags, **values):
    return Objects(filter(None, yaml.load_all(template(*flags, **values).stdout, yaml.CSafeLoader)))


def refusal(*flags, **values):
    done = template(*flags, check=False, **values)
    assert done.returncode, "the chart took these values"
    return done.stderr


def expand(text, variables):
    """As the kubelet expands a command, an argument or a variable."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: variables.get(found[1], found[0]) if found[1] else "$", text)


def downward_files(volume, metadata):
    """The texts by file name that the kubelet would put into a volume, from the pod's annotations."""
    fields = {f"metadata.annotations['{key}']": text for key, text in metadata.get("annotations", {}).items()}
    items = volume.get("downwardAPI", {}).get("items", ())
    return {item["path"]: fields[item["fieldRef"]["fieldPath"]] for item in items}


class _Read(BaseException):
    pass


def settings_of(pod):
    """What the real command line reads from the pod's arguments. Nothing is started."""
    (container,) = pod["containers"]
    assert container["command"] == ["kvtier"]
    read = options.read_settings

    def read_and_stop(*arguments, **more):
        raise _Read(read(*arguments, **more))

    try:
        with mock.patch.object(options, "read_settings", read_and_stop):
            arguments = [expand(text, {"POD_NAME": "pod-0", "POD_IP": "127.0.0.9"}) for text in container["args"]]
            app(arguments, standalone_mode=False)
    except _Read as stop:
        return stop.args[0]
    raise AssertionError("the command read no settings")


def by_name(items):
    named = {item["name"]: item for item in items}
    assert len(named) == len(items)
    return named
