import base64
import json

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from kvtier.core.errors import SetupError
from kvtier_workers.engine.model.tokenizer import choose_tokenizer, export_tokenizer, load_tokenizer
from tests import tiny
from tests.model_files import update_json

TEXT = "Good day, 世界!\n\tBye"


def save(folder, backend, model_type="llama", label=None):
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder)
    update_json(folder / "config.json", model_type=model_type)
    if label:
        update_json(folder / "tokenizer_config.json", tokenizer_class=label)
    return folder


def exported(folder):
    return export_tokenizer(load_tokenizer(folder), folder)


def changed(**parts):
    backend = tiny.byte_tokenizer()
    for name, part in parts.items():
        setattr(backend, name, part)
    return backend


def sentence_piece():
    tokens = ["<unk>", "<s>", "</s>", "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return backend


def padded_and_truncated():
    backend = tiny.byte_tokenizer()
    backend.enable_truncation(4)
    backend.enable_padding(length=99, pad_id=tiny.EOS, pad_token="</s>")
    return backend


@pytest.mark.parametrize("label", ["LlamaTokenizerFast", "GemmaTokenizerFast"])
def test_a_byte_level_tokenizer_with_a_wrong_label_is_used_as_it_was_saved(tmp_path, label):
    files = exported(save(tmp_path, tiny.byte_tokenizer(), label=label))
    tokenizer = Tokenizer.from_str(files.json)
    ids = tokenizer.encode(TEXT).ids
    assert (ids, tokenizer.decode(ids)) == (tiny.byte_tokenizer().encode(TEXT).ids, TEXT)
    assert (files.eos_token_id, files.special_tokens["eos_token"]) == (tiny.EOS, "</s>")


@pytest.mark.parametrize(
    ("backend", "label", "is_lossy"),
    [
        (changed(normalizer=normalizers.NFC()), None, False),
        (changed(pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=True)), None, False),
        (changed(), "Qwen2TokenizerFast", False),
        (sentence_piece(), None, False),
        (sentence_piece(), "LlamaTokenizerFast", False),
        (padded_and_truncated(), None, False),
        (changed(normalizer=normalizers.Lowercase()), None, True),
    ],
)
def test_a_sound_tokenizer_stays_what_transformers_makes_of_it(tmp_path, caplog, backend, label, is_lossy):
    tokenizer, differs = choose_tokenizer(save(tmp_path, backend, label=label))
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).backend_tokenizer.to_str()
    assert (export_tokenizer(tokenizer, tmp_path).json, differs) == (expected, False)
    assert ("the tokenizer gives" in caplog.text) is is_lossy


def test_a_tokenizer_that_changes_plain_text_is_refused(tmp_path):
    with pytest.raises(SetupError, match="gives 'how are you doing' back as 'howareyoudoing'"):
        load_tokenizer(save(tmp_path, changed(normalizer=normalizers.Replace(" ", ""))))


def save_tekken(folder):
    specials = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>"]
    pieces = [*(bytes([byte]) for byte in range(256)), b"Go"]
    sizes = {"default_vocab_size": len(specials) + len(pieces), "default_num_special_tokens": len(specials)}
    tekken = {
        "config": {"pattern": r" ?\S+|\s+", "num_vocab_tokens": len(pieces), "version": "v3"} | sizes,
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
            for rank, piece in enumerate(pieces)
        ],
        "special_tokens": [{"rank": rank, "token_str": text, "is_control": True} for rank, text in enumerate(specials)],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))
    update_json(folder / "config.json", model_type="mistral")


def test_a_tekken_file_beside_a_tokenizer_json_changes_nothing(tmp_path):
    before = exported(save(tmp_path, tiny.byte_tokenizer(), "mistral"))
    save_tekken(tmp_path)
    assert exported(tmp_path) == before


def test_a_tekken_file_alone_is_converted(tmp_path):
    save_tekken(tmp_path)
    files = exported(tmp_path)
    assert Tokenizer.from_str(files.json).encode("[INST]Go!").ids == [1, 3, 262, 6 + ord("!")]
    assert (files.eos_token_id, files.special_tokens["bos_token"]) == (2, "<s>")
