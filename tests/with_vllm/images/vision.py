"""Tiny random vision models, each with a real chat template and its family's processor."""

import json
import re
import tomllib
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import templates, tiny

_TEXT = {
    "hidden_size": 256,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 1024,
    "initializer_range": 0.15,
    "bos_token_id": 256,
    "eos_token_id": tiny.EOS,
    "pad_token_id": None,
    "tie_word_embeddings": False,
}
_VISION = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
IMAGE_TOKENS = 67  # with SmolVLM
PLACEHOLDERS = {
    "smolvlm": "<image>",
    "gemma3": "<start_of_image>",
    "qwen2_5_vl": "<|vision_start|><|image_pad|><|vision_end|>",
}


def save_vision_model(folder, family):
    if family != "smolvlm":
        pytest.importorskip("torchvision")
    backend, template = tiny.byte_tokenizer(), templates.real(family)
    torch.manual_seed(0)
    config, preprocessor, processor, named = {"smolvlm": _smolvlm, "gemma3": _gemma3, "qwen2_5_vl": _qwen}[family](
        backend
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, parameter in model.named_parameters():
        if (
            re.search("projector|connector|merger", name) and parameter.dim() == 2
        ):  # so that the answer depends on the picture
            torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder)
    weights = load_file(file := folder / "model.safetensors")  # as Gemma's own files name them, which vLLM needs
    names = [re.sub(r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.", name) for name in weights]
    save_file({name: each.clone() for name, each in zip(names, weights.values(), strict=True)}, file)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template, extra_special_tokens=named
    ).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    (folder / "processor_config.json").write_text(json.dumps(processor))
    return folder


def _smolvlm(backend):
    named = {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"}
    backend.add_special_tokens([*named.values(), "<global-img>", "<end_of_utterance>", "<|im_start|>"])
    config = transformers.Idefics3Config(
        text_config={"model_type": "llama", "vocab_size": backend.get_vocab_size(), **_TEXT},
        vision_config={"image_size": 64, "patch_size": 4, **_VISION},
        image_token_id=backend.token_to_id("<image>"),
        scale_factor=2,
        pad_token_id=0,
    )
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 64}}
    preprocessor = {"image_processor_type": "Idefics3ImageProcessor", **sizes}
    return config, preprocessor, {"processor_class": "Idefics3Processor", "image_seq_len": 64}, named


def _qwen(backend):
    names = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
    names |= {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
    backend.add_special_tokens([*names.values(), "<|im_start|>", "<|im_end|>"])
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}
    vision = {"depth": 2, "hidden_size": 128, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 256}
    config = transformers.Qwen2_5_VLConfig(
        text_config={"vocab_size": backend.get_vocab_size(), "rope_parameters": rope, **_TEXT},
        vision_config=vision | {"fullatt_block_indexes": [1]},
        **{f"{name}_token_id": backend.token_to_id(token) for name, token in names.items()},
    )
    sizes = {"size": {"shortest_edge": 60 * 28 * 28, "longest_edge": 100 * 28 * 28}}
    preprocessor = {"image_processor_type": "Qwen2VLImageProcessor", **sizes}
    return config, preprocessor, {"processor_class": "Qwen2_5_VLProcessor"}, {}


def _gemma3(backend):
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    backend.add_special_tokens([*named.values(), "<start_of_turn>", "<end_of_turn>"])
    backend.add_tokens(["\n" * count for count in range(1, 5)])  # its processor merges them around an image
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 128}
    config = transformers.Gemma3Config(
        text_config={"vocab_size": backend.get_vocab_size(), **_TEXT, **layers},
        vision_config={"image_size": 64, "patch_size": 8, **_VISION},
        mm_tokens_per_image=64,
        tie_word_embeddings=False,
        **{f"{name}_index": backend.token_to_id(token) for name, token in named.items()},
    )
    preprocessor = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 64, "width": 64}}
    return config, preprocessor, {"processor_class": "Gemma3Processor", "image_seq_length": 64}, named


def with_plugins(folder):
    """A folder for PYTHONPATH that has pyproject.toml's plugins, since an editable install may be older than those."""
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    (info := folder / "kvtier-0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: kvtier\nVersion: 0\n")
    plugins = "".join(f"{name} = {value}\n" for name, value in project["entry-points"]["vllm.general_plugins"].items())
    (info / "entry_points.txt").write_text(f"[vllm.general_plugins]\n{plugins}")
    return folder
