import pytest
import transformers

from kvtier_tools.model_config import read_layers


@pytest.mark.parametrize(
    ("model_type", "mix", "token_values", "block_size"),
    [
        ("llama", "full=32", 8192, None),
        ("mistral", "window:4096=32", 2048, None),
        ("gpt_oss", "full=18,window:128=18", 1024, None),
        ("gemma4", "full=5,window:512=25", 4096, None),
        ("llama4_text", "full=48", 2048, None),
        ("deepseek_v3", "full=61", 576, None),
        ("qwen3_next", "full=12,state:536=36", 1024, 544),
        ("falcon_h1", "full=32,state:131=32", 2048, 144),
    ],
)
def test_a_config_tells_what_the_layers_keep_and_vllms_block_size(model_type, mix, token_values, block_size):
    layers = read_layers(transformers.AutoConfig.for_model(model_type).get_text_config())
    assert (str(layers.mix), layers.token_values, layers.vllm_block_size) == (mix, token_values, block_size)


def test_a_latent_size_that_differs_by_layer_is_read_from_a_full_one():
    assert read_layers(transformers.AutoConfig.for_model("dots3_note").get_text_config()).is_latent


def test_a_window_that_holds_the_whole_context_is_full_attention():
    config = transformers.Phi3Config(sliding_window=262144, max_position_embeddings=131072)  # as Phi-4-mini's
    assert str(read_layers(config).mix) == "full=32"
