import hashlib
import json
from types import SimpleNamespace

import psutil
import pytest
import torch
from tokenizers import Tokenizer

from kvtier.core.errors import SetupError
from kvtier.core.units import GIB
from kvtier_workers.checkpoint import find_model
from kvtier_workers.engine.model import random_weights
from kvtier_workers.engine.model.loading import load_model
from kvtier_workers.engine.model.random_weights import random_network
from kvtier_workers.engine.model.tokenizer import export_tokenizer, load_tokenizer
from kvtier_workers.random_model import SHAPES

CPU = torch.device("cpu")
TINY = find_model("random:tiny")


def config_of(shape):
    return json.loads((find_model(f"random:{shape}") / "config.json").read_bytes())


@pytest.mark.parametrize("shape", SHAPES)
def test_every_id_of_the_vocabulary_decodes_and_any_text_comes_back(shape):
    config = config_of(shape)
    folder = find_model(f"random:{shape}")
    tokenizer = Tokenizer.from_str(export_tokenizer(load_tokenizer(folder), folder).json)
    assert sorted(tokenizer.get_vocab().values()) == list(range(config["vocab_size"]))
    assert all(tokenizer.decode([index], skip_special_tokens=False) for index in range(config["vocab_size"]))
    assert tokenizer.id_to_token(config["eos_token_id"]) == "<|im_end|>"
    text = "A ship from Elm Wharf ,  naïve 港\n\t🚢"
    assert tokenizer.decode(tokenizer.encode(text).ids) == text


def test_the_tokenizer_has_a_chat_template():
    chat = [{"role": "user", "content": "hi"}]
    text = load_tokenizer(TINY).apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    assert text == "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_weights_are_the_same_everywhere_until_the_generator_gets_a_new_name(device):
    digest = hashlib.sha256()
    for weights in random_network(TINY, torch.float32, torch.device(device)).parameters():
        digest.update(weights.cpu().numpy().tobytes())
    assert (random_weights._GENERATOR, digest.hexdigest()[:16]) == (b"uniform-hash-1", "fabbf6660bcca727")


def test_the_weights_look_like_independent_draws():
    mlp = random_network(TINY, torch.float32, CPU).model.layers[0].mlp
    rows = torch.cat([mlp.up_proj.weight, mlp.gate_proj.weight])
    assert float(rows.var()) == pytest.approx(1 / 128, rel=0.02)
    assert float(torch.linalg.matrix_norm(rows, 2)) < 1.05 * (1 + (512 / 128) ** 0.5)  # the Marchenko-Pastur edge


def test_the_fingerprint_follows_whatever_decides_the_weights(tmp_path, monkeypatch):
    def fingerprint(dtype=torch.float32):
        return load_model(find_model(str(TINY)), dtype, CPU, 8, tmp_path / "memo").fingerprint

    seen = [fingerprint(), fingerprint(torch.bfloat16)]
    assert fingerprint() == seen[0]
    for name, value in (("_SEED", 1), ("_GENERATOR", b"another")):
        monkeypatch.setattr(random_weights, name, value)
        seen.append(fingerprint())
    assert len(set(seen)) == 4
    assert random_weights.weights_digest(CPU) != random_weights.weights_digest(torch.device("cuda"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_activations_stay_small_through_thirty_layers(dtype):
    network = random_network(find_model("random:135m"), dtype, CPU)
    assert network.num_parameters() == 134_515_008  # SmolLM2-135M's
    peaks = []
    for module in network.modules():
        if isinstance(module, torch.nn.Linear) or module in network.model.layers:
            module.register_forward_hook(lambda _, __, output: peaks.append(output.abs().max().float()))
    logits = network(torch.arange(300, 308)[None]).logits[0]
    assert torch.stack(peaks).max() < 100
    assert len(set(logits.argmax(-1).tolist())) > 1


def test_the_8b_shape_has_a_long_context_and_is_refused_where_it_does_not_fit(monkeypatch):
    assert config_of("8b")["max_position_embeddings"] > 100_000
    monkeypatch.delattr(random_weights, "_fill")  # so that a miss cannot fill the memory
    memory = psutil.virtual_memory()._asdict() | {"available": 8 * GIB}
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(**memory))
    with pytest.raises(SetupError, match=r"--model random:8b in bfloat16 is 14\.96 GiB, but only"):
        random_network(find_model("random:8b"), torch.bfloat16, CPU)


@pytest.mark.parametrize("model", ["random:", "random:7b", "random:../tiny"])
def test_an_unknown_shape_is_refused_with_the_known_ones(model):
    with pytest.raises(SetupError, match="is not one of random:tiny, random:135m, random:8b"):
        find_model(model)


def test_a_revision_is_refused():
    with pytest.raises(SetupError, match="has no revisions"):
        find_model("random:tiny", "main")
