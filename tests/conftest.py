import os

import pytest
from hypothesis import HealthCheck, settings

from tests import tiny

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

for variable in [name for name in os.environ if name.startswith(("KVTIER_", "OTEL_"))]:
    del os.environ[variable]

collect_ignore = ["clients"]  # they need an environment of their own: `make test-clients`

# The slow suites, by marker and by how their tests' ids begin. Each has a make target; `make test` runs all the rest.
SUITES = {
    "deploy": ("deploy/", "helm/", "release/test_helm_values.py"),
    "e2e": (
        "e2e/",
        "faults/",
        "release/",
        "router/processes/test_processes.py",
        "tools/bench/",
        "tools/doctor/",
        "tools/gpu_report/",
    ),
}
QUICK = ("e2e/test_generate.py",)  # so that `make test` also sends requests through a real cluster


def pytest_collection_modifyitems(items):
    for item in items:
        name = item.nodeid.removeprefix("tests/")
        suite = next((suite for suite, starts in SUITES.items() if name.startswith(starts)), None)
        if suite and not name.startswith(QUICK):
            item.add_marker(suite)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("tiny-llama"))
