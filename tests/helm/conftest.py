import secrets

import pytest

from tests.helm.control_plane import Namespace, control_plane
from tests.helm.node import node_of


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("control-plane")) as default:
        yield default


@pytest.fixture
def namespace(cluster):
    """A new one, which admits only pods that meet the restricted Pod Security Standard."""
    name = f"test-{secrets.token_hex(3)}"
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    cluster.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
    return Namespace(cluster.folder, name)


@pytest.fixture
def node(namespace, tmp_path):
    with node_of(namespace, tmp_path) as node:
        yield node
