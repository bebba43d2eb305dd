"""vLLM's embedding inputs, with the connector and without."""

import inspect
from unittest import mock

import pytest
import torch
import vllm.plugins
from vllm.config import DeviceConfig, KVTransferConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.renderers.chat_utils import parse_chat_messages
from vllm.utils.serial_utils import tensor2base64

from kvtier.core.errors import SetupError
from kvtier_workers.vllm import embeddings
from tests.with_vllm.images.vision import IMAGE_TOKENS, with_plugins

OURS = {"kv_connector": "KVTierConnector", "kv_connector_module_path": "kvtier_workers.vllm", "kv_role": "kv_both"}
OTHER = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}


def multi(*children):
    return {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"connectors": list(children)},
    }


@pytest.fixture
def configure(vision_model, tmp_path, monkeypatch):
    """Builds a config as a new vLLM process would, which finds the plugin through the package's metadata."""
    monkeypatch.setattr(
        VllmConfig, "_resolve_mm_embedding_inputs", inspect.unwrap(VllmConfig._resolve_mm_embedding_inputs)
    )
    monkeypatch.setattr(vllm.plugins, "plugins_loaded", False)
    monkeypatch.setenv("HOME", str(tmp_path))  # the default data folder is there
    monkeypatch.syspath_prepend(with_plugins(tmp_path))
    embeddings.keep_closed.cache_clear()

    def config(transfer, **arguments):
        transfer = transfer and KVTransferConfig(**transfer)
        with mock.patch("vllm.engine.arg_utils.DeviceConfig", return_value=DeviceConfig(device="cpu")):
            model = str(vision_model("smolvlm"))
            return EngineArgs(
                model, enforce_eager=True, kv_transfer_config=transfer, **arguments
            ).create_engine_config()

    yield config
    embeddings.keep_closed.cache_clear()


def refusal(config):
    part = {"type": "image_embeds", "image_embeds": tensor2base64(torch.zeros(IMAGE_TOKENS, 256))}
    try:
        parse_chat_messages([{"role": "user", "content": [part]}], config.model_config, "openai")
    except Exception as error:
        return str(error)
    return None


@pytest.mark.parametrize("transfer", [OURS, multi(OURS)])
def test_embeddings_are_refused_as_they_are_without_the_connector(configure, transfer):
    config = configure(transfer)
    config.__post_init__()  # vLLM's core does it again
    assert refusal(config) == refusal(configure(None)) and "--enable-mm-embeds" in refusal(config)
    assert config.kv_transfer_config.kv_connector == transfer["kv_connector"]
    embeddings.check_closed(config)


def test_a_user_who_asks_for_embeddings_gets_them_but_not_without_their_tensors(configure):
    config = configure(OURS, enable_mm_embeds=True)
    assert refusal(config) is None and not config.model_config.multimodal_config.allow_missing_mm_embeddings


@pytest.mark.parametrize("transfer", [OTHER, multi(OURS, OTHER)])
def test_another_connector_that_loads_keeps_what_vllm_gives_it(configure, transfer):
    config = configure(transfer)
    assert refusal(config) is None
    embeddings.check_closed(config)


def test_the_connector_refuses_to_start_if_vllm_was_told_to_load_no_plugin(configure, monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "")
    with pytest.raises(SetupError, match="VLLM_PLUGINS"):
        configure(OURS)
