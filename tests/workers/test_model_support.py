import json

import pytest
import transformers

from kvtier.core.errors import SetupError
from kvtier_workers.model_support import find_supported_model

WITH_VLLM = "`kvtier worker --engine vllm -- MODEL`"
RECURRENT = ["qwen3_next", "qwen3_5", "nemotron_h", "mamba2", "jamba", "lfm2", "falcon_h1", "granitemoehybrid"]


def refusal(folder, config):
    """The folder has nothing but the config."""
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(SetupError) as error:
        find_supported_model(str(folder))
    return str(error.value)


@pytest.mark.parametrize("model_type", RECURRENT)
def test_recurrent_layers_are_sent_to_vllm(model_type, tmp_path):
    message = refusal(tmp_path, json.loads(transformers.AutoConfig.for_model(model_type).to_json_string()))
    assert "recurrent layers" in message and model_type in message and WITH_VLLM in message


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "next_year", "text_config": {"layer_types": ["linear_attention"]}}, "recurrent layers"),
        ({"model_type": "next_year", "mamba_d_state": 16}, "recurrent layers"),
        ({"model_type": "deepseek_v3", "kv_lora_rank": 512}, "latent attention (MLA)"),
        ({"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}, "quantization_config is 'mxfp4'"),
        ({"model_type": "gemma3", "text_config": {"quantization_config": {"bits": 4}}}, "weights are quantized"),
        ({"model_type": ["llama"], "layer_types": 3}, "the supported types are"),
        ({}, "the supported types are"),
    ],
)
def test_other_refusals_name_their_cause_and_vllm(config, cause, tmp_path):
    message = refusal(tmp_path, config)
    assert cause in message and WITH_VLLM in message


def test_a_refused_model_is_not_downloaded(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"model_type": "qwen3_next"}')
    asked = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda _, **options: asked.append(options) or tmp_path)
    with pytest.raises(SetupError, match="recurrent layers"):
        find_supported_model("acme/hybrid")
    assert [options["allow_patterns"] for options in asked] == [["config.json"]]
