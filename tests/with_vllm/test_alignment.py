"""vLLM's real config, as a worker adjusts it."""

import os
import shutil
from unittest import mock

import pytest
from vllm.config import DeviceConfig
from vllm.engine.arg_utils import EngineArgs

from kvtier.core.errors import SetupError
from kvtier_workers.vllm import identity
from kvtier_workers.vllm.worker import alignment
from tests.model_files import update_json

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}


@pytest.fixture
def folder(tiny_model, tmp_path):
    with (
        mock.patch("vllm.engine.arg_utils.DeviceConfig", return_value=DeviceConfig(device="cpu")),
        mock.patch.dict(os.environ),
    ):
        yield shutil.copytree(tiny_model, tmp_path / "model")


def arguments(folder, **more):
    return EngineArgs(model=str(folder), dtype="float32", enforce_eager=True, skip_tokenizer_init=True, **more)


def test_yarn_lengthens_the_context_and_leaves_the_fingerprint(folder):
    update_json(folder / "config.json", rope_parameters=YARN, activation_scheme="dynamic")  # which keys the length
    configs = arguments(folder).create_engine_config(), alignment.engine_config(arguments(folder), folder, None)
    assert configs[1].model_config.max_model_len == 2048
    assert len({identity.model_fingerprint(config, folder / "memo") for config in configs}) == 1


def test_a_given_length_may_reach_yarns_and_no_further(folder):
    def length(tokens):
        given = arguments(folder, max_model_len=tokens, hf_overrides={"rope_parameters": YARN})
        return alignment.engine_config(given, folder, None).model_config.max_model_len

    with pytest.raises(ValueError, match="max_model_len"):
        length(2049)
    assert length(2000) == 2000


def test_vllms_own_flag_chooses_the_defaults(folder, tmp_path):
    def defaults(source):
        return alignment.sampling_defaults(arguments(folder, generation_config=source).create_model_config(), folder)

    update_json(folder / "generation_config.json", top_k=1)
    update_json(tmp_path / "generation_config.json", top_k=2)
    assert [defaults(source) for source in ("auto", "vllm", str(tmp_path))] == [{"top_k": 1}, {}, {"top_k": 2}]
    with pytest.raises(SetupError, match="--generation-config is /nowhere"):
        defaults("/nowhere")
