"""These tests need the clients' environment, so `make test` passes over them, and `make test-clients` runs them."""

import os
import socket

import pytest

from tests.clients.cluster import KEY, URL, serving
from tests.clients.models import FAMILIES, ScriptedModel

if [name for _, name in socket.if_nameindex()] != ["lo"]:
    pytest.exit("the clients look beyond the machine, so they need a network of their own: run `make test-clients`", 2)

_THEIRS = ("OPENAI_", "ANTHROPIC_", "LANGCHAIN_", "LANGSMITH_", "LITELLM_")
for variable in [name for name in os.environ if name.startswith(_THEIRS) or name.upper().endswith("_PROXY")]:
    del os.environ[variable]

# All that the clients are told: where the router is, the key, and to call nobody else.
os.environ.update(
    OPENAI_BASE_URL=f"{URL}/v1",
    OPENAI_API_KEY=KEY,
    ANTHROPIC_BASE_URL=URL,
    ANTHROPIC_API_KEY=KEY,
    OPENAI_AGENTS_DISABLE_TRACING="1",
    LANGSMITH_TRACING="false",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_DATASETS_OFFLINE="1",
)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    models = {name: ScriptedModel(name, tmp_path_factory.mktemp(name)) for name in FAMILIES}
    with serving(models.values(), tmp_path_factory.mktemp("cluster")):
        yield models


@pytest.fixture(params=FAMILIES)
def model(models, request):
    yield models[request.param]
    models[request.param].drop_script()
